"""One save at a time, in the foreground or the background, whatever interrupts the caller."""

import atexit
import ctypes
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, TypeVar

from ..errors import warn
from ..format.tensors import Source
from ..runtime import memory
from ..runtime.threads import Worker, shielded, sleep
from . import staging
from .coordinator import Coordinator, SavePlan, Sources
from .incremental import content_hashes

_HEAD_START_SECONDS = 0.001

Result = TypeVar("Result")
Write = Callable[[Sources, Mapping[int, Source]], None]
"""Takes the plan's sources and those of its replicas that must be stored, or copies of both."""


@dataclass(frozen=True, eq=False)
class _Overlap:
    """A copy that goes on beside the caller, and the write that follows it."""

    copying: Worker[dict[int, bytes]]
    """It also gives the hashes of the replicas that are among the overlapped tensors."""
    guard: staging.MutationGuard
    plan: SavePlan
    write: Callable[[Mapping[int, Source]], None]
    replicas: Mapping[int, Source]

    @cached_property
    def is_whole(self) -> bool:
        """Ask while the caller waits: torch moves a version after the change, not before it."""
        self.copying.wait()
        return self.guard.untouched()


class Saves:
    """Runs a directory's saves. A background one is first copied, and then written by a worker.

    Its state changes only on a worker that holds the lock, or by one call into C. So it is right
    after an interrupt, and for a signal's handler that saves in the middle of another call.
    """

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._reset()
        _instances.add(self)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self.buffer = staging.StagingBuffer()
        self._overlap: _Overlap | None = None
        self._writes: list[Worker[None]] = []
        """Those whose outcome the caller has not had."""
        self._last_write: Worker[None] | None = None

    def in_foreground(self, plan: SavePlan, write: Write) -> None:
        def save() -> None:
            self.wait()
            differing = plan.differing(lambda: content_hashes(plan.replicas)) or ()
            write(plan.sources, {position: plan.replicas[position] for position in differing})

        self._alone(save)

    def in_background(self, plan: SavePlan, overlap: Iterable[Any], write: Write) -> None:
        try:
            self._alone(lambda: self._stage(plan, staging.MutationGuard(overlap), write))
        except BaseException:
            # The caller takes this save for failed, and so will not leave its tensors alone.
            if self._overlap is not None and self._overlap.plan is plan:
                self._alone(self._drop_overlap)
            raise

    def wait_for_copy(self) -> bool:
        """False if the copy was dropped. An error is kept for `wait`."""
        return self._overlap is None or self._alone(self._end_overlap)

    @property
    def last_write(self) -> Worker[None] | None:
        """For another thread to wait for. Its error is left for `wait`."""
        return self._last_write

    def wait(self) -> None:
        """An interrupt ends the waiting, and not the save."""
        self._end_overlap_or_warn()
        for writing in self._writes[:]:
            error = writing.wait()
            try:
                if error is not None:
                    error.add_note(
                        "This happened in a background save. Older checkpoints were kept."
                    )
                    raise error
            finally:
                with suppress(ValueError):
                    self._writes.remove(writing)
                    writing.error = None
                if not self._writes and self._overlap is None:
                    _in_flight.discard(self)

    def close(self, after_error: bool, release: Callable[[], object]) -> None:
        """Wait for the save in flight, also after an interrupt, and only then call `release`."""
        began = []

        def finish() -> None:
            began.append(True)
            try:
                # If the write has begun, it has begun on all ranks and will end. But ranks that
                # know nothing of this error may never come to agree that the copy is done.
                if after_error and self._overlap is not None:
                    self._coordinator.abort_soon()
                self._end_overlap_or_warn()
            finally:
                self._join_last_write()
                self.buffer.release()
                release()

        try:
            self._alone(finish)
        finally:
            if not began:
                self._alone(finish)
        self.wait()

    def _alone(self, work: Callable[[], Result]) -> Result:
        def locked() -> Result:
            with self._lock:
                return work()

        return shielded(locked)

    def _stage(self, plan: SavePlan, guard: staging.MutationGuard, write: Write) -> None:
        self.wait()
        # Replicas must be compared at one time, even where only some ranks overlap theirs.
        early = plan.union(lambda: [n for n, one in plan.replicas.items() if not guard.watch(one)])
        watched = {n: source for n, source in plan.replicas.items() if n not in early}
        others = {n: source for n, source in plan.replicas.items() if n not in watched}
        differing = plan.differing(lambda: content_hashes(others)) or ()
        staged: list[Any] = []
        late: staging.Copies = []
        replicas: dict[int, Source] = {}

        def copy_now() -> bool:
            staged[:], copies = self.buffer.assign(plan.sources)
            now: staging.Copies = []
            for one in copies:
                (late if guard.watch(one[0]) else now).append(one)
            staging.copy(now)
            replicas.update({n: staging.private_copy(others[n]) for n in differing})
            return bool(late or watched)

        def copy_late() -> dict[int, bytes]:
            staging.copy(late)
            return content_hashes(watched)

        if self._coordinator.any(copy_now):
            _make_optimizers_wait()
            copying = _behind_the_caller(copy_late)
            self._overlap = _Overlap(copying, guard, plan, partial(write, staged), replicas)
            _in_flight.add(self)
            copying.start()
        else:
            self._start(partial(write, staged, replicas))

    def _start(self, work: Callable[[], None]) -> None:
        self._join_last_write()
        self._last_write = _behind_the_caller(work)
        self._writes.append(self._last_write)
        _in_flight.add(self)
        self._last_write.start()

    def _join_last_write(self) -> None:
        if self._last_write is not None:
            self._last_write.wait()
            self._last_write = None

    def _drop_overlap(self) -> None:
        if self._overlap is not None:
            self._overlap.copying.cancel()
            self._overlap = None
            _in_flight.discard(self)

    def _end_overlap_or_warn(self) -> None:
        if not self.wait_for_copy():
            warn(
                "A checkpoint was dropped, because a tensor given as `overlap` changed before "
                "wait_for_copy() was called."
            )

    def _end_overlap(self) -> bool:
        if (overlap := self._overlap) is None:
            return True
        try:
            write = self._after_copy(overlap)
        except Exception as error:
            write = partial(_raise, error)
        finally:
            self._drop_overlap()
        if write is not None:
            self._start(write)
        return write is not None

    def _after_copy(self, overlap: _Overlap) -> Callable[[], None] | None:
        """The write to start, or None if a tensor has changed on any rank."""
        hashes: dict[int, bytes] = {}
        copies: dict[int, Source] = {}

        def touched() -> bool:
            hashes.update(overlap.copying.result())
            return not overlap.is_whole

        def replicas_changed() -> bool:
            live = overlap.plan.replicas
            copies.update({n: staging.private_copy(live[n]) for n in differing or ()})
            return not content_hashes(copies).items() <= hashes.items()

        if self._coordinator.any(touched):
            return None
        differing = overlap.plan.differing(lambda: hashes)
        if differing is not None and self._coordinator.any(replicas_changed):
            return None
        return partial(overlap.write, {**overlap.replicas, **copies})


