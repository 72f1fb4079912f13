"""The trial, and what its outcome suggests."""

import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import tensorstore_fmt as tsf
from loops.errors import Notice
from loops.resume_check.subjects import SetUp, opened
from loops.runtime.digests import digest
from loops.runtime.ranks import launched_size
from loops.runtime.rng import preserved, seed_from
from loops.snapshots.evidence import Baseline, Digests, Subject, differing, of_attributes, of_state


@dataclass(frozen=True)
class ResumeReport:
    """True if the resumed run was exact. As a string, it says what was found."""

    exact: bool
    interrupted_after: int
    step: int
    """The first step that differs, counted from 1. If none does, the last that was compared."""
    part: str | None = None
    """One of "settings", "batch", "generator", "buffer", "loss", "optimizer" and "parameter"."""
    name: str | None = None
    """Which generator, buffer, optimizer state or parameter."""
    cause: str | None = None

    def __bool__(self) -> bool:
        return self.exact

    def __str__(self) -> str:
        after = f"after step {self.interrupted_after}"
        if self.exact:
            return f"Exact: resumed {after}, the run has the same bits up to step {self.step}."
        if self.part == "settings":
            return f"Not exact: the run could not be resumed {after}. {self.cause}"
        what = f"the {self.part}" + (f" ({self.name})" if self.name else "")
        return f"Not exact: resumed {after}, {what} differs at step {self.step}. {self.cause}"


def check_resume(
    build: Callable[[], Any], *, steps: int = 6, at: int | None = None
) -> ResumeReport:
    """Train a set-up for a few steps, resume a second copy halfway, and compare the two.

    Snapshots go to a temporary directory, and the caller's generators are put back.

    Args:
        build: Makes the model, the optimizer and the data anew, as a restart of the script would.
            It returns the arguments of `fit` as a dict. For a loop of your own it returns a pair:
            the dict that is checkpointed, and a function that trains on one batch.
        steps: How many steps to compare.
        at: The step after which to resume. The default is halfway.

    Returns:
        A report that is true if the resume was exact. Otherwise it has the first `step` that
            differs, the `part`, its `name` and the likely `cause`. It prints as a sentence.

    Raises:
        RuntimeError: Under torchrun, since it runs in one process.
    """
    at = steps // 2 if at is None else at
    if not 0 < at < steps:
        raise ValueError(f"check_resume needs 0 < at < steps, and got at={at}, steps={steps}.")
    if launched_size() > 1:
        raise RuntimeError("check_resume runs in one process. Start it without torchrun.")
    with preserved(), tempfile.TemporaryDirectory(prefix="check-resume-") as directory:
        return _check(build, steps, at, directory)


@dataclass(frozen=True)
class _Trace:
    """A run from the interruption on."""

    baseline: Baseline
    steps: list[Digests]
    home: str

    @classmethod
    def of(cls, set_up: SetUp, count: int) -> "_Trace":
        subject = set_up.subject
        baseline = Baseline(of_state(subject), of_attributes(subject))
        steps = [_of_step(subject, *step) for step in islice(set_up.steps, count)]
        return cls(baseline, steps, subject.home)


def _of_step(subject: Subject, batch: Any, loss: Any) -> Digests:
    state = of_state(subject)
    generators = {key: value for key, value in state.items() if key[0] == "generator"}
    return {("batch", ""): digest(batch), **generators, ("loss", ""): digest(loss), **state}


def _check(build: Callable[[], Any], steps: int, at: int, directory: str) -> ResumeReport:
    with opened(build(), directory, None) as set_up:
        taken = sum(1 for _ in islice(set_up.steps, at))
        set_up.save()
        with tsf.Checkpoints(directory, readonly=True) as checkpoints:
            snapshot = str(checkpoints.path(checkpoints.steps()[-1]))
        straight = _Trace.of(set_up, steps - at)
    if not straight.steps:
        raise ValueError(f"The run ends after {taken} steps, so nothing follows step {at}.")

    def resumed() -> _Trace:
        # A new process would not find the generators where the first run left them.
        seed_from("check_resume")
        with (
            warnings.catch_warnings(action="ignore", category=Notice),
            opened(build(), directory, snapshot) as set_up,
        ):
            return _Trace.of(set_up, steps - at)

    try:
        second = resumed()
    except tsf.Mismatch as error:
        cause = f"build() does not make the same set-up twice; is a split unseeded? {error}"
        return ResumeReport(False, at, at + 1, "settings", None, cause)
    for index, expected in enumerate(straight.steps):
        got = second.steps[index] if index < len(second.steps) else {}
        if differences := differing(expected, got):
            part, name = differences[0]
            # What was wrong from the moment of restoring comes before what it led to.
            if part == "batch":
                cause = straight.baseline.cause_in_data(second.baseline)
            elif lost := straight.baseline.lost_state(second.baseline, straight.home):
                part, name, cause = lost
            else:
                cause = _cause_in_training(straight, second, resumed)
            return ResumeReport(False, at, at + index + 1, part, name or None, cause)
    return ResumeReport(True, at, at + len(straight.steps))


def _cause_in_training(straight: _Trace, second: _Trace, resumed: Callable[[], _Trace]) -> str:
    if cause := straight.baseline.cause_in_training(second.baseline, straight.home):
        return cause
    if resumed().steps != second.steps:
        return (
            "Two resumes from one snapshot differ too. The likely cause is a kernel that is not "
            "deterministic (see torch.use_deterministic_algorithms), the clock, or an unseeded "
            "generator."
        )
    return (
        f"The likely cause is an object missing from {straight.home}, such as a counter, a "
        "scheduler or a cache."
    )
