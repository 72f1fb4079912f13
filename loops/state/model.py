"""A model's state under the names that it has without wrappers, and its frozen parameters."""

from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import torch
import xxhash
from torch import nn

import tensorstore_fmt as tsf
from loops.errors import SettingsChanged
from loops.runtime import wrappers
from loops.runtime.digests import WHOLE, dense_parts, digests, request_for
from loops.runtime.ranks import RankGroup
from loops.runtime.readback import Request
from loops.state.parts import Stored
from tensorstore_fmt.internal import PartialModule, folding, tensor_checksums, whole_of

_BATCH_BYTES = 64 << 20


def bare_state(model: nn.Module) -> OrderedDict[str, Any]:
    """The model's own tensors, under the names that they have without wrappers."""
    wrappers.reshard(model)
    _, model = next(wrappers.bare_modules(model))
    state = model.state_dict(keep_vars=True)
    result = OrderedDict((wrappers.bare_name(model, name), value) for name, value in state.items())
    result._metadata = OrderedDict(  # type: ignore[attr-defined]
        (wrappers.bare_name(model, name), version)
        for name, version in getattr(state, "_metadata", {}).items()
    )
    return result


class FrozenParameters:
    """The parameters that no optimizer trains: which have moved all the same, and which have not.

    With `leaves_out`, a snapshot has a fingerprint in place of each that has not moved.
    """

    def __init__(
        self, model: nn.Module, names: Container[str], ranks: RankGroup, *, leaves_out: bool
    ) -> None:
        self._model, self._ranks, self._leaves_out = model, ranks, leaves_out
        state = bare_state(model).items()
        self._parameters = {name: one for name, one in state if isinstance(one, nn.Parameter)}
        self._unmoved = {name: one for name, one in self._parameters.items() if name in names}
        self.moved: set[str] = set()
        self._fingerprints: dict[str, str] = {}
        self.note()
        self.left_out()

    def note(self) -> None:
        """Take their present values for those that they should keep."""
        self._noted = self._checksums()

    def find_moved(self) -> list[str]:
        """Give those that have moved since the last look. All ranks must call this together."""
        if not self._unmoved:
            return []
        own = [name for name, now in self._checksums().items() if now != self._noted[name]]
        moved = sorted({name for found in self._ranks.gather(own) for name in found})
        self.mark_moved(moved)
        return moved

    def requests(self) -> list[Request]:
        """What `find_moved` reads."""
        return [request_for(self._unmoved.values(), whole=True)]

    def mark_moved(self, names: Iterable[str]) -> None:
        self.moved.update(names)
        self.forget(self.moved)

    def forget(self, names: Iterable[str]) -> None:
        """These are not frozen any more."""
        for name in names:
            self._unmoved.pop(name, None)

    def left_out(self) -> dict[str, str]:
        """The fingerprints of those that a snapshot leaves out."""
        return self._fingerprints_of(self._unmoved if self._leaves_out else ())

    def check(self, left_out: Mapping[str, str], path: str) -> None:
        """Refuse a snapshot that leaves out other values than this model has."""
        found = self._fingerprints_of(name for name in left_out if name in self._parameters)
        if changed := [name for name in left_out if found.get(name) != left_out[name]]:
            raise SettingsChanged(
                f"{path} leaves out {len(left_out)} frozen parameters, and {len(changed)} of them "
                f"differ in this model, the first being {changed[0]}. Load the same base weights "
                "before training begins, and seed any that are random. fit's init= does not run on "
                "resuming."
            )

    def without_left_out(self, state: dict[str, Any]) -> dict[str, Any]:
        for name in self.left_out():
            state.pop(name, None)
        return state

    def missing_from(self, file: tsf.File) -> dict[str, nn.Parameter]:
        """The live parameters that a snapshot leaves out."""
        return {name: self._parameters[name] for name in file.lazy("loop").get("left_out", ())}

    def load_model(self, stored: Stored) -> None:
        """Fill the model from a snapshot, but for what that leaves out."""
        wrappers.reshard(self._model)
        stored.load_into(PartialModule(self._model, list(self.missing_from(stored.file).values())))

    def _checksums(self) -> dict[str, list[object]]:
        parts = {name: dense_parts(one) for name, one in self._unmoved.items()}
        every = [part for own in parts.values() for part in own]
        on_host = iter(tensor_checksums(one for one in every if one.is_cpu))  # On several threads.
        others = iter(digests((one for one in every if not one.is_cpu), WHOLE))
        return {n: [next(on_host if p.is_cpu else others) for p in own] for n, own in parts.items()}

    def _fingerprints_of(self, names: Iterable[str]) -> dict[str, str]:
        known, wanted = self._fingerprints, list(names)
        new = [name for name in wanted if name not in known]
        known |= zip(new, _fingerprints(self._parameters[name] for name in new), strict=True)
        return {name: known[name] for name in wanted}


def _fingerprints(tensors: Iterable[torch.Tensor]) -> Iterator[str]:
    """Their hash needs every byte on the host, so a device sends many tensors at a time."""
    batch, size = list[torch.Tensor](), 0
    for whole in map(whole_of, tensors):
        is_plain = not hasattr(whole, "__tensor_flatten__")
        is_batched = is_plain and not whole.is_cpu and whole.nbytes < _BATCH_BYTES
        if not is_batched or size > _BATCH_BYTES:
            yield from _texts(batch)
            batch, size = [], 0
        if is_batched:
            batch.append(whole)
            size += whole.nbytes
        elif is_plain:
            yield _text(whole, folding.as_bytes(whole).cpu().numpy().data)
        else:
            inner = (getattr(whole, name) for name in whole.__tensor_flatten__()[0])
            yield _text(whole, " ".join(_fingerprints(inner)).encode())
    yield from _texts(batch)


def _texts(tensors: list[torch.Tensor]) -> Iterator[str]:
    return map(_text, tensors, folding.to_host(list(map(folding.as_bytes, tensors))))


def _text(tensor: torch.Tensor, data: Any) -> str:
    return f"{tensor.dtype}{list(tensor.shape)} {xxhash.xxh3_128_hexdigest(data)}"
