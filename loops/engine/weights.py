"""The model's weights, and the copies that a run keeps: best, average, moving average and final.

A copy is an overlay: the entries of the state dict that training can change. A frozen parameter is
copied only if it has moved, as a momentum encoder's does. The model itself is never copied.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import xxhash
from torch import nn

from loops.errors import SettingsChanged, notify
from loops.runtime import wrappers
from loops.runtime.digests import as_bytes, digest, sampled_digest
from loops.runtime.ranks import RankGroup
from loops.snapshots.parts import Stored
from tensorstore_fmt.internal import ShapedLike, is_dtensor, local_shard, some

Overlay = dict[str, Any]
COPIES = ("best", "average", "ema", "final", "best_before_ending")


def _map_tied(function: Callable[[Any], Any], items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A dict of `function(value)`, called once for a value that stands under several names."""
    values = dict(items)
    done = {key: function(value) for key, value in {id(v): v for v in values.values()}.items()}
    return {name: done[id(value)] for name, value in values.items()}


def _clone(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)


def _widen(value: torch.Tensor) -> torch.Tensor:
    # In bfloat16, a mean over more than a few hundred models stops moving.
    return value.detach().to(torch.promote_types(value.dtype, torch.float32), copy=True)


class Weights:
    """The model's tensors by name, the overlays in `copies`, and swapping one into the model."""

    def __init__(
        self, model: nn.Module, optimized: Iterable[torch.Tensor], ranks: RankGroup
    ) -> None:
        self._model, self._ranks = model, ranks
        self._shards = wrappers.shards(model)
        self._bare: dict[str, str] = {}
        self.parameters = {
            name: value for name, value in self.live().items() if isinstance(value, nn.Parameter)
        }
        self._shapes = {name: parameter.shape for name, parameter in self.parameters.items()}
        ids = {id(parameter) for parameter in optimized}
        self._not_yet_trained = {name: p for name, p in self.parameters.items() if id(p) in ids}
        self.trained: dict[str, nn.Parameter] = {}
        self.copies: dict[str, Overlay | None] = dict.fromkeys(COPIES)
        self._training: Overlay | None = None
        self._has_buffers = bool(self.buffers())
        self.moving: set[str] = set()
        """Parameters that no optimizer trains, and that have changed all the same."""
        self._at_rest: dict[str, tuple[int, int, int]] = {}
        self.track_trainable()

    def live(self) -> OrderedDict[str, Any]:
        """The model's own tensors, under the names that they have without wrappers."""
        state = self._state_dict()
        result = OrderedDict((self._bare_name(name), value) for name, value in state.items())
        versions = getattr(state, "_metadata", {})
        result._metadata = OrderedDict(  # type: ignore[attr-defined]
            (self._bare_name(name), version) for name, version in versions.items()
        )
        return result

    def _state_dict(self) -> dict[str, Any]:
        self.reshard()
        return self._model.state_dict(keep_vars=True)

    def _bare_name(self, name: str) -> str:
        if name not in self._bare:
            self._bare[name] = wrappers.bare_name(self._model, name)
        return self._bare[name]

    def reshard(self) -> None:
        """After a forward pass with no backward, FSDP2 keeps whole copies that would go stale."""
        for module in self._shards:
            module.reshard()

    def frozen(self) -> dict[str, nn.Parameter]:
        changing = self.trained.keys() | self.moving
        return {name: p for name, p in self.parameters.items() if name not in changing}

    def note_frozen(self) -> None:
        """Take the frozen parameters' present values for those that they should keep."""
        self._at_rest = {
            name: (p._version, sampled_digest(p), digest(p)) for name, p in self.frozen().items()
        }

    def track_moving(self) -> None:
        """Find the frozen parameters that have moved. All ranks must call this together.

        A write through `.data` leaves the version alone, so some elements are compared as well.
        """
        if not (frozen := self.frozen()):
            return
        self.reshard()
        moved = []
        for name, parameter in frozen.items():
            version, sampled, whole = self._at_rest[name]
            written = parameter._version != version
            if digest(parameter) != whole if written else sampled_digest(parameter) != sampled:
                moved.append(name)
            self._at_rest[name] = parameter._version, sampled, whole
        moved = sorted({name for found in self._ranks.gather(moved) for name in found})
        self.moving.update(moved)
        if moved and self.copies["best"]:
            notify(
                f"Frozen parameters have begun to move since the best model was copied, so it "
                f"lacks their earlier values: {some(moved)}."
            )

    def check_structure(self) -> None:
        """A resume restores into the model as the script builds it, so that must stay its form."""
        now = {name: p.shape for name, p in self.live().items() if isinstance(p, nn.Parameter)}
        if changed := [
            name for name in self._shapes | now if self._shapes.get(name) != now.get(name)
        ]:
            raise ValueError(
                f"Parameters were added, removed or resized during the run: {some(changed)}. A "
                "restart could not load its snapshots. Build the whole model before calling fit, "
                "or call fit once for each form of it, each time with another directory."
            )

    def buffers(self) -> dict[str, torch.Tensor]:
        return {
            name: value
            for name, value in self.live().items()
            if name not in self.parameters
            and isinstance(value, torch.Tensor)
            and not is_dtensor(value)
        }

    def copy_of_buffers(self) -> Overlay:
        return _map_tied(_clone, self.buffers().items()) if self._has_buffers else {}

    @property
    def swapped(self) -> bool:
        return self._training is not None

    def track_trainable(self) -> list[str]:
        """Gives the parameters that have just been unfrozen for the first time."""
        if names := [name for name, p in self._not_yet_trained.items() if p.requires_grad]:
            self.mark_trained(names)
        return names

    def mark_trained(self, names: Iterable[str]) -> None:
        """Before a parameter is first trained, enter the value that it has had in every copy."""
        self.trained.update(
            {n: self._not_yet_trained.pop(n) for n in names if n in self._not_yet_trained}
        )
        for which, overlay in self.copies.items():
            if overlay and which != "final":
                convert = _widen if which in ("average", "ema") else _clone
                lacking = (item for item in self.trained.items() if item[0] not in overlay)
                overlay.update(_map_tied(convert, lacking))

    def training(self) -> OrderedDict[str, Any]:
        """The training weights, also while others are swapped in."""
        state = self.live()
        state.update(self._training or {})
        return state

    def clone(self) -> Overlay:
        """A copy of what is in the model now."""
        frozen = self.frozen()
        return _map_tied(_clone, (item for item in self.live().items() if item[0] not in frozen))

    def load(self, overlay: Mapping[str, Any]) -> None:
        state = self._state_dict()
        for name in list(state):
            if self._bare_name(name) in overlay:
                state[name] = overlay[self._bare_name(name)]
            else:
                del state[name]
        self._model.load_state_dict(state, strict=False)

    def swap_in(self, overlay: Mapping[str, Any]) -> None:
        """Put other weights in the model, and hold on to the training weights."""
        if self._training is None:
            self._training = self.clone()
        self.load(overlay)

    def swap_back(self) -> None:
        if self._training is not None:
            self.load(self._training)
            self._training = None

    def settle(self) -> None:
        """Before a validation or a copy: take rank 0's buffers, as DDP does, and see what moves."""
        self.track_moving()
        if self._ranks.size > 1 and (different := self._ranks.diff_from_rank0(self.buffers())):
            self.load(different)

    @torch.no_grad()
    def update_average(self, which: str, share: float) -> None:
        """Move an average by `share` of the way to the training weights. The first is a copy."""
        average = self.copies[which]
        if average is None:
            self.copies[which] = _map_tied(_widen, self.trained.items())
            return
        pairs = {
            id(p): (local_shard(average[name]), local_shard(p)) for name, p in self.trained.items()
        }
        alike = [pair for pair in pairs.values() if pair[0].dtype == pair[1].dtype]
        if alike:
            torch._foreach_lerp_([mean for mean, _ in alike], [new for _, new in alike], share)
        for mean, new in pairs.values():
            if mean.dtype != new.dtype:
                mean.lerp_(new.to(mean.dtype), share)

    def load_copy(self, which: str, stored: Stored) -> None:
        self.copies[which] = None  # So that there are not two at once.
        stored.load_into(overlay := ShapedLike(self.live()))
        self.copies[which] = overlay.value

    def updated(self) -> list[nn.Parameter]:
        """The parameters that get gradients, but for embeddings that renorm a row now and then."""
        renormed = {
            id(module.weight)
            for module in self._model.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
        }
        return [p for p in self.trained.values() if p.requires_grad and id(p) not in renormed]

    def not_finite(self) -> list[str]:
        """The trained parameters that hold NaN or an infinity."""
        by_device: dict[torch.device, dict[str, torch.Tensor]] = {}
        for name, parameter in self.trained.items():
            values = local_shard(parameter).detach()
            if values.numel() and values.layout is torch.strided:
                by_device.setdefault(values.device, {})[name] = values
        bad = []
        for group in by_device.values():
            # A sum is the quickest pass over a tensor. Only one that overflows needs a closer look.
            sums = torch.stack([values.sum().isfinite() for values in group.values()]).tolist()
            suspects = [name for name, finite in zip(group, sums, strict=True) if not finite]
            bad += [name for name in suspects if not group[name].isfinite().all()]
        return bad


