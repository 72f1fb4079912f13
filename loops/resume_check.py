"""Trying a set-up for a few steps, straight and interrupted, to see whether it resumes exactly."""

import contextlib
import tempfile
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from torch import nn
from torch.optim import Optimizer

import tensorstore_fmt as tsf
from loops import events
from loops.data import ResumableLoader
from loops.errors import Notice
from loops.run import Run
from loops.runtime.ranks import RankGroup, launched_size
from loops.runtime.rng import preserved, seed_from
from loops.snapshots.options import Snapshots
from loops.state.found import FoundState
from loops.state.objects import UserObjects
from loops.verdict.compare import Verdict
from loops.verdict.restored import Digests, Restored, of_state, packed, unpacked
from loops.verdict.self_check import SelfCheck
from tensorstore_fmt.internal import RunDirectory


@dataclass(frozen=True)
class ResumeReport:
    """True if the resumed run was exact. As a string, it says what was found."""

    exact: bool
    interrupted_after: int
    step: int
    """The first step that differs, counted from 1. If none does, the last that was compared."""
    part: str | None = None
    """One of "settings", "batch", "generator", "attribute", "buffer", "loss", "optimizer" and
    "parameter"."""
    name: str | None = None
    """Which generator, attribute, buffer, optimizer state or parameter."""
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


def _check(build: Callable[[], Any], steps: int, at: int, directory: str) -> ResumeReport:
    with _opened(build(), directory) as trial:
        taken = sum(1 for _ in islice(trial.steps, at))
        trial.check.be_thorough(steps - at)
        trial.save()
        if not (count := sum(1 for _ in islice(trial.steps, steps - at))):
            raise ValueError(f"The run ends after {taken} steps, so nothing follows step {at}.")

    def resume() -> tuple[Verdict, Digests]:
        # A new process would not find the generators where the first run left them.
        seed_from("check_resume")
        with (
            warnings.catch_warnings(action="ignore", category=Notice),
            _opened(build(), directory) as trial,
        ):
            trial.check.be_thorough(count)
            deque(islice(trial.steps, count), maxlen=0)
            trial.check.conclude()
            assert trial.check.verdict is not None
            return trial.check.verdict, of_state(trial.objects, whole=True)

    try:
        verdict, ending = resume()
    except tsf.Mismatch as error:
        verdict = Verdict(None, at, cause=str(error))
    if verdict.verified is None:
        cause = f"build() does not make the same set-up twice; is a split unseeded? {verdict.cause}"
        return ResumeReport(False, at, at + 1, "settings", None, cause)
    if verdict.verified:
        return ResumeReport(True, at, at + count)
    cause = verdict.cause
    if not verdict.evidence and verdict.part != "batch" and resume()[1] != ending:
        cause = (
            "Two resumes from one snapshot differ too. The likely cause is a kernel that is not "
            "deterministic (see torch.use_deterministic_algorithms), the clock, or an unseeded "
            "generator."
        )
    step = at + (verdict.step or 0) - verdict.resumed_at
    return ResumeReport(False, at, step, verdict.part, verdict.name, cause)


@dataclass(frozen=True)
class _Trial:
    """A set-up that has been started, or resumed if its directory has a snapshot."""

    objects: UserObjects
    check: SelfCheck
    steps: Iterator[object]
    save: Callable[[], None]


def _opened(built: Any, directory: str) -> contextlib.AbstractContextManager[_Trial]:
    match built:
        case {"model": _, "optimizer": _, "train_loader": _}:
            return _fitted(dict(built), directory)
        case (Mapping() as job, step) if callable(step):
            return _by_hand(dict(job), step, directory)
    raise TypeError(
        "build() must return the arguments of fit as a dict, with model, optimizer, train_loader, "
        "loss and plan, or a pair (job, step) for a loop written by hand. It returned "
        + (
            f"a dict of {list(built)}."
            if isinstance(built, Mapping)
            else f"a {type(built).__name__}."
        )
    )


class _Enough(Exception):
    """Leaves a run without the snapshot that leaving it in good order would take."""


@contextlib.contextmanager
def _fitted(arguments: dict[str, Any], directory: str) -> Iterator[_Trial]:
    given = arguments.get("snapshots")
    snapshots = replace(
        given if isinstance(given, Snapshots) else Snapshots(directory),
        directory=directory,
        resume="auto",
        every_steps=None,
        every_seconds=None,
        keep_best=False,
        start_from=None,
        keep_weights_every=None,
    )
    # Observers change nothing, and would write the trial into the user's logs.
    listeners = [
        one for one in arguments.get("listeners") or () if not getattr(one, "observer", False)
    ]
    arguments |= {"snapshots": snapshots, "listeners": listeners, "recover": None}
    with contextlib.suppress(_Enough), Run(**arguments) as run:
        trainer = run._entered()
        assert trainer.snapshotter is not None
        steps = (event for event in run if isinstance(event, events.StepEnded))
        yield _Trial(trainer.state.objects, trainer.snapshotter.check, steps, run.snapshot)
        raise _Enough


@contextlib.contextmanager
def _by_hand(job: dict[str, Any], step: Callable[[Any], Any], directory: str) -> Iterator[_Trial]:
    loader = next((part for part in job.values() if isinstance(part, ResumableLoader)), None)
    if loader is None:
        raise ValueError(
            f"The job holds {list(job)} and no ResumableLoader, so the position in the data is "
            "not saved. Add one, and the check takes its batches from it."
        )
    objects = UserObjects(
        modules={name: part for name, part in job.items() if isinstance(part, nn.Module)},
        optimizers={name: part for name, part in job.items() if isinstance(part, Optimizer)},
        data=loader,
        code={"step": step},
        where_to_save="the job",
        saved=[job],
    )
    found = FoundState(saves=False)
    found.watch(objects)
    check = SelfCheck(lambda: objects, ranks_alike=False)

    def steps() -> Iterator[object]:
        while True:
            from_start, count = loader.position == 0, 0
            for batch in loader:
                count += 1
                check.before_batch(batch)
                check.add_loss(step(batch))
                check.after_step(None)
                yield None
            if from_start and not count:
                return

    def save() -> None:
        found.records()
        digests = packed(of_state(objects, whole=False) | dict(found.digests()))
        run.save(0, {"job": job, "check": check.label_for(0), "digests": digests})

    def load(file: tsf.File) -> None:
        file.load_into(job, "job")
        check.resumed(0, file.load("check"), None)
        check.restored = Restored.of(unpacked(file.load("digests")), objects, found)

    with loader, RunDirectory(directory) as run:
        check.attach(run, RankGroup())
        run.read(load)
        yield _Trial(objects, check, steps(), save)
