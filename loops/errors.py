"""What a run raises, and how it tells the user of something that does not stop it."""

import sys
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import tensorstore_fmt as tsf

__all__ = ["Diverged", "Notice", "SettingsChanged"]


class Diverged(ArithmeticError):
    """The loss or the weights are NaN or infinite. No snapshot holds that state.

    A run replays its steps to find where the first such value arose. What it cannot find is None.
    """

    step: int | None = None
    """The step, counted from 1."""
    module: str | None = None
    """The module's name in the model, which is "" for the model itself."""
    samples: list[int] | None = None
    """The dataset's indices of the samples that gave it, or else of the whole batch."""
    _is_on_all_ranks = False


def diverged(message: str, step: int) -> Diverged:
    """For a value that is not finite, which all ranks have seen at the same point."""
    error = Diverged(message)
    error.step, error._is_on_all_ranks = step, True
    return error


class SettingsChanged(tsf.Mismatch):
    """The snapshot was made with other settings, and the run cannot go on from it."""


class Notice(UserWarning):
    """Something about the run that the user should know, such as a loss of exactness."""


def notify(message: str, *, of_this_rank: bool = False) -> None:
    """Warn on rank 0, or on any rank if the others may know nothing of the matter."""
    if (rank := _rank()) and not of_this_rank:
        return
    message = f"On rank {rank}: {message}" if rank else message
    with _above_progress_bars():
        # Without a registry, Python does not hide a notice that an earlier run has given.
        warnings.warn_explicit(message, Notice, filename="loops", lineno=0, module="loops")


def say(message: str) -> None:
    """Print a line on rank 0's standard error."""
    if not _rank():
        with _above_progress_bars():
            print(message, file=sys.stderr)


def _rank() -> int:
    distributed: Any = sys.modules.get("torch.distributed")
    joined = distributed is not None and distributed.is_available() and distributed.is_initialized()
    return int(distributed.get_rank()) if joined else 0


def _above_progress_bars() -> AbstractContextManager[Any]:
    bars: Any = getattr(sys.modules.get("tqdm"), "tqdm", None)
    # Forked processes share tqdm's lock, and one that is killed with it blocks the others for good.
    is_drawing = getattr(bars, "_instances", None)
    return bars.external_write_mode(file=sys.stderr) if is_drawing else nullcontext()
