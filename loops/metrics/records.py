"""Measurements over time, such as step times and memory."""

import math
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Record:
    """One measurement.

    Args:
        name, value, unit: As they were recorded.
        timestamp: Seconds since the Unix epoch.
    """

    name: str
    timestamp: float
    value: float
    unit: str


class Recorder:
    """Keeps measurements over time. In `extras` it is saved with the run.

    Args:
        limit: How many of the latest records to keep for each name.
    """

    def __init__(self, limit: int = 10_000) -> None:
        if limit < 1:
            raise ValueError(f"A Recorder needs a limit of at least 1, not {limit}.")
        self._limit = limit
        self._records: dict[str, deque[Record]] = {}

    def record(self, name: str, value: float, unit: str = "") -> None:
        """Add a measurement, with the present time.

        Args:
            name, value, unit: Such as "throughput", 1250 and "tokens/s".
        """
        self._keep(Record(name, time.time(), float(value), unit))

    def names(self) -> list[str]:
        """List what has been measured.

        Returns:
            The names, in the order of their first records.
        """
        return list(self._records)

    def records(self, name: str) -> list[Record]:
        """Read the measurements of one name.

        Args:
            name: What was measured.

        Returns:
            A list of `Record`, oldest first.
        """
        return list(self._records.get(name, ()))

    def percentile(self, name: str, percent: float) -> float:
        """Sum up the measurements of one name.

        Args:
            name: What was measured.
            percent: From 0 to 100.

        Returns:
            The percentile, interpolated between the nearest values, or NaN if there is no record.
        """
        values = [record.value for record in self.records(name)]
        return float(np.percentile(values, percent)) if values else math.nan

    def state_dict(self) -> dict[str, Any]:
        return {"records": [astuple(r) for records in self._records.values() for r in records]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._records.clear()
        for fields in state["records"]:
            self._keep(Record(*fields))

    def _keep(self, record: Record) -> None:
        if record.name not in self._records:
            self._records[record.name] = deque(maxlen=self._limit)
        self._records[record.name].append(record)
