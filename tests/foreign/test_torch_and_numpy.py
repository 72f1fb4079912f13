import collections
import io
import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorstore_fmt as tsf
from tensorstore_fmt.convert import ConversionWarning, convert
from tests.foreign.trees import assert_same_bits, bits, random_tensor

pytestmark = pytest.mark.filterwarnings("error::tensorstore_fmt.convert.ConversionWarning")


def training_state():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, 3, 5, 5)).sum().backward()
    optimizer.step()
    shared = random_tensor(torch.bfloat16)
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "tied": (shared, shared),
        "parameter": model[0].bias,
        "sparse": torch.eye(3).to_sparse(),
        "plain": [None, 2**70, 1j, b"\xff", {1, 2}, torch.float16, torch.Size([2])],
        "counter": collections.Counter(a=2),
    }


def assert_same_state(found, state):
    assert_same_bits(found["model"], state["model"])
    assert found["model"]._metadata == state["model"]._metadata
    assert found["model"]["0.weight"].stride() == state["model"]["0.weight"].stride()
    assert_same_bits(found["optimizer"]["state"][0], state["optimizer"]["state"][0])
    assert found["optimizer"]["param_groups"] == state["optimizer"]["param_groups"]
    assert found["tied"][0] is found["tied"][1]
    assert bits(found["tied"][0]) == bits(state["tied"][0])
    assert type(found["parameter"]) is torch.nn.Parameter
    assert torch.equal(found["sparse"].to_dense(), torch.eye(3))
    assert (found["plain"], found["counter"]) == (state["plain"], state["counter"])


def rezip(path, compression):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)


def flip_in(path, marker):
    data = bytearray(Path(path).read_bytes())
    data[data.index(marker)] ^= 1
    Path(path).write_bytes(data)


@pytest.mark.parametrize("form", ["zip", "legacy", "deflated"])
def test_a_torch_file_goes_in_and_out_with_types_ties_and_layouts(form):
    state = training_state()
    torch.save(state, "a.safetensors", _use_new_zipfile_serialization=form != "legacy")
    if form == "deflated":
        rezip("a.safetensors", zipfile.ZIP_DEFLATED)
    os.link("a.safetensors", "a.pt")
    for misnamed_or_not in ("a.safetensors", "a.pt"):
        assert convert(misnamed_or_not, "a.tsf", overwrite=True).source_format == "torch"
        assert_same_state(tsf.load("a.tsf"), state)
    convert("a.tsf", "b.pt")
    assert_same_state(torch.load("b.pt", weights_only=True), state)