def _behind_the_caller(work: Callable[[], Result]) -> Worker[Result]:
    """A worker that lets the caller return first.

    The work begins with some milliseconds of Python. If it took the GIL at once, the caller would
    wait for that, and could not start the kernels that run without the GIL.
    """

    def later() -> Result:
        sleep(_HEAD_START_SECONDS)
        return work()

    return Worker(later, detached=True)


def _raise(error: BaseException) -> None:
    raise error


_instances: weakref.WeakSet[Saves] = weakref.WeakSet()
_in_flight: set[Saves] = set()


@cache
def _make_optimizers_wait() -> None:
    """From now on, any optimizer's step first waits for the copies that are under way."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    def wait() -> None:
        for saves in list(_in_flight):
            if (overlap := saves._overlap) is not None:
                shielded(lambda: overlap.is_whole)

    def before_step(optimizer: Any, arguments: Any, options: dict[str, Any]) -> Any:
        closure = options.get("closure")
        # torch's own optimizers change nothing before their closure, which has the forward pass.
        if closure is None or not type(optimizer).__module__.startswith("torch.optim."):
            return wait()

        def and_then_wait() -> Any:
            loss = closure()
            wait()
            return loss

        return (arguments, options | {"closure": and_then_wait}) if _in_flight else None

    register_optimizer_step_pre_hook(before_step)


def _forget_in_child() -> None:
    """A forked child has none of its parent's threads, so none of its saves to wait for."""
    _in_flight.clear()
    for saves in _instances:
        saves._reset()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_in_child)


@atexit.register
def _finish_at_exit() -> None:
    errors = []
    for saves in list(_in_flight):
        try:
            saves.close(after_error=True, release=lambda: None)
        except Exception as error:
            errors.append(error)
    if errors:
        several = ExceptionGroup("Background saves failed", errors)
        fail_at_exit(errors[0] if len(errors) == 1 else several)


def fail_at_exit(failure: BaseException) -> None:
    """Make the status 1, so that no scheduler takes a lost checkpoint for a success."""
    # Python ignores errors at exit, and `os._exit` skips other libraries' exit handlers. So where
    # it can, the C library sets the status, once Python has done all that.
    pointer = ctypes.c_void_p
    if register := memory.linux_call("__cxa_atexit", pointer, pointer, pointer):
        register(ctypes.cast(ctypes.CDLL(None)._exit, pointer), 1, None)
        raise failure
    try:
        traceback.print_exception(failure)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(1)
