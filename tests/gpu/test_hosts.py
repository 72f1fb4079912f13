"""Every host on one GPU and on two, in real processes that are killed."""

import os
import signal
import threading
import warnings
from functools import partial

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

import loops
import tensorstore_fmt as tsf
from tests.loops.runs import bits
from tools import emulated_cuda
from tools.drills.restarts import by_itself, restarts
from tools.drills.trainer_jobs import HOSTS, SCRIPTS, Job
from tools.starts import Start

pytestmark = pytest.mark.gpu

CASES = {
    "workers": (HOSTS, 1, {"workers": 1, "background": True}),
    "float16 and a fused optimizer": (HOSTS, 1, {"float16": True, "fused": True}),
    "DataParallel": (["transformers"], 1, {"gpus_in_a_process": 2, "samples": 60}),
    "DDP in float16": (HOSTS, 2, {"float16": True, "fused": True, "keep_weights_every": 1}),
    "FSDP2": (HOSTS, 2, {"sharded": True, "keep_weights_every": 1}),
    "the plugin for FSDP2": (
        ["transformers", "accelerate"],
        2,
        {"plugin": True, "keep_weights_every": 1},
    ),
}


def each_case_of(chosen):
    cases = []
    for name, (hosts, ranks, options) in CASES.items():
        needs = pytest.mark.gpu(devices=ranks * options.get("gpus_in_a_process", 1))
        cases += [
            pytest.param(host, ranks, options, id=f"{host}, {name}", marks=needs)
            for host in hosts
            if host in chosen
        ]
    return pytest.mark.parametrize(("host", "ranks", "options"), cases)


def has_a_context(device):
    """It costs some hundred MiB, and a call without a device guard makes one on device 0."""
    return torch._C._cuda_hasPrimaryContext(device)


def train(host, settings, killed_at, rank):
    """Gives the outcome, with the last state of float16's scaler, and the steps of this start."""
    steps, scaler, update = [], {}, torch.amp.GradScaler.update

    def after_step(step):
        steps.append(step)
        if step == killed_at:
            for thread in threading.enumerate():
                thread.name == "tsf-save" and thread.join()
            os.kill(os.getpid(), signal.SIGKILL)

    def update_and_note(self, *arguments):
        update(self, *arguments)
        scaler.update(self.state_dict())

    def check_the_device(model):
        assert {one.device for one in model.parameters()} <= {torch.device("cuda", rank)}

    def wrap_and_wait(*arguments, **options):
        """Lightning makes DDP on a side stream, and never waits for that."""
        wrap(*arguments, **options)
        torch.cuda.synchronize()

    if host == "lightning":
        wrap, DistributedDataParallel.__init__ = DistributedDataParallel.__init__, wrap_and_wait
    torch.amp.GradScaler.update = update_and_note
    warnings.simplefilter("error", loops.Notice)
    with emulated_cuda.without_races():
        found = HOSTS[host](Job(**settings, after_step=after_step, in_forward=check_the_device))
    if "gpus_in_a_process" not in settings:
        used = [one for one in range(torch.cuda.device_count()) if has_a_context(one)]
        assert used == [rank]
    return found | {"scaler": scaler}, steps


def start(host, job, ranks, killed_at=None):
    work = partial(train, host, job, killed_at)
    return Start([work] * ranks, method="forkserver", as_torchrun=True)


def outcomes(host, job, ranks):
    with start(host, job, ranks) as running:
        return [outcome for outcome, _ in running.results()]


def small_job(directory, ranks, **options):
    """It has two epochs of four steps."""
    usual = {"device": "cuda", "samples": 30 * ranks, "epochs": 2}
    return usual | options | {"directory": str(directory)}


@pytest.mark.sampled
@each_case_of(HOSTS)
def test_a_killed_run_ends_on_the_unbroken_bits(host, ranks, options, tmp_path):
    unbroken = outcomes(host, small_job(tmp_path / "unbroken", ranks, **options), ranks)
    assert bool(unbroken[0]["scaler"]) == ("float16" in options)

    def is_resumed(results):
        for (outcome, _), expected in zip(results, unbroken, strict=True):
            assert outcome | {"verified": None} == expected
            assert outcome["verified"] is not False
        return results[0][1][0] > 3  # It has not started over.

    job, kills = small_job(tmp_path / "broken", ranks, **options), [5, None]
    stops = restarts(lambda: start(host, job, ranks, kills.pop(0)), [by_itself], is_resumed)
    assert len(list(stops)) == 1

    warnings.filterwarnings("ignore", ".*of rank 0")
    on_gpu, on_host = (tensors_in(tmp_path / "broken", device) for device in ("cuda", "cpu"))
    assert len(on_gpu) > 18 and all(one.is_cuda for one in on_gpu) and bits(on_gpu) == bits(on_host)
    if "keep_weights_every" in options and host != "accelerate":
        kept = kept_in(tmp_path / "broken")
        assert len(kept) == 8 and kept == kept_in(tmp_path / "unbroken")
        assert kept[6] == bits(loops.read_weights(f"{tmp_path}/broken@6")) != kept[5]


def tensors_in(directory, device):
    return list(filter(torch.is_tensor, tree_leaves(tsf.load(directory, device=device))))


def kept_in(directory):
    files = {tsf.load(one)["loop"]["step"]: one for one in directory.glob("weights/*.tsf")}
    return {step: bits(loops.read_weights(file, "last")) for step, file in files.items()}


@pytest.mark.slow
@each_case_of(SCRIPTS)
def test_on_fixed_data_a_trainer_gives_its_stock_class_s_bits(host, ranks, options, tmp_path):
    job = small_job(tmp_path / "ours", ranks, fixed=True, **options)
    without_saves = {"save_strategy": "no"} if host == "transformers" else {}
    stock = job | {
        "directory": str(tmp_path),
        "stock": True,
        "every": 10**6,
        "options": without_saves,
    }
    assert outcomes(host, job, ranks) == outcomes(host, stock, ranks)
