"""The trial, and what its outcome suggests."""

import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import tensorstore_fmt as tsf
from loops.errors import Notice
from loops.resume_check import subjects
from loops.resume_check.subjects import Digests, Subject, opened
from loops.runtime.ranks import launched_size
from loops.runtime.rng import preserved, seed_from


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
    """Run a set-up for `steps` steps, resume it after step `at` (halfway), and compare the two.

    `build` is called for each run, and must make the model, optimizer and data anew, as a restart
    of the script would. It returns the arguments of `fit` as a dict, or for a loop written by hand
    a pair `(job, step)`: the dict that is checkpointed, and a function that trains on one batch.
    Snapshots go to a temporary directory, and the caller's generators are put back.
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

    state: Digests
    attributes: Digests
    steps: list[Digests]
    home: str

    @classmethod
    def of(cls, subject: Subject, count: int) -> "_Trace":
        state, attributes = subjects.of_state(subject), subjects.of_attributes(subject)
        steps = [subjects.of_step(subject, *step) for step in islice(subject.steps, count)]
        return cls(state, attributes, steps, subject.home)


def _check(build: Callable[[], Any], steps: int, at: int, directory: str) -> ResumeReport:
    with opened(build(), directory, None) as subject:
        taken = sum(1 for _ in islice(subject.steps, at))
        subject.save()
        with tsf.Checkpoints(directory, readonly=True) as checkpoints:
            snapshot = str(checkpoints.path(checkpoints.steps()[-1]))
        straight = _Trace.of(subject, steps - at)
    if not straight.steps:
        raise ValueError(f"The run ends after {taken} steps, so nothing follows step {at}.")

    def resumed() -> _Trace:
        # A new process would not find the generators where the first run left them.
        seed_from("check_resume")
        with (
            warnings.catch_warnings(action="ignore", category=Notice),
            opened(build(), directory, snapshot) as subject,
        ):
            return _Trace.of(subject, steps - at)

    try:
        second = resumed()
    except tsf.Mismatch as error:
        cause = f"build() does not make the same set-up twice; is a split unseeded? {error}"
        return ResumeReport(False, at, at + 1, "settings", None, cause)
    for index, expected in enumerate(straight.steps):
        got = second.steps[index] if index < len(second.steps) else {}
        if differences := _differing(expected, got):
            part, name = differences[0]
            # What was wrong from the moment of restoring comes before what it led to.
            if part != "batch" and (lost := _differing(straight.state, second.state)):
                part, name = lost[0]
                cause = _not_restored(part, straight.home)
            else:
                cause = _cause(part, straight, second, resumed)
            return ResumeReport(False, at, at + index + 1, part, name or None, cause)
    return ResumeReport(True, at, at + len(straight.steps))


def _differing(one: Digests, other: Digests) -> list[tuple[str, str]]:
    return [key for key in one | other if one.get(key) != other.get(key)]


def _not_restored(part: str, home: str) -> str:
    advice = {
        "generator": f"Put loops.RandomState() in {home}.",
        "buffer": "It is probably registered with persistent=False, and so not in the state dict.",
        "optimizer": "The optimizer's state_dict and load_state_dict probably lose or recast it.",
        "parameter": "It is probably missing from the model's state dict.",
    }
    return f"It is not restored. {advice[part]}"


def _cause(part: str, straight: _Trace, second: _Trace, resumed: Callable[[], _Trace]) -> str:
    kind = "loading" if part == "batch" else "training"
    paths = [path for of, path in _differing(straight.attributes, second.attributes) if of == kind]
    if part == "batch":
        # With workers, the main process's copy of a generator never moves.
        paths = paths or [path for of, path in straight.attributes if of == "owned"]
    lost = ", ".join(paths[:4]) + (", ..." if len(paths) > 4 else "")
    if part == "batch":
        return (
            "The data probably owns a generator or other state"
            + (f": {lost}. " if lost else ", or depends on the clock or on a changing file. ")
            + "Draw from the global generators of torch, numpy or random, which are seeded for "
            "each batch. A stream's state_dict must hold all that decides its next sample."
        )
    if lost:
        return (
            f"This was not restored: {lost}. The likely cause is an object missing from "
            f"{straight.home}. Put it there; an object of your own class needs state_dict and "
            "load_state_dict."
        )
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
