"""What a host asks of an open snapshot before it loads it, or the trainer's files that it names."""

import os
from pathlib import Path

from ..file import File, folder_files
from . import history


def is_finite(file: File) -> bool:
    """Whether a snapshot's state was found to be finite when it was saved."""
    entry = history.parse(os.path.basename(file.path))
    return entry is None or entry.is_finite


def folder_of(file: File) -> str | None:
    """Where the trainer's own files of a snapshot are, once they have been checked."""
    if (files := folder_files(file)) is None:
        return None
    files.verify()
    root = Path(file.path).parent
    aside = root / files.record.aside
    return str(aside if aside.exists() else root / files.record.location)


def changed_files(file: File) -> list[str]:
    """Those of a snapshot's folder that it does not need. Any other is an error."""
    if (files := folder_files(file)) is None:
        return []
    problems, linked = files.problems(), {link.file for link in files.record.links}
    for name, error in problems.items():
        if name in linked or name.endswith(".distcp"):
            raise error
    return [os.path.join(files.record.location, name) for name in problems]


def is_overwritten(file: File) -> bool:
    """Whether the trainer has since saved to a snapshot's folder without us.

    That writes all of its tensors' files anew, whereas damage is in one and changes no time.
    """
    if (files := folder_files(file)) is None:
        return False
    path, taken = Path(file.path).parent / files.record.location, os.stat(file.path).st_mtime_ns
    linked = [path / name for name in {link.file for link in files.record.links}]
    are_later = all(one.exists() and one.stat().st_mtime_ns > taken for one in linked)
    return are_later and len(files.problems()) > 1
