"""Runs that each release left in each stage resume to the very bits that it reached."""

import json
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import loops
from tests.distributed.ranks import Group
from tools.freeze import runs

ROOT = Path(__file__).parent


def endings(stages):
    return json.loads((stages / "endings.json").read_text())


def resumed(rank, name, directory):
    arguments = runs.line_job(name, loops.Snapshots(directory, resume="must"))
    torch.nn.init.zeros_(arguments["model"].slope)  # Only the snapshot leads to the right weights.
    with warnings.catch_warnings():
        warnings.simplefilter("error", loops.Notice)
        # The snapshot is from another torch or processor, which this job does not depend on.
        warnings.filterwarnings("ignore", "The resumed run is no longer bit-exact")
        warnings.filterwarnings("ignore", "This start counts as .* model is freshly initialised")
        return runs.digest_at_end(arguments)


@pytest.mark.parametrize("name", ["simple", "swa", "simple-then-swa"])
def test_an_unbroken_run_with_the_earlier_defaults_has_the_bits_of_release_1_0(name):
    simple = replace(runs.SIMPLE, ema_warmup=False)
    plans = {"simple": simple, "simple-then-swa": loops.SimpleThenSWA(simple, runs.SWA)}
    earlier = {"seed": 0, "plan": plans.get(name, runs.SWA)}
    found = [runs.digest_at_end(runs.line_job(name, None) | earlier)]
    assert found == endings(ROOT / "1.0/stages")[name] == endings(ROOT / "1.1/stages")[name]


@pytest.mark.parametrize("name", ["simple", "swa", "simple-then-swa"])
def test_an_unbroken_run_has_the_bits_of_release_1_2(name):
    assert [runs.digest_at_end(runs.line_job(name, None))] == endings(ROOT / "1.2/stages")[name]


@pytest.mark.parametrize(
    "stage", sorted(ROOT.glob("*/stages/s*/*")), ids=lambda path: str(path.relative_to(ROOT))
)
def test_a_run_resumes_from_any_stage(stage, tmp_path):
    name = stage.parent.name
    found = resumed(0, name, shutil.copytree(stage, tmp_path / "run"))
    assert [found] == endings(stage.parents[1])[name]


def test_a_run_on_two_ranks_resumes_from_each_phase_and_when_finished(tmp_path):
    stages = sorted(ROOT.glob("*/stages/two-ranks/*"))
    assert len(stages) == 12
    with Group(2) as ranks:
        for stage in stages:
            directory = shutil.copytree(stage, tmp_path / stage.relative_to(ROOT))
            expected = endings(stage.parents[1])["two-ranks"]
            assert ranks.run(resumed, "two-ranks", directory) == expected, stage
