"""`Snapshots(start_from=...)`: which snapshot that is, and whether it has been applied already."""

import os
from typing import Any

import tensorstore_fmt as tsf
from loops.runtime.ranks import RankGroup
from loops.snapshots.reading import read_record
from tensorstore_fmt.internal import (
    Origin,
    entries_in,
    holds,
    locate,
    open_file,
    read_origins,
    resolve,
    without_credentials,
)

Location = str | os.PathLike[str]


def find_origin(
    start: Location, checkpoints: Any, directory: str, ranks: RankGroup
) -> Origin | None:
    """What to start from. None if the run has done so before, whatever has become of it since."""
    given = _last_name(start)
    recorded = checkpoints.read(lambda file: read_origins(file.lazy(), file.path))
    if any(origin.given == given for origin in recorded or ()):
        return None

    def describe(store: Any, path: str) -> Origin:
        with open_file(store, path) as file:
            step, keys = read_record(file).progress.step, file.keys()
        if keys == ["loop", "model"]:
            raise tsf.Mismatch(
                f"{without_credentials(os.fspath(start))} has only weights, and a run cannot go on "
                "from those. Give the step of a snapshot, which `tsf inspect` lists, or load the "
                "weights in init=."
            )
        folder, name = os.path.split(path := store.absolute(path))
        return Origin(os.path.basename(folder) if entries_in([name]) else name, step, given, path)

    # A parent that is running may save again while the ranks look.
    origin = ranks.broadcast(resolve(start, describe))
    if recorded is not None and not holds(checkpoints, file_at(start, origin)):
        raise FileExistsError(
            f"{directory} holds a run that did not start from {given}. Give the branch a directory "
            "of its own, or leave start_from out to go on with that run."
        )
    return origin


def file_at(start: Location, origin: Origin) -> Location:
    """The origin's file, with any credentials that `start` has."""
    return str(locate(start)[0].public(origin.path))


def _last_name(start: Location) -> str:
    """It stays the same when the runs are moved, or mounted elsewhere."""
    return os.path.basename(without_credentials(os.fspath(start)).rstrip("/" + os.sep))
