import pytest
import torch

import loops
from loops import gradients, metrics, schedules
from loops.events import StepEnded, StepStarted
from tests.loops.runs import PLANS, interrupt, job, on, outcome

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def deterministic_kernels(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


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
    try:
        assert loops.fit(**arguments).step == 10
    finally:
        torch.cuda.set_sync_debug_mode("default")
