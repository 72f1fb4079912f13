"""The names that torch.compile, DDP and their like put into a model's state dict."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

COMPILED, CHECKPOINTED, REPLICATED = "_orig_mod", "_checkpoint_wrapped_module", "module"
WRAPPERS = frozenset({COMPILED, CHECKPOINTED, "_fsdp_wrapped_module"})
"""These can be nothing but wrappers, whereas a model can have its own submodule called "module"."""
POSSIBLE_WRAPPERS = WRAPPERS | {REPLICATED}


def without_wrappers(name: str, wrappers: Collection[str] = WRAPPERS) -> str:
    *path, last = name.split(".")
    return ".".join([*(part for part in path if part not in wrappers), last])


def pair_names(
    wanted: Collection[Any], stored: Collection[Any]
) -> tuple[dict[Any, Any], list[Any], list[Any]]:
    """The stored name for each wanted one, and what is left of the wanted and of the stored."""
    pairs = {name: name for name in wanted if name in stored}
    if len(pairs) < len(wanted):
        for wrappers in (WRAPPERS, POSSIBLE_WRAPPERS):
            # All names are paired anew: under DDP, "module.w" may be another parameter's name.
            ours, theirs = _by_bare_name(wanted, wrappers), _by_bare_name(stored, wrappers)
            found = {
                name: match
                for bare, names in ours.items()
                if len(names) == len(theirs[bare])
                for name, match in zip(names, theirs[bare], strict=True)
            }
            if len(found) > len(pairs):
                pairs = found
    used = set(pairs.values())
    missing = [name for name in wanted if name not in pairs]
    return pairs, missing, [name for name in stored if name not in used]


def _by_bare_name(names: Collection[Any], wrappers: frozenset[str]) -> defaultdict[Any, list[Any]]:
    groups: defaultdict[Any, list[Any]] = defaultdict(list)
    for name in sorted(names, key=lambda name: len(name) if type(name) is str else 0):
        groups[without_wrappers(name, wrappers) if type(name) is str else name].append(name)
    return groups
