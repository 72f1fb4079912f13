import random
from unittest import mock

import numpy as np
import pytest
import torch

import tensorstore_fmt as tsf
from loops.errors import Notice
from loops.runtime import rng
from loops.runtime.rng import RandomState, ScopedRng, seed_everything, seed_from


def draws():
    # One normal deviate leaves the other of its pair waiting in each generator.
    return [torch.randn(()).item(), np.random.normal(), random.gauss(0, 1)]


def test_seed_everything_seeds_each_library_as_its_own_call_would():
    seed_everything(7)
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(7))
    assert np.random.random() == np.random.RandomState(7).random()
    assert random.random() == random.Random(7).random()


def test_a_saved_state_repeats_the_draws_that_followed_it(tmp_path):
    draws()
    tsf.save({"random": RandomState()}, tmp_path / "state.tsf")
    expected = [draws(), draws()]
    seed_everything(99)
    tsf.load_into({"random": RandomState()}, tmp_path / "state.tsf")
    assert [draws(), draws()] == expected


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_state_from_a_gpu_loads_on_a_cpu_with_a_notice():
    state = RandomState().state_dict() | {"cuda": [torch.zeros(16, dtype=torch.uint8)]}
    expected = draws()
    with pytest.warns(Notice, match="saved on a GPU"):
        RandomState().load_state_dict(state)
    assert draws() == expected


def test_keys_give_each_library_and_each_rank_a_stream_of_its_own():
    values = []
    for rank in range(3):
        seed_from(0, "training", rank)
        values += [np.random.randint(2**32), random.getrandbits(32), torch.initial_seed() % 2**32]
    assert len(set(values)) == 9


def test_a_sandbox_puts_the_generators_back_even_after_an_error():
    seed_everything(0)
    expected = draws()
    seed_everything(0)
    assert ScopedRng().call((1,), draws) == ScopedRng().call((1,), draws) != expected
    with pytest.raises(ZeroDivisionError):
        ScopedRng().call((2,), lambda: draws()[0] / 0)
    assert draws() == expected


@pytest.mark.parametrize("copies_memory", [True, False])
def test_a_sandbox_draws_as_the_libraries_own_seeding_would(copies_memory, monkeypatch):
    assert rng._PYTHONS_MEMORY is not None
    if not copies_memory:
        monkeypatch.setattr(rng, "_PYTHONS_MEMORY", None)
    draws()
    before = random.getstate()
    assert ScopedRng().call_seeded((2**62, 2**32 - 1, 2**31), draws) == [
        torch.randn((), generator=torch.Generator().manual_seed(2**62)).item(),
        np.random.RandomState(2**32 - 1).normal(),
        random.Random(2**31).gauss(0, 1),
    ]
    assert random.getstate() == before


@pytest.mark.parametrize("kind", ["mps", "xpu"])
def test_another_accelerator_s_generator_is_saved_and_kept_out_of_the_sandbox(kind, monkeypatch):
    generator, module = torch.Generator(), mock.create_autospec(getattr(torch, kind))
    module.device_count.return_value = 1
    module.get_rng_state.side_effect = lambda device: generator.get_state()
    module.set_rng_state.side_effect = lambda state, device: generator.set_state(state)
    module.manual_seed.side_effect = generator.manual_seed
    monkeypatch.setattr("loops.runtime.rng._accelerator", lambda: (kind, module))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)

    def draw():
        return torch.rand((), generator=generator).item()

    state = tsf.loads(tsf.dumps(RandomState()))
    expected = draw()
    RandomState().load_state_dict(state)
    assert ScopedRng().call((0,), draw) == ScopedRng().call((0,), draw) != expected
    assert draw() == expected and len(state[kind]) == 1


@pytest.mark.gpu
def test_cuda_generators_are_saved_and_kept_out_of_the_sandbox():
    torch.rand(3, device="cuda")
    state = tsf.loads(tsf.dumps(RandomState().state_dict()))
    expected = torch.rand(3, device="cuda")
    RandomState().load_state_dict(state)
    ScopedRng().call((0,), lambda: torch.rand(3, device="cuda"))
    assert torch.equal(torch.rand(3, device="cuda"), expected)


@pytest.mark.gpu
def test_a_state_from_a_cpu_loads_on_a_gpu_without_repeating_the_first_draws():
    seed_everything(0)
    first = torch.rand(3, device="cuda")
    seed_everything(0)
    with pytest.warns(Notice, match="No generator was saved for this GPU"):
        RandomState().load_state_dict(RandomState().state_dict() | {"cuda": []})
    assert not torch.equal(torch.rand(3, device="cuda"), first)
