import json
import os
import struct
import tracemalloc
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, load_model, save_file, save_model

import tensorstore_fmt as tsf
from tensorstore_fmt.convert import ConversionWarning, convert
from tests.foreign.trees import assert_same_bits, random_tensor, tiny_gpt2

pytestmark = pytest.mark.filterwarnings("error::tensorstore_fmt.convert.ConversionWarning")
DTYPES = [
    getattr(torch, t.name) for t in tsf.ScalarType if t.name not in ("complex32", "complex128")
]
CONFIG = {"config.json": "{}"}


def write_raw(header, data=b"", path="raw.safetensors"):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def entry(start, stop, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": shape or [stop - start], "data_offsets": [start, stop]}


def test_every_dtype_goes_in_and_out_with_its_bits_and_metadata():
    tensors = {str(dtype): random_tensor(dtype) for dtype in DTYPES}
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.empty(0, 3), "é/x": torch.ones(1)}
    save_file(tensors, "weights.bin", {"note": "naïve"})
    assert convert("weights.bin", "a.tsf").source_format == "safetensors"
    assert_same_bits(tsf.load("a.tsf"), tensors)
    convert("a.tsf", "b.safetensors")
    assert_same_bits(load_file("b.safetensors"), tensors)
    with safe_open("b.safetensors", "pt") as file:
        assert file.metadata() == {"note": "naïve", "format": "pt"}


def test_a_model_larger_than_the_buffers_streams_both_ways():
    save_file({"big": torch.arange(16 << 20, dtype=torch.int32)}, "a.safetensors")
    heard = []
    tracemalloc.start()
    convert("a.safetensors", "a.tsf", progress=lambda *counts: heard.append(counts))
    convert("a.tsf", "b.safetensors")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 24 << 20
    assert heard[-1] == (64 << 20, 64 << 20)
    assert torch.equal(load_file("b.safetensors")["big"], load_file("a.safetensors")["big"])


def test_ties_go_both_ways_as_the_safetensors_library_marks_them():
    def tied_model():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model[1].weight = model[0].weight
        return model

    model, other = tied_model(), tied_model()
    save_model(model, "a.safetensors")
    convert("a.safetensors", "a.tsf")
    tree = tsf.load("a.tsf")
    assert tree["0.weight"] is tree["1.weight"]
    with pytest.warns(ConversionWarning, match="1.weight = 0.weight"):
        convert("a.tsf", "b.safetensors")
    load_model(other, "b.safetensors")
    assert_same_bits(other.state_dict(), model.state_dict())
    convert("a.tsf", "untied.safetensors", untie=True)
    assert_same_bits(load_file("untied.safetensors"), model.state_dict())


def test_metadata_that_happens_to_name_a_tensor_is_no_tie():
    save_file({"weight": torch.ones(1)}, "a.safetensors", {"main": "weight"})
    convert("a.safetensors", "a.tsf")
    with tsf.open("a.tsf") as file:
        assert (file.keys(), file.metadata) == (["weight"], {"main": "weight"})


def test_a_sharded_model_goes_in_and_out_and_loads_in_transformers_with_its_ties():
    model = tiny_gpt2()
    model.save_pretrained("hub", max_shard_size=3000)
    assert len(list(Path("hub").glob("*.safetensors"))) > 2
    convert("hub", "a.tsf")
    convert("a.tsf", "out/", shard_bytes=4000)
    assert Path("out/model.safetensors.index.json").exists()
    loaded, report = type(model).from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert_same_bits(loaded.state_dict(), model.state_dict())


def test_a_subtree_with_both_tied_names_loads_in_transformers():
    model = tiny_gpt2()
    tsf.save({"model": model, "step": 3}, "a.tsf")
    with pytest.warns(ConversionWarning, match="lm_head.weight = transformer.wte.weight"):
        convert("a.tsf", "out/", "model")
    loaded = type(model).from_pretrained("out")
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert_same_bits(loaded.state_dict(), model.state_dict())


def test_overwriting_a_directory_leaves_no_old_weights_and_keeps_other_files():
    tsf.save({"a": torch.ones(4), "b": torch.ones(4)}, "a.tsf", metadata=CONFIG)
    convert("a.tsf", "out/")
    Path("out/README.md").write_text("mine")
    with pytest.raises(FileExistsError):
        convert("a.tsf", "out/", shard_bytes=16)
    convert("a.tsf", "out/", shard_bytes=16, overwrite=True)
    shards = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    assert sorted(os.listdir("out")) == [
        "README.md",
        "config.json",
        *shards,
        "model.safetensors.index.json",
    ]


