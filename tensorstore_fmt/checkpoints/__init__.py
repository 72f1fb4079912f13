"""A directory of checkpoints: one writer, retention, background saves and fall-back."""

from .manager import Checkpoints, file_of_step, resolve

__all__ = ["Checkpoints", "file_of_step", "resolve"]
