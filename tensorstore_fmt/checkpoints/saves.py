"""One save at a time, in the foreground or the background, whatever interrupts the caller."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

from ..errors import warn
from ..format.tensors import Source
from ..runtime.exits import at_exit, can_wait
from ..runtime.threads import Worker, shielded, sleep
from . import staging
from .coordinator import Coordinator, SavePlan, Sources

_HEAD_START_SECONDS = 0.001

Result = TypeVar("Result")
Write = Callable[[Sources, Mapping[int, Source]], None]
"""Takes the plan's sources and those of its replicas that must be stored, or copies of both."""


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
        self._buffer = staging.StagingBuffer()
        self.dropped = False
        """The latest save is known to have failed its proof, so nothing of it is written."""
        self._copying: Worker[None] | None = None
        self._proving: Worker[None] | None = None
        """Stays until the caller has been told whether the save was dropped."""
        self._writes: list[Worker[None]] = []
        """Those whose outcome the caller has not had."""
        self._last_write: Worker[None] | None = None

    def save(
        self, plan: SavePlan, write: Write, *, background: bool, overlap: Iterable[Any] = ()
    ) -> bool:
        """Gives whether it goes on in the background, which takes room for a copy.

        It also takes a process that can wait for the save before it ends.
        """

        def in_foreground() -> None:
            self.wait()
            self.dropped = False
            differing = plan.differing(lambda: staging.checksums(plan.replicas))
            sources = self._coordinator.each(
                lambda: self._buffer.with_small_ones_copied(plan.sources)
            )
            write(sources, {position: plan.replicas[position] for position in differing})

        if background and self.start(plan, write, overlap):
            return True
        self._alone(in_foreground)
        return False

    def start(self, plan: SavePlan, write: Write, overlap: Iterable[Any] = ()) -> bool:
        """Copy the tensors, and call `write` on a worker. Without room for that, give False."""
        return self._alone(lambda: self._stage(plan, write, overlap))

    def afterwards(self, work: Callable[[bool], None]) -> None:
        """Call `work` on a worker after the save in flight, with whether that went well."""
        earlier = self._last_write

        def then() -> None:
            work(earlier is None or not (earlier.wait() or self.dropped))

        self._alone(lambda: self._launch(then))

    def join(self) -> None:
        """Wait for the save in flight, and leave its error for `wait`. Any thread may call it."""
        if (writing := self._last_write) is not None:
            writing.wait()

    def take_buffer_of(self, other: "Saves") -> None:
        """Use memory whose pages are there already. Neither may have a save in flight."""
        self._buffer, other._buffer = other._buffer, self._buffer

    def wait_for_copy(self) -> bool:
        """False if the save was dropped. An error is kept for `wait`."""
        if (proving := self._proving) is None:
            return True
        proving.wait()
        self._proving = None
        return not self.dropped

    def wait(self) -> None:
        """An interrupt ends the waiting, and not the save."""
        if not self.wait_for_copy():
            warn(
                "A checkpoint was dropped, because a tensor given as `overlap` changed before "
                "it was copied. Call wait_for_copy() first."
            )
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
                if not self._writes:
                    _in_flight.discard(self)

    def close(self, release: Callable[[], object]) -> None:
        """Wait for the save in flight, also after an interrupt, and only then call `release`."""
        began = []

        def finish() -> None:
            began.append(True)
            self._join_last_write()
            self._buffer.release()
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

    def _stage(self, plan: SavePlan, write: Write, overlap: Iterable[Any]) -> bool:
        self.wait()
        self._join_last_write()
        if self._coordinator.max(lambda: not (can_wait() and self._buffer.reserve(plan.sources))):
            self._buffer.release()
            return False
        staged: list[Any] = []
        replicas: dict[int, Source] = {}
        late: staging.Copies = []

        @cache
        def copy_now() -> dict[int, bytes]:
            staged[:], copies = self._buffer.assign(plan.sources)
            late[:] = staging.on_devices_among(overlap, copies)
            places = {id(place) for _, place in late}
            checked = (*plan.replicas.values(), *(source for source, _ in late))
            early = [one for one in copies if id(one[1]) not in places]
            return staging.copy_and_fold(early, checked)

        differing = plan.differing(lambda: staging.checksums(plan.replicas, copy_now()))

        def copy_replicas() -> bool:
            folds = copy_now()
            replicas.update({n: staging.private_copy(plan.replicas[n], folds) for n in differing})
            return bool(late)

        self.dropped = False
        proving = self._overlap(late, copy_now()) if self._coordinator.max(copy_replicas) else None

        def write_unless_dropped() -> None:
            if proving is not None:
                proving.result()
            if not self.dropped:
                write(staged, replicas)

        self._launch(write_unless_dropped)
        return True

    def _launch(self, work: Callable[[], None]) -> None:
        self._last_write = _behind_the_caller(work)
        self._writes.append(self._last_write)
        _in_flight.add(self)
        self._last_write.start()

    def _overlap(self, late: staging.Copies, folds: Mapping[int, bytes]) -> Worker[None]:
        """Start the late copies, and the proof that they got the bytes of the caller's moment."""
        _make_optimizers_wait()
        copying = self._copying = _behind_the_caller(partial(staging.copy, late))

        def has_changed() -> bool:
            copying.result()
            return not staging.have_their_folds(late, folds)

        def prove() -> None:
            self.dropped = bool(self._coordinator.max(has_changed))

        proving = self._proving = Worker(prove, detached=True)
        copying.start()
        proving.start()
        return proving

    def _join_last_write(self) -> None:
        self.join()
        self._last_write = self._copying = None


def _behind_the_caller(work: Callable[[], Result]) -> Worker[Result]:
    """A worker that lets the caller return first.

    The work begins with some milliseconds of Python. If it took the GIL at once, the caller would
    wait for that, and could not start the kernels that run without the GIL.
    """

    def later() -> Result:
        sleep(_HEAD_START_SECONDS)
        return work()

    return Worker(later, detached=True)


_instances: weakref.WeakSet[Saves] = weakref.WeakSet()
_in_flight: set[Saves] = set()


@cache
def _make_optimizers_wait() -> None:
    """From now on, any optimizer's step first waits for the copies that are under way.

    Nothing else needs to wait: any other change that comes too early fails the proof.
    """
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    def wait() -> None:
        for saves in list(_in_flight):
            if (copying := saves._copying) is not None:
                copying.wait()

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


def _finish_at_exit() -> None:
    errors = []
    for saves in list(_in_flight):
        try:
            saves.close(lambda: None)
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0] if len(errors) == 1 else ExceptionGroup("Background saves failed", errors)


at_exit(_finish_at_exit)
