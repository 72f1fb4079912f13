"""Whether more memory can be filled before Linux refuses it, or kills the process for it."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_FOR_THREADS_AND_BUFFERS = 64 << 20
# By controller: where it is mounted, the files of its limit and its use, and its keys' prefix.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def has_room_for(size: int, root: Path = Path("/")) -> bool:
    """Whether so many bytes fit beside the most that the process has needed so far.

    A snapshot comes between steps, when their activations have been freed. The machine and its
    cgroups must have that room for each rank on it, since they all ask at the same time.
    """
    if sys.platform != "linux":
        return True
    import resource

    own = _numbers(root / "proc/self/status")
    size += 1024 * (own.get("VmHWM", 0) - own.get("VmRSS", 0)) + _FOR_THREADS_AND_BUFFERS
    for kind, used in ((resource.RLIMIT_DATA, "VmData"), (resource.RLIMIT_AS, "VmSize")):
        if 0 <= resource.getrlimit(kind)[0] < 1024 * own.get(used, 0) + size:
            return False
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return all(size * ranks <= free for free in _free_in_common(root))


def _free_in_common(root: Path) -> Iterator[int]:
    if (available := _numbers(root / "proc/meminfo").get("MemAvailable")) is not None:
        yield 1024 * available
    for controller, path in re.findall(
        r"(?m)^\d+:(|memory):/(.*)", _text(root / "proc/self/cgroup")
    ):
        mount, limit, use, prefix = _CGROUPS[controller]
        # Slurm sets the limit on the job, above the task's own group.
        for group in (root / mount / one for one in (Path(path), *Path(path).parents)):
            with suppress(ValueError):  # It is not mounted here, or its limit is "max".
                free = int(_text(group / limit)) - int(_text(group / use))
                stat = _numbers(group / "memory.stat")
                yield free + sum(
                    stat.get(f"{prefix}{lru}_file", 0) for lru in ("active", "inactive")
                )


def _numbers(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"(\w+):?[ \t]+(\d+)", _text(path))}


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""
