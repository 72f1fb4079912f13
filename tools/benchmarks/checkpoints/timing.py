"""Interleaved medians, and control over the page cache."""

import gc
import os
import random
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch

Table = dict[str, dict[str, float]]
"""Figures by measure, and then by tool."""


class Samples:
    def __init__(self) -> None:
        self._values: defaultdict[str, defaultdict[str, list[float]]]
        self._values = defaultdict(lambda: defaultdict(list))

    def add(self, measure: str, tool: str, value: float) -> None:
        self._values[measure][tool].append(value)

    def add_highest(self, measure: str, tool: str, value: float) -> None:
        self._values[measure][tool] = [max([value, *self._values[measure][tool]])]

    def time(self, measure: str, tool: str, action: Callable[..., object], *args: object) -> Any:
        """Gives the action's result, so that freeing it is not part of the time."""
        gc.collect()
        results = []
        self.add(measure, tool, milliseconds(lambda: results.append(action(*args))))
        return results.pop()

    def paired_ratio(self, measure: str, tool: str, other: str) -> float:
        """The median of the rounds' own ratios, from which the machine's drift cancels out."""
        pairs = zip(self._values[measure][tool], self._values[measure][other], strict=True)
        return median(one / another for one, another in pairs)

    def medians(self) -> Table:
        return {
            measure: {tool: median(values) for tool, values in tools.items()}
            for measure, tools in self._values.items()
        }


def milliseconds(action: Callable[..., object], *args: object) -> float:
    """Includes the work that the action leaves on a GPU's main stream."""
    _settle()
    start = time.perf_counter()
    action(*args)
    _settle()
    return (time.perf_counter() - start) * 1e3


def _settle() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()


def extra_memory(action: Callable[..., object], *arguments: object) -> float:
    """The rise of the peak resident size, mapped file pages included, in MiB. Linux only."""

    def resident(field: str) -> float:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    action(*arguments)
    return resident("VmHWM") - before


def interleaved(names: Iterable[str], rounds: int) -> Iterator[str]:
    """Every name once a round, in an order that changes."""
    order, shuffler = list(names), random.Random(0)
    for _ in range(rounds):
        shuffler.shuffle(order)
        yield from order


def files(path: Path) -> list[Path]:
    return [found for found in (path, *path.rglob("*")) if found.is_file()]


def disk_size(path: Path) -> int:
    return sum(file.stat().st_size for file in files(path))


def evict(path: Path) -> None:
    for file in files(path):
        with file.open("rb") as handle:
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(path: Path) -> None:
    for file in files(path):
        with file.open("rb", buffering=0) as handle:
            while handle.read(1 << 20):
                pass


def remove(path: Path) -> None:
    """Also waits for the file system, so that the next tool does not pay for this."""
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    os.sync()
