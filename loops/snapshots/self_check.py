"""A resume that checks itself, whichever trainer takes the steps.

After each snapshot, the run records its next steps beside it. A run that was killed repeats those
steps anyway, so it compares them with the record and gives a verdict. Every step's loss is
recorded, and stays on its device until the next probe. Only a probe waits for the device: it also
takes the batch's digest and a checksum of each weight.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

import tensorstore_fmt as tsf
from loops.errors import notify
from loops.runtime.digests import digest, sampled_digest
from loops.runtime.ranks import RankGroup
from loops.snapshots import evidence
from loops.snapshots.evidence import Baseline, Digests, Rounding, Subject
from tensorstore_fmt.internal import CheckFiles, steps_file

FIRST_STEPS = 8
"""Each of these is probed, and the verdict comes after them. Later probes can only overturn it."""
PROBES = frozenset((*range(1, FIRST_STEPS + 1), 32, 128, 512))
_LAST_PROBE = max(PROBES)
CHANGED = "its settings or its environment have changed."
"""An obstacle to comparing a resume with the first attempt."""
_ORDER = ("batch", "generator", "buffer", "optimizer", "loss", "parameter")


@dataclass(frozen=True)
class Verdict:
    """What a resumed run has found out about itself."""

    verified: bool | None
    """None where nothing could be compared."""
    resumed_at: int
    step: int | None = None
    """The last step that was compared, or the first that differs."""
    part: str | None = None
    name: str | None = None
    cause: str = ""
    """The likely cause of a difference, or the reason why nothing was compared."""
    rounding: bool = False
    evidence: int = 0
    """2 if the cause names state that a restore got wrong, 1 if it names any, and otherwise 0."""

    def __str__(self) -> str:
        start = f"The resume from step {self.resumed_at} is"
        if self.verified is None:
            return f"{start} not compared: {self.cause}"
        if self.verified:
            first = self.resumed_at + 1
            steps = (
                f"step {first} has" if self.step == first else f"steps {first} to {self.step} have"
            )
            return f"{start} verified: {steps} the same bits as in the first attempt."
        return f"{start} not exact: {self.difference} {self.cause}"

    def tell(self, ranks: RankGroup) -> None:
        """Print the line. A difference is a warning, so that a script can make it an error."""
        if self.verified is False:
            notify(str(self))
        elif ranks.rank == 0:
            print(self, file=sys.stderr)

    @property
    def difference(self) -> str:
        what = f"the {self.part}" + (f" {self.name}" if self.name else "")
        return f"{what} differs at step {self.step}."


@dataclass(eq=False)
class _Attempt:
    """The steps that follow one snapshot, in this process."""

    snapshot: int
    label: str
    baseline: Baseline | None = None
    losses: list[Any] = field(default_factory=list)
    """Floats, and since the last probe, functions that read one."""
    probes: dict[int, dict[str, Any]] = field(default_factory=dict)
    without_listeners: bool = False

    @property
    def is_at_probe(self) -> bool:
        return len(self.losses) + 1 in PROBES

    def to_plain(self) -> dict[str, Any]:
        assert self.baseline is not None
        return {
            "state": _packed(self.baseline.state),
            "attributes": _packed(self.baseline.attributes),
            "losses": np.array(self.losses),
            "probes": dict(self.probes),
            "without_listeners": self.without_listeners,
        }


def _packed(digests: Digests) -> dict[str, Any]:
    names = "\0".join(map("\0".join, digests)).encode(errors="replace")
    return {"names": names, "digests": np.fromiter(digests.values(), np.uint64, len(digests))}


def _unpacked(packed: dict[str, Any]) -> Digests:
    words = packed["names"].decode().split("\0")
    keys = zip(words[::2], words[1::2], strict=False)
    return dict(zip(keys, packed["digests"].tolist(), strict=False))


class SelfCheck:
    """Records the steps after each snapshot, and compares those that a resume repeats.

    It is itself a part of the snapshot, where its state is the label of the record that follows.
    All ranks make every call, and get the same verdicts.
    """

    def __init__(self, files: CheckFiles, ranks: RankGroup, subject: Subject) -> None:
        self._files, self.ranks, self._subject = files, ranks, subject
        self._prefix, self._labels = ranks.broadcast(os.urandom(6).hex()), 0
        self.takes_turns = False
        """All ranks are alike but for their batches, so rank 0's record stands for any of them."""
        self._label: str | None = None
        self._recording: _Attempt | None = None
        self._repeating: _Attempt | None = None
        self._first: dict[str, Any] = {}
        """The first attempt's record of the steps that are being repeated."""
        self._last = 0
        """How many of those steps every rank has a record of."""
        self._obstacle = ""
        self._before: dict[str, Any] = {}
        self._failure: str | None = None
        self._warned = False
        self.verdict: Verdict | None = None
        """That of the latest resume."""

    def state_dict(self) -> str | None:
        return self._label

    def load_state_dict(self, label: str | None) -> None:
        """Call it with None before a restore, since an older snapshot has no label."""
        self._label = label

    def begin(self, step: int) -> None:
        """A snapshot of this step is about to be taken."""
        recording = self._recording
        if recording is None or recording.snapshot != step or recording.losses:
            self._labels += 1
            recording = self._recording = _Attempt(step, f"{self._prefix}-{self._labels}")
        self._label = recording.label

    @property
    def is_recording(self) -> bool:
        """Whether the latest snapshot is this start's own, with no step recorded after it yet."""
        return self._recording is not None and not self._recording.losses

    def leave_out_listeners(self) -> None:
        """The steps that are recorded next lack listeners which might have changed them."""
        if self._recording is not None:
            self._recording.without_listeners = True

    def resumed(self, step: int, obstacle: str | None = None) -> None:
        """The snapshot of this step has been restored. `obstacle` rules a comparison out.

        Its steps are never recorded again, since a later resume would then be compared with this
        one and not with the first attempt.
        """
        label = self._label
        self._recording, self._repeating, self.verdict = None, _Attempt(step, label or ""), None
        self._first, reason = {}, obstacle
        if label is None:
            reason = "the snapshot is from a release that recorded no steps."
        elif reason is None:
            reason = self._read_first_attempt(step, label)
        self._obstacle = next(filter(None, self.ranks.gather(reason)), "")
        probed = 0 if self._obstacle else max(self._first["probes"])
        self._last = -int(self.ranks.max(-probed)[0])

    @property
    def _record_rank(self) -> int:
        return 0 if self.takes_turns else self.ranks.rank

    def _read_first_attempt(self, step: int, label: str) -> str | None:
        try:
            self._first = self._files.read(steps_file(step, label, self._record_rank))
        except FileNotFoundError:
            return (
                "the first attempt recorded no step after this snapshot. A run that a signal "
                "stops records two with check_after_signal=True."
            )
        except (OSError, tsf.Error) as error:
            return f"the record of the first attempt cannot be read. {error}"
        return None

    def before_step(self, batches: Any, numbers: Sequence[int] = ()) -> None:
        """Call this once the step's data is loaded. Ranks that take turns give its `numbers`."""
        if not (attempts := [one for one in self._under_way() if one.is_at_probe]):
            return
        own: list[tuple[int, int]] = []
        with self._guarded():
            if self.takes_turns:
                own = list(zip(numbers, map(digest, batches), strict=True))
            self._before = {"batch": None if self.takes_turns else digest(batches)}
            if self._repeating in attempts:
                self._before["weights"] = evidence.elements(self._subject.trained())
            if new := [one for one in attempts if not one.losses]:
                state = evidence.of_state(self._subject, sampled_digest)
                baseline = Baseline(state, evidence.of_attributes(self._subject))
                for attempt in new:
                    attempt.baseline = baseline
        if self.takes_turns:
            self._before["batch"] = digest(sorted(chain.from_iterable(self.ranks.gather(own))))

    def after_step(self, loss: Callable[[], float], in_data: str | None = None) -> Verdict | None:
        """Call this while the gradients are still there. Gives a verdict once there is a new one.

        `in_data` is the loader's reason why it does not go on as it was saved.
        """
        attempts, repeating = self._under_way(), self._repeating
        if not attempts and repeating is None:
            return None
        probed = [one for one in attempts if one.is_at_probe]
        for attempt in attempts:
            attempt.losses.append(loss)
        if probed and not self._failure:
            with self._guarded():
                self._probe(probed)
            writes = self._record_rank == self.ranks.rank
            if writes and self._recording in probed and not self._failure:
                self._write(self._recording)
        if self._recording is not None and len(self._recording.losses) == _LAST_PROBE:
            self._recording = None
        if repeating is None or (self._last and repeating not in probed):
            return None
        return self._judge(repeating, in_data)

    def conclude(self) -> Verdict | None:
        """The run takes no more steps. Gives its verdict, if it has had none."""
        attempt, self._repeating = self._repeating, None
        if attempt is None or self.verdict is not None:
            return None
        if attempt.probes:
            return self._settle(
                Verdict(True, attempt.snapshot, attempt.snapshot + len(attempt.losses))
            )
        return self._settle(Verdict(None, attempt.snapshot, cause="the run took no further step."))

    def wait(self) -> None:
        """Wait until all that was recorded is written."""
        self._files.wait()
        self._report_errors()

    def _under_way(self) -> list[_Attempt]:
        return [one for one in (self._recording, self._last and self._repeating) if one]

    def _probe(self, attempts: list[_Attempt]) -> None:
        checksums = {
            (part, name): digest(tensor)
            for part, name, tensor, saved in self._subject.tensors()
            if saved and (part == "buffer" or tensor.requires_grad)
        }
        trained = self._subject.trained()
        probe = {
            "batch": self._before["batch"],
            "checksums": _packed(checksums),
            "weights": evidence.elements(trained),
            "gradients": evidence.elements(trained, gradients=True),
        }
        for attempt in attempts:
            attempt.losses = [one() if callable(one) else one for one in attempt.losses]
            attempt.probes[len(attempt.losses)] = probe

    def _write(self, attempt: _Attempt) -> None:
        name = steps_file(attempt.snapshot, attempt.label, self.ranks.rank)
        prunes = len(attempt.losses) == 1 and self.ranks.rank == 0
        self._files.write(
            name, attempt.to_plain(), prune_below=attempt.snapshot if prunes else None
        )
        self._report_errors()

    def _report_errors(self) -> None:
        if (problem := self._failure or self._files.error) is not None and not self._warned:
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
            self._report_errors()

    def _judge(self, attempt: _Attempt, in_data: str | None) -> Verdict | None:
        found, start, steps = None, attempt.snapshot, len(attempt.losses)
        if self._last and not self._failure:
            with self._guarded():
                found = _Comparison(self._subject, self._first, attempt, self._before).difference()
        if in_data and (not self._last or (found and found.part == "batch")):
            found = Verdict(
                False, start, found.step if found else start + 1, "batch", None, in_data
            )
        elif self._failure:
            found = Verdict(None, start, cause=self._failure)
        elif not self._last:
            found = Verdict(None, start, cause=self._obstacle)
        elif found and self._first["without_listeners"]:
            cause = (
                "the first attempt took its steps without the listeners, which may be why "
                f"{found.difference} Give `observer = True` to those that change nothing."
            )
            found = Verdict(None, start, cause=cause)
        findings = [(rank, one) for rank, one in enumerate(self.ranks.gather(found)) if one]
        if findings or steps >= self._last:
            self._repeating = None
        if findings:
            rank, found = min(findings, key=lambda finding: _precedence(finding[1]))
            alike = [one for _, one in findings if one.evidence == found.evidence]
            if len(alike) < self.ranks.size or (found.part == "batch" and not self.takes_turns):
                where = f" That is on rank {rank}." * (self.ranks.size > 1)
                found = replace(found, cause=found.cause + where)
            return self._settle(found) if found.verified is False or not self.verdict else None
        if steps == min(self._last, FIRST_STEPS):
            return self._settle(Verdict(True, start, start + steps))
        return None

    def _settle(self, verdict: Verdict) -> Verdict:
        overturns, self.verdict = self.verdict is not None, verdict
        if self.ranks.rank == 0:
            record = {**asdict(verdict), "message": str(verdict)}
            self._files.add_verdict(record, replaces_last=overturns)
        return verdict


