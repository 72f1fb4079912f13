"""Where a run's snapshots go, when they are taken, and which one a start goes on from."""

import os
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import KW_ONLY, asdict, dataclass
from functools import partial
from typing import Any

import torch

import tensorstore_fmt as tsf
from loops.errors import notify
from loops.runtime.digests import digest
from loops.runtime.ranks import RankGroup
from loops.snapshots.branching import file_at, find_origin
from loops.snapshots.evidence import Subject
from loops.snapshots.parts import Part, Parts, state_of
from loops.snapshots.self_check import SelfCheck
from loops.snapshots.settings import REFUSED_CHANGES
from tensorstore_fmt.internal import (
    CheckFiles,
    Compress,
    Origin,
    abandon_weights_after,
    checked_compress,
    holds,
    is_dtensor,
    keep_weights,
    locate,
    map_leaves,
    pin_steps,
    read_on_all,
    read_origins,
    wait_for_weights,
    without_credentials,
)

_RESUMES = ("auto", "never", "must")


@dataclass(frozen=True)
class Snapshots:
    """Where and when a run saves. It also saves at its end, and on SIGTERM, SIGINT and SIGUSR1.

    Args:
        directory: A path or an fsspec URL.
        every_steps, every_seconds: The checkpoint interval. None turns either off.
        keep_last: Retention: how many of the newest snapshots to keep. 0 keeps all.
        keep_every_hours: Also keep the first snapshot of each such period, for good.
        keep_best: Also save whenever the model is among the so many best, and keep those snapshots.
            True is 1.
        resume: "auto" resumes if it can. "never" refuses a used directory, and "must" an empty one.
            The path of a snapshot goes back to it, at every start that is given it.
        allow_changes: The settings that may differ on resume, although they are otherwise refused:
            "config", "model", "data", "seed" or "vocabulary".
        skip_frozen: Leave frozen parameters out, as for LoRA. Load them before `fit` at every
            start, since a fingerprint checks them.
        background: Write asynchronously, from a copy in host memory.
        overlap: Make that copy during the next forward and backward pass.
        compress: Lossless compression. True uses the fast codec, and "small" one that is about 1%
            smaller and far slower.
        incremental: Write a tensor's content once, for as long as it is unchanged.
        check_after_signal: After a signal's snapshot, take two more steps, so that the resume has
            some to compare.
        start_from: A snapshot, such as "runs/a@2000", to branch off from or to roll back to. It
            applies once.
        keep_weights_every: Also keep the model alone after every so many steps, for good, mostly as
            differences.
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
    compress: Compress = False
    incremental: bool = False
    check_after_signal: bool = False
    start_from: str | os.PathLike[str] | None = None
    keep_weights_every: int | None = None

    def __post_init__(self) -> None:
        checked_compress(self.compress)
        for name in ("every_steps", "keep_weights_every"):
            steps = getattr(self, name)
            if steps is not None and (not isinstance(steps, int) or steps < 1):
                raise ValueError(f"Snapshots: {name} is {steps!r}; give 1 or more, or None.")
        if not (isinstance(self.keep_best, int | None) and (self.keep_best or 0) >= 0):
            raise ValueError(f"Snapshots: keep_best is {self.keep_best!r}; give a count, or True.")
        if not isinstance(self.start_from, str | os.PathLike | None):
            raise TypeError(f"Snapshots: start_from is {self.start_from!r}; give 'RUN@STEP'.")
        if self.start_from is not None and self.resume not in _RESUMES:
            raise ValueError("Snapshots takes start_from or a path as resume, and not both.")
        seconds = self.every_seconds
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
        self.origins: tuple[Origin, ...] = ()
        self.is_branching = False
        """The run was restored from `start_from`, and has no snapshot of its own yet."""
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
        if (start := self.options.start_from) is not None:
            origin = find_origin(start, self.checkpoints, self.directory, self.ranks)
            if origin is not None:
                return self._branch(start, origin, restore)
        if resume not in _RESUMES:
            self._go_back(resume)
        path = self.restore_newest(restore)
        if resume not in _RESUMES:
            self.abandon_later_weights()
        if path is None and resume == "must":
            raise FileNotFoundError(f"{self.directory} holds no snapshot, and resume is 'must'.")
        return path

    def _go_back(self, path: str | os.PathLike[str]) -> None:
        try:
            self.checkpoints.rewind(path)
        except tsf.Mismatch as error:
            raise tsf.Mismatch(
                f"{error} To branch off from another run, give start_from=."
            ) from None
        notify(
            "Snapshots(resume=PATH) goes back to that snapshot at every start, also after a "
            "preemption. To go back once, give start_from= in its place, or run `tsf rewind`."
        )

    def _branch(
        self, start: str | os.PathLike[str], origin: Origin, restore: Callable[[tsf.File], int]
    ) -> str:
        self.is_branching = True
        location = file_at(start, origin)
        read = partial(self._restored, restore)
        self._saved_step, path = read_on_all(self.checkpoints, read, *locate(location))
        self.origins, self._saved_at = (*self.origins, origin), time.monotonic()
        if self.ranks.broadcast(holds(self.checkpoints, location)):
            self.checkpoints.rewind(location)
            self.abandon_later_weights()
        return path

    def _restored(self, restore: Callable[[tsf.File], int], file: tsf.File) -> tuple[int, str]:
        step = restore(file)
        # A recovery may go back before the snapshot that first recorded them.
        self.origins = self.origins or read_origins(file.lazy(), file.path)
        return step, str(file.path)

    def restore_before(self, step: int, restore: Callable[[tsf.File], int]) -> str | None:
        """Go back to the last snapshot before this step, or else to the oldest that there is."""
        self.wait()
        if steps := self.checkpoints.steps():
            self.checkpoints.rewind(max((one for one in steps if one < step), default=steps[0]))
        return self.restore_newest(restore)

    def abandon_later_weights(self, step: int | None = None) -> None:
        """The run will not repeat the steps after this one, or after the one just restored."""
        abandon_weights_after(self.checkpoints, self._saved_step if step is None else step)

    def restore_newest(self, restore: Callable[[tsf.File], int]) -> str | None:
        """`restore` gives the step that it restored. It is called again if it meets damage."""
        self.wait()
        found = self.checkpoints.read(partial(self._restored, restore))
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
        is_due = seconds is not None and time.monotonic() - self._saved_at >= seconds
        return is_due or self.dropped or self.is_branching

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
        if self.origins:
            parts = {**parts, "origins": Part(lambda: list(map(asdict, self.origins)))}
        tree, tag = state_of(parts, self.ranks), "best" if best else None
        self.checkpoints.save(
            step, tree, background=background, tag=tag, overlap=late, metadata=metadata
        )
        self._copying, self.dropped, self.is_branching = bool(late), False, False
        self._saved_step, self._saved_at = step, time.monotonic()
        if best:
            self._best_step = step

    def pin(self, steps: Iterable[int]) -> None:
        """From the next snapshot on, those that were taken as best at these steps are kept."""
        pin_steps(self.checkpoints, steps)

    def keep_weights(
        self, steps: range, parts: Callable[[], Parts], metadata: dict[str, str] | None = None
    ) -> None:
        """Keep the model, if one of the steps that have just been taken asks for that."""
        every = self.options.keep_weights_every
        if every and any(step % every == 0 for step in steps):
            found = parts()
            tree = {name: found[name].state_dict() for name in ("loop", "model")}
            if self.ranks.distributed:
                tree["model"] = _gathered(tree["model"], keeps=self.ranks.rank == 0)
            whole = Part(lambda: tree)
            keep_weights(self.checkpoints, steps[-1], whole, metadata, self.options.background)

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
        wait_for_weights(self.checkpoints)


def _gathered(model: Any, *, keeps: bool) -> Any:
    """With each sharded tensor whole, in the host's memory. All ranks must call this together."""
    whole: dict[int, Any] = {}

    def gather(value: Any) -> Any:
        if not is_dtensor(value):
            return value
        if id(value) not in whole:
            tensor = value.detach().full_tensor()
            whole[id(value)] = tensor.cpu() if keeps else None
        return whole[id(value)]

    return map_leaves(model, gather)
