"""An adapter's file as PEFT would read it into a live model."""

from typing import Any

from ..frameworks import POSSIBLE_WRAPPERS, unwrapped_model, without_wrappers
from ..frameworks.pretrained import PEFT_ROOT, has_adapters, name_in_file


def as_peft_reads(module: Any, state: dict[str, Any], stored: Any) -> tuple[Any, set[str]]:
    """The entries under the active adapter's names, and those that such a file need not have."""
    is_pefts = all(type(name) is str and name.startswith(PEFT_ROOT) for name in stored)
    if not is_pefts or not has_adapters(model := unwrapped_model(module)):
        return stored, set()
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        return stored, set()
    bare = {name: without_wrappers(name, POSSIBLE_WRAPPERS) for name in state}
    root = "" if any(name.startswith(PEFT_ROOT) for name in bare.values()) else PEFT_ROOT
    in_file = {name: name_in_file(bare[name], active[0]) for name in state}
    own = {root + in_file[name]: name for name in state if in_file[name] != bare[name]}
    if any(root + bare[name] in stored for name in own.values()) or not own.keys() & stored.keys():
        return stored, set()
    names = {root + bare[name]: name for name in state} | own
    renamed = {names.get(name, name): value for name, value in stored.items()}
    return renamed, state.keys() - own.values()
