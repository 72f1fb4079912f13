"""Two owners of one directory on S3, with their requests in every order that matters.

    python -m tools.drills.takeovers

The first owner is held at each of its requests in turn, and the second takes over. The held request
then arrives at each moment of the second's work that could see it. Each write is also delivered a
second time, at each such moment. Afterwards, a third owner must get the last save that was
acknowledged, or one that began later.
"""

import io
import itertools
import threading
import uuid
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from unittest import mock

import numpy as np

import tensorstore_fmt as tsf

from . import command
from .jobs import Broken, expect, no_complaints
from .places import BUCKET, PLAIN, s3
from .s3_server import refusal

NEVER = 10**9


@dataclass(frozen=True)
class Scenario:
    keep_last: int
    incremental: bool
    saves: int
    """How many the second owner makes."""
    rewinds: bool = False
    """The second owner goes back to the oldest checkpoint, which the first may be pruning."""


SCENARIOS = [
    Scenario(1, True, 1),
    Scenario(1, True, 2, rewinds=True),
    Scenario(2, False, 1),
    Scenario(1, True, 0),
]


def state(owner, step):
    """The second owner saves data that the first has pruned, and data that it has kept."""
    blocks = {"changes": np.full(99, step % 10 % 2), "stays": np.full(999, 7)}
    return {"owner": owner, "step": step, **blocks}


def drill(root, seed, every, only=-1, server=PLAIN):
    """`only` is one scenario's number. Seeds 0 to `every` - 1 each try a share of the orders."""
    counts = Counter()
    # As on two machines, neither owner can see that the other lives.
    apart = mock.patch("tensorstore_fmt.storage.remote._lives_here", lambda _: False)
    with s3(server) as running, apart:
        for scenario in SCENARIOS if only < 0 else [SCENARIOS[only]]:
            for order in itertools.islice(orders(running, scenario), seed % every, None, every):
                try:
                    counts += Trial(running, scenario, *order).run()
                except Broken as broken:
                    raise Broken(f"{scenario}, in the order {order}: {broken}") from broken
    expect(counts["requests that came late"], "no request came late")
    return counts


def orders(server, scenario):
    """(the first's request, the second's request that it arrives before, whether it comes twice)"""
    (trial := Trial(server, scenario, NEVER, NEVER, False)).run()
    first, second = trial.requests["FIRST"], trial.requests["SECOND"]
    # A late read can tell apart only the moments between writes. A check sees only .lock.
    after_writes = [n + 1 for n, request in enumerate(second) if _writes(request)]
    seeing = [n for n, r in enumerate(second) if _writes(r) or not r.path.endswith(".lock")]
    for held, request in enumerate(first):
        moments = seeing if _writes(request) else after_writes
        if _writes(request) and request.path.endswith(".lock"):
            moments = range(len(second))
        for arrives in (*moments, NEVER):
            yield held, arrives, False
            if _writes(request):
                yield held, arrives, True


def _writes(request):
    return request.method not in ("GET", "HEAD")


class Trial:
    def __init__(self, server, scenario, held, arrives, twice):
        self._server, self._scenario, self._prefix = server, scenario, uuid.uuid4().hex
        self._held, self._arrives, self._twice = held, arrives, twice
        self.requests = {"FIRST": [], "SECOND": [], "THIRD": []}
        self._saves, self._acknowledged = [], []
        self._is_holding, self._may_go = threading.Event(), threading.Event()
        self._again = self._error = None
        self._first = threading.Thread(target=self._run_first)

    def run(self):
        self._server.meddle = self._meddle
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._first.start()
            try:
                self._is_holding.wait()
                self._work("SECOND", range(11, 11 + self._scenario.saves))
            finally:
                self._deliver()
        expect(self._error is None, f"the first owner got {self._error!r}")
        self._check()
        self._server.requests.clear()
        late = "requests that came twice" if self._twice else "requests that came late"
        told = len(self._saves) - len(self._acknowledged)
        return Counter({late: self._held < len(self.requests["FIRST"]), "saves refused": told})

    def _open(self, owner):
        url = f"s3://{owner}:secret@{BUCKET}/{self._prefix}"
        return tsf.Checkpoints(
            url, self._scenario.keep_last, None, False, self._scenario.incremental
        )

    def _run_first(self):
        try:
            self._work("FIRST", [21, 22])
        except Exception as error:
            self._error = error
        finally:
            self._is_holding.set()

    def _work(self, owner, steps):
        # A ValueError is the refusal of a step below that of a commit which has just arrived.
        with suppress(tsf.Locked, FileNotFoundError, ValueError), self._open(owner) as checkpoints:
            found = checkpoints.steps() or [0]
            if owner == "SECOND" and self._scenario.rewinds and found[0]:
                checkpoints.rewind(found[0])
            elif owner == "SECOND":
                checkpoints.read(lambda file: None)  # As a job restores before it saves.
            for step in steps:
                self._saves.append((owner, step))
                # The first owner's are the later steps, so that no order of steps can hide them.
                checkpoints.save(found[-1] + step % 10 * (owner == "FIRST"), state(owner, step))
                self._acknowledged.append((owner, step))

    def _meddle(self, request, serve):
        owner = request.environ["HTTP_AUTHORIZATION"].partition("=")[2].partition("/")[0]
        number = len(self.requests[owner])
        self.requests[owner].append(request)
        if (owner, number) == ("SECOND", self._arrives):
            self._deliver()
        if (owner, number) != ("FIRST", self._held):
            return None
        if not self._twice:
            self._is_holding.set()
            self._may_go.wait()
            return None
        # The client gives this attempt up, and its retry succeeds. The attempt arrives later.
        body = request.environ["wsgi.input"].read(int(request.environ.get("CONTENT_LENGTH") or 0))

        def again():
            request.environ["wsgi.input"] = io.BytesIO(body)
            return serve()

        self._again = again
        return refusal(503, "SlowDown")

    def _deliver(self):
        """Let the late request arrive, and its owner go on for as far as it gets."""
        self._may_go.set()
        self._first.join()
        if (again := self._again) is not None:
            self._again = None
            again()

    def _check(self):
        last = max(map(self._saves.index, self._acknowledged), default=None)
        with no_complaints(), self._open("THIRD") as checkpoints:
            found = checkpoints.read(lambda file: file.load())
        if found is None:
            expect(last is None, f"{self._acknowledged} were acknowledged, and nothing is there")
            return
        save = found["owner"], found["step"]
        expect(tsf.dumps(found) == tsf.dumps(state(*save)), f"{save} has wrong values")
        expect(save in self._saves[last:], f"{self._acknowledged} were acknowledged; got {save}")


if __name__ == "__main__":
    command.main(drill, __doc__.partition("\n")[0], seed=0, every=1, only=-1, server="moto")
