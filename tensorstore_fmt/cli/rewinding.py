"""`tsf rewind`."""

from typing import Annotated

import typer

from ..checkpoints import Checkpoints
from ..checkpoints.directory import Directory
from ..checkpoints.resolve import best_in, file_at
from ..checkpoints.run import RunDirectory
from ..display import terminal
from . import options


def rewind(
    run: Annotated[str, options.path("RUN", "A run's directory. The run must not be going on.")],
    step: Annotated[str, typer.Argument(metavar="STEP", help="The step of a snapshot, or best.")],
) -> None:
    """Make a run go on from an earlier snapshot at its next start.

    Nothing is deleted. Until the run prunes the later snapshots, rewinding to one undoes this.
    """
    if step != "best" and not step.isdecimal():
        raise ValueError(f"The step is {step!r}. Give a whole number from 0 up, or best.")
    # This only reads. A writer would make a mistyped directory.
    with Checkpoints(run, readonly=True) as reader:
        number = best_in(Directory(run)).step if step == "best" else int(step)
        if step == "best" and number not in reader.steps():
            file_at(f"{run}@best").refuse_if_only_a_copy()
        reader.path(number)
    with RunDirectory(run) as directory:
        left = directory.rewind_for_good(number)
    behind = f" It leaves {terminal.counted(len(left), 'later step')} behind." if left else ""
    terminal.line(f"{directory.name} now goes on from step {number}.{behind}")