def test_damage_found_in_a_late_shard_replaces_none_of_the_old_ones():
    tsf.save({"a": torch.ones(1 << 19), "b": torch.ones(1 << 19)}, "a.tsf", metadata=CONFIG)
    convert("a.tsf", "out/", shard_bytes=1)
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    tsf.save({"a": torch.zeros(1 << 19), "b": torch.zeros(1 << 19)}, "b.tsf")
    with open("b.tsf", "r+b") as file:
        file.seek(3 << 20)
        file.write(b"!")
    with pytest.raises(tsf.CorruptFile):
        convert("b.tsf", "out/", shard_bytes=1, overwrite=True)
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


def test_what_safetensors_cannot_hold_is_named_and_left_out_only_when_asked():
    tree = {"w": torch.ones(1), "step": 3, "z": torch.ones(1, dtype=torch.complex128)}
    tsf.save(tree, "a.tsf")
    with pytest.raises(tsf.UnsupportedValue, match=r"step \(int\), z \(complex128 tensor\)"):
        convert("a.tsf", "a.safetensors")
    assert not Path("a.safetensors").exists()
    with pytest.warns(ConversionWarning, match="left out: step"):
        convert("a.tsf", "a.safetensors", skip_unsupported=True)
    assert list(load_file("a.safetensors")) == ["w"]


def test_two_paths_with_one_dotted_name_are_refused():
    tsf.save({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, "a.tsf")
    with pytest.warns(ConversionWarning), pytest.raises(tsf.UnsupportedValue, match=r"'a\.b'"):
        convert("a.tsf", "a.safetensors")


@pytest.mark.parametrize(
    ("header", "data", "cause"),
    [
        ({"a": entry(0, 4), "b": entry(2, 6)}, 6, "overlaps"),
        ({"a": entry(0, 4), "b": entry(0, 4)}, 4, "overlaps"),
        ({"a": entry(2, 4)}, 4, "gap"),
        ({"a": entry(0, 4)}, 3, "cut short"),
        ({"a": entry(0, 4)}, 5, "it has 5"),
        ({"a": entry(0, 2**60)}, 4, "cut short"),
        ({"a": entry(4, 0, [4])}, 4, "data_offsets"),
        ({"a": entry(-1, 3)}, 4, "data_offsets"),
        ({"a": entry(0, 4, [5])}, 4, "does not agree"),
        ({"a": entry(0, 0, [2**62, 2**62, 0])}, 0, "overflow"),
        ({"a": entry(0, 4, [-2, -2])}, 4, "not a size"),
        ({"a": entry(0, 4, dtype=None)}, 4, "no dtype"),
        ({"a": 1}, 0, "data_offsets"),
        ({"__metadata__": {"a": 1}}, 0, "metadata"),
        (b'{"a": {}, "a": {}}', 0, "twice"),
        (b'{"a": \xff}', 0, "malformed"),
        (b'{"a":' + b"[" * 100_000, 0, "too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_file_is_refused_with_its_cause(header, data, cause):
    with pytest.raises(tsf.Error, match=cause):
        convert(write_raw(header, bytes(data)), "a.tsf")


def test_a_header_longer_than_its_file_is_refused():
    Path("a").write_bytes(struct.pack("<Q", 2**63) + b'{"a":1}')
    with pytest.raises(tsf.CorruptFile, match="longer than the file"):
        convert("a", "a.tsf")


@pytest.mark.parametrize(
    "name", ["../x.safetensors", "a/../../x.safetensors", "ABSOLUTE", "memory://x", "..\\x", "", 5]
)
def test_a_shard_name_that_leaves_the_directory_is_refused(name):
    save_file({"w": torch.ones(1)}, "x.safetensors")
    os.makedirs("model/a")
    name = os.path.abspath("x.safetensors") if name == "ABSOLUTE" else name
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
    with pytest.raises(tsf.CorruptFile, match=r"not a file inside its directory|not a map"):
        convert("model", "a.tsf")


@pytest.mark.parametrize(
    ("places", "cause"),
    [
        ({"w": "index.json"}, "is a JSON file"),
        ({"w": "gone.safetensors"}, "missing"),
        ({"v": "x.safetensors"}, "lack v"),
        ({"w": "x.safetensors", "v": "./x.safetensors"}, "more than one shard holds w"),
    ],
)
def test_an_index_that_does_not_fit_its_shards_is_refused(places, cause):
    save_file({"w": torch.ones(1)}, "x.safetensors")
    Path("index.json").write_text(json.dumps({"weight_map": places}))
    with pytest.raises(tsf.CorruptFile, match=cause):
        convert("index.json", "a.tsf")
