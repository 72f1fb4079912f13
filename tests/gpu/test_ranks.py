"""`fit` on two GPUs that meet through NCCL."""

import signal
from contextlib import suppress

import pytest

import loops
from loops.events import StepEnded
from tests.loops.runs import on
from tools import emulated_cuda
from tools.drills.rank_changes import job, outcome
from tools.starts import on_ranks

pytestmark = pytest.mark.gpu(devices=2)


def go_on(rank, directory, precision, stop):
    """Gives None if it has stopped after the step `stop`."""
    listener = on(StepEnded, lambda event: event.step == stop and signal.raise_signal(15))
    options = {"device": "cuda", "precision": precision, "non_finite": "skip"}
    with emulated_cuda.without_races(), suppress(loops.Interrupted):
        return outcome(job(snapshots=directory, listeners=[listener], **options))


@pytest.mark.parametrize("precision", [None, "float16"])
def test_global_accumulate_gives_one_gpus_bits_as_their_number_changes(precision, tmp_path):
    def run(size, name, stop=None):
        arguments = tmp_path / name, precision, stop
        return on_ranks(size, go_on, *arguments, method="forkserver", as_torchrun=True)

    assert run(2, "broken", stop=2) + run(1, "broken", stop=5) == [None] * 3
    (unbroken,) = run(1, "unbroken")
    assert unbroken and run(2, "broken") == [unbroken] * 2
