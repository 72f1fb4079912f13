"""What a small save costs in a directory of 10,000 files, against one of 100.

python -m tools.benchmarks.large_directory [--rounds N] [--directory PATH]

The large directory is listed once in about 400 saves. So a round is the mean of 400, which has that
listing in it. Syncs are left out, since they would hide any growth.
"""

import argparse
import itertools
import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np

import tensorstore_fmt as tsf
from tensorstore_fmt.checkpoints.run import RunDirectory

from .checkpoints.timing import Samples, interleaved

SIZES, SAVES = (100, 10_000), 400
NOISE = np.random.default_rng(0).random(1000)


def state(step):
    return {"frozen": NOISE, "w": np.full(100, step)}


def checkpoints(path, files, stack, **options):
    run = stack.enter_context(tsf.Checkpoints(path, files, **options))
    return lambda step: run.save(step, state(step))


def incremental(path, files, stack):
    return checkpoints(path, files // 2, stack, incremental=True)


def hourly(path, files, stack):
    """The first saves are an hour apart and stay. The later ones replace each other."""
    run = stack.enter_context(tsf.Checkpoints(path, 5, keep_every_hours=1))

    def save(step):
        with mock.patch.object(time, "time", lambda: 3600.0 * min(step, files)):
            run.save(step, state(step))

    return save


def among_other_files(path, files, stack):
    for number in range(files):
        (path / f"sample-{number}.png").touch()
    return checkpoints(path, 5, stack)


def kept_weights(path, files, stack):
    run = stack.enter_context(RunDirectory(path))
    return lambda step: run.keep_weights(step, state(step), None)


KINDS = [checkpoints, incremental, hourly, among_other_files, kept_weights]


def measure(kind, root, rounds, samples):
    with ExitStack() as stack:
        saves, steps = {}, {}
        for files in SIZES:
            (path := root / f"{kind.__name__}-{files}").mkdir()
            saves[files], steps[files] = kind(path, files, stack), itertools.count(1)
            for _ in range(10 if kind is among_other_files else files):
                saves[files](next(steps[files]))
        for files in interleaved(SIZES, rounds):
            seconds, batch = 0.0, files // 25
            for _ in range(SAVES // batch):
                began = time.process_time()
                for _ in range(batch):
                    saves[files](next(steps[files]))
                seconds += time.process_time() - began
                # No retention keeps this folder at its size.
                for added in sorted(root.glob(f"{kind.__name__}-{files}/weights/*"))[files:]:
                    added.unlink()
            samples.add(kind.__name__, files, seconds / SAVES * 1e3)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--directory")
    arguments, samples = parser.parse_args(), Samples()
    print(f"{'Processor time, ms':20}{SIZES[0]:>8,}{SIZES[1]:>8,}   ratio")
    with (
        tempfile.TemporaryDirectory(dir=arguments.directory) as root,
        mock.patch.object(os, "fsync", lambda descriptor: None),
    ):
        for kind in KINDS:
            measure(kind, Path(root), arguments.rounds, samples)
            small, large = (samples.medians()[kind.__name__][files] for files in SIZES)
            ratio = samples.paired_ratio(kind.__name__, *reversed(SIZES))
            print(f"{kind.__name__:20}{small:8.2f}{large:8.2f}{ratio:8.2f}", flush=True)


if __name__ == "__main__":
    main()
