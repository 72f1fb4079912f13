"""One start of a job: its steps, epochs and passes, with the checkpointer's boundaries.

A resume inside an epoch restores twice. The first restore lets the script run the epoch's first
lines again, as it did then. The second, at `batches`, takes back whatever those have changed.
"""

import math
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from loops import events
from loops.data.source import length_of
from loops.engine.listeners import reason_for_the_end
from loops.engine.logs import logged_number
from loops.engine.trainer import alone_in_the_process
from loops.errors import notify
from loops.job.attributes import Attributes
from loops.job.data import JobData, parts_of
from loops.job.host import JobHost, Place
from loops.job.passes import END, Pass, pass_over
from loops.job.variables import Variables
from loops.runtime.ranks import all_ranks, reminding
from loops.runtime.readback import numbers
from loops.runtime.signals import Interrupted
from loops.snapshots.checkpointer import Checkpointer
from loops.snapshots.options import Snapshots
from loops.snapshots.policy import Boundary, Work
from loops.snapshots.scores import OF_A_VALIDATION
from loops.snapshots.snapshotter import Snapshotter
from loops.state.search import OF_THE_SCRIPT
from loops.verdict.self_check import SelfCheck
from tensorstore_fmt.internal import is_dtensor

_FEW_PASSES = 8


