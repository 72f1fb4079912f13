"""Filling one live torch tensor: dense or sparse, whole or a DTensor's shard, or without data."""

from functools import partial
from typing import Any

import torch

from ..errors import UnsupportedValue
from ..format.tensors import LazyTensor
from ..format.tree import KeyPath, Object, Sparse, unwrapped
from ..frameworks import is_dtensor, local_shard
from ..frameworks.classes import parts_of
from ..frameworks.torch import DTYPES, as_live, identity, is_plain, scalar_type, shard_box
from ..frameworks.torch_objects import CONTEXT, QUANTIZED, is_like
from ..runtime import memory
from .loading import ReadPlan
from .plan import RestorePlan, ShapedLike, describe

_PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)


def match(plan: RestorePlan, target: torch.Tensor, stored: Any, path: KeyPath) -> None:
    if match_if_alike(plan, target, stored, path) or not fits(plan, target, stored, path):
        return
    is_quantized = type(stored) is Object and stored.name == QUANTIZED
    if not is_quantized and isinstance(stored := unwrapped(stored), dict):
        _match_flattened(plan, target, stored, path)
        return
    is_dense = target.layout is torch.strided and not is_quantized
    if is_dense and not plan.claim(memory_of(target), stored, path):
        return
    if not is_dense or torch.nn.parameter.is_lazy(target):
        value = plan.load(stored, on_host=True)
        plan.tensor_actions.append(lambda: _copy(target, value()))
    elif target.is_meta:
        fresh = new_like(plan.reads, stored, target)
        plan.tensor_actions.append(lambda: swap_in(target, fresh))
    elif any(step == 0 and n > 1 for n, step in zip(stored.dims, target.stride(), strict=True)):
        plan.problem(path, "the target is an expanded view, whose elements share memory")
    else:
        _fill(plan.reads, stored, target)
        _note_filled(plan, target)


def match_if_alike(plan: RestorePlan, target: Any, stored: Any, path: KeyPath) -> bool:
    """Plan the usual case, which is a plain contiguous tensor of the stored shape and dtype.

    It does what `match` would, with the few checks that this case needs. Gives False for any other.
    """
    is_alike = (
        type(target) in _PLAIN_CLASSES
        and isinstance(stored, LazyTensor)
        and target.dtype is DTYPES[stored.data_type]
        and target.layout is torch.strided
        and not target.is_nested
        and target.shape == stored.dims
        and target.is_contiguous()
        and stored.nbytes > 0
    )
    if not is_alike:
        return False
    try:
        live = as_live(target)
    except UnsupportedValue:  # It has no memory yet, or no more.
        return False
    if plan.claim(identity(target), stored, path):
        plan.reads.fill(stored, live, None)
        _note_filled(plan, target)
    return True


def _note_filled(plan: RestorePlan, target: torch.Tensor) -> None:
    """Autograd must know, as it would after `copy_`, that the values have changed."""
    if not plan.filled:
        plan.tensor_actions.append(partial(torch.autograd.graph.increment_version, plan.filled))
    plan.filled.append(target)


def _match_flattened(plan: RestorePlan, target: Any, parts: dict[Any, Any], path: KeyPath) -> None:
    """Fill a subclass's inner tensors, and give it the rest of what the stored one had."""
    names, _ = target.__tensor_flatten__()
    if set(names) != parts.keys() - {CONTEXT}:
        plan.problem(path, f"the checkpoint has the parts {list(parts)}, the target {list(names)}")
        return
    for name in names:
        match(plan, getattr(target, name), parts[name], (*path, name))
    context = plan.load(parts.get(CONTEXT))

    def finish() -> None:
        inner = {name: getattr(target, name) for name in names}
        like = type(target).__tensor_unflatten__(inner, context(), target.shape, target.stride())
        # Its context can hold numbers that belong to the values, such as a scale.
        vars(target).update({key: value for key, value in vars(like).items() if key not in inner})
        torch.autograd.graph.increment_version(target)

    plan.tensor_actions.append(finish)


