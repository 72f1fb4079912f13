"""`load`, `load_into` and `open` on other formats and on file objects. torch is the oracle."""

import argparse
import collections
import gzip
import io
import os
import pathlib
import random
import sys
import threading
import zipfile

import numpy as np
import pytest
import safetensors.torch
import scipy.sparse
import torch

import tensorstore_fmt as tsf
from tensorstore_fmt.convert import ConversionWarning, convert
from tests.compare import assert_same
from tests.format.test_objects import assert_equal

from .test_torch_and_numpy import MakesADirectory


def layers():
    return torch.nn.Sequential(torch.nn.Linear(300, 1000), torch.nn.BatchNorm1d(1000))


def as_shards(state, name):
    tsf.save(state, "whole.tsf")
    os.mkdir(name)
    with pytest.warns(ConversionWarning, match="config.json"):
        convert("whole.tsf", name, shard_bytes=5000)


def as_run(state, name):
    with tsf.Checkpoints(name) as run:
        run.save(1, state)


def as_npz(state, name):
    with open(name, "wb") as file:
        np.savez_compressed(file, **{key: tensor.numpy() for key, tensor in state.items()})


WRITERS = {
    "safetensors": safetensors.torch.save_file,
    "torch": torch.save,
    "old torch": lambda *args: torch.save(*args, _use_new_zipfile_serialization=False),
    "npz": as_npz,
    "shards": as_shards,
    "run": as_run,
}


@pytest.mark.parametrize("kind", WRITERS)
def test_each_format_is_loaded_filled_from_and_opened_whatever_its_name(kind):
    state = dict(layers().state_dict())
    WRITERS[kind](state, "misnamed.tsf")
    found = tsf.load("misnamed.tsf", framework="torch")
    assert_same({name: found[name] for name in state}, state)
    tsf.load_into(model := layers(), "misnamed.tsf")
    assert_same(dict(model.state_dict()), state)
    with tsf.open("misnamed.tsf") as file:
        assert sorted(file.keys()) == sorted(state)
        assert file.descriptors["0.weight",].dims == (1000, 300)
        assert_same(
            file.slice("0.weight", framework="torch")[5:900:7, 3], state["0.weight"][5:900:7, 3]
        )
    with pytest.raises(ValueError, match="closed"):
        file.load()
    if os.path.isfile("misnamed.tsf"):
        with open("misnamed.tsf", "rb") as handle:
            assert (
                tsf.load(handle).keys()
                == tsf.loads(pathlib.Path("misnamed.tsf").read_bytes()).keys()
            )


def test_a_lamp_file_is_loaded():
    tsf.save([torch.arange(3.0)], "a.tsf")
    convert("a.tsf", "a.list", to="lamp")
    assert_same(tsf.load("a.list"), [torch.arange(3.0)])


def test_what_another_format_cannot_do_is_named():
    safetensors.torch.save_file({"w": torch.ones(1)}, "a.safetensors")
    with pytest.raises(tsf.UnsupportedValue, match="has no checksums"):
        tsf.verify("a.safetensors")
    with pytest.raises(tsf.UnsupportedValue, match=r"not a \.tsf file, so it cannot be mapped"):
        tsf.load("a.safetensors", mmap=True)


def test_a_torch_files_checksums_are_checked_unless_that_is_turned_off():
    torch.save({"w": torch.full((64,), 65, dtype=torch.uint8), "v": torch.ones(1)}, "a.pt")
    tsf.verify("a.pt")
    (path := pathlib.Path("a.pt")).write_bytes(path.read_bytes().replace(b"A" * 64, b"B" * 64))
    for read in (tsf.load, tsf.verify):
        with pytest.raises(tsf.CorruptFile, match="CRC"):
            read(path)
    assert tsf.load(path, verify=False)["w"][0] == 66


