"""Whatever a conversion does not keep, it names."""

import json
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import tensorstore_fmt as tsf
from tensorstore_fmt.convert import convert, write_vocabulary

FLAT = ["safetensors", "huggingface", "npz", "lamp"]
W = torch.ones(2)


def notes_of(function, *arguments, **options):
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        function(*arguments, **options)
    return "\n".join(str(one.message) for one in found)


def notes(tree, to, **metadata):
    tsf.save(tree, "a.tsf", metadata=metadata)
    return notes_of(convert, "a.tsf", "out", to=to)


@pytest.mark.parametrize("to", [*FLAT, "torch", "tsf"])
@pytest.mark.parametrize(
    ("tree", "note"),
    [
        ({"w": nn.Parameter(W, requires_grad=False)}, "requires_grad is not kept for w"),
        ({"w": torch.ones(2, requires_grad=True)}, "requires_grad is not kept for w"),
        ({"w": torch.ones(2, 3, 4).permute(0, 2, 1)}, "memory layout is not kept for w"),
        ({"w": W, "state": {}, "list": []}, "empty containers: state, list"),
        (nn.Sequential(nn.BatchNorm1d(1)).state_dict(), "_metadata are lost: 0"),
    ],
    ids=["parameter", "requires_grad", "layout", "empty", "versions"],
)
def test_what_only_a_nesting_format_keeps_is_named_by_the_others(tree, note, to):
    found = notes(tree, to)
    assert note in found if to in FLAT else not found


@pytest.mark.parametrize("to", ["safetensors", "npz"])
@pytest.mark.parametrize(
    ("tree", "note"), [({3: W}, "such as 3, become"), ([W], "such as 0, become"), (W, "'tensor'")]
)
def test_a_name_that_is_made_up_is_named(tree, note, to):
    assert note in notes(tree, to)


@pytest.mark.parametrize("to", ["safetensors", "npz", "torch"])
def test_a_plain_state_dict_gets_no_note(to):
    assert not notes(nn.Linear(2, 2).state_dict(), to)


def test_npy_says_that_it_drops_the_name():
    assert "no longer under w" in notes({"w": W}, "npy")


@pytest.mark.parametrize("name", ["b.npy", "b.npz"])
def test_a_column_major_array_stays_one(name):
    tsf.save({"w": (array := np.arange(600_000.0).reshape(20, 30, -1).T)}, "a.tsf")
    convert("a.tsf", name, *["w"] * name.endswith("y"))
    found = np.load(name) if name.endswith("y") else np.load(name)["w"]
    assert found.flags.f_contiguous and np.array_equal(found, array)


@pytest.mark.parametrize(("value", "is_named"), [("pt", False), ("v2", True)])
def test_metadata_named_format_is_the_users_unless_it_names_a_library(value, is_named):
    assert ("metadata: format" in notes({"w": W}, "torch", format=value)) == is_named


def test_a_sparse_parameter_of_a_torch_file_stays_one():
    torch.save(nn.Parameter(torch.eye(2).to_sparse()), "a.pt")
    convert("a.pt", "a.tsf")
    found = tsf.load("a.tsf")
    assert type(found) is nn.Parameter and found.requires_grad and found.is_sparse


@pytest.mark.parametrize("copy", [convert, tsf.pack])
def test_what_a_torch_file_has_beside_its_tree_is_named(copy):
    from lightning.fabric.utilities.data import AttributeDict

    state = OrderedDict(w=W, part=W[:1], hparams=AttributeDict(lr=1))
    state.origin = "mine"
    torch.save(state, "cpu.pt")
    with zipfile.ZipFile("cpu.pt") as old, zipfile.ZipFile("a.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:1"))
    found = notes_of(copy, "a.pt", "a.tsf")
    for note in ("left out: origin", "AttributeDict", "on cuda:1", "separate tensors: w, part"):
        assert note in found


def test_what_shards_and_their_index_lose_is_named():
    save_file({"a": W}, "1.safetensors", {"part": "1"})
    save_file({"b": W}, "2.safetensors", {"part": "2"})
    torch.save({"c": W, "d": W[:1]}, "3.bin")
    places = {"a": "1.safetensors", "b": "2.safetensors", "c": "3.bin", "d": "3.bin"}
    index = {"weight_map": places, "metadata": {"total_size": 28, "by": "me"}}
    Path("index.json").write_text(json.dumps(index))
    found = notes_of(convert, "index.json", "a.tsf")
    assert "kept for part" in found and "left out: by" in found and "tensors: c, d" in found


def test_dropped_credentials_are_named():
    save_file({"w": W}, "model.safetensors")
    Path("config.json").write_text(json.dumps({"use_auth_token": "hf_" + "a" * 34}))
    assert "credentials are left out of config.json" in notes_of(convert, ".", "a.tsf")


@pytest.mark.parametrize(
    ("tree", "settings", "note"),
    [
        ({"module.w": W}, {"config.json": "{}"}, "names such as module.w"),
        ({"a": W, "b": W}, {"config.json": '{"_class_name": "X"}'}, "no ties"),
        (
            {"base_model.model.a.lora_A.weight": W},
            {"config.json": "{}", "adapter_config.json": "{}"},
            "config.json is left out",
        ),
    ],
    ids=["wrappers", "ties", "config"],
)
def test_what_a_models_folder_changes_is_named(tree, settings, note):
    assert note in notes(tree, "huggingface", **settings)


@pytest.mark.parametrize(
    ("to", "note"),
    [("lamp", "around a text"), ("tiktoken", "unknown token, 1"), ("tokenizers", "decodes to")],
)
def test_what_a_vocabulary_loses_is_named(to, note):
    vocabulary = tsf.ByteSegmentEncoding([(b"a", 0)], 1, b"#", rule="first", template=([0], []))
    assert note in notes_of(write_vocabulary, vocabulary, "out", to=to)
