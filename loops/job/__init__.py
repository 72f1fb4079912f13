"""`Job`: exact resume for a training loop that is written by hand."""

import operator
import os
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Self, TypeVar

import numpy as np
import torch

from loops.errors import notify
from loops.events import Listener
from loops.job.attributes import Attributes, loads_itself
from loops.job.host import Place
from loops.job.loop import Loop
from loops.job.variables import Variables
from loops.listeners import default_listeners
from loops.runtime.watch import SCALARS, STORED
from loops.snapshots.descriptions import plain_config
from loops.snapshots.options import Snapshots, as_options
from loops.state.parts import Part
from tensorstore_fmt.internal import check

B = TypeVar("B")

_QUICK = frozenset({*SCALARS, *STORED, torch.Tensor, np.ndarray})
"""Assigning these is never checked, since a step may do it."""


class Job:
    """Gives a hand-written loop snapshots, stop signals, an exact resume and a verdict on it.

    Use it in a `with` block, and loop once over `steps` or `epochs`. That call restores the newest
    snapshot. The state is the job's attributes, which are read at each snapshot. With several
    ranks, all run the same loop.

    Args:
        snapshots: A directory, a URL or `Snapshots`. With None, nothing is saved.
        config: Your hyperparameters, which are stored, shown, and compared on resuming.
        listeners: Callbacks that take `loops.events`. They replace the default, which is a progress
            bar or log lines.
        **state: The first attributes. Modules, optimizers and other objects are restored in place.
            Whatever the loop assigns, such as a number or a batch, is read back from the job.

    Attributes:
        step: How many steps the run has completed, over all its starts.

    Raises:
        UnsupportedValue: If some of the state cannot be stored.
        AttributeError: If state has the name of one of the job's own members.
    """

    __slots__ = (
        *("__dict__", "__weakref__", "_config", "_plain_config", "_listeners", "_options"),
        *("_loop", "_stack", "_is_used"),
    )

    def __init__(
        self,
        snapshots: str | os.PathLike[str] | Snapshots | None,
        *,
        config: Any = None,
        listeners: Sequence[Listener] | None = None,
        **state: Any,
    ) -> None:
        self._options = options = as_options(snapshots)
        if options is not None and options.keep_best:
            raise ValueError(
                "A Job does not know which model is the best, so it takes no keep_best. Keep a "
                "copy of those weights as an attribute, or save them with tensorstore_fmt.save."
            )
        self._config, self._plain_config, self._listeners = config, plain_config(config), listeners
        self._loop: Loop | None = None
        self._stack: ExitStack | None = None
        self._is_used = False
        for name, value in state.items():
            setattr(self, name, value)
        if options is not None:
            values = self._attributes().packed()["value"]
            check(Part(lambda: {"job": values, "config": self._plain_config}))

    def __enter__(self) -> Self:
        if self._is_used or self._stack is not None:
            raise RuntimeError("A Job can be entered once. Make another to go on.")
        self._stack = ExitStack()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: types.TracebackType | None,
    ) -> None:
        stack, self._stack, self._is_used = self._stack, None, True
        if stack is not None:
            stack.__exit__(kind, error, traceback)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _RESERVED and name not in self.__slots__:
            raise AttributeError(
                f"State cannot be called {name!r}, since job.{name} is the job's own. Give it "
                "another name."
            )
        if type(value) not in _QUICK and name not in _RESERVED:
            loop = self._loop
            is_new = type(vars(self).get(name)) is not type(value) or loads_itself(value)
            if is_new and loop is not None and not loop.is_over and self._options is not None:
                loop.attributes.check(name, value)
                loop.host.follow_optimizers()
        object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"This job has no state called {name!r}. Give it a first value, as in "
            f"Job(..., {name}=...)."
        )

    @property
    def config(self) -> Any:
        """The config that was given. A restore never changes it."""
        return self._config

    @property
    def step(self) -> int:
        """How many steps the run has completed, over all its starts.

        :meta private:
        """
        # The reference lists it with the class, since Sphinx allows one target called `step`.
        return 0 if self._loop is None else self._loop.place.step

    @property
    def resume_verified(self) -> bool | None:
        """Whether the repeated steps have the first attempt's bits, or None if not compared."""
        return None if self._loop is None else self._loop.verified

    def steps(self, count: int | None = None) -> Iterator[int]:
        """Restore the newest snapshot, and loop over the steps that are left.

        A step ends when the loop asks for the next, and only then can a snapshot be taken.

        Args:
            count: The steps of the whole run. With None, it goes on until `stop`.

        Returns:
            An iterator of the steps' numbers, which count from 0.

        Raises:
            SettingsChanged: If the snapshot was made with settings that this start contradicts.
            Interrupted: From the iterator, after a stop signal, once the step is saved.
        """
        return self._start("steps", count).steps()

    def epochs(self, count: int | None = None) -> Iterator[int]:
        """Restore the newest snapshot, and loop over the epochs that are left.

        A resume inside an epoch runs its lines before `batches` again, and takes back what they
        change in the state. An epoch without `batches` is one step. It raises as `steps` does.

        Args:
            count: The epochs of the whole run. With None, it goes on until `stop`.

        Returns:
            An iterator of the epochs' numbers, which count from 0.
        """
        return self._start("epochs", count).epochs()

    def batches(self, loader: Iterable[B]) -> Iterator[tuple[int, B]]:
        """Loop over the batches that are left of this epoch. Each is one step.

        Args:
            loader: A `DataLoader`, a list of batches or any other iterable of batches.

        Returns:
            An iterator of pairs, as `enumerate` gives: a batch's index in the epoch, and the batch.
        """
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise TypeError(
                "job.batches takes a DataLoader, a list of batches or another iterable of batches, "
                f"not a {type(loader).__name__}."
            )
        return self._running("batches", "job.epochs(...)").batches(loader, sys._getframe(1))

    def log(self, **values: Any) -> None:
        """Add values to the run's curve and its progress bar. This never waits for a GPU.

        A name such as `val_accuracy` or `eval/f1` is a validation's. After a pass, so are the other
        names of that call, but for `loss` and those that begin with `train_`.

        Args:
            **values: Numbers, or tensors of one element. A resume compares the one called `loss`.
        """
        if "step" in values:
            raise ValueError("A logged value cannot be called 'step'. The job counts those itself.")
        if (loop := self._loop) is None or loop.is_over:
            self._entered()
            notify(f"job.log has no effect outside the loop, so {list(values)} are not recorded.")
        else:
            loop.log(values)

    def stop(self) -> None:
        """End the run for good after the present step, on all ranks. The loop ends by itself."""
        self._running("stop", "job.steps(...) or job.epochs(...)").asks_to_stop = True

    def _entered(self) -> ExitStack:
        if self._stack is None:
            raise RuntimeError("Use a Job inside its block: `with loops.Job(...) as job:`.")
        return self._stack

    def _running(self, method: str, loop: str) -> Loop:
        self._entered()
        if self._loop is None or self._loop.is_over:
            raise RuntimeError(f"job.{method} belongs inside the loop over {loop}.")
        return self._loop

    def _attributes(self) -> Attributes:
        return Attributes(vars(self), self._options.leave_out if self._options else (), self)

    def _start(self, unit: str, count: int | None) -> Loop:
        stack = self._entered()
        if self._is_used:
            raise RuntimeError(
                f"A Job has one loop, and job.{unit} would begin a second. Use `range` for an "
                "inner loop, and another Job with its own directory for a later phase."
            )
        if count is not None and (not hasattr(count, "__index__") or count < 0):
            raise ValueError(f"job.{unit} takes a whole number from 0, or None, and not {count!r}.")
        self._is_used = True
        place = Place(unit, None if count is None else operator.index(count))
        listeners = default_listeners() if self._listeners is None else self._listeners
        variables = Variables(sys._getframe(2), attributes := self._attributes())
        given = attributes, place, self._options, self._plain_config, listeners, variables
        self._loop = Loop(*given, stack)
        return self._loop


_RESERVED = frozenset(dir(Job))
