"""Summaries for TensorBoard."""

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from loops import events, gradients
from loops.listeners.scalars import scalars_of
from tensorstore_fmt.internal import is_dtensor, missing_extra


class TensorBoard:
    """Writes the loss, metrics, learning rate and gradient norms, and each validation and epoch.

    When a run goes back to a snapshot, TensorBoard is told to drop the later steps, so that it
    shows each step once. Gradient norms are taken after the gradient transforms, and are left out
    for sharded parameters, since rank 0 has only a part.

    Args:
        directory: A local directory.
        every_seconds: The least time between two steps that are written.

    Raises:
        MissingExtra: If the tensorboard package is not installed.
    """

    observer = True

    def __init__(self, directory: str | os.PathLike[str], every_seconds: float = 30.0) -> None:
        try:
            import tensorboard.summary.writer.record_writer  # noqa: F401
        except ImportError as error:
            raise missing_extra("The TensorBoard listener", "tensorboard") from error
        if "://" in os.fspath(directory):
            raise ValueError("The TensorBoard listener writes to a local directory, not to a URL.")
        if not every_seconds >= 0:
            raise ValueError(
                f"TensorBoard: every_seconds is {every_seconds}; it must be 0 or more."
            )
        self._directory = Path(directory)
        self._every_seconds = every_seconds
        self._writer: Any = None
        self._parameters: dict[str, torch.Tensor] = {}
        self._due = 0.0
        self._newest: tuple[int, dict[str, float]] = (0, {})
        """The last step that has values, and those values."""

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.StepEnded() if time.monotonic() >= self._due:
                self._due = time.monotonic() + self._every_seconds
                values = {"loss": event.loss, "learning_rate": event.learning_rate, **event.metrics}
                self._write(event.step, "step/", values | event.logs)
                self._write(event.step, "gradient_norm/", self._norms())
            case events.ValidationEnded() | events.EpochEnded():
                self._write(event.step, "", scalars_of(event))
            case events.RunStarted():
                self._start(event)
            case events.RunEnded():
                self._close()

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._newest[0], "values": dict(self._newest[1])}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._newest = state["step"], dict(state["values"])

    def _start(self, event: events.RunStarted) -> None:
        from loops.runtime.wrappers import bare_name

        self._close()
        self._parameters = {
            bare_name(event.model, name): parameter
            for name, parameter in event.model.named_parameters()
            if not is_dtensor(parameter)
        }
        self._due = 0.0
        # The snapshot's own step is dropped too, because its validation may have come after the
        # snapshot. What the step had by then is written again.
        self._writer = _EventFile(self._directory, event.step)
        step, values = self._newest if event.resumed_from else (0, {})
        self._newest = step, values
        if step == event.step:
            self._writer.add(step, values)

    def _norms(self) -> dict[str, float]:
        norms = gradients.norms(self._parameters)
        if not norms:
            return {}
        each = torch.stack(list(norms.values()))
        return {"all": float(each.norm()), **dict(zip(norms, each.tolist(), strict=True))}

    def _write(self, step: int, prefix: str, values: Mapping[str, float]) -> None:
        if step != self._newest[0]:
            self._newest = step, {}
        tagged = {prefix + name: value for name, value in values.items()}
        self._newest[1].update(tagged)
        self._writer.add(step, tagged)

    def _close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None


class _EventFile:
    """An event file whose name sorts after the earlier ones, which is the order they are read in.

    `SummaryWriter` names its file by the clock alone, which goes wrong for two starts within a
    second, or on a machine whose clock is behind.
    """

    def __init__(self, directory: Path, first_step: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        directory.mkdir(parents=True, exist_ok=True)
        earlier = re.findall(r"events\.out\.tfevents\.(\d+)", " ".join(os.listdir(directory)))
        stamp = max([int(time.time()), *(int(other) + 1 for other in earlier)])
        self._event = event_pb2.Event
        self._records = RecordWriter((directory / f"events.out.tfevents.{stamp}.loops").open("xb"))
        self._append(file_version="brain.Event:2")
        self._append(step=first_step, session_log={"status": event_pb2.SessionLog.START})

    def add(self, step: int, values: Mapping[str, float]) -> None:
        scalars = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
        self._append(step=step, summary={"value": scalars})

    def close(self) -> None:
        self._records.close()

    def _append(self, **fields: Any) -> None:
        self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())
        # The steps before a snapshot are never run again, so a kill must not lose them.
        self._records.flush()
