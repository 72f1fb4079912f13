"""How often a run makes the host wait for the device, by the emulated GPU's own count."""

from itertools import pairwise

import accelerate
import pytest
import torch
from torch import nn

import loops
from tools.drills import trainer_jobs
from tools.drills.trainer_jobs import BATCH, HOSTS, SCRIPTS, Job, Model
from tools.emulated_cuda import counts
from tools.starts import on_ranks

pytestmark = pytest.mark.gpu(emulated=True)

EVERY, STEPS = 6, 11
# The libraries' own code would wait to move a batch, to log, and to look for NaN.
WITHOUT_THEIR_OWN_WAITS = {
    "fit": {"validation": None},
    "job": {},
    "transformers": {
        "accelerator_config": {"non_blocking": True},
        "logging_nan_inf_filter": False,
        "logging_strategy": "no",
    },
    "lightning": {"val_check_interval": None},
    "accelerate": {"dataloader_config": accelerate.DataLoaderConfiguration(non_blocking=True)},
}


class Deep(Model):
    """300 parameters, a batch norm, a frozen layer, and 150 tensors that no state dict has."""

    def __init__(self, job):
        super().__init__(job)
        blocks = [layer for _ in range(73) for layer in (nn.Linear(8, 8), nn.LayerNorm(8))]
        wide = nn.Linear(8, 600), nn.Linear(600, 8)
        self.layers = nn.Sequential(*wide, nn.BatchNorm1d(8), *blocks, nn.Linear(8, 2))
        self.layers[1].requires_grad_(False)
        for layer in self.layers:
            layer.register_buffer("calls", torch.zeros(3), persistent=False)

    def forward(self, x, labels):
        torch._foreach_add_([layer.calls for layer in self.layers[::2]], 1)
        self.last = torch.ones(5000, device=x.device)
        return super().forward(x, labels)


def waits_by_step(rank, host, directory):
    """Those from the end of each step to the end of the next, on any thread, and stock's own.

    DDP waits for each parameter on the emulated GPU, and so does the script for Accelerate.
    """

    def run(host, steps, **options):
        totals = []
        job = Job(
            device="cuda",
            samples=steps * BATCH * trainer_jobs.world_size(),
            accumulate=1,
            epochs=1,
            background=True,
            after_step=lambda step: totals.append(counts()["syncs"]),
            options=WITHOUT_THEIR_OWN_WAITS[host],
            **options,
        )
        HOSTS[host](job)
        return {step: after - before for step, (before, after) in enumerate(pairwise(totals), 2)}

    trainer_jobs.Model = Deep
    ours = run(host, STEPS, directory=directory, every=EVERY)
    peer = "transformers" if host in ("fit", "job") else host
    return ours, run(peer, 6, directory=f"{directory}-stock", every=10**6, stock=True)[4]


def run(ranks, work, *arguments):
    return on_ranks(ranks, work, *arguments, method="forkserver", as_torchrun=True)


@pytest.mark.parametrize(
    ("host", "ranks"),
    [
        *((host, 1) for host in HOSTS),
        ("fit", 2),
        *(pytest.param(host, 2, marks=pytest.mark.slow) for host in SCRIPTS),
    ],
)
def test_a_snapshot_and_its_check_wait_four_times_and_other_steps_never(host, ranks, tmp_path):
    for waits, stock in run(ranks, waits_by_step, host, str(tmp_path / "run")):
        if not waits:
            continue  # fit's observers run on rank 0 alone.
        more = {step: count - stock for step, count in waits.items()}
        if host == "transformers" and ranks > 1:
            more[EVERY + 1] -= 2  # Its own save adds up the ranks' operations.
        # The first step is followed by a trial of a snapshot, and a snapshot by checked steps.
        assert max(more[step] for step in range(2, STEPS - 1)) <= 4, more
        assert [more[step] for step in (3, 4, 5, EVERY + 3)] == [0, 0, 0, 1], more


def fit_deep(directory, steps, listeners, **options):
    model = Deep(Job("")).cuda()
    batches = [{"x": torch.randn(4, 8), "labels": torch.arange(4) % 2}] * steps

    def loss(model, batch):
        value = model(**batch)["loss"]
        return loops.Output(value, logs={"half": value / 2, "twice": value * 2})

    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    options = {"plan": loops.Simple(1, ema=0.9), "listeners": listeners} | {
        "snapshots": loops.Snapshots(directory, **options)
    }
    loops.fit(model, optimizer, batches, loss=loss, **options)


@pytest.mark.sampled
@pytest.mark.parametrize("observer", [False, True])
@pytest.mark.parametrize("options", [{}, {"background": False}, {"skip_frozen": True}], ids=str)
def test_a_snapshot_after_every_step_waits_four_times_at_most(tmp_path, observer, options):
    totals = []

    def count(event):
        if isinstance(event, loops.events.StepEnded):
            totals.append(counts()["syncs"])

    count.observer = observer
    fit_deep(tmp_path, 4, [count], every_steps=1, **options)
    assert 0 < max(after - before for before, after in pairwise(totals[1:])) <= 4


def test_a_late_check_reads_all_the_losses_before_it_at_once(tmp_path):
    model = nn.Linear(2, 2).cuda()
    run = loops.Run(
        model,
        torch.optim.SGD(model.parameters()),
        [torch.ones(1, 2)] * 80,
        loss=lambda model, batch: model(batch).sum(),
        plan=loops.Simple(1),
        snapshots=loops.Snapshots(tmp_path, every_steps=40),
        listeners=[],
    )
    with run:
        totals = [counts()["syncs"] for one in run if isinstance(one, loops.events.StepEnded)]
    assert totals[40 + 30] == totals[40 + 7] == totals[40 + 31] - 1


def test_a_start_does_not_wait_for_each_tensor(tmp_path, monkeypatch):
    totals, fit = [], loops.fit

    def count(event):
        if isinstance(event, loops.events.StepStarted):
            totals.append(counts()["syncs"])

    def count_and_fit(*arguments, **options):
        arguments[0].layers[:100].requires_grad_(False)
        totals.append(counts()["syncs"])
        fit(*arguments, **options)

    monkeypatch.setattr(loops, "fit", count_and_fit)
    fit_deep(tmp_path, 1, [count], skip_frozen=True)
    assert totals[1] - totals[0] <= 12


def cost_of_replicas(rank, directory):
    from tensorstore_fmt.distributed import ShardedCheckpoints

    torch.cuda.set_device(rank)
    torch.distributed.init_process_group("nccl")
    state = [torch.full((1 << 18,), float(number), device="cuda") for number in range(32)]
    with ShardedCheckpoints(directory) as checkpoints:
        before = counts()
        checkpoints.save(1, state, background=True)
        checkpoints.wait()
        return {name: total - before[name] for name, total in counts().items()}


def test_ranks_compare_replicas_on_the_device_and_download_their_shares(tmp_path):
    for cost in run(2, cost_of_replicas, str(tmp_path)):
        assert 16 << 20 <= cost["to_host"] < 17 << 20
        assert cost["syncs"] == 1 and cost["kernels"] < 16
