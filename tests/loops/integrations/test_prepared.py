"""A prepared loader gives what the stock one gives, and either goes on from the other's state."""

from itertools import islice

import accelerate
import pytest
import torch
from accelerate.utils import DataLoaderConfiguration
from torch.utils.data import DataLoader, IterableDataset
from trl.trainer.utils import RepeatSampler

from loops.integrations.accelerate import Accelerator

pytestmark = pytest.mark.filterwarnings("ignore::loops.Notice")


class Stream(IterableDataset):
    def __iter__(self):
        yield from range(12)


class StreamWithState(IterableDataset):
    def __init__(self):
        self.next = 0

    def __iter__(self):
        while self.next < 12:
            self.next += 1
            yield self.next - 1
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


LOADERS = {
    "a list": lambda: DataLoader(list(range(12)), 2),
    "workers": lambda: DataLoader(list(range(12)), 2, num_workers=2),
    "a stream": lambda: DataLoader(Stream(), 2),
    "a stream with a state": lambda: DataLoader(StreamWithState(), 2),
}


def stateful(kind, data):
    config = DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator = kind(cpu=True, dataloader_config=config)
    return accelerator, accelerator.prepare(LOADERS[data]())


def items(batches):
    return [item for batch in batches for item in batch.tolist()]


@pytest.mark.parametrize("data", LOADERS)
@pytest.mark.parametrize("saves", ["stock", "ours"])
@pytest.mark.parametrize("read", [2, 6])
def test_either_class_goes_on_from_the_others_stateful_loader(tmp_path, data, saves, read):
    kinds = [accelerate.Accelerator, Accelerator][:: 1 if saves == "stock" else -1]
    accelerator, loader = stateful(kinds[0], data)
    batches = iter(loader)
    assert items(islice(batches, read)) == list(range(2 * read))
    accelerator.save_state(str(tmp_path))
    assert items(batches) == list(range(2 * read, 12))
    accelerator, loader = stateful(kinds[1], data)
    accelerator.load_state(str(tmp_path))
    assert items(loader) == list(range(2 * read % 12, 12))
    assert items(loader) == list(range(12))


def test_a_stateful_loader_draws_from_torchs_generator_as_the_stock_one_does():
    def draws(kind):
        torch.manual_seed(0)
        _, loader = stateful(kind, "a list")
        return [torch.rand(()).item() for _ in range(2) for _ in loader]

    assert draws(Accelerator) == draws(accelerate.Accelerator)


def repeating(kind):
    sampler = RepeatSampler(data := list(range(12)), mini_repeat_count=2, seed=7)
    accelerator = kind(cpu=True)
    return accelerator, accelerator.prepare(DataLoader(data, 2, sampler=sampler))


def test_trls_sampler_keeps_its_own_order_across_a_restore(tmp_path):
    _, stock = repeating(accelerate.Accelerator)
    expected = [item for _ in range(3) for item in items(stock)]
    accelerator, loader = repeating(Accelerator)
    seen, batches = items(loader), iter(loader)
    seen += items(islice(batches, 5))
    accelerator.save_state(str(tmp_path))
    accelerator, loader = repeating(Accelerator)
    accelerator.load_state(str(tmp_path))
    assert seen + items(loader) + items(loader) == expected
