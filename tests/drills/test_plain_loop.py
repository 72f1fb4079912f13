"""A seeded sample of the generated scripts, and proof that it finds each fault that is put back."""

import sys
from contextlib import nullcontext
from unittest import mock

import pytest

from loops.state.found import FoundState
from tests import processes
from tools.oracle import hidden, plain
from tools.oracle.checks import described, disagreement
from tools.oracle.faults import FAULTS
from tools.oracle.set_ups import generate
from tools.starts import on_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the drills need fork and /proc")

SAMPLE = range(80)
# The first set-up of the sample that finds each fault, and what it finds different.
FOUND_BY = {
    "fit reseeds with 0": (0, "the runs' digests"),
    "the loader's seed is 0": (76, "the runs' digests"),
    "a pretrained backbone stays in evaluation mode": (6, "the layers' modes"),
    "an observer changes the run": (1, "the layers' modes"),
    "labels are never shifted": (3, "the weights"),
    "a refilled buffer is not copied": (69, "the samples"),
    "a sampler is drawn ahead": (14, "the samples"),
    "set_epoch is always called": (36, "the samples"),
    "a resumed stream repeats its first epoch": (30, "the verdict"),
    "a pass goes on after a break": (14, "the samples"),
    "ranks that torchrun did not start train alone": (21, "the samples"),
    "a stream is never divided": (7, "the samples"),
    "a rank's own data is divided again": (15, "the samples"),
    "padded batches are weighted by rows": (1, "the reported numbers"),
    "a batch of weight 0 spoils the gradients": (13, "Diverged"),
    "probabilities are taken for logits": (45, "the reported numbers"),
    "the final weights have the last validation's score": (7, "the reported score"),
    "the curve is a step late": (1, "the reported curve"),
}


def disagreements(rank, cases):
    """In a process of its own, since one with threads must not fork."""
    plain.import_libraries()
    return [disagreement(plain.compare, generate(n), *[FAULTS[f]] if f else []) for n, f in cases]


def found_in(cases):
    return on_ranks(1, disagreements, cases, method=processes.context.get_start_method())[0]


FINDERS = sorted({number for number, _ in FOUND_BY.values()})
OTHERS = [number for number in SAMPLE if number not in FINDERS]


@pytest.mark.parametrize(
    "numbers", [FINDERS, *(pytest.param(OTHERS[at::2], marks=pytest.mark.slow) for at in (0, 1))]
)
def test_generated_scripts_agree_with_the_plain_loop_unbroken_and_killed(numbers):
    found = zip(numbers, found_in([(number, None) for number in numbers]), strict=True)
    assert {described(generate(number)): one for number, one in found if one} == {}


def test_the_sample_fails_when_any_fault_is_put_back():
    assert FOUND_BY.keys() == FAULTS.keys()
    found = found_in([(number, fault) for fault, (number, _) in FOUND_BY.items()])
    for (fault, (number, what)), one in zip(FOUND_BY.items(), found, strict=True):
        assert number in SAMPLE and str(one).startswith(what), fault


def hidden_disagreements(rank, set_ups, is_blind):
    hidden.import_libraries()
    with mock.patch.object(FoundState, "digests", lambda _: ()) if is_blind else nullcontext():
        return [found for one in set_ups if (found := disagreement(hidden.compare, one))]


@pytest.mark.parametrize("count", [8, pytest.param(24, marks=pytest.mark.slow)])
def test_scripts_with_hidden_state_get_true_verdicts_unless_the_first_stage_is_blind(count):
    def found(*arguments):
        method = processes.context.get_start_method()
        return on_ranks(1, hidden_disagreements, *arguments, method=method)[0]

    assert found(list(map(hidden.generate, range(count))), False) == []
    (blind,) = found([hidden.SetUp(hidden="average", place="closure", save_every=4)], True)
    assert blind.startswith("the verdict")