def _precedence(verdict: Verdict) -> tuple[Any, ...]:
    """The earliest difference on any rank is the one that the others follow from."""
    if verdict.verified is None:
        return (1,)
    return 0, verdict.step, verdict.rounding, _ORDER.index(verdict.part or ""), -verdict.evidence


@dataclass(frozen=True)
class _Comparison:
    """This rank's repeated steps, up to a probe, beside the first attempt's."""

    subject: Subject
    first: dict[str, Any]
    second: _Attempt
    before: dict[str, Any]

    def difference(self) -> Verdict | None:
        """Only losses and weights decide. A batch may differ in something that no one reads."""
        count = len(self.second.losses)
        then, now = self.first["probes"][count], self.second.probes[count]
        losses = self.first["losses"][:count], np.array(self.second.losses)
        unequal = np.flatnonzero(losses[0].view(np.uint64) != losses[1].view(np.uint64))
        tensors = evidence.differing(_unpacked(then["checksums"]), _unpacked(now["checksums"]))
        if not len(unequal) and not tensors:
            return None
        at = int(unequal[0]) + 1 if len(unequal) else count
        part, name = ("loss", None) if len(unequal) else tensors[0]
        probes = self.second.probes.items()
        batches = [n for n, probe in probes if probe["batch"] != self.first["probes"][n]["batch"]]
        original = Baseline(_unpacked(self.first["state"]), _unpacked(self.first["attributes"]))
        resumed, home, rounding, weight = self.second.baseline, self.subject.home, False, 0
        assert resumed is not None
        if batches and (batches[0] <= at or at > FIRST_STEPS):
            at, part, name = min(at, batches[0]), "batch", None
            cause = original.cause_in_data(resumed)
        elif rounding := self._is_rounding(float(losses[0][at - 1]), float(losses[1][at - 1]), at):
            cause = (
                "The difference is no larger than rounding, so the likely cause is a kernel that "
                "is not deterministic. See torch.use_deterministic_algorithms."
            )
        elif lost := original.lost_state(resumed, home):
            cause, weight = f"The {lost[0]} {lost[1]} differed before that step. {lost[2]}", 2
        elif named := original.cause_in_training(resumed, home):
            cause, weight = named, 1
        else:
            cause = (
                f"That is more than rounding. The likely cause is an object missing from {home}, "
                "such as a counter, a scheduler or a cache, or a change to the script."
            )
        start = self.second.snapshot
        return Verdict(False, start, start + at, part, name, cause, rounding, weight)

    def _is_rounding(self, one: float, other: float, at: int) -> bool:
        trained = self.subject.trained()
        rounding = Rounding.of(self.subject, trained)
        if not rounding.explains_loss(one, other):
            return False
        if at > FIRST_STEPS:
            return True  # By a later probe, rounding has had many steps in which to grow.
        then, now = self.first["probes"][at], self.second.probes[at]
        return then["weights"].shape == now["weights"].shape and rounding.explains_update(
            trained,
            self.before["weights"],
            (then["weights"], now["weights"]),
            (then["gradients"], now["gradients"]),
        )
