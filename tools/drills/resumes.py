"""SIGKILL in many kinds of script: each resume is exact, or says why it is not.

    python tools/dev.py resumes [--only WORDS] [--kills N]

Each set-up runs unbroken in one process. Another process is killed a few steps after a snapshot,
and a third resumes. The resume must say "verified" if it ends on the unbroken run's bits, and must
name the set-up's cause if it does not. The first snapshot must name that cause too.
"""

import importlib
import io
import os
import random
import re
import signal
import time
import warnings
from collections import Counter
from contextlib import redirect_stderr

import loops
import tensorstore_fmt as tsf

from ..starts import Start, on_ranks
from . import command
from .jobs import digest, expect
from .restarts import by_itself, restarts
from .set_ups import SET_UPS, arguments

EVERY = 3
"""Snapshots fall in mid-epoch, and on the last step of the usual epoch of 9."""


def drill(root, kills, seed, only):
    """`only` is a regular expression for the names of the set-ups."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    importlib.import_module("torch._dynamo")  # Or each process's first optimizer would.
    counts = Counter()
    for number, name in enumerate(name for name in SET_UPS if re.search(only, name)):
        for library in set(SET_UPS[name].needs) - {"timm"}:
            importlib.import_module(library)  # Once, rather than in each process.
        snapshots = random.Random(f"{seed} {name}").sample(range(EVERY, 25, EVERY), kills)
        (unbroken,) = on_ranks(1, _train, name, root / f"{number}", None)
        foretold, said = SET_UPS[name].foretold or "", unbroken["said early"]
        expect(re.search(foretold, said), f"{name} does not name its cause at first: {said}")
        for at in snapshots:
            message = _kill_and_resume(name, root / f"{number}-{at}", at, unbroken)
            counts.update(["kills", "resumes with a notice" if SET_UPS[name].cause else "verified"])
        counts["set-ups"] += 1
        print(f"{name:52} {message}", flush=True)
    expect(counts["kills"], f"no set-up matches {only!r}")
    return counts


def _kill_and_resume(name, directory, at, unbroken):
    kill_at, resumed, cause = [None, at + EVERY], {}, SET_UPS[name].cause

    def start():
        step = kill_at.pop()
        return Start([lambda rank: _train(rank, name, directory, step)])

    def has_the_right_bits(found):
        """A set-up with a cause must end on other bits."""
        resumed.update(*found)
        return (resumed["weights"] == unbroken["weights"]) == (cause is None)

    expect(list(restarts(start, [by_itself], has_the_right_bits)), f"{name} was not killed")
    (message,) = resumed["messages"]
    said = f"{name}, killed after the snapshot of step {at}: {message}"
    expect(f"from step {at} " in message, said)
    if cause is None:
        expect(resumed["verified"] is True, f"a false alarm in {said}")
        expect(set(resumed["notices"]) <= set(unbroken["notices"]), f"{name}: {resumed['notices']}")
    else:
        expect(resumed["verified"] is False, f"no notice in {said}")
        expect(message in resumed["notices"], f"no warning in {said}")
        expect(re.search(cause.format(next=at + 1), message), f"another cause in {said}")
    return message


def _train(rank, name, directory, kill_at):
    directory.mkdir(exist_ok=True)
    os.chdir(directory)
    messages, early = [], []

    def watch(event):
        if isinstance(event, loops.events.ResumeChecked):
            messages.append(event.message)
        if isinstance(event, loops.events.StepEnded) and event.step == EVERY + 1:
            early.extend([said.getvalue(), *(str(one.message) for one in caught)])
        if isinstance(event, loops.events.StepEnded) and event.step == kill_at:
            # These steps are so short that the writers lag behind, as they would not in earnest.
            while not _is_recorded(directory / "run", kill_at - EVERY):
                time.sleep(0.001)
            os.killpg(0, signal.SIGKILL)

    watch.observer = True
    with warnings.catch_warnings(record=True) as caught, redirect_stderr(io.StringIO()) as said:
        warnings.simplefilter("always")
        given = arguments(name)
        snapshots = loops.Snapshots("run", every_steps=EVERY, **given.get("snapshots", {}))
        listeners = [*given["listeners"], watch]
        result = loops.fit(**given | {"snapshots": snapshots, "listeners": listeners})
    return {
        "weights": digest(given["model"].state_dict()),
        "verified": result.resume_verified,
        "messages": messages,
        "said early": " ".join(early),
        "notices": [str(one.message) for one in caught if one.category is loops.Notice],
    }


def _is_recorded(run, step):
    records = (tsf.load(path) for path in run.glob(f"checks/step-{step}-*.tsf"))
    return any(run.glob(f"*-step-{step}.tsf")) and any(len(one["losses"]) > 1 for one in records)


if __name__ == "__main__":
    command.main(drill, __doc__.partition("\n")[0], kills=8, seed=0, only="")
