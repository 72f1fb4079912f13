"""Gives `pytest -m gpu` a device, which is the emulated one if torch has no CUDA.

That must come before torch, and so before the conftest files, which is why this is a plugin.
"""

import importlib
import os

import pytest

from tests import processes
from tools import emulated_cuda
from tools.emulated_cuda.build import is_possible

_DEVICE = "tools.emulated_cuda.on"


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config):
    if not early_config.known_args_namespace.markexpr.startswith("gpu"):
        return
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or a fork server could not use CUDA.
    if is_possible():
        os.environ.setdefault("EMU_DEVICES", "2")
        importlib.import_module(_DEVICE)
    first = [_DEVICE] if emulated_cuda.is_on() else []
    preloaded = [*first, *processes.PRELOADED, "tools.drills.trainer_jobs"]
    processes.context.set_forkserver_preload(preloaded)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        import torch

        if torch.cuda.device_count() < (devices := mark.kwargs.get("devices", 1)):
            pytest.skip(f"needs {devices} CUDA devices, or -m gpu with the CPU build of torch")
        if mark.kwargs.get("emulated") and not emulated_cuda.is_on():
            pytest.skip("reads the emulated GPU's counters")


@pytest.fixture(autouse=True)
def streams_do_not_race(request):
    if any(mark.kwargs.get("races") for mark in request.node.iter_markers("gpu")):
        yield
        return
    with emulated_cuda.without_races():
        yield
