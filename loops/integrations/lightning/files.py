"""Lightning's own files across a run's starts: its log version, its logs and its `.ckpt` files.

A run may be killed before its first snapshot, and it writes such files between any two. So a small
record beside the snapshots says where they are and which are the run's own.
"""

import csv
import io
import os
import sys
from contextlib import ExitStack, suppress
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter
from lightning.pytorch.utilities import rank_zero_only

import tensorstore_fmt as tsf
from loops.integrations.patching import wrapped
from loops.runtime.secrets import masked_text

RECORD = "lightning-files"


class RunFiles:
    """The files of one trainer. Make it before anything asks a logger for its version."""

    def __init__(self, trainer: Any, directory: str | os.PathLike[str]) -> None:
        self._trainer, self._path = trainer, f"{os.fspath(directory).rstrip('/')}/{RECORD}"
        self._unversioned = [one for one in self._loggers() if one._version is None]
        self._unplaced = [one for one in self._savers() if getattr(one, "dirpath", "") is None]
        self._record: dict[str, Any] = {}
        self._written: set[str] = set()
        """The checkpoints so far. The record also has those of steps that are to be repeated."""
        self.began_from: str | None = None

    def _loggers(self, kind: Any = CSVLogger | TensorBoardLogger) -> list[Any]:
        return [one for one in self._trainer.loggers if isinstance(one, kind)]

    def _savers(self) -> list[Any]:
        return [one for one in self._trainer.callbacks if isinstance(one, ModelCheckpoint)]

    def wrote_last(self, ckpt_path: Any) -> bool:
        """Whether it is the checkpoint that the directory's newest run wrote last."""
        written = self._read().get("checkpoints", [])
        is_last = os.path.basename(name := _real(ckpt_path)).startswith("last")
        return name in (written if is_last else _newest_of(written))

    def _read(self) -> dict[str, Any]:
        with suppress(FileNotFoundError):
            return dict(tsf.load(self._path))
        return {}

    def rejoin(self, ckpt_path: Any, has_snapshots: bool) -> Any:
        """Take the places of the run's earlier starts, and give the checkpoint to begin from."""
        self._record, self._written = self._read(), set()
        for logger in self._unversioned:
            version = self._record.get("versions", {}).get(_name_of(logger))
            if version is not None and version != logger._version:
                self._move(logger, version)
        if self._record or has_snapshots:
            for logger in self._loggers(CSVLogger):
                if logger._experiment is None and getattr(rank_zero_only, "rank", 0) == 0:
                    logger._experiment = _KeepingWriter(logger.log_dir)
            cli = sys.modules.get("lightning.pytorch.cli")  # Importing it configures jsonargparse.
            for one in self._trainer.callbacks:
                if cli is not None and isinstance(one, cli.SaveConfigCallback):
                    one.overwrite = True  # The file that it finds is its own.
        # Such a file lacks the generators and the place in the data, so the steps are repeated.
        is_own = ckpt_path and _real(ckpt_path) in self._record.get("checkpoints", ())
        if is_own and self._record["began_from"] is None:
            ckpt_path = None
        self.began_from = ckpt_path and masked_text(str(ckpt_path))
        return ckpt_path

    def _move(self, logger: Any, version: int) -> None:
        """The tuner or an evaluation may have opened the next version already."""
        if logger._experiment is not None:
            logger.finalize("success")
        logger._version, logger._experiment = version, None
        for saver in self._unplaced:
            saver.dirpath = None

    def keep_folders(self, states: dict[str, Any]) -> None:
        """A `ModelCheckpoint` forgets its best models if its folder is another version's."""
        for saver in self._unplaced:
            before = states.get(saver.state_key, {}).get("dirpath")
            if before and _root_of(before) == _root_of(saver.dirpath):
                saver.dirpath = before

    def begin(self, stack: ExitStack) -> None:
        """The run holds its directory, and is about to take steps."""
        if self._trainer.is_global_zero:
            versions = {_name_of(one): one.version for one in self._unversioned}
            first: dict[str, Any] = {"began_from": self.began_from, "checkpoints": []}
            self._write(first | self._record | {"versions": versions})
        for saver in self._savers():
            stack.enter_context(wrapped(saver, "file_exists", self._exists))

    def _exists(self, exists: Any, filepath: str, trainer: Any) -> bool:
        """A repeated step's checkpoint replaces the first attempt's, and gets no "-v1"."""
        if not exists(filepath, trainer):
            return False
        name = _real(filepath)
        is_abandoned = name in self._record.get("checkpoints", ()) and name not in self._written
        return not trainer.strategy.broadcast(is_abandoned)

    def before_checkpoint(self, path: Any) -> None:
        self._written.add(name := _real(path))
        if self._trainer.is_global_zero and name not in self._record.get("checkpoints", [name]):
            self._write(self._record | {"checkpoints": [*self._record["checkpoints"], name]})

    def _write(self, record: dict[str, Any]) -> None:
        if record != self._record:
            tsf.save(record, self._path)
        self._record = record

    def _writers(self) -> list[Any]:
        return [one._experiment for one in self._loggers(CSVLogger) if one._experiment is not None]

    def state_dict(self) -> dict[str, Any]:
        if not self._trainer.is_global_zero:
            return {}
        for logger in self._loggers(TensorBoardLogger):
            if logger._experiment is not None:
                logger.experiment.flush()  # A resume does not log these steps again.
        tables = {
            one.metrics_file_path: {"file": _content(one), "pending": list(one.metrics)}
            for one in self._writers()
        }
        return {"began_from": self.began_from, "checkpoints": sorted(self._written), "csv": tables}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Take each `CSVLogger` back to a snapshot's rows, or to none for a run's beginning."""
        for writer in self._writers():
            saved = (state or {}).get("csv", {}).get(writer.metrics_file_path)
            if saved is not None:
                writer.metrics = saved["pending"]
                _replace_content(writer, saved["file"])
            elif isinstance(writer, _KeepingWriter):
                _replace_content(writer, b"" if state is None else _content(writer))
        self._written = set((state or {}).get("checkpoints", ()))
        self.began_from = (state or {}).get("began_from", self.began_from)


class _KeepingWriter(ExperimentWriter):
    def _check_log_dir_exists(self) -> None:
        """Lightning's own deletes the file, before it is known whether this start may go on."""


def _content(writer: Any) -> bytes:
    path = writer.metrics_file_path
    return bytes(writer._fs.cat_file(path)) if writer._fs.isfile(path) else b""


def _replace_content(writer: Any, content: bytes) -> None:
    path = writer.metrics_file_path
    writer.metrics_keys = next(csv.reader(io.StringIO(content.decode(errors="replace"))), [])
    if content:
        writer._fs.pipe_file(path, content)
    elif writer._fs.isfile(path):
        writer._fs.rm_file(path)


def _name_of(logger: Any) -> str:
    return f"{type(logger).__name__} {logger.root_dir}"


def _root_of(folder: Any) -> str:
    """The folder above the version's."""
    return os.path.dirname(os.path.dirname(str(folder)))


def _newest_of(paths: list[str]) -> list[str]:
    """`last.ckpt` is written after the file of the same step."""
    named = [one for one in paths if not os.path.basename(one).startswith("last")]
    return [one for one in named if "://" in one or os.path.exists(one)][-1:]


def _real(path: Any) -> str:
    return masked_text(str(path)) if "://" in str(path) else os.path.realpath(path)