class MakesADirectory:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("value", "name"), [(torch.nn.ReLU(), "activation.ReLU"), (MakesADirectory(), "mkdir")]
)
def test_a_file_that_needs_code_is_refused_with_the_class_named(value, name, zipped):
    torch.save({"args": value}, "a.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(tsf.UnsupportedValue, match=name):
        convert("a.pt", "a.tsf")
    assert os.listdir() == ["a.pt"]


def test_a_flipped_bit_that_torch_would_load_is_refused():
    torch.save({"w": torch.full((64,), 65, dtype=torch.uint8)}, "a.pt")
    flip_in("a.pt", b"A" * 64)
    with pytest.raises(tsf.CorruptFile, match="CRC"):
        convert("a.pt", "a.tsf")


def test_pickles_that_expand_without_end_are_refused():
    loop, doubled = [], [0]
    loop.append(loop)
    for _ in range(60):
        doubled = [doubled, doubled]
    for value in (loop, doubled, torch.zeros(1).expand(2**45)):
        torch.save(value, "a.pt")
        with pytest.raises(tsf.LimitExceeded):
            convert("a.pt", "a.tsf")


def test_a_value_that_cannot_be_stored_does_not_lock_away_the_rest():
    torch.save({"w": torch.ones(2), "raw": slice(1)}, "a.pt")
    with pytest.raises(tsf.UnsupportedValue, match=r"raw \(it needs builtins.slice"):
        convert("a.pt", "a.tsf")
    convert("a.pt", "a.tsf", "w")
    assert tsf.load("a.tsf").tolist() == [1, 1]


def test_numpy_values_become_torchs_with_a_notice():
    tsf.save({"a": np.arange(3), "s": np.float32(2)}, "a.tsf", metadata={"by": "me"})
    with pytest.warns(ConversionWarning) as notices:
        convert("a.tsf", "a.pt")
    assert "metadata: by" in str(notices[0].message) and "a, s" in str(notices[1].message)
    found = torch.load("a.pt", weights_only=True)
    assert (found["a"].tolist(), found["s"]) == ([0, 1, 2], 2.0)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("to", ["torch", "npz", "safetensors"])
def test_a_full_disk_is_reported_as_such(to):
    tsf.save({"w": torch.ones(9000)}, "a.tsf")
    with pytest.raises(OSError, match="No space"):
        convert("a.tsf", "/dev/full", to=to, overwrite=True)


def arrays():
    values = np.arange(24).reshape(2, 3, 4)
    names = "? i1 u1 >i2 u2 >u4 i8 >u8 f2 >f4 f8 >c8 c16".split()  # noqa: SIM905
    found = {name: values.astype(name) for name in names}
    found |= {f"fortran {name}": np.asfortranarray(found[name]) for name in (">f4", "i8", ">c8")}
    large = np.arange(700_000, dtype=">f8").reshape(700, 1000)
    return found | {"scalar": np.array(2.5), "empty": np.empty((0, 2)), "large": large.T}


def assert_same_arrays(found, expected):
    assert list(found) == list(expected)
    for name, array in expected.items():
        assert found[name].dtype == array.dtype.newbyteorder("="), name
        assert np.array_equal(found[name], array), name


@pytest.mark.parametrize("compress", [False, True])
def test_npz_goes_in_and_out_also_big_endian_and_in_fortran_order(compress):
    (np.savez_compressed if compress else np.savez)("a.npz", **arrays())
    convert("a.npz", "a.tsf")
    assert_same_arrays(tsf.load("a.tsf"), arrays())
    assert tsf.load("a.tsf")["large"].flags.f_contiguous
    convert("a.tsf", "b.npz", compress=compress)
    with np.load("b.npz") as found:
        assert_same_arrays(found, arrays())
    assert (os.path.getsize("b.npz") < 3_000_000) == compress


@pytest.mark.parametrize("name", ["f8", ">f4", "fortran >c8", "scalar", "empty"])
def test_npy_goes_in_and_out(name):
    array = arrays()[name]
    np.save("a.npy", array)
    convert("a.npy", "a.tsf")
    convert("a.tsf", "b.npy")
    assert_same_arrays({"a": tsf.load("a.tsf"), "b": np.load("b.npy")}, {"a": array, "b": array})


def test_a_pickled_array_is_never_read():
    np.savez("a.npz", w=np.ones(2), objects=np.array([MakesADirectory()]), text=np.array("x"))
    with pytest.raises(tsf.UnsupportedValue, match=r"objects .*pickle"):
        convert("a.npz", "a.tsf")
    with pytest.warns(ConversionWarning, match="left out"):
        convert("a.npz", "a.tsf", skip_unsupported=True)
    assert list(tsf.load("a.tsf")) == ["w", "text"] and not os.path.exists("ran")


def test_bfloat16_is_not_cast_for_numpy():
    tsf.save({"w": torch.ones(2, dtype=torch.bfloat16), "v": torch.ones(1)}, "a.tsf")
    with pytest.raises(tsf.UnsupportedValue, match="bfloat16"):
        convert("a.tsf", "a.npz")


def test_npy_takes_one_array_and_npz_says_that_it_unties():
    shared = torch.ones(2)
    tsf.save({"a": shared, "b": shared}, "a.tsf")
    with pytest.raises(tsf.UnsupportedValue, match=r"2 \(a, b\)"):
        convert("a.tsf", "a.npy")
    with pytest.warns(ConversionWarning, match="no ties"):
        convert("a.tsf", "a.npz")


def test_a_flipped_bit_in_npz_is_refused():
    np.savez("a.npz", w=np.full(100_000, 65, np.uint8))
    flip_in("a.npz", b"A" * 64)
    with pytest.raises(tsf.CorruptFile, match="CRC"):
        convert("a.npz", "a.tsf")


@pytest.mark.parametrize("shape", [(2**40,), (2**62, 2**62), (-1,), (1,)])
def test_an_array_whose_shape_the_file_cannot_hold_is_refused(shape):
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": True, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    Path("a.npy").write_bytes(header.getvalue() + bytes(8))
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.write("a.npy")
    for name in ("a.npy", "a.npz"):
        with pytest.raises(tsf.CorruptFile):
            convert(name, "a.tsf")


def test_a_tensor_under_endless_names_is_not_written_out_under_each():
    tsf.save([np.zeros(1 << 20)] * 5000, "a.tsf")
    with pytest.raises(tsf.LimitExceeded, match="untying"):
        convert("a.tsf", os.devnull, to="npz", overwrite=True)


def test_a_directory_of_torch_shards_is_read_as_one():
    tensors = {"a": torch.ones(2), "b": torch.arange(3)}
    places = {name: f"pytorch_model-0000{n}-of-00002.bin" for n, name in enumerate(tensors, 1)}
    for name, shard in places.items():
        torch.save({name: tensors[name]}, shard)
    Path("pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    convert(".", "a.tsf")
    assert_same_bits(tsf.load("a.tsf"), tensors)
