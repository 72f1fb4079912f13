"""The snapshots, the self-check and the signals of a run whose loop belongs to another library."""

import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import metadata
from typing import Any

import torch
from torch import nn

import tensorstore_fmt as tsf
from loops.engine.optimizers import optimizer_state
from loops.engine.settings import environment, flat
from loops.engine.weights import Fingerprints
from loops.errors import SettingsChanged, notify
from loops.runtime import wrappers
from loops.runtime.device import device_at
from loops.runtime.ranks import RankGroup, all_ranks
from loops.runtime.signals import Interrupted, StopSignal, stop_message
from loops.snapshots.evidence import Subject
from loops.snapshots.parts import Part, Parts, state_of
from loops.snapshots.reading import read_record
from loops.snapshots.self_check import CHANGED, SelfCheck, Verdict
from loops.snapshots.settings import Comparison, Settings
from loops.snapshots.snapshotter import Snapshots, Snapshotter
from tensorstore_fmt.internal import LoopRecord, PhaseProgress, Progress, Row, Stage, check

_STEPS_AFTER_A_SIGNAL = 2


def require_version(library: str, oldest: str) -> None:
    """An older version has other private methods, and would pass our overrides by in silence."""
    found = metadata.version(library)
    # Each of the libraries depends on this one.
    from packaging.version import Version

    if Version(found).release < Version(oldest).release:
        raise ImportError(f"{library} is at {found}, and must be at {oldest} or later.")


@contextmanager
def replaced(holder: object, **values: Any) -> Iterator[None]:
    """Give an object other attributes for the length of a block."""
    own = vars(holder)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            del own[name]
        own.update(before)


def _above_progress_bars() -> AbstractContextManager[Any]:
    """A line that is printed in this block does not run into one of tqdm's bars."""
    tqdm = sys.modules.get("tqdm")
    return nullcontext() if tqdm is None else tqdm.tqdm.external_write_mode(file=sys.stderr)


def loop_part(
    step: int,
    epoch: int,
    *,
    stop_reason: str | None = None,
    curve: Sequence[Row] = (),
    left_out: Iterable[str] = (),
) -> Part:
    """The record by which `tsf inspect`, `tsf plot` and `read_weights` know a run."""
    losses = [row.validation_loss for row in curve if row.validation_loss is not None]
    last, least = (losses[-1], min(losses)) if losses else (None, None)
    phase = PhaseProgress("simple", epoch, step, last, least, curve=tuple(curve))
    stage = Stage.TRAINING if stop_reason is None else Stage.FINISHED
    progress = Progress(stage, step, (phase,), stop_reason)
    return Part(LoopRecord("SimpleLoopState", progress, tuple(left_out)).to_plain)


def require_trainer(file: tsf.File, name: str) -> None:
    """Refuse a snapshot that another kind of trainer took."""
    tree = file.lazy()
    record = tree.get("trainer") if isinstance(tree, dict) else None
    if (found := record.get("name") if isinstance(record, dict) else None) != name:
        raise SettingsChanged(
            f"{file.path} is a snapshot of {found or 'another program'}, and this is a run of "
            f"{name}. Use another directory. loops.read_weights reads a snapshot's weights."
        )


