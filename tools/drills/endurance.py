"""Many snapshots in one run: memory, threads, file handles and time a snapshot stay flat.

    python -m tools.drills.endurance --rounds 2000

The run saves at every step, in the background, compressed and incremental. Its second tenth is
compared with its last. It needs Linux, for /proc.
"""

import os
import statistics
import time
from pathlib import Path

import loops

from . import command
from .jobs import KEEP, Options, Training, expect

# What each measure may gain, as a factor and then a sum. Threads, handles and files come and go
# with the save in flight.
ALLOWED = {
    "memory in KiB": (1, 4096),
    "threads": (1, 2),
    "file handles": (1, 2),
    "files in the directory": (1, 3),
    "processor time a snapshot in µs": (1.25, 0),
}


def drill(root, rounds, seed, timed=True, listeners=()):
    samples, clock = [], time.process_time()

    def measure(event):
        nonlocal clock
        if isinstance(event, loops.events.SnapshotEnded):
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            held = [len(os.listdir(f"/proc/self/{what}")) for what in ("task", "fd")]
            files = sum(len(names) for _, _, names in os.walk(root))
            before, clock = clock, time.process_time()
            memory = pages * os.sysconf("SC_PAGE_SIZE") >> 10
            samples.append((memory, *held, files, round((clock - before) * 1e6)))

    options = Options(background=True, compress=True, incremental=True)
    arguments = Training("simple", options, samples=rounds // 20 * 4, width=32_768).arguments(root)
    snapshots = loops.Snapshots(root, every_steps=1, keep_last=KEEP, **vars(options))
    arguments |= {"snapshots": snapshots, "plan": loops.Simple(20), "validation": None}
    loops.fit(**arguments, seed=seed, listeners=[measure, *listeners])

    counts, tenth, grown = {"snapshots": len(samples)}, len(samples) // 10, []
    for (name, (factor, gain)), values in zip(ALLOWED.items(), zip(*samples), strict=True):  # noqa: B905
        early, late = map(statistics.median_high, (values[tenth : 2 * tenth], values[-tenth:]))
        counts |= {f"{name}, early": early, f"{name}, late": late}
        if (timed or "time" not in name) and late > early * factor + gain:
            grown.append(f"{name} went from {early:,} to {late:,}")
    expect(not grown, ", and ".join(grown))
    return counts


if __name__ == "__main__":
    command.main(drill, __doc__.partition("\n")[0], rounds=2000, seed=0)
