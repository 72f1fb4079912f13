"""A snapshot is copied beside the next forward and backward pass, and still holds its step."""

import itertools
import threading

import pytest
import torch
from torch import nn

import loops
import tensorstore_fmt as tsf
from loops import Snapshots
from loops.events import StepStarted
from tensorstore_fmt.checkpoints import staging
from tests.loops.runs import bits, job, on, regression


@pytest.fixture
def late_copies(monkeypatch):
    """Hold each overlapped copy until the run waits for it, and log the order of things."""
    log, asked, copy = [], threading.Event(), staging.copy
    wait = tsf.Checkpoints.wait_for_copy

    def held(copies):
        if threading.current_thread().name == "tsf-save":
            assert asked.wait(60)
            asked.clear()
            log.append("copy")
        copy(copies)

    def asking(self):
        asked.set()
        return wait(self)

    monkeypatch.setattr(staging, "copy", held)
    monkeypatch.setattr("tensorstore_fmt.Checkpoints.wait_for_copy", asking)
    return log


def states(arguments, directory, **options):
    snapshots = Snapshots(directory, every_steps=1, keep_last=0, **options)
    loops.fit(**arguments | {"snapshots": snapshots})
    return [bits(loops.read_state(path)) for path in sorted(directory.glob("*.tsf"))]


def test_only_the_update_waits_for_the_copy(late_copies, tmp_path):
    arguments = regression(loops.Simple(1), sizes=[1, 1, 1])
    arguments["model"].bias.register_hook(lambda _: late_copies.append("backward"))
    arguments["optimizer"].register_step_pre_hook(lambda *_: late_copies.append("update"))
    states(arguments, tmp_path)
    # The second step is the trial, which shows that the forward pass leaves the weights alone.
    assert late_copies == ["backward", "update"] * 2 + ["backward", "copy", "update", "copy"]


def test_overlapped_snapshots_equal_those_in_the_foreground(late_copies, tmp_path):
    plan = loops.SimpleThenSWA(loops.Simple(2, ema=0.5), loops.SWA(2))
    found = states(job(plan), tmp_path / "a")
    assert "copy" in late_copies
    assert found == states(job(plan), tmp_path / "b", background=False)


def test_the_copy_is_finished_before_a_listener_may_change_the_weights(late_copies, tmp_path):
    def arguments():
        made = regression(loops.Simple(1))
        return made | {"listeners": [on(StepStarted, lambda _: made["model"].bias.data.add_(1))]}

    assert states(arguments(), tmp_path / "a") == states(arguments(), tmp_path / "b", overlap=False)


@pytest.mark.filterwarnings("error::loops.Notice")
def test_an_embedding_that_its_forward_pass_renorms_is_copied_first(late_copies, tmp_path):
    def arguments():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(4, 8, max_norm=0.5), nn.Linear(8, 1))
        batches = [(torch.tensor([n]), torch.ones(1, 1)) for n in range(4)]
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return regression(loops.Simple(1), model=model, optimizer=optimizer, train_loader=batches)

    found = states(arguments(), tmp_path / "a")
    assert "copy" in late_copies
    assert found == states(arguments(), tmp_path / "b", background=False)


def shrinking(change, from_step=1):
    made, steps = regression(loops.Simple(2)), itertools.count(1)

    def hook(module, inputs):
        if next(steps) >= from_step:
            change(module.weight)

    made["model"].register_forward_pre_hook(hook)
    return made


@pytest.mark.filterwarnings("error::loops.Notice")
def test_a_parameter_that_the_forward_pass_changes_through_data_is_copied_first(
    late_copies, tmp_path
):
    def shrink(weight):
        weight.data.mul_(0.9)

    found = states(shrinking(shrink), tmp_path / "a")
    assert "copy" in late_copies
    assert found == states(shrinking(shrink), tmp_path / "b", background=False)


def test_a_parameter_that_starts_to_move_later_drops_that_snapshot_and_ends_overlapping(
    late_copies, tmp_path
):
    shrink = torch.no_grad()(lambda weight: weight.mul_(0.9))
    with pytest.warns(loops.Notice, match="snapshot of step 2 was being copied"):
        found = states(shrinking(shrink, from_step=3), tmp_path / "a")
    assert late_copies == ["copy"]
    expected = states(shrinking(shrink, from_step=3), tmp_path / "b", background=False)
    assert found == expected[:1] + expected[2:]


def test_a_custom_step_never_overlaps(late_copies, tmp_path):
    def step(context, batch):
        context.backward(context.model(batch[0]).mean())
        context.update()

    assert len(states(regression(loops.Simple(1), loss=None, step=step), tmp_path)) == 4
    assert late_copies == []
