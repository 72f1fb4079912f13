import os
import shutil
import socket
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch

from . import files, hosts, runs


def freeze(root):
    root.mkdir(parents=True)
    with chdir(root):  # A trainer's files record the path that it was given.
        for part in (files, runs, hosts):
            part.freeze(Path())
    for lock in list(root.rglob(".lock")):
        lock.unlink()
    for checks in list(root.rglob("checks")):
        shutil.rmtree(checks)  # They hold this host's name, and the bits of its processor.


def traces(root):
    """The files that tell of this machine. A very short host name would be found by chance."""
    words = [root, Path.cwd(), Path.home(), sys.prefix, tempfile.gettempdir()]
    words = [os.fsencode(word) + b"/" for word in words]
    words += [name.encode() for name in [socket.gethostname()] if len(name) > 5]
    paths = filter(Path.is_file, root.rglob("*"))
    return [str(path) for path in paths if any(word in path.read_bytes() for word in words)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    freeze(directory := Path(sys.argv[1]).resolve())
    if found := traces(directory):
        sys.exit(f"These files hold a path or the name of this machine: {', '.join(found)}")
