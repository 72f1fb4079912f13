"""Streams of other libraries: they keep their order, and resume exactly in bounded time."""

import random
from itertools import islice

import datasets
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from loops import ResumableLoader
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
