"""SIGKILL and SIGTERM inside Transformers, Lightning and Accelerate, on one rank and on several.

    python -m tools.drills.trainers [--only WORDS] [--rounds N]

In each round, a script is stopped at random moments, half of them inside a save, and started again
until it ends. It must end on the bits and the logs of an unbroken run, with no false alarm. On
fixed data it must also give the stock class's bits.
"""

import gc
import importlib
import logging
import multiprocessing
import os
import random
import re
import signal
import sys
import threading
import time
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

from tqdm import tqdm

import tensorstore_fmt as tsf

from ..starts import Start
from . import command
from .jobs import expect
from .restarts import restarts
from .trainer_jobs import SCRIPTS, Job

CASES = {
    "1 rank": (1, {"workers": 2}),
    "one checkpoint in the background": (1, {"keeps_one": True, "background": True}),
    "2 ranks": (2, {"workers": 1, "keeps_one": True}),
    "3 ranks": (3, {"samples": 74}),
    "a stream on 1 rank": (1, {"stream": True, "workers": 2}),
    "a stream on 2 ranks": (2, {"stream": True, "samples": 53}),
    "FSDP2 on 2 ranks": (2, {"sharded": True}),
    "FSDP2's plugin on 2 ranks": (2, {"plugin": True}),
}
_STOPS_IN_A_ROUND = 3
_IMPORTED_LATE = (
    *("torch._dynamo", "torch.distributed.checkpoint", "torchdata.stateful_dataloader"),
    *("omegaconf", "tensorstore_fmt.distributed.manager", "tensorstore_fmt.frameworks.torch"),
)
"""Each process would import these by itself, if this one had not."""


def drill(root, rounds, seed, only):
    """`only` is a regular expression for names such as "lightning, 2 ranks"."""
    for module in _IMPORTED_LATE:
        with suppress(ImportError):
            importlib.import_module(module)
    counts = Counter()
    named = ((f"{script}, {case}", script, case) for script in SCRIPTS for case in CASES)
    for number, (name, script, case) in enumerate(one for one in named if re.search(only, one[0])):
        ranks, options = CASES[case]
        if script == "lightning" and options.keys() & {"plugin", "background"}:
            continue
        job = Job(str(root / f"{number}"), ballast=1 << 20, **options)
        _compare_with_stock(script, job, ranks)
        unbroken = _outcomes(script, job, ranks)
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


def _outcomes(script, job, ranks):
    with _start(script, job, ranks) as start:
        return start.results()


def _compare_with_stock(script, job, ranks):
    """Both save as they go, but the stock class cannot save what the script has sharded."""
    job = replace(job, fixed=True, ballast=0, epochs=2)
    stock = replace(job, directory=f"{job.directory}-stock", stock=True)
    if job.sharded:
        options = {"save_strategy": "no"} if script == "transformers" else {}
        stock = replace(stock, every=10**6, options=options)
    ours = _outcomes(script, replace(job, directory=f"{job.directory}-fixed"), ranks)
    theirs = _outcomes(script, stock, ranks)
    expect(ours == theirs, f"{script} differs from the stock class: {ours} and {theirs}")


def _stop_and_resume(script, job, ranks, unbroken, rng, counts):
    steps = sorted(rng.sample(range(2, unbroken[0]["steps"] - 2), _STOPS_IN_A_ROUND))
    pipe, theirs = multiprocessing.Pipe()

    def stop(way, start):
        if pipe not in wait([pipe, start.members[0].sentinel]):
            return
        pipe.recv()  # Rank 0 has come to its step, and waits there.
        if way == "SIGTERM":
            os.kill(rng.choice(start.members).pid, signal.SIGTERM)
        pipe.send(None)
        while way == "inside a save" and start.is_alive() and not _is_in_a_save(job.directory):
            pass
        longest = 0.003 * (script != "lightning")  # Its save is too short to wait in.
        time.sleep(rng.uniform(0, {"at random": 0.02, "inside a save": longest}.get(way, 0)))
        if way != "SIGTERM":
            start.kill()
            while theirs.poll():
                os.read(theirs.fileno(), 4096)  # The kill may have left half a message.

    def start():
        return _start(script, job, ranks, steps.pop(0) if steps else None, theirs)

    def is_unbroken(found):
        return [one | {"verified": None} for one in found] == unbroken

    ways = rng.sample(["inside a save", "at random", "SIGTERM"], _STOPS_IN_A_ROUND)
    reached = 0
    for statuses in restarts(start, [partial(stop, way) for way in ways], is_unbroken):
        counts["SIGTERMs" if statuses[0] == 128 + signal.SIGTERM else "kills"] += 1
        counts["kills inside a save"] += _is_in_a_save(job.directory)
        # What was committed before a stop can still be read whole after it.
        steps_on_disk = _steps_in(job.directory)
        expect(max(steps_on_disk, default=0) >= reached, f"{script} lost step {reached}")
        if reached := max(steps_on_disk, default=0):
            tsf.verify(f"{job.directory}@{reached}")
    verdicts = Path(job.directory, "checks", "resumes.tsf")
    expect(verdicts.exists(), f"{script} gave no verdict on its resumes")
    for verdict in tsf.load(verdicts):
        expect(verdict["verified"] is not False, f"{script}: {verdict['message']}")
        counts["resumes that said verified"] += verdict["verified"] is True
    counts["runs"] += 1


def _steps_in(directory):
    return tsf.Checkpoints(directory, readonly=True).steps() if os.path.isdir(directory) else []


def _is_in_a_save(directory):
    with suppress(FileNotFoundError):
        names = os.listdir(directory)
        return ".writing" in names or any("-step-" in n and not n.endswith(".tsf") for n in names)
    return False


def _start(script, job, ranks, tells_at=None, pipe=None):
    return Start([partial(_rank, script, job, tells_at, pipe)] * ranks, as_torchrun=True)


def _rank(script, job, tells_at, pipe, rank):
    gc.freeze()  # Transformers collects garbage, which would copy all of the parent's objects.
    tqdm.set_lock(threading.RLock())  # A kill must not leave a lock held that the parent shares.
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
            return SCRIPTS[script](replace(job, after_step=after_step))
        finally:
            sys.stderr = sys.__stderr__


if __name__ == "__main__":
    command.main(drill, __doc__.partition("\n")[0], rounds=10, seed=0, only="")
