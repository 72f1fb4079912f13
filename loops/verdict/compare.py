"""Repeated steps beside the record of their first attempt, and the verdict on them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from loops.state.objects import UserObjects
from loops.verdict.record import FIRST_STEPS, Attempt
from loops.verdict.restored import Restored, differing, unpacked
from tensorstore_fmt.internal import some

_ORDER = ("batch", "generator", "attribute", "buffer", "optimizer", "loss", "parameter")


@dataclass(frozen=True)
class Verdict:
    """What a resumed run has found out about itself."""

    verified: bool | None
    """None where no step was compared, or where a device's kernels do not repeat their bits."""
    resumed_at: int
    step: int | None = None
    """The last step that was compared, or the first that differs."""
    part: str | None = None
    name: str | None = None
    cause: str = ""
    """The likely cause of a difference, or the reason why nothing was compared."""
    rounding: bool = False
    evidence: int = 0
    """2 if the restore itself has lost state, 1 if the cause names any, and otherwise 0."""
    is_restored: bool = False
    """The state and the position in the data are as the snapshot recorded them."""

    def __str__(self) -> str:
        start = f"The resume from step {self.resumed_at} is"
        if self.verified is None and self.is_restored:
            return f"{start} restored: its state and its data are as they were saved. {self.cause}"
        if self.verified is None:
            return f"{start} not compared: {self.cause}"
        if self.verified:
            first = self.resumed_at + 1
            steps = (
                f"step {first} has" if self.step == first else f"steps {first} to {self.step} have"
            )
            return f"{start} verified: {steps} the same bits as in the first attempt."
        return f"{start} not exact: {self.difference} {self.cause}"

    @property
    def event_fields(self) -> tuple[Any, ...]:
        """Those that `events.ResumeChecked` has beyond every event's."""
        first = self.step if self.verified is False else None
        return self.verified, str(self), self.resumed_at, first, self.part, self.rounding

    @property
    def difference(self) -> str:
        if self.evidence == 2:
            what = self.name if self.part == "attribute" else f"the {self.part} {self.name}"
            return f"{what} differs from what the snapshot recorded."
        what = f"the {self.part}" + (f" {self.name}" if self.name else "")
        return f"{what} differs at step {self.step}."

    @property
    def precedence(self) -> tuple[Any, ...]:
        """The earliest difference on any rank is the one that the others follow from."""
        if self.verified is None:
            return 1, self.is_restored, not self.rounding, -len(self.cause)
        order = _ORDER.index(self.part or "")
        return 0, self.evidence != 2, self.step, self.rounding, order, -self.evidence


@dataclass(frozen=True)
class Comparison:
    """This rank's repeated steps, up to a probe, beside the first attempt's."""

    objects: UserObjects
    first: dict[str, Any]
    second: Attempt
    restored: Restored | None
    """None for a snapshot that recorded no digests."""

    def difference(self) -> Verdict | None:
        """Only losses and weights decide. A batch may differ in something that no one reads."""
        count = len(self.second.losses)
        then, now = self.first["probes"][count], self.second.probes[count]
        losses = self.first["losses"][:count], np.array(self.second.losses)
        unequal = np.flatnonzero(losses[0].view(np.uint64) != losses[1].view(np.uint64))
        tensors = differing(unpacked(then["checksums"]), unpacked(now["checksums"]))
        if not len(unequal) and not tensors:
            return None
        at = int(unequal[0]) + 1 if len(unequal) else count
        drew_otherwise = tensors and tensors[0][0] == "generator"
        part, name = ("loss", None) if len(unequal) and not drew_otherwise else tensors[0]
        probes = self.second.probes.items()
        batches = [n for n, probe in probes if probe["batch"] != self.first["probes"][n]["batch"]]
        start, others = self.second.snapshot, self.restored.others if self.restored else ()
        if batches and (batches[0] <= at or at > FIRST_STEPS):
            cause = (
                "The data probably depends on the clock, a file or an unseeded generator. Draw "
                "from the global generators of torch, numpy or random, which the run looks after. "
                "A stream's state_dict must hold all that decides its next sample."
            )
            return Verdict(False, start, start + min(at, batches[0]), "batch", None, cause)
        # Rounding in a step shows in its loss or its update, and not in a buffer alone.
        spreads = len(unequal) or any(one != "buffer" for one, _ in tensors)
        is_rounding = bool(spreads) and self._is_rounding(losses[0][at - 1], losses[1][at - 1])
        if is_rounding and self.restored is not None and not others and self._may_vary():
            cause = (
                f"Step {start + at} agrees within rounding, which is all that this device's "
                "kernels promise. For the same bits, see torch.use_deterministic_algorithms."
            )
            return Verdict(None, start, start + at, cause=cause, rounding=True, is_restored=True)
        if others:
            cause = (
                f"This was not restored: {some(list(others), 4)}. If it is state, make it an "
                f"attribute of the model, or put it in {self.objects.where_to_save}."
            )
        elif is_rounding:
            cause = (
                "The difference in the loss is no larger than rounding, so the likely cause is a "
                "kernel that is not deterministic. See torch.use_deterministic_algorithms."
            )
        else:
            cause = (
                "The cause may be a kernel that is not deterministic, a change to the script, or "
                f"state that the run cannot reach, which belongs in {self.objects.where_to_save}."
            )
        is_rounding &= not others
        return Verdict(False, start, start + at, part, name, cause, is_rounding, bool(others))

    def _may_vary(self) -> bool:
        on_a_device = any(not one.is_cpu for one in self.objects.trained())
        return on_a_device and not torch.are_deterministic_algorithms_enabled()

    def _is_rounding(self, one: float, other: float) -> bool:
        # CUDA's convolutions round float32 inputs to 11 bits by default.
        narrow = (one.element_size() < 4 or not one.is_cpu for one in self.objects.trained())
        share = 1e-3 if self.objects.half_precision or any(narrow) else 3e-6
        return bool(abs(one - other) <= share * max(abs(one), abs(other), 0.1))