def _fingerprint(tensor: torch.Tensor) -> str:
    whole = tensor.detach()
    if is_dtensor(whole):
        whole = whole.full_tensor()  # type: ignore[attr-defined]
    data: Any
    if hasattr(whole, "__tensor_flatten__"):
        data = " ".join(
            _fingerprint(getattr(whole, name)) for name in whole.__tensor_flatten__()[0]
        ).encode()
    else:
        data = as_bytes(whole).cpu().numpy().data
    return f"{tensor.dtype}{list(tensor.shape)} {xxhash.xxh3_128_hexdigest(data)}"


class Fingerprints:
    """What stands in a snapshot for the frozen parameters that it leaves out.

    Each tensor is read once, and again only if something has written to it since.
    """

    def __init__(self) -> None:
        self._known: dict[str, tuple[int, str]] = {}

    def of(self, frozen: Mapping[str, torch.Tensor], *, afresh: bool = False) -> dict[str, str]:
        for name, tensor in frozen.items():
            version, before = self._known.get(name, (None, None))
            if afresh or version != tensor._version:
                self._known[name] = tensor._version, _fingerprint(tensor)
                if before not in (None, self._known[name][1]):
                    raise ValueError(
                        f"The frozen parameter {name} has changed during the run, so a snapshot "
                        "cannot leave it out. Set it before calling fit rather than in init=, "
                        "or turn skip_frozen off."
                    )
        return {name: self._known[name][1] for name in frozen}

    def check(self, stored: Mapping[str, str], live: Mapping[str, torch.Tensor], path: str) -> None:
        found = self.of({name: live[name] for name in stored if name in live})
        if changed := [name for name in stored if found.get(name) != stored[name]]:
            raise SettingsChanged(
                f"{path} leaves out {len(stored)} frozen parameters, and {len(changed)} of them "
                f"differ in this model, the first being {changed[0]}. Load the same base weights "
                "before training begins, and seed any that are random. fit's init= does not run on "
                "resuming."
            )
