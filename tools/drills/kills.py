"""SIGKILL at random moments: no committed snapshot is lost, and no result changes.

    python -m tools.drills.kills --rounds 1000

A job is started, killed and started again until it finishes. After each kill, every checkpoint in
its directory must be intact, and the last one that the job was told of must be there.
"""

import multiprocessing
import os
import random
import shutil
import signal
import time
from collections import Counter
from contextlib import suppress

from . import command
from .jobs import (
    EVERY_OPTION,
    KEEP,
    LARGE,
    PLANS,
    History,
    Receipts,
    Saves,
    Training,
    expect,
    leftovers,
    no_complaints,
)
from .places import OnS3, OnTwoRanks, s3


def jobs(chance):
    """Each kind in turn, so that a few rounds meet them all."""
    while True:
        for options in zip(*(chance.sample(EVERY_OPTION, 8) for _ in range(7)), strict=True):
            yield Saves(options[0], steps=12, size=300_000)
            yield Saves(options[1], steps=6, size=LARGE)
            yield OnTwoRanks(Saves(options[2], steps=12, size=100_000))
            yield OnS3(Saves(options[3], steps=6, size=chance.choice([500, 500, LARGE // 2])))
            for plan, chosen in zip(PLANS, options[4:], strict=True):
                yield Training(plan, chosen, workers=chance.choice([0, 0, 0, 1]))
            yield History(options=options[0])


def drill(root, rounds, seed, each=6, only=""):
    """`each` is the most kills that one job gets. `only` is the name of a kind of job."""
    chance, counts, unbroken = random.Random(seed), Counter(), {}
    with s3(apart=True):
        for job in (job for job in jobs(chance) if only in ("", job.name)):
            if counts["kills"] >= rounds:
                break
            # Options do not change a job's result. This also imports all that the children need.
            key = job.name, getattr(getattr(job, "job", job), "size", None)
            if key not in unbroken:
                unbroken[key] = job.run(root / str(len(unbroken)) / "unbroken", Receipts())
            most = min(each, rounds - counts["kills"])
            counts += _kill_and_finish(job, root / "job" / "run", unbroken[key], most, chance)
    expect(counts["kills"], "no job was killed")
    return counts


def _kill_and_finish(job, directory, expected, most, chance):
    counts, receipts = Counter(), Receipts()
    while counts["kills"] < most and _killed(job, directory, receipts, expected, chance):
        job.check(directory, *receipts.read())
        counts.update(["kills", f"kills of {job.name}", f"kills with {job.options}"])
        counts["kills that left an unfinished file"] += any(directory.rglob("*.tsf-partial"))
        unfinished = [path.name for path in directory.glob("weights/.*-step-*.tsf-partial")]
        counts["kills while weights were being kept"] += bool(unfinished)
        counts["kills in a change of base"] += any("-from-" not in name for name in unfinished)
        counts["kills that left checkpoints to prune"] += len(list(directory.glob("*.tsf"))) > KEEP
    _finish(job, directory, receipts, expected)
    expect(not leftovers(directory), f"{job} left {leftovers(directory)}")
    counts["jobs that ended with the bits of an unbroken one"] += 1
    shutil.rmtree(directory.parent)
    return counts


def _finish(job, directory, receipts, expected):
    with no_complaints():
        expect(job.run(directory, receipts) == expected, f"{job} ended with other bits")


def _killed(job, directory, receipts, expected, chance):
    """Kill it in its start-up, or at a random time after it has committed a few steps."""
    child = multiprocessing.get_context("fork").Process(
        target=_finish, args=(job, directory, receipts, expected)
    )
    wanted = receipts.read()[1] + chance.choice([0, 1, 1, 1, 2, 3])
    child.start()
    os.setpgid(child.pid, child.pid)
    while receipts.read()[1] < wanted and child.is_alive():
        time.sleep(0.001)
    time.sleep(chance.uniform(0, 0.04))
    if isinstance(job, OnTwoRanks):
        kill_group(child)
    child.kill()
    child.join()
    expect(child.exitcode in (0, -signal.SIGKILL), f"{job} failed with status {child.exitcode}")
    return child.exitcode != 0


def kill_group(leader):
    """Kill a job's ranks, and wait until none can write or holds a lock."""
    with suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGKILL)
    leader.join()
    while any(_runs_in_group(name, leader.pid) for name in os.listdir("/proc") if name.isdigit()):
        time.sleep(0.005)


def _runs_in_group(process, group):
    with suppress(OSError), open(f"/proc/{process}/stat") as status:
        state, _, its_group, *rest = status.read().rpartition(")")[2].split()
        threads = int(rest[14])
        return int(its_group) == group and (state != "Z" or threads > 1)
    return False


if __name__ == "__main__":
    command.main(drill, __doc__.partition("\n")[0], rounds=1000, seed=0, only="")
