"""What the run's identity adds to a start, and found state to a snapshot's stall and to a run.

    python -m tools.benchmarks.unasked [--rows N] [--directory DIRECTORY]

Transformers' trainer fine-tunes a GPT-2 of 498 MB by SGD, beside a frozen copy that the trainer
holds. The start is the time from this process's first line to its first step.
"""

import time

BEGAN = time.perf_counter()

# ruff: noqa: E402
import argparse
import copy
import statistics
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from unittest import mock

import datasets
import numpy as np
import transformers

import loops
from loops.integrations.transformers import Trainer, settings
from loops.snapshots import snapshotter, starts
from loops.state.found import FoundState

IMPORTS = time.perf_counter() - BEGAN
STEPS, EVERY = 24, 2
TIMED = {
    "identity": [(settings, "settings_of"), (starts, "choose_run")],
    "watching": [(FoundState, "watch")],
    "finding": [(FoundState, "records"), (snapshotter.Reports, "of_found_state")],
    "digests": [(snapshotter, "of_state"), (FoundState, "digests")],
    "stall": [(snapshotter.Snapshotter, "save")],
}


def timed(seconds, function):
    def call(*arguments, **options):
        began, result = time.perf_counter(), function(*arguments, **options)
        result = list(result) if hasattr(result, "__next__") else result
        seconds.append(time.perf_counter() - began)
        return result

    return call


def measure(root, rows):
    class Follow(transformers.TrainerCallback):
        def on_step_begin(self, *arguments, **options):
            seconds["steps"].append(time.perf_counter())

        def on_step_end(self, *arguments, **options):
            trainer._run.snapshotter.wait()  # A real run's snapshots are minutes apart.

    tokens = np.random.default_rng(0).integers(50_000, size=(rows, 8))
    data = datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens})
    began, seconds = time.perf_counter(), defaultdict(list)
    model = transformers.GPT2LMHeadModel.from_pretrained(f"{root}/base")
    options = {"max_steps": STEPS, "save_strategy": "no", "optim": "sgd", "disable_tqdm": True}
    options |= {"per_device_train_batch_size": 1, "report_to": "none", "use_cpu": True}
    trainer = Trainer(
        model,
        transformers.TrainingArguments(run := f"{root}/run", **options),
        train_dataset=data,
        callbacks=[Follow()],
        snapshots=loops.Snapshots(run, every_steps=EVERY, keep_last=1),
    )
    built = time.perf_counter() - began
    trainer.reference = copy.deepcopy(model).requires_grad_(False)
    with ExitStack() as stack:
        for name, places in TIMED.items():
            for holder, method in places:
                function = timed(seconds[name, method], getattr(holder, method))
                stack.enter_context(mock.patch.object(holder, method, function))
        began = time.perf_counter()
        trainer.train()
    return seconds, built + seconds["steps"][0] - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--directory")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.directory) as root:
        transformers.GPT2LMHeadModel(transformers.GPT2Config()).save_pretrained(f"{root}/base")
        seconds, start = measure(root, options.rows)
    ms = {
        name: 1000 * sum(statistics.median(seconds[name, method]) for _, method in places)
        for name, places in TIMED.items()
    }
    start = 1000 * (start + IMPORTS)
    print(f"The start takes {start:,.0f} ms, of which the imports take {1000 * IMPORTS:,.0f} ms.")
    for name in ("identity", "watching"):
        print(f"  {name:10}{ms[name]:8.1f} ms {ms[name] / start:7.1%}")
    print(f"A snapshot's stall is {ms['stall']:.1f} ms.")
    for name in ("finding", "digests"):
        print(f"  {name:10}{ms[name]:8.1f} ms {ms[name] / ms['stall']:7.1%}")
    run = 1000 * (seconds["steps"][-1] - seconds["steps"][0])
    found = ms["watching"] + (ms["finding"] + ms["digests"]) * STEPS / EVERY
    print(f"Found state takes {found / run:.2%} of {STEPS} steps with a snapshot every {EVERY}.")


if __name__ == "__main__":
    main()
