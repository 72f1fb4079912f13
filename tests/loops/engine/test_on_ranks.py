"""`fit` with DDP and FSDP2, in real gloo processes."""

import contextlib
import io
import itertools
import math
import signal
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import loops
import tensorstore_fmt as tsf
from loops import events, gradients, metrics
from tests.loops.engine.test_data_in_runs import Logged
from tests.loops.engine.test_divergence import BAD, failure, poisoned
from tests.loops.parallel_job import parallel, wrapped
from tests.loops.runs import PLANS, bits, interrupt, job, network, on, outcome

KINDS = ["ddp", "fsdp"]


def stop_after(count, rank):
    """A listener that signals its own process, on one rank only, after so many events."""
    heard = itertools.count(1)

    def listener(event):
        if next(heard) == count and dist.get_rank() == rank and type(event) is not events.RunEnded:
            signal.raise_signal(signal.SIGTERM)

    return listener


def stop_and_go(rank, kind, plan, options, directory):
    starts = 0
    while True:
        arguments = parallel(
            kind, plan, **options, snapshots=loops.Snapshots(directory, every_steps=2)
        )
        starts += 1
        with contextlib.suppress(loops.Interrupted), contextlib.redirect_stderr(io.StringIO()):
            found = outcome(arguments | {"listeners": [stop_after(11, starts % 2)]})
            return found == outcome(parallel(kind, plan, **options)), starts


@pytest.mark.sampled
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("plan", PLANS)
def test_a_signal_to_one_rank_stops_all_and_the_run_resumes_exactly(kind, plan, ranks, tmp_path):
    for same, starts in ranks(2, stop_and_go, kind, plan, {}, tmp_path):
        assert same and starts > 2


def from_every_state(rank, kind, directory):
    def arguments(**options):
        plan = loops.SimpleThenSWA(
            loops.Simple(1, ema=0.5), loops.SWA(steps=2, average_every_steps=1)
        )
        extras = {"own": torch.Generator().manual_seed(rank)}

        def loss(model, batch):
            logits = model(batch[0])
            noise = torch.rand((), generator=extras["own"]) if torch.is_grad_enabled() else 1
            return loops.Output(F.cross_entropy(logits, batch[1]) * noise, None, logits, batch[1])

        return parallel(kind, plan, loss=loss, accumulate=2, extras=extras, **options)

    every_turn = loops.Snapshots(directory, every_seconds=0, keep_last=0)
    expected, stages = outcome(arguments(snapshots=every_turn)), {}
    for path in sorted(directory.glob("*-step-*.tsf")):
        with tsf.open(path) as file:
            stages.setdefault(file.load("loop", "stage"), []).append(path)
    dist.barrier()
    for stage, paths in stages.items():
        for path in paths[1:2] or paths:
            snapshots = loops.Snapshots(directory, resume=path, keep_last=0)
            assert outcome(arguments(snapshots=snapshots)) == expected, stage
    return len(stages)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_ranks_resume_exactly_from_every_state(kind, ranks, tmp_path):
    assert ranks(2, from_every_state, kind, tmp_path) == [10, 10]


@pytest.mark.slow
def test_ddp_on_three_ranks_adds_gradients_in_the_same_order_after_a_restart(ranks, tmp_path):
    assert all(
        same for same, _ in ranks(3, stop_and_go, "ddp", "simple", {"samples": 25}, tmp_path)
    )


class NormAside(nn.Sequential):
    """Its norm layer sees the inputs, and has no effect on the outputs."""

    def __init__(self):
        super().__init__(nn.Linear(5, 7), nn.Linear(7, 3))
        self.norm = nn.BatchNorm1d(5, affine=False)

    def forward(self, inputs):
        self.norm(inputs.repeat(2, 1))
        return self[1](self[0](inputs).tanh())


def comparable(rank, kind, batch_size, loss=None, device="cpu"):
    """Without dropout, augmentation or a trained norm layer, only the grouping of sums differs."""
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(17, 5) + 3, torch.randint(3, (17,)))
    model = wrapped(kind, NormAside().to(device))
    plan = loops.SimpleThenSWA(loops.Simple(2, ema=0.5), loops.SWA(2))
    result = loops.fit(
        model,
        torch.optim.SGD(model.parameters(), 0.3, momentum=0.9),
        DataLoader(data, batch_size),
        validation=DataLoader(torch.utils.data.Subset(data, range(9)), batch_size),
        loss=loss or loops.supervised(F.cross_entropy),
        plan=plan,
        accumulate=2,
        gradients=[gradients.ClipGlobalNorm(0.5)],
        metrics={"accuracy": metrics.Accuracy()},
        listeners=[],
    )
    weights = {
        name.removeprefix("module."): (
            value.full_tensor() if hasattr(value, "full_tensor") else value
        ).tolist()
        for name, value in model.state_dict().items()
        if not name.endswith(("running_var", "tracked"))
    }
    rows = [
        [
            row.training_loss,
            row.validation_loss,
            *row.training_metrics.values(),
            *row.validation_metrics.values(),
        ]
        for row in result.history
    ]
    return weights, rows, data.tensors[0].mean(0).tolist()


