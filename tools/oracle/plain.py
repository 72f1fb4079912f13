"""Running one set-up under the plain loop and under its host, unbroken and killed."""

import importlib
import io
import os
import re
import signal
import tempfile
import warnings
from contextlib import nullcontext, redirect_stderr
from functools import partial

import numpy as np

import loops
from loops.listeners import LogLines

from ..starts import seed_as_a_new_process
from .checks import pattern, require, start
from .hosts import HOSTS, fitted
from .reports import finished_row, require_close, require_weights
from .script import Script, plain_loop, seed
from .set_ups import generate, is_valid

__all__ = ["compare", "generate", "import_libraries", "is_valid"]

_SEEDS = (1, None, 1, 2)
"""None goes on from where the run before has left the generators."""


def import_libraries():
    """Once, rather than in each process."""
    libraries = ("datasets", "torchmetrics", "torch._dynamo", "torch.profiler")
    for name in (*libraries, "loops.run", "loops.engine.criteria", "loops.engine.language"):
        importlib.import_module(name)


def compare(s, fault=nullcontext):
    """The host runs inside `fault()`."""
    seeds = _SEEDS if s.randomness else _SEEDS[:2]
    (plain,) = start(None, lambda rank: _runs(seeds, partial(plain_loop, s)))
    ranks = start(s.launch, lambda rank: _runs(seeds, partial(_hosted, s, fault, rank)))
    ours = ranks[0]
    if not s.randomness:
        _require_same_run(s, plain[0], [runs[0] for runs in ranks])
    for what in ("digest", "draw"):
        expected, found = (pattern([getattr(one, what) for one in runs]) for runs in (plain, ours))
        require(found == expected, f"the runs' {what}s under seeds {seeds}", expected, found)
    _require_same_after_a_kill(s, fault, [runs[0] for runs in ranks])
    if s.host == "fit":
        with tempfile.TemporaryDirectory() as directory:
            done = start(s.launch, partial(_require_true_reports, s, fault, plain[0], directory))
        require(done is not None, "the run with reports", "an end", "a stop")


def _require_true_reports(s, fault, plain, directory, rank):
    """Each score is that of the returned weights, and the curve has the plain loop's steps."""
    seed(_SEEDS[0])
    with fault(), redirect_stderr(io.StringIO()) as log:
        script = Script(s, rank, s.ranks)
        result = fitted(script, directory, lambda step: None, s.ending, [LogLines()])
    if rank:
        return
    tolerance = 1e-5 if s.task.startswith("language") else 1e-9
    row, direct = finished_row(directory, result.step), script.validate()
    require_weights(row, script.model.state_dict())
    require(row["weights"] == result.weights, "the reported name", result.weights, row["weights"])
    found = result.validation_loss, result.validation_metrics.get("accuracy")
    require_close("score in the result", direct, found, tolerance)
    found = row["validation_loss"], row.get("validation_accuracy")
    require_close("score in the status", direct, found, tolerance)
    logged = dict(re.findall(r"val (\w+) (\S+)", log.getvalue().splitlines()[-1]))
    require_close("score in the last line", direct, [*map(logged.get, ("loss", "accuracy"))], 1e-3)
    if not s.randomness:
        steps = loops.read_history(directory, by_step=True)[: len(plain.by_step)]
        found = [[one["loss"], one["learning_rate"]] for one in steps]
        require_close("curve by step", plain.by_step, found, tolerance)
        rows = loops.read_history(directory)[: s.epochs]
        names = ("training_loss", "validation_loss", "validation_accuracy")
        require_close("curve", plain.numbers, [[*map(one.get, names)] for one in rows], tolerance)


def _require_same_run(s, plain, ranks):
    ours, samples = ranks[0], ranks[0].samples
    if s.launch:
        # A rank that has run out repeats a batch, at a weight of 0.
        samples = {n: {x for one in ranks for x in one.samples.get(n, ())} for n in samples}
    expected = {n: set(seen) if s.launch else seen for n, seen in plain.samples.items()}
    require(samples == expected, "the samples", expected, samples)
    require(ours.modes == plain.modes, "the layers' modes", plain.modes, ours.modes)
    # The order of a sum is ours to choose, and causal_lm computes in float32.
    in_float32 = s.host == "fit" and s.task.startswith("language")
    tolerance = 1e-5 if in_float32 else 1e-9 * (s.accumulate * s.ranks > 1 or s.clips)
    for name, weights in plain.weights.items():
        agree = np.allclose(ours.weights[name], weights, rtol=0, atol=tolerance)
        require(agree, "the weights", (name, weights.flat[0]), ours.weights[name].flat[0])
    numbers = [np.array(one.numbers, dtype=float) for one in (plain, ours)]
    agree = np.allclose(*numbers, rtol=0, atol=max(tolerance, 1e-12), equal_nan=True)
    require(agree, "the reported numbers", plain.numbers, ours.numbers)


def _require_same_after_a_kill(s, fault, unbroken):
    step = 1 + int(s.kill * max(unbroken[0].samples))
    with tempfile.TemporaryDirectory() as directory:

        def work(number, kill_at, rank):
            # A script that sets no seed has other generators at each start.
            is_resume = os.path.exists(f"{directory}/resumes")
            seed_as_a_new_process(number) if is_resume else seed(_SEEDS[0])
            return _hosted(s, fault, rank, f"{directory}/run", kill_at)

        require(start(s.launch, partial(work, 0, step)) is None, "the kill", step, "no stop")
        if any(name.endswith(".tsf") for name in os.listdir(f"{directory}/run")):
            open(f"{directory}/resumes", "w").close()
        for before, after in zip(unbroken, start(s.launch, partial(work, 9, None)), strict=True):
            expected = {n: before.samples.get(n) for n in after.samples}
            require(after.samples == expected, "the samples after a kill", expected, after.samples)
            require(after.digest == before.digest, "the bits after a kill", step, after.digest)
            same = repr(after.numbers) == repr(before.numbers)
            require(same, "the numbers after a kill", before.numbers, after.numbers)


def _runs(seeds, run):
    outcomes = []
    for number in seeds:
        if number is not None:
            seed(number)
        outcomes.append(run())
    return outcomes


def _hosted(s, fault, rank, directory=None, kill_at=None):
    def after_step(step):
        if step == kill_at:
            os.killpg(0, getattr(signal, "SIGKILL" if s.host == "own loop" else s.signal))

    if s.launch == "variables":
        os.environ.pop("TORCHELASTIC_RUN_ID", None)
    with fault(), warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always", loops.Notice)
        script = Script(s, rank, s.ranks)
        outcome = script.outcome(HOSTS[s.host](script, directory, after_step))
    require(script.verified is not False, "the verdict", None, False)
    alarms = [str(one.message) for one in notices if "restart" in str(one.message)]
    require(not alarms, "a false alarm", None, alarms)
    return outcome
