"""A copy that goes on after `save` has returned holds the bytes of the call, or is dropped."""

import threading

import pytest
import torch

import tensorstore_fmt as tsf
from tensorstore_fmt.internal import RunDirectory
from tests.compare import assert_same
from tests.gpu.overlap import held_back

pytestmark = pytest.mark.gpu


@pytest.fixture
def go():
    """Overlapped copies are held back until this is set."""
    event = threading.Event()
    with held_back(lambda: event.wait(60)) as copies:
        yield event
    assert copies.overlapped


def test_overlapped_tensors_are_saved_and_the_others_are_copied_at_once(tmp_path, go):
    model = torch.nn.BatchNorm1d(1000).cuda()
    expected = tsf.loads(tsf.dumps(model))
    with tsf.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, model, background=True, overlap=model.parameters())
        model(torch.randn(4, 1000).cuda()).square().sum().backward()
        go.set()
        assert checkpoints.wait_for_copy()
        torch.optim.SGD(model.parameters(), 1.0).step()
        assert_same(checkpoints.load(), expected)


CHANGES = {
    "in place": lambda weight: weight.mul_(2),
    "one element, through data": lambda weight: weight.data[77, 123].add_(1e-3),
    "one bit": lambda weight: weight.data.view(torch.uint8)[5, 0].bitwise_xor_(1),
    "two rows swapped": lambda weight: weight.data[:2].copy_(weight[:2].flip(0)),
    "two signs": lambda weight: weight.data[0, 1:4:2].neg_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_before_the_copy_drops_that_checkpoint(tmp_path, go, change):
    weight = torch.randn(300, 999).cuda()
    with tsf.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, [weight], background=True, overlap=[weight])
        CHANGES[change](weight)
        go.set()
        assert not checkpoints.wait_for_copy()
        checkpoints.wait()
        assert checkpoints.steps() == []


def test_a_script_that_never_asks_is_warned_of_a_dropped_checkpoint(tmp_path, go):
    embedding = torch.nn.Embedding(10, 50, max_norm=0.1).cuda()
    with tsf.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, embedding, background=True, overlap=embedding.parameters())
        embedding(torch.tensor([2]).cuda())
        go.set()
        with pytest.warns(UserWarning, match="dropped"):
            checkpoints.wait()


def test_on_the_host_no_change_after_the_call_can_cost_the_checkpoint(tmp_path):
    weight = torch.ones(3_000_000)
    with tsf.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, weight, background=True, overlap=[weight])
        weight.data[-1] = 2
        assert checkpoints.wait_for_copy() and checkpoints.load().eq(1).all()


@pytest.mark.parametrize("fused", [False, True])
def test_an_optimizers_step_waits_for_an_overlapped_copy(tmp_path, fused):
    weight = torch.nn.Parameter(torch.zeros(1000).cuda())
    weight.grad = torch.ones(1000).cuda()
    with held_back() as copies, tsf.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, [weight], background=True, overlap=[weight])
        torch.optim.SGD([weight], 1.0, fused=fused).step()
        assert copies.overlapped and checkpoints.wait_for_copy()
        assert not checkpoints.load()[0].any()


def test_a_closure_runs_beside_an_overlapped_copy_and_the_update_waits_for_it(tmp_path, go):
    weight = torch.nn.Parameter(torch.ones(1000).cuda())

    def closure():
        weight.sum().backward()
        threading.Timer(0.05, go.set).start()

    with tsf.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, {"weight": weight}, background=True, overlap=[weight])
        torch.optim.SGD([weight], 1.0).step(closure=closure)
        assert checkpoints.wait_for_copy()
    assert tsf.load(tmp_path)["weight"].eq(1).all() and not weight.any()


def test_work_that_follows_a_dropped_snapshot_is_not_told_of_a_commit(tmp_path, go):
    weight, commits = torch.randn(300, 999).cuda(), []
    with RunDirectory(tmp_path) as run:
        run.save(1, [weight], background=True, overlap=[weight])
        weight.mul_(2)
        run._saves.afterwards(commits.append)
        go.set()
        assert not run.wait_for_copy()
        run.wait()
    assert commits == [False]
