"""What exactness needs of gradients: those of an open accumulation, and DDP's order of them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from loops.runtime import wrappers
from loops.runtime.ranks import RankGroup
from loops.state.parts import Part, Stored
from tensorstore_fmt.internal import ShapedLike, local_shard


def pending_gradients(parameters: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    """What a snapshot in the middle of an accumulation must hold, by the parameter's number."""
    return {number: one.grad for number, one in enumerate(parameters) if one.grad is not None}


def set_gradients(parameters: Sequence[torch.Tensor], saved: Mapping[int, torch.Tensor]) -> None:
    for number, parameter in enumerate(parameters):
        parameter.grad = saved[number].to(parameter.device) if number in saved else None


class ShardedGradients:
    """FSDP2's gradients in the middle of an accumulation, by the parameter's number as text.

    Those that it has reduced are shards. Until it does, each rank has whole ones of its own, which
    only FSDP2's private record of a parameter leads to.
    """

    def __init__(self, models: Iterable[nn.Module], *, is_open: bool = True) -> None:
        states = (one._get_fsdp_state() for model in models for one in wrappers.shards(model))
        records = (one for state in states for g in _groups_of(state) for one in g.fsdp_params)
        self._records = {str(number): one for number, one in enumerate(dict.fromkeys(records))}
        self._open = self._records if is_open else {}

    def reduced(self) -> dict[str, torch.Tensor]:
        found = ((name, one.sharded_param.grad) for name, one in self._open.items())
        return {name: gradient for name, gradient in found if gradient is not None}

    def read_reduced(self, stored: Stored) -> dict[str, torch.Tensor]:
        """New shards, like their parameters'."""
        saved = ShapedLike({name: one.sharded_param for name, one in self._records.items()})
        stored.load_into(saved)
        return dict(saved.value)

    def set_reduced(self, saved: Mapping[str, torch.Tensor]) -> None:
        for name, one in self._records.items():
            one.sharded_param.grad = saved.get(name)

    def own(self) -> dict[str, torch.Tensor]:
        found = ((name, _unreduced(one)) for name, one in self._open.items())
        return {name: local_shard(gradient) for name, gradient in found if gradient is not None}

    def set_own(self, saved: Mapping[str, torch.Tensor]) -> None:
        for name, one in self._records.items():
            if hasattr(one, "_unsharded_param"):
                one._unsharded_param.grad = None
            one.unsharded_accumulated_grad = saved[name].to(one.device) if name in saved else None


def _groups_of(state: Any) -> list[Any]:
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _unreduced(record: Any) -> torch.Tensor | None:
    found: torch.Tensor | None = record.unsharded_accumulated_grad
    whole = getattr(record, "_unsharded_param", None)
    return whole.grad if found is None and whole is not None else found


def _syncs_of(replicas: Sequence[Any]) -> list[bool]:
    return [bool(one.require_forward_param_sync) for one in replicas]


def _set_syncs(replicas: Sequence[Any], saved: Sequence[bool]) -> None:
    for replica, syncs in zip(replicas, saved, strict=False):
        replica.require_forward_param_sync = syncs


class Buckets:
    """How DDP has grouped the gradients, which from three ranks up decides the order of its sums.

    DDP regroups them after its first step, in the order in which they arrived. `regroup` makes
    them arrive in the saved order, without a forward pass.
    """

    def __init__(self, models: Iterable[nn.Module], ranks: RankGroup) -> None:
        found = [one for model in models for one in wrappers.replicas(model)]
        regroups = (one for one in found if not (one.find_unused_parameters or one.static_graph))
        self._replicas: list[Any] = list(regroups) if ranks.size > 2 else []
        self._count = sum(not one.find_unused_parameters for one in found) * (ranks.size > 2)
        self._orders: dict[int, list[int]] = {}
        self.syncs = Part(partial(_syncs_of, found), partial(_set_syncs, found))
        """Whether each sends rank 0's buffers next, which it does not after `no_sync`."""

    def state_dict(self) -> dict[int, list[int]]:
        for index, replica in enumerate(self._replicas):
            if index in self._orders:
                continue
            if replica._has_rebuilt_buckets or replica.reducer._rebuild_buckets():
                replica._has_rebuilt_buckets = True
                numbers = {id(one): number for number, one in enumerate(replica.parameters())}
                buckets = replica.reducer._get_zeros_like_grad_buckets()
                self._orders[index] = [numbers[id(p)] for one in buckets for p in one.parameters()]
        return dict(self._orders)

    def lacks_an_order(self, orders: Mapping[int, list[int]]) -> bool:
        """Whether `regroup` would leave some model's buckets other than after a step."""
        return len(orders) < self._count

    def regroup(self, orders: Mapping[int, list[int]]) -> None:
        """Give the buckets the saved order. All ranks must call this together."""
        for index, replica in enumerate(self._replicas):
            if index in orders and not replica._has_rebuilt_buckets:
                parameters = list(replica.parameters())
                pending = pending_gradients(parameters)
                set_gradients(parameters, {})
                replica.reducer.prepare_for_forward()
                replica.reducer.prepare_for_backward([])
                for parameter in (parameters[number] for number in orders[index]):
                    is_trained = parameter.requires_grad
                    parameter.requires_grad_().backward(torch.zeros_like(parameter))
                    parameter.requires_grad_(is_trained)
                set_gradients(parameters, pending)
