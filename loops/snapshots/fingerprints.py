"""What a run starts from, as groups of its settings: its weights, data, seed and code."""

import functools
import inspect
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.weak import WeakIdKeyDictionary

from loops.data.identity import fingerprint_of
from loops.runtime.digests import dense_parts, tensor_digests
from loops.runtime.libraries import globals_in, is_scripts, methods_of, package_of
from loops.runtime.ranks import RankGroup
from loops.runtime.readback import read, reading_ahead
from loops.runtime.wrappers import bare_modules
from loops.snapshots.descriptions import Settings, describe
from tensorstore_fmt.internal import is_dtensor

LOADED = " loaded"
"""How a weight's digest ends if it is not freshly initialised, and so must stay the same."""
_ELEMENTS_LOOKED_AT = 4096
_CALLS_FOLLOWED = 3
_trained = WeakIdKeyDictionary()
"""The parameters that a run of this process has trained."""


def fingerprints(
    modules: Mapping[str, nn.Module],
    data: Mapping[str, Any],
    code: Mapping[str, Any],
    ranks: RankGroup,
) -> Settings:
    """All ranks must call this together. `code` has the functions and objects that were given."""
    return {
        "run": {"id": os.urandom(8).hex()},
        "weights": weights_of(modules, ranks.size),
        "samples": samples_of(data, ranks),
        "seed": chosen(torch.initial_seed()),
        "code": _code_of(code),
    }


def chosen(seed: int) -> dict[str, str]:
    """The seed, if the script chose it. One that torch draws for itself has 53 bits or more."""
    return {"the script's seed": str(seed)} if seed < 1 << 32 else {}


def samples_of(data: Mapping[str, Any], ranks: RankGroup) -> dict[str, str]:
    """Where each rank has its own data, it is compared only on the same number of ranks."""
    own = {
        f"{role}'s {name}": text
        for role, one in data.items()
        if one is not None
        for name, text in fingerprint_of(one).items()
    }
    if ranks.agree_on(own):
        return own
    return {f"{name} on rank 0 of {ranks.size}": text for name, text in own.items()}


# Weights


def weights_of(
    modules: Mapping[str, nn.Module], ranks: int, *, early: bool = False
) -> dict[str, str]:
    """A digest of a sample of each parameter.

    If it is `early`, any may still be loaded, so only those count that show that they have been.
    """
    layers = [pair for root, one in modules.items() for pair in bare_modules(one, root)]
    named: dict[int, tuple[str, torch.Tensor]] = {}
    for path, layer in layers:
        for name, one in layer._parameters.items():
            if one is not None and not nn.parameter.is_lazy(one) and not one.is_meta:
                shards = f" in {ranks} shards" * is_dtensor(one)
                named.setdefault(id(one), (f"{path}.{name}{shards}", one))
    tensors = [one for _, one in named.values()]
    digests = tensor_digests(tensors)
    loaded = _loaded([layer for _, layer in layers], tensors, [] if early else digests)
    return {
        name: f"{digest:016x}" + LOADED * (id(one) in loaded)
        for (name, one), digest in zip(named.values(), digests, strict=True)
        if not early or id(one) in loaded
    }


def note_trained(parameters: Iterable[torch.Tensor]) -> None:
    _trained.update(dict.fromkeys(parameters))


def _loaded(layers: list[nn.Module], tensors: list[torch.Tensor], digests: list[int]) -> set[int]:
    """The ids of the parameters that are known not to be freshly initialised.

    Given their digests, frozen ones count too.
    """
    found = {id(one) for one in tensors if one in _trained}
    # Transformers marks those that it has read from a file. A vocabulary may have grown since.
    read = [one for one in tensors if getattr(one, "_is_hf_initialized", False)]
    if read:
        sizes = {one.num_embeddings for one in layers if isinstance(one, nn.Embedding)}
        return found | {id(one) for one in read if not one.ndim or len(one) not in sizes}
    with reading_ahead(lambda: [(_first_elements, _looked_at(layers))]):
        found |= _with_signs_of_training(layers)
    pairs = list(zip(tensors, digests, strict=False))
    # A frozen copy of a fresh layer, as in a teacher that follows its student, is fresh too.
    fresh = {digest for one, digest in pairs if one.requires_grad and id(one) not in found}
    return found | {id(one) for one, digest in pairs if not (one.requires_grad or digest in fresh)}


def _with_signs_of_training(layers: list[nn.Module]) -> set[int]:
    """One such layer may only have an unusual initialisation, so half of its kind must show one."""
    found: set[int] = set()
    norms = [one for one in layers if "Norm" in type(one).__name__]
    linear = [one for one in layers if type(one) in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)]
    for kind, has_moved in ((norms, _norm_has_moved), (linear, _has_left_its_bounds)):
        usable = [one for one in kind if _leading(one._parameters.get("weight")) is not None]
        moved = [one for one in usable if has_moved(one)]
        if moved and 2 * len(moved) >= len(usable):
            found |= {id(one) for layer in moved for one in layer.parameters(recurse=False)}
            break
    return found


