"""`tsf rewind`."""

from typing import Annotated

import typer

from ..checkpoints import Checkpoints
from ..checkpoints.run import RunDirectory
from ..display import terminal
from . import options


def rewind(
    run: Annotated[str, options.path("RUN", "A run's directory. The run must not be going on.")],
    step: Annotated[int, typer.Argument(metavar="STEP", min=0, help="The step of a snapshot.")],
) -> None:
    """Make a run go on from an earlier snapshot at its next start.

    Nothing is deleted. Until the run prunes the later snapshots, rewinding to one undoes this.
    """
    with Checkpoints(run, readonly=True) as reader:  # A writer would make a mistyped directory.
        reader.path(step)
    with RunDirectory(run) as directory:
        left = directory.rewind_for_good(step)
    behind = f" It leaves {terminal.counted(len(left), 'later step')} behind." if left else ""
    terminal.line(f"{directory.name} now goes on from step {step}.{behind}")