def comparable_on_gpus(rank, kind, batch_size):
    def loss(model, batch):
        logits = model(batch[0])
        weight = (batch[1] >= 0).sum()
        return loops.Output(F.cross_entropy(logits, batch[1]), weight, logits, batch[1])

    torch.cuda.set_device(rank)
    return comparable(rank, kind, batch_size, loss, "cuda")


@pytest.mark.sampled
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "work", [comparable, pytest.param(comparable_on_gpus, marks=pytest.mark.gpu(devices=2))]
)
def test_two_ranks_with_uneven_batches_agree_with_one_process_on_twice_the_batch(work, kind, ranks):
    expected = comparable(0, "unwrapped", 4)
    assert_close(expected[0]["norm.running_mean"], expected[2], rtol=1e-5, atol=1e-5)
    for found in ranks(2, work, kind, 2):
        assert_close(found, expected, rtol=1e-4, atol=1e-5)


def with_a_frozen_layer():
    layers = network()
    layers[0].weight.requires_grad_(False)
    return layers


def own_step(context, batch):
    logits = context.model(batch[0])
    output = loops.Output(F.cross_entropy(logits, batch[1]), None, logits, batch[1])
    context.backward(output)
    context.update()
    return output


def with_more_options(rank, kind, directory):
    plan = loops.Simple(2, loops.schedules.warmup_cosine(2))
    options = {"model": with_a_frozen_layer, "precision": "float16", "non_finite": "skip"}
    snapshots = loops.Snapshots(directory, skip_frozen=True, keep_best=True, incremental=True)
    custom = {"loss": None, "step": own_step, "validation_loss": loops.supervised(F.cross_entropy)}
    interrupt(parallel(kind, plan, snapshots=snapshots, **options, **custom), step=4)
    found = outcome(parallel(kind, plan, snapshots=snapshots, **options, **custom))
    return found == outcome(parallel(kind, plan, **options))


@pytest.mark.sampled
@pytest.mark.parametrize("kind", KINDS)
def test_a_custom_step_in_float16_with_frozen_parameters_left_out_resumes(kind, ranks, tmp_path):
    assert ranks(2, with_more_options, kind, tmp_path) == [True, True]


def count_syncs(rank, kind):
    arguments, syncs = parallel(kind, loops.Simple(1), samples=48, accumulate=3), []
    if kind == "ddp":
        hook = lambda _, bucket: syncs.append(1) or allreduce_hook(None, bucket)  # noqa: E731
        arguments["model"].register_comm_hook(None, hook)
    else:
        arguments["model"].set_all_reduce_hook(lambda _: syncs.append(1))
    return loops.fit(**arguments).step, len(syncs)


@pytest.mark.parametrize("kind", KINDS)
def test_accumulation_exchanges_gradients_once_a_step(kind, ranks):
    assert ranks(2, count_syncs, kind) == [(2, 2)] * 2


def one_clock_runs_out(rank, directory):
    saved = []
    snapshots = loops.Snapshots(directory, every_seconds=0 if rank else None)
    listeners = [on(events.SnapshotEnded, lambda event: saved.append(event.step))]
    with loops.Run(
        **parallel(
            "ddp",
            snapshots=snapshots,
            listeners=listeners,
            stop=loops.StopCriteria(max_seconds=1000),
        )
    ) as run:
        for event in run:
            if rank == 1 and event.step == 1:
                run._trainer._stages._clock_origin -= 1000
    return run.result.stop_reason, run.result.step, saved


def test_ranks_save_and_stop_together_when_only_one_clock_says_so(ranks, tmp_path):
    first, second = ranks(2, one_clock_runs_out, tmp_path)
    assert first == second and first[:2] == ("max_seconds", 2) and 1 in first[2]


def log_and_draw(rank):
    draws, lines = [], io.StringIO()
    listeners = [
        *loops.listeners.default_listeners(),
        on(events.StepEnded, lambda _: draws.append(torch.rand(()).item())),
    ]
    with contextlib.redirect_stderr(lines), contextlib.redirect_stdout(lines):
        loops.fit(**parallel("unwrapped", loops.Simple(1), listeners=listeners))
    return lines.getvalue(), draws


def test_only_rank_zero_logs_and_each_rank_has_its_own_generators(ranks):
    (first_log, first_draws), (second_log, second_draws) = ranks(2, log_and_draw)
    assert "epoch" in first_log.lower() and second_log == ""
    assert first_draws and not set(first_draws) & set(second_draws)


