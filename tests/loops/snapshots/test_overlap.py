"""A snapshot is copied beside the next forward and backward pass, and still holds its step."""

import itertools
import threading
from threading import Semaphore

import pytest
import torch
from torch import nn

import loops
import tensorstore_fmt as tsf
from loops import Snapshots
from loops.events import StepStarted
from tests.gpu.overlap import held_back
from tests.loops.runs import bits, job, on, regression

pytestmark = pytest.mark.gpu


@pytest.fixture
def copies():
    with held_back() as copies:
        yield copies


def states(arguments, directory, **options):
    snapshots = Snapshots(directory, every_steps=1, keep_last=0, **options)
    loops.fit(**arguments | {"snapshots": snapshots, "device": "cuda"})
    return [bits(loops.read_state(path)) for path in sorted(directory.glob("*.tsf"))]


def test_the_copy_goes_on_beside_the_backward_pass_and_the_update_waits_for_it(tmp_path):
    arguments, in_backward, copied = regression(loops.Simple(1), sizes=[1] * 4), Semaphore(0), []
    arguments["model"].cuda().bias.register_hook(
        lambda _: in_backward.release() if copied else None
    )
    arguments["optimizer"].register_step_pre_hook(lambda *_: copied.append(copies.overlapped))
    with held_back(lambda: in_backward.acquire(timeout=60)) as copies:
        states(arguments, tmp_path)
    assert copied == [0, 1, 2, 3]


@pytest.mark.filterwarnings("error::loops.Notice")
def test_overlapped_snapshots_equal_those_in_the_foreground(copies, tmp_path):
    plan = loops.SimpleThenSWA(loops.Simple(2, ema=0.5), loops.SWA(2))
    found = states(job(plan), tmp_path / "a")
    assert copies.overlapped
    assert found == states(job(plan), tmp_path / "b", background=False)


def test_the_copy_is_finished_before_a_listener_may_change_the_weights(copies, tmp_path):
    def arguments():
        made = regression(loops.Simple(1))
        return made | {"listeners": [on(StepStarted, lambda _: made["model"].bias.data.add_(1))]}

    assert states(arguments(), tmp_path / "a") == states(arguments(), tmp_path / "b", overlap=False)


@pytest.mark.filterwarnings("error::loops.Notice")
def test_an_embedding_that_its_forward_pass_renorms_is_copied_first(copies, tmp_path):
    def arguments():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(4, 8, max_norm=0.5), nn.Linear(8, 1))
        batches = [(torch.tensor([n]), torch.ones(1, 1)) for n in range(4)]
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return regression(loops.Simple(1), model=model, optimizer=optimizer, train_loader=batches)

    found = states(arguments(), tmp_path / "a")
    assert copies.overlapped
    assert found == states(arguments(), tmp_path / "b", background=False)


def shrinking(change, from_step=1):
    made, steps = regression(loops.Simple(2)), itertools.count(1)

    def hook(module, inputs):
        if next(steps) >= from_step:
            change(module.weight)

    made["model"].register_forward_pre_hook(hook)
    return made


@pytest.mark.parametrize("from_step", [2, 3])
@pytest.mark.parametrize(
    "change", [torch.no_grad()(lambda one: one.mul_(0.9)), lambda one: one.data[0, 1].add_(1e-4)]
)
def test_a_change_in_the_forward_pass_drops_that_snapshot_and_ends_overlapping(
    copies, tmp_path, change, from_step
):
    with pytest.warns(loops.Notice, match="changed while a snapshot was copying it"):
        found = states(shrinking(change, from_step), tmp_path / "a")
    assert copies.overlapped == from_step - 1
    expected = states(shrinking(change, from_step), tmp_path / "b", background=False)
    assert found == expected[: from_step - 2] + expected[from_step - 1 :]


def test_a_dropped_snapshot_is_taken_again_without_waiting_for_the_interval(copies, tmp_path):
    def wait_for_the_proof(event):
        if isinstance(event, loops.events.StepEnded) and event.step == 6:
            for thread in [one for one in threading.enumerate() if one.name == "tsf-save"]:
                thread.join()

    wait_for_the_proof.observer = True
    arguments = shrinking(lambda weight: weight.data.mul_(0.9), from_step=5)
    arguments |= {"plan": loops.Simple(3), "snapshots": Snapshots(tmp_path, every_steps=4)}
    arguments |= {"listeners": [wait_for_the_proof], "device": "cuda"}
    with pytest.warns(loops.Notice, match="taken again"):
        loops.fit(**arguments)
    first, *later = tsf.Checkpoints(tmp_path).steps()
    assert 4 < first < 8 and later == [8, 9]


def test_a_custom_step_never_overlaps(copies, tmp_path):
    def step(context, batch):
        context.backward(context.model(batch[0]).mean())
        context.update()

    assert len(states(regression(loops.Simple(1), loss=None, step=step), tmp_path)) == 4
    assert not copies.overlapped
