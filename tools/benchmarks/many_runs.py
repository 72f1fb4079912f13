"""How long `tsf status` takes on 200 runs, and `tsf inspect` after 30,000 epochs.

python -m tools.benchmarks.many_runs [--rounds N] [--directory PATH]

Each command is a process of its own. The ratios are to `tsf --version`, which only starts.
"""

import argparse
import dataclasses
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import loops
import tensorstore_fmt as tsf
from tensorstore_fmt.format.loop_record import require_loop

from .checkpoints.timing import Samples, interleaved

RUNS, EPOCHS = 200, 30_000


def train(directory, lr):
    loops.seed_everything(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(8)))
    batches = [(inputs, inputs) for inputs in torch.randn(4, 8, 8)]
    loops.fit(
        model,
        torch.optim.AdamW(model.parameters(), lr),
        batches,
        validation=batches,
        loss=loops.supervised(torch.nn.functional.mse_loss),
        metrics={"error": torch.nn.functional.l1_loss},
        plan=loops.Simple(6),
        snapshots=loops.Snapshots(directory, every_steps=8),
        config={"lr": lr},
        listeners=[],
    )


def prepare(root):
    """Ten real runs are copied, and the rows of one are repeated."""
    for number in range(RUNS):
        run = root / "sweep" / f"run-{number}"
        if number < 10:
            train(run, 0.001 * (number + 1))
        else:
            shutil.copytree(run.with_name(f"run-{number % 10}"), run)
    newest = tsf.Checkpoints(shutil.copytree(run, root / "long"), readonly=True).path()
    record = require_loop(tree := tsf.load(newest), "", with_curves=True)
    phase = record.progress.phase
    rows = (
        dataclasses.replace(phase.curve[n * 6 // EPOCHS], epoch=n, step=4 * n + 4)
        for n in range(EPOCHS)
    )
    phase = dataclasses.replace(phase, epoch=EPOCHS, step=4 * EPOCHS, curve=tuple(rows))
    longer = {"step": phase.step, "phases": (phase,), "before_ending": None}
    record = dataclasses.replace(record, progress=dataclasses.replace(record.progress, **longer))
    tsf.save(tree | {"loop": record.to_plain()}, newest)


def processor_time():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--directory")
    arguments, samples = parser.parse_args(), Samples()
    commands = ["--version", "status sweep", "inspect long"]
    with tempfile.TemporaryDirectory(dir=arguments.directory) as root:
        prepare(Path(root))
        for command in interleaved(commands, arguments.rounds):
            name, *places = command.split()
            line = [sys.executable, "-m", "tensorstore_fmt.cli", name]
            line += (Path(root, place) for place in places)
            began, used = time.perf_counter(), processor_time()
            subprocess.run(line, check=True, stdout=subprocess.DEVNULL)
            samples.add("wall", command, time.perf_counter() - began)
            samples.add("processor", command, processor_time() - used)
    print(f"{'Seconds':20}{'wall':>8}{'processor':>12}{'ratio':>8}")
    for command in commands:
        wall, used = (samples.medians()[measure][command] for measure in ("wall", "processor"))
        ratio = samples.paired_ratio("processor", command, commands[0])
        print(f"{'tsf ' + command:20}{wall:8.2f}{used:12.2f}{ratio:8.2f}")


if __name__ == "__main__":
    main()
