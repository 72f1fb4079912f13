"""Each call that reads or writes one file, beside the peer's call for the same job.

    python -m tools.benchmarks.calls [--only PATTERN] [--rounds N] [--directory DIRECTORY]

The figures are speeds over the peer's, so more is better. Files that are read are in the page
cache. The peers check nothing. safetensors maps its files, so its tensors are cloned: only then
have they been read, and no longer depend on the file.
"""

import argparse
import itertools
import os
import random
import re
import tempfile
from functools import partial
from pathlib import Path

import safetensors
import safetensors.torch as peer
import torch

import tensorstore_fmt as tsf

from .checkpoints.peers import synced
from .checkpoints.timing import Samples, interleaved, remove, warm

ROWS = 500


def states():
    """A small network, a LoRA adapter for 32 layers, and T5's weights."""
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
    yield dict(layers.state_dict())
    names = (f"layers.{n}.{part}_proj" for n in range(32) for part in "qkvo")
    shapes = {"lora_A": (8, 3584), "lora_B": (3584, 8)}
    yield {f"{name}.{end}.weight": torch.randn(shapes[end]) for name in names for end in shapes}
    import transformers

    model = transformers.AutoModel.from_pretrained("google-t5/t5-small")
    yield {name: one.detach().clone() for name, one in model.named_parameters()}


def saves(state, folder):
    ours, theirs = folder / "new.tsf", folder / "new.safetensors"
    durable = partial(synced(peer.save_file), state, theirs)
    yield "Durable save", partial(tsf.save, state, ours), durable
    yield "Durable save, compressed", partial(tsf.save, state, ours, compress=True), durable
    unsynced = partial(peer.save_file, state, theirs)
    yield "`save(durable=False)`", partial(tsf.save, state, ours, durable=False), unsynced
    with tsf.Checkpoints(folder / "run", keep_last=1) as run:
        steps = itertools.count(1)

        def replace():
            durable()
            os.replace(theirs, folder / "last.safetensors")

        yield "`Checkpoints.save`", lambda: run.save(next(steps), state), replace
    yield "`dumps`", partial(tsf.dumps, state), partial(peer.save, state)


def reads(state, folder):
    ours, theirs, pickled = (folder / f"old.{end}" for end in ("tsf", "safetensors", "pt"))
    tsf.save(state, ours)
    peer.save_file(state, theirs)
    torch.save(state, pickled)
    os.sync()
    warm(ours)
    target = {name: torch.zeros_like(one) for name, one in state.items()}
    largest = max(state, key=lambda name: state[name].nbytes)
    rows = random.Random(0).choices(range(len(state[largest])), k=ROWS)

    def load():
        return {name: one.clone() for name, one in peer.load_file(theirs).items()}

    def load_into():
        for name, one in peer.load_file(theirs).items():
            target[name].copy_(one)

    def in_turn(names):
        def with_ours():
            with tsf.open(ours) as file:
                return [file.load(name) for name in names]

        def with_theirs():
            with safetensors.safe_open(theirs, "pt") as file:
                return [file.get_tensor(name).clone() for name in names]

        return with_ours, with_theirs

    def our_rows():
        with tsf.open(ours) as file:
            matrix = file.slice(largest)
            return [matrix[row] for row in rows]

    def their_rows():
        with safetensors.safe_open(theirs, "pt") as file:
            matrix = file.get_slice(largest)
            return [matrix[row].clone() for row in rows]

    yield "`load`", partial(tsf.load, ours), load
    yield "`load_into`", partial(tsf.load_into, target, ours), load_into
    with tsf.Checkpoints(folder / "restored") as run:
        run.save(1, state)
        warm(folder / "restored")
        yield "`Checkpoints.restore`", partial(run.restore, target), load_into
    yield "`loads`", partial(tsf.loads, tsf.dumps(state)), partial(peer.load, peer.save(state))
    yield "`open`, and one tensor", *in_turn([list(state)[len(state) // 2]])
    yield "`open`, and every tensor in turn", *in_turn(list(state))
    yield f"{ROWS} random rows through `slice`", our_rows, their_rows
    yield "`load` of a safetensors file", partial(tsf.load, theirs), load
    yield "`load` of a torch file", partial(tsf.load, pickled), partial(torch.load, pickled)


def measure(state, folder, options):
    """For each call, the speed over the peer's and our time."""
    samples = Samples()
    for kind in (saves, reads):
        for name, ours, theirs in kind(state, folder):
            if not re.search(options.only, name):
                continue
            calls = {"ours": ours, "theirs": theirs}
            for tool in interleaved(calls, options.rounds):
                samples.time(name, tool, calls[tool])
                for path in folder.glob("new.*"):
                    remove(path)
            ratio = samples.paired_ratio(name, "theirs", "ours")
            yield name, f"{ratio:.2f} ({samples.medians()[name]['ours']:.3g} ms)"


def compare(measure, about, rounds):
    """Print a table of what `measure` gives for each state."""
    parser = argparse.ArgumentParser(description=about.partition("\n")[0])
    parser.add_argument("--only", default="", help="a pattern for the calls' names")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--directory", type=Path, default=".", help="on the disk to measure")
    options, columns = parser.parse_args(), {}
    for state in states():
        with tempfile.TemporaryDirectory(prefix="benchmark-", dir=options.directory) as folder:
            size = sum(one.nbytes for one in state.values())
            columns[f"{size / 1e6:.3g} MB"] = dict(measure(state, Path(folder), options))
    print("| Call |", " | ".join(columns), f"|\n{'|---' * (len(columns) + 1)}|")
    for name in next(iter(columns.values())):
        print(f"| {name} |", " | ".join(cells[name] for cells in columns.values()), "|")


if __name__ == "__main__":
    compare(measure, __doc__, rounds=9)
