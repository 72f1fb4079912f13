"""A file of another format as a `File`, so that the calls that read checkpoints read it too."""

from contextlib import ExitStack
from typing import Any

from ..errors import UnsupportedValue
from ..file import File
from ..format.tree import KeyPath, subtree
from .document import Document


def as_file(document: Document, opened: ExitStack) -> File:
    """The file takes over what `opened` would close."""
    taken = opened.pop_all()
    return document.file or ForeignFile(document, taken)


class ForeignFile(File):
    """It has no version, features or tensor lists."""

    _has_fallback, _accelerator = False, None

    def __init__(self, document: Document, opened: ExitStack) -> None:
        self._document, self._opened = document, opened
        self._tree, self._verify, self._rank, self._is_open = document.tree, True, None, True
        self.path, self.size, self.metadata = document.path, document.size, dict(document.metadata)
        self.version, self.features, self.tensor_lists = None, (), ()

    def close(self) -> None:
        self._is_open = False
        self._opened.close()

    def verify(self) -> None:
        if self._document.check is None:
            raise UnsupportedValue(
                f"{self.path} has no checksums, so only its structure could be checked. "
                "`tsf convert` makes a file that has them."
            )
        self._document.check()

    def _of_rank(self, keys: KeyPath) -> Any:
        if not self._is_open:
            raise ValueError(f"{self.path} has been closed. Read inside its with block.")
        return subtree(self._tree, keys, self.path)
