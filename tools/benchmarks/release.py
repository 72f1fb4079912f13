"""The format's speed beside an earlier release's, in one run. It needs a git clone.

python -m tools.benchmarks.release [COMMIT]
"""

import argparse
import gc
import importlib
import io
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import torch

import tensorstore_fmt

from .checkpoints import states
from .checkpoints.timing import Samples, evict, interleaved, remove, warm

RELEASE_1_0 = "eafdc3d"


def released(commit: str, directory: Path):
    """The package as it was at a commit, imported under another name."""
    command = ["git", "archive", "--prefix=released/", f"{commit}:tensorstore_fmt"]
    archive = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(directory, filter="data")
    sys.path.insert(0, str(directory))
    return importlib.import_module("released")


def measure(versions, label, state, directory: Path, rounds: int, samples: Samples) -> None:
    path, target = directory / "state.tsf", {k: torch.zeros_like(t) for k, t in state.items()}
    for compress in (False, True):
        kind = f"{label}, compressed" if compress else label
        for name in interleaved(versions, rounds):
            tsf = versions[name]
            samples.time(f"{kind}: save", name, lambda: tsf.save(state, path, compress=compress))  # noqa: B023
            evict(path)
            samples.time(f"{kind}: restore from disk", name, tsf.load_into, target, path)
            warm(path)
            samples.time(f"{kind}: restore from the page cache", name, tsf.load_into, target, path)
            samples.time(f"{kind}: load from the page cache", name, tsf.load, path)
            remove(path)
    runs = {name: tsf.Checkpoints(directory / name, keep_last=1) for name, tsf in versions.items()}
    for name in interleaved(versions, rounds + 1):
        samples.time(f"{label}: stall", name, runs[name].save, 0, state, True)
        runs[name].wait()
    for name, run in runs.items():
        run.close()
        remove(directory / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default=RELEASE_1_0)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--directory", type=Path, default=".", help="on the disk to measure")
    options, samples = parser.parse_args(), Samples()
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=options.directory) as scratch:
        directory = Path(scratch).resolve()
        versions = {"then": released(options.commit, directory), "now": tensorstore_fmt}
        training = states.distilgpt2("cpu")
        gc.freeze()  # Or the collection before each measurement takes longer than the measurement.
        inputs = {"float32": training.tensors(), "bfloat16": states.smollm2("cpu")}
        for label, state in (inputs | {"20,000 tensors": states.tiny(20_000)}).items():
            measure(versions, label, state, directory, options.rounds, samples)
        live, path = {"model": training.model, "optimizer": training.optimizer}, directory / "live"
        tensorstore_fmt.save(live, path)
        warm(path)
        for name in interleaved(versions, options.rounds):
            samples.time(
                "A module and its optimizer: restore", name, versions[name].load_into, live, path
            )
    print(f"| Measure | {options.commit}, ms | Now, ms | Time now / then |\n|---|---|---|---|")
    for what, times in samples.medians().items():
        ratio = samples.paired_ratio(what, "now", "then")
        print(f"| {what} | {times['then']:.1f} | {times['now']:.1f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
