import json
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import tensorstore_fmt as tsf
from tensorstore_fmt.convert import convert, write_vocabulary
from tests.foreign.trees import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore::tensorstore_fmt.convert.ConversionWarning")
TENSORS = {"a": torch.arange(6.0).reshape(2, 3), "b": torch.tensor([True])}
FORMATS = ["tsf", "safetensors", "torch", "npz", "npy", "lamp", "tiktoken", "tokenizers"]
PEERS = {
    "safetensors": safetensors.numpy.load_file,
    "torch": lambda path: torch.load(path, weights_only=True),
    "npz": lambda path: dict(np.load(path)),
    "npy": lambda path: {"": np.load(path)},
}


def as_bytes(arrays):
    return {name: (np.shape(a), np.asarray(a).tobytes()) for name, a in arrays.items()}


def make(to, path="file"):
    if to in ("tiktoken", "tokenizers"):
        write_vocabulary(tsf.ByteSegmentEncoding([(b"a", 0), (b"b", 1), (b"ab", 2)]), path, to=to)
    else:
        tsf.save(TENSORS, "source.tsf")
        convert("source.tsf", path, *["a"] * (to == "npy"), to=to)


@pytest.mark.parametrize("to", FORMATS)
def test_a_format_is_recognised_by_content_and_replaced_only_when_asked(to):
    make(to, "unnamed")
    Path("unnamed").rename("misnamed.pt")
    Path("taken").write_text("mine")
    with pytest.raises(FileExistsError):
        convert("misnamed.pt", "taken", to=to, pattern="gpt2")
    assert Path("taken").read_text() == "mine"
    assert (
        convert("misnamed.pt", "taken", to=to, pattern="gpt2", overwrite=True).source_format == to
    )
    assert Path("taken").read_bytes() != b"mine"


@pytest.mark.parametrize("to", FORMATS[1:])
def test_a_cut_or_changed_file_raises_our_error_or_gives_what_its_own_library_reads(to):
    make(to)
    data, generator = Path("file").read_bytes(), random.Random(0)
    refused = compared = 0
    for _ in range(150):
        changed = bytearray(data)
        for _ in range(generator.randint(1, 3)):
            changed[generator.randrange(len(data))] = generator.choice(b'\x00\xff-9[{"x')
        cut = generator.randrange(len(data)) if generator.random() < 0.2 else None
        Path("file").write_bytes(changed[:cut])
        try:
            convert("file", "out.tsf", to="tsf", pattern="gpt2", overwrite=True)
        except tsf.Error:
            refused += 1
            continue
        if to in PEERS:
            try:
                expected = PEERS[to]("file")
            except Exception:  # The library is stricter about something that is unused.
                continue
            found = tsf.load("out.tsf", framework="numpy")
            assert as_bytes({"": found} if to == "npy" else found) == as_bytes(expected)
            compared += 1
    assert refused > 30 and (compared or to not in PEERS)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b'```json\n{"a": 1}', "starts with b'```json"),
        (b"<!DOCTYPE html><html>", "HTML"),
        (json.dumps({"hidden_size": 8}).encode(), "is JSON, but not"),
        (b'{"a":' * 100_000, "too deeply"),
        (b"PK\x03\x04" + bytes(40), "incomplete zip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_empty_a_pointer_a_page_or_another_format_is_told_apart(content, cause):
    Path("model.safetensors").write_bytes(content)
    with pytest.raises(tsf.Error, match=cause):
        convert("model.safetensors", "a.tsf")


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "a.npz", "model/"])
def test_urls_work_as_target_and_as_source(name, tmp_path):
    url = f"memory://{tmp_path.name}/{name}"
    tsf.save(TENSORS, "a.tsf")
    convert("a.tsf", url, shard_bytes=1)
    convert(url, "b.tsf")
    assert_same_bits(tsf.load("b.tsf", framework="torch"), TENSORS)


def test_a_file_can_be_converted_over_itself():
    make("torch")
    convert("file", "file", to="tsf", overwrite=True)
    assert_same_bits(tsf.load("file"), TENSORS)


def test_keys_lead_through_positions_and_slashes():
    tsf.save({"x": {0: [np.ones(1), np.zeros(2)]}, "x/0": np.ones(3)}, "a.tsf")
    for keys, size in [(["x", 0, 1], 2), (["x", "0/1"], 2), (["x/0"], 3)]:
        convert("a.tsf", "a.npy", *keys, overwrite=True)
        assert np.load("a.npy").size == size
    with pytest.raises(tsf.Mismatch, match="Keys there include: 0"):
        convert("a.tsf", "b.npy", "x", "1")


def snapshot(**entries):
    loop = {"kind": "SWALoopState", "version": 1, "phases": [{"kind": "swa", "epoch": 1}]}
    tsf.save({"loop": loop, **entries}, "run.tsf")


def test_an_average_takes_the_models_dtype_ties_and_buffers_with_a_notice():
    weight, average = torch.zeros(600_000, dtype=torch.bfloat16), torch.randn(600_000)
    snapshot(model={"w": weight, "buffer": torch.ones(1), "tied": weight}, average={"w": average})
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        convert("run.tsf", "a.tsf", weights="average")
    assert "float32 to bfloat16" in str(notices[0].message) and notices[0].filename == __file__
    found = tsf.load("a.tsf")
    rounded = average.bfloat16()
    assert_same_bits(found, {"w": rounded, "buffer": torch.ones(1), "tied": rounded})
    assert found["w"] is found["tied"]


def test_weights_that_a_run_lacks_are_refused_with_those_that_it_has():
    snapshot(model=TENSORS, best={})
    with pytest.raises(tsf.Mismatch, match=r"has not finished\. It has: best, last"):
        convert("run.tsf", "a.tsf", weights="final")
    with pytest.raises(tsf.UnsupportedValue, match="--weights"):
        convert("run.tsf", "a.safetensors")
