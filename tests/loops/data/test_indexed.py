import itertools
import random
import re

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

from loops.data import ResumableLoader
from loops.errors import Notice
from loops.runtime.rng import seed_everything
from tests.loops.data.support import Noisy, assert_resumes_everywhere, indices, noisy, until

pytestmark = pytest.mark.filterwarnings("error::loops.errors.Notice")


class ShufflesItsOwnList(data.Sampler):
    def __init__(self):
        self.order = list(range(10))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)

    def __len__(self):
        return 10


class CountsItsEpochs(data.Sampler):
    calls = 0

    def __iter__(self):
        yield from np.random.default_rng(self.calls).permutation(10).tolist()
        self.calls += 1

    def __len__(self):
        return 10


class IsItsOwnIterator:
    def __iter__(self):
        self.left = np.random.permutation(10).tolist()
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop()


class Buckets:
    """Batches of random sizes, from a generator of its own, in one list that it fills again."""

    def __init__(self):
        self.generator = np.random.default_rng()

    def __iter__(self):
        batch = []
        for index in self.generator.permutation(10).tolist():
            batch.append(index)
            if random.random() < 0.4:
                yield batch
                batch.clear()
        if batch:
            yield batch


LOADERS = {
    "in order": lambda: DataLoader(Noisy(10), 3),
    "shuffled": lambda: DataLoader(Noisy(10), 3, shuffle=True),
    "drop_last": lambda: DataLoader(Noisy(10), 3, shuffle=True, drop_last=True),
    "own generator": lambda: DataLoader(Noisy(10), 3, True, generator=torch.Generator()),
    "weighted": lambda: DataLoader(Noisy(10), 3, sampler=data.WeightedRandomSampler([1] * 10, 8)),
    "unbatched": lambda: DataLoader(Noisy(5), None, shuffle=True),
    "in-place sampler": lambda: DataLoader(Noisy(10), 3, sampler=ShufflesItsOwnList()),
    "counting sampler": lambda: DataLoader(Noisy(10), 3, sampler=CountsItsEpochs()),
    "iterator sampler": lambda: DataLoader(Noisy(10), 3, sampler=IsItsOwnIterator()),
    "batch sampler": lambda: DataLoader(Noisy(10), batch_sampler=Buckets()),
    "list of batches": lambda: [torch.arange(6).view(3, 2) + start for start in range(4)],
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_restart_at_any_batch_gives_the_same_batches(kind):
    assert_resumes_everywhere(LOADERS[kind], epochs=3)


@pytest.mark.parametrize("kind", LOADERS)
def test_going_back_in_the_same_process_gives_the_same_batches(kind):
    loader = ResumableLoader(LOADERS[kind]())
    batches, states = until(loader, 3)
    for done, state in states[::3]:
        loader.load_state_dict(state)
        assert until(loader, 3)[0] == batches[done:]


@pytest.mark.sampled
@pytest.mark.parametrize(("before", "after"), [(2, 0), (0, 2), (1, 2)])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_restart_with_another_worker_count_gives_the_same_batches(before, after, persistent):
    def make(workers):
        stays = persistent and workers > 0
        return DataLoader(Noisy(10), 3, True, num_workers=workers, persistent_workers=stays)

    assert_resumes_everywhere(lambda: make(before), lambda: make(after), every=4)


def test_each_epoch_has_every_sample_once_in_a_new_order_with_new_draws():
    batches, _ = until(ResumableLoader(DataLoader(Noisy(50), 7, shuffle=True)), 2)
    first, second = indices(batches[:8]), indices(batches[8:])
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    draws = [draw for batch in batches for sample in batch for draw in sample[1:]]
    assert len(set(draws)) == 300


def test_another_seed_gives_another_order():
    orders = [until(ResumableLoader(LOADERS["shuffled"](), seed), 1)[0] for seed in (0, 1)]
    assert indices(orders[0]) != indices(orders[1])


@pytest.mark.parametrize("kind", ["in order", "drop_last", "weighted", "list of batches"])
def test_length_and_remaining_agree_with_torch(kind):
    expected = len(LOADERS[kind]())
    loader = ResumableLoader(LOADERS[kind]())
    assert len(loader) == loader.remaining == expected
    assert [loader.remaining for _ in loader] == list(reversed(range(expected)))
    assert (loader.epoch, loader.position, loader.remaining) == (1, 0, expected)


def test_skipped_batches_are_not_loaded():
    batches, states = until(ResumableLoader(DataLoader(Noisy(100), 10, shuffle=True), 0), 1)
    for move in (lambda to: to.load_state_dict(states[8][1]), lambda to: to.seek(0, 8)):
        dataset = Noisy(100)
        loader = ResumableLoader(DataLoader(dataset, 10, shuffle=True), 0)
        move(loader)
        assert [batch.tolist() for batch in loader] == batches[8:]
        assert dataset.loaded == indices(batches[8:])


def test_an_endless_sampler_resumes_beyond_its_first_blocks():
    class Endless:
        def __iter__(self):
            while True:
                yield random.randrange(1000)

    first, second = (ResumableLoader(DataLoader(range(1000), 700, sampler=Endless())) for _ in "ab")
    assert first.length is None
    batches = iter(first)
    assert len(list(itertools.islice(batches, 15))) == 15
    second.load_state_dict(first.state_dict())
    for one, other in zip(itertools.islice(batches, 9), second, strict=False):
        assert torch.equal(one, other)


@pytest.mark.parametrize("workers", [0, 1])
def test_loading_leaves_the_training_generators_alone(workers):
    def draws():
        return torch.rand(()).item(), np.random.random(), random.random()

    seed_everything(1)
    expected = [draws() for _ in range(4)]
    seed_everything(1)
    loader = ResumableLoader(DataLoader(Noisy(10), 3, shuffle=True, num_workers=workers), 0)
    assert [draws() for _ in loader] == expected


def test_numpys_normal_draws_in_training_do_not_depend_on_the_worker_count():
    results = []
    for workers in (0, 1):
        seed_everything(1)
        loader = ResumableLoader(DataLoader(Noisy(10), 3, num_workers=workers))
        results.append([np.random.normal() for _ in loader])
    assert results[0] == results[1]


def test_an_iterator_goes_on_after_a_close():
    batches, _ = until(ResumableLoader(LOADERS["shuffled"](), 0), 1)
    loader = ResumableLoader(LOADERS["shuffled"](), 0)
    got = [next(iterator := iter(loader))]
    loader.close()
    assert [batch.tolist() for batch in [*got, *iterator]] == batches


def test_a_batch_that_failed_to_load_is_tried_again():
    class FailsOnce(Noisy):
        def __getitem__(self, index):
            if len(self.loaded) == 4:
                self.loaded.append(None)
                raise OSError("the share is gone")
            return super().__getitem__(index)

    loader, got = ResumableLoader(DataLoader(FailsOnce(10), 3), 0), []
    with pytest.raises(OSError, match="the share is gone"):
        got.extend(loader)
    got.extend(loader)
    expected, _ = until(ResumableLoader(LOADERS["in order"](), 0), 1)
    assert [batch.tolist() for batch in got] == expected


class Epochal(data.Dataset):
    epoch = tag = None

    def __len__(self):
        return 4

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitems__(self, indices):
        return [torch.tensor([self.epoch, self.tag])] * len(indices)


def tag_dataset(worker):
    data.get_worker_info().dataset.tag = 7


def test_persistent_workers_get_set_epoch_getitems_and_the_users_worker_init_fn():
    options = {"num_workers": 1, "persistent_workers": True, "worker_init_fn": tag_dataset}
    batches, _ = until(ResumableLoader(DataLoader(Epochal(), 4, **options)), 2)
    assert batches == [[[0, 7]] * 4, [[1, 7]] * 4]


def test_a_new_batch_size_goes_on_from_the_same_sample_with_a_notice():
    batches, states = until(ResumableLoader(DataLoader(Noisy(20), 4, shuffle=True)), 1)
    loader = ResumableLoader(DataLoader(Noisy(20), 5, shuffle=True))
    with pytest.warns(Notice, match="batch_size was 4 and is 5"):
        loader.load_state_dict(states[2][1])
    assert indices(until(loader, 1)[0]) == indices(batches[2:])


@pytest.mark.parametrize(
    "split",
    [
        lambda: DataLoader(data.random_split(Noisy(100), [80, 20])[0]),
        lambda: DataLoader(Noisy(5) + data.random_split(Noisy(100), [80, 20])[0]),
        lambda: DataLoader(Noisy(100), sampler=data.SubsetRandomSampler(torch.randperm(100)[:80])),
    ],
)
def test_an_unseeded_split_changes_the_fingerprint(split):
    def loader(seed):
        torch.manual_seed(seed)
        return ResumableLoader(split())

    assert loader(0).fingerprint == loader(0).fingerprint
    with pytest.warns(Notice, match="subset was"):
        loader(1).load_state_dict(loader(0).state_dict())


MODULE_GENERATOR = random.Random(0)


@pytest.mark.parametrize(
    ("owned", "path"),
    [
        (np.random.default_rng(0), r"dataset\.transform\b"),
        ([{"crop": torch.Generator()}], r"dataset\.transform\[0\]\['crop'\]"),
        (np.random.RandomState(0).normal, r"dataset\.transform\.__self__"),
        (lambda x: x + MODULE_GENERATOR.random(), "MODULE_GENERATOR"),
    ],
)
def test_a_dataset_that_owns_a_generator_is_in_the_account_with_its_path(owned, path):
    dataset = Noisy(3)
    dataset.transform = owned
    (found,), problems = ResumableLoader(DataLoader(dataset))._account()
    assert re.search(path, found) and not problems


def test_functions_of_the_global_generators_are_no_state():
    dataset = Noisy(3)
    dataset.transform = [random.random, np.random.normal, np.random, torch.default_generator, noisy]
    dataset.rng = np.random.mtrand._rand
    assert ResumableLoader(DataLoader(dataset))._account() == ([], [])


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match=r"not a Noisy\. Wrap a dataset"):
        ResumableLoader(Noisy(3))
    with pytest.raises(ValueError, match="not the state of a ResumableLoader"):
        ResumableLoader([1]).load_state_dict({"epoch": 1})
    with pytest.raises(ValueError, match="count from 0"):
        ResumableLoader([1]).seek(-1)


class NoisyTensors(TensorDataset):
    def __getitem__(self, index):
        return torch.rand(())


@pytest.mark.parametrize(
    "make",
    [
        lambda rows: DataLoader(torch.utils.data.Subset(NoisyTensors(rows), [0, 1])),
        lambda rows: DataLoader(TensorDataset(rows), collate_fn=lambda _: torch.rand(1)),
        lambda rows: DataLoader(list(rows), collate_fn=lambda _: torch.rand(1)),
    ],
    ids=["a subclass", "a collator of tensors", "a collator of a list"],
)
def test_plain_tensors_are_loaded_under_seeds_once_the_script_adds_code(make):
    before = torch.get_rng_state()
    one, other = (torch.cat(list(ResumableLoader(make(torch.ones(2)), 0))) for _ in "ab")
    assert torch.equal(one, other) and torch.equal(torch.get_rng_state(), before)
