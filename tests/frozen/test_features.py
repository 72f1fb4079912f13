"""What release 1.1 added, as it wrote it. If one of these fails, change the code, not the files."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import loops
import tensorstore_fmt as tsf
from tools import freeze, freeze_features, freeze_runs, second_reader
from tools.conformance import json_form

ROOT = Path(__file__).parent / "1.1" / "features"
ENDINGS = json.loads((ROOT / "endings.json").read_text())
# The feature that each file is there for, and what it holds.
FILES = {
    "objects.tsf": ("objects", freeze_features.objects),
    "base.tsf": ("exponents", lambda: freeze_features.weights(0)),
    "differences.tsf": ("differences", lambda: freeze_features.weights(9)),
    "grids/00000001-step-1.tsf": (
        "grids",
        lambda: freeze.sharded() | {"differs": freeze.pattern(4)},
    ),
}
# The snapshots are from another torch or processor.
pytestmark = pytest.mark.filterwarnings("ignore:The resumed run is no longer bit-exact")


@pytest.mark.parametrize("name", FILES)
def test_both_readers_find_what_was_saved(name):
    feature, tree = FILES[name]
    assert tsf.dumps(tsf.load(ROOT / name)) == tsf.dumps(tree())
    assert second_reader.read(ROOT / name) == json_form.of_file(ROOT / name)
    with tsf.open(ROOT / name) as file:
        assert file.version == (1, 1) and feature in file.features


def test_a_run_of_three_ranks_ends_in_one_process_with_its_skips_and_its_kept_weights(tmp_path):
    directory = shutil.copytree(ROOT / "any-ranks", tmp_path / "run")
    arguments = freeze_features.any_ranks(directory) | {"init": pytest.fail, "skip_steps": ()}
    assert freeze_runs.ending(arguments) == ENDINGS["any-ranks"]
    unbroken = freeze_features.any_ranks(tmp_path / "new") | {"seed": 0}
    simple = replace(freeze_runs.SIMPLE, ema_warmup=False)
    unbroken["plan"] = replace(unbroken["plan"], simple=simple)
    assert freeze_runs.ending(unbroken) == ENDINGS["any-ranks"]
    for step in (2, 4):
        frozen, new = (loops.read_weights(f"{tmp_path / one}@{step}") for one in ("run", "new"))
        assert tsf.dumps(frozen) == tsf.dumps(new)


@pytest.mark.parametrize("name", freeze_features.TRAINERS)
def test_another_trainers_run_resumes_in_mid_epoch_and_ends_as_the_unbroken_one_did(
    name, tmp_path, capsys
):
    model = freeze_features.TRAINERS[name](shutil.copytree(ROOT / name, tmp_path / "run"), None)
    assert f"at step {freeze_features.STOP}." in capsys.readouterr().err
    assert freeze_features.numbers(model) == pytest.approx(ENDINGS[name], abs=1e-4)
