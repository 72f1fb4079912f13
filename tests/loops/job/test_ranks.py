"""A `Job` on several ranks, under DDP and FSDP2."""

import signal
from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import loops
from tools.starts import on_ranks

from .scripts import crash, network, plain, start


def training(rank, is_sharded, begin):
    """It exchanges the gradients of every second batch only."""
    ranks = torch.distributed.get_world_size()
    model, data = network()[0], torch.randn(16 * ranks, 3)
    if is_sharded:
        del model[1]
        fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)))
    else:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loader = DataLoader(data, 4, sampler=(sampler := DistributedSampler(data)))
    torch.manual_seed(rank)
    with begin(model=model, optimizer=optimizer, losses=[]) as job:
        for epoch in job.epochs(2):
            sampler.set_epoch(epoch)
            for index, batch in job.batches(loader):
                if is_sharded:
                    model.set_requires_gradient_sync(index % 2 == 1)
                else:
                    model.require_backward_grad_sync = index % 2 == 1
                (loss := model(batch).square().mean()).backward()
                if index % 2:
                    optimizer.step()
                    optimizer.zero_grad()
                job.losses.append(loss.item())
                job.log(loss=loss)
    own = (one.to_local() if is_sharded else one for one in model.state_dict().values())
    return job.losses, [one.tolist() for one in own]


def broken_off(rank, directory, is_sharded):
    torch.distributed.init_process_group("gloo")
    script, jobs = partial(training, rank, is_sharded), []
    crash(script, directory, 4)
    with pytest.raises(loops.Interrupted):
        start(script, directory, lambda n: (n, rank) == (5, 1) and signal.raise_signal(15))
    crash(script, directory, 8, every_steps=7)
    assert start(script, directory, jobs=jobs) == plain(script)
    return jobs[0].resume_verified, plain(script)[0]


@pytest.mark.sampled
# From three ranks up, the order of DDP's buckets decides the bits.
@pytest.mark.parametrize(("ranks", "is_sharded"), [(3, False), (2, True)], ids=["DDP", "FSDP2"])
def test_ranks_resume_to_the_plain_bits_also_inside_an_accumulation(tmp_path, ranks, is_sharded):
    found = on_ranks(ranks, broken_off, tmp_path, is_sharded, as_torchrun=True)
    verdicts, losses = zip(*found, strict=True)
    assert verdicts == (True,) * ranks and losses[0] != losses[1]
    curve = [row["loss"] for row in loops.read_history(tmp_path, by_step=True)]
    assert curve == pytest.approx(torch.tensor(losses).mean(0).tolist())
    assert loops.read_weights(tmp_path)["0.weight"].shape == (4, 3)


def stopped_by_one(rank, directory):
    torch.distributed.init_process_group("gloo")
    with loops.Job(directory) as job:
        for step in job.steps(9):
            if (step, rank) == (2, 1):
                job.stop()
    return job.step


def test_one_ranks_stop_ends_the_run_on_all(tmp_path):
    assert on_ranks(2, stopped_by_one, tmp_path, as_torchrun=True) == [3, 3]