def harmless():
    base = torch.arange(24.0).view(2, 3, 4)
    return {
        "numpy": [np.float64(0.7), np.int8(3), np.random.RandomState(0).get_state(), np.str_("a")],
        "arrays": [np.ones((2, 3), order="F"), np.array(["a", "bc"]), np.zeros(0, bool)],
        "args": argparse.Namespace(
            data=pathlib.Path("a/b"), sizes=range(3), empty=argparse.Namespace()
        ),
        "containers": [collections.deque([1], 3), collections.defaultdict(list, a=[1]), {1, 2}],
        "more": [collections.Counter("aab"), frozenset([b"x"]), 2j, 2**80, b"", bytearray(b"\xff")],
        "torch": [torch.Size([1]), torch.device("cpu"), torch.bfloat16, torch.qint8],
        "views": [
            base[1],
            base.permute(2, 0, 1),
            base[:, ::2, 1],
            base[0, 0, 0].expand(3),
            base[:0],
        ],
        "bits": [
            torch.tensor([1j]).conj(),
            torch.ones(2).to(torch.float8_e4m3fn),
            torch.ones(1, dtype=torch.uint16),
        ],
        "sparse": [torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()],
        "parameter": torch.nn.Parameter(torch.ones(2)),
    }


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_harmless_types_are_read_from_a_pickle_of_any_protocol(protocol, zipped):
    torch.save(harmless(), "a.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_equal(tsf.load("a.pt"), harmless())
    with pytest.warns(match="views that share memory"):
        convert("a.pt", "a.tsf")
    assert_equal(tsf.load("a.tsf"), harmless())


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_model_and_a_generator_are_read_from_a_torch_file():
    saved, live = (torch.ao.quantization.quantize_dynamic(layers()[:1]) for _ in range(2))
    torch.save({"model": saved.state_dict(), "rng": random.Random(1)}, "a.pt")
    convert("a.pt", "b.pt", "model")
    tsf.load_into(job := {"model": live, "rng": random.Random()}, "a.pt")
    batch = torch.randn(2, 300)
    assert (
        torch.equal(live(batch), saved(batch)) and job["rng"].random() == random.Random(1).random()
    )
    live.load_state_dict(torch.load("b.pt"))


def test_a_file_from_a_big_endian_machine_is_read():
    torch.save(torch.arange(3.0), "a.pt")
    with zipfile.ZipFile("a.pt") as old, zipfile.ZipFile("b.pt", "w") as new:
        for name in old.namelist():
            changed = {"byteorder": b"big", "0": np.arange(3, dtype=">f4").tobytes()}
            new.writestr(name, changed.get(name.rpartition("/")[2], old.read(name)))
    assert_same(tsf.load("b.pt"), torch.load("b.pt"))


def test_an_object_that_needs_code_is_named_can_be_skipped_and_never_runs():
    torch.save({"model": {"w": torch.ones(2)}, "hook": MakesADirectory()}, "a.pt")
    with pytest.raises(tsf.UnsupportedValue, match=r"at hook cannot be read: it needs \w+\.mkdir"):
        tsf.load("a.pt")
    with tsf.open("a.pt") as file:
        assert file.load("model")["w"].tolist() == [1, 1]
    with pytest.warns(UserWarning, match="hook: not in the target"):
        tsf.load_into({"model": {"w": torch.zeros(2)}}, "a.pt", strict=False)
    with pytest.warns(ConversionWarning, match="left out: hook"):
        convert("a.pt", "a.tsf", skip_unsupported=True)
    assert list(tsf.load("a.tsf")) == ["model"] and not os.path.exists("ran")


def test_a_tensors_attributes_in_a_torch_file_are_reported():
    tensors = [torch.ones(1), torch.nn.Parameter(torch.ones(1))]
    tensors[0].origin, tensors[1].no_decay = "a", True
    torch.save(tensors, "a.pt")
    with pytest.warns(ConversionWarning, match="'origin', 'no_decay'"):
        assert_same(tsf.load("a.pt"), tensors)


def test_text_arrays_go_from_npz_to_npz():
    scipy.sparse.save_npz("a.npz", matrix := scipy.sparse.eye(3, format="csr"))
    convert("a.npz", "a.tsf")
    convert("a.tsf", "b.npz")
    assert (scipy.sparse.load_npz("b.npz") != matrix).nnz == 0
    np.save("a.npy", words := np.asfortranarray(np.array([["a", "bcd"], ["é", ""]], ">U3")))
    assert tsf.load("a.npy").tolist() == words.tolist()
    with pytest.raises(tsf.UnsupportedValue, match=r"format \(an array of '\|S3'\)"):
        convert("a.tsf", "a.safetensors")


def test_a_format_without_classes_gets_the_parts_and_says_so():
    tsf.save({"args": argparse.Namespace(data=pathlib.Path("a"))}, "a.tsf")
    with pytest.warns(ConversionWarning, match="plain parts of pathlib.Path, argparse.Namespace"):
        convert("a.tsf", "a.pt")
    assert torch.load("a.pt") == {"args": {"data": "a"}}


class Trickle(io.RawIOBase):
    def __init__(self):
        self.data = bytearray()

    def write(self, data):
        self.data += data[:70_001]
        return min(len(data), 70_001)


@pytest.mark.parametrize("compress", [False, True])
def test_file_objects_are_written_and_read_from_where_they_stand_and_left_open(compress):
    tree = {"w": torch.randn(5_000_000)}
    tsf.save(tree, trickle := Trickle(), compress=compress)
    assert trickle.data == tsf.dumps(tree, compress=compress)
    (buffer := io.BytesIO()).write(b"before")
    tsf.save(tree, buffer, compress=compress)
    buffer.seek(6)
    tsf.load_into(target := {"w": torch.zeros(5_000_000)}, buffer)
    assert_same(target, tree)
    assert not buffer.closed


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pipe")
def test_a_pipe_and_a_gzip_stream_are_file_objects_too():
    tree, (out, into) = {"w": torch.randn(100_000)}, os.pipe()

    def send():
        with open(into, "wb") as file:
            tsf.save(tree, file)

    (thread := threading.Thread(target=send)).start()
    with open(out, "rb") as file:
        assert_same(tsf.load(file), tree)
    thread.join()
    with gzip.open("a.gz", "wb") as file:
        tsf.save(tree, file)
    with gzip.open("a.gz") as file:
        assert_same(tsf.load(file), tree)


def test_a_text_file_and_a_number_are_refused():
    with pytest.raises(TypeError, match="'wb'"):
        tsf.save(1, io.StringIO())
    with pytest.raises(TypeError, match="'rb'"):
        tsf.load(io.StringIO())
    with pytest.raises(TypeError, match="a path, a URL or a binary file, not a int"):
        tsf.load(3)


def test_a_published_model_with_obsolete_entries_and_no_prefix_fills_a_transformers_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=9, bos_token_id=0, eos_token_id=0)
    saved, live = GPT2LMHeadModel(config), GPT2LMHeadModel(config)
    state = saved.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1)}
    safetensors.torch.save_file(state, "model.safetensors")
    tsf.load_into(live, ".")
    assert_same(live.state_dict(), saved.state_dict())
    safetensors.torch.save_file(state | {"h.1.ln_1.bias": torch.ones(8)}, "model.safetensors")
    with pytest.raises(tsf.Mismatch, match=r"h\.1\.ln_1\.bias: not in the target"):
        tsf.load_into(live, ".")
