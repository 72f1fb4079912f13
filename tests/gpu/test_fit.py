import warnings

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader, TensorDataset

import loops
import tensorstore_fmt as tsf
from loops import gradients, listeners, metrics, schedules
from loops.events import StepEnded, StepStarted
from tests.loops.runs import (
    PLANS,
    bits,
    everything,
    fixed_images,
    interrupt,
    job,
    network,
    on,
    outcome,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def deterministic_kernels_and_waits_allowed_again(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    yield
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("precision", [None, "bfloat16", "float16"])
@pytest.mark.parametrize("plan", PLANS)
def test_a_run_with_dropout_on_the_gpu_resumes_exactly(plan, precision, tmp_path):
    options = {"device": "cuda", "precision": precision}
    snapshots = loops.Snapshots(tmp_path, every_steps=1)
    interrupt(job(plan, snapshots=snapshots, **options), step=6)
    assert outcome(job(plan, snapshots=snapshots, **options)) == outcome(job(plan, **options))


def test_a_snapshot_goes_from_the_gpu_to_the_cpu_and_back(tmp_path):
    interrupt(job("simple_then_swa", device="cuda", snapshots=tmp_path), step=5)
    with pytest.warns(loops.Notice, match="the device was .* and is cpu"):
        interrupt(job("simple_then_swa", device="cpu", snapshots=tmp_path), step=13)
    with pytest.warns(loops.Notice, match="the device was cpu"):
        result = loops.fit(**job("simple_then_swa", device="cuda", snapshots=tmp_path))
    assert result.finished and result.state.swa.averaged_models["5.weight"].is_cuda


def test_steps_do_not_make_the_host_wait_for_the_device():
    def loss(model, batch):
        logits = model(batch[0])
        value = torch.nn.functional.cross_entropy(logits, batch[1])
        return loops.Output(value, len(logits), logits, batch[1])

    arguments = job(
        loops.Simple(1, schedules.warmup_cosine(2), ema=0.9),
        samples=80,
        loss=loss,
        device="cuda",
        accumulate=2,
        precision="bfloat16",
        gradients=[gradients.ClipGlobalNorm(1.0)],
        metrics={"accuracy": metrics.Accuracy()},
        listeners=[
            on(StepStarted, lambda e: e.step == 2 and torch.cuda.set_sync_debug_mode("error")),
            on(StepEnded, lambda e: e.step == 9 and torch.cuda.set_sync_debug_mode("default")),
        ],
    )
    assert loops.fit(**arguments).step == 10


def test_every_feature_at_once_resumes_exactly(tmp_path):
    def arguments(**options):
        scores = {"classes": torchmetrics.AUROC("multiclass", num_classes=3)}
        return everything(scores, device="cuda", **options)

    snapshots = loops.Snapshots(tmp_path, every_steps=2, incremental=True)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        interrupt(arguments(snapshots=snapshots), step=3)
        assert outcome(arguments(snapshots=snapshots)) == outcome(arguments())


def test_kept_weights_are_those_that_each_step_ended_with(tmp_path):
    snapshots, live = loops.Snapshots(tmp_path, keep_weights_every=1), {}
    arguments = job(loops.Simple(steps=5), device="cuda", snapshots=snapshots)
    note = on(StepEnded, lambda e: live.update({e.step: bits(arguments["model"].state_dict())}))
    loops.fit(**arguments | {"listeners": [note]})
    assert {step: bits(loops.read_weights(f"{tmp_path}@{step}")) for step in range(1, 6)} == live


def test_the_extras_modules_go_to_the_device_and_its_memory_is_recorded():
    teacher, memory = torch.nn.Linear(1024, 1024), listeners.Memory(quiet=True)
    loops.fit(**job(device="cuda", extras={"teacher": teacher}, listeners=[memory]))
    assert teacher.weight.is_cuda
    peak = memory.recorder.percentile("peak device memory", 100)
    assert 4 < memory.recorder.percentile("device memory", 100) <= peak


def test_predictions_come_back_to_the_host_with_the_values_of_plain_calls():
    model, batches = network().eval(), fixed_images(10, 4)
    found = loops.predict(model, batches, device="cuda")
    assert bits(found) == bits([model(images.cuda()) for images, _ in batches])
    assert all(one.is_cpu for one in found)


def test_a_language_models_tokens_are_counted_without_a_wait():
    ids = torch.randint(16, (6, 2, 9))
    model = torch.nn.Embedding(16, 16).cuda()
    expected = torch.nn.functional.cross_entropy(
        model(ids[..., :-1].cuda()).flatten(0, 2), ids[..., 1:].flatten().cuda()
    )
    watch = [
        on(StepStarted, lambda e: e.step == 2 and torch.cuda.set_sync_debug_mode("error")),
        on(StepEnded, lambda e: e.step == 5 and torch.cuda.set_sync_debug_mode("default")),
    ]
    options = {"loss": loops.causal_lm(), "plan": loops.Simple(1), "listeners": watch}
    result = loops.fit(model, torch.optim.SGD(model.parameters(), 0), list(ids), **options)
    assert result.history[0].training_loss == pytest.approx(expected.item(), rel=1e-5)


def test_data_on_the_device_resumes_and_other_data_there_is_refused(tmp_path):
    def arguments(seed=0, **options):
        images = torch.randn(3000, 2, 4, 4, generator=torch.Generator().manual_seed(seed))
        data = TensorDataset(images.cuda(), (images.sum((1, 2, 3)) > 0).long().cuda())
        loader = DataLoader(data, 4, shuffle=True)
        return job(loops.Simple(steps=6), train_loader=loader, device="cuda", **options)

    interrupt(arguments(snapshots=tmp_path), step=3)
    with pytest.raises(tsf.Mismatch, match="data"):
        loops.fit(**arguments(1, snapshots=tmp_path))
    assert outcome(arguments(snapshots=tmp_path)) == outcome(arguments())


def test_a_kind_of_accelerator_that_is_not_there_is_refused():
    with pytest.raises(ValueError, match="finds no XPU device"):
        loops.fit(**job(device="xpu"))


def test_a_torchmetrics_object_follows_predictions_that_are_on_the_host():
    def loss(model, batch):
        logits = model(batch[0])
        return loops.Output(logits.mean(), None, logits.cpu(), batch[1].cpu())

    scores = {
        "ours": metrics.Accuracy(),
        "theirs": torchmetrics.Accuracy("multiclass", num_classes=3),
    }
    found = loops.evaluate(network(), fixed_images(30, 4), loss=loss, metrics=scores, device="cuda")
    assert 0 < found.metrics["ours"] == pytest.approx(found.metrics["theirs"])


@pytest.mark.filterwarnings("error::loops.Notice")
def test_global_accumulate_has_no_notice_on_the_hosts_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    torch.set_num_threads(2)
    try:
        assert loops.fit(**job(global_accumulate=2, device="cuda")).finished
    finally:
        torch.set_num_threads(1)
