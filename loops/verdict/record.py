"""The record of the steps that follow a snapshot, in the layout of spec/loop-state.md."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loops.runtime.digests import digest
from loops.state.objects import UserObjects
from loops.verdict import causes
from loops.verdict.causes import Baseline, Digests

FIRST_STEPS = 8
"""Each of these is probed, and the verdict comes after them. Later probes can only overturn it."""
PROBES = frozenset((*range(1, FIRST_STEPS + 1), 32, 128, 512))


@dataclass(eq=False)
class Attempt:
    """The steps that follow one snapshot, in this process."""

    snapshot: int
    label: str
    baseline: Baseline | None = None
    losses: list[Any] = field(default_factory=list)
    """Floats, and since the last probe, functions that read one."""
    probes: dict[int, dict[str, Any]] = field(default_factory=dict)
    without_listeners: bool = False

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


def unpacked(packed: dict[str, Any]) -> Digests:
    words = packed["names"].decode().split("\0")
    keys = zip(words[::2], words[1::2], strict=False)
    return dict(zip(keys, packed["digests"].tolist(), strict=False))


def probe(objects: UserObjects, batch: int, *, thorough: bool) -> dict[str, Any]:
    """What is recorded after a step. A thorough probe also has the generators and optimizers."""
    if thorough:
        checksums = causes.of_state(objects)
    else:
        checksums = {
            (part, name): digest(tensor)
            for part, name, tensor, saved in objects.tensors()
            if saved and (part == "buffer" or tensor.requires_grad)
        }
    trained = objects.trained()
    return {
        "batch": batch,
        "checksums": _packed(checksums),
        "weights": causes.elements(trained),
        "gradients": causes.elements(trained, gradients=True),
    }
