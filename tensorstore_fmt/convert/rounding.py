"""A tree in another floating-point type, apart from what would be harmed by that."""

import re
from collections.abc import Collection, Hashable, Mapping
from importlib.util import find_spec
from typing import Any

from ..errors import UnsupportedValue, some
from ..foreign import model_files
from ..foreign.document import is_tensor, notify
from ..format.casting import cast
from ..format.descriptors import FLOATS, ScalarType, numpy_dtype
from ..format.tensors import LazyTensor, blocks
from ..format.tree import map_tensors, name_of, show, walk

_SCALE = re.compile(r"(^|[._])(scales?|absmax|quant_map|SCB)(_\w+)?$")


def rounded(tree: Any, dtype: str, metadata: Mapping[Any, Any]) -> Any:
    """Tied tensors stay tied."""
    found = [(path, name_of(path, "."), leaf) for path, leaf in walk(tree) if is_tensor(leaf)]
    floats = [one for one in found if one[2].data_type.name in FLOATS]
    if not floats:
        notify(f"there is no floating-point tensor to make {dtype}")
    kept: set[str] = set()
    if ScalarType[dtype].itemsize == 2:
        config = model_files.config_in(metadata)
        kept = _kept_in_float32(config, dtype, [name for _, name, _ in floats])
        layers = {name.rpartition(".")[0] for _, name, one in found if is_quantized(name, one)}
        for path, name, tensor in (one for one in floats if _SCALE.search(one[1])):
            if layers & {name.rsplit(".", 2)[0], name.rpartition(".")[0]}:
                kept.add(name)
            elif name not in kept:
                _require_nonzero(tensor, ScalarType[dtype], show(path))
    staying = {tensor.identity: name for _, name, tensor in floats if name in kept}
    if names := [n for _, n, one in floats if n in kept and one.data_type.name != dtype]:
        notify(f"these keep their dtype, as the model needs: {some(names)}")
    done: dict[Hashable, LazyTensor] = {}
    for path, _, tensor in floats:
        if tensor.identity not in staying:
            done.setdefault(tensor.identity, cast(tensor, ScalarType[dtype], show(path)))
    return map_tensors(tree, lambda tensor: done.get(tensor.identity, tensor))


def is_quantized(name: str, tensor: LazyTensor) -> bool:
    """Whether it holds weights that need a scale, and is no counter or generator's state."""
    kind = tensor.data_type.name
    if "int" not in kind:
        return kind.startswith(("float8", "float4"))
    is_matrix = tensor.data_type.itemsize == 1 and len(tensor.dims) > 1
    return is_matrix or "weight" in name.rpartition(".")[2]


def _require_nonzero(tensor: LazyTensor, data_type: ScalarType, name: str) -> None:
    import numpy as np

    for block in blocks(tensor):
        values = np.frombuffer(block, numpy_dtype(tensor.data_type))
        with np.errstate(all="ignore"):
            lost = (values != 0) & (values.astype(numpy_dtype(data_type)) == 0)
        if lost.any():
            raise UnsupportedValue(
                f"{name} holds the scale {float(values[lost][0]):g}, which is 0 in "
                f"{data_type.name}."
            )


def _kept_in_float32(config: dict[str, Any], dtype: str, names: Collection[str]) -> set[str]:
    """What `from_pretrained(dtype=)` would not round. Only the model's class knows that."""
    library = "diffusers" if "_class_name" in config else "transformers"
    if "_class_name" not in config and "model_type" not in config:
        return set()
    ask = _ask_diffusers if library == "diffusers" else _ask_transformers
    reason = f"{library} is not installed"
    if find_spec(library) is not None:
        try:
            return ask(config, dtype, names)
        except Exception as error:  # A library's classes raise what they like for a foreign config.
            reason = f"{library} cannot build it ({error!r:.120})"
    notify(f"all floats are rounded: which ones the model keeps in float32 is unknown, as {reason}")
    return set()


def _ask_diffusers(config: dict[str, Any], dtype: str, names: Collection[str]) -> set[str]:
    import diffusers

    modules = getattr(diffusers, config["_class_name"])._keep_in_fp32_modules or ()
    return {name for name in names if not set(name.split(".")).isdisjoint(modules)}


def _ask_transformers(config: dict[str, Any], dtype: str, names: Collection[str]) -> set[str]:
    import torch
    import transformers

    from ..restore.transformers import names_in_model

    library: Any = transformers
    settings = library.CONFIG_MAPPING[config["model_type"]].from_dict(
        model_files.without_code(config)
    )
    kinds = (getattr(library, name, None) for name in config.get("architectures") or ())
    kind = next(filter(None, kinds), None) or library.MODEL_MAPPING[type(settings)]
    with torch.device("meta"):
        model = kind._from_config(settings, dtype=getattr(torch, dtype))
    own = model.state_dict()
    patterns = [one.replace("*", ".*") for one in model._get_dtype_plan(getattr(torch, dtype))]
    return {
        name
        for name, (new, _, _) in names_in_model(model, own, names).items()
        if new in own
        and (own[new].dtype is torch.float32 or any(re.search(p, new) for p in patterns))
    }