def pending_gradients(parameters: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    """What a snapshot in the middle of an accumulation must hold, by the parameter's number."""
    return {number: one.grad for number, one in enumerate(parameters) if one.grad is not None}


def set_gradients(parameters: Sequence[torch.Tensor], saved: Mapping[int, torch.Tensor]) -> None:
    for number, parameter in enumerate(parameters):
        parameter.grad = saved[number].to(parameter.device) if number in saved else None


class Buckets:
    """How DDP has grouped the gradients, which from three ranks up decides the order of its sums.

    DDP regroups them after its first step, in the order in which they arrived. `regroup` makes
    them arrive in the saved order, without a forward pass.
    """

    def __init__(self, models: Iterable[nn.Module], ranks: RankGroup) -> None:
        found = [one for model in models for one in wrappers.replicas(model)]
        regroups = (one for one in found if not (one.find_unused_parameters or one.static_graph))
        self._replicas: list[Any] = list(regroups) if ranks.size > 2 else []
        self._orders: dict[int, list[int]] = {}

    def state_dict(self) -> dict[int, list[int]]:
        for index, replica in enumerate(self._replicas):
            if index in self._orders:
                continue
            if replica._has_rebuilt_buckets or replica.reducer._rebuild_buckets():
                replica._has_rebuilt_buckets = True
                numbers = {id(one): number for number, one in enumerate(replica.parameters())}
                buckets = replica.reducer._get_zeros_like_grad_buckets()
                self._orders[index] = [numbers[id(p)] for one in buckets for p in one.parameters()]
        return dict(self._orders)

    def regroup(self, orders: Mapping[int, list[int]]) -> None:
        """All ranks must call this together."""
        for index, replica in enumerate(self._replicas):
            if index in orders and not replica._has_rebuilt_buckets:
                parameters = list(replica.parameters())
                pending = pending_gradients(parameters)
                set_gradients(parameters, {})
                replica.reducer.prepare_for_forward()
                replica.reducer.prepare_for_backward([])
                for parameter in (parameters[number] for number in orders[index]):
                    parameter.backward(torch.zeros_like(parameter))
                set_gradients(parameters, pending)


class CheckedSteps:
    """Gives a `SelfCheck` its steps, from the calls that another library's loop has."""

    def __init__(self) -> None:
        self.check: SelfCheck | None = None
        self.verified: bool | None = None
        self._loss: Any = None
        """The sum of this step's losses so far, or None before it has begun."""

    def begin(self, batch: Any = None) -> None:
        """Call this before each forward pass. The first of a step counts."""
        if self._loss is None:
            self._loss = 0.0
            if self.check is not None:
                self.check.before_step(batch)

    def add_loss(self, loss: Any) -> None:
        self.begin()
        if torch.is_tensor(loss):
            self._loss = self._loss + loss.detach().float().mean()

    def end(self, in_data: str | None) -> None:
        """Call this after the update, while the gradients are still there."""
        self.begin()
        loss, self._loss = self._loss, None
        if self.check is not None:
            self._tell(self.check.after_step(partial(float, loss), in_data))

    def follow(self, check: SelfCheck) -> None:
        """A snapshot or a restore has come between two batches, so what follows is a step."""
        self.check, self._loss = check, None

    def conclude(self) -> None:
        if self.check is not None:
            self._tell(self.check.conclude())

    def _tell(self, verdict: Verdict | None) -> None:
        if verdict is not None and self.check is not None:
            self.verified = self.verified is not False and verdict.verified
            with _above_progress_bars():
                verdict.tell(self.check.ranks)


class RunSettings:
    """The settings of a start. A change gets a notice, unless it could have no effect."""

    def __init__(
        self,
        groups: Mapping[str, Mapping[str, Any]],
        model: nn.Module,
        device: torch.device,
        ranks: RankGroup,
    ) -> None:
        """`groups` has "training", and "limits" for what decides how long the run is."""
        own: Settings = {
            group: {
                name: text
                for key, value in values.items()
                for name, text in flat(key, value).items()
            }
            for group, values in groups.items()
        }
        own["environment"] = environment(model, device_at(device), ranks)
        self._now: Settings = ranks.broadcast(own)

    def state_dict(self) -> Settings:
        return self._now

    def notices(self, file: tsf.File) -> list[str]:
        """Raises `SettingsChanged` for a finished run."""
        old, progress = file.load("trainer", "settings"), read_record(file).progress
        has_work = progress.stage is not Stage.FINISHED or old.get("limits") != self._now.get(
            "limits"
        )
        return Comparison(
            old, self._now, {}, str(file.path), progress, has_work, (), True
        ).notices()


def announce(
    check: SelfCheck, path: str, step: int, notices: list[str], obstacle: str | None = None
) -> None:
    """Say that a snapshot has been restored, and have the steps that follow compared."""
    if check.ranks.rank == 0:
        print(f"Resuming from {path} at step {step}.", file=sys.stderr)
    for notice in notices:
        notify(notice)
    check.resumed(step, CHANGED if notices else obstacle)


class HostedRun:
    """One start of a Transformers or Lightning run. All ranks make every call.

    The trainer names its parts and says where a step begins and ends. This decides when to save
    and when to stop.
    """

    settings: RunSettings

    def __init__(self, name: str, options: Snapshots, subject: Subject, stack: ExitStack) -> None:
        self.name, self.subject = name, subject
        self.ranks = stack.enter_context(all_ranks())
        self.snapshotter = Snapshotter(options, self.ranks, subject)
        self.snapshotter.open()
        stack.push(self.snapshotter.close)
        self.steps = CheckedSteps()
        self.steps.follow(self.snapshotter.check)
        self.signals = StopSignal()
        self.fingerprints = Fingerprints()
        self.metadata: dict[str, str] = {}
        self._notices: list[str] = []
        self._step: int | None = None
        self._turns = 0
        self._leaving: tuple[int, int] | None = None
        """The signal that has come, and the step of its snapshot."""

    def own_parts(self) -> Parts:
        """What every snapshot's record `trainer` starts with."""
        return {
            "name": Part(lambda: self.name),
            "settings": Part(self.settings.state_dict),
            "check": self.snapshotter.check,
        }

    def admit(self, file: tsf.File) -> int:
        """Check that the snapshot fits this start, and give its step."""
        require_trainer(file, self.name)
        self._notices = self.settings.notices(file)
        self._step = read_record(file).progress.step
        self.snapshotter.check.load_state_dict(file.load("trainer", "check"))
        return self._step

    def resumed(self, path: str) -> None:
        assert self._step is not None
        obstacle = "it is a new branch." if self.snapshotter.is_branching else None
        announce(self.snapshotter.check, path, self._step, self._notices, obstacle)
        if self._notices:
            self.snapshotter.abandon_later_weights()

    def between_steps(
        self,
        step: int,
        parts: Callable[[], Parts],
        *,
        wanted: bool = False,
        best: bool = False,
        last: bool = False,
    ) -> None:
        """Take a snapshot if the trainer wants one or one is due, and stop if a signal has come."""
        snapshotter, passed = self.snapshotter, range((self._step or 0) + 1, step + 1)
        number, late = self.ranks.max(self.signals.received or 0, snapshotter.is_late())
        self._step, self._turns = step, self._turns + 1
        snapshotter.keep_weights(passed, parts, self.metadata)
        due = late or any(snapshotter.due(one, is_best=False, late=False) for one in passed)
        save = partial(self._save, step, parts, best=best)
        if self._leaving is None and number:
            save(waits=True)
            self._leaving = int(number), step
        elif self._leaving is None and (wanted or due or last):
            save(waits=last)
        elif self._turns == 1:
            # An unstorable value should show now, and not hours into the run.
            check(state_of(parts(), self.ranks), compress=snapshotter.options.compress)
        if self._leaving is not None:
            more = _STEPS_AFTER_A_SIGNAL * snapshotter.options.check_after_signal
            if last or step >= self._leaving[1] + more:
                self._interrupt(signal.Signals(self._leaving[0]), self._leaving[1])
        if self._turns == 1:
            snapshotter.try_overlap(self.subject.trained())

    def finish(self) -> None:
        """The run takes no more steps. This waits until its snapshots are on disk."""
        self.snapshotter.wait()
        self.steps.conclude()

    def _save(self, step: int, parts: Callable[[], Parts], *, best: bool, waits: bool) -> None:
        snapshotter = self.snapshotter
        # The best weights would be lost with a snapshot that is dropped.
        alone = [] if best else list(snapshotter.left_alone.values())
        snapshotter.save(
            step,
            parts(),
            best=best,
            background=snapshotter.options.background and not waits,
            overlap=[*alone, *optimizer_state(self.subject.optimizers.values(), alone)],
            metadata=self.metadata,
        )
        self.steps.follow(snapshotter.check)

    def _interrupt(self, received: signal.Signals, step: int) -> None:
        self.finish()
        if self.ranks.rank == 0:
            with _above_progress_bars():
                print(stop_message(received, step, self.snapshotter.directory), file=sys.stderr)
        raise Interrupted(received)
