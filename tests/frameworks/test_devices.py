"""Saving from a GPU and loading to one, which never waits for the whole device."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch

import tensorstore_fmt as tsf
from tensorstore_fmt.frameworks import devices
from tests.compare import assert_same

pytestmark = pytest.mark.gpu


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *_: pytest.fail("device-wide wait"))
    return "cuda"


def state(device):
    big = torch.randn(3001, 1000, device=device)
    image = torch.randn(8, 3, 5, 5, device=device).to(memory_format=torch.channels_last)
    return [big, big.t()[1:], image, big[0].bfloat16(), big[0, 0] > 0, torch.ones(0, device=device)]


@pytest.mark.parametrize("compress", [False, True])
def test_device_tensors_are_saved_loaded_filled_and_sliced(path, device, compress):
    tree = state(device)
    tsf.save(tree, path, compress=compress)
    found = tsf.load(path, device=device)
    assert_same(found, tree)
    assert {tensor.device.type for tensor in found} == {device}
    targets = [torch.zeros_like(tensor) for tensor in tree]
    tsf.load_into(targets, path)
    assert_same(targets, tree)
    with tsf.open(path) as file:
        assert_same(file.slice(0, device=device)[::9, 5:8], tree[0][::9, 5:8])


@pytest.mark.parametrize("overlapped", [0, 3])
def test_a_background_save_holds_device_tensors_as_they_were(tmp_path, device, overlapped):
    tree = state(device)
    expected = [tensor.clone() for tensor in tree]
    with tsf.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, tree, background=True, overlap=tree[:overlapped])
        assert checkpoints.wait_for_copy()
        for tensor in tree:
            tensor.zero_()
        assert_same(checkpoints.load(), expected)


def test_memory_that_cannot_be_pinned_gets_one_warning_and_the_right_values(tmp_path, monkeypatch):
    tree, runtime = state("cuda"), torch.cuda.cudart()
    refusing = SimpleNamespace(cudaHostRegister=lambda *_: None, cudaError=runtime.cudaError)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: refusing)
    monkeypatch.setattr(devices, "_stream_of", cache(devices.CopyStream))  # With no buffers yet.
    with tsf.Checkpoints(tmp_path) as checkpoints, pytest.warns(match="not be pinned") as caught:
        checkpoints.save(1, tree, background=True)
        assert_same(checkpoints.load(), tree)
    assert len(caught) == 1


@pytest.mark.parametrize("background", [False, True])
def test_a_save_follows_the_work_that_its_caller_has_launched(tmp_path, background):
    with torch.cuda.stream(torch.cuda.Stream()), tsf.Checkpoints(tmp_path) as checkpoints:
        weights = torch.ones(5).pin_memory().to("cuda", non_blocking=True)
        checkpoints.save(1, weights, background)
        assert checkpoints.load(framework="numpy").tolist() == [1] * 5
