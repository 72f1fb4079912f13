"""Files that release 1.0 wrote. If one of these fails, change the code and never the files."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import loops
import tensorstore_fmt as tsf
from tools import freeze, second_reader
from tools.conformance import json_form
from tools.fuzz.targets import command

ROOT = Path(__file__).parent / "1.0"
RUNS = json.loads((ROOT / "runs.json").read_text())
# Each file's features, and what it holds.
FILES = {
    "plain.tsf": ((), freeze.plain),
    **{
        f"compressed-{name}.tsf": (("compression",), lambda tree=tree: tree)
        for name, tree in freeze.compressed().items()
    },
    "vocabulary.tsf": ((), freeze.vocabulary),
    "incremental/00000001-step-1.tsf": (("references",), lambda: freeze.incremental(1)),
    "incremental/00000002-step-2.tsf": (("references",), lambda: freeze.incremental(2)),
    "sharded/00000001-step-1.tsf": (
        ("references", "shards"),
        lambda: freeze.sharded() | {"position": [10, 11]},
    ),
}
STATES = {
    "simple": loops.SimpleLoopState,
    "swa": loops.SWALoopState,
    "simple-then-swa": loops.SimpleThenSWALoopState,
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", FILES)
def test_both_readers_find_what_was_saved(name):
    features, tree = FILES[name]
    metadata = freeze.METADATA if name == "plain.tsf" else {}
    expected = {"tree": json_form.of(tree()), "metadata": json_form.of(metadata)}
    assert json_form.of_file(ROOT / name) == expected
    assert second_reader.read(ROOT / name) == expected
    with tsf.open(ROOT / name) as file:
        assert (file.version, file.features) == ((1, 0), features)


def test_the_compressed_files_have_every_codec_and_every_width():
    found = set()
    for path in ROOT.glob("compressed-*.tsf"):
        data, at = path.read_bytes(), 64
        for _, stored, codec, _ in second_reader.Container(path).manifest["chunks"]:
            found.add((codec, data[at] if codec == 2 else None))
            at += stored
    assert found == {(0, None), (1, None), (2, 1), (2, 2), (2, 4), (2, 8)}


def test_the_vocabularies_give_the_same_ids():
    vocabularies = tsf.load(ROOT / "vocabulary.tsf")
    assert vocabularies["longest"].encode("abcab!<end>").tolist() == [2, 1, 0, 3]
    assert vocabularies["first"].encode("abc").tolist() == list(b"abc")


def test_an_incremental_directory_goes_on_with_its_old_data(tmp_path):
    directory = shutil.copytree(ROOT / "incremental", tmp_path / "run")
    state = freeze.incremental(0)
    with tsf.Checkpoints(directory, keep_last=1, incremental=True) as checkpoints:
        assert checkpoints.restore(state) == 2
        assert json_form.of(state) == json_form.of(freeze.incremental(2))
        checkpoints.save(3, freeze.incremental(3))
        with tsf.open(checkpoints.path()) as file:
            assert "data/00000001-step-1.tsf" in {entry.location for entry in file.tensor_lists}
            assert json_form.of(file.load()) == json_form.of(freeze.incremental(3))


@pytest.mark.parametrize("name", RUNS)
def test_a_snapshot_has_its_content(name):
    (path,) = (ROOT / name).glob("*.tsf")
    assert freeze.content_hash(json_form.of_file(path)) == RUNS[name]["content"]
    assert type(loops.read_state(ROOT / name)) is STATES[name]
    status, text = command("inspect", ROOT / name, "--json")
    assert (status, json.loads(text)["loop"]["step"]) == (0, freeze.RUNS[name][1])


@pytest.mark.filterwarnings("ignore::loops.errors.Notice")  # About another torch or processor.
@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_in_mid_epoch_and_ends_as_the_unbroken_one_did(name, tmp_path):
    arguments = freeze.job(name, shutil.copytree(ROOT / name, tmp_path / "run"))
    for parameter in arguments["model"].parameters():
        torch.nn.init.zeros_(parameter)  # Only the snapshot can lead to the right weights.
    result, numbers = freeze.ending(arguments)
    assert result.finished and result.resumed_from is not None and result.resume_verified is None
    assert numbers == pytest.approx(RUNS[name]["unbroken"], abs=1e-4)
