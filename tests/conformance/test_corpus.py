"""The library and the second reader, on the files of spec/conformance/."""

import ast
import json
import re
import struct
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

import tensorstore_fmt as tsf
from tensorstore_fmt.format import manifest
from tools import second_reader
from tools.conformance import corpus, json_form
from tools.conformance.corpus import ROOT

INDEX = json.loads((ROOT / "index.json").read_text())


def each(verdict):
    entries = INDEX[verdict]
    return pytest.mark.parametrize("entry", entries, ids=[Path(e["file"]).stem for e in entries])


@each("accept")
@pytest.mark.parametrize("read", [second_reader.read, json_form.of_file], ids=["second", "library"])
def test_a_valid_file_has_its_expected_content(entry, read):
    assert read(ROOT / entry["file"]) == json.loads((ROOT / entry["content"]).read_text())


@each("accept")
def test_a_packed_copy_of_a_valid_file_has_the_same_content(entry, tmp_path):
    with pytest.warns(match="only rank 0's") if "replicas" in entry["file"] else nullcontext():
        tsf.pack(ROOT / entry["file"], tmp_path / "copy.tsf", compress=True)
    expected = json.loads((ROOT / entry["content"]).read_text())
    assert second_reader.read(tmp_path / "copy.tsf") == expected


@pytest.mark.parametrize("read", [second_reader.read, json_form.of_file], ids=["second", "library"])
def test_only_its_own_rank_gets_a_replica(read):
    found = {rank: read(ROOT / "accept/replicas.tsf", rank) for rank in ((2, 3), (1, 3), (2, 4))}
    assert found[2, 3]["tree"]["data"] == struct.pack("<2f", 3, 4).hex()
    assert found[1, 3] == found[2, 4] == read(ROOT / "accept/replicas.tsf")


@each("reject")
def test_the_second_reader_refuses_a_file_for_its_own_rule(entry):
    with pytest.raises(second_reader.Refused, match=f"^{entry['rule']}$"):
        second_reader.read(ROOT / entry["file"])


@each("reject")
def test_the_library_refuses_a_file_that_breaks_a_rule(entry):
    error = {"invalid": tsf.CorruptFile, "newer": tsf.UnsupportedVersion}[entry["as"]]
    for read in (tsf.verify, tsf.load):
        with pytest.raises(error, match=r"\.tsf"):
            read(ROOT / entry["file"])


def test_every_rule_of_the_spec_has_a_file_that_breaks_it():
    spec = "".join(
        (ROOT.parent / name).read_text("utf-8") for name in ("format.md", "vocabulary.md")
    )
    rules = set(re.findall(r"\*\*([A-Z][0-9]+)\*\*", spec))
    assert rules == {entry["rule"] for entry in INDEX["reject"]}


def test_every_feature_is_known_to_both_readers_and_the_spec_and_has_a_valid_file():
    versions = (ROOT.parent / "format.md").read_text("utf-8").partition("## Features")[2]
    files = (second_reader.Container(ROOT / entry["file"]) for entry in INDEX["accept"])
    assert set(re.findall(r"^\| `(\w+)` \| 1\.", versions, re.MULTILINE)) == second_reader.FEATURES
    assert {feature for file in files for feature in file.features} == second_reader.FEATURES
    assert manifest._FEATURES == second_reader.FEATURES


def test_the_corpus_is_what_its_generator_makes():
    paths = [path for path in ROOT.rglob("*") if path.is_file() and path.suffix != ".md"]
    found = {path.relative_to(ROOT).as_posix(): path.read_bytes() for path in paths}
    assert found == corpus.files()


def test_the_second_reader_imports_nothing_of_ours():
    imported = set()
    for node in ast.walk(ast.parse(Path(second_reader.__file__).read_text())):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module)
    libraries = {"ml_dtypes", "msgpack", "numpy", "xxhash", "zstandard"}
    assert imported - sys.stdlib_module_names == libraries
