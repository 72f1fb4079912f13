"""The record of the steps that follow a snapshot, in the layout of spec/loop-state.md."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loops.runtime.digests import digest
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
    """Floats, and since the last probe, functions that read one."""
    probes: dict[int, dict[str, Any]] = field(default_factory=dict)
    without_listeners: bool = False

    def to_plain(self) -> dict[str, Any]:
        return {
            "losses": np.array(self.losses),
            "probes": dict(self.probes),
            "without_listeners": self.without_listeners,
        }


def probe(objects: UserObjects, batch: int, *, thorough: bool) -> dict[str, Any]:
    """What is recorded after a step. A thorough probe also has the generators and optimizers."""
    if thorough:
        checksums = of_state(objects, whole=True)
    else:
        checksums = {
            (part, name): digest(tensor)
            for part, name, tensor, saved in objects.tensors()
            if saved and (part == "buffer" or tensor.requires_grad)
        }
    return {"batch": batch, "checksums": packed(checksums)}
