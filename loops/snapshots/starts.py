"""Making the run that a trainer's start belongs to the newest of its directory."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from loops.errors import SettingsChanged, notify, say
from loops.runtime.ending import once_it_has_ended
from loops.runtime.secrets import masked_text
from loops.snapshots import identity
from loops.snapshots.descriptions import Settings
from loops.snapshots.identity import Choice, Earlier, Request
from loops.snapshots.options import used_directory
from loops.snapshots.settings import as_at_first, produced_by
from loops.snapshots.snapshotter import Snapshotter
from tensorstore_fmt.internal import Stage, require_loop, trainer_of

_claimed: set[tuple[int, str, str]] = set()
"""The process, the directory and the id of each run that a start has had."""


@dataclass(frozen=True)
class Start:
    """What a trainer knows as it starts."""

    request: Request
    option: str
    """The argument that takes a checkpoint."""
    how_to_start_afresh: str
    source: str | None = None
    """A checkpoint to begin from that is not one of the newest run's."""
    folders: str | None = None
    """Where the trainer's `checkpoint-N` go, which a new run would overwrite."""
    stock_has_gone_on: bool = False
    """The newest of those are not ours."""


def choose_run(snapshotter: Snapshotter, settings: Settings, start: Start) -> Choice:
    """All ranks call this once the directory is open. It may change `settings`' weights.

    Raises:
        SettingsChanged: If the start is refused. Nothing has been moved then.
    """
    found: Any = None
    if not snapshotter.ranks.rank:
        try:
            found = _choose(snapshotter, settings, start)
        except Exception as error:
            found = error
    if isinstance(found := snapshotter.ranks.broadcast(found), Exception):
        raise found
    choice, has_moved, settings["weights"] = found
    if has_moved:
        snapshotter.reopen()
    if choice.action == "new":
        line = f"Starting a new run in {snapshotter.directory.name}. {choice.line}".rstrip()
        (notify if choice.is_notice else say)(line)
    snapshotter.choice = choice
    return choice  # type: ignore[no-any-return]


def _choose(snapshotter: Snapshotter, settings: Settings, start: Start) -> tuple[Any, ...]:
    directory, options = snapshotter.directory, snapshotter.options
    runs, earlier, stored = directory.runs, [], dict[int, Settings]()
    assert runs is not None
    for number in runs.numbers():
        if (found := _look_at(snapshotter, number, settings, start)) is not None:
            earlier.append(found[0])
            stored[number] = found[1]
    if start.request != "resume" and earlier and options.resume == "never":
        raise used_directory(directory.name)
    is_asked = start.request == "resume" or options.resume != "auto"
    if is_asked and (start.stock_has_gone_on or not any(run.is_newest for run in earlier)):
        # The host says that there is nothing to resume, or takes over from the stock class.
        choice = Choice("resume", number=runs.newest)
    else:
        choice = identity.decide(
            "resume" if is_asked else start.request,
            earlier,
            allowed=[*options.allow_changes, *["code"] * is_asked],
            how_to_start_afresh=start.how_to_start_afresh,
        )
    if choice.action == "refuse":
        raise SettingsChanged(choice.line)
    if choice.action == "new" and start.source and "://" not in start.source:
        runs.require(start.source)
    old = stored.get(choice.number or 0, settings)
    keeps_weights = any(
        run.number == choice.number
        and identity.STARTING_WEIGHTS not in run.changes.get("model", {})
        for run in earlier
    )
    before, subfolder = runs.newest, runs.subfolder(runs.newest)
    has_moved = runs.make_newest(choice.number, start.folders)
    if choice.action == "new" and has_moved:
        line = choice.line or "A run of the stock trainer was there."
        place = runs.place_of(before)
        if not earlier and start.folders:
            folders = Path(start.folders, subfolder).glob("checkpoint-*")
            place = str(max(folders, key=lambda one: (len(one.name), one.name), default=place))
        line += f" It is now in {subfolder}."
        if not any(one.lazy().get("pruned") for one in islice(runs.snapshots(before), 1)):
            line += f" To go on from it, give {start.option}={place!r}."
        choice = Choice("new", line, None, choice.is_notice or not choice.line, moved_to=subfolder)
    if choice.action == "result" and runs.has_finished(runs.newest):
        line = "That run has finished, but only its best checkpoint is left."
        choice = Choice("resume", line, choice.number)
    once_it_has_ended(runs.claim())
    _claimed.add((os.getpid(), runs.root, old.get("run", settings["run"])["id"]))
    return choice, has_moved, (old if keeps_weights else settings).get("weights", {})


def _look_at(
    snapshotter: Snapshotter, number: int, settings: Settings, start: Start
) -> tuple[Earlier, Settings] | None:
    runs = snapshotter.directory.runs
    assert runs is not None
    is_newest, where = number == runs.newest, runs.place_of(number)
    files = runs.snapshots(number)
    if (file := next(files, None)) is None:
        # The restore says what is wrong with a newest run whose snapshots cannot be opened.
        return (Earlier(number, where), {}) if is_newest and runs.has_snapshots() else None
    tree = file.lazy()
    if trainer_of(tree) != snapshotter.host.trainer:
        return (Earlier(number, where), {}) if is_newest else None
    old: Settings = file.load("trainer", "settings")
    is_finished = require_loop(tree, file.path).progress.stage is Stage.FINISHED
    has_applied = start.source is None or runs.has_applied(start.source, file)

    def produced() -> Iterator[Mapping[str, str]]:
        yield from produced_by(old, file)
        for one in files:
            yield from produced_by({}, one)

    is_own = identity.is_own(old, settings, produced())
    files.close()
    now = settings | as_at_first(old, settings)
    if is_own:
        now["weights"] = {}
    found = identity.changes(old, now, of_fit=False)
    if not has_applied:
        found["origin"] = {"": f"it did not start from {masked_text(start.source or '')}"}
    if is_newest and start.stock_has_gone_on:
        found["origin"] = {"": "the stock trainer has gone on with it"}
    is_claimed = (os.getpid(), runs.root, old.get("run", {}).get("id")) in _claimed
    is_finished |= runs.has_finished(number)
    was_cut_short = runs.is_unended(number) and not is_claimed
    return Earlier(number, where, found, is_finished, was_cut_short, is_newest), old
