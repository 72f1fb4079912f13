"""Streams of other libraries: they keep their order, and resume exactly in bounded time."""

import multiprocessing
import random
from itertools import islice

import datasets
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from loops import Notice, ResumableLoader
from tests.loops.data.support import assert_resumes_everywhere, stored

pytestmark = pytest.mark.filterwarnings("error::loops.errors.Notice")

BUFFER, SHARD, SAMPLES = 40, 20, 8000
read = []


def numbers(shards):
    for shard in shards:
        for number in range(shard * SHARD, (shard + 1) * SHARD):
            read.append(number)
            yield {"n": number}


def generated():
    shards = list(range(SAMPLES // SHARD))
    return datasets.IterableDataset.from_generator(numbers, gen_kwargs={"shards": shards})


def tables():
    def counted(table):
        read.extend(range(len(table)))
        return table

    stream = datasets.Dataset.from_dict({"n": range(SAMPLES)}).to_iterable_dataset(SAMPLES // SHARD)
    return stream.with_format("arrow").map(counted, batched=True, batch_size=4).with_format(None)


def shuffled(stream, seed=0, shards=2):
    return stream.shuffle(seed=seed, buffer_size=BUFFER, max_buffer_input_shards=shards)


class Wrapper(IterableDataset):
    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        return iter(self.stream)

    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


PIPELINES = {
    "shuffled": shuffled,
    "mapped before": lambda stream: shuffled(stream.map(lambda row: row)),
    "mapped after": lambda stream: shuffled(stream).map(lambda r: r, batched=True, batch_size=30),
    "shuffled twice": lambda stream: shuffled(shuffled(stream, shards=1), 1, shards=1),
    "interleaved": lambda stream: datasets.interleave_datasets(
        [shuffled(stream), shuffled(stream, 1)], [0.6, 0.4], seed=2
    ),
    "split by shard": lambda stream: split_dataset_by_node(shuffled(stream), 1, 2),
    "split by sample": lambda stream: split_dataset_by_node(shuffled(stream), 1, 3),
    "wrapped": lambda stream: Wrapper(shuffled(stream)),
}


def plain(stream):
    return DataLoader(stream, 8, collate_fn=lambda rows: [row["n"] for row in rows])


def resumed(make, batches):
    """The unbroken run's batches, those after a restart, and how much that read for its first."""
    unbroken, again = ResumableLoader(plain(make()), 0), ResumableLoader(plain(make()), 0)
    before = list(islice(rest := iter(unbroken), batches))
    again.load_state_dict(stored(unbroken.state_dict()))
    before += islice(rest, 20)
    read.clear()
    first = next(rest := iter(again))
    return before, len(read), [first, *islice(rest, 19)]


@pytest.mark.sampled
@pytest.mark.parametrize("source", [generated, tables])
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_shuffled_stream_keeps_its_order_and_reads_a_few_buffers_to_resume(source, pipeline):
    expected = list(islice(plain(PIPELINES[pipeline](source())), 320))
    before, count, after = resumed(lambda: PIPELINES[pipeline](source()), 300)
    assert before == expected and after == expected[300:]
    buffers = 2 if pipeline in ("shuffled twice", "interleaved") else 1
    assert 0 < count <= 12 * BUFFER * buffers


def test_a_map_that_draws_for_many_samples_at_once_is_read_again_from_an_earlier_state():
    def jitter(rows):
        return {"n": [number + random.random() for number in rows["n"]]}

    before, count, after = resumed(lambda: shuffled(generated()).map(jitter, batched=True), 900)
    assert after == before[900:] and count < 4000


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
def test_a_weighted_mix_of_torchdatas_nodes_resumes_also_between_epochs():
    from torchdata import nodes

    def make():
        parts = {
            size: nodes.SamplerWrapper(DistributedSampler(range(size), 1, 0)) for size in (9, 7)
        }
        mix = nodes.MultiNodeWeightedSampler(parts, {9: 0.6, 7: 0.4}, seed=1)
        return nodes.Loader(nodes.Mapper(nodes.Batcher(mix, 4), torch.tensor))

    loader = make()
    expected = [batch.tolist() for _ in range(3) for batch in loader]
    assert assert_resumes_everywhere(make, epochs=3) == expected


def test_a_stream_whose_state_only_its_own_loader_can_take_is_read_again():
    class NeedsArguments(IterableDataset):
        def __iter__(self):
            return iter(range(7))

        def state_dict(self, num_samples_yielded): ...

        def load_state_dict(self, state): ...

    assert assert_resumes_everywhere(lambda: DataLoader(NeedsArguments(), 4)) == 2 * [
        [0, 1, 2, 3],
        [4, 5, 6],
    ]


@pytest.mark.sampled
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_workers_that_stay_resume_around_an_epochs_end_though_they_share_the_epoch(sets_epoch):
    def make():
        shards = {"shards": [0, 1, 2, 3]}
        stream = datasets.IterableDataset.from_generator(numbers, gen_kwargs=shards)
        return DataLoader(shuffled(stream, shards=4), 16, num_workers=2, persistent_workers=True)

    def passes(loader, first=0):
        for epoch in range(first, 2):
            if sets_epoch or isinstance(loader, DataLoader):
                loader.dataset.set_epoch(epoch)
            yield from (batch["n"].tolist() for batch in loader)

    expected = list(passes(make()))
    with ResumableLoader(make(), 0) as loader:
        got, states = zip(*((b, stored(loader.state_dict())) for b in passes(loader)), strict=True)
    assert list(got) == expected
    for done in (5, 6, 7, 7, 8):
        with ResumableLoader(make(), 0) as loader:
            loader.load_state_dict(states[done - 1])
            assert list(passes(loader, loader.epoch)) == expected[done:]


def test_a_worker_with_few_of_the_shards_reads_a_few_buffers_to_resume():
    class Counted(Wrapper):
        count = multiprocessing.Value("i")

        def __iter__(self):
            for row in self.stream:
                self.count.value += 1
                yield row["n"]

    def make():
        stream = datasets.IterableDataset.from_generator(long, gen_kwargs={"shards": [0, 1, 2, 3]})
        loader = DataLoader(Counted(shuffled(stream, shards=4)), 100, num_workers=2)
        return ResumableLoader(loader, 0)

    with make() as unbroken, make() as again:
        list(islice(rest := iter(unbroken), 60))
        again.load_state_dict(stored(unbroken.state_dict()))
        expected = next(rest).tolist()
        unbroken.close()
        Counted.count.value = 0
        assert next(iter(again)).tolist() == expected and Counted.count.value < 1500


def long(shards):
    yield from ({"n": 2000 * shard + row} for shard in shards for row in range(2000))


def test_the_notice_for_a_shuffle_without_a_seed_asks_for_one():
    first, again = (ResumableLoader(plain(shuffled(generated(), None))) for _ in "ab")
    list(islice(rest := iter(first), 3))
    again.load_state_dict(stored(first.state_dict()))
    with pytest.warns(Notice, match="needs a seed= of its own"):
        assert next(iter(again)) != next(rest)


class PassesItsEpochOn(Wrapper):
    def set_epoch(self, epoch):
        self.stream.set_epoch(epoch)


@pytest.mark.parametrize(
    "part",
    [
        lambda stream: shuffled(stream).take(30),
        lambda stream: shuffled(shuffled(stream).skip(70)),
        lambda stream: PassesItsEpochOn(shuffled(stream).take(30)),
        lambda stream: shuffled(stream.filter(lambda _, n: n < 30, with_indices=True), shards=1),
    ],
)
def test_a_part_that_is_chosen_by_position_has_the_same_rows_in_every_pass(part):
    stream = datasets.Dataset.from_dict({"n": range(100)}).to_iterable_dataset(5)
    expected, loader = list(plain(part(stream))), ResumableLoader(plain(part(stream)))
    assert [list(loader) for _ in range(3)] == [expected] * 3


def test_a_part_that_is_taken_before_the_shuffle_is_shuffled_anew():
    loader = ResumableLoader(plain(shuffled(generated().take(30))))
    first, second = ([n for batch in loader for n in batch] for _ in range(2))
    assert first != second and sorted(first) == sorted(second) == list(range(30))
