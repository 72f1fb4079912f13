"""Importing this module switches the device on, for this process and those that it forks."""

import sys

from . import library

if "torch" in sys.modules:
    raise ImportError("Import the emulated GPU before torch, which looks for its devices once.")
library()

from . import bindings, nccl  # noqa: E402

bindings.install()
nccl.install()
