"""Running one script with a library's own class and with ours, and comparing all that it leaves.

A script is called with its set-up, a `Launch` and its rank, in a working directory of its own. It
keeps its checkpoints under `RUN`, so that the paths in its files are the same in every run.
"""

import hashlib
import io
import json
import os
import re
import shutil
import signal
import tempfile
import warnings
from contextlib import nullcontext, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

import loops

from .checks import Disagreement, require, start

RUN = "run"
_OURS = re.compile(r"(^|/)([^/]*\.tsf|checks|data|\.lock|\.runs|\.unended-\d+)(/|$)")
_TIME = re.compile(r"runtime|per_second|_time$")
_ABSENT = "<absent>"


class Crash(Exception):
    """The script fails between two steps, so that each save it has begun is finished."""


@dataclass(frozen=True)
class Launch:
    """One start of a script."""

    stock: bool
    resumes: bool = False
    stop_at: int | None = None
    signal: str | None = None
    """What stops it. Without a signal, it crashes."""

    def after_step(self, step):
        if step == self.stop_at and self.signal is None:
            raise Crash
        if step == self.stop_at:
            os.killpg(0, getattr(signal, self.signal))


class Runs:
    """The runs of one set-up, each in a named directory. Our class runs inside `fault()`."""

    def __init__(self, script, set_up, fault):
        self._script, self._set_up, self._fault = script, set_up, fault
        self._root = tempfile.TemporaryDirectory()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._root.cleanup()

    def run(self, name, launch):
        """Each rank's outcome, or None if a signal has stopped them."""
        directory = Path(self._root.name, name)
        directory.mkdir(exist_ok=True)

        def work(rank):
            os.chdir(directory)
            with (
                nullcontext() if launch.stock else self._fault(),
                warnings.catch_warnings(record=True) as notices,
                redirect_stdout(io.StringIO()),
                suppress(Crash),
            ):
                warnings.simplefilter("always", loops.Notice)
                outcome = comparable(self._script(self._set_up, launch, rank))
                alarms = [str(one.message) for one in notices if "restart" in str(one.message)]
                require(not alarms, "a false alarm", None, alarms)
                return outcome

        try:
            return start("torchrun" if self._set_up.ranks > 1 else None, work)
        except Disagreement as found:
            raise Disagreement(f"{found} (in the run '{name}')") from None

    def files(self, name):
        return contents(Path(self._root.name, name, RUN))

    def killed(self, step):
        """The outcomes of our class after a signal at this step and a second start."""
        stopped = self.run("killed", Launch(False, stop_at=step, signal=self._set_up.signal))
        require(stopped is None, "the kill", step, "no stop")
        return self.run("killed", Launch(False, resumes=True))

    def require_both_ways(self, step, unbroken, files=lambda found: found):
        """Either class goes on from the other's checkpoint as the stock class does from its own.

        Stock's resume is not always exact, so ours may end on the unbroken weights instead.
        """
        stock, ours = Launch(True, resumes=True), Launch(False, resumes=True)
        self.run("stock to stock", Launch(True, stop_at=step))
        self.run("ours to stock", Launch(False, stop_at=step))
        expected, found = (files(self.files(name)) for name in ("stock to stock", "ours to stock"))
        require_same("the files at a crash", expected, found)
        root = Path(self._root.name)
        shutil.copytree(root / "stock to stock", root / "stock to ours")
        expected = part(self.run("stock to stock", stock), "weights")
        found = part(self.run("ours to stock", stock), "weights")
        require_same("the weights from ours to stock", expected, found)
        found = part(self.run("stock to ours", ours), "weights")
        if found != part(unbroken, "weights"):
            require_same("the weights from stock to ours", expected, found)


def part(outcomes, name):
    require(outcomes is not None, "the run", "an end", "a stop")
    return [one[name] for one in outcomes]


def contents(directory, without=()):
    """What each of the library's files holds, by its path. A folder holds None."""
    paths = (one for one in sorted(directory.rglob("*")) if one.name not in without)
    paths = {one.relative_to(directory).as_posix(): one for one in paths}
    return {name: comparable(_loaded(one)) for name, one in paths.items() if not _OURS.search(name)}


def _loaded(path):
    if path.is_dir():
        return None
    if path.suffix == ".safetensors":
        with safetensors.safe_open(path, "pt") as file:
            return {"metadata": file.metadata(), **safetensors.torch.load_file(path)}
    if path.suffix in (".bin", ".pt", ".pth", ".pkl"):
        return torch.load(path, weights_only=False)
    return json.loads(path.read_text()) if path.suffix == ".json" else path.read_text()


def comparable(value):
    """A value as plain ones, with a digest for each array and without times."""
    if isinstance(value, torch.Tensor):
        data = value.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return f"{value.dtype}{list(value.shape)} {hashlib.sha256(data).hexdigest()[:12]}"
    if isinstance(value, np.ndarray):
        return comparable(value.tolist())
    if isinstance(value, dict):
        return {key: comparable(one) for key, one in value.items() if not _TIME.search(str(key))}
    if isinstance(value, list | tuple):
        return [comparable(one) for one in value]
    if hasattr(value, "to_dict"):
        return comparable(value.to_dict())
    return value if isinstance(value, str | int | None) else repr(value)


def require_same(what, expected, found, place=""):
    """Name the first place at which two comparable values differ."""
    if expected == found:
        return
    if isinstance(expected, list) and isinstance(found, list):
        expected, found = dict(enumerate(expected)), dict(enumerate(found))
    if isinstance(expected, dict) and isinstance(found, dict):
        for key in expected | found:
            pair = expected.get(key, _ABSENT), found.get(key, _ABSENT)
            require_same(what, *pair, f"{place}[{key!r}]")
    raise Disagreement(f"{what}: at {place}, expected {expected!s:.200}, found {found!s:.200}")
