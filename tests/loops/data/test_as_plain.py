"""Unbroken, a `ResumableLoader` behaves as the loader that it wraps."""

import copy
import io
import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import loops
from loops import ResumableLoader
from tests.loops.data.support import Noisy, indices, stored
from tests.loops.data.test_streams import Plain, Rewinds, StartsWhereLoaded

pytestmark = pytest.mark.filterwarnings("error::loops.errors.Notice")


def listed(batches, most=None):
    return [batch.tolist() for batch in islice(batches, most)]


# Seeds


def test_the_seed_follows_the_scripts_and_a_position_brings_it_back():
    def make(seed):
        loops.seed_everything(seed)
        return ResumableLoader(DataLoader(Noisy(20), 4, shuffle=True))

    assert listed(make(1)) == listed(make(1)) != listed(make(2))
    listed(first := make(1), 2)
    (other := make(2)).load_state_dict(stored(first.state_dict()))
    assert listed(other) == listed(make(1))[2:]


class OwnsItsGenerator:
    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)

    def __iter__(self):
        return iter(self.generator.permutation(20).tolist())


@pytest.mark.parametrize(
    "options",
    [
        lambda own: {"shuffle": True, "generator": torch.Generator().manual_seed(own)},
        lambda own: {"generator": torch.Generator().manual_seed(own), "num_workers": 1},
        lambda own: {"sampler": OwnsItsGenerator(own)},
    ],
)
def test_order_and_augmentation_follow_the_generators_that_they_do_in_torch(options):
    def equalities(wrap):
        runs = []
        for seed, own in ((1, 1), (1, 2), (2, 1), (1, 1)):
            loops.seed_everything(seed)
            runs.append(listed(wrap(DataLoader(Noisy(20), 4, **options(own)))))
        parts = [indices(run) for run in runs], [run[0][0][1] for run in runs]
        return [[part.index(one) for one in part] for part in parts]

    assert equalities(ResumableLoader) == equalities(lambda loader: loader)


def test_two_loaders_with_one_generator_have_other_orders():
    plain = DataLoader(range(20), 20, shuffle=True, generator=torch.Generator().manual_seed(1))
    first, second = ResumableLoader(plain), ResumableLoader(plain)
    assert listed(first) != listed(second)


def pattern(values):
    return [values.index(one) for one in values]


def draws(batches):
    """Of a pass: the order, and the first draw from torch, numpy and Python."""
    return [indices(batches), *batches[0][0][1:]]


def seed_torch_and_draw(loader, epoch):
    torch.manual_seed(123), torch.rand(3)


RESEEDS = {
    "everything alike": lambda loader, epoch: loops.seed_everything(123),
    "everything by turns": lambda loader, epoch: loops.seed_everything(epoch % 2),
    "once": lambda loader, epoch: epoch or loops.seed_everything(123),
    "torch alone": seed_torch_and_draw,
    "its generator": lambda loader, epoch: loader.generator.manual_seed(5),
}


@pytest.mark.parametrize("how", RESEEDS)
@pytest.mark.parametrize("is_stream", [False, True])
def test_after_the_script_seeds_passes_are_equal_where_plain_ones_are_and_resume(how, is_stream):
    def make(wrap):
        generator = torch.Generator().manual_seed(1) if how == "its generator" else None
        dataset = Plain() if is_stream else Noisy(11)
        return wrap(DataLoader(dataset, 4, shuffle=not is_stream, generator=generator))

    def passes(loader, first=0, states=None):
        for epoch in range(first, 4):
            RESEEDS[how](loader, epoch)
            yield listed(loader)
            if states is not None:
                states.append(stored([loader.state_dict(), loops.RandomState().state_dict()]))

    def equalities(found):
        return [pattern(part) for part in zip(*map(draws, found), strict=True)]

    got = list(passes(make(ResumableLoader), states=(states := [])))
    assert equalities(got) == equalities(passes(make(lambda loader: loader)))
    loops.seed_everything(9)
    (resumed := make(ResumableLoader)).load_state_dict(states[1][0])
    loops.RandomState().load_state_dict(states[1][1])
    assert list(passes(resumed, 2)) == got[2:]


