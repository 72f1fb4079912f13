"""Summaries for TensorBoard."""

import io
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from loops import events, gradients
from loops.listeners.files import LogFolder, append, copy
from loops.listeners.owners import Owner
from loops.listeners.scalars import scalars_of
from tensorstore_fmt.internal import is_dtensor, missing_extra

_OWN_FILES = "events.out.tfevents.*.loops"


class TensorBoard(LogFolder):
    """Writes the loss, metrics, learning rate and gradient norms, and each validation and epoch.

    When a run goes back to a snapshot, TensorBoard is told to drop the later steps, so that it
    shows each step once. `step/gradient_norm` is taken before the gradient transforms. The norms of
    single parameters are taken after them, and are left out for sharded parameters.

    Args:
        directory: A local directory. If it has another run's events, this run's go to a subfolder.
        every_seconds: The least time between two steps that are written.

    Raises:
        MissingExtra: If the tensorboard package is not installed.
    """

    _KIND, _PATTERN = "tensorboard", "*tfevents*"

    def __init__(self, directory: str | os.PathLike[str], every_seconds: float = 30.0) -> None:
        try:
            import tensorboard.summary.writer.record_writer  # noqa: F401
        except ImportError as error:
            raise missing_extra("The TensorBoard listener", "tensorboard") from error
        super().__init__(directory)
        if not every_seconds >= 0:
            raise ValueError(
                f"TensorBoard: every_seconds is {every_seconds}; it must be 0 or more."
            )
        self._every_seconds = every_seconds
        self._file = Path()
        self._unwritten = io.BytesIO()
        self._parameters: dict[str, torch.Tensor] = {}
        self._due = 0.0
        self._has_earlier_steps = False
        """The snapshot has values of this listener. If not, unknown events are another run's."""
        self._newest: tuple[int, dict[str, float]] = (0, {})
        """The last step that has values, and those values."""

    def _hear(self, event: events.Event) -> None:
        match event:
            case events.StepEnded() if time.monotonic() >= self._due:
                self._due = time.monotonic() + self._every_seconds
                self._add(event.step, "step/", event.metrics | scalars_of(event))
                self._add(event.step, "gradient_norm/", self._norms())
            case events.ValidationEnded() | events.EpochEnded() | events.Logged():
                self._add(event.step, "", scalars_of(event))
            case events.RunStarted():
                self._begin(event)
            case events.RunEnded():
                self._newest, self._parameters = (0, {}), {}

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._newest[0], "values": dict(self._newest[1]), **super().state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._newest = state["step"], dict(state["values"])

    def _begin(self, event: events.RunStarted) -> None:
        from loops.runtime.wrappers import bare_name

        self._parameters = {
            bare_name(event.model, name): parameter
            for name, parameter in event.model.named_parameters()
            if not is_dtensor(parameter)
        }
        self._due, self._unwritten = 0.0, io.BytesIO()
        self._has_earlier_steps = bool(self._newest[1])
        # The snapshot's own step is dropped too, because its validation may have come after the
        # snapshot. What the step had by then is written again.
        self._encode(file_version="brain.Event:2")
        self._encode(step=event.step, session_log={"status": "START"})
        if self._newest[0] == event.step:
            self._add(event.step, "", self._newest[1])

    def _norms(self) -> dict[str, float]:
        norms = gradients.norms(self._parameters)
        if not norms:
            return {}
        each = torch.stack(list(norms.values()))
        return {"all": float(each.norm()), **dict(zip(norms, each.tolist(), strict=True))}

    def _add(self, step: int, prefix: str, values: Mapping[str, float]) -> None:
        if step != self._newest[0]:
            self._newest = step, {}
        tagged = {prefix + name: value for name, value in values.items()}
        self._newest[1].update(tagged)
        scalars = [{"tag": tag, "simple_value": value} for tag, value in tagged.items()]
        self._encode(step=step, summary={"value": scalars})

    def _encode(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = Event(wall_time=time.time(), **fields)
        RecordWriter(self._unwritten).write(event.SerializeToString())

    def _may_continue(self, unknown: Owner) -> bool:
        return self._has_earlier_steps and super()._may_continue(unknown)

    def _open(self, owner: Owner, source: Owner | None) -> None:
        """Name an event file that sorts after the earlier ones, which is the order of reading.

        `SummaryWriter` names its file by the clock alone, which goes wrong for two starts within a
        second, or on a machine whose clock is behind.
        """
        super()._open(owner, source)
        if source and self._has_earlier_steps and not self._is_taken(owner.number):
            for file in self._numbered(source.number).glob(_OWN_FILES):
                copy(file, self._folder / file.name)
        earlier = re.findall(r"events\.out\.tfevents\.(\d+)", " ".join(os.listdir(self._folder)))
        stamp = max([int(time.time()), *(int(other) + 1 for other in earlier)])
        self._file = self._folder / _OWN_FILES.replace("*", str(stamp))
        for attempt in () if self._start.step else list(self._folder.glob(_OWN_FILES)):
            attempt.unlink()

    def _write(self) -> None:
        if self._unwritten.tell():
            append(self._file, self._unwritten.getvalue())
            self._unwritten = io.BytesIO()
