"""SIGKILL and SIGTERM inside Transformers, Lightning and Accelerate, on one rank and on several.

    python -m tools.drills.trainers [--only WORDS] [--rounds N]

In each round, a script is stopped at random moments, half of them inside a save, and started again
until it ends. It must end on the bits and the logs of an unbroken run, with no false alarm. On
fixed data it must also give the stock class's bits.
"""

import importlib
import logging
import multiprocessing
import os
import random
import re
import signal
import socket
import sys
import time
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path

import tensorstore_fmt as tsf

from . import command
from .jobs import expect
from .trainer_jobs import SCRIPTS, Job

CASES = {
    "1 rank": (1, {"workers": 2}),
    "2 ranks": (2, {"workers": 1}),
    "3 ranks": (3, {"samples": 74}),
    "a stream on 1 rank": (1, {"stream": True, "workers": 2}),
    "a stream on 2 ranks": (2, {"stream": True, "samples": 53}),
    "FSDP2 on 2 ranks": (2, {"sharded": True}),
    "FSDP2's plugin on 2 ranks": (2, {"plugin": True}),
}
_STOPS_IN_A_ROUND = 3
_LONGEST_SECONDS = 120
_fork = multiprocessing.get_context("fork")


def drill(root, rounds, seed, only):
    """`only` is a regular expression for names such as "lightning, 2 ranks"."""
    importlib.import_module("torch._dynamo")  # Or each process's first optimizer would.
    counts = Counter()
    named = ((f"{script}, {case}", script, case) for script in SCRIPTS for case in CASES)
    for number, (name, script, case) in enumerate(one for one in named if re.search(only, one[0])):
        ranks, options = CASES[case]
        if script == "lightning" and "plugin" in options:
            continue
        job = Job(str(root / f"{number}"), ballast=1 << 20, **options)
        _compare_with_stock(script, job, ranks)
        unbroken = Start(script, job, ranks).outcomes()
        for round in range(rounds):
            broken = replace(job, directory=f"{job.directory}-{round}")
            _stop_and_resume(
                script, broken, ranks, unbroken, random.Random(f"{seed} {name} {round}"), counts
            )
        counts["cases"] += 1
        print(f"{name:40} ends on the unbroken run's bits", flush=True)
    expect(counts["cases"], f"no case matches {only!r}")
    expect(counts["kills inside a save"], "no kill came inside a save")
    return counts


def _compare_with_stock(script, job, ranks):
    job = replace(job, fixed=True, ballast=0)
    options = {"save_strategy": "no"} if script == "transformers" else {}
    ours = Start(script, replace(job, directory=f"{job.directory}-fixed"), ranks).outcomes()
    stock = replace(
        job, directory=f"{job.directory}-stock", stock=True, every=10**6, options=options
    )
    theirs = Start(script, stock, ranks).outcomes()
    expect(ours == theirs, f"{script} differs from the stock class: {ours} and {theirs}")


def _stop_and_resume(script, job, ranks, unbroken, rng, counts):
    steps = sorted(rng.sample(range(2, unbroken[0]["steps"] - 2), _STOPS_IN_A_ROUND))
    ways = ["inside a save", "at random", "at random" if script == "accelerate" else "SIGTERM"]
    for step, way in zip(steps, rng.sample(ways, len(ways)), strict=True):
        start = Start(script, job, ranks, tells_at=step)
        start.wait_for_its_step()
        if way == "SIGTERM":
            os.kill(rng.choice(start.members).pid, signal.SIGTERM)
            start.go_on()
            codes = start.join()
            expect(set(codes) in ({143}, {0}), f"after SIGTERM, {script} ended with {codes}")
            counts["SIGTERMs"] += codes[0] == 143
            continue
        start.go_on()
        while way == "inside a save" and start.is_alive() and not _is_in_a_save(job.directory):
            pass
        time.sleep(rng.uniform(0, 0.02) * (way == "at random"))
        counts["kills"] += start.is_alive()
        start.kill()
        counts["kills inside a save"] += _is_in_a_save(job.directory)
    resumed = Start(script, job, ranks).outcomes()
    verdicts = Path(job.directory, "checks", "resumes.tsf")
    for verdict in tsf.load(verdicts) if verdicts.exists() else ():
        expect(verdict["verified"] is not False, f"{script}: {verdict['message']}")
        counts["resumes that said verified"] += verdict["verified"] is True
    for one, other in zip(resumed, unbroken, strict=True):
        expect(one | {"verified": None} == other, f"{script} ended on {one}, not {other}")
    counts["runs"] += 1


def _is_in_a_save(directory):
    with suppress(FileNotFoundError):
        return any("-step-" in name and not name.endswith(".tsf") for name in os.listdir(directory))
    return False


class Start:
    """One start of a script, with a process for each rank, as torchrun would make them."""

    def __init__(self, script, job, ranks, tells_at=None):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        self._job, (self._pipe, theirs) = job, _fork.Pipe()
        self.members = [
            _fork.Process(target=_rank, args=(script, job, rank, ranks, port, tells_at, theirs))
            for rank in range(ranks)
        ]
        for member in self.members:
            member.start()
        theirs.close()

    def wait_for_its_step(self):
        """Rank 0 waits there for `go_on`, unless it has ended."""
        expect(wait([self._pipe, self.members[0].sentinel], _LONGEST_SECONDS), "a start hangs")

    def go_on(self):
        with suppress(OSError):
            self._pipe.send(None)

    def is_alive(self):
        return all(member.is_alive() for member in self.members)

    def kill(self):
        for member in self.members:
            with suppress(ProcessLookupError):
                os.killpg(member.pid, signal.SIGKILL)
        codes = self.join()
        # A rank may notice another's death before its own.
        expect(-signal.SIGKILL in codes or not any(codes), f"a start failed with {codes}")

    def join(self):
        for member in self.members:
            member.join(_LONGEST_SECONDS)
            if member.is_alive():
                self.kill()
                expect(False, "a rank hangs")
        return [member.exitcode for member in self.members]

    def outcomes(self):
        codes = self.join()
        expect(not any(codes), f"a start failed with {codes}")
        return [tsf.load(f"{self._job.directory}-{rank}.tsf") for rank in range(len(codes))]


def _rank(script, job, rank, ranks, port, tells_at, pipe):
    os.setsid()
    if ranks > 1:
        places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GROUP_RANK": 0}
        os.environ.update({name: str(value) for name, value in (places | meeting).items()})
        os.environ.update(TORCHELASTIC_RUN_ID="drill", OMP_NUM_THREADS="1")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", module="loops|tensorstore_fmt")
    untold = [rank == 0 and tells_at is not None]

    def after_step(step):
        if untold[0] and step >= tells_at:
            untold[0] = False
            pipe.send(step)
            pipe.recv()
        time.sleep(0.003)  # So that the writers keep up, as they would with real steps.

    with open(os.devnull, "w") as sys.stderr:
        try:
            found = SCRIPTS[script](replace(job, after_step=after_step))
        finally:
            sys.stderr = sys.__stderr__
    tsf.save(found, f"{job.directory}-{rank}.tsf")


if __name__ == "__main__":
    command.main(drill, __doc__.partition("\n")[0], rounds=10, seed=0, only="")
