"""Built-in listeners. A listener is any callable that takes one of `loops.events`.

Those that only watch have `observer = True`, so that a run calls them on rank 0 alone.
"""

import sys

from loops.events import Listener
from loops.listeners.console import LogLines
from loops.listeners.divergence import DivergenceCheck
from loops.listeners.progress import ProgressBar, is_terminal
from loops.listeners.scalars import CSV, Scalars
from loops.listeners.tensorboard import TensorBoard
from loops.listeners.timing import Memory, Profiler, Timing

__all__ = [
    "CSV",
    "DivergenceCheck",
    "LogLines",
    "Memory",
    "Profiler",
    "ProgressBar",
    "Scalars",
    "TensorBoard",
    "Timing",
    "default_listeners",
]


def default_listeners() -> list[Listener]:
    """Make the listeners that a run has without `listeners=`.

    Returns:
        A list with a progress bar where standard error is a terminal, and with log lines elsewhere.
    """
    return [ProgressBar() if is_terminal(sys.stderr) else LogLines()]
