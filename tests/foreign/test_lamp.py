"""The descriptors here are spelled out from lamp's schemas; none was written by lamp itself."""

import json
import math
import struct
from pathlib import Path

import pytest
import torch

import loops
import tensorstore_fmt as tsf
from tensorstore_fmt.convert import ConversionWarning, convert

pytestmark = pytest.mark.filterwarnings("error::tensorstore_fmt.convert.ConversionWarning")


def floats(location, *values):
    """A list of one float32 vector, and its blob."""
    data = struct.pack(f"<{len(values)}f", *values)
    Path("in", location).write_bytes(data + bytes(-len(data) % 8))
    place = {"byteOffset": 0, "byteLength": len(data)}
    described = {"tensors": [{"dims": [len(values)], "dataType": 6, **place}]} if values else {}
    return {
        **described,
        "location": location,
        "byteOffset": 0,
        "byteLength": -(-len(data) // 8) * 8,
    }


def simple(prefix="state"):
    return {
        "model": floats(f"{prefix}.model", 1, 2, 3),
        "optimizer": floats(f"{prefix}.optimizer", 4),
        "epoch": 2,
        "lastValidationLoss": 0.5,
        "minValidationLoss": 0.5,
        "minValidationLossModel": [1, floats(f"{prefix}.minvalidmodel", 5, 6, 7)],
        "learningCurve": [[1, 0.75, 0.5, 0.25], [0, 1.5, None, None]],
    }


def swa(prefix="state"):
    return {
        "model": floats(f"{prefix}.model", 8, 9, 10),
        "optimizer": floats(f"{prefix}.optimizer", 11),
        "epoch": 1,
        "numberOfAveragedModels": 1,
        "averagedModels": floats(f"{prefix}.averagemodel", 12, 13, 14),
        "learningCurve": [[0, 0.125, None]],
    }


def during_swa():
    done = {key: value for key, value in simple("old").items() if key != "minValidationLossModel"}
    for path in Path("in").iterdir():
        path.unlink()
    done |= {key: floats(f"state.simple.{key}") for key in ("model", "optimizer")}
    return {"type": "SimpleThenSWALoopState", "simple": done, "swa": swa("state.swa")}


FILES = {
    "list": lambda: floats("state.data", 1, 2, 3),
    "simple": lambda: {"type": "SimpleLoopState", **simple()},
    "swa": lambda: {"type": "SWALoopState", **swa()},
    "before swa": lambda: {"type": "SimpleThenSWALoopState", "simple": simple("state.simple")},
    "during swa": during_swa,
    "plateau": lambda: {"min": 0.5, "minLoc": 3, "activeFactor": 0.25},
    "fresh plateau": lambda: {"activeFactor": 1.0},
    "vocabulary": lambda: {
        "encoding": [[[97], 1], [[-61], 2], [[97, 97], 3]],
        "unknownToken": 0,
        "unknownByte": -1,
    },
}


@pytest.fixture(autouse=True)
def directories(in_an_empty_directory):
    Path("in").mkdir()
    Path("out").mkdir()


def imported(content):
    Path("in/state").write_text(json.dumps(content, separators=(",", ":")))
    convert("in/state", "a.tsf", overwrite=True)
    return tsf.load("a.tsf")


@pytest.mark.parametrize("kind", FILES)
def test_each_kind_of_file_comes_back_byte_for_byte(kind):
    imported(FILES[kind]())
    convert("a.tsf", "out/state", to="lamp")
    before, after = ({p.name: p.read_bytes() for p in Path(d).iterdir()} for d in ("in", "out"))
    assert after == before


def test_a_loop_state_is_a_snapshot_that_loops_can_read():
    imported(during_swa())
    state = loops.read_state("a.tsf")
    assert (state.simple.epoch, state.swa.epoch, state.swa.number_of_averaged_models) == (2, 1, 1)
    curve = [tuple(row)[:4] for row in state.simple.learning_curve]
    assert curve == [(0, 1.5, None, None), (1, 0.75, 0.5, 0.25)]
    assert loops.read_weights("a.tsf", "average")["0"].tolist() == [12, 13, 14]


def test_a_vocabulary_has_signed_bytes_and_keeps_lamps_rule():
    vocabulary = imported(FILES["vocabulary"]())
    assert vocabulary.encode(b"aa\xc3z").tolist() == [1, 1, 2, 0]
    assert vocabulary.decode([3, 0]) == b"aa\xff"


def test_a_plateau_that_has_seen_no_loss_has_an_infinite_minimum():
    expected = {"minimum": math.inf, "minimum_epoch": -1, "factor": 1.0}
    assert imported({"activeFactor": 1}) == expected
    assert imported({"min": 1.7976931348623157e308, "minLoc": -1, "activeFactor": 1}) == expected


def test_none_and_empty_collections_may_be_written_out():
    state = {"type": "SWALoopState", **swa(), "averagedModels": None, "learningCurve": []}
    state |= {"lastValidationLoss": None, "optimizer": {**floats("none"), "tensors": []}}
    assert imported(state)["loop"]["phases"][0]["curve"] == []


@pytest.mark.parametrize("code", [15, 16])
def test_both_codes_read_as_bfloat16_and_15_is_written(code):
    Path("in/blob").write_bytes(b"\xc0\x3f" + bytes(6))
    scalar = {"dataType": code, "byteOffset": 0, "byteLength": 2}
    (tensor,) = imported(
        {"tensors": [scalar], "location": "blob", "byteOffset": 0, "byteLength": 8}
    )
    assert (tensor.dtype, tensor.shape, tensor.item()) == (torch.bfloat16, (), 1.5)
    convert("a.tsf", "out/state", to="lamp")
    assert json.loads(Path("out/state").read_text())["tensors"] == [{**scalar, "dataType": 15}]


def test_a_state_dict_is_padded_to_8_bytes_and_loses_its_names_with_a_notice():
    tsf.save({"b": torch.ones(3, dtype=torch.uint8), "a": torch.tensor([2])}, "a.tsf")
    with pytest.warns(ConversionWarning, match="no names"):
        convert("a.tsf", "out/list", to="lamp")
    assert Path("out/list.data").read_bytes() == b"\1\1\1" + bytes(5) + struct.pack("<q", 2)


def tensor(start, length, dims, code=6):
    return {"dims": dims, "dataType": code, "byteOffset": start, "byteLength": length}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"location": "../in/blob"}, "inside its directory"),
        ({"location": "/blob"}, "inside its directory"),
        ({"location": "memory://blob"}, "inside its directory"),
        ({"location": "gone"}, "missing"),
        ({"byteLength": 2**50}, "past the end"),
        ({"byteOffset": -8}, "past the end"),
        ({"byteOffset": "0"}, "byteOffset"),
        ({"tensors": [tensor(0, 8, [2]), tensor(4, 4, [1])]}, "overlap"),
        ({"tensors": [tensor(16, 4, [1])]}, "outside its list"),
        ({"tensors": [tensor(-4, 4, [1])]}, "outside its list"),
        ({"tensors": [tensor(0, 4, [2**40])]}, "does not agree"),
        ({"tensors": [tensor(0, 4, [4], code=16)]}, "does not agree"),
        ({"tensors": [tensor(0, 4, [1], code=99)]}, "data type"),
        ({"type": "OtherState"}, "OtherState"),
    ],
)
def test_an_invalid_descriptor_is_refused_with_its_cause(change, cause):
    with pytest.raises(tsf.CorruptFile, match=cause):
        imported({**floats("blob", 1, 2, 3, 4), **change})
