"""Where a call of `train` starts: at a snapshot, at a stock checkpoint, or at the beginning."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import sort_checkpoints

import tensorstore_fmt as tsf
from loops.errors import notify
from loops.snapshots.snapshotter import Snapshotter

_STOCK_NAME = re.compile(r"checkpoint-([0-9]+)")


@dataclass
class Start:
    """With nothing set, the run goes on from its newest snapshot, if it has one."""

    taken_over: str | None = None
    """A checkpoint that the stock class wrote."""
    elsewhere: str | None = None
    """A snapshot of another run."""
    back_to: str | None = None
    """The name of one of this run's snapshots."""


def without_newest(resume: str | bool | None, output_dir: str) -> str | bool | None:
    """What `get_last_checkpoint` gives means "go on", also if it is torn or a snapshot is later."""
    newest = next(reversed(sort_checkpoints(output_dir)), None)
    if isinstance(resume, str) and any(is_same(resume, one) for one in (newest, output_dir) if one):
        return None
    return resume


def choose(resume: str | bool | None, output_dir: str, snapshotter: Snapshotter) -> Start:
    ranks, directory = snapshotter.ranks, snapshotter.directory
    steps = ranks.broadcast(directory.steps())
    # Beside snapshots that lie elsewhere, a later folder is one whose snapshot was cut off.
    after = max(steps, default=-1) if is_same(directory.name, output_dir) or not steps else 1 << 62
    stock = ranks.broadcast(None if ranks.rank else _newest_stock_checkpoint(output_dir, after))
    if resume is False and (steps or stock):
        raise FileExistsError(
            f"{directory.name} holds an earlier run, and resume_from_checkpoint is False. "
            "Use another output_dir."
        )
    if resume is True and not (steps or stock):
        raise ValueError(f"No valid checkpoint found in output directory ({output_dir})")
    if not isinstance(resume, str):
        return Start(taken_over=stock)
    file = _snapshot_at(resume)
    if file is not None and is_same(os.path.dirname(file) or ".", directory.name):
        return Start(back_to=os.path.basename(file))
    if steps:
        # A path outside the run's own snapshots applies once, so the same script can restart.
        origin = directory.read(lambda one: one.lazy().get("trainer", {}).get("origin"))
        if origin is not None and any(is_same(origin, one) for one in (resume, _as_step(resume))):
            return Start()
    if file is None and not os.path.isfile(os.path.join(resume, "trainer_state.json")):
        raise ValueError(f"Can't find a valid checkpoint at {resume}")
    if steps:
        raise FileExistsError(
            f"{directory.name} holds snapshots of a run that did not start from {resume}. "
            "Call train() to go on with that run, or use another output_dir."
        )
    return Start(taken_over=resume) if file is None else Start(elsewhere=file)


def verify(folder: str) -> None:
    """Check the weights in a `checkpoint-N` against its snapshot, if it has one."""
    if (file := _snapshot_at(folder)) is not None:
        with tsf.open(file) as opened:
            opened.load("model")


def is_same(one: Any, other: Any) -> bool:
    return bool(os.path.realpath(one) == os.path.realpath(other))


def _as_step(path: str) -> str:
    parent, name = os.path.split(path.rstrip("/"))
    return f"{parent or '.'}@{named[1]}" if (named := _STOCK_NAME.fullmatch(name)) else path


def _snapshot_at(path: str) -> str | None:
    """The file that a snapshot's path, a run, `RUN@STEP` or one of our folders stands for."""
    with suppress(FileNotFoundError, IsADirectoryError), tsf.open(_as_step(path)) as file:
        return None if file.version is None else str(file.path)
    return None


def _newest_stock_checkpoint(directory: str, after: int) -> str | None:
    """The newest that is whole, if it is of a later step. `trainer_state.json` is written last."""
    named = ((_STOCK_NAME.fullmatch(one.name), one) for one in Path(directory).glob("checkpoint-*"))
    later = {int(found[1]): one for found, one in named if found and int(found[1]) > after}
    for _, folder in sorted(later.items(), reverse=True):
        try:
            transformers.TrainerState.load_from_json(str(folder / "trainer_state.json"))
        except (OSError, ValueError) as error:
            notify(f"{folder} is not a whole checkpoint, so it is passed over: {error}")
            continue
        # A snapshot that was found damaged, or was left by going back, still claims its folder.
        if not any(Path(directory).glob(f"*-step-{folder.name.partition('-')[2]}[.-]*tsf*")):
            return str(folder)
    return None
