"""What 1.1 and 1.2 added, as they wrote it. If one fails, change the code, and never the files."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import loops
import tensorstore_fmt as tsf
from tools import second_reader
from tools.conformance import json_form
from tools.freeze import files, hosts, runs

ROOT = Path(__file__).parent
NEWEST = ROOT / ".".join(tsf.__version__.split(".")[:2])
# The minor version and the features that each file is there for, and what it holds.
FILES = {
    "objects.tsf": (1, {"objects"}, files.objects),
    "base.tsf": (1, {"exponents"}, lambda: files.weights(0)),
    "differences.tsf": (1, {"differences"}, lambda: files.weights(9)),
    "grids/00000001-step-1.tsf": (
        1,
        {"grids"},
        lambda: files.sharded() | {"differs": files.pattern(4)},
    ),
    "base-tensors.tsf": (2, {"base_tensors"}, lambda: files.weights(9)),
    "template.tsf": (2, {"templates", "empty_tokens"}, files.vocabulary_with_a_template),
    "places.tsf": (2, set(), files.placed),
}
RUNS = [f"1.1/features/{host}" for host in hosts.HOSTS if host != "job"]
RUNS += [f"1.2/{task}/{host}" for task in hosts.TASKS for host in hosts.HOSTS]
# The snapshots are from another torch or processor.
pytestmark = pytest.mark.filterwarnings("ignore:The resumed run is no longer bit-exact")


def ending_of(run):
    return json.loads((run.parent / "endings.json").read_text())[run.name]


@pytest.mark.parametrize(
    ("release", "name"), [(f"1.{n}", name) for name in FILES for n in range(FILES[name][0], 3)]
)
def test_both_readers_find_what_was_saved(release, name):
    (minor, features, tree), path = FILES[name], ROOT / release / "features" / name
    assert tsf.dumps(tsf.load(path)) == tsf.dumps(tree())
    assert second_reader.read(path) == json_form.of_file(path)
    with tsf.open(path) as file:
        assert file.version == (1, minor) and features <= set(file.features)


def test_tensors_keep_their_places():
    with tsf.open(ROOT / "1.2/features/places.tsf") as file:
        assert [one.options.place for one in file.lazy().values()] == ["accelerator", "pinned"]


def test_this_release_is_frozen_with_every_feature():
    found = [second_reader.Container(path) for path in NEWEST.rglob("*.tsf")]
    assert {feature for file in found for feature in file.features} == second_reader.FEATURES
    assert any(file.replicas for file in found)


@pytest.mark.parametrize("run", RUNS)
def test_both_readers_find_the_same_in_a_hosts_snapshot(run):
    (path,) = (ROOT / run).glob("*.tsf")
    assert second_reader.read(path) == json_form.of_file(path)


@pytest.mark.parametrize("release", ["1.1", "1.2"])
def test_a_run_of_three_ranks_ends_in_one_process_with_its_skips_and_its_kept_weights(
    release, tmp_path
):
    directory = shutil.copytree(run := ROOT / release / "features/any-ranks", tmp_path / "run")
    arguments = runs.any_ranks_job(directory) | {"init": pytest.fail, "skip_steps": ()}
    assert runs.digest_at_end(arguments) == ending_of(run)
    unbroken = runs.any_ranks_job(tmp_path / "new")
    if release == "1.1":  # It had other defaults.
        simple = replace(runs.SIMPLE, ema_warmup=False)
        unbroken |= {"seed": 0, "plan": replace(unbroken["plan"], simple=simple)}
    assert runs.digest_at_end(unbroken) == ending_of(run)
    for step in (2, 4):
        frozen, new = (loops.read_weights(f"{tmp_path / one}@{step}") for one in ("run", "new"))
        assert tsf.dumps(frozen) == tsf.dumps(new)


@pytest.mark.parametrize("run", RUNS)
def test_a_hosts_run_resumes_in_mid_epoch_and_ends_as_the_unbroken_one_did(run, tmp_path, capsys):
    _, task, host = run.split("/")
    directory = shutil.copytree(ROOT / run, tmp_path / "run")
    model = hosts.HOSTS[host](hosts.TASKS[task], directory, None)
    assert f"at step {hosts.STOP}{',' if host == 'job' else '.'}" in capsys.readouterr().err
    expected = ending_of(ROOT / run)
    assert hosts.numbers(model) == (
        expected if task == "exact" else pytest.approx(expected, abs=1e-4)
    )
