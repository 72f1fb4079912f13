"""`job.batches` gives a plain loader's own batches, and finds its place among them again."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

import loops
from tests import processes
from tools.oracle.checks import described, disagreement
from tools.oracle.data import CountsItsEpochs, HardestFirst, Mining, Samples, StartsWhereLoaded
from tools.oracle.set_ups import generate
from tools.starts import on_ranks

from .scripts import crash, plain, require_plain_result, start, terminate

pytestmark = pytest.mark.filterwarnings("error::loops.Notice")


class Noisy(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(3)

    def __len__(self):
        return 10

    def __getitem__(self, index):
        noise = torch.rand(()).item() + random.random() + np.random.random() + self.rng.random()
        return index + noise / 4


class Shuffling(IterableDataset):
    def __iter__(self):
        pool = []
        for number in range(10):
            pool.append(number)
            if len(pool) > 2:
                yield pool.pop(random.randrange(3))


def stateful(workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(torch.arange(10), 2, num_workers=workers)


def fixed(kind):
    return lambda: kind(Samples(10, lambda number: number, False), 2)


noisy = lambda **options: lambda: DataLoader(Noisy(), 2, **options)  # noqa: E731
LOADERS = {
    "shuffled": noisy(shuffle=True),
    "own generator": lambda: DataLoader(Noisy(), 2, True, generator=torch.Generator()),
    "weighted": lambda: DataLoader(Noisy(), 2, sampler=WeightedRandomSampler(range(1, 11), 10)),
    "unbatched": lambda: DataLoader(Noisy(), None, True),
    "workers": noisy(shuffle=True, num_workers=2),
    "persistent workers": noisy(shuffle=True, num_workers=2, persistent_workers=True),
    "mining": lambda: DataLoader(Noisy(), 2, sampler=Mining(10)),
    "mining with a worker": lambda: DataLoader(Noisy(), 2, sampler=Mining(10), num_workers=1),
    "hardest first": lambda: DataLoader(Noisy(), 2, sampler=HardestFirst(10)),
    "stream": lambda: DataLoader(Shuffling(), 2),
    "persistent stream": lambda: DataLoader(Shuffling(), 4, num_workers=2, persistent_workers=True),
    "ResumableLoader": lambda: loops.ResumableLoader(DataLoader(Noisy(), 2, True), seed=1),
    "StatefulDataLoader": partial(stateful, 0),
    "StatefulDataLoader with a worker": partial(stateful, 1),
    "starts where loaded": fixed(StartsWhereLoaded),
    "counts its epochs": fixed(CountsItsEpochs),
}


def reading(make, begin, limit=None, epochs=3):
    loader = make()
    with begin(seen=[]) as job:
        for _ in job.epochs(epochs):
            for index, batch in job.batches(loader):
                values = torch.as_tensor(batch[-1] if type(batch) is list else batch)
                job.seen.append((index, values.tolist(), torch.rand(()).item()))
                if hasattr(sampler := getattr(loader, "sampler", None), "report"):
                    sampler.report(values.long())
                if index + 1 == limit:
                    break
    return job.seen


@pytest.mark.sampled
@pytest.mark.parametrize("name", LOADERS)
def test_the_batches_are_the_plain_loops_wherever_a_pass_is_broken_off(name, tmp_path):
    require_plain_result(partial(reading, LOADERS[name]), tmp_path, [3, 5, 7, 8, 11])


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["shuffled", "persistent workers", "ResumableLoader", "stream"])
def test_a_break_ends_a_pass_as_in_the_plain_loop(name, tmp_path):
    require_plain_result(partial(reading, LOADERS[name], limit=2), tmp_path, [3, 4, 6])


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["own generator", "persistent workers", "counts its epochs"])
def test_a_finished_run_goes_on_with_the_batches_of_a_longer_one(name, tmp_path):
    script = partial(reading, LOADERS[name])
    start(partial(script, epochs=2), tmp_path)
    with pytest.warns(loops.Notice, match="length"):
        assert start(script, tmp_path) == plain(script)


def test_a_loader_that_each_epoch_makes_anew_resumes(tmp_path):
    def script(begin):
        data, generator = Noisy(), torch.Generator()
        with begin(seen=[]) as job:
            for epoch in job.epochs(3):
                loader = DataLoader(data, epoch + 2, shuffle=True, generator=generator)
                for _, batch in job.batches(loader):
                    job.seen.append(batch.tolist())
        return job.seen

    require_plain_result(script, tmp_path, [3, 5, 7, 10])


def test_a_validations_persistent_workers_take_no_second_seed_after_a_resume(tmp_path):
    def script(begin):
        validation = DataLoader(range(2), num_workers=1, persistent_workers=True)
        with begin(seen=[]) as job:
            for _ in job.steps(4):
                job.seen.append((len(list(validation)), torch.rand(()).item()))
        return job.seen

    require_plain_result(script, tmp_path, [3])


def test_an_order_that_cannot_be_found_again_fails_the_verdict(tmp_path):
    def script(begin, order):
        with begin() as job:
            for _ in job.epochs(1):
                list(job.batches(list(order)))
        return job.resume_verified

    terminate(partial(script, order=range(4)), tmp_path, 2)
    with pytest.warns(loops.Notice, match="its first batch is another"):
        assert start(partial(script, order=range(4, 0, -1)), tmp_path) is False


def test_with_another_batch_size_the_epoch_goes_on_from_the_same_share(tmp_path):
    def script(begin, size):
        return reading(lambda: DataLoader(range(12), size), begin, epochs=1)

    crash(partial(script, size=2), tmp_path, 5)
    with pytest.warns(loops.Notice, match="batch size was 2 and is 4|had 6 batches"):
        seen = start(partial(script, size=4), tmp_path)
    assert [one for _, batch, _ in seen for one in batch] == list(range(12))


def test_another_number_of_workers_is_a_difference_only_if_they_draw(tmp_path):
    def script(begin, data, workers):
        return reading(lambda: DataLoader(data(), 2, True, num_workers=workers), begin, epochs=1)

    fixed, drawing = (partial(script, data=data) for data in (lambda: range(10), Noisy))
    terminate(partial(fixed, workers=1), tmp_path / "fixed", 1)
    terminate(partial(fixed, workers=2), tmp_path / "fixed", 4)
    assert start(partial(fixed, workers=2), tmp_path / "fixed") == plain(partial(fixed, workers=1))
    terminate(partial(drawing, workers=1), tmp_path / "drawing", 3)
    with pytest.warns(loops.Notice, match="had 5 batches and 1 workers, and has 5 and 2"):
        start(partial(drawing, workers=2), tmp_path / "drawing")


def disagreements(rank, numbers):
    from tools.oracle import plain

    plain.import_libraries()
    found = {described(one): disagreement(plain.compare, one) for one in map(generate, numbers)}
    return {name: one for name, one in found.items() if one}


@pytest.mark.parametrize(
    ("last", "least"), [(116, 4), pytest.param(900, 10, marks=pytest.mark.slow)]
)
def test_generated_scripts_agree_with_the_plain_loop_unbroken_and_killed(last, least):
    numbers = [number for number in range(last) if generate(number).host == "job"]
    method = processes.context.get_start_method()
    assert len(numbers) >= least and on_ranks(1, disagreements, numbers, method=method) == [{}]