def test_a_seed_after_the_loader_is_made_decides_its_passes_and_does_not_spoil_a_resume():
    def make(before, after):
        loops.seed_everything(before)
        loader = ResumableLoader(DataLoader(Noisy(20), 4, shuffle=True))
        loops.seed_everything(after)
        return loader

    assert pattern([listed(make(*seeds)) for seeds in ((1, 0), (2, 0), (1, 3))]) == [0, 0, 2]
    listed(first := make(1, 0))
    state, expected = stored(first.state_dict()), [listed(first), listed(first)]
    (resumed := make(2, 0)).load_state_dict(state)
    assert [listed(resumed), listed(resumed)] == expected


def test_a_position_of_an_earlier_release_keeps_its_seed_whatever_the_script_seeds():
    given = ResumableLoader(DataLoader(Noisy(20), 4, shuffle=True), 7)
    new = ("seeds", "reseeds", "reseeding", "of_workers")
    resumed = ResumableLoader(DataLoader(Noisy(20), 4, shuffle=True))
    resumed.load_state_dict({k: v for k, v in given.state_dict().items() if k not in new})
    for _ in range(2):
        torch.manual_seed(123)
        assert listed(resumed) == listed(given)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_seeds_of_numpy_and_python_count_where_they_do_for_a_plain_loader(workers):
    def equalities(wrap):
        runs = []
        for for_numpy, for_python in ((0, 0), (1, 0), (0, 1), (0, 0)):
            torch.manual_seed(0), np.random.seed(for_numpy), random.seed(for_python)
            runs.append(draws(listed(wrap(DataLoader(Noisy(8), 4, True, num_workers=workers)))))
        return [pattern(part) for part in zip(*runs, strict=True)]

    assert equalities(ResumableLoader) == equalities(lambda loader: loader)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "start",
    [
        lambda worker: torch.manual_seed(7 + worker),
        lambda worker: np.random.seed(torch.initial_seed() % 2**32),
    ],
)
@pytest.mark.parametrize("dataset", [lambda: Noisy(11), Plain])
def test_passes_repeat_the_draws_that_a_worker_init_fn_fixes_and_resume(start, dataset):
    def make():
        return DataLoader(dataset(), 4, num_workers=1, worker_init_fn=start)

    def equalities(loader):
        return [one == other for one, other in zip(*(draws(listed(loader)) for _ in "ab"))]  # noqa: B905

    with ResumableLoader(make()) as loader, ResumableLoader(make()) as resumed:
        assert equalities(loader) == equalities(make())
        next(rest := iter(loader))
        resumed.load_state_dict(stored(loader.state_dict()))
        assert listed(resumed) == listed(rest)


# Passes


class Counts(data.IterableDataset):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(11), 11))


LEFT_EARLY = {
    "indexed": lambda: DataLoader(Noisy(11), 2),
    "persistent workers": lambda: DataLoader(Noisy(11), 2, num_workers=1, persistent_workers=True),
    "stream": lambda: DataLoader(Plain(), 2),
    "stream that goes on": lambda: DataLoader(Rewinds(), 2),
    "stream that starts where it was loaded": lambda: DataLoader(StartsWhereLoaded(), 2),
    "stream that counts": lambda: DataLoader(Counts(), 2, collate_fn=lambda n: torch.tensor([n]).T),
}


@pytest.mark.parametrize("kind", LEFT_EARLY)
def test_each_pass_after_a_break_is_the_plain_loaders_and_resumes(kind):
    plain = LEFT_EARLY[kind]()
    expected = [indices(listed(plain, 2)) for _ in range(4)]
    got, states = [], []
    with ResumableLoader(LEFT_EARLY[kind]()) as loader:
        for _ in range(4):
            got.append(listed(loader, 2))
            states.append(stored(loader.state_dict()))
    assert list(map(indices, got)) == expected
    with ResumableLoader(LEFT_EARLY[kind]()) as resumed:
        resumed.load_state_dict(states[1])
        assert [listed(resumed, 2) for _ in range(2)] == got[2:]


