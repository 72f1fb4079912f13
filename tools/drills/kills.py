"""SIGKILL at random moments: no committed snapshot is lost, and no result changes.

    python -m tools.drills.kills --rounds 1000

A job is started, killed and started again until it finishes. After each kill, every checkpoint in
its directory must be intact, and the last one that the job was told of must be there.
"""

import random
import shutil
from collections import Counter

from ..starts import Start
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
from .restarts import kill_after, restarts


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

    def work(rank):
        with no_complaints():
            return job.run(directory, receipts)

    # With no new receipt, the kill comes in the job's start-up.
    kill = kill_after(receipts, [0, 1, 1, 1, 2, 3], 0.04, chance)
    for _ in restarts(lambda: Start([work]), [kill] * most, expected):
        job.check(directory, *receipts.read())
        counts.update(["kills", f"kills of {job.name}", f"kills with {job.options}"])
        counts["kills that left an unfinished file"] += any(directory.rglob("*.tsf-partial"))
        unfinished = [path.name for path in directory.glob("weights/.*-step-*.tsf-partial")]
        counts["kills while weights were being kept"] += bool(unfinished)
        counts["kills in a change of base"] += any("-from-" not in name for name in unfinished)
        counts["kills that left checkpoints to prune"] += len(list(directory.glob("*.tsf"))) > KEEP
    expect(not leftovers(directory), f"{job} left {leftovers(directory)}")
    counts["jobs that ended with the bits of an unbroken one"] += 1
    shutil.rmtree(directory.parent)
    return counts


if __name__ == "__main__":
    command.main(drill, __doc__.partition("\n")[0], rounds=1000, seed=0, only="")
