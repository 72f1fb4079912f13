"""Holds back the copies that go on after `save` has returned, so that a test can come first."""

import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from tensorstore_fmt.checkpoints import staging


@contextmanager
def held_back(until=lambda: time.sleep(0.05)):
    """Each overlapped copy first calls `until`, and is then counted in `overlapped`."""
    copy, seen = staging.copy, SimpleNamespace(overlapped=0)

    def copy_later(copies):
        if copies and threading.current_thread().name == "tsf-save":
            until()
            torch.cuda.synchronize()  # What the test has launched meanwhile is done.
            seen.overlapped += 1
        copy(copies)

    with mock.patch.object(staging, "copy", copy_later):
        yield seen