def test_a_first_break_before_a_save_is_a_pause_and_a_notice_comes_if_it_was_not():
    first, resumed = (ResumableLoader(DataLoader(range(12), 2)) for _ in "ab")
    listed(first, 2)
    resumed.load_state_dict(first.state_dict())
    assert listed(resumed, 2) == [[4, 5], [6, 7]]
    with pytest.warns(loops.Notice, match="saved after a `break`"):
        assert listed(resumed, 1) == [[0, 1]]


def test_an_evaluation_that_was_cut_short_starts_afresh_after_a_restart():
    first, resumed = (ResumableLoader(DataLoader(range(12), 2)) for _ in "ab")
    with torch.no_grad():
        expected = listed(first, 2)
    resumed.load_state_dict(first.state_dict())
    assert listed(resumed, 2) == expected


def test_a_look_at_one_batch_costs_no_epoch():
    loader = ResumableLoader(DataLoader(range(40), 8, shuffle=True))
    seen, passes = next(iter(loader)).tolist(), []
    while loader.epoch < 2:
        passes.append(listed(loader))
    assert [len(one) for one in passes] == [5, 5] and passes[0][0] != seen


def test_a_pass_inside_another_leaves_that_one_whole():
    expected = listed(ResumableLoader(DataLoader(Noisy(12), 2, shuffle=True), 0))
    loader, got = ResumableLoader(DataLoader(Noisy(12), 2, shuffle=True), 0), []
    for batch in loader:
        got.append(batch.tolist())
        if len(got) == 3:
            assert sorted(indices(listed(loader))) == list(range(12))
    assert (got, loader.epoch) == (expected, 1)


def test_a_generator_goes_on_after_a_break():
    loader = ResumableLoader(iter(range(9)))
    assert [list(islice(loader, 2)) for _ in range(3)] == [[0, 1], [2, 3], [4, 5]]


def test_it_has_the_loaders_attributes_and_follows_changes_between_epochs():
    loader = ResumableLoader(plain := DataLoader(range(8), 2))
    assert (loader.dataset, loader.batch_size, loader.sampler) == (range(8), 2, plain.sampler)
    listed(loader)
    loader.batch_sampler.batch_size = 4
    assert listed(loader) == listed(plain) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_batch_stays_as_it_is_when_a_save_reads_the_next():
    class Refills(Rewinds):
        def __iter__(self):
            buffer = torch.zeros(4, dtype=torch.float64)
            return map(buffer.copy_, super().__iter__())

    loader = ResumableLoader(Refills())
    assert [int((loader.state_dict(), batch)[1][0]) for batch in loader] == list(range(11))


# What the script changes


def test_the_scripts_own_set_epoch_holds_also_after_a_restart():
    def make():
        return DataLoader(range(12), 3, sampler=data.DistributedSampler(range(12), 1, 0))

    plain, loader, resumed = make(), ResumableLoader(make()), ResumableLoader(make())
    for epoch in (7, 3):
        plain.sampler.set_epoch(epoch), loader.sampler.set_epoch(epoch)
        assert (
            listed(loader, 2) == listed(plain, 2) if epoch == 3 else listed(loader) == listed(plain)
        )
    resumed.load_state_dict(stored(loader.state_dict()))
    assert listed(resumed) == listed(plain)[2:]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_weighted_sampler_whose_weights_follow_training_resumes_anywhere(workers):
    def run(state=None):
        sampler = data.WeightedRandomSampler([1.0] * 9, 9)
        loader = ResumableLoader(DataLoader(range(9), 2, sampler=sampler, num_workers=workers), 0)
        if state:
            loader.load_state_dict(state)
        while loader.epoch < 2:
            for batch in loader:
                sampler.weights[batch] /= 9
                yield batch.tolist(), stored(loader.state_dict())

    batches, states = zip(*run(), strict=True)
    for done in (1, 4, 7):
        assert tuple(batch for batch, _ in run(states[done - 1])) == batches[done:]


def test_a_sampler_that_is_asked_batch_by_batch_has_the_draws_of_one_that_is_asked_at_once():
    class Normal:
        def __iter__(self):
            return (int(np.random.normal() * 99 + torch.rand(()) * 99) % 99 for _ in range(30))

    def order(batch_size):
        loader = ResumableLoader(DataLoader(range(99), batch_size, sampler=Normal()), 0)
        return torch.cat(list(loader)).tolist()

    assert order(1) == order(30)


