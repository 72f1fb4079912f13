"""A directory of checkpoints: one writer, retention, background saves and fall-back."""

from .manager import Checkpoints

__all__ = ["Checkpoints"]
