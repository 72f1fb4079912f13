"""What reading or training changes in the data's objects is in the position, unasked."""

import io
import os
import random
import time
from collections import Counter, defaultdict
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import loops
from loops import ResumableLoader
from loops.data.identity import fingerprint_of
from tests.loops.data.support import assert_resumes_everywhere, stored, until
from tests.loops.data.test_identity import tokenizer
from tests.loops.data.test_streams import Plain, Rewinds

pytestmark = pytest.mark.filterwarnings("error::loops.errors.Notice")


class Rows(data.Dataset):
    """Its samples are what `get` makes of it and an index."""

    def __init__(self, get=lambda self, index: index, **attributes):
        vars(self).update(attributes, get=get)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return float(self.get(self, index))


class Jitter:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(random.SystemRandom().getrandbits(32))

    def __call__(self):
        return torch.rand((), generator=self.generator)


class Counts:
    batches = 0

    def __call__(self, rows):
        self.batches += 1
        return data.default_collate(rows) + 100 * (self.batches // 5)


class Reseeds(Rows):
    def set_epoch(self, epoch):
        self.rng = random.Random(epoch)


class HasAState(Rows):
    """No loader calls these for a map-style dataset or a transform."""

    def state_dict(self):
        return {"visits": list(self.visits)}

    def load_state_dict(self, state):
        self.visits = list(state["visits"])


def lazily(self, index):
    self.rng = self.rng or np.random.default_rng(1)
    return self.rng.random()


def visit(self, index):
    self.visits[index % 2] += 1
    return self.visits[index % 2]


def count_and_open(self, index):
    if not self.is_open:
        self.is_open, self.file = True, io.BytesIO(b"abcdefgh")
    self.calls += 1
    return self.file.getvalue()[index] + self.calls


def from_a_shard(self, index):
    if self.number != index // 4:
        self.number, self.shard = index // 4, io.BytesIO(bytes([index // 4]))
    return self.shard.getvalue()[0]


def from_a_growing_shard(self, index):
    if self.number != index // 4:
        self.number, self.shard = index // 4, np.full(1 + (index // 4 << 18), index // 4)
    return self.shard[0]


def remember(self, index):
    return self.cache.setdefault(index, random.random())


def fill(self, index):
    if not self.has[index]:
        self.has[index], self.rows[index, 1] = True, index + 1
    return self.rows[index, 1]


def closure():
    rng = np.random.default_rng()
    return Rows(lambda self, index: rng.random())


def draw(self, index):
    return self.rng.random()


DATA = {
    "unseeded generator": lambda: Rows(draw, rng=np.random.default_rng()),
    "transform": lambda: data.Subset(Rows(lambda s, _: s.steps[0](), steps=[Jitter()]), range(8)),
    "closure": closure,
    "lazy generator": lambda: Rows(lazily, rng=None),
    "generator of each epoch": lambda: Reseeds(draw),
    "array": lambda: Rows(visit, visits=np.zeros(50_000)),
    "dict": lambda: Rows(visit, visits=Counter()),
    "own state_dict": lambda: HasAState(visit, visits=[0, 0]),
    "transform with a state_dict": lambda: Rows(
        lambda self, index: self.transform[index], transform=HasAState(visit, visits=[0, 0])
    ),
    "counter and file": lambda: Rows(count_and_open, is_open=False, file=None, calls=0),
    "shard": lambda: Rows(from_a_shard, number=0, shard=io.BytesIO(b"\0")),
    "small and large shards": lambda: Rows(from_a_growing_shard, number=-1, shard=None),
    "small cache": lambda: Rows(remember, cache={}),
    "large cache": lambda: Rows(fill, has=np.zeros(8, bool), rows=np.zeros((8, 1 << 19))),
}


@pytest.mark.parametrize("kind", DATA)
def test_what_reading_changes_resumes_anywhere(kind):
    assert_resumes_everywhere(lambda: DataLoader(DATA[kind](), 2, True, collate_fn=Counts()))


def test_a_masking_collator_with_a_seed_resumes_in_another_process(monkeypatch):
    from transformers import DataCollatorForLanguageModeling

    def make():
        pid = os.getpid() + 1
        monkeypatch.setattr("os.getpid", lambda: pid)
        collate = DataCollatorForLanguageModeling(words, mlm_probability=0.5, seed=1)
        rows = [list(range(2, 20))] * 6
        return ResumableLoader(DataLoader(rows, 2, collate_fn=collate), 0)

    words = tokenizer(0)
    words.pad_token, words.mask_token = "0", "1"
    next(batches := iter(first := make()))
    state, expected = stored(first.state_dict()), [one["labels"].tolist() for one in batches]
    (resumed := make()).load_state_dict(state)
    assert [one["labels"].tolist() for one in resumed] == expected


@pytest.mark.parametrize("kind", ["unseeded generator", "lazy generator", "array", "dict"])
def test_going_back_in_the_same_process_undoes_it(kind):
    loader = ResumableLoader(DataLoader(DATA[kind](), 2, True, collate_fn=Counts()))
    batches, states = until(loader, 2)
    for done, state in states[::3]:
        loader.load_state_dict(state)
        assert until(loader, 2)[0] == batches[done:]


@pytest.mark.sampled
@pytest.mark.parametrize("stay", [False, True])
@pytest.mark.parametrize("kind", ["unseeded generator", "counter and file"])
def test_what_reading_changes_in_workers_resumes(kind, stay):
    options = {"num_workers": 2, "persistent_workers": stay}
    assert_resumes_everywhere(lambda: DataLoader(DATA[kind](), 2, True, **options), every=3)


def test_workers_read_nothing_twice_for_a_log_a_cache_or_a_file(tmp_path):
    def get(self, index):
        self.file = self.file or open(tmp_path / "reads", "ab", 0)  # noqa: SIM115
        self.file.write(b"."), self.log.append(index), remember(self, index)
        return index

    def make():
        return ResumableLoader(DataLoader(Rows(get, file=None, log=[], cache={}), 2, num_workers=1))

    state = until(make(), 1)[1][3][1]
    (resumed := make()).load_state_dict(state)
    assert len(list(resumed)) == 1 and (tmp_path / "reads").stat().st_size == 8 + 2


@pytest.mark.parametrize(("before", "after"), [(1, 0), (0, 1), (1, 2)])
def test_other_workers_cannot_go_on_with_such_state_and_that_is_said(before, after):
    first, resumed = (
        ResumableLoader(DataLoader(Rows(draw, rng=random.Random(1)), 2, num_workers=count))
        for count in (before, after)
    )
    resumed.load_state_dict(until(first, 1)[1][2][1])
    with pytest.warns(loops.Notice, match=r"Reading changes dataset\.rng"):
        list(resumed)
    assert resumed._difference


class Draws(data.IterableDataset):
    def __init__(self):
        self.rng = np.random.default_rng()

    def __iter__(self):
        return (self.rng.random() for _ in range(7))


@pytest.mark.parametrize(("stream", "workers"), [(Plain, 0), (Rewinds, 0), (Draws, 0), (Draws, 1)])
def test_a_streams_collator_and_its_unseeded_generator_resume(stream, workers):
    def make():
        return DataLoader(stream(), 2, collate_fn=Counts(), num_workers=workers)

    assert_resumes_everywhere(make, every=1 + 2 * workers)


def trained(table, state=None, workers=0):
    dataset = Rows(lambda self, index: sum(self.table[:2]), table=table)
    with ResumableLoader(DataLoader(dataset, 2, num_workers=workers), 0) as loader:
        if state:
            loader.load_state_dict(state)
        while loader.epoch < 2:
            for batch in loader:
                table[loader.position % 2] += 1 + loader.epoch
                yield batch.tolist(), stored(loader.state_dict())


@pytest.mark.parametrize(("kind", "workers"), [(torch.tensor, 0), (list, 0), (np.array, 1)])
def test_a_table_that_training_updates_in_place_resumes_and_stays_the_scripts(kind, workers):
    batches, states = zip(*trained(whole := kind([0.0] * 9000), None, workers), strict=True)
    for done in (1, 3, 6):
        rest = trained(table := kind([0.0] * 9000), states[done - 1], workers)
        assert tuple(batch for batch, _ in rest) == batches[done:]
        assert list(table[:2]) == list(whole[:2])


def test_a_consumer_that_reads_ahead_gets_the_batch_as_it_was_read():
    def run(state=None):
        table = np.zeros(1)
        loader = ResumableLoader(DataLoader(Rows(lambda self, _: self.table[0], table=table)), 0)
        if state:
            loader.load_state_dict(state)
        ahead = next(batches := iter(loader))
        for _ in range(loader.position, 8):
            before = loader.state_dict()
            batch, ahead = ahead, next(batches)
            table += 1 + batch.item()
            yield batch.item(), stored(loader._up_to_date(before))

    batches, states = zip(*run(), strict=True)
    for done, state in enumerate(states, 1):
        assert tuple(batch for batch, _ in run(state)) == batches[done:]


def test_the_account_names_what_is_held_and_what_is_left_out_is_not_restored():
    def make():
        dataset = Rows(remember, cache={}, transform=Jitter(), table=np.zeros(3))
        return ResumableLoader(DataLoader(dataset, 2, collate_fn=Counts()))

    first, resumed = make(), make()
    first._leave_out(["dataset.transform", "*.cache"])
    list(islice(first, 2))
    first.dataset.table[0] = 1
    assert first._account() == (["collate_fn.batches", "dataset.table"], [])
    resumed.load_state_dict(stored(first.state_dict()))
    assert (resumed.dataset.cache, resumed.collate_fn.batches) == ({}, 2)


@pytest.mark.parametrize("new", [Jitter, lambda: np.ones(3 << 20), lambda: defaultdict(lambda: 1)])
def test_what_cannot_be_saved_is_named_before_and_after_a_resume(new):
    first, resumed, set_again = (ResumableLoader(DataLoader(Rows(part=None), 2)) for _ in "abc")
    next(iter(first))
    first.dataset.part = new()
    (problem,) = first._account()[1]
    resumed.load_state_dict(state := stored(first.state_dict()))
    with pytest.warns(loops.Notice, match=r"dataset\.part cannot be saved"):
        list(resumed)
    set_again.load_state_dict(state)
    set_again.dataset.part = new()
    list(set_again)
    assert (resumed._difference, set_again._difference) == (problem, None)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("api_key", str),
        ("hf_auth_token", str),
        ("db_pass", str),
        ("url", "https://host/shard.tar?sig={}".format),
        ("headers", lambda secret: {"Authorization": f"Bearer {secret}"}),
    ],
)
def test_a_secret_that_the_script_renews_is_neither_stored_nor_brought_back(name, form):
    first, resumed = (ResumableLoader(DataLoader(Rows(**{name: form(one)}), 2)) for one in "ab")
    next(iter(first))
    setattr(first.dataset, name, form("renewed"))
    state = first.state_dict()
    assert "renewed" not in repr(state)
    resumed.load_state_dict(state)
    list(resumed)
    assert getattr(resumed.dataset, name) == form("b")


