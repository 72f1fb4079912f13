"""The record of the steps that follow a snapshot, in the layout of spec/loop-state.md."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loops.runtime.digests import PORTABLE, digests
from loops.state.objects import UserObjects
from loops.verdict.restored import of_state, packed

FIRST_STEPS = 8
"""Each of these is probed, and the verdict comes after them. Later probes can only overturn it."""
PROBES = frozenset((*range(1, FIRST_STEPS + 1), 32, 128, 512))


@dataclass(eq=False)
class Attempt:
    """The steps that follow one snapshot, in this process."""

    snapshot: int
    label: str
    losses: list[Any] = field(default_factory=list)
    """Floats. Since the last probe they are pairs: a sum, maybe on a device, and its weight."""
    probes: dict[int, dict[str, Any]] = field(default_factory=dict)
    without_listeners: bool = False

    def to_plain(self) -> dict[str, Any]:
        return {
            "losses": np.array(self.losses),
            "probes": dict(self.probes),
            "without_listeners": self.without_listeners,
        }


def probe(objects: UserObjects, *, thorough: bool) -> dict[str, Any]:
    """The checksums after a step. A thorough probe also has the generators and optimizers."""
    if thorough:
        return packed(of_state(objects, whole=True))
    tensors = {
        (part, name): tensor
        for part, name, tensor, saved in objects.tensors()
        if saved and (part == "buffer" or tensor.requires_grad)
    }
    return packed(dict(zip(tensors, digests(tensors.values(), PORTABLE), strict=True)))