def _leading(tensor: torch.Tensor | None) -> torch.Tensor | None:
    parts = [] if tensor is None else dense_parts(tensor)
    is_usable = len(parts) == 1 and parts[0].is_floating_point() and parts[0].numel() > 1
    return _floats(parts[0]) if is_usable else None


def _floats(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cpu:
        return _first_elements([tensor])[0]
    return torch.frombuffer(bytearray(*read(_first_elements, [tensor])), dtype=torch.float32)


def _first_elements(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [one.flatten()[:_ELEMENTS_LOOKED_AT].to(torch.float32, copy=True) for one in tensors]


def _looked_at(layers: list[nn.Module]) -> list[torch.Tensor]:
    names = "weight", "bias", "num_batches_tracked"
    found = ((one._parameters | one._buffers).get(name) for one in layers for name in names)
    parts = (part for one in found if one is not None for part in dense_parts(one))
    return [one for one in parts if not one.is_complex()]


def _norm_has_moved(layer: Any) -> bool:
    """A norm begins with equal weights. A batch norm's may be random, but it counts its batches."""
    if isinstance(layer, _NormBase) and layer.num_batches_tracked is not None:
        return int(_floats(layer.num_batches_tracked)) > 2
    weight: Any = _leading(layer.weight)
    return bool((weight != weight[0]).any())


def _has_left_its_bounds(layer: Any) -> bool:
    """Whether torch's uniform initialisation has spilled over its edge, as training makes it."""
    weight: Any = _leading(layer.weight)
    bias, bound = _leading(layer.bias), (layer.weight.numel() // len(layer.weight)) ** -0.5 * 1.005
    if bias is not None and bias.abs().max() > bound and (bias != bias[0]).any():
        return True
    spread, most = float(weight.std()) * 3**0.5, float(weight.abs().max())
    return len(weight) >= 256 and 0.9 < spread / bound < 1.05 and 1 < most / bound < 1.5


# Code


def _code_of(given: Mapping[str, Any]) -> dict[str, str]:
    """Bytecode, so that comments do not count. Only the script's own does, and not a library's."""
    found: dict[str, Any] = {}
    for role, value in given.items():
        if callable(value) and (inspect.isroutine(value) or isinstance(value, functools.partial)):
            found[role] = list(_parts_of(value, _CALLS_FOLLOWED))
            continue
        for kind in map(type, value.modules() if isinstance(value, nn.Module) else [value]):
            for base in filter(is_scripts, kind.__mro__):
                if (name := f"the class {base.__name__}") not in found:
                    methods = (one for _, one in methods_of(base))
                    found[name] = [p for one in methods for p in _parts_of(one, _CALLS_FOLLOWED)]
    return _digests_of(found)


def code_of_a_loop(parts: Sequence[object], functions: Mapping[str, Any]) -> dict[str, str]:
    """That of a hand-written loop's instructions, and of the functions that it calls."""
    called = _code_of({f"the function {name}": one for name, one in functions.items()})
    return called | _digests_of({"the loop": list(_constants(parts))} if parts else {})


def _digests_of(found: Mapping[str, object]) -> dict[str, str]:
    python = f" under Python {sys.version_info[0]}.{sys.version_info[1]}"
    return {
        name + python: xxhash.xxh3_64_hexdigest(repr(parts).encode(errors="replace"))
        for name, parts in found.items()
    }


def _parts_of(function: Any, depth: int) -> Iterator[object]:
    function = inspect.unwrap(getattr(function, "func", getattr(function, "__func__", function)))
    if not isinstance(function, types.FunctionType):
        yield getattr(function, "__name__", type(function).__name__)
        return
    called: list[Any] = []
    if is_scripts(function):
        yield from _bytecode(function.__code__)
        called += map(function.__globals__.get, globals_in(function.__code__))
        called = [one for one in called if isinstance(one, types.FunctionType) and is_scripts(one)]
    elif package_of(function) == "loops":  # It wraps the script's choice, as `supervised` does.
        called += (one.cell_contents for one in function.__closure__ or ())
    else:
        yield function.__name__
    for one in dict.fromkeys(filter(callable, called)) if depth else ():
        yield from _parts_of(one, depth - 1)


def _bytecode(code: types.CodeType) -> Iterator[object]:
    yield code.co_code, code.co_names
    yield from _constants(code.co_consts)


def _constants(constants: Iterable[object]) -> Iterator[object]:
    for constant in constants:
        if isinstance(constant, types.CodeType):
            yield from _bytecode(constant)
        else:
            yield describe(constant)
