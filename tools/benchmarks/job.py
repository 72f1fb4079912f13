"""What a `Job` adds to each step of a hand-written loop, beside the same loop without it.

    python -m tools.benchmarks.job [--steps N] [--rounds N]

The step is as small as torch allows, so that the difference can be measured. The job has its
defaults. A figure is the median time between two steps, which leaves out the rare snapshot and its
checked steps. The mean has those too. Each is the least of several rounds, which the loops take in
turns.
"""

import argparse
import io
import statistics
import tempfile
import time
from contextlib import nullcontext, redirect_stderr
from itertools import pairwise
from types import SimpleNamespace

import torch
from torch.utils.data import DataLoader, IterableDataset

import loops


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


DATA = {
    "by steps": None,
    "a list": lambda rows: list(rows[:, None]),
    "a DataLoader": lambda rows: DataLoader(rows, shuffle=True),
    "a stream": lambda rows: DataLoader(Stream(rows)),
}


def plain(directory, **state):
    methods = {"steps": range, "epochs": range, "batches": enumerate, "log": lambda loss: None}
    return nullcontext(SimpleNamespace(**methods))


def microseconds(begin, make, steps):
    """The median and the mean."""
    model, rows, times = torch.nn.Linear(4, 1), torch.randn(steps, 4), []
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.0), rows[:1]

    def step(job, batch):
        optimizer.zero_grad()
        (loss := model(batch).sum()).backward()
        optimizer.step()
        job.log(loss=loss)
        times.append(time.perf_counter())

    with (
        tempfile.TemporaryDirectory() as directory,
        redirect_stderr(io.StringIO()),
        begin(directory, model=model, optimizer=optimizer) as job,
    ):
        for _ in job.epochs(1) if make else job.steps(steps):
            for _, one in job.batches(make(rows)) if make else [(0, batch)]:
                step(job, one)
    gaps = [(after - before) * 1e6 for before, after in pairwise(times[10:])]
    return statistics.median(gaps), statistics.mean(gaps)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{'µs a step':14}{'plain':>8}{'Job':>8}{'added':>8}{'ratio':>8}{'in the mean':>14}")
    for name, make in DATA.items():
        rounds = [
            [microseconds(begin, make, given.steps) for begin in (plain, loops.Job)]
            for _ in range(given.rounds)
        ]
        (bare, bare_mean), (ours, mean) = torch.tensor(rounds).amin(0).tolist()
        figures = f"{bare:8.1f}{ours:8.1f}{ours - bare:8.1f}{ours / bare:8.2f}"
        print(f"{name:14}{figures}{mean - bare_mean:14.1f}")


if __name__ == "__main__":
    main()
