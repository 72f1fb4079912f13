import itertools
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler

from loops.data import ResumableLoader
from loops.errors import Notice
from tests.loops.data.support import Noisy, on_rank

KINDS = st.sampled_from(["plain", "DistributedSampler", "batch sampler"])


def loaders(kind, size, batch_size, ranks, drop_last=False, **options):
    def make(rank):
        if kind == "plain":
            return DataLoader(range(size), batch_size, shuffle=True, drop_last=drop_last)
        if kind == "DistributedSampler":
            sampler = DistributedSampler(range(size), ranks, rank)
            return DataLoader(range(size), batch_size, sampler=sampler, drop_last=drop_last)
        batches = [range(size)[start : start + batch_size] for start in range(0, size, batch_size)]
        return DataLoader(range(size), batch_sampler=batches[::-1])

    return [on_rank(pytest.MonkeyPatch, r, ranks, make(r), **options) for r in range(ranks)]


def read(loader, batches=None):
    return [batch.tolist() for batch in itertools.islice(loader, batches)]


def samples(per_rank):
    return sorted(index for batches in per_rank for batch in batches for index in batch)


@given(KINDS, st.integers(5, 60), st.integers(3, 7), st.integers(1, 5))
def test_training_ranks_get_equal_counts_and_each_sample_once(kind, size, batch_size, ranks):
    group = loaders(kind, size, batch_size, ranks)
    got = [read(loader) for loader in group]
    assert samples(got) == list(range(size))
    assert {len(batches) for batches in got} == {len(group[0])}
    assert all(1 <= len(batch) <= batch_size for batches in got for batch in batches)


@given(KINDS, st.integers(1, 40), st.integers(1, 7), st.integers(1, 5))
def test_validation_ranks_count_no_sample_twice(kind, size, batch_size, ranks):
    group = loaders(kind, size, batch_size, ranks, even=False)
    got = [read(loader) for loader in group]
    assert samples(got) == list(range(size))
    assert [len(batches) for batches in got] == [len(loader) for loader in group]


@given(st.integers(1, 40), st.integers(1, 7), st.integers(1, 5))
def test_drop_last_gives_every_rank_full_batches_only(size, batch_size, ranks):
    for loader in loaders("plain", size, batch_size, ranks, drop_last=True):
        assert [len(batch) for batch in loader] == [batch_size] * (size // (batch_size * ranks))
        assert len(loader) == size // (batch_size * ranks)


@settings(max_examples=150)
@given(
    KINDS,
    st.integers(20, 60),
    st.integers(3, 6),
    st.integers(1, 4),
    st.integers(1, 4),
    st.booleans(),
    st.data(),
)
def test_when_the_number_of_ranks_changes_the_remaining_samples_are_each_seen_once(
    kind, size, batch_size, before, after, even, data
):
    old = loaders(kind, size, batch_size, before, even=even)
    steps = data.draw(st.integers(0, len(old[0])))
    seen = [read(loader, steps) for loader in old]
    states = [loader.state_dict() for loader in old]
    new = loaders(kind, size, batch_size, after, even=even)
    for loader in new:
        with warnings.catch_warnings(record=True) as notices:
            warnings.simplefilter("always")
            loader.load_state_dict(states)
        assert ["no longer bit-exact" in str(n.message) for n in notices] == [True] * (
            before != after
        )
    remaining = [loader.remaining if loader.epoch == 0 else 0 for loader in new]
    rest = [read(loader) if loader.epoch == 0 else [] for loader in new]
    if kind != "batch sampler":
        assert remaining == [len(batches) for batches in rest]
    if even and 0 < size - len(samples(seen)) < after:
        assert set(samples(seen + rest)) == set(range(size))
    else:
        assert samples(seen + rest) == list(range(size))
    if before == after:
        unbroken = loaders(kind, size, batch_size, before, even=even)
        assert rest == [read(loader)[steps:] for loader in unbroken]


def test_a_distributed_sampler_gives_the_batches_that_torch_would():
    for rank in range(3):
        sampler = DistributedSampler(range(30), 3, rank, seed=5)
        plain = DataLoader(range(30), 4, sampler=sampler)
        loader = ResumableLoader(plain)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            assert read(loader) == read(plain)


def test_with_fewer_samples_than_ranks_training_repeats_one_so_that_no_rank_waits():
    assert [len(read(loader)) for loader in loaders("plain", 2, 4, 3)] == [1, 1, 1]


def test_data_that_is_one_ranks_already_is_not_divided_again(monkeypatch):
    class Own(list):
        rank = 1

    own = on_rank(monkeypatch, 1, 2, DataLoader(range(9), 2, sampler=Own([1, 3, 5])))
    assert read(own) == [[1, 3], [5]]
    assert list(on_rank(monkeypatch, 1, 2, ["a", "b", "c"], share=False)) == ["a", "b", "c"]
    with pytest.warns(Notice, match="each rank has data of its own"):
        ResumableLoader(DataLoader(range(9), 2)).load_state_dict(own.state_dict())


def test_each_rank_augments_with_its_own_draws(monkeypatch):
    first, second = (
        next(iter(on_rank(monkeypatch, r, 2, DataLoader(Noisy(4)))))[0] for r in (0, 1)
    )
    assert (first != second).all()
