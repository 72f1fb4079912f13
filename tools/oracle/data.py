"""The kinds of data that set-ups combine. Each is made from a set-up, its samples and a rank."""

import copy
import random

import torch
from torch.utils import data
from torch.utils.data import DataLoader, default_collate

from .models import positions


class Samples(data.Dataset):
    """Augmentation goes in the fraction of the input, whose whole part is the sample's number."""

    def __init__(self, count, target, augments):
        self.count, self.target, self.augments = count, target, augments

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        noise = (torch.rand(()) + random.random()) / 4 if self.augments else 0
        return positions(number) + noise, self.target(number)

    def batches(self, order, size):
        for start in range(0, len(order), size):
            yield default_collate([self[number] for number in order[start : start + size]])


class Curriculum(Samples):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, number):
        return super().__getitem__((number + 3 * self.epoch) % self.count)


class Mining:
    """Asks for the samples after the one that training has reported last."""

    def __init__(self, count):
        self.count, self.hardest = count, 0

    def __len__(self):
        return self.count

    def __iter__(self):
        for turn in range(self.count):
            yield (self.hardest + turn * turn) % self.count

    def report(self, numbers):
        self.hardest = (self.hardest + int(numbers.sum())) % self.count


class MiningBatches(Mining):
    def __len__(self):
        return self.count // 3

    def __iter__(self):
        for turn in range(len(self)):
            yield [(self.hardest + turn + step) % self.count for step in range(2 + turn % 2)]


class HardestFirst(Mining):
    """Sorts the samples at each epoch's start, by scores that training goes on changing."""

    def __init__(self, count):
        super().__init__(count)
        self.scores = torch.zeros(count)

    def __iter__(self):
        yield from self.scores.argsort(stable=True, descending=True).tolist()

    def report(self, numbers):
        self.scores[numbers] += (numbers * 5 + self.scores.sum()) % 7


class Strided:
    """One rank's part, with no attribute that says so."""

    def __init__(self, count, size, part, parts):
        self.order = [n for n in range(count) if n // size % parts == part]

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        return iter(self.order)


class Stream(data.IterableDataset):
    def __init__(self, samples, order):
        self.samples, self.order = samples, order

    def __iter__(self):
        info = data.get_worker_info()
        own = self.order[info.id :: info.num_workers] if info else self.order
        return map(self.samples.__getitem__, own)


class Batches:
    def __init__(self, samples, size):
        self.samples, self.size = samples, size

    def __iter__(self):
        return self.samples.batches(range(len(self.samples)), self.size)


class SizedBatches(Batches):
    def __len__(self):
        return -(-len(self.samples) // self.size)


class Refills(Batches):
    def __iter__(self):
        buffer = None
        for batch in super().__iter__():
            if buffer is None or len(buffer[0]) != len(batch[0]):
                buffer = copy.deepcopy(batch)
            for own, new in zip(buffer, batch, strict=True):
                own.copy_(new)
            yield buffer


class StartsWhereLoaded(Batches):
    """It begins every pass at a loaded position, as Hugging Face's streams do."""

    start = done = 0

    def __iter__(self):
        self.done = self.start
        for batch in self.samples.batches(range(self.start, len(self.samples)), self.size):
            self.done += len(batch[0])
            yield batch

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = self.done = state["done"]


class RefillsWithState(Refills, StartsWhereLoaded):
    pass


class CountsItsEpochs(Batches):
    """It has a new order in each pass, and resumes once, as litdata's loader does."""

    epoch = done = 0
    restored = False

    def __iter__(self):
        if not self.restored:
            self.epoch, self.done = self.epoch + 1, 0
        self.restored, count = False, len(self.samples)
        order = random.Random(self.epoch).sample(range(count), count)
        for batch in self.samples.batches(order[self.done :], self.size):
            self.done += len(batch[0])
            yield batch

    def state_dict(self):
        return {"epoch": self.epoch, "done": self.done}

    def load_state_dict(self, state):
        self.epoch, self.done, self.restored = state["epoch"], state["done"], state["done"] > 0


def _loader(s, dataset, **options):
    if "batch_sampler" not in options:
        options["batch_size"] = s.batch_size
    if "own generator" in s.randomness:
        options |= {"shuffle": True, "generator": torch.Generator().manual_seed(7)}
    elif "shuffle" in s.randomness:
        options["shuffle"] = True
    return DataLoader(dataset, num_workers=s.workers, **options)


def _hugging_face(change):
    def make(s, samples, rank, ranks):
        import datasets

        table = datasets.Dataset.from_dict({"n": range(s.samples)})
        stream = change(datasets, table.to_iterable_dataset(num_shards=4))
        return _loader(s, stream, collate_fn=lambda rows: _collated(samples, rows))

    return make


def _collated(samples, rows):
    return default_collate([samples[row["n"]] for row in rows])


def _strided(s, rank, ranks):
    return Strided(s.samples, s.batch_size, rank, ranks)


def _of_batches(kind):
    return lambda s, samples, *_: kind(samples, s.batch_size)


def _with_sampler(kind, option="sampler"):
    return lambda s, samples, *_: _loader(s, samples, **{option: kind(s.samples)})


ADAPTIVE = {
    "mining sampler": _with_sampler(Mining),
    "mining batch sampler": _with_sampler(MiningBatches, "batch_sampler"),
    "hardest first": _with_sampler(HardestFirst),
}
DIVIDED = {
    "list of one rank": lambda s, samples, *rank: [
        *samples.batches(_strided(s, *rank).order, s.batch_size)
    ],
    "sampler of one rank": lambda s, samples, *rank: _loader(
        s, samples, sampler=_strided(s, *rank)
    ),
    "stream of one rank": lambda s, samples, *rank: _loader(
        s, Stream(samples, _strided(s, *rank).order)
    ),
}
_LOADERS = {
    "loader": lambda s, samples, *_: _loader(s, samples),
    "loader with epochs": lambda s, samples, *_: _loader(s, Curriculum(*vars(samples).values())),
    "stream": lambda s, samples, *_: _loader(s, Stream(samples, range(s.samples))),
    "unshuffled Hugging Face stream": _hugging_face(lambda _, stream: stream),
    "shuffled Hugging Face stream": _hugging_face(
        lambda _, stream: stream.shuffle(seed=1, buffer_size=6)
    ),
    "interleaved Hugging Face stream": _hugging_face(
        lambda datasets, stream: datasets.interleave_datasets(
            [stream.shuffle(seed=1, buffer_size=4), stream.map(lambda row: row)], [0.7, 0.3], seed=2
        ).take(16)
    ),
}
DATA = {
    "list": lambda s, samples, *_: [*Batches(samples, s.batch_size)],
    "sized stream": _of_batches(SizedBatches),
    "refilled buffer": _of_batches(Refills),
    "refilled buffer with a state": _of_batches(RefillsWithState),
    "starts where loaded": _of_batches(StartsWhereLoaded),
    "counts its epochs": _of_batches(CountsItsEpochs),
    **_LOADERS,
    **ADAPTIVE,
    **DIVIDED,
}
WITH_WORKERS = {*_LOADERS, *ADAPTIVE}
RESHUFFLED = ("loader with epochs", "shuffled Hugging Face stream")
"""A plain loop calls `set_epoch` on these. On the interleaved stream it would take other rows."""
