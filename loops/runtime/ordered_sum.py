"""A sum of gradients over ranks whose terms are added in a given order, whoever computed them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from loops.runtime.ranks import RankGroup

_ALIGNMENT = 64
"""In elements. Some kernels choose their method, and so their rounding, by a tensor's address."""


class Flat:
    """Room for some tensors, in one flat tensor for each dtype and device."""

    def __init__(self, slices: int = 1) -> None:
        """Each flat tensor can be cut into so many equal `slices`."""
        self._slices = slices
        self._layout: list[Any] = []
        self.flats: list[torch.Tensor] = []
        self.views: list[torch.Tensor] = []

    def fit(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Make a view for each tensor. False if those from the last call still fit."""
        layout = [(one.dtype, one.device, one.shape, one.stride()) for one in tensors]
        if layout == self._layout:
            return False
        self._layout, self.flats, self.views = layout, [], []
        sizes: dict[tuple[torch.dtype, torch.device], int] = {}
        offsets = []
        for one in tensors:
            offsets.append(offset := sizes.get((one.dtype, one.device), 0))
            sizes[one.dtype, one.device] = offset + _rounded_up(one.numel(), _ALIGNMENT)
        flats = {
            kind: torch.zeros(_rounded_up(size, self._slices), dtype=kind[0], device=kind[1])
            for kind, size in sizes.items()
        }
        for one, offset in zip(tensors, offsets, strict=True):
            strides = torch.empty_like(one, device="meta").stride()
            self.views.append(flats[one.dtype, one.device].as_strided(one.shape, strides, offset))
        self.flats = list(flats.values())
        return True

    @torch.no_grad()
    def copy(self, tensors: Sequence[torch.Tensor]) -> None:
        self.fit(tensors)
        if tensors:
            torch._foreach_copy_(self.views, list(tensors))

    def fits(self, tensors: Sequence[torch.Tensor]) -> bool:
        return [one.shape for one in tensors] == [shape for _, _, shape, _ in self._layout]

    @torch.no_grad()
    def copy_to(self, tensors: Sequence[torch.Tensor]) -> None:
        if not self.fits(tensors):
            raise ValueError(
                "The forward pass has added or resized a buffer, which global_accumulate cannot "
                "follow. Call the model once before fit, or register it with persistent=False."
            )
        if tensors:
            torch._foreach_copy_(list(tensors), self.views)


def _rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class OrderedSum:
    """Sums gradients round by round. Each rank adds up one slice of them, in at least float32.

    A sum starts from +0 and so is never -0, which makes adding an unused parameter's zeros exact.
    """

    def __init__(self, ranks: RankGroup) -> None:
        self._ranks, self._sent = ranks, Flat(ranks.size)
        self._parameters: list[torch.Tensor] = []
        self._used: list[bool] = []
        self._taken: set[int] = set()
        """The parameters whose gradient of this round is in its place."""
        self._received: list[torch.Tensor] = []
        self._totals: list[torch.Tensor] = []
        self._owners: Sequence[int] = ()
        self._waits: list[Callable[[], object]] = []

    def start(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = [one for one in parameters if one.requires_grad]
        self._used, self._owners = [False] * len(self._parameters), ()
        self._taken.clear()
        for parameter in parameters:
            parameter.grad = None
        if self._sent.fit(self._parameters):
            size, flats = self._ranks.size, self._sent.flats
            self._received = flats if size == 1 else list(map(torch.empty_like, flats))
            self._totals = [
                flat.new_empty(
                    len(flat) // size, dtype=torch.promote_types(flat.dtype, torch.float)
                )
                for flat in flats
            ]
        for total in self._totals:
            total.zero_()

    @contextmanager
    def taking(self) -> Iterator[None]:
        """Around a backward pass: move each gradient as soon as it is there, to free its memory."""
        self._add_received()
        with ExitStack() as stack:
            for index, parameter in enumerate(self._parameters):
                hook = partial(self._take, index)
                stack.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            yield

    @torch.no_grad()
    def _take(self, index: int, parameter: torch.Tensor) -> None:
        gradient, view, parameter.grad = parameter.grad, self._sent.views[index], None
        if gradient is None:
            return
        if gradient.layout is not torch.strided:
            raise ValueError("global_accumulate cannot sum sparse gradients. Use dense ones.")
        # Reentrant activation checkpointing gives a shared parameter several.
        view.add_(gradient) if index in self._taken else view.copy_(gradient)
        self._taken.add(index)
        self._used[index] = True

    def end_round(self, owners: Sequence[int]) -> None:
        """Send the terms. `owners` has the ranks that have one, in the terms' order.

        The exchange goes on during the next round's forward pass.
        """
        self._add_received()
        for index, parameter in enumerate(self._parameters):
            self._take(index, parameter)
            if index not in self._taken:
                self._sent.views[index].zero_()
        self._taken.clear()
        pairs = zip(self._received, self._sent.flats, strict=True)
        self._owners, self._waits = owners, [self._ranks.start_exchange(*pair) for pair in pairs]

    def finish(self) -> None:
        """Give each parameter that any rank has used its whole sum, as its gradient."""
        self._add_received()
        for flat, total in zip(self._sent.flats, self._totals, strict=True):
            self._ranks.join(flat, total)
        used = self._ranks.max(*self._used)
        for parameter, view, is_used in zip(self._parameters, self._sent.views, used, strict=True):
            parameter.grad = view.detach() if is_used else None

    def _add_received(self) -> None:
        while self._waits:
            self._waits.pop()()
        for total, received in zip(self._totals, self._received, strict=True):
            slices = received.view(self._ranks.size, len(total))
            for owner in self._owners:
                total += slices[owner]
        self._owners = ()
