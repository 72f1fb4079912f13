"""The emulated GPU notices the mistakes that the other tests rely on it to notice."""

import os
import threading

import pytest
import torch
import torch.distributed as dist

from tools.emulated_cuda import calls_on, counts, without_races
from tools.starts import on_ranks

pytestmark = pytest.mark.gpu(emulated=True, races=True)


def test_a_copy_to_pinned_memory_arrives_only_with_a_wait():
    host = torch.zeros(3).pin_memory()
    host.copy_(torch.ones(3, device="cuda"), non_blocking=True)
    assert not host.any()
    torch.cuda.current_stream().synchronize()
    assert host.all()


def read_on_another_stream(careful):
    values, side = torch.ones(3, device="cuda"), torch.cuda.Stream()
    if careful:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()
    torch.cuda.synchronize()


def reuse_what_another_stream_reads(careful):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        values = torch.ones(3, device="cuda")
    side.synchronize()
    values.sum()
    if careful:
        values.record_stream(torch.cuda.current_stream())
    del values
    with torch.cuda.stream(side):
        torch.zeros(3, device="cuda")


@pytest.mark.parametrize("work", [read_on_another_stream, reuse_what_another_stream_reads])
def test_a_race_is_reported_and_its_cure_is_not(work):
    with without_races():
        work(careful=True)
    with pytest.raises(AssertionError, match="does not wait for"), without_races():
        work(careful=False)


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.cpu, torch.nonzero, bool])
def test_a_read_counts_as_one_wait_and_a_kernel_as_none(read):
    before = counts()["syncs"]
    read(torch.ones(1, device="cuda") + 1)
    assert counts()["syncs"] == before + 1


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_an_operator_refuses_two_devices(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device=other)


def test_a_new_thread_calls_device_0_and_a_forked_child_is_counted():
    event, before = torch.cuda.Stream(1).record_event(), calls_on(0)
    thread = threading.Thread(target=event.synchronize)
    thread.start(), thread.join()
    assert calls_on(0) == before + 1
    before = counts()["after_fork"]
    if not (child := os.fork()):
        event.synchronize()
        os._exit(0)
    os.waitpid(child, 0)
    assert counts()["after_fork"] == before + 1


def add_up(rank):
    dist.init_process_group("nccl")
    dist.all_reduce(total := torch.full((2,), rank + 1, device=f"cuda:{rank}"))
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(total.cpu())
    return total.tolist()


def test_nccl_takes_tensors_on_the_device_alone():
    assert on_ranks(2, add_up, method="forkserver", as_torchrun=True) == [[3, 3]] * 2
