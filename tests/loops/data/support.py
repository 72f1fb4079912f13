import random

import numpy as np
import torch
from torch.utils.data import Dataset

import tensorstore_fmt as tsf
from loops.data import ResumableLoader


def noisy(index):
    """A sample that shows its index and a draw from each global generator."""
    draws = [index, torch.rand(()).item(), np.random.normal(), random.random()]
    return torch.tensor(draws, dtype=torch.float64)


class Noisy(Dataset):
    def __init__(self, size):
        self.size = size
        self.loaded = []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        return noisy(index)


def stored(state):
    return tsf.loads(tsf.dumps(state))


def until(loader, epochs):
    """The batches up to the end of an epoch, and the state before the first and after each."""
    batches, states = [], [(0, stored(loader.state_dict()))]
    with loader:
        while loader.epoch < epochs:
            for batch in loader:
                batches.append(batch.tolist())
                states.append((len(batches), stored(loader.state_dict())))
            states.append((len(batches), stored(loader.state_dict())))
    return batches, states


def assert_resumes_everywhere(make, make_again=None, *, epochs=2, every=1, **options):
    """From every saved place, a new loader gives the rest of the unbroken one's batches."""
    batches, states = until(ResumableLoader(make(), seed=3, **options), epochs)
    assert batches
    for done, state in states[::every]:
        torch.manual_seed(done), np.random.seed(done), random.seed(done)
        loader = ResumableLoader((make_again or make)(), seed=3, **options)
        loader.load_state_dict(state)
        assert until(loader, epochs)[0] == batches[done:], f"after {done} batches"
    return batches


def indices(batches):
    return [int(sample[0]) for batch in batches for sample in batch]


def on_rank(patch, rank, ranks, loader, **options):
    """A loader as that rank would build it. With no group, it finds its data the same on all."""
    with patch.context() as patched:
        patched.setattr(torch.distributed, "is_initialized", lambda: True)
        patched.setattr(torch.distributed, "get_rank", lambda: rank)
        patched.setattr(torch.distributed, "get_world_size", lambda: ranks)
        return ResumableLoader(loader, seed=0, **options)
