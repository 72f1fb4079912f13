"""Files that each release wrote. If one of these fails, change the code and never the files."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import loops
import tensorstore_fmt as tsf
from tools import second_reader
from tools.conformance import json_form
from tools.freeze import files, runs
from tools.fuzz.targets import command

RELEASES = sorted(Path(__file__).parent.glob("1.*"))
# Each file's features, and what it holds.
FILES = {
    "plain.tsf": ((), files.plain),
    **{
        f"compressed-{name}.tsf": (("compression",), lambda tree=tree: tree)
        for name, tree in files.compressed().items()
    },
    "vocabulary.tsf": ((), files.vocabulary),
    "incremental/00000001-step-1.tsf": (("references",), lambda: files.incremental(1)),
    "incremental/00000002-step-2.tsf": (("references",), lambda: files.incremental(2)),
    "sharded/00000001-step-1.tsf": (
        ("references", "shards"),
        lambda: files.sharded() | {"position": [10, 11]},
    ),
}
STATES = {
    "simple": loops.SimpleLoopState,
    "swa": loops.SWALoopState,
    "simple-then-swa": loops.SimpleThenSWALoopState,
}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def root(request):
    return request.param


def recorded(root):
    return json.loads((root / "runs.json").read_text())


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", FILES)
def test_both_readers_find_what_was_saved(root, name):
    features, tree = FILES[name]
    metadata = files.METADATA if name == "plain.tsf" else {}
    expected = {"tree": json_form.of(tree()), "metadata": json_form.of(metadata)}
    assert json_form.of_file(root / name) == expected
    assert second_reader.read(root / name) == expected
    with tsf.open(root / name) as file:
        may_be_fast = root.name != "1.0" and "compression" in features
        assert file.version == (1, int(may_be_fast))
        assert may_be_fast or file.features == features


def test_the_compressed_files_have_every_codec_and_every_width():
    found = set()
    for path in RELEASES[0].glob("compressed-*.tsf"):
        data, at = path.read_bytes(), 64
        for _, stored, codec, _ in second_reader.Container(path).manifest["chunks"]:
            found.add((codec, data[at] if codec == 2 else None))
            at += stored
    assert found == {(0, None), (1, None), (2, 1), (2, 2), (2, 4), (2, 8)}


def test_the_vocabularies_give_the_same_ids(root):
    vocabularies = tsf.load(root / "vocabulary.tsf")
    assert vocabularies["longest"].encode("abcab!<end>").tolist() == [2, 1, 0, 3]
    assert vocabularies["first"].encode("abc").tolist() == list(b"abc")


def test_an_incremental_directory_goes_on_with_its_old_data(root, tmp_path):
    directory = shutil.copytree(root / "incremental", tmp_path / "run")
    state = files.incremental(0)
    with tsf.Checkpoints(directory, keep_last=1, incremental=True) as checkpoints:
        assert checkpoints.restore(state) == 2
        assert json_form.of(state) == json_form.of(files.incremental(2))
        checkpoints.save(3, files.incremental(3))
        with tsf.open(checkpoints.path()) as file:
            assert "data/00000001-step-1.tsf" in {entry.location for entry in file.tensor_lists}
            assert json_form.of(file.load()) == json_form.of(files.incremental(3))


@pytest.mark.parametrize("name", runs.NETWORK_RUNS)
def test_a_snapshot_has_its_content(root, name):
    (path,) = (root / name).glob("*.tsf")
    assert runs.content_hash(json_form.of_file(path)) == recorded(root)[name]["content"]
    assert type(loops.read_state(root / name)) is STATES[name]
    status, text = command("inspect", root / name, "--json")
    assert (status, json.loads(text)["loop"]["step"]) == (0, runs.NETWORK_RUNS[name][1])


@pytest.mark.filterwarnings("ignore::loops.errors.Notice")  # About another torch or processor.
@pytest.mark.parametrize("name", runs.NETWORK_RUNS)
def test_a_run_resumes_in_mid_epoch_and_ends_as_the_unbroken_one_did(root, name, tmp_path):
    arguments = runs.network_job(name, shutil.copytree(root / name, tmp_path / "run"))
    for parameter in arguments["model"].parameters():
        torch.nn.init.zeros_(parameter)  # Only the snapshot can lead to the right weights.
    result, numbers = runs.numbers_at_end(arguments)
    assert result.finished and result.resumed_from is not None and result.resume_verified is None
    assert numbers == pytest.approx(recorded(root)[name]["unbroken"], abs=1e-4)