def test_a_position_without_found_state_leaves_what_the_script_has_restored():
    loader = ResumableLoader(DataLoader(Rows(draw, rng=random.Random(1), table=np.zeros(1))))
    state = {key: one for key, one in loader.state_dict().items() if key != "adjustments"}
    loader.dataset.rng.seed(2), loader.dataset.table.fill(3)
    loader.load_state_dict(state)
    assert (next(iter(loader)).item(), *loader.dataset.table) == (random.Random(2).random(), 3)


class BySystem:
    def __iter__(self):
        return iter(np.random.default_rng().permutation(8).tolist())


class ByClock(data.IterableDataset):
    def __iter__(self):
        return iter(random.Random(time.time_ns()).sample(range(8), 8))


class BySeed:
    seed = 1

    def __iter__(self):
        rng = np.random.default_rng() if self.seed is None else np.random.default_rng(self.seed)
        return iter(rng.permutation(8).tolist())


def shuffled(seed):
    import datasets

    return datasets.Dataset.from_dict({"a": range(8)}).to_iterable_dataset().shuffle(seed)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: DataLoader(Rows(), sampler=BySystem()), "default_rng()"),
        (lambda: DataLoader(ByClock()), "time_ns()"),
        (lambda: DataLoader(shuffled(None)), "without a seed"),
        (lambda: DataLoader(shuffled(1)), None),
        (lambda: DataLoader(Rows(), sampler=BySeed()), None),
        (lambda: DataLoader(Rows(), shuffle=True), None),
    ],
)
def test_an_order_that_no_seed_decides_is_named_in_the_first_start(make, cause):
    problems = ResumableLoader(make())._account()[1]
    assert [cause in one for one in problems] == [True] * (cause is not None)


def test_what_a_run_has_changed_is_no_evidence_of_other_data():
    dataset = Rows(visit, visits=np.arange(8.0), x=np.arange(8.0))
    before = fingerprint_of(dataset)
    list(ResumableLoader(DataLoader(dataset)))
    after = fingerprint_of(dataset)
    assert after.items() < before.items() and "samples of x" in after
