"""What a run raises, and how it tells the user of something that does not stop it."""

import sys
import warnings

import tensorstore_fmt as tsf

__all__ = ["Diverged", "Notice", "SettingsChanged"]


class Diverged(ArithmeticError):
    """The loss or the weights are NaN or infinite. No snapshot holds that state."""


class SettingsChanged(tsf.Mismatch):
    """The snapshot was made with other settings, and the run cannot go on from it."""


class Notice(UserWarning):
    """Something about the run that the user should know, such as a loss of exactness."""


def notify(message: str, *, of_this_rank: bool = False) -> None:
    """Warn on rank 0, or on any rank if the others may know nothing of the matter."""
    distributed = sys.modules.get("torch.distributed")
    joined = distributed is not None and distributed.is_available() and distributed.is_initialized()
    if joined and (rank := distributed.get_rank()):  # type: ignore[union-attr]
        if not of_this_rank:
            return
        message = f"On rank {rank}: {message}"
    # Without a registry, Python does not hide a notice that an earlier run in this process gave.
    warnings.warn_explicit(message, Notice, filename="loops", lineno=0, module="loops")
