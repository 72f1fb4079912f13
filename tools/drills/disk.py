"""A disk that can fail and lose power, put under the library at the level of `os` calls.

The calls go through to a real directory, apart from fsync. Beside it stands a model of what POSIX
promises and no more: a write is safe once its file is synced, and a name once its directory is.
"""

import errno
import fcntl
import os
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

SECTOR = 512
MOST_SECTORS = 256
"""A larger file has larger ones, to keep the drill quick."""
BY_PATH = ("open", "mkdir", "replace", "rename", "unlink", "remove", "listdir", "stat", "lstat")
BY_DESCRIPTOR = ("write", "pwrite", "fsync", "fdatasync", "ftruncate", "preadv", "flock")
FAULTS = ("no space", "I/O error", "short write", "failed fsync")


@dataclass(eq=False)
class File:
    data: bytes = b""
    synced: int = 0
    lost: range = range(0)
    """After a failed fsync, Linux takes the pages for clean, and a later fsync leaves them out."""


@dataclass(eq=False)
class Folder:
    synced: dict = field(default_factory=dict)
    pending: list = field(default_factory=list)
    """Changes as (kind, {name: File, Folder or None}). Each is kept whole or not at all."""

    def entries(self, survives=lambda kind: True):
        found = dict(self.synced)
        for kind, change in self.pending:
            found |= change if survives(kind) else {}
        return {name: node for name, node in found.items() if node is not None}


class Disk:
    def __init__(self, root, before_call=None, fault=None, at=None, modelled=True):
        """`fault` strikes call number `at`. A disk with no space stays so until `fault` is None.

        modelled: whether it can lose power. That takes being the directory's only writer.
        """
        self.direct_writes = 0
        self.calls = []
        """The faults that each call so far could have met."""
        self.fault, self.struck, self._at = fault, False, at
        self._root, self._before_call = str(root), before_call
        self._top, self._stat = Folder(), os.stat
        self._nodes = {self._key(self._root): self._top} if modelled else None
        self._lock = threading.RLock()

    @contextmanager
    def mounted(self):
        with ExitStack() as stack:
            for name in BY_PATH + BY_DESCRIPTOR:
                module = fcntl if name == "flock" else os
                call = partial(self._call, name, getattr(module, name))
                stack.enter_context(mock.patch.object(module, name, call))
            yield self

    def image(self, survives, folder=None):
        """What a power cut now leaves: bytes or a dict by name. `survives(kind)` settles doubts.

        The kinds are "create", "rename", "remove", "length" and "sector".
        """
        return {
            name: self.image(survives, node) if type(node) is Folder else _remains(node, survives)
            for name, node in (folder or self._top).entries(survives).items()
        }

    def _key(self, target):
        status = self._stat(target)
        return status.st_dev, status.st_ino

    def _call(self, name, real, target, *args, **options):
        with self._lock:
            if name in BY_DESCRIPTOR and self._nodes is None:
                node, ours = None, os.readlink(f"/proc/self/fd/{target}").startswith(self._root)
            elif name in BY_DESCRIPTOR:
                node = self._nodes.get(self._key(target))
                ours = node is not None
            else:
                node, ours = None, str(target).startswith(self._root)
            if not ours:
                return real(target, *args, **options)
            name = {"fdatasync": "fsync", "pwrite": "write"}.get(name, name)
            if name == "write":
                self.direct_writes += bool(fcntl.fcntl(target, fcntl.F_GETFL) & os.O_DIRECT)
            if self._before_call is not None:
                self._before_call(self)
            creates = name == "open" and args[0] & os.O_CREAT and not self._exists(target)
            fault = self._fault_for(name, creates)
            if fault == "failed fsync" and type(node) is File:
                node.lost = range(node.synced, len(node.data))
            if fault == "short write":
                args = (args[0][: (len(args[0]) + 1) // 2], *args[1:])
            elif fault is not None:
                code = errno.ENOSPC if fault == "no space" else errno.EIO
                raise OSError(code, os.strerror(code))
            result = None if name == "fsync" else real(target, *args, **options)
            if self._nodes is not None:
                self._record("create" if creates else name, target, node, args, result)
            return result

    def _exists(self, path):
        try:
            return bool(self._stat(path))
        except FileNotFoundError:
            return False

    def _fault_for(self, name, creates):
        possible = ["failed fsync" if name == "fsync" else "I/O error"]
        possible += ["no space"] if creates or name in ("write", "mkdir", "replace") else []
        possible += ["short write"] if name == "write" else []
        self.calls.append(possible)
        due = len(self.calls) - 1 == self._at or (self.struck and self.fault == "no space")
        if due and self.fault in possible:
            self.struck = True
            return self.fault
        return None

    def _record(self, name, target, node, args, result):
        if name == "write":
            at = args[1] if args[1:] else len(node.data)
            before, after = node.data[:at].ljust(at, b"\0"), node.data[at + result :]
            node.data, node.synced = before + bytes(args[0][:result]) + after, min(node.synced, at)
        elif name == "ftruncate":
            node.data, node.synced = node.data[: args[0]], min(node.synced, args[0])
        elif name == "fsync" and type(node) is File:
            node.synced = len(node.data)
        elif name == "fsync":
            node.synced, node.pending = node.entries(), []
        elif name in ("create", "mkdir", "replace", "rename", "unlink", "remove"):
            parent, entry = os.path.split(target)
            folder = self._nodes[self._key(parent)]
            if name in ("create", "mkdir"):
                node = self._nodes[self._key(target)] = Folder() if name == "mkdir" else File()
                folder.pending.append(("create", {entry: node}))
            elif name in ("unlink", "remove"):
                folder.pending.append(("remove", {entry: None}))
            else:
                new_parent, new_entry = os.path.split(args[0])
                assert new_parent == parent, "the model has no rename between directories"
                folder.pending.append(("rename", {entry: None, new_entry: folder.entries()[entry]}))


def _remains(file, survives):
    data = bytearray(file.data)
    data[file.lost.start : file.lost.stop] = bytes(len(data[file.lost.start : file.lost.stop]))
    sector = max(SECTOR, len(data) // MOST_SECTORS)
    for start in range(file.synced, len(data), sector):
        if not survives("sector"):
            data[start : start + sector] = bytes(len(data[start : start + sector]))
    return bytes(data if survives("length") else data[: file.synced])


def lay_out(image, directory):
    directory.mkdir()
    for name, content in image.items():
        if type(content) is dict:
            lay_out(content, directory / name)
        else:
            (directory / name).write_bytes(content)


def read_back(directory):
    return {p.name: read_back(p) if p.is_dir() else p.read_bytes() for p in directory.iterdir()}
