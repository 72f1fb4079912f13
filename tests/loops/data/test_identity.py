"""A fingerprint tells other data apart, and survives all that a requeued job changes."""

import functools
import os
import random
import time

import datasets
import numpy as np
import pandas as pd
import psutil
import pytest
import tokenizers
import torch
import transformers
from torch.utils import data
from torch.utils.data import DataLoader, Subset, TensorDataset

import loops
from loops.data.identity import fingerprint_of
from loops.runtime.digests import digest

X = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
Y = torch.arange(200) % 3


def differences(one, other):
    return {name for name in one.keys() & other.keys() if one[name] != other[name]}


def other_data(one, other):
    return {name for name in differences(one, other) if not name.startswith("order")}


def holding(base=data.Dataset, length=200, get=None, **attributes):
    def refuse(self, *index):
        raise AssertionError("it was read")

    methods = {"__len__": lambda self: length, "__getitem__": get or refuse, "__iter__": refuse}
    dataset = type("Holder", (base,), methods)()
    vars(dataset).update(attributes)
    return dataset


def stream(**attributes):
    return holding(data.IterableDataset, **attributes)


def fold(k):
    """Two folds have the same length and ends, and differ in one row."""
    return [index for index in range(200) if index != 100 + k]


def table(rows=range(200), shift=0):
    columns = {"ids": [[n, n + 1] for n in rows], "text": [f"row {n}" for n in rows]}
    return datasets.Dataset.from_dict(columns | {"label": [(n + shift) % 2 for n in rows]})


def tokenizer(k):
    words = tokenizers.models.WordLevel({str((n + k) % 50): n for n in range(50)}, "0")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))


def tokenized(k):
    encode = tokenizer(k)
    return table().to_iterable_dataset().map(lambda row: encode(row["text"]))


def lines(k, folder):
    (path := folder / "train.jsonl").write_text('{"a": 1}\n' * (3 + k))
    files = {"data_files": str(path), "cache_dir": str(folder / "cache")}
    return datasets.IterableDataset.from_json(files["data_files"], cache_dir=files["cache_dir"])


def mapped(k, folder):
    np.save(folder / "tokens.npy", np.arange(400_000) * (k + 1) % 999)
    return holding(tokens=np.load(folder / "tokens.npy", mmap_mode="r"))


def prepared(k):
    from accelerate.data_loader import prepare_data_loader

    loader = DataLoader(X, 4, sampler=data.SubsetRandomSampler(fold(k)))
    return prepare_data_loader(loader, num_processes=random.choice([1, 2, 3]), process_index=0)


def combined(k):
    from lightning.pytorch.utilities import CombinedLoader

    return CombinedLoader({"a": DataLoader(X), "b": DataLoader(X[fold(k)])})


def augmented(self, index):
    """The label is steady. The rest comes from every kind of generator, and from the clock."""
    seldom = index * (np.random.default_rng().random() < 0.05)
    noise = torch.rand(()) + random.random() + np.random.rand() + self.own.random()
    return {"x": noise, "seldom": seldom, "at": time.time_ns(), "y": index + self.shift}


def rounded(x):
    return torch.where(torch.rand(x.shape) < 0.5, x, x.nextafter(x + 1))


