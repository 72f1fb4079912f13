"""Repeated steps beside the record of their first attempt, and the verdict on them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from loops.state.objects import UserObjects
from loops.verdict.causes import Baseline, Rounding, differing
from loops.verdict.record import FIRST_STEPS, Attempt, unpacked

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

    @property
    def difference(self) -> str:
        what = f"the {self.part}" + (f" {self.name}" if self.name else "")
        return f"{what} differs at step {self.step}."

    @property
    def precedence(self) -> tuple[Any, ...]:
        """The earliest difference on any rank is the one that the others follow from."""
        if self.verified is None:
            return (1,)
        return 0, self.step, self.rounding, _ORDER.index(self.part or ""), -self.evidence


@dataclass(frozen=True)
class Comparison:
    """This rank's repeated steps, up to a probe, beside the first attempt's."""

    objects: UserObjects
    first: dict[str, Any]
    second: Attempt
    weights_before: np.ndarray
    thorough: bool
    """The probes have all the state, so the verdict names what was lost, and not its effect."""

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
        original = Baseline(unpacked(self.first["state"]), unpacked(self.first["attributes"]))
        resumed, where_to_save = self.second.baseline, self.objects.where_to_save
        rounding, weight = False, 0
        assert resumed is not None
        lost = original.lost_state(resumed, where_to_save)
        named = original.cause_in_training(resumed, where_to_save)
        # Rounding in a step shows in its loss or its update, and not in a buffer alone.
        spreads = len(unequal) or any(one != "buffer" for one, _ in tensors)
        may_be_rounding = spreads and not (self.thorough and (lost or named))
        if batches and (batches[0] <= at or at > FIRST_STEPS):
            at, part, name = min(at, batches[0]), "batch", None
            cause = original.cause_in_data(resumed)
        elif may_be_rounding and self._is_rounding(losses[0][at - 1], losses[1][at - 1], at):
            rounding = True
            cause = (
                "The difference is no larger than rounding, so the likely cause is a kernel that "
                "is not deterministic. See torch.use_deterministic_algorithms."
            )
        elif lost and self.thorough:
            (part, name, cause), weight = lost, 2
        elif lost:
            cause, weight = f"The {lost[0]} {lost[1]} differed before that step. {lost[2]}", 2
        elif named:
            cause, weight = named, 1
        else:
            cause = (
                "That is more than rounding. The likely cause is an object missing from "
                f"{where_to_save}, such as a counter, a scheduler or a cache, or a change to the "
                "script."
            )
        start = self.second.snapshot
        return Verdict(False, start, start + at, part, name, cause, rounding, weight)

    def _is_rounding(self, one: float, other: float, at: int) -> bool:
        trained = self.objects.trained()
        rounding = Rounding.of(self.objects, trained)
        if not rounding.explains_loss(float(one), float(other)):
            return False
        if at > FIRST_STEPS:
            return True  # By a later probe, rounding has had many steps in which to grow.
        then, now = self.first["probes"][at], self.second.probes[at]
        return then["weights"].shape == now["weights"].shape and rounding.explains_update(
            trained,
            self.weights_before,
            (then["weights"], now["weights"]),
            (then["gradients"], now["gradients"]),
        )
