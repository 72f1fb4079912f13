"""torch's objects that are no plain tensor: subclasses, quantized tensors and generators."""

from typing import Any

import torch

from ..errors import UnsupportedValue
from ..format.tree import Object
from .objects import Builder, expect, name_of_class

CONTEXT = "__context__"
"""Among a subclass's parts: what `__tensor_flatten__` gives besides the inner tensors."""
QUANTIZED = "torch.quantized"

_CONSTANT_TYPES = (torch.dtype, torch.qscheme, torch.layout, torch.memory_format)
_CONSTANTS = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if type(value) in _CONSTANT_TYPES
}
_QUANTIZED_TYPES = (torch.qint8, torch.quint8, torch.qint32)


def take_apart(value: Any) -> Object | None:
    """For what is not a plain tensor, a DTensor or one of the format's dtypes."""
    if type(value) in _CONSTANT_TYPES:
        return Object("torch.constant", str(value).removeprefix("torch."))
    if isinstance(value, torch.Generator):
        return Object("torch.Generator", value.get_state(), str(value.device))
    if not isinstance(value, torch.Tensor):
        return None
    if value.is_quantized:
        return _split_quantized(value)
    details = _describe(value) | {
        "stride": value.stride(),
        "parameter": isinstance(value, torch.nn.Parameter),
        "requires_grad": value.requires_grad,
    }
    return Object(name_of_class(type(value)), _parts_of_subclass(value), details)


def _describe(tensor: torch.Tensor) -> dict[str, Any]:
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": tuple(tensor.shape)}


def is_like(stored: Object, tensor: torch.Tensor) -> bool:
    """Whether the stored object is a tensor with this one's dtype and shape."""
    return stored.is_tensor and _describe(tensor).items() <= stored.details.items()


def _parts_of_subclass(tensor: Any) -> Any:
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        parts = {name: getattr(tensor, name) for name in names}
        return parts if context is None else parts | {CONTEXT: context}
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise UnsupportedValue(
            f"it is a {type(tensor).__name__}, a subclass of Tensor without __tensor_flatten__. "
            "Give it that method, or register it with tsf.register"
        )
    with torch._C.DisableTorchFunctionSubclass():
        plain = tensor.detach().as_subclass(torch.Tensor)
    vars(plain).update(vars(tensor))  # So that they are reported as left out.
    return plain


def rebuild(kind: Any, parts: Any, details: dict[str, Any]) -> Any:
    """A tensor of a subclass."""
    if isinstance(parts, torch.Tensor):
        tensor = parts.as_subclass(kind)
    else:
        inner = {name: part for name, part in parts.items() if name != CONTEXT}
        shape = torch.Size(details["shape"])
        tensor = kind.__tensor_unflatten__(inner, parts.get(CONTEXT), shape, details["stride"])
    if details["parameter"]:
        return torch.nn.Parameter(tensor, details["requires_grad"])
    return tensor.detach().requires_grad_() if details["requires_grad"] else tensor


def _split_quantized(tensor: torch.Tensor) -> Object:
    if tensor.dtype not in _QUANTIZED_TYPES:
        raise UnsupportedValue(f"it is packed as {tensor.dtype}. Store its .dequantize()")
    parts: dict[str, Any] = {"values": tensor.int_repr()}
    if tensor.qscheme() == torch.per_tensor_affine:
        parts |= {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    else:
        parts["scale"] = tensor.q_per_channel_scales()
        parts["zero_point"] = tensor.q_per_channel_zero_points()
        parts["axis"] = tensor.q_per_channel_axis()
    return Object(QUANTIZED, parts, _describe(tensor))


def _build_quantized(parts: dict[str, Any], details: Any) -> torch.Tensor:
    values, scale, zero = expect(parts["values"], torch.Tensor), parts["scale"], parts["zero_point"]
    if "axis" not in parts:
        return torch._make_per_tensor_quantized_tensor(values, scale, zero)
    if not 0 <= parts["axis"] < values.ndim:
        raise ValueError("its axis is not one of its dimensions")
    if not scale.shape == zero.shape == (values.shape[parts["axis"]],):
        raise ValueError("it lacks a scale and a zero point for each channel")
    return torch._make_per_channel_quantized_tensor(values, scale, zero, parts["axis"])


def _build_generator(state: Any, device: Any) -> torch.Generator:
    try:
        generator = torch.Generator(expect(device, str))
    except RuntimeError as error:
        raise UnsupportedValue(f"It holds a generator on {device:.40}: {error}") from None
    generator.set_state(expect(state, torch.Tensor).cpu())
    return generator


BUILDERS: dict[str, Builder] = {
    "torch.constant": lambda name, _: _CONSTANTS[name],
    "torch.Generator": _build_generator,
    QUANTIZED: _build_quantized,
}