def match_new(plan: RestorePlan, target: ShapedLike, stored: Any, path: KeyPath) -> None:
    if stored is not None and not isinstance(stored, dict):
        plan.mismatch(path, stored, "a dict of tensors")
        return
    shaped, others = {}, {}
    tied: dict[int, torch.Tensor] = {}
    for name, found in (stored or {}).items():
        like = target.like.get(name)
        is_dense = isinstance(like, torch.Tensor) and like.layout is torch.strided
        if like is None or not (is_dense and getattr(found, "dims", None) == like.shape):
            others[name] = plan.load(found)
        elif id(like) in tied:
            shaped[name] = tied[id(like)]
        else:
            shaped[name] = tied[id(like)] = new_like(plan.reads, found, like)

    def finish() -> None:
        values = shaped | {name: value() for name, value in others.items()}
        target.value = None if stored is None else {name: values[name] for name in stored}

    plan.actions.append(finish)


def fits(plan: RestorePlan, target: torch.Tensor, stored: Any, path: KeyPath) -> bool:
    """Whether the layout, shape and dtype agree. If not, that is one of the plan's problems."""
    if target.is_nested:
        plan.mismatch(path, stored, "a nested tensor, which cannot be filled")
        return False
    if target.is_quantized or (type(stored) is Object and isinstance(unwrapped(stored), dict)):
        return _fits_parts(plan, target, stored, path)
    data_type, stored = scalar_type(target.dtype), unwrapped(stored)
    if target.layout is torch.strided:
        lazy = torch.nn.parameter.is_lazy(target)
        dims = getattr(stored, "dims", ()) if lazy else tuple(target.shape)
        return plan.fits(stored, dims, data_type, path)
    layout = str(target.layout).removeprefix("torch.sparse_")
    wanted = f"a sparse {layout} {data_type.name}{list(target.shape)}"
    if not (same := type(stored) is Sparse and describe(stored) == wanted):
        plan.mismatch(path, stored, wanted)
    return same


def _fits_parts(plan: RestorePlan, target: torch.Tensor, stored: Any, path: KeyPath) -> bool:
    """For a quantized tensor, or a subclass that has inner tensors."""
    own = parts_of(target)
    same = (
        own is not None
        and type(stored) is Object
        and isinstance(own.parts, dict)
        and own.name.rpartition(".")[2] == stored.name.rpartition(".")[2]
        and is_like(stored, target)
    )
    if not same:
        dtype = str(target.dtype).removeprefix("torch.")
        plan.mismatch(path, stored, f"a {type(target).__name__} of {dtype!r} {tuple(target.shape)}")
    return same


def memory_of(tensor: torch.Tensor) -> Any:
    """Equal for tensors that are one and the same to fill."""
    has_data = is_plain(tensor) and tensor.layout is torch.strided and not tensor.is_meta
    return identity(tensor) if has_data and tensor.data_ptr() else id(tensor)


def empty_like(template: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Memory with a tensor's layout, shards and device. The meta device gives way to a real one."""
    device = template.device_mesh.device_type if is_dtensor(template) else "cpu"
    like = template.detach()
    return torch.empty_like(like, dtype=dtype, device=device if like.is_meta else None)


def new_like(reads: ReadPlan, stored: LazyTensor, template: torch.Tensor) -> torch.Tensor:
    """A tensor like the template, in the stored dtype, that `reads` will fill."""
    fresh = empty_like(template, DTYPES[stored.data_type])
    if (local := local_shard(fresh)).is_cpu:
        memory.prefer_huge_pages(local.data_ptr(), local.nbytes)
    _fill(reads, stored, fresh)
    return fresh


def swap_in(target: torch.Tensor, fresh: torch.Tensor) -> torch.Tensor:
    """Give the target other memory, and return a tensor with what it had.

    The object stays the same, so ties and an optimizer that holds it stay right.
    """
    if isinstance(target, torch.nn.Parameter):
        fresh = torch.nn.Parameter(fresh.detach(), target.requires_grad)
    vars(fresh).update(vars(target))
    torch.utils.swap_tensors(target, fresh)
    return fresh


def _fill(reads: ReadPlan, stored: LazyTensor, target: torch.Tensor) -> None:
    if not is_dtensor(target):
        reads.fill(stored, as_live(target), None)
    elif (box := shard_box(target)) is not None:
        reads.fill(stored, as_live(local_shard(target)), box)


@torch.no_grad()
def _copy(target: Any, value: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(target):
        target.materialize(value.shape)
    elif target.layout is torch.sparse_csr:
        target.resize_as_sparse_(value.to(target.device))
    target.copy_(value)
