"""Where a run's snapshots go, when they are taken, and which one a start goes on from."""

import os
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

import tensorstore_fmt as tsf
from loops.errors import notify
from loops.runtime.digests import digest
from loops.runtime.ranks import RankGroup
from loops.snapshots.evidence import Subject
from loops.snapshots.parts import Parts, state_of
from loops.snapshots.self_check import SelfCheck
from loops.snapshots.settings import REFUSED_CHANGES
from tensorstore_fmt.internal import CheckFiles, Compress, checked_compress, without_credentials


@dataclass(frozen=True)
class Snapshots:
    """Snapshots are also taken at the end of a run, and on SIGTERM, SIGINT and SIGUSR1."""

    directory: str | os.PathLike[str]
    """A path or an fsspec URL."""
    _: KW_ONLY
    every_steps: int | None = 1000
    every_seconds: float | None = 600
    keep_last: int = 5
    """0 keeps all."""
    keep_every_hours: float | None = None
    keep_best: bool = False
    """Take a snapshot with each new best model, and keep the latest of those."""
    resume: str | os.PathLike[str] = "auto"
    """Also "never" (refuses a used directory), "must", or the path of a snapshot to go back to."""
    allow_changes: Collection[str] = ()
    """Go on in spite of a change to "config", "model", "data", "seed" or "vocabulary"."""
    skip_frozen: bool = False
    """Leave frozen parameters out, and check them by a fingerprint on resuming."""
    background: bool = True
    overlap: bool = True
    """Copy trained parameters and optimizer state during the next forward and backward pass."""
    compress: Compress = False
    """True for the fast codec, or "small" for one that is about 1% smaller and far slower."""
    incremental: bool = False
    check_after_signal: bool = False
    """After a signal's snapshot, take two more steps, so that the resume has some to compare."""

    def __post_init__(self) -> None:
        checked_compress(self.compress)
        steps, seconds = self.every_steps, self.every_seconds
        if steps is not None and (not isinstance(steps, int) or steps < 1):
            raise ValueError(f"Snapshots: every_steps is {steps!r}; give 1 or more, or None.")
        if seconds is not None and not seconds >= 0:
            raise ValueError(f"Snapshots: every_seconds is {seconds!r}; give 0 or more, or None.")
        if not isinstance(self.resume, str | os.PathLike):
            raise TypeError(
                f"Snapshots: resume is {self.resume!r}; give 'auto', 'never', 'must' or a path."
            )
        if isinstance(self.allow_changes, str):
            object.__setattr__(self, "allow_changes", (self.allow_changes,))
        if unknown := set(self.allow_changes) - set(REFUSED_CHANGES):
            raise ValueError(
                f"Snapshots: allow_changes has {sorted(unknown)}; "
                f"the choices are {', '.join(REFUSED_CHANGES)}."
            )


