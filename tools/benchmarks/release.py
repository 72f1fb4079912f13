"""The format's speed beside an earlier release's, in one run. It needs a git clone.

python -m tools.benchmarks.release [COMMIT] [--only files|s3|manifest]
"""

import argparse
import gc
import importlib
import io
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import torch

import tensorstore_fmt

from .checkpoints import states
from .checkpoints.timing import Samples, evict, interleaved, remove, warm

RELEASE_1_0 = "eafdc3d"
ROOT = Path(__file__).parents[2]
LATENCY_SECONDS = 0.05


def released(commit: str, directory: Path):
    """The package as it was at a commit, imported under another name."""
    for part, prefix in (("tensorstore_fmt", "released"), ("", "clone")):
        command = ["git", "archive", f"--prefix={prefix}/", f"{commit}:{part}"]
        with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command, cwd=ROOT))) as files:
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


def files(versions, directory: Path, rounds: int, samples: Samples) -> None:
    training = states.distilgpt2("cpu")
    gc.freeze()  # Or the collection before each measurement takes longer than the measurement.
    inputs = {"float32": training.tensors(), "bfloat16": states.smollm2("cpu")}
    for label, state in (inputs | {"20,000 tensors": states.tiny(20_000)}).items():
        measure(versions, label, state, directory, rounds, samples)
    live, path = {"model": training.model, "optimizer": training.optimizer}, directory / "live"
    tensorstore_fmt.save(live, path)
    warm(path)
    for name in interleaved(versions, rounds):
        action = versions[name].load_into
        samples.time("A module and its optimizer: restore", name, action, live, path)


def s3(versions, directory: Path, rounds: int, samples: Samples) -> None:
    """An incremental run of 200 steps. The last one needs 40 data files of 256 KiB."""
    import boto3

    from tools.drills.s3_server import Server

    state, server = {n: torch.randn(1 << 16) for n in range(40)}, Server()
    with tensorstore_fmt.Checkpoints(directory / "run", keep_last=0, incremental=True) as run:
        for step in range(200):
            state[step % 40] += 1
            run.save(step, state)
    url = "s3://bucket/run"
    try:
        os.environ.update(server.environment)
        client = boto3.client("s3")
        client.create_bucket(Bucket="bucket")
        for path in (directory / "run").rglob("*.tsf"):
            client.upload_file(path, "bucket", path.relative_to(directory).as_posix())
        server.meddle = lambda request, serve: time.sleep(LATENCY_SECONDS)
        for name in interleaved(versions, min(rounds, 5)):
            for what, action in {
                "restore 40 files": lambda tsf: tsf.Checkpoints(url, readonly=True).restore(state),
                "open 200 steps": lambda tsf: tsf.Checkpoints(url).close(),
            }.items():
                server.requests.clear()
                samples.time(f"S3: {what}", name, action, versions[name])
                samples.add(f"S3: {what}, in requests", name, len(server.requests))
    finally:
        server.stop()


def manifest(versions, directory: Path, rounds: int, samples: Samples) -> None:
    """Each release's own benchmark of 1,024 simulated ranks."""
    command = [sys.executable, "-m", "tools.benchmarks.sharded", "--only", "simulated"]
    for name in interleaved(versions, min(rounds, 3)):
        clone = directory / "clone" if name == "then" else ROOT
        text = subprocess.check_output([*command, "--directory", directory], cwd=clone, text=True)
        for what, seconds in re.findall(r"(\w+ the manifest) +([\d.]+) s", text):
            samples.add(f"1,024 ranks: {what}", name, float(seconds) * 1e3)


MEASURES = {measure.__name__: measure for measure in (files, s3, manifest)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default=RELEASE_1_0)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--directory", type=Path, default=".", help="on the disk to measure")
    options, samples = parser.parse_args(), Samples()
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=options.directory) as scratch:
        directory = Path(scratch).resolve()
        versions = {"then": released(options.commit, directory), "now": tensorstore_fmt}
        for name in options.only:
            MEASURES[name](versions, directory, options.rounds, samples)
    print(f"| Measure | {options.commit}, ms | Now, ms | Time now / then |\n|---|---|---|---|")
    for what, times in samples.medians().items():
        ratio = samples.paired_ratio(what, "now", "then")
        print(f"| {what} | {times['then']:.1f} | {times['now']:.1f} | {ratio:.3g} |")


if __name__ == "__main__":
    main()
