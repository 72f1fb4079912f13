"""Knowing again the checkpoint that a run began from, after it has moved, moved on or vanished."""

import os
import re
from contextlib import closing, suppress

from xxhash import xxh3_128

from .. import storage
from ..errors import Error, Mismatch
from ..file import File
from ..format.loop_record import Origin, has_only_weights, read_origins, require_loop
from ..storage import Location
from . import history
from .resolve import STOCK_FOLDER, Resolved, file_at

_BYTES_AT_EACH_END = 1 << 16
_OF_A_STEP = r"@([0-9]+|best)$"
_WEIGHTS = (r"(adapter_)?model(-0*1-of-[0-9]+)?\.safetensors", r"trainer_state\.json")


def last_name(start: Location) -> str:
    """It stays the same when the runs are moved, or mounted elsewhere."""
    return os.path.basename(storage.without_credentials(os.fspath(start)).rstrip("/" + os.sep))


def content_of(start: Location) -> str | None:
    """A digest of the file's ends, where our format and zip have their checksums. None if gone."""
    with suppress(OSError, Error, ValueError):
        found = file_at(start, _WEIGHTS)
        with closing(found.store.open_reader(found.path)) as reader:
            count = min(reader.size, _BYTES_AT_EACH_END)
            ends = reader.read(0, count) + reader.read(reader.size - count, count)
            return f"{reader.size} {xxh3_128(ends).hexdigest()}"
    return None


def origin_at(start: Location, step: int) -> Origin:
    """That of a run which begins from another library's checkpoint."""
    store, path = storage.locate(start)
    path = storage.without_credentials(store.absolute(path))
    return Origin(last_name(start), step, last_name(start), path, content_of(start))


def origin_of_snapshot(start: Location, found: Resolved) -> Origin:
    """That of a run which begins from the snapshot that `start` stands for."""
    with found.open() as file:
        step, keys = require_loop(file.lazy(), file.path).progress.step, file.keys()
    found.refuse_if_only_a_copy()
    if has_only_weights(keys):
        raise Mismatch(
            f"{storage.without_credentials(os.fspath(start))} has only weights, and a run cannot "
            "go on from those. Give the step of a snapshot, which `tsf inspect` lists, or load "
            "the weights in init=."
        )
    folder, name = os.path.split(path := found.store.absolute(found.path))
    run = os.path.basename(folder) if history.parse(name) else name
    return Origin(run, step, last_name(start), path, content_of(start))


def has_applied(start: Location, file: File) -> bool:
    """Whether the run of this snapshot has begun from `start`, or gone back to it.

    A `start` that is gone or has moved on is no evidence against that.
    """
    origins = list(read_origins(tree := file.lazy(), file.path))
    if isinstance(old := tree.get("trainer", {}).get("origin"), str):  # Release 1.1's record.
        origins.append(Origin("", 0, last_name(old), os.path.realpath(old)))
    if not origins:
        return False
    content, name = content_of(start), last_name(start)
    store, path = storage.locate(re.sub(_OF_A_STEP, "", os.fspath(start)))
    place = _home_of(storage.without_credentials(store.absolute(path)))
    is_run = store.is_directory(path) and not (
        re.search(_OF_A_STEP, name) or STOCK_FOLDER.match(name)
    )
    for origin in origins:
        if content is not None and content == origin.content:
            return True
        home = _home_of(origin.path)
        # Without contents to compare, a run that is no longer in its place may have been moved.
        may_have_moved = (is_run or origin.content is None) and not os.path.exists(home)
        if origin.given == name and (content is None or home == place or may_have_moved):
            return True
    return False


def _home_of(path: str) -> str:
    """The directory of a snapshot or of a `checkpoint-N`, or any other path itself."""
    folder, name = os.path.split(path.rstrip("/"))
    return folder if history.parse(name) or STOCK_FOLDER.fullmatch(name) else path.rstrip("/")
