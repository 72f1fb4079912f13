"""The model's weights, and the copies that a run keeps: best, average, moving average and final.

A copy is an overlay: the entries of the state dict that training can change. A frozen parameter is
copied only if it has moved, as a momentum encoder's does. The model itself is never copied.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import nn

from loops.errors import notify
from loops.runtime import wrappers
from loops.runtime.ranks import RankGroup
from loops.state.finite import floats_in
from loops.state.model import FrozenParameters, bare_state
from loops.state.parts import Stored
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
        self,
        model: nn.Module,
        optimized: Iterable[torch.Tensor],
        ranks: RankGroup,
        *,
        keeps_copies: bool,
        is_saved: bool,
        leaves_out: bool,
    ) -> None:
        self._model, self._ranks = model, ranks
        self._keeps_copies, self._is_saved = keeps_copies, is_saved
        self._holders = [layer._parameters for layer in model.modules() if layer._parameters]
        self._names = list(chain(*self._holders))
        self.parameters = {
            name: value for name, value in self.live().items() if isinstance(value, nn.Parameter)
        }
        self._shapes = {name: parameter.shape for name, parameter in self.parameters.items()}
        ids = {id(parameter) for parameter in optimized}
        optimizable = {name: p for name, p in self.parameters.items() if id(p) in ids}
        self.trained = {name: p for name, p in optimizable.items() if p.requires_grad}
        self._not_yet_trained = {n: p for n, p in optimizable.items() if n not in self.trained}
        self.copies: dict[str, Overlay | None] = dict.fromkeys(COPIES)
        self._training: Overlay | None = None
        self._has_buffers = bool(self.buffers())
        # Otherwise every snapshot holds them anyway, and their checksums would be wasted.
        watched = self.parameters.keys() - self.trained.keys() if keeps_copies or leaves_out else ()
        self.frozen = FrozenParameters(model, watched, ranks, leaves_out=leaves_out)

    def live(self) -> OrderedDict[str, Any]:
        return bare_state(self._model)

    def track_moving(self) -> None:
        """Find the frozen parameters that have moved. All ranks must call this together."""
        if (moved := self.frozen.find_moved()) and self.copies["best"]:
            notify(
                f"Frozen parameters have begun to move since the best model was copied, so it "
                f"lacks their earlier values: {some(moved)}."
            )

    def has_other_names(self) -> bool:
        """A quick look for what pruning does: a layer has renamed a parameter since the last."""
        before, self._names = self._names, list(chain(*self._holders))
        return before != self._names

    def check_structure(self) -> None:
        """Snapshots and copies are loaded into the model as the script builds it."""
        if not (self._is_saved or self._keeps_copies):
            return
        now = {name: p.shape for name, p in self.live().items() if isinstance(p, nn.Parameter)}
        names = self._shapes | now if self._is_saved else self._shapes
        if changed := [name for name in names if self._shapes.get(name) != now.get(name)]:
            lost = "A restart could not load its snapshots"
            lost = lost if self._is_saved else "The best or averaged weights would not fit it"
            raise ValueError(
                f"Parameters were added, removed or resized during the run, as pruning does: "
                f"{some(changed)}. {lost}. Build the whole model before calling fit, or call fit "
                "once for each form of it, each time with another directory."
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
        if not self._not_yet_trained:
            return []
        if names := [name for name, p in self._not_yet_trained.items() if p.requires_grad]:
            self.mark_trained(names)
        return names

    def mark_trained(self, names: Iterable[str]) -> None:
        """Before a parameter is first trained, enter the value that it has had in every copy."""
        self.trained.update(
            {n: self._not_yet_trained.pop(n) for n in names if n in self._not_yet_trained}
        )
        self.frozen.forget(self.trained)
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
        frozen = self.parameters.keys() - self.trained.keys() - self.frozen.moved
        return _map_tied(_clone, (item for item in self.live().items() if item[0] not in frozen))

    def load(self, overlay: Mapping[str, Any]) -> None:
        wrappers.reshard(self._model)
        state = self._model.state_dict(keep_vars=True)
        for name in list(state):
            if (bare := wrappers.bare_name(self._model, name)) in overlay:
                state[name] = overlay[bare]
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

    def trained_floats(self) -> list[tuple[str, torch.Tensor]]:
        return [pair for name, one in self.trained.items() for pair in floats_in(one, name)]