class Snapshotter:
    """Takes a trainer's snapshots, and holds their directory between `open` and `close`."""

    def __init__(self, options: Snapshots, ranks: RankGroup, subject: Subject) -> None:
        self.options, self.ranks, self.subject = options, ranks, subject
        self.directory = without_credentials(os.fspath(options.directory))
        if ranks.max(self.directory != ranks.broadcast(self.directory))[0]:
            raise ValueError(
                "The ranks were given different snapshot directories. They train one model, and "
                "need one directory that all of them can reach."
            )
        self.checkpoints: Any = None
        files = CheckFiles(options.directory, background=options.background)
        self.check = SelfCheck(files, ranks, subject)
        self._trial: list[tuple[torch.Tensor, int]] = []
        self.left_alone: dict[int, torch.Tensor] = {}
        """By id, the parameters that a forward and backward pass has been seen not to change."""
        self.overlaps = options.overlap
        """Whether a copy may go on during the next forward and backward pass."""
        self.dropped = False
        """The latest snapshot was dropped, because a tensor changed while it was being copied."""
        self._copying = False
        self._saved_step = self._best_step = -1
        self._saved_at = time.monotonic()

    def open(self, **more: Any) -> None:
        """`more` has further options for the directory."""
        options = self.options
        kind: Any = tsf.Checkpoints
        if self.ranks.distributed:
            from tensorstore_fmt.distributed import ShardedCheckpoints

            kind = ShardedCheckpoints
        self.checkpoints = kind(
            options.directory,
            keep_last=options.keep_last,
            keep_every_hours=options.keep_every_hours,
            compress=options.compress,
            incremental=options.incremental,
            **more,
        )

    def close(self, *error: Any) -> None:
        """After an error, this does not wait long for ranks that know nothing of it."""
        checkpoints, self.checkpoints, self._copying = self.checkpoints, None, False
        try:
            self.check.wait()
        finally:
            if checkpoints is not None:
                checkpoints.__exit__(*error)

    def resume(self, restore: Callable[[tsf.File], int]) -> str | None:
        """Call `restore` on the snapshot that the options ask for, and give its path."""
        resume = self.options.resume
        if resume == "never" and self.checkpoints.steps():
            raise FileExistsError(
                f"{self.directory} holds snapshots of an earlier run, and resume is 'never'. "
                "Use another directory."
            )
        if resume not in ("auto", "never", "must"):
            self.checkpoints.rewind(resume)
        path = self.restore_newest(restore)
        if path is None and resume == "must":
            raise FileNotFoundError(f"{self.directory} holds no snapshot, and resume is 'must'.")
        return path

    def restore_newest(self, restore: Callable[[tsf.File], int]) -> str | None:
        """`restore` gives the step that it restored. It is called again if it meets damage."""
        self.wait()
        found = self.checkpoints.read(lambda file: (restore(file), str(file.path)))
        self._saved_step, path = found or (0, None)
        self._saved_at = time.monotonic()
        return path

    def newest_path(self) -> str | None:
        self.wait()
        path: str | None = self.checkpoints.read(lambda file: str(file.path))
        return path

    def is_late(self) -> bool:
        """Whether this rank's clock asks for a snapshot. The ranks must agree before they act."""
        seconds = self.options.every_seconds
        return self.dropped or (
            seconds is not None and time.monotonic() - self._saved_at >= seconds
        )

    def due(self, step: int, *, is_best: bool, late: bool) -> str | None:
        """Why a snapshot is due at this step, if one is."""
        if is_best and self.options.keep_best and step != self._best_step:
            return "best"
        every = self.options.every_steps
        if every and step % every == 0 and step != self._saved_step:
            return "steps"
        return "seconds" if late else None

    def save(
        self,
        step: int,
        parts: Parts,
        *,
        best: bool,
        background: bool,
        overlap: Iterable[Any] = (),
        metadata: dict[str, str] | None = None,
    ) -> None:
        """`overlap` has the tensors that will stay unchanged until `wait_for_copy`."""
        self.wait_for_copy()
        late = list(overlap) if background and self.overlaps else []
        self.check.begin(step)
        tree, tag = state_of(parts, self.ranks), "best" if best else None
        self.checkpoints.save(
            step, tree, background=background, tag=tag, overlap=late, metadata=metadata
        )
        self._copying, self.dropped = bool(late), False
        self._saved_step, self._saved_at = step, time.monotonic()
        if best:
            self._best_step = step

    def try_overlap(self, parameters: Iterable[torch.Tensor]) -> None:
        """Find out which of these stay as they are until `wait_for_copy`, by their checksums."""
        if self.options.background and self.overlaps:
            self._trial = [(parameter, digest(parameter)) for parameter in parameters]

    def differing_replicas(self) -> frozenset[tuple[Any, ...]]:
        """The paths at which the ranks' tensors have differed in a snapshot."""
        return self.checkpoints.differing_replicas if self.ranks.size > 1 else frozenset()

    def wait_for_copy(self) -> None:
        """Call this before anything changes a tensor that was given as `overlap`."""
        if self._trial:
            trial, self._trial = self._trial, []
            self.left_alone = {id(one): one for one, before in trial if digest(one) == before}
        if not self._copying:
            return
        self._copying = False
        if not self.checkpoints.wait_for_copy():
            self.overlaps, self.dropped = False, True
            notify(
                f"The forward pass changed a parameter while the snapshot of step "
                f"{self._saved_step} was being copied, so that snapshot was dropped. Later ones "
                "are copied before training goes on."
            )

    def wait(self) -> None:
        """Wait until the latest snapshot is on disk, and raise its error if it failed."""
        self.wait_for_copy()
        self.checkpoints.wait()
