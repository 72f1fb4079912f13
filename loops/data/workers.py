"""Loader workers that outlive a signal to the process group, but not their parent.

If a worker dies, torch raises in the main process wherever that happens to be, even inside
`optimizer.step()`. So workers ignore the stop signals, and are ended from here.
"""

import contextlib
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data._utils import pin_memory, signal_handling

from loops.runtime.signals import STOP_SIGNALS

PARENT_CHECK_SECONDS = 0.2
GRACE_SECONDS = 2.0


def pinning(loader: DataLoader[Any]) -> Callable[[Any], Any]:
    """What the loader's `pin_memory` does to a batch that is loaded without workers."""
    return pin_memory.pin_memory if loader.pin_memory and torch.cuda.is_available() else unchanged


def unchanged(batch: Any) -> Any:
    return batch


class OwnedLoader:
    """A `DataLoader` whose workers are ended from here. They must call `outlive_signals`."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        context = loader.multiprocessing_context or multiprocessing.get_context()
        if context.get_start_method() == "forkserver":
            # The server would die of the signal, and torch's workers leave when it does.
            context = multiprocessing.get_context("spawn")
        self._loader, self._spawns = loader, context.get_start_method() == "spawn"
        loader.multiprocessing_context = context
        self._iterator: Any = None
        self._at_exit: Any = None

    def __iter__(self) -> Iterator[Any]:
        if self._spawns and os.name == "posix":
            resource_tracker.ensure_running()  # Its start unblocks the signals.
        if self._iterator is None and sys.version_info < (3, 12):
            _wait_for_gloo()
        with _stop_signals_blocked() if self._iterator is None else contextlib.nullcontext():
            iterator = iter(self._loader)
            if iterator is not self._iterator:
                self._iterator = iterator
                # At exit multiprocessing sends SIGTERM to its children and waits for them.
                self._at_exit = multiprocessing.util.Finalize(
                    self, _kill, (iterator,), exitpriority=100
                )
        return iterator

    def close(self) -> None:
        iterator, self._iterator = self._iterator, None
        if iterator is None:
            return
        # torch waits ten seconds for each worker that is stuck in a batch.
        impatience = threading.Timer(GRACE_SECONDS, _send_kill, (iterator,))
        impatience.daemon = True
        try:
            _stop_watching(iterator)
            with contextlib.suppress(RuntimeError):  # No thread starts while Python exits.
                impatience.start()
            iterator._shutdown_workers()
        finally:
            impatience.cancel()
            if impatience.is_alive():
                impatience.join()
            self._at_exit()


class Workers(OwnedLoader):
    """Processes with the options of the user's loader, which serve the items of `job`.

    `job` is a dataset that holds the user's as `job.dataset`. Each iteration takes its keys from
    `keys`, where there are any.
    """

    def __init__(
        self,
        like: DataLoader[Any],
        job: Any,
        *,
        count: int,
        seed: int,
        keys: Iterable[Any] | None = None,
        persistent: bool = False,
    ) -> None:
        loader = DataLoader(
            job,
            batch_size=None,
            sampler=keys,
            collate_fn=unchanged,
            num_workers=count,
            pin_memory=like.pin_memory,
            timeout=like.timeout,
            worker_init_fn=_Start(os.getpid(), like.worker_init_fn),
            multiprocessing_context=like.multiprocessing_context,
            generator=torch.Generator().manual_seed(seed),
            prefetch_factor=like.prefetch_factor,
            persistent_workers=persistent,
        )
        super().__init__(loader)


def _wait_for_gloo() -> None:
    """Python 3.11 hangs in a child that was forked while a native thread was taking the GIL.

    gloo's threads take it just after a collective has returned, to let go of its tensors.
    """
    deadline = time.monotonic() + 1
    is_joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    for thread in Path("/proc/self/task").glob("*/stat") if is_joined else ():
        with contextlib.suppress(OSError):  # It has ended.
            while "gloo_runloop) R" in thread.read_text() and time.monotonic() < deadline:
                time.sleep(0.001)


def _stop_watching(iterator: Any) -> None:
    """Keep torch's SIGCHLD handler from raising for workers that are ended on purpose."""
    if iterator._worker_pids_set:
        iterator._worker_pids_set = False
        signal_handling._remove_worker_pids(id(iterator))  # type: ignore[attr-defined]


def _send_kill(iterator: Any) -> None:
    for worker in iterator._workers:
        worker.kill()


def _kill(iterator: Any) -> None:
    _stop_watching(iterator)
    _send_kill(iterator)
    for worker in iterator._workers:
        worker.join()
    # A worker may have died holding a lock that torch's own shutdown would wait for.
    iterator._shutdown = True


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Children inherit the mask, which covers them until they have set the signals to ignored."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@dataclass(frozen=True)
class _Start:
    parent: int
    users_own: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        outlive_signals(self.parent)
        # User code expects to find its own dataset here.
        info: Any = get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)
        if self.users_own is not None:
            self.users_own(worker)


def outlive_signals(parent: int) -> None:
    """Make this worker ignore the stop signals, and end with its parent."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    threading.Thread(target=_leave_with, args=(parent,), daemon=True).start()


def _leave_with(pid: int) -> None:
    # torch checks only between batches, and then can block on a pipe that no one reads.
    parent = multiprocessing.parent_process()
    assert parent is not None
    while parent.is_alive() and (os.name != "posix" or os.getppid() == pid):
        parent.join(PARENT_CHECK_SECONDS)
    os._exit(0)