def diverge_on_one_rank(rank, directory):
    arguments = parallel("ddp", snapshots=loops.Snapshots(directory, every_steps=1))
    calls, usual = iter(range(99)), arguments["loss"]

    def loss(model, batch):
        return usual(model, batch).loss * (math.nan if (rank, next(calls)) == (1, 1) else 1)

    with pytest.raises(loops.Diverged) as caught:
        loops.fit(**arguments | {"loss": loss, "metrics": None})
    return str(caught.value)


def test_a_bad_loss_on_one_rank_stops_all(ranks, tmp_path):
    first, second = ranks(2, diverge_on_one_rank, tmp_path)
    assert first == second and "at step 2" in first and "step-1" in first


def logged(kind, directory, log):
    loader = DataLoader(Logged(29, log), 3, shuffle=True)
    return parallel(kind, loops.Simple(1), train_loader=loader, snapshots=directory)


def first_part(rank, kind, directory):
    log = []
    interrupt(logged(kind, directory, log), step=2)
    return log


def second_part(rank, kind, directory):
    log = []
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        with loops.Run(**logged(kind, directory, log)) as run:
            state = run.result.state
            restored = bits([dict(state.model), state.optimizer["state"]])
            accuracy = run.finish().training_metrics["accuracy"]
    return log, restored, " ".join(str(notice.message) for notice in notices), accuracy


@pytest.mark.sampled
@pytest.mark.parametrize(("kind", "size"), [("fsdp", 1), ("fsdp", 3), ("ddp", 1), ("ddp", 3)])
def test_another_number_of_ranks_gets_exact_weights_and_each_remaining_sample_once(
    kind, size, ranks, tmp_path
):
    before = ranks(2, first_part, kind, tmp_path)
    state = loops.read_state(tmp_path)
    saved = bits([dict(state.model), state.optimizer["state"]])
    after = (
        ranks(size, second_part, kind, tmp_path)
        if size > 1
        else [second_part(0, "unwrapped", tmp_path)]
    )
    seen = [index for log in [*before, *(part[0] for part in after)] for index in log]
    assert sorted(seen) == list(range(29))
    assert all(part[1] == saved for part in after)
    assert f"no longer bit-exact: the number of ranks was 2 and is {size}" in after[0][2]
    assert after[0][3] * 29 == pytest.approx(round(after[0][3] * 29))


def evaluate_on_ranks(rank, kind):
    arguments = job(model=lambda: wrapped(kind, job()["model"]))
    data = TensorDataset(torch.randn(9, 2, 4, 4), torch.randint(3, (9,)))
    return loops.evaluate(arguments["model"], DataLoader(data, 4), loss=arguments["loss"]).loss


@pytest.mark.parametrize("kind", [*KINDS, "unwrapped"])
def test_evaluate_on_ranks_counts_each_sample_once(kind, ranks):
    expected = pytest.approx(evaluate_on_ranks(0, "unwrapped"))
    assert ranks(2, evaluate_on_ranks, kind) == [expected] * 2


def keep_and_branch(rank, kind, directory):
    def logging(model, batch):
        return loops.Output(F.cross_entropy(model(batch[0]), batch[1]), logs={f"of {rank}": rank})

    def run(name, **more):
        snapshots = loops.Snapshots(directory / name, every_steps=4, keep_weights_every=1, **more)
        return parallel(kind, "simple", snapshots=snapshots, loss=logging, metrics=None)

    arguments, seen = run("a"), {}
    note = on(
        events.StepEnded, lambda e: seen.update({e.step: bits(arguments["model"].state_dict())})
    )
    expected = outcome(arguments | {"listeners": [note]})
    return [list(one.values()) for one in seen.values()], outcome(
        run("b", start_from=f"{directory}/a@4")
    ) == expected


@pytest.mark.sampled
@pytest.mark.parametrize("kind", KINDS)
def test_ranks_keep_whole_weights_and_branch_exactly(kind, ranks, tmp_path):
    (seen, same), (_, also) = ranks(2, keep_and_branch, kind, tmp_path)
    kept = [bits(tsf.load(f"{tmp_path}/a@{step}")["model"]) for step in range(1, 10)]
    assert [list(one.values()) for one in kept] == seen and same and also
    row = loops.read_history(tmp_path / "b")[-1]
    assert (row["training_of 0"], row["validation_of 1"]) == (0, 1)


def diverge(rank, value, directory):
    function = torch.log if value else torch.sqrt
    error = failure(poisoned(value, function, snapshots=loops.Snapshots(directory, every_steps=1)))
    return error.step, error.module, BAD in error.samples, "on rank 1" in str(error)


@pytest.mark.parametrize("value", [-1, 0])
def test_all_ranks_learn_where_one_diverged(value, ranks, tmp_path):
    assert ranks(2, diverge, value, tmp_path) == [(2, "1", True, True)] * 2
