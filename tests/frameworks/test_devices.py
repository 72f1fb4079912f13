"""Saving from a GPU and loading to one, which never waits for the whole device."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tensorstore_fmt as tsf
from tensorstore_fmt.frameworks import devices
from tests.compare import assert_same
from tools.starts import on_ranks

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


def test_a_load_follows_the_work_that_its_caller_has_launched(path):
    tsf.save([torch.ones(5)], path)
    with torch.cuda.stream(torch.cuda.Stream()):
        target = torch.zeros(5).pin_memory().to("cuda", non_blocking=True)
        tsf.load_into([target], path)
        assert target.tolist() == [1] * 5


def test_views_with_a_conjugate_or_a_negative_bit_are_saved_with_their_values(path):
    values = torch.randn(7, dtype=torch.complex64)
    tsf.save([values.cuda().conj(), values.cuda().conj().imag], path)
    assert_same(tsf.load(path), [values.conj(), values.conj().imag])


def test_generators_are_restored_from_a_tree_that_was_loaded_to_the_device(path):
    generators = [np.random.Generator(np.random.MT19937(1)), torch.Generator().manual_seed(1)]
    tsf.save([*generators, np.random.RandomState(1)], path)
    of_numpy, of_torch, legacy = tsf.load(path, device="cuda")
    assert legacy.rand() == np.random.RandomState(1).rand()
    assert of_numpy.random() == generators[0].random()
    assert torch.equal(of_torch.get_state(), generators[1].get_state())


@pytest.mark.parametrize("option", [{"mmap": True}, {"framework": "numpy"}])
def test_an_option_for_the_host_alone_is_refused_with_a_device(path, option):
    tsf.save([torch.ones(5)], path)
    with pytest.raises(ValueError, match="gives tensors on the CPU"):
        tsf.load(path, device="cuda", **option)


def test_a_device_without_a_copy_stream_is_copied_by_torch(path, monkeypatch):
    """That is the way of MPS and XPU."""
    monkeypatch.setattr(devices, "stream_for", lambda tensor: None)
    tsf.save(tree := state("cuda"), path)
    assert_same(tsf.load(path, device="cuda"), tree)


def use_the_second_device(rank, directory):
    """Every slot is used more than once, and the pinned buffer is given back."""
    torch.cuda.set_device(1)
    tree = [torch.ones(3 << 20, device="cuda"), torch.ones(9, device="cuda")]
    with tsf.Checkpoints(directory) as checkpoints:
        checkpoints.save(1, tree)
        checkpoints.restore(tree)
        checkpoints.save(2, tree, background=True, overlap=tree[:1])
    return [torch._C._cuda_hasPrimaryContext(device) for device in (0, 1)]


@pytest.mark.gpu(devices=2)
def test_no_thread_makes_a_context_on_another_device(tmp_path):
    assert on_ranks(1, use_the_second_device, tmp_path, method="forkserver") == [[False, True]]
