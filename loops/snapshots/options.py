"""Where and when a run saves, as the user asks for it."""

import os
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from loops.snapshots.identity import REFUSED_CHANGES
from tensorstore_fmt.internal import check

RESUMES = ("auto", "never", "must")


@dataclass(frozen=True)
class Snapshots:
    """Where and when a run saves. It also saves at its end, and on a stop signal.

    Args:
        directory: A path or an fsspec URL.
        every_steps, every_seconds: The checkpoint interval. None turns either off.
        keep_last: Retention: how many of the newest snapshots to keep. 0 keeps all.
        keep_every_hours: Also keep the first snapshot of each such period, for good.
        keep_best: Also save whenever the model is among the so many best, and keep those snapshots.
            True is 1.
        resume: "auto" resumes if it can. "never" refuses a used directory, and "must" an empty one.
            The path of one of the run's snapshots goes back to it, once.
        allow_changes: The settings that may differ on resume, although they are otherwise refused:
            "config", "model", "data", "seed", "vocabulary" or "code".
        skip_frozen: Leave frozen parameters out, as for LoRA. Load them before `fit` at every
            start, since a fingerprint checks them.
        background: Write asynchronously, from a copy in host memory, where there is room for one.
        overlap: From a CUDA device, make that copy during the next forward and backward pass.
        compress: Lossless compression. True uses the fast codec, and "small" one that is about 1%
            smaller and far slower.
        incremental: Write a tensor's content once, for as long as it is unchanged.
        check_after_signal: After a signal's snapshot, take two more steps, so that the resume has
            some to compare.
        start_from: A snapshot, such as "runs/a@2000", to branch off from or to roll back to. It
            applies once.
        keep_weights_every: Also keep the model alone after every so many steps, for good, mostly as
            differences.
        leave_out: Patterns for found state that is not to be saved, such as "loss.cache". The first
            snapshot prints the paths of what it has found.
    """

    directory: str | os.PathLike[str]
    _: KW_ONLY
    every_steps: int | None = 1000
    every_seconds: float | None = 600
    keep_last: int = 5
    keep_every_hours: float | None = None
    keep_best: int = False
    resume: str | os.PathLike[str] = "auto"
    allow_changes: Collection[str] = ()
    skip_frozen: bool = False
    background: bool = True
    overlap: bool = True
    compress: bool | Literal["small"] = False
    incremental: bool = False
    check_after_signal: bool = False
    start_from: str | os.PathLike[str] | None = None
    keep_weights_every: int | None = None
    leave_out: Collection[str] = ()

    def __post_init__(self) -> None:
        check(None, compress=self.compress)
        for name in ("every_steps", "keep_weights_every"):
            steps = getattr(self, name)
            if steps is not None and (not isinstance(steps, int) or steps < 1):
                raise ValueError(f"Snapshots: {name} is {steps!r}; give 1 or more, or None.")
        if not (isinstance(self.keep_best, int | None) and (self.keep_best or 0) >= 0):
            raise ValueError(f"Snapshots: keep_best is {self.keep_best!r}; give a count, or True.")
        if not isinstance(self.start_from, str | os.PathLike | None):
            raise TypeError(f"Snapshots: start_from is {self.start_from!r}; give 'RUN@STEP'.")
        if self.start_from is not None and self.resume not in RESUMES:
            raise ValueError("Snapshots takes start_from or a path as resume, and not both.")
        seconds = self.every_seconds
        if seconds is not None and not seconds >= 0:
            raise ValueError(f"Snapshots: every_seconds is {seconds!r}; give 0 or more, or None.")
        if not isinstance(self.resume, str | os.PathLike):
            raise TypeError(
                f"Snapshots: resume is {self.resume!r}; give 'auto', 'never', 'must' or a path."
            )
        for name in ("allow_changes", "leave_out"):
            if isinstance(given := getattr(self, name), str):
                object.__setattr__(self, name, (given,))
        if not isinstance(self.leave_out, Collection) or set(map(type, self.leave_out)) - {str}:
            raise TypeError(f"Snapshots: leave_out is {self.leave_out!r}; give a list of patterns.")
        if unknown := set(self.allow_changes) - set(REFUSED_CHANGES):
            raise ValueError(
                f"Snapshots: allow_changes has {sorted(unknown)}; "
                f"the choices are {', '.join(REFUSED_CHANGES)}."
            )


def as_options(given: str | os.PathLike[str] | Snapshots | None) -> Snapshots | None:
    """What a `snapshots=` argument means."""
    if not isinstance(given, str | os.PathLike | Snapshots | None):
        kind = type(given).__name__
        raise TypeError(f"snapshots must be a directory or loops.Snapshots, not {kind}.")
    return given if isinstance(given, Snapshots | None) else Snapshots(given)


def used_directory(name: str) -> FileExistsError:
    return FileExistsError(
        f"{name} holds snapshots of an earlier run, and resume is 'never'. Use another directory."
    )
