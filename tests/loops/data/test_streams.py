import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from loops.data import ResumableLoader
from loops.errors import Notice
from tests.loops.data.support import (
    Noisy,
    assert_resumes_everywhere,
    indices,
    noisy,
    on_rank,
    until,
)

pytestmark = pytest.mark.filterwarnings("error::loops.errors.Notice")


def part():
    """The samples of this worker. The first has many more than the second."""
    info = get_worker_info()
    return range(11) if info is None or info.num_workers == 1 else [range(8), range(8, 11)][info.id]


class Plain(IterableDataset):
    def __iter__(self):
        return map(noisy, part())


class Rewinds(IterableDataset):
    """Goes on from its counter and resets it at the end, and has a generator in its state."""

    def __init__(self):
        self.next, self.read, self.generator = 0, 0, np.random.default_rng(0)

    def __iter__(self):
        for index in part()[self.next :]:
            self.next, self.read = self.next + 1, self.read + 1
            yield noisy(index) + torch.tensor([0, self.generator.random(), 0, 0])
        self.next = 0

    def state_dict(self):
        return {"next": self.next, "generator": self.generator.bit_generator.state}

    def load_state_dict(self, state):
        self.next, self.generator.bit_generator.state = state["next"], state["generator"]


class StartsWhereLoaded(IterableDataset):
    start = next = 0

    def __iter__(self):
        for self.next, index in enumerate(part()[self.start :], self.start + 1):  # noqa: B020
            yield noisy(index)

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.start = self.next = state["next"]


class Cursor:
    next = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.next == len(part()):
            raise StopIteration
        self.next += 1
        return noisy(part()[self.next - 1])

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class StateInIterator(IterableDataset):
    def __iter__(self):
        return Cursor()


@pytest.mark.sampled
@pytest.mark.parametrize("dataset", [Plain, Rewinds, StartsWhereLoaded, StateInIterator])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_resumes_at_any_batch(dataset, workers):
    batches = assert_resumes_everywhere(
        lambda: DataLoader(dataset(), 2, num_workers=workers), every=3 if workers else 1
    )
    assert indices(batches) == 2 * indices(DataLoader(dataset(), 2, num_workers=workers))


def test_drop_last_drops_a_streams_short_batch():
    batches = assert_resumes_everywhere(lambda: DataLoader(Plain(), 3, drop_last=True))
    assert indices(batches) == 2 * list(range(9))


@pytest.mark.parametrize(("replay", "read"), [(None, 3), (True, 11)])
def test_a_stream_with_a_state_is_not_read_again_unless_asked(replay, read):
    _, states = until(ResumableLoader(DataLoader(Rewinds(), 2), replay=replay), 1)
    dataset = Rewinds()
    loader = ResumableLoader(DataLoader(dataset, 2), replay=replay)
    loader.load_state_dict(states[4][1])
    assert indices(loader) == [8, 9, 10]
    assert dataset.read == read


def test_seeking_back_reads_a_stream_from_its_start():
    loader = ResumableLoader(DataLoader(Rewinds(), 2))
    first = [batch.tolist() for batch in itertools.islice(loader, 4)]
    loader.seek(0, 1)
    assert [batch.tolist() for batch in itertools.islice(loader, 3)] == first[1:]


def test_an_endless_generator_resumes_by_replay():
    first, second = (ResumableLoader(map(noisy, itertools.count())) for _ in "ab")
    assert len(list(itertools.islice(first, 7))) == 7
    second.load_state_dict(first.state_dict())
    assert torch.equal(next(iter(first)), next(iter(second)))
    with pytest.raises(TypeError, match="unknown"):
        len(first)


def test_an_iterator_that_starts_afresh_gives_every_epoch():
    class Restarts(Cursor, IterableDataset):
        def __iter__(self):
            self.next = 0
            return self

    batches = assert_resumes_everywhere(lambda: DataLoader(Restarts(), 4), replay=True)
    assert indices(batches) == 2 * list(range(11))


