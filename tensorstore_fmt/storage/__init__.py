"""Files by path or by URL: ranged reads, and writes that commit whole or not at all."""

import os
import re
import sys
from contextlib import AbstractContextManager
from importlib.util import find_spec

from ..errors import missing_extra
from . import urls
from .local import LocalStore
from .protocols import OutputStream, Reader, Store, WriteOptions
from .urls import without_credentials

__all__ = [
    "Location",
    "OutputStream",
    "Reader",
    "Store",
    "WriteOptions",
    "create",
    "locate",
    "open_reader",
    "without_credentials",
]

Location = str | os.PathLike[str]

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+::)*[A-Za-z][A-Za-z0-9+.-]+://")


def locate(location: Location) -> tuple[Store, str]:
    """The store that holds a path or a URL, and the path to give to it."""
    if not isinstance(location, str | os.PathLike):
        raise TypeError(f"Expected a path or a URL, not a {type(location).__name__}.")
    path = os.fsdecode(location)
    if path.startswith("file://"):
        path = path.removeprefix("file://")
        has_drive = sys.platform == "win32" and re.match(r"/[A-Za-z]:", path)
        return LocalStore(), path[1:] if has_drive else path
    if _URL.match(path):
        return _connect(urls.parse(path))
    urls.refuse_if_collapsed(path)
    return LocalStore(), os.path.expanduser(path)


def _connect(address: urls.Address) -> tuple[Store, str]:
    """The store, and the URL's path in it, which has no credentials and is safe to print."""
    for package in ("fsspec", "botocore") if address.is_s3 else ("fsspec",):
        if find_spec(package) is None:
            wanted = "s3fs" if address.is_s3 else package  # It brings both.
            raise missing_extra(f"A URL that starts with {address.scheme}://", wanted)
    if address.is_s3:
        from .s3 import S3Store

        return S3Store(address), address.path
    from .filesystems import FsspecStore

    return FsspecStore(address), address.path


def open_reader(location: Location) -> Reader:
    store, path = locate(location)
    return store.open_reader(path)


def create(
    location: Location, *, durable: bool = True, exclusive: bool = False
) -> AbstractContextManager[OutputStream]:
    store, path = locate(location)
    return store.create(path, WriteOptions(durable, exclusive))
