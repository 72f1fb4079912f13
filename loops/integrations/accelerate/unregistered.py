"""Naming the schedulers and weight averages of a script that no checkpoint holds.

They are not saved unasked, since the script may bring them up to date by itself after `load_state`,
as by stepping a scheduler again. That would then count twice.
"""

import inspect
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from loops.errors import notify
from loops.job.frames import values_in
from loops.runtime.libraries import is_scripts
from loops.runtime.reachable import children
from loops.state.objects import has_state
from tensorstore_fmt.internal import some

_AVERAGE = re.compile(
    r"(?<![a-z])[eE]ma(?![a-z])|(?<![A-Z])EMA(?![A-Z]{2})|MovingAverage|AveragedModel"
)
_DEPTH = 3
"""That reaches the schedulers inside a prepared `SequentialLR`."""


def report_unregistered(accelerator: Any) -> None:
    if names := sorted(_unregistered(accelerator)):
        notify(
            f"No checkpoint holds these variables of the script: {some(names)}. Unless it restores "
            "them by itself, a resume is not exact. Give them to register_for_checkpointing."
        )


def why_steps_prove_nothing(accelerator: Any) -> str | None:
    """A lost scheduler shows in the next steps' bits, but a lost average never does."""
    found = _unregistered(accelerator).items()
    names = sorted(name for name, one in found if not isinstance(one, LRScheduler))
    return f"no checkpoint holds the script's {some(names)}." if names else None


def _unregistered(accelerator: Any) -> dict[str, Any]:
    """Those among the variables of the script's functions that are running, by name."""
    found = {
        id(one): (name, one)
        for name, one in _variables()
        if _follows_training(accelerator, name, one)
    }
    held = _held_by(accelerator) if found else ()
    return dict(pair for address, pair in found.items() if address not in held)


def _follows_training(accelerator: Any, name: str, value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, LRScheduler):
        optimizers = (one for own in accelerator._optimizers for one in (own, own.optimizer))
        return any(vars(value).get("optimizer") is one for one in optimizers)
    # A script with a save hook mostly saves its average there.
    if accelerator._save_model_state_pre_hook or issubclass(kind, type):
        return False
    return bool(_AVERAGE.search(f"{name} {kind.__name__}")) and has_state(value)


def _variables() -> Iterator[tuple[str, Any]]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if is_scripts(SimpleNamespace(__module__=frame.f_globals.get("__name__"))):
            code = frame.f_code
            yield from values_in(
                frame, (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
            ).items()


def _held_by(accelerator: Any) -> set[int]:
    """The addresses of what is prepared or registered, and of what that refers to."""
    level = [layer for model in accelerator._models for layer in model.modules()]
    level += [*accelerator._schedulers, *accelerator._custom_objects]
    held = set(map(id, level))
    for _ in range(_DEPTH):
        new = {id(one): one for value in level for _, one in children(value) if id(one) not in held}
        level = list(new.values())
        held.update(new)
    return held
