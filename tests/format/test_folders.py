"""The manifest's record of a trainer's folder, which need not be trusted."""

from dataclasses import replace

import numpy as np
import pytest
import xxhash
from safetensors.numpy import save

import tensorstore_fmt as tsf
from tensorstore_fmt import frameworks, storage
from tensorstore_fmt.format.descriptors import ScalarType
from tensorstore_fmt.format.encoding import encode_tree
from tensorstore_fmt.pipeline.writer import write_file

WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)
CONTENT = save({"w": WEIGHT})
FILE = ["model.safetensors", len(CONTENT), xxhash.xxh3_128_digest(CONTENT)]
LINK = [["model", "w"], 0, ["w"], [2, 3], int(ScalarType.float32)]


def snapshot(root, location="step", token="ab", files=(FILE,), links=(LINK,)):
    (root / "step").mkdir()
    (root / "step" / FILE[0]).write_bytes(CONTENT)
    encoded = encode_tree({"model": {"w": None, "b": 1}}, None, frameworks.adapt)
    folder = [location, token, files, links]
    write_file(replace(encoded, folder=folder), *storage.locate(path := root / "snapshot.tsf"))
    return path


def test_a_link_gives_the_tensor_from_the_folder_or_from_where_it_was_set_aside(tmp_path):
    with tsf.open(path := snapshot(tmp_path)) as file:
        assert file.version == (1, 2) and file.features == ("folder",)
        assert (file.slice("model", "w", framework="numpy")[1] == WEIGHT[1]).all()
    (tmp_path / ".replaced").mkdir()
    (tmp_path / "step").rename(tmp_path / ".replaced" / "ab")
    assert (tsf.load(path, framework="numpy")["model"]["w"] == WEIGHT).all()
    (tmp_path / ".replaced" / "ab" / FILE[0]).write_bytes(CONTENT[:-1])
    with pytest.raises(tsf.CorruptFile, match=f"bytes in place of {len(CONTENT)}"):
        tsf.verify(path)


def link(**changes):
    fields = dict(zip(("path", "file", "keys", "dims", "data_type"), LINK, strict=True))
    return {"links": [list((fields | changes).values())]}


@pytest.mark.parametrize(
    "changes",
    [
        {"location": "../step"},
        {"location": "/etc"},
        {"token": "../x"},
        {"files": [["../model.safetensors", *FILE[1:]]]},
        {"files": [FILE, FILE]},
        {"files": [[*FILE[:2], b"short"]]},
        {"links": [LINK, LINK]},
        link(path=[]),
        link(path=["model", "b"]),
        link(path=["model", "absent"]),
        link(path=["model", ["w"]]),
        link(file=1),
        link(file=-1),
        link(keys=["absent"]),
        link(dims=[3, 2]),
        link(dims=[1 << 40]),
        link(data_type=999),
    ],
    ids=str,
)
def test_a_malformed_record_is_refused(tmp_path, changes):
    with pytest.raises((tsf.CorruptFile, tsf.LimitExceeded)):
        tsf.load(snapshot(tmp_path, **changes), framework="numpy")
