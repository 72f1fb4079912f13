"""The verdict's first stage: whether a restore has brought back what its snapshot recorded."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from loops.runtime.digests import PORTABLE, SAMPLED, digests, tensor_digests
from loops.runtime.rng import RandomState, in_use
from loops.state.found import FoundState
from loops.state.objects import UserObjects
from tensorstore_fmt.internal import some

Digests = dict[tuple[str, str], int]
"""By part and name, in the order in which a difference would spread through a step."""

_MAY_DIFFER = ("value", "constant")
_FOUND = ("attribute", *_MAY_DIFFER)


def packed(found: Digests) -> dict[str, Any]:
    names = "\0".join(map("\0".join, found)).encode(errors="replace")
    return {"names": names, "digests": np.fromiter(found.values(), np.uint64, len(found))}


def unpacked(record: Mapping[str, Any]) -> Digests:
    words = record["names"].decode().split("\0")
    keys = zip(words[::2], words[1::2], strict=False)
    return dict(zip(keys, record["digests"].tolist(), strict=False))


def differing(one: Digests, other: Digests) -> list[tuple[str, str]]:
    return [key for key in one | other if one.get(key) != other.get(key)]


def state_in(objects: UserObjects, *, generators: bool) -> dict[tuple[str, str], Any]:
    """The generators, buffers, optimizers' entries and trained parameters."""
    states = in_use(RandomState().state_dict()) if generators else {}
    found: dict[tuple[str, str], Any] = {("generator", name): one for name, one in states.items()}
    parameters, names = {}, {}
    for part, name, tensor, is_saved in objects.tensors():
        if part == "buffer" and is_saved:
            found[part, name] = tensor
        elif part == "parameter" and tensor.requires_grad:
            parameters[part, name], names[id(tensor)] = tensor, name
    for root, optimizer in objects.optimizers.items():
        for parameter, state in getattr(optimizer, "state", {}).items():
            if (name := names.get(id(parameter), "")) and isinstance(state, Mapping):
                for key, value in state.items():
                    found["optimizer", f"{root}.state[{name}][{key!r}]"] = value
    return found | parameters


def of_state(objects: UserObjects, *, whole: bool, generators: bool = True) -> Digests:
    """The digests of all that, or else of samples of it."""
    found = state_in(objects, generators=generators)
    tensors = {} if whole else {k: v for k, v in found.items() if isinstance(v, torch.Tensor)}
    quick = dict(zip(tensors, tensor_digests(list(tensors.values())), strict=True))
    others = (value for key, value in found.items() if key not in quick)
    rest = iter(digests(others, PORTABLE if whole else SAMPLED))
    return {key: quick[key] if key in quick else next(rest) for key in found}


ITERATOR_REMEDY = (
    "Take the data through job.batches, or give the job a loops.ResumableLoader and iterate over "
    "that, without itertools.cycle."
)


def remedy_for(variable: str) -> str:
    """How a hand-written loop has a variable saved. Its name may be followed by its function's."""
    name = variable.partition(" ")[0]
    return f"give it to the job, as in Job(..., {name}=...), and read and assign job.{name}."


@dataclass(frozen=True)
class Restored:
    """How the run, once it is restored, differs from what it was at its snapshot."""

    lost: tuple[tuple[str, str], ...] = ()
    """The parts and names of its state that differ."""
    others: tuple[str, ...] = ()
    """Values that differ, and may be no state: a count of calls, or a tensor that never changes."""
    constants: tuple[str, ...] = ()
    """Those of them that the first start had other tensors or iterators in."""

    @classmethod
    def of(cls, recorded: Digests, objects: UserObjects, found: FoundState) -> "Restored":
        now = of_state(objects, whole=False)
        now |= {key: found.digest_at(key[1]) for key in recorded if key[0] in _FOUND}
        # A parameter that the script has frozen since has no digest now, and nothing is lost.
        keys = [key for key in recorded if now.get(key, key[0] == "optimizer") != recorded[key]]
        keys = [key for key in keys if key in now or key[0] == "optimizer"]
        others = tuple(name for part, name in keys if part in _MAY_DIFFER)
        constants = tuple(name for part, name in keys if part == "constant")
        return cls(tuple(key for key in keys if key[0] not in _MAY_DIFFER), others, constants)

    def cause(self, where_to_save: str) -> str:
        part = self.lost[0][0]
        names = [name for of, name in self.lost if of == part]
        advice = {
            "generator": f"Put loops.RandomState() in {where_to_save}.",
            "optimizer": "The optimizer's own state_dict or load_state_dict probably loses or "
            "recasts it.",
            "attribute": f"No snapshot holds it. Put it in {where_to_save}.",
            "variable": f"No snapshot holds a plain variable, so {remedy_for(names[0])}",
            "iterator": f"It has started over. {ITERATOR_REMEDY}",
        }.get(part, "A hook that runs at each start probably sets it.")
        return f"So do {some(names[1:], 3)}. {advice}" if names[1:] else advice
