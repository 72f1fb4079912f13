"""Reading a snapshot's position and settings, without decoding a node for each of its tensors."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from ..errors import LimitExceeded
from ..format.decoding import decode_tree
from ..pipeline.reader import ChunkReader
from ..runtime import gc_pause
from ..storage import Store
from .history import Clock

_TENSORS = ("tensor", "sharded", "grid", "coo", "csr")
_RECORD = {"name": ..., "settings": ...}
_WANTED = {
    **dict.fromkeys(("loop", "curve", "config", "pruned"), ...),
    **dict.fromkeys(("resume", "trainer"), _RECORD),
    **dict.fromkeys(("best", "final"), 1),
}
"""An entry is taken whole, or by the entries named for it, or up to a number of them."""


@gc_pause.paused
def plain_values(store: Store, path: str) -> tuple[Any, Clock | None]:
    """Those entries of a file's tree, with None for each tensor, and the file's clock."""
    with closing(store.open_reader(path)) as reader:
        manifest = ChunkReader(reader).manifest
    try:
        manifest = replace(manifest, tree=_part(manifest.tree, _WANTED), vocabularies=[])
    except RecursionError:
        raise LimitExceeded(f"{reader.name} nests beyond Python's recursion limit.") from None
    no_tensors: Any = SimpleNamespace(descriptors=())
    return decode_tree(manifest, no_tensors, reader.name)[0], manifest.clock


def _part(node: Any, wanted: Any) -> Any:
    if type(node) is not list:
        return node
    if wanted is ...:
        return None if node[:1] and node[0] in _TENSORS else [_part(one, ...) for one in node]
    if node[:1] not in (["dict"], ["ordered"]):
        return None
    items = node[1 + (node[0] == "ordered") :]
    if type(wanted) is int:
        return ["dict", *(_part(one, ...) for one in items[: 2 * wanted])]
    pairs = zip(items[::2], items[1::2], strict=False)
    kept = {key: one for key, one in pairs if type(key) is str and key in wanted}
    return ["dict", *(one for key in kept for one in (key, _part(kept[key], wanted[key])))]
