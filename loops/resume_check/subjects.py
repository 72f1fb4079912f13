"""The two kinds of set-up that can be checked, and digests for comparing two runs of one."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

import tensorstore_fmt as tsf
from loops import events
from loops.data import ResumableLoader
from loops.data.source import owned_generators
from loops.run import Run
from loops.runtime.reachable import reachable
from loops.runtime.rng import GLOBAL_GENERATORS, RandomState
from loops.snapshots.snapshotter import Snapshots
from tensorstore_fmt.internal import generator_state, is_generator


@dataclass(frozen=True)
class Subject:
    """A set-up, as something that steps and saves."""

    steps: Iterator[tuple[Any, Any]]
    """Takes a step, and gives its data and its loss."""
    save: Callable[[], None]
    modules: Mapping[str, nn.Module]
    optimizers: Mapping[str, Optimizer]
    data: Any
    code: Mapping[str, Any]
    """Whatever else may have state."""
    home: str
    """Where the user puts an object to have it saved."""


def opened(
    built: Any, directory: str, resume: str | None
) -> contextlib.AbstractContextManager[Subject]:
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


class _Enough(Exception):
    """Leaves a run without the snapshot that leaving it in good order would take."""


@contextlib.contextmanager
def _fitted(arguments: dict[str, Any], directory: str, resume: str | None) -> Iterator[Subject]:
    batches: list[Any] = []

    def note_batches(event: events.Event) -> None:
        if isinstance(event, events.StepStarted):
            batches[:] = event.batches

    given = arguments.get("snapshots")
    snapshots = replace(
        given if isinstance(given, Snapshots) else Snapshots(directory),
        directory=directory,
        resume=resume or "never",
        every_steps=None,
        every_seconds=None,
        keep_best=False,
    )
    # Observers change nothing, and would write the trial into the user's logs.
    listeners = [
        one for one in arguments.get("listeners") or () if not getattr(one, "observer", False)
    ]
    arguments |= {"snapshots": snapshots, "listeners": [note_batches, *listeners], "recover": None}
    optimizer = arguments["optimizer"]
    with contextlib.suppress(_Enough), Run(**arguments) as run:
        yield Subject(
            steps=((batches, event.loss) for event in run if isinstance(event, events.StepEnded)),
            save=run.snapshot,
            modules={"model": run.model},
            optimizers=optimizer if isinstance(optimizer, Mapping) else {"optimizer": optimizer},
            data=run.train_loader,
            code={
                name: listeners if name == "listeners" else arguments.get(name)
                for name in ("loss", "step", "gradients", "extras", "listeners", "plan")
            },
            home="extras=",
        )
        raise _Enough


@contextlib.contextmanager
def _by_hand(
    job: dict[str, Any], step: Callable[[Any], Any], directory: str, resume: str | None
) -> Iterator[Subject]:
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
        yield Subject(
            steps=steps(),
            save=lambda: checkpoints.save(0, job),
            modules={name: part for name, part in job.items() if isinstance(part, nn.Module)},
            optimizers={name: part for name, part in job.items() if isinstance(part, Optimizer)},
            data=loader,
            code={"step": step},
            home="the job",
        )


Digests = dict[tuple[str, str], int]
"""By part and name, in the order in which a difference would spread through a step."""


def of_step(subject: Subject, batch: Any, loss: Any) -> Digests:
    state = of_state(subject)
    generators = {key: value for key, value in state.items() if key[0] == "generator"}
    return {("batch", ""): digest(batch), **generators, ("loss", ""): digest(loss), **state}


def of_state(subject: Subject) -> Digests:
    found = {("generator", name): state for name, state in RandomState().state_dict().items()}
    names: dict[torch.Tensor, str] = {}
    for root, module in subject.modules.items():
        found |= {("buffer", name): buffer for name, buffer in module.named_buffers(root)}
        names |= {parameter: name for name, parameter in module.named_parameters(root)}
    for root, optimizer in subject.optimizers.items():
        for index, group in enumerate(optimizer.param_groups):
            for key in sorted(group.keys() - {"params", "param_names"}):
                found["optimizer", f"{root}.param_groups[{index}][{key!r}]"] = group[key]
            for parameter in group["params"]:
                if state := optimizer.state.get(parameter):
                    found["optimizer", f"{root}.state[{names.get(parameter, '')}]"] = state
    found |= {("parameter", name): parameter for parameter, name in names.items()}
    return {key: digest(value) for key, value in found.items()}


def of_attributes(subject: Subject) -> Digests:
    """Everything that the user's objects hold, whether or not it is saved.

    The parts are "loading", "training", and "owned" for the paths of the data's own generators.
    """
    data = subject.data.data if isinstance(subject.data, ResumableLoader) else subject.data
    loading = {"data": data}
    if isinstance(data, DataLoader):
        loading = {"dataset": data.dataset, "collate_fn": data.collate_fn}
    skip = [*GLOBAL_GENERATORS, subject.data]
    training = {**subject.modules, **subject.optimizers, **subject.code}
    found: Digests = {}
    for part, roots in (("loading", loading), ("training", training)):
        for name, root in roots.items():
            others = [other for other in (*skip, *subject.modules.values()) if other is not root]
            # A dataset's arrays can be larger than memory, and are not what has state.
            found |= {
                (part, path): digest(value)
                for path, value in reachable(root, name, others)
                if part == "training" or getattr(value, "nbytes", 0) < 1 << 20
            }
    for name, root in loading.items():
        found |= {("owned", path): 0 for path in owned_generators(root, name)}
    return found


def digest(value: Any) -> int:
    hasher = xxhash.xxh3_64()
    for piece in _pieces(value):
        hasher.update(piece)
    return hasher.intdigest()


def _pieces(value: Any) -> Iterator[Any]:
    match value:
        case torch.Tensor():
            dense = value.detach().to_dense().cpu().resolve_conj().resolve_neg()
            yield f"{value.dtype}{value.shape}".encode()
            if dense.numel():
                # One element counts as contiguous whatever its stride, which a view refuses.
                flat = dense.contiguous().as_strided((dense.numel(),), (1,))
                yield flat.view(torch.uint8).numpy()
        case np.ndarray():
            yield from _pieces(value.tolist()) if value.dtype == object else [value.tobytes()]
        case str() | bytes() | int() | float() | complex() | np.generic() | None:
            yield repr(value).encode()
        case Mapping():
            yield from _pieces(sorted(value.items(), key=lambda item: repr(item[0])))
        case list() | tuple():
            yield b"[%d" % len(value)
            for item in value:
                yield from _pieces(item)
        case random.SystemRandom():
            yield value.randbytes(8)
        case _ if is_generator(value):
            yield from _pieces(generator_state(value))
        case _:
            yield from _pieces([part for _, part in reachable(value, "")])
