"""The two kinds of set-up that can be checked."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

import tensorstore_fmt as tsf
from loops import events
from loops.data import ResumableLoader
from loops.run import Run
from loops.snapshots.evidence import Subject
from loops.snapshots.snapshotter import Snapshots


@dataclass(frozen=True)
class SetUp:
    """Something that steps and saves."""

    subject: Subject
    steps: Iterator[tuple[Any, Any]]
    """Takes a step, and gives its data and its loss."""
    save: Callable[[], None]


def opened(
    built: Any, directory: str, resume: str | None
) -> contextlib.AbstractContextManager[SetUp]:
    """What `build` returned, started afresh or from the snapshot at `resume`."""
    match built:
        case {"model": _, "optimizer": _, "train_loader": _}:
            return _fitted(dict(built), directory, resume)
        case (Mapping() as job, step) if callable(step):
            return _by_hand(dict(job), step, directory, resume)
    raise TypeError(
        "build() must return the arguments of fit as a dict, with model, optimizer, train_loader, "
        "loss and plan, or a pair (job, step) for a loop written by hand. It returned "
        + (
            f"a dict of {list(built)}."
            if isinstance(built, Mapping)
            else f"a {type(built).__name__}."
        )
    )


class _Trial(Run):
    _gives_verdicts = False


class _Enough(Exception):
    """Leaves a run without the snapshot that leaving it in good order would take."""


@contextlib.contextmanager
def _fitted(arguments: dict[str, Any], directory: str, resume: str | None) -> Iterator[SetUp]:
    batches: list[Any] = []

    def note_batches(event: events.Event) -> None:
        if isinstance(event, events.StepStarted):
            batches[:] = event.batches

    note_batches.observer = True  # type: ignore[attr-defined]
    given = arguments.get("snapshots")
    snapshots = replace(
        given if isinstance(given, Snapshots) else Snapshots(directory),
        directory=directory,
        resume=resume or "never",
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
    arguments |= {"snapshots": snapshots, "listeners": [note_batches, *listeners], "recover": None}
    with contextlib.suppress(_Enough), _Trial(**arguments) as run:
        steps = ((batches, event.loss) for event in run if isinstance(event, events.StepEnded))
        yield SetUp(run._entered().state.subject, steps, run.snapshot)
        raise _Enough


@contextlib.contextmanager
def _by_hand(
    job: dict[str, Any], step: Callable[[Any], Any], directory: str, resume: str | None
) -> Iterator[SetUp]:
    loader = next((part for part in job.values() if isinstance(part, ResumableLoader)), None)
    if loader is None:
        raise ValueError(
            f"The job holds {list(job)} and no ResumableLoader, so the position in the data is "
            "not saved. Add one, and the check takes its batches from it."
        )

    def steps() -> Iterator[tuple[Any, Any]]:
        while True:
            from_start, count = loader.position == 0, 0
            for batch in loader:
                count += 1
                yield batch, step(batch)
            if from_start and not count:
                return

    with loader, tsf.Checkpoints(directory) as checkpoints:
        if resume is not None:
            tsf.load_into(job, resume)
        subject = Subject(
            modules={name: part for name, part in job.items() if isinstance(part, nn.Module)},
            optimizers={name: part for name, part in job.items() if isinstance(part, Optimizer)},
            data=loader,
            code={"step": step},
            home="the job",
        )
        yield SetUp(subject, steps(), lambda: checkpoints.save(0, job))
