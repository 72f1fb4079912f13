"""A stored state dict as a Transformers model's `from_pretrained` would read it.

A published file may lack the base model's prefix, have obsolete entries or older names, or hold
apart the experts that the model has in one tensor. The model and its library declare all of that.
"""

import copy
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn

from ..errors import Mismatch
from ..format.tensors import LazyTensor
from ..frameworks import POSSIBLE_WRAPPERS, pair_names, unwrapped_model, without_wrappers
from ..frameworks.torch import DTYPES, as_live, scalar_type
from .loading import load_tree

_Members = list[tuple[str, Any, LazyTensor]]
"""Stored tensors that are converted together: each one's name, its pattern, and itself."""


def as_transformers_reads(module: nn.Module, state: dict[str, Any], stored: Any) -> Any:
    model, library = unwrapped_model(module), sys.modules.get("transformers.modeling_utils")
    if library is None or not isinstance(model, library.PreTrainedModel):
        return stored
    pairs, _, unexpected = pair_names(state, stored)
    shapes = ((state[name], getattr(stored[other], "dims", None)) for name, other in pairs.items())
    fits = not unexpected and all(dims is None or dims == _shape(one) for one, dims in shapes)
    if fits or not all(type(name) is str for name in stored):
        return stored
    own = {without_wrappers(name): value for name, value in model.state_dict().items()}
    stored = _converted(model, own, stored)
    patterns = [*(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    unsaved = dict(model.named_buffers()).keys() - own.keys()
    ends = ("rotary_emb.inv_freq", "position_ids")
    patterns += (re.escape(end) + "$" for end in ends if any(n.endswith(end) for n in unsaved))
    pairs, _, unexpected = pair_names(state, stored)
    obsolete = {
        name
        for name in unexpected
        if {name, f"{model.base_model_prefix}.{name}"} & unsaved
        or any(re.search(pattern, name) for pattern in patterns)
    }
    return {name: value for name, value in stored.items() if not (pairs and name in obsolete)}


def _shape(value: Any) -> Any:
    return None if nn.parameter.is_lazy(value) else getattr(value, "shape", None)


def names_in_model(model: Any, own: Any, names: Collection[str]) -> dict[str, tuple[str, Any, Any]]:
    """For each stored name, the model's, and the pattern and the converter that it has matched."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    steps = get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    by_pattern = {pattern: step for step in converters for pattern in step.source_patterns}
    found = {}
    for name in sorted(names, key=loading.dot_natural_key):
        bare = name if name in own else without_wrappers(name, POSSIBLE_WRAPPERS)
        for rules in ((renamings, converters), ([], [])):
            new, pattern = loading.rename_source_key(bare, *rules, model.base_model_prefix, own)
            if new in own:
                found[name] = new, pattern, by_pattern.get(pattern or "")
                break
        else:
            found[name] = name, None, None
    return found


def _converted(model: Any, own: dict[str, Any], stored: Any) -> dict[str, Any]:
    result, converters = {}, {}
    groups: defaultdict[str, _Members] = defaultdict(list)
    for name, (new, pattern, converter) in names_in_model(model, own, stored).items():
        if converter is None or not isinstance(stored[name], LazyTensor):
            result[name if new in result else new] = stored[name]
        else:
            groups[new].append((name, pattern, stored[name]))
            converters[new] = converter

    def convert(new: str, make: Callable[[LazyTensor], torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(converters[new])
        for name, pattern, tensor in groups[new]:
            converter.add_tensor(new, name, pattern, make(tensor))
        try:
            made = converter.convert(new, model=model, config=model.config)
        except (RuntimeError, ValueError) as error:
            raise Mismatch(f"The checkpoint's tensors do not make up {new}: {error}") from None
        return {name: one[0] if isinstance(one, list) else one for name, one in made.items()}

    # Tensors are read in order, so two groups in memory are enough.
    values = lru_cache(2)(lambda new: convert(new, partial(load_tree, name=new, framework="torch")))
    lock = threading.Lock()

    def fill(new: str, name: str, start: int, out: memoryview) -> None:
        with lock:
            value = values(new)[name]
        as_live(value).read(start, out)

    for new in groups:
        for name, like in convert(new, _without_data).items():
            dims, data_type = tuple(like.shape), scalar_type(like.dtype)
            result[name] = LazyTensor(dims, data_type, partial(fill, new, name))
    return result


def _without_data(tensor: LazyTensor) -> torch.Tensor:
    return torch.empty(tensor.dims, dtype=DTYPES[tensor.data_type], device="meta")
