"""`global_accumulate`: the same bits in one plain process and on 1, 2, 3 and 5 gloo ranks."""

import contextlib
import copy
import io
import itertools
import os
import signal
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler

import loops
import tensorstore_fmt as tsf
from loops import events
from tests.loops.runs import interrupt, on
from tools.drills.rank_changes import PLANS, Sentences, Tagger, job, outcome, token_loss


def of_each_plan(rank):
    return [outcome(job(plan)) for plan in PLANS]


@pytest.mark.sampled
@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_every_plan_gives_the_bits_of_one_plain_process(size, ranks):
    expected = of_each_plan(0)
    assert len(set(expected)) == 3
    assert ranks(size, of_each_plan) == [expected] * size


def varied(rank, variant):
    from torchmetrics import AUROC, Accuracy

    arguments = job(loops.SimpleThenSWA(loops.Simple(1), loops.SWA(steps=2, average_every_steps=1)))
    model, in_group = arguments["model"], dist.is_initialized()
    if variant in ("float16", "bfloat16"):
        arguments |= {"precision": variant, "non_finite": "skip", "global_accumulate": 2}
    elif variant == "one micro-batch":
        arguments["global_accumulate"] = 1
    elif variant == "workers" and in_group:
        arguments["train_loader"] = job(workers=1 + rank % 2)["train_loader"]
    elif variant == "wrapped in DDP" and in_group:
        arguments["model"] = DistributedDataParallel(model)
    elif variant == "built without a seed" and rank:
        model.load_state_dict(Tagger().state_dict())
    elif variant == "torchmetrics":
        kinds = {"sums": Accuracy, "lists": AUROC}
        arguments["metrics"] = {k: kind("multiclass", num_classes=12) for k, kind in kinds.items()}
    elif variant == "LBFGS":
        arguments["optimizer"] = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2)
    elif variant == "bfloat16 weights in extras":
        extra = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
        arguments["optimizer"].add_param_group({"params": [extra]})
        arguments["extras"] = {"scale": extra}
        arguments["loss"] = lambda model, batch: token_loss(model, (batch[0], batch[1] * extra[0]))
    elif variant == "a listener draws and unfreezes":
        model.embed.requires_grad_(False)

        def meddle(event):
            model.embed.requires_grad_(event.step > 1)
            model.rare.bias.data += 0.01 * torch.randn(8)

        arguments["listeners"] = [on(events.StepEnded, meddle)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No positive samples")
        result = loops.fit(**arguments)
    return tsf.dumps([model.state_dict(), [vars(row) for row in result.history]])


@pytest.mark.sampled
@pytest.mark.parametrize(
    "variant",
    [
        "float16",
        "bfloat16",
        "one micro-batch",
        "workers",
        "wrapped in DDP",
        "built without a seed",
        "torchmetrics",
        "LBFGS",
        "bfloat16 weights in extras",
        "a listener draws and unfreezes",
    ],
)
def test_other_set_ups_give_the_same_bits_too(variant, ranks):
    assert ranks(3, varied, variant) == [varied(0, variant)] * 3


def first_step(rank):
    arguments = job(loops.Simple(steps=1), gradients=[], validation=None)
    model, found = arguments["model"], {}
    model.drop.p = 0.0

    def note(event):
        if isinstance(event, events.StepStarted):
            found["batches"] = event.batches
        elif isinstance(event, events.StepEnded):
            found["gradients"] = {n: copy.deepcopy(p.grad) for n, p in model.named_parameters()}
            found["buffers"] = copy.deepcopy(dict(model.named_buffers()))

    found["loss"] = loops.fit(**arguments | {"listeners": [note]}).last_loss
    return tsf.dumps(found)


def test_the_gradient_is_plain_pytorchs_and_the_buffers_are_the_first_micro_batchs(ranks):
    each = list(map(tsf.loads, ranks(3, first_step)))
    assert [len(one["batches"]) for one in each] == [2, 2, 1]
    batches = [each[number % 3]["batches"][number // 3] for number in range(5)]
    start = job()["model"]
    start.drop.p = 0.0
    models = [copy.deepcopy(start) for _ in batches]
    outputs = list(map(token_loss, models, batches))
    loss = sum(one.loss * one.weight for one in outputs) / sum(one.weight for one in outputs)
    loss.backward()
    assert each[0]["loss"] == pytest.approx(loss.item())
    assert_close(each[2]["buffers"], dict(models[0].named_buffers()))
    for name, found in each[2]["gradients"].items():
        terms = [grad for one in models if (grad := one.get_parameter(name).grad) is not None]
        assert_close(found, sum(terms) if terms else None)
    assert each[2]["gradients"]["never.weight"] is None


def go_on(rank, directory, events_heard):
    """Until a signal that comes after so many events, or to the end."""
    heard = itertools.count(1)

    def stop(event):
        if next(heard) == events_heard and type(event) is not events.RunEnded:
            signal.raise_signal(signal.SIGTERM)

    snapshots = loops.Snapshots(directory, every_seconds=0)
    with contextlib.suppress(loops.Interrupted), contextlib.redirect_stderr(io.StringIO()):
        return outcome(job(snapshots=snapshots, listeners=[stop]))


@pytest.mark.slow
def test_a_run_goes_on_from_any_stage_on_other_ranks_and_its_snapshots_hold_no_rank(
    ranks, tmp_path
):
    stages = set()
    for size in itertools.cycle([3, 0, 2, 5]):
        found = ranks(size, go_on, tmp_path, 11)[0] if size else go_on(0, tmp_path, 11)
        with tsf.Checkpoints(tmp_path, readonly=True) as checkpoints:
            snapshot = checkpoints.load()
        (record,) = snapshot["resume"]["ranks"]
        assert "random" not in record and record["data"]["loader"]["ranks"] == 1
        stages |= {key for key in ("validation", "norms") if record.get(key)}
        if found:
            break
    assert stages == {"validation", "norms"}
    assert found == outcome(job())


class Crash(Exception):
    pass


def crash_or_resume(rank, directory, crashes, hidden_state):
    def crash(event):
        if crashes and event.step == 6:
            raise Crash

    def loss(model, batch):
        return token_loss(model, (batch[0], batch[1] * (2 if hidden_state and not crashes else 1)))

    snapshots = loops.Snapshots(directory, every_steps=4, background=False)
    arguments = job("swa", snapshots=snapshots, loss=loss, listeners=[on(events.StepEnded, crash)])
    with contextlib.suppress(Crash), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return loops.fit(**arguments).resume_verified, [str(one.message) for one in caught]


@pytest.mark.sampled
@pytest.mark.parametrize("hidden_state", [False, True])
def test_the_self_check_compares_steps_that_other_ranks_took(hidden_state, ranks, tmp_path):
    ranks(3, crash_or_resume, tmp_path, True, hidden_state)
    verified, notices = ranks(2, crash_or_resume, tmp_path, False, hidden_state)[0]
    assert verified is not hidden_state
    assert ["the loss differs at step 5" in one for one in notices] == [True] * hidden_state


def diverge(rank):
    class Poisoned(Sentences):
        def __getitem__(self, index):
            tokens, noise = super().__getitem__(index)
            return tokens, noise * (torch.nan if index == 44 else 1)

    with pytest.raises(loops.Diverged) as caught:
        loops.fit(**job(train_loader=DataLoader(Poisoned(45), 4)))
    return caught.value.step, caught.value.samples, "in batch 12 of epoch 1" in str(caught.value)


def test_a_bad_step_names_the_same_sample_on_any_ranks(ranks):
    assert ranks(3, diverge) == [diverge(0)] * 3 == [(3, [44], True)] * 3


def with_extras_of_a_rank(rank, directory):
    extras = {"tokens": 0}

    def loss(model, batch):
        extras["tokens"] += int(batch[0].count_nonzero())
        return token_loss(model, batch)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loops.fit(**job(loops.Simple(1), loss=loss, extras=extras, snapshots=directory))
    return [str(one.message) for one in caught]


def test_extras_that_differ_between_the_ranks_get_a_notice(ranks, tmp_path):
    (notice,) = ranks(2, with_extras_of_a_rank, tmp_path)[0]
    assert notice.startswith("extras['tokens'] differs between the ranks")


def with_layer(layer):
    arguments = job()
    arguments["model"].never = layer
    return arguments | {"optimizer": torch.optim.SGD(arguments["model"].parameters())}


def refused(rank):
    from torchmetrics import MeanMetric, PearsonCorrCoef

    data = Sentences(8)
    cases = {
        "FSDP.*unsharded": with_layer(fully_shard(nn.Linear(2, 2))),
        "model.never, which is a SyncBatchNorm.*plain": with_layer(nn.SyncBatchNorm(2)),
        "sparse=False": with_layer(nn.Embedding(2, 2, sparse=True)),
        "without max_norm": with_layer(nn.Embedding(2, 2, max_norm=1)),
        "Give it in metrics=": with_layer(MeanMetric()),
        "'r'.*cannot merge": job(metrics={"r": PearsonCorrCoef()}),
        "generator.*front to back": job(train_loader=(batch for batch in [])),
        "shuffle=True in place of": job(
            validation=DataLoader(data, sampler=DistributedSampler(data))
        ),
        "share=False": job(train_loader=loops.ResumableLoader(DataLoader(data), share=False)),
        "only one of them": job(accumulate=2),
        "custom step": job(loss=None, step=print),
        "global_accumulate is 0": job(global_accumulate=0),
    }
    heard = []
    for message, arguments in cases.items():
        with pytest.raises(ValueError, match=message):
            loops.fit(**arguments | {"listeners": [heard.append]})
    return heard


def test_what_cannot_keep_the_promise_is_refused_before_the_run_starts(ranks):
    assert ranks(2, refused) == [[], []]


def test_the_number_of_threads_is_one_unless_the_user_has_set_it():
    seen = []
    note = on(events.StepEnded, lambda event: seen.append(torch.get_num_threads()))
    torch.set_num_threads(2)
    try:
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="3"):
            loops.fit(**job(loops.Simple(steps=1), listeners=[note]))
            del os.environ["OMP_NUM_THREADS"]
            with pytest.warns(loops.Notice, match="set OMP_NUM_THREADS"):
                loops.fit(**job(loops.Simple(steps=1), listeners=[note]))
        assert seen == [3, 1] and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def test_a_run_can_change_to_global_accumulate_and_back_with_a_notice(tmp_path):
    local = {"global_accumulate": None, "accumulate": 5, "snapshots": tmp_path}
    interrupt(job("swa", **local), 2)
    with pytest.warns(loops.Notice) as caught:
        interrupt(job("swa", snapshots=tmp_path), 4)
        assert loops.fit(**job("swa", **local)).step == 12
    notices = " ".join(str(one.message) for one in caught)
    assert "accumulate was 5 and is 5 over all ranks" in notices
    assert "the number of ranks was any and is 1" in notices