class Staged:
    """As a sampler or a dataset, it keeps its epoch under a name of its own."""

    stage = 0

    def set_epoch(self, epoch):
        self.stage = epoch

    def __len__(self):
        return 4

    def __iter__(self):
        return iter(range(self.stage, self.stage + 4))

    def __getitem__(self, index):
        return index + self.stage


@pytest.mark.parametrize("numbers", [(0, 0, 1, 1), (0, 0, 0), (None, 0, 1), (1, 2), (0, None)])
@pytest.mark.parametrize("role", ["sampler", "dataset"])
def test_each_pass_has_the_epoch_that_the_script_has_set_also_after_a_restart(role, numbers):
    def make():
        if role == "dataset":
            return DataLoader(Staged(), 2)
        return DataLoader(range(9), 2, sampler=Staged())

    def passes(loader, first=0, begun=False):
        for epoch, number in list(enumerate(numbers))[first:]:
            if number is not None and not (begun and epoch == first):
                getattr(loader, role).set_epoch(number)
            yield from (batch.tolist() for batch in loader)

    expected, loader = list(passes(make())), ResumableLoader(make())
    for done, batch in enumerate(passes(loader), 1):
        resumed = ResumableLoader(make())
        resumed.load_state_dict(stored(loader.state_dict()))
        assert [batch, *passes(resumed, resumed.epoch, begun=True)] == expected[done - 1 :]


def test_a_copy_of_a_sampler_has_an_epoch_of_its_own():
    loader = ResumableLoader(DataLoader(range(9), 4, sampler=Staged()))
    copy.copy(loader.sampler).set_epoch(5)
    assert [listed(loader) for _ in range(2)] == [[[0, 1, 2, 3]], [[1, 2, 3, 4]]]


@pytest.mark.parametrize("dataset", [lambda: Noisy(11), Plain])
def test_an_attribute_that_is_set_goes_to_the_wrapped_loader(dataset):
    loader = ResumableLoader(DataLoader(dataset(), 4))
    listed(loader)
    loader.collate_fn = len
    assert list(loader) == [4, 4, 3]
    with pytest.raises(ValueError, match="batch_size attribute should not be set"):
        loader.batch_size = 2


class LowersItsScores:
    def __init__(self, scores):
        self.scores = scores

    def __len__(self):
        return 9

    def __iter__(self):
        for _ in range(9):
            best = max(range(9), key=lambda index: self.scores[index])
            self.scores[best] //= 2
            yield best


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("kind", [torch.Tensor, torch.tensor, np.array, list])
def test_a_sampler_that_updates_its_scores_as_it_yields_resumes_anywhere(kind, trains):
    def run(wrap, state=None):
        sampler = LowersItsScores(kind([*range(100, 1000, 100)]))
        loader = wrap(DataLoader(range(9), 2, sampler=sampler))
        if state:
            loader.load_state_dict(state)
        for _ in range(loader.epoch if state else 0, 3):
            for batch in loader:
                sampler.scores[batch[0]] += 170 * trains
                yield batch.tolist(), wrap is ResumableLoader and stored(loader.state_dict())

    batches, states = zip(*run(ResumableLoader), strict=True)
    assert list(batches) == [batch for batch, _ in run(lambda loader: loader)]
    for done, state in enumerate(states, 1):
        assert tuple(batch for batch, _ in run(ResumableLoader, state)) == batches[done:]


def test_a_flag_that_comes_with_what_cannot_be_saved_is_not_restored():
    class Lazy(Noisy):
        is_open = False

        def __getitem__(self, index):
            if not self.is_open:
                self.is_open, self.file = True, io.BytesIO(b"abcd")
            return self.file.getvalue()[index]

    first, resumed = (ResumableLoader(DataLoader(Lazy(4), 2)) for _ in "ab")
    first.dataset[0], next(iter(first))
    resumed.load_state_dict(stored(first.state_dict()))
    assert listed(resumed) == [[99, 100]]
