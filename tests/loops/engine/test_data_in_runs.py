"""What a run does with its data across restarts and phases."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import loops
from loops.events import StepStarted
from tests.loops.runs import Augmented, interrupt, job, on, outcome, regression


class Logged(Augmented):
    def __init__(self, size, log):
        super().__init__(size)
        self.log = log

    def __getitem__(self, index):
        self.log.append(index)
        return super().__getitem__(index)


def test_a_restart_in_mid_epoch_loads_each_sample_once_and_none_that_it_skips(tmp_path):
    def arguments(log):
        loader = DataLoader(Logged(14, log), 4, shuffle=True)
        return job(loops.Simple(1), train_loader=loader, snapshots=tmp_path)

    before, after = [], []
    interrupt(arguments(before), step=2)
    loops.fit(**arguments(after))
    assert len(before) == 8 and sorted(before + after) == list(range(14))


@pytest.mark.filterwarnings("error::loops.Notice")
def test_the_number_of_workers_can_change_in_mid_epoch(tmp_path):
    interrupt(job(workers=2, snapshots=tmp_path), step=6)
    assert outcome(job(workers=1, snapshots=tmp_path)) == outcome(job())


class Endless(IterableDataset):
    def __iter__(self):
        for number in itertools.count():
            yield torch.randn(2, 4, 4), number % 3


@pytest.mark.parametrize("step", [3, 5, 7])
def test_endless_data_trains_by_steps_through_both_phases_and_resumes(step, tmp_path):
    def arguments(**options):
        plan = loops.SimpleThenSWA(
            loops.Simple(steps=5, validate_every_steps=2), loops.SWA(steps=4, average_every_steps=2)
        )
        return job(plan, train_loader=DataLoader(Endless(), 4), **options)

    interrupt(arguments(snapshots=tmp_path), step)
    assert outcome(arguments(snapshots=tmp_path)) == outcome(arguments())


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (loops.SWA(steps=4, average_every_steps=1), [1, 2, 3, 1, 2, 3]),
        (loops.SWA(2), [1, 2, 1, 2, 3, 1, 2, 3]),
    ],
)
def test_a_phase_in_steps_takes_over_the_data_and_one_in_epochs_starts_afresh(second, expected):
    sizes = []
    listeners = [on(StepStarted, lambda event: sizes.append(len(event.batches[0][0])))]
    plan = loops.SimpleThenSWA(loops.Simple(steps=2), second)
    loops.fit(**regression(plan, sizes=[1, 2, 3], listeners=listeners))
    assert sizes == expected


def test_a_generator_serves_both_phases_and_the_norm_pass():
    batches = ((torch.randn(4, 2, 4, 4), torch.zeros(4).long()) for _ in itertools.count())
    swa = loops.SWA(steps=2, average_every_steps=1, norm_batches=5)
    arguments = job(loops.SimpleThenSWA(loops.Simple(steps=2), swa), train_loader=batches)
    assert loops.fit(**arguments).step == 4
    assert arguments["model"][1].num_batches_tracked == 5