@pytest.mark.parametrize("source", [[1, 2], DataLoader([1, 2], None)])
def test_a_second_pass_over_an_iterator_is_an_error_and_not_an_empty_epoch(source):
    loader = ResumableLoader(iter(source))
    assert list(loader) == [1, 2]
    with pytest.raises(ValueError, match="can be read only once"):
        list(loader)


def test_a_stream_that_ends_before_the_saved_position_is_an_error():
    long, short = ResumableLoader(iter(range(9))), ResumableLoader(iter(range(3)))
    list(itertools.islice(long, 5))
    short.load_state_dict(long.state_dict())
    with pytest.raises(ValueError, match="ended after 3 items, before the saved position at 5"):
        list(short)


def test_a_streams_new_worker_count_takes_effect_with_the_next_epoch():
    batches, states = until(ResumableLoader(DataLoader(Plain(), 2, num_workers=2)), 1)
    loader = ResumableLoader(DataLoader(Plain(), 2))
    loader.load_state_dict(states[1][1])
    with pytest.warns(Notice, match="read by 2 workers"):
        assert [batch.tolist() for batch in loader] == batches[1:]
    assert indices(loader) == list(range(11))


def test_a_loader_with_its_own_iter_keeps_it():
    class Doubles(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    batches = assert_resumes_everywhere(lambda: Doubles(Noisy(6), 2, shuffle=True))
    assert sorted(indices(batches[:3])) == [0, 2, 4, 6, 8, 10]


@pytest.mark.sampled
@pytest.mark.parametrize(("shuffled", "workers"), [(False, 0), (True, 0), (False, 2), (True, 2)])
def test_a_hugging_face_stream_resumes_exactly_even_with_a_shuffle_buffer(shuffled, workers):
    import datasets

    def make():
        stream = datasets.Dataset.from_dict({"n": list(range(16))}).to_iterable_dataset(8)
        if shuffled:
            stream = stream.shuffle(seed=0, buffer_size=5)
        return DataLoader(
            stream,
            3,
            num_workers=workers,
            collate_fn=lambda rows: torch.stack([noisy(r["n"]) for r in rows]),
        )

    seen = indices(assert_resumes_everywhere(make, every=5 if workers else 1))
    assert sorted(seen[:16]) == sorted(seen[16:]) == list(range(16))
    assert (seen[:16] != seen[16:]) == shuffled


@pytest.mark.sampled
@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("stream", [False, True])
def test_torchdatas_stateful_loader_resumes_exactly_with_workers(stream):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make():
        if stream:
            return StatefulDataLoader(Rewinds(), 2, num_workers=2)
        return StatefulDataLoader(Noisy(11), 2, shuffle=True, num_workers=2)

    assert sorted(indices(assert_resumes_everywhere(make, every=4))) == sorted(2 * [*range(11)])


def test_a_shared_stream_gives_each_sample_once_when_the_ranks_change(monkeypatch):
    def ranks(count):
        options = {"share": True, "even": False}
        return [
            on_rank(monkeypatch, r, count, DataLoader(Rewinds()), **options) for r in range(count)
        ]

    before = ranks(2)
    seen = [index for loader in before for index in indices(itertools.islice(loader, 2))]
    for loader in ranks(3):
        with pytest.warns(Notice, match="no longer bit-exact"):
            loader.load_state_dict([old.state_dict() for old in before])
        seen += indices(loader)
    assert sorted(seen) == list(range(11))


def test_a_ranks_own_stream_goes_on_in_one_process_with_a_notice(monkeypatch):
    old = on_rank(monkeypatch, 0, 2, DataLoader(Plain()), share=False)
    next(iter(old))
    with pytest.warns(Notice, match="samples may be repeated or missed"):
        ResumableLoader(DataLoader(Plain())).load_state_dict(old.state_dict())