KINDS = {
    "subset": lambda k, _: Subset(TensorDataset(X, Y), random.sample(fold(k), 199)),
    "random split": lambda k, _: data.random_split(X, [150, 50], torch.manual_seed(k))[0],
    "concatenation": lambda k, _: Subset(X, fold(k)) + Subset(X, [1]),
    "labels": lambda k, _: TensorDataset(X, Y.roll(k)),
    "last bits": lambda k, _: rounded(X[fold(k)]),
    "list": lambda k, _: [{"x": X[n], "y": int(Y[n])} for n in fold(k)],
    "long list": lambda k, _: [f"text {n + k}" for n in range(100_000)],
    "attributes": lambda k, folder: holding(
        x=X, y=Y.roll(k).tolist(), root=str(folder), order=np.random.permutation(200), t=time.time()
    ),
    "rare labels": lambda k, _: holding(y=[int(n == 5 + k) for n in range(200)]),
    "encodings": lambda k, _: holding(encodings={"ids": [[n, k] for n in range(200)]}),
    "frame": lambda k, _: holding(frame=pd.DataFrame({"x": X[:, 0], "y": map(str, Y.roll(k))})),
    "files": lambda k, folder: holding(
        files=[folder / f"{n + k}.jpg" for n in random.sample(range(200), 200)]
    ),
    "mapped file": mapped,
    "wrapper": lambda k, _: holding(length=199, inner=Subset(X, fold(k))),
    "computed": lambda k, _: holding(get=augmented, own=np.random.default_rng(), shift=k),
    "tokenizer": lambda k, _: holding(texts=list(map(str, range(200))), tokenizer=tokenizer(k)),
    "table": lambda k, _: table(fold(k)),
    "table's labels": lambda k, _: table(shift=k).shuffle(),
    "selection": lambda k, _: datasets.DatasetDict(a=table(), b=table().select(fold(k)).shuffle()),
    "table's stream": lambda k, _: table(fold(k)).to_iterable_dataset(4).shuffle(),
    "stream's part": lambda k, _: table().to_iterable_dataset().skip(5 + k),
    "stream's tokenizer": lambda k, _: tokenized(k),
    "stream's file": lines,
    "urls": lambda k, _: stream(
        urls=[f"https://me:{time.time()}@host/{n + k}.tar?sig={time.time()}" for n in range(3)],
        seed=random.randrange(10**9),
    ),
    "stream's tensor": lambda k, _: stream(x=X[fold(k)]),
    "generator": lambda k, _: (row for row in list(X[fold(k)][90:110])),
    "loader": lambda k, _: loops.ResumableLoader(
        DataLoader(X[fold(k)], random.randint(1, 9), True, num_workers=random.randrange(2))
    ),
    "loaders": lambda k, _: [DataLoader(X), DataLoader(X[fold(k)])],
    "prepared": lambda k, _: prepared(k),
    "combined": lambda k, _: combined(k),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_data_differs_and_another_start_does_not(kind, tmp_path):
    found = []
    for start, k in enumerate((0, 0, 0, 1)):
        loops.seed_everything(start)
        (folder := tmp_path / f"job {start}").mkdir()
        made = KINDS[kind](k, folder)
        before = digest(loops.RandomState().state_dict())
        found.append(fingerprint_of(made))
        assert digest(loops.RandomState().state_dict()) == before
    assert not other_data(found[0], found[1]) | other_data(found[0], found[2])
    assert other_data(found[0], found[3])


def test_another_shuffle_of_a_stream_differs_only_in_its_order():
    one, other = (fingerprint_of(table().to_iterable_dataset(4).shuffle(seed=n)) for n in (0, 1))
    assert differences(one, other) and not other_data(one, other)


def test_a_generator_is_not_consumed():
    batches = (row for row in [1, 2, 3])
    assert fingerprint_of(batches) and list(batches) == [1, 2, 3]


HANDLE = None


class Lazy(data.Dataset):
    shared = None

    def __init__(self, folder):
        self.folder, self.file, self.reads, self.rng = folder, None, [], random.Random(1)

    def __len__(self):
        return 9

    @functools.lru_cache  # noqa: B019
    def opened(self):
        return open(self.folder / "rows", "rb")

    def __getitem__(self, index):
        global HANDLE
        self.file = self.file or open(self.folder / "rows", "rb")  # noqa: SIM115
        HANDLE = HANDLE or open(self.folder / "rows", "rb")  # noqa: SIM115
        Lazy.shared = Lazy.shared or open(self.folder / "rows", "rb")  # noqa: SIM115
        self.reads.append(self.rng.random())
        return os.pread(self.opened().fileno(), 1, index)


def test_reading_leaves_no_file_open_and_no_other_trace(tmp_path):
    (tmp_path / "rows").write_bytes(b"abcdefghi")
    wrapper = holding(length=5, get=lambda self, at: self.part[at], part=None)
    wrapper.part = Subset(dataset := Lazy(tmp_path), range(9))
    assert "samples" in fingerprint_of(wrapper)
    assert not [one for one in psutil.Process().open_files() if one.path.endswith("rows")]
    assert (dataset.reads, dataset.rng.random()) == ([], random.Random(1).random())


def test_a_dataset_that_holds_its_samples_is_not_read_and_one_that_raises_has_a_length():
    reads = []
    fingerprint_of(holding(get=lambda self, index: reads.append(index), x=X))
    assert not reads
    assert fingerprint_of(holding()) == {"length": "200"}
