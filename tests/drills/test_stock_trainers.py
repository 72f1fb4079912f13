"""A seeded sample of scripts beside the stock trainers, and proof that it finds put-back faults."""

import importlib
import itertools
import sys
from functools import partial
from unittest import mock

import pytest

from tests import processes
from tools.oracle.checks import described, disagreement
from tools.starts import on_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the drills need fork and /proc")

SAMPLES = {
    "transformers": (3, 13, 32, 42, 45, 47, 54, 55),
    "accelerate": (0, 1, 43, 58, 65, 69),
}
_LOADER = "loops.integrations.prepared.PreparedLoader"
# The oracle, a set-up of its sample, the function that is disabled, and what is found different.
FAULTS = {
    "a sampler's own seeding is lost": (
        *("transformers", 3),
        *(f"{_LOADER}._has_self_seeding_sampler", "the weights:"),
    ),
    "a stateful loader's file is stale": (
        *("accelerate", 1),
        *(f"{_LOADER}._tell_stock", "the files:"),
    ),
    "a loader's position is not restored": (
        *("accelerate", 0),
        *(f"{_LOADER}.load_state_dict", "the logs after a kill:"),
    ),
}


def disabled(*arguments):
    return None


def disagreements(rank, count):
    """In a process of its own, since one with threads must not fork."""
    oracles = {name: importlib.import_module(f"tools.oracle.{name}") for name in SAMPLES}
    for oracle in oracles.values():
        oracle.import_libraries()
    found = {name: {} for name in SAMPLES}
    for name, oracle in oracles.items():
        for set_up in map(oracle.generate, SAMPLES[name][:count]):
            found[name][described(set_up)] = disagreement(oracle.compare, set_up)
    for fault, (name, number, function, _) in FAULTS.items():
        put_back = partial(mock.patch, function, disabled)
        found[fault] = disagreement(oracles[name].compare, oracles[name].generate(number), put_back)
    return found


@pytest.mark.parametrize("count", [3, pytest.param(None, marks=pytest.mark.slow)])
def test_generated_scripts_agree_with_the_stock_classes_and_each_fault_is_found(count):
    """One test, because importing the libraries takes a quarter of its time."""
    (found,) = on_ranks(1, disagreements, count, method=processes.context.get_start_method())
    assert {one: what for name in SAMPLES for one, what in found[name].items() if what} == {}
    for fault, (name, number, _, what) in FAULTS.items():
        assert number in SAMPLES[name][:count] and str(found[fault]).startswith(what), fault


def with_hidden_state(rank, names, kills):
    oracle = importlib.import_module("tools.oracle.transformers")
    oracle.import_libraries()
    cases = itertools.product(names, ("SIGTERM", "SIGKILL"), kills)
    set_ups = [oracle.SetUp(name, dropout=True, signal=how, kill=at) for name, how, at in cases]
    return {
        described(one): found for one in set_ups if (found := disagreement(oracle.compare, one))
    }


HIDDEN = (
    *("GRPO", "DPO with a moving reference", "sentences with weights in the loss"),
    *("average in a callback", "counter in a module"),
)


@pytest.mark.parametrize(
    ("names", "kills"),
    [
        (HIDDEN[1::2], [3]),
        pytest.param([*HIDDEN, "layerwise GaLore"], range(1, 7), marks=pytest.mark.slow),
    ],
)
def test_trainers_with_state_that_nobody_named_end_on_the_stock_bits(names, kills):
    if "layerwise GaLore" in names:
        pytest.importorskip("galore_torch")
    method = processes.context.get_start_method()
    assert on_ranks(1, with_hidden_state, names, kills, method=method) == [{}]


def experiments(rank, root):
    drill = importlib.import_module("tools.drills.experiments").drill
    return drill(root, rounds=1, seed=0, only="folds|alpha|twice|stages")


@pytest.mark.slow
def test_killed_scripts_with_several_trainings_end_with_the_stock_models(tmp_path):
    (counts,) = on_ranks(1, experiments, tmp_path, method=processes.context.get_start_method())
    assert counts["scripts"] == 6
