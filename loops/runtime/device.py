"""The device that a run computes on, as one small object."""

import os
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import nn

from loops.runtime.ranks import is_parallel, launched_size

Number = Any
"""A float, or a 0-dimensional tensor that stays on the device so that nothing waits for it."""


class Device:
    """A device whose numbers are read at once, and whose batches are copied when they are needed.

    That is right for the CPU, and safe for MPS and XPU, which may have no float64.
    """

    def __init__(self, where: torch.device) -> None:
        self.where = where

    def keep(self, scalar: torch.Tensor) -> Number:
        """A loss as a number for sums, in float64."""
        return scalar.item()

    def hides_dropout_state(self, model: nn.Module) -> bool:
        """Whether the model's dropout has a state that only `renew_dropout_state` controls."""
        return False

    def renew_dropout_state(self) -> None:
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """What decides the bits that its kernels give."""
        return {"the device": self.where.type}


class CudaDevice(Device):
    """The host runs ahead of it, so numbers stay there and batches come on a side stream."""

    def __init__(self, where: torch.device) -> None:
        super().__init__(where)
        self._stream = torch.cuda.Stream(where)

    def keep(self, scalar: torch.Tensor) -> Number:
        return scalar.detach().to(self.where, torch.float64).reshape(())

    def start_copies(self, tensors: list[torch.Tensor]) -> tuple[list[torch.Tensor], Any]:
        """The tensors on this device, and an event to give to `wait_for` before they are used."""
        # A copy from pageable memory would hold the host up.
        pinned = [one if one.is_pinned() else one.clone().pin_memory() for one in tensors]
        with torch.cuda.stream(self._stream):
            copies = [one.to(self.where, non_blocking=True) for one in pinned]
        return copies, self._stream.record_event()

    def wait_for(self, event: Any, copies: list[torch.Tensor]) -> None:
        """Make the device's later work wait for these copies. The host does not wait."""
        current = torch.cuda.current_stream(self.where)
        current.wait_event(event)
        for tensor in copies:
            # Otherwise the allocator may give the memory to the next copy while a step reads it.
            tensor.record_stream(current)

    def hides_dropout_state(self, model: nn.Module) -> bool:
        return any(isinstance(layer, nn.RNNBase) and layer.dropout for layer in model.modules())

    def renew_dropout_state(self) -> None:
        # cuDNN seeds its own state from the generator anew whenever the generator has been set.
        torch.cuda.set_rng_state(torch.cuda.get_rng_state(self.where), self.where)

    def settings(self) -> dict[str, Any]:
        backends = torch.backends
        return {
            "the device": torch.cuda.get_device_name(self.where),
            "cuDNN's version": backends.cudnn.version(),
            "cuDNN's benchmark mode": backends.cudnn.benchmark,
            "cuDNN's deterministic mode": backends.cudnn.deterministic,
            "the float32 precision of matrix products": backends.cuda.matmul.fp32_precision,
            "the float32 precision of convolutions": backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
            "the float32 precision of recurrent layers": backends.cudnn.rnn.fp32_precision,  # type: ignore[attr-defined]
        }


def device_at(where: torch.device | str) -> Device:
    """One object for each device, so that all passes share a stream and its cached memory."""
    return _make(torch.device(where))


@cache
def _make(where: torch.device) -> Device:
    return CudaDevice(where) if where.type == "cuda" else Device(where)


def accelerator_type() -> str | None:
    """The kind of accelerator that this machine has, such as "cuda", "mps" or "xpu"."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return None if found is None else found.type


def place(
    model: nn.Module,
    given: str | torch.device | None,
    *,
    optimizers: Iterable[torch.optim.Optimizer] = (),
    companions: Iterable[nn.Module] = (),
) -> Device:
    """The device that batches go to. Without one given, that is where the model already is."""
    tensors = [*model.parameters(), *model.buffers()]
    if any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in tensors):
        raise ValueError(
            "The model has parameters without values. Call lazy modules once, and give a model on "
            "the meta device memory with to_empty(), before making the optimizer."
        )
    if given is None:
        return device_at(_selected(tensors[0].device if tensors else torch.device("cpu")))
    target = _selected(torch.device(given))
    for module in companions:
        module.to(target)
    if not is_parallel(model) and any(tensor.device != target for tensor in tensors):
        model.to(target)
        for optimizer in optimizers:
            # This moves the state to where the parameters now are.
            optimizer.load_state_dict(optimizer.state_dict())
    return device_at(target)


def _selected(target: torch.device) -> torch.device:
    """Make an accelerator the current one. Without an index, each rank takes its own."""
    if target.type not in ("cuda", "mps", "xpu"):
        return target
    if accelerator_type() != target.type:
        raise ValueError(
            f"device is {str(target)!r}, but torch finds no {target.type.upper()} device here."
        )
    index, own = target.index, os.environ.get("LOCAL_RANK", os.environ.get("RANK"))
    if index is None and own and launched_size() > 1:
        index = int(own) % torch.accelerator.device_count()
    if index is not None:
        torch.accelerator.set_device_index(index)
    return torch.device(target.type, torch.accelerator.current_device_index())
