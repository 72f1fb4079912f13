"""A run that goes on with other validation data compares nothing with the old data's scores."""

import itertools
import math
import signal
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset

import loops
import tensorstore_fmt as tsf
from loops import events, schedules
from tests.loops.parallel_job import parallel
from tests.loops.runs import Augmented, bits, everything, interrupt, on
from tests.loops.snapshots.test_history import Preempted, die_at

pytestmark = pytest.mark.filterwarnings("ignore:Resuming with changed settings")

# The validation loss after each step. An epoch has one step, which adds 1 to the weight.
OLD = [9, 3, 2, 2.5, 2.6, 2.7, 2.8, 2.9, 3.0]
NEW = [99, 30, 20, 25, 26, 15, 17, 18, 19]


def counting(directory, table, plan, *heard, saving=(), **options):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)

    def step(context, batch):
        model.weight.data += 1
        return torch.zeros(())

    return loops.fit(
        model,
        torch.optim.SGD(model.parameters(), lr=1.0),
        [torch.zeros(1)],
        step=step,
        plan=plan,
        validation=[torch.zeros(1)] * (2 if table is OLD else 3),
        validation_loss=lambda model, batch: torch.tensor(float(table[int(model.weight)])),
        snapshots=loops.Snapshots(directory, allow_changes=["data"], **dict(saving)),
        listeners=list(heard),
        **options,
    )


def signal_after(count):
    heard = itertools.count(1)
    return lambda event: next(heard) == count and signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(("new", "best"), [(NEW, 5), ([0, 0.3, 0.1, *[0.2] * 6], 2)])
def test_a_finished_run_that_is_given_more_compares_with_the_best_on_the_new_data(
    tmp_path, new, best
):
    counting(tmp_path, OLD, loops.Simple(4))
    state = counting(tmp_path, new, loops.Simple(8)).state
    assert state.min_validation_loss == pytest.approx(new[best])
    assert loops.read_weights(tmp_path)["weight"] == best


@pytest.mark.parametrize("epochs", [2, 4])
def test_the_new_score_is_saved_by_a_start_that_trains_nothing(tmp_path, epochs):
    counting(tmp_path, OLD, loops.Simple(epochs))
    assert counting(tmp_path, NEW, loops.Simple(epochs)).state.min_validation_loss == 20
    counting(tmp_path, NEW, loops.Simple(5))
    assert loops.read_weights(tmp_path)["weight"] == 5


def test_a_branch_and_a_recovery_validate_the_best_again(tmp_path):
    plan = loops.Simple(8)
    with pytest.raises(Preempted):
        counting(tmp_path / "a", OLD, plan, die_at(4), saving={"every_steps": 3})
    branch = {"start_from": tmp_path / "a"}
    with pytest.raises(Preempted):
        counting(tmp_path / "b", NEW, plan, die_at(4), saving=branch)
    assert counting(tmp_path / "b", NEW, plan, saving=branch).state.min_validation_loss == 15
    errors = iter([OSError()])

    def fail(event):
        for error in errors:
            raise error

    with pytest.warns(loops.Notice):
        heard, recover = on(events.StepEnded, fail), loops.Recovery(OSError)
        result = counting(tmp_path / "a", NEW, plan, heard, recover=recover)
    assert result.state.min_validation_loss == 15


def torch_plateau(optimizer, total):
    return ReduceLROnPlateau(optimizer, factor=0.5, patience=2)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "schedule", [schedules.reduce_on_plateau(0.5, 3), schedules.by_epoch(torch_plateau)]
)
def test_wherever_the_data_changes_patience_and_plateau_wait_for_the_new_best(tmp_path, schedule):
    """The loss on the new data stalls after step 2 for two epochs, and after step 5 for good."""
    table = NEW + [19] * 3
    for count in range(11, 18):
        directory, saving = tmp_path / str(count), {"every_steps": 3}
        with pytest.raises(loops.Interrupted):
            counting(directory, OLD, loops.Simple(10, schedule, patience=4), signal_after(count))
        with pytest.raises(Preempted):
            plan = loops.Simple(10, schedule, patience=4)
            counting(directory, table, plan, die_at(7), saving=saving)
        result = counting(directory, table, loops.Simple(11, schedule, patience=4))
        assert (result.step, result.stop_reason) == (9, "patience"), count
        assert [row.learning_rate for row in result.history] == [1] * 8 + [0.5], count
        assert result.state.min_validation_loss == 15


def test_the_best_snapshots_are_ranked_by_the_new_data(tmp_path):
    saving = {"keep_best": 2, "keep_last": 1}
    counting(tmp_path, OLD, loops.Simple(4), saving=saving)
    counting(tmp_path, NEW, loops.Simple(4), saving=saving)
    assert tsf.Checkpoints(tmp_path, readonly=True).steps() == [2, 3, 4]
    counting(tmp_path, NEW, loops.Simple(8), saving=saving)
    assert tsf.Checkpoints(tmp_path, readonly=True).steps() == [5, 6, 8]


def test_a_best_model_without_a_finite_score_is_beaten_by_any(tmp_path):
    counting(tmp_path, OLD, loops.Simple(3))
    counting(tmp_path, [0, 0, math.nan, 7, 6], loops.Simple(4))
    assert loops.read_weights(tmp_path)["weight"] == 4


def other_data():
    return DataLoader(Augmented(10, seed=5), 4, shuffle=True)


@pytest.mark.parametrize("step", [3, 4])
def test_the_extra_validation_changes_no_bit_of_the_training(tmp_path, step):
    def arguments(name):
        found = everything(snapshots=loops.Snapshots(tmp_path / name, allow_changes=["data"]))
        return found | {"plan": found["plan"].simple}

    interrupt(arguments("a"), step)
    resumed = loops.fit(**arguments("a") | {"validation": other_data()}).state
    unbroken = loops.fit(**arguments("b")).state
    assert bits([resumed.model, resumed.optimizer]) == bits([unbroken.model, unbroken.optimizer])


class Drifting(nn.Linear):
    """Its output depends on a buffer that differs among the ranks until DDP sends rank 0's."""

    def __init__(self):
        super().__init__(32, 3)
        self.register_buffer("mean", torch.zeros(32))

    def forward(self, images):
        centred = images.flatten(1) - self.mean
        if self.training:
            self.mean.lerp_(images.flatten(1).mean(0), 0.5)
        return super().forward(centred)


def on_ranks(rank, kind, directory):
    def arguments(name):
        saving = loops.Snapshots(directory / name, allow_changes=["data"])
        plan = loops.Simple(2, eligible=[0])
        return parallel(kind, plan, lambda: nn.Sequential(Drifting()), snapshots=saving)

    data = Augmented(10, seed=5)
    data = TensorDataset(data.images, data.labels)
    interrupt(arguments("a"), 4)
    with warnings.catch_warnings(action="ignore"):
        resumed = loops.fit(**arguments("a") | {"validation": DataLoader(data, 5)}).state
    unbroken = loops.fit(**arguments("b")).state
    best = nn.Sequential(Drifting()).eval()
    best.load_state_dict(loops.read_weights(directory / "a", "best"))
    expected = F.cross_entropy(best(data.tensors[0]), data.tensors[1]).item()
    return bits(resumed.model) == bits(unbroken.model), resumed.min_validation_loss, expected


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_all_ranks_get_the_new_score_and_keep_their_bits(kind, ranks, tmp_path):
    for same, found, expected in ranks(2, on_ranks, kind, tmp_path):
        assert same and found == pytest.approx(expected)