class Loop:
    """Starts or resumes a job. `stack` undoes its set-up, when the loop or else the block ends."""

    def __init__(
        self,
        attributes: Attributes,
        place: Place,
        options: Snapshots | None,
        config: Mapping[Any, Any],
        listeners: Sequence[events.Listener],
        variables: Variables,
        stack: ExitStack,
    ) -> None:
        self.attributes, self.place, self._config, self._stack = attributes, place, config, stack
        self.is_over = self.asks_to_stop = False
        self._in_step = self._in_epoch = self._is_started = False
        self._pass: Pass | None = None
        """That of the present epoch."""
        self._logs: dict[str, Any] = {}
        """What was logged in the present step."""
        self._latest: dict[str, Any] = {}
        self._plain_names: set[str] = set()
        """Those that were logged, and are not of a validation."""
        self._rate: Any = math.nan
        self._snapshotter: Snapshotter | None = None
        self.check: SelfCheck | None = None
        self._total_steps: int | None = None
        self._verified: bool | None = None
        stack.callback(self._let_go)
        stack.enter_context(alone_in_the_process())
        with reminding("A Job is waiting for the other processes. All must run its loop."):
            self._ranks = ranks = stack.enter_context(all_ranks())
        self._variables = variables
        self.host = host = JobHost(attributes, place, options, config, listeners, variables, ranks)
        stack.callback(host.optimizers.close)
        self._passes, self._has_workers = 0, bool(ranks.max(host.has_workers())[0])
        self._data = JobData(options.leave_out if options else ())
        stack.callback(self._data.close)
        if options is not None:
            self._snapshotter = Snapshotter(host.host(self._before_save, self._after_save))
            self.check = self._snapshotter.check
        self._checkpointer = stack.enter_context(Checkpointer(self._snapshotter, ranks))
        stack.push(self._end)
        if self._snapshotter is not None and options is not None:
            host.check_that_it_can_be_saved()
            self._snapshotter.open_if_only_to_read(options, ranks)
            stack.callback(self._snapshotter.close)
        self._start()
        stack.push(self._leave)

    # Starting and ending

    def _start(self) -> None:
        place, host, snapshotter = self.place, self.host, self._snapshotter
        resumed = snapshotter.resume() if snapshotter else None
        self._is_resumed, is_finished = resumed is not None, place.stop_reason is not None
        self._is_saved = is_finished and snapshotter is not None and snapshotter.had_finished
        steps, epochs = (place.count, None) if place.unit == "steps" else (None, place.count)
        if snapshotter is not None:
            snapshotter.had_finished = self._is_saved
            if not self._is_saved:
                snapshotter.require_writable()
        self._checkpointer.start(place.step, total_steps=steps)
        if snapshotter is not None and resumed is not None:
            compares = not (is_finished or snapshotter.is_new_branch)
            snapshotter.announce(resumed, compares=compares)
        self._is_started = True
        self._emit(
            events.RunStarted,
            host.model,
            dict(host.optimizers.by_name),
            host.device,
            snapshotter and snapshotter.directory.name,
            resumed and resumed.path,
            is_finished and resumed is not None,
            steps,
            epochs,
            self._config,
            0,
            place.unit == "epochs",
        )
        if snapshotter is not None:
            snapshotter.watch()
            if resumed is not None:
                host.regroup()
                host.finish(resumed)
            if snapshotter.is_new_branch:
                self._checkpointer.save(Boundary(place.step), "start", waits=True)
                self._is_saved = is_finished
        self.asks_to_stop = place.is_stopped

    def _finish(self) -> None:
        """The loop has run to its end, and the script goes on without the job."""
        if not self._is_saved:
            self._boundary("step")
        self._stack.close()

    def _leave(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            self._checkpointer.stop_if_saved()
        elif error is None:
            self._checkpointer.finish()
            if self.asks_to_stop and self.place.stop_reason is None:
                notify(
                    "The loop was left after job.stop(), so the run is not saved as finished, and "
                    "the next start goes on with it. Take the `break` out: the loop ends by itself."
                )
            elif self._snapshotter is not None and (self._in_step or self._in_epoch):
                notify(
                    f"The loop was left before its end, so the run is not saved at step "
                    f"{self.place.step}, and the next start goes on from its last snapshot. To end "
                    "a run for good, call job.stop() in place of `break` or `return`."
                )

    def _end(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._is_started:
            self._tell_verdict()
            if self._snapshotter is not None:
                self.host.note_end()
            finished = self.place.stop_reason is not None and self._is_saved
            self._emit(events.RunEnded, finished, reason_for_the_end(error, self.place.stop_reason))

    def _let_go(self) -> None:
        """A cycle with the job would keep the model alive after the script has dropped it."""
        self._verified, self.is_over = self.verified, True
        for name in ("attributes", "host", "_checkpointer", "_data", "_variables"):
            vars(self).pop(name, None)
        self._snapshotter = self.check = self._pass = None

    @property
    def verified(self) -> bool | None:
        return self._verified if self.check is None else self.check.verified

    # The script's loops

    def steps(self) -> Iterator[int]:
        place = self.place
        self._begin()
        while self._goes_on():
            self._begin_step(None)
            yield place.step
            self._require_open()
            self._end_step()
            self._boundary("step")
        self._finish()

    def epochs(self) -> Iterator[int]:
        place, had_a_pass = self.place, True
        self._begin()
        while self._goes_on():
            if place.in_epoch:
                self.host.epoch_start.go_back()
            elif self._snapshotter is not None:
                self.host.epoch_start.note(with_values=had_a_pass)
            self._pass, self._in_epoch = None, True
            yield place.epoch
            self._require_open()
            self._in_epoch, had_a_pass = False, self._pass is not None
            self._end_epoch()
        self._finish()

    def _begin(self) -> None:
        self._require_open()
        if self.check is not None:
            self._variables.begin()
            if self._is_resumed and not self.place.in_epoch:
                self._variables.set_results()
                self.check.note_lost(self._variables.lost())
                if not self._goes_on():
                    self._variables.report_no_round()

    def _goes_on(self) -> bool:
        self._require_open()
        return self.place.stop_reason is None

    def _require_open(self) -> None:
        if self.is_over:
            raise RuntimeError("This job's loop is over. Keep the loop inside the `with` block.")

    def _end_epoch(self) -> None:
        place, own = self.place, self._pass
        if own is None and place.in_epoch:
            raise RuntimeError(
                f"The snapshot is from inside job.batches in epoch {place.epoch}, and that epoch "
                "has now ended without calling it. What decides that belongs in Job(...)."
            )
        if own is not None and not own.is_over:
            own.end()
        if own is None or self._in_step:  # An epoch without batches is one step.
            self._end_step()
        if own is not None:
            self._add_row({}, True)
        place.epoch, place.in_epoch = place.epoch + 1, False
        self._variables.end_epoch()
        # The data's state is restored at `batches`, so snapshots keep to the passes if they can.
        if own is not None:
            place.is_stopped = bool(self._ranks.max(self.asks_to_stop)[0])
        else:
            self._boundary("step")

    def batches(self, loader: Iterable[Any], caller: types.FrameType) -> Iterator[tuple[int, Any]]:
        self._require_open()
        if not self._in_epoch:
            raise RuntimeError(
                "job.batches belongs inside `for epoch in job.epochs(...)`. To train on a loader "
                "for a number of steps, loop over job.epochs() and call job.stop() at that step."
            )
        if self._pass is not None:
            raise RuntimeError(
                "job.batches was called twice in one epoch. It is for the training data. Iterate "
                "over any other loader, such as the validation's, directly."
            )
        place, host = self.place, self.host
        own = self._pass = pass_over(loader, self._data)
        if self._snapshotter is not None:
            host.epoch_start.begin_pass(is_resumed=place.in_epoch)
            self._variables.begin_pass(caller, parts_of(loader))
            if host.current is None or host.current.loader is not loader:
                self._leave_to_the_pass(loader, self._snapshotter)
        stored, resumed_at = host.begin_pass(own), None
        if place.in_epoch and stored is not None and self.check is not None:
            own.go_on(stored, self._restore_again)
            self._variables.set_results()
            self.check.note_lost(self._variables.lost(is_after_a_pass=own.is_over))
            resumed_at = own.index
        else:
            own.begin(stored)
            place.in_epoch = True
            self._boundary("step")
        if place.count is not None and (length := length_of(loader)):
            self._total_steps = place.step - own.index + length * (place.count - place.epoch)
        return self._batches(own, resumed_at)

    def _batches(self, own: Pass, resumed_at: int | None) -> Iterator[tuple[int, Any]]:
        self._require_open()
        while not (own.is_over or self.place.is_stopped) and (batch := own.read()) is not END:
            self._begin_step(batch)
            yield own.index - 1, batch
            self._require_open()
            if own is not self._pass or own.is_over:
                raise RuntimeError("These batches are of an epoch that has ended.")
            self._end_step()
            self._boundary("step")
        if own.index == resumed_at:
            self._variables.report_no_round()
        if not own.is_over:
            own.end()
            self._boundary("evaluation")

    def _restore_again(self) -> None:
        resumed = self._snapshotter.restore() if self._snapshotter else None
        assert resumed is not None
        self.host.finish(resumed)
        self.asks_to_stop, self._logs = self.place.is_stopped, {}

    def _leave_to_the_pass(self, loader: Any, snapshotter: Snapshotter) -> None:
        """The script's names for the loader's parts are not state that is left behind."""
        held = set(map(id, parts_of(loader)))
        names = [OF_THE_SCRIPT + k for k, one in self.host.variables.items() if id(one) in held]
        snapshotter.found.leave_out = list(dict.fromkeys([*snapshotter.found.leave_out, *names]))

    # One step

    def _begin_step(self, batch: Any) -> None:
        self._in_step = True
        if self.check is not None:
            self.check.before_batch(batch)

    def log(self, values: Mapping[str, Any]) -> None:
        found = {}
        for name, value in values.items():
            if type(value) is Tensor and value.is_cpu and not value.ndim:
                found[name] = value.item()
            elif value is not None:
                whole = value.full_tensor() if is_dtensor(value) else value
                found[name] = logged_number(name, whole)
        follows_a_pass = self._pass is not None and self._pass.is_over and not self._in_step
        self.host.curve.add(self.place.step + (not follows_a_pass), found)
        self._latest |= found
        if follows_a_pass or not self._plain_names.issuperset(found):
            self._add_row(found, follows_a_pass)
        if follows_a_pass:
            self._emit(events.Logged, lambda: _read(found))
        else:
            self._logs |= found

    def _add_row(self, logged: Mapping[str, Any], follows_a_pass: bool) -> None:
        self._plain_names.update(name for name in logged if not OF_A_VALIDATION.search(name))
        has_scores = not self._plain_names.issuperset(logged)
        if self._snapshotter is not None and (follows_a_pass or has_scores):
            # Before its step's update, a validation is of the weights that the step began with.
            is_a_step = self._in_step or (self._in_epoch and self._pass is None)
            step = self.place.step + (is_a_step and not self.host.optimizers.await_an_update)
            self.host.curve.add_row(self.place.epoch, step, logged, ends=follows_a_pass)

    def _end_step(self) -> None:
        place, logs, self._logs, self._in_step = self.place, self._logs, {}, False
        place.step += 1
        if (rate := self.host.optimizers.end_step()) is not None:
            self._rate = rate
            if "learning_rate" not in logs:
                self.host.curve.add(place.step, {"learning_rate": rate})
        if (snapshotter := self._snapshotter) is not None:
            snapshotter.after_forward(None)
            difference = self._pass.difference if self._pass else None
            snapshotter.check.after_step(difference, (logs.get("loss", 0.0), 1.0))
        latest = self._latest
        self._emit(
            events.StepEnded,
            self._rate if type(self._rate) is float else math.nan,
            False,
            lambda: numbers([logs.get("loss", math.nan)])[0],
            lambda: _read(latest),
            lambda: _read(logs),
            None,
            0,
            "loss" in logs,
            self._total_steps,
        )
        self._tell_verdict()

    def _boundary(self, work: Work) -> None:
        place, checkpointer = self.place, self._checkpointer
        agreed = checkpointer.agree(work, self.asks_to_stop)
        place.is_stopped = bool(agreed[-1])
        ends = place.stop_reason is not None
        at = Boundary(place.step, work, ends=ends)
        if work == "evaluation":
            self._passes += 1
            at = at._replace(has_workers=self._has_workers, is_frequent=self._passes > _FEW_PASSES)
        try:
            checkpointer.between_steps(at, agreed)
        except Interrupted:
            self._is_saved = ends
            raise
        self._is_saved = ends

    # Events

    def _emit(self, kind: Any, *fields: Any) -> None:
        self.host.listeners.emit(kind(self.place.step, self.place.epoch, "simple", *fields))

    def _before_save(self, reason: str) -> None:
        self._variables.report_changes()
        self._emit(events.SnapshotStarted, reason)

    def _after_save(self, reason: str, background: bool, seconds: float) -> None:
        self._emit(events.SnapshotEnded, reason, background, seconds)

    def _tell_verdict(self) -> None:
        if (verdict := self._checkpointer.new_verdict()) is not None:
            self._emit(events.ResumeChecked, *verdict.event_fields)


def _read(logged: Mapping[str, Any]) -> dict[str, float]:
    return dict(zip(logged, numbers(list(logged.values())), strict=True))
