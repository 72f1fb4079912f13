"""What exactness needs of gradients: those of an open accumulation, and DDP's order of them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from loops.runtime import wrappers
from loops.runtime.ranks import RankGroup


def pending_gradients(parameters: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    """What a snapshot in the middle of an accumulation must hold, by the parameter's number."""
    return {number: one.grad for number, one in enumerate(parameters) if one.grad is not None}


def set_gradients(parameters: Sequence[torch.Tensor], saved: Mapping[int, torch.Tensor]) -> None:
    for number, parameter in enumerate(parameters):
        parameter.grad = saved[number].to(parameter.device) if number in saved else None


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
