"""A resume that checks itself, whichever trainer takes the steps.

First, the restored state must have the digests that its snapshot recorded. Second, after each
snapshot, the run records its next steps beside it. A run that was killed repeats those
steps anyway, so it compares them with the record and gives a verdict. Every step's loss is
recorded, and stays on its device until the next probe. Only a probe waits for the device, once:
it also takes the batch's digest and a checksum of each weight.
"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import chain
from typing import Any

import torch

import tensorstore_fmt as tsf
from loops.errors import notify, say
from loops.runtime.digests import LateDigests, digest
from loops.runtime.ranks import RankGroup
from loops.runtime.readback import numbers, reading_ahead, request_for_numbers
from loops.state.objects import UserObjects
from loops.state.search import OF_THE_SCRIPT
from loops.verdict.compare import Comparison, Verdict
from loops.verdict.record import FIRST_STEPS, PROBES, Attempt, probe
from loops.verdict.restored import Restored
from tensorstore_fmt.internal import RunDirectory, some


class SelfCheck:
    """Records the steps after each snapshot, and compares those that a resume repeats.

    All ranks make every call, and get the same verdicts. With `ranks_alike`, they differ in nothing
    but their batches, so rank 0's record stands for any of them.
    """

    _directory: RunDirectory

    def __init__(self, objects: Callable[[], UserObjects], *, ranks_alike: bool) -> None:
        self._objects, self._ranks_alike = objects, ranks_alike
        self._ranks, self._prefix, self._labels = RankGroup(), "", 0
        self._probes, self._thorough = PROBES, False
        self._recording: Attempt | None = None
        self._repeating: Attempt | None = None
        self._first: dict[str, Any] = {}
        """The first attempt's record of the steps that are being repeated."""
        self._last = 0
        """How many of those steps every rank has a record of."""
        self._why_not = ""
        """The reason why they cannot be compared."""
        self._loss: Any = None
        """The sum of this step's losses so far, or None before it has begun."""
        self._batches, self._places = LateDigests(()), list[int]()
        self._is_comparable = False
        """The resume has the settings and the environment of its first attempt."""
        self.restored: Restored | None = None
        """The outcome of the latest restore, if its snapshot recorded digests."""
        self._failure: str | None = None
        self._warned = False
        self.verdict: Verdict | None = None
        """That of the latest resume."""
        self.verified: bool | None = None
        """That of all this process's resumes together."""

    def attach(self, directory: RunDirectory, ranks: RankGroup) -> None:
        """From now on, the records are those of this directory."""
        self._directory, self._ranks, self._recording = directory, ranks, None
        self._prefix = self._prefix or ranks.broadcast(os.urandom(6).hex())

    @property
    def is_watching(self) -> bool:
        """Whether the next step is recorded or compared."""
        return self._recording is not None or self._repeating is not None

    def be_thorough(self, steps: int) -> None:
        """Probe all the state after each of so many steps, and print no verdict."""
        self._probes, self._thorough = frozenset(range(1, steps + 1)), True

    def label_for(self, step: int, *, records: bool = True) -> str:
        """What a snapshot of this step stores, to find the record of the steps that follow it."""
        attempt = self._recording
        if attempt is None or attempt.snapshot != step or attempt.losses:
            self._labels += 1
            attempt = Attempt(step, f"{self._prefix}-{self._labels}")
        if records:
            self._recording, self._loss = attempt, None
        return attempt.label

    def leave_out_listeners(self) -> None:
        """The steps that are recorded next lack listeners which might have changed them."""
        if self._recording is not None:
            self._recording.without_listeners = True

    def resumed(self, step: int, label: str | None, why_not: str | None) -> None:
        """The snapshot of this step has been restored. `why_not` rules a comparison out.

        Its steps are never recorded again, since a later resume would then be compared with this
        one and not with the first attempt.
        """
        self._recording, self._repeating, self.verdict = None, Attempt(step, label or ""), None
        self._first, self._loss, self._is_comparable = {}, None, why_not is None
        if label is None:
            why_not = "the snapshot is from a release that recorded no steps."
        elif why_not is None:
            why_not = self._read_first_attempt(step, label)
        self._why_not = next(filter(None, self._ranks.gather(why_not)), "")
        probed = 0 if self._why_not else max(self._first["probes"])
        self._last = -int(self._ranks.max(-probed)[0])

    def withhold(self, why_not: str) -> None:
        """Call this on all ranks before the first step, if equal steps would prove nothing."""
        self._why_not, self._last, self._is_comparable = why_not, 0, False

    def note_lost(self, variables: Sequence[tuple[str, str]]) -> None:
        """A hand-written loop has gone on without these. Its other values may matter later."""
        if (restored := self.restored) is not None:
            own = (one for one in restored.others if one.startswith(OF_THE_SCRIPT))
            lost, constants = (*restored.lost, *variables), (*restored.constants, *own)
            self.restored = replace(restored, lost=lost, constants=constants)

    def _read_first_attempt(self, step: int, label: str) -> str | None:
        try:
            rank = 0 if self._ranks_alike else self._ranks.rank
            self._first = self._directory.checks.read_steps(step, label, rank)
        except FileNotFoundError:
            return "the first attempt recorded no step after this snapshot."
        except (OSError, tsf.Error) as error:
            return f"the record of the first attempt cannot be read. {error}"
        return None

    def before_batch(self, batches: Any = None, places: Sequence[int] = ()) -> None:
        """Call this before a forward pass. Ranks that are alike give the batches' `places`."""
        if self._loss is not None:
            return  # The first call of a step counts.
        self._loss = 0.0
        if self.is_watching and self._at_a_probe():
            self._places = list(places) if self._ranks_alike else [0]
            with self._guarded():
                self._batches = LateDigests(batches if self._ranks_alike else [batches])

    def add_loss(self, loss: Any) -> None:
        self.before_batch()
        if torch.is_tensor(loss):
            self._loss = self._loss + loss.detach().float().mean()

    def after_step(self, in_data: str | None, loss: tuple[Any, float] | None = None) -> None:
        """Call this after the update, while the gradients are still there.

        `in_data` is the loader's reason why it does not go on as it was saved. The loss is the sum
        of those that were added, unless it is given as a weighted sum and its weight.
        """
        recording, repeating = self._recording, self._repeating
        if recording is None and repeating is None:
            self._loss = None
            return
        self.before_batch()
        loss, self._loss = loss or (self._loss, 1.0), None
        probed = self._at_a_probe()
        for attempt in self._under_way():
            attempt.losses.append(loss)
        if probed:
            self._probe(probed)
            if recording in probed and not (
                self._failure or (self._ranks_alike and self._ranks.rank)
            ):
                self._write(recording)
        if recording in probed and len(recording.losses) == max(self._probes):
            self._recording = None
        if repeating is None or (self._last and repeating not in probed):
            return
        self._judge(repeating, in_data)

    def conclude(self) -> None:
        """The run takes no more steps. It gets its verdict now, if it has had none."""
        attempt, self._repeating = self._repeating, None
        if attempt is None or self.verdict is not None:
            return
        if attempt.probes:
            self._settle(self._agreement(attempt))
        else:
            self._settle(Verdict(None, attempt.snapshot, cause="the run took no further step."))

    def _probe(self, attempts: list[Attempt]) -> None:
        """Read the weights' checksums, the batch's digest and the losses since the last probe."""
        own, checksums = list[int](), None
        unread = [one for attempt in attempts for one in attempt.losses if type(one) is tuple]
        requests = self._batches.request, request_for_numbers(total for total, _ in unread)
        with self._guarded(), reading_ahead(lambda: requests):
            if not self._failure:
                checksums = probe(self._objects(), thorough=self._thorough)
                own, totals = self._batches.read(), iter(numbers([total for total, _ in unread]))
                for attempt in attempts:
                    attempt.losses = [
                        next(totals) / (one[1] or math.nan) if type(one) is tuple else one
                        for one in attempt.losses
                    ]
        batches = list(zip(self._places, own, strict=False))
        if self._ranks_alike:
            batches = sorted(chain.from_iterable(self._ranks.gather(batches)))
        for attempt in () if self._failure else attempts:
            attempt.probes[len(attempt.losses)] = {"batch": digest(batches), "checksums": checksums}

    def _under_way(self) -> list[Attempt]:
        return [one for one in (self._recording, self._last and self._repeating) if one]

    def _at_a_probe(self) -> list[Attempt]:
        return [one for one in self._under_way() if len(one.losses) + 1 in self._probes]

    def _write(self, attempt: Attempt) -> None:
        rank = self._ranks.rank
        prunes = len(attempt.losses) == 1 and rank == 0
        record = attempt.to_plain()
        self._directory.checks.write_steps(
            attempt.snapshot, attempt.label, rank, record, prunes=prunes
        )
        self.report_errors()

    def report_errors(self) -> None:
        problem = self._failure or self._directory.checks.error
        if problem is not None and not self._warned:
            self._warned = True
            notify(
                f"The steps after a snapshot could not be recorded, so a resume from it will not "
                f"be compared: {problem}",
                of_this_rank=True,
            )

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Looking at the user's objects must never end the run."""
        try:
            yield
        except Exception as error:
            self._failure = f"looking at a step raised {error!r}."
            self.report_errors()

    def _judge(self, attempt: Attempt, in_data: str | None) -> None:
        found, start, steps = None, attempt.snapshot, len(attempt.losses)
        restored = self.restored if self._is_comparable else None
        if self._last and not self._failure:
            with self._guarded():
                found = Comparison(self._objects(), self._first, attempt, restored).difference()
        if in_data and (not self._last or not found or found.part == "batch"):
            found = Verdict(
                False, start, found.step if found else start + 1, "batch", None, in_data
            )
        elif restored is not None and restored.lost:
            cause = restored.cause(self._objects().where_to_save)
            found = Verdict(False, start, start + 1, *restored.lost[0], cause, evidence=2)
        elif self._failure:
            found = Verdict(None, start, cause=self._failure)
        elif not self._last and restored is not None:
            cause = f"No step is compared, since {self._why_not} {_differing(restored.others)}"
            cause = cause.rstrip()
            found = Verdict(None, start, cause=cause, is_restored=True)
        elif not self._last:
            found = Verdict(None, start, cause=self._why_not)
        elif found and self._first["without_listeners"]:
            cause = (
                "the first attempt took its steps without the listeners, which may be why "
                f"{found.difference} Give `observer = True` to those that change nothing."
            )
            found = Verdict(None, start, cause=cause)
        findings = [(rank, one) for rank, one in enumerate(self._ranks.gather(found)) if one]
        if findings or steps >= self._last:
            self._repeating = None
        if findings:
            rank, found = min(findings, key=lambda finding: finding[1].precedence)
            alike = [one for _, one in findings if one.evidence == found.evidence]
            is_one_ranks = found.part == "batch" and not self._ranks_alike
            if not found.is_restored and (len(alike) < self._ranks.size or is_one_ranks):
                where = f" That is on rank {rank}." * (self._ranks.size > 1)
                found = replace(found, cause=found.cause + where)
            if found.verified is False or found.rounding or not self.verdict:
                self._settle(found)
        elif steps == min(self._last, FIRST_STEPS):
            self._settle(self._agreement(attempt))

    def _agreement(self, attempt: Attempt) -> Verdict:
        """The steps have the same bits. If none had a loss, a lost counter could not show."""
        start, others = attempt.snapshot, self.restored.others if self.restored else ()
        is_idle = bool(others) and not any(one and math.isfinite(one) for one in attempt.losses)
        idle, open = self._ranks.max(is_idle, bool(self.restored and self.restored.constants))
        if idle or open:
            why = "had no loss" if idle else "have the same bits, but later ones may not"
            cause = f"The steps that were compared {why}. {_differing(others)}".rstrip()
            return Verdict(None, start, cause=cause, is_restored=True)
        return Verdict(True, start, start + len(attempt.losses))

    def _settle(self, verdict: Verdict) -> None:
        overturns, self.verdict = self.verdict is not None, verdict
        if self._ranks.rank == 0:
            record = {**asdict(verdict), "message": str(verdict)}
            self._directory.checks.add_verdict(record, replaces_last=overturns)
        self.verified = self.verified is not False and verdict.verified
        if not self._thorough:
            # A difference is a warning, so that a script can make it an error.
            (notify if verdict.verified is False else say)(str(verdict))


def _differing(values: Sequence[str]) -> str:
    return f"These values differ, if they matter: {some(list(values), 4)}." if values else ""
