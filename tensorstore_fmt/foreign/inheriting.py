"""Which of a base's small files a file of differences takes: those that still fit its tensors."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from ..format.descriptors import FLOATS
from ..format.encoding import EncodedTree, numbered_paths
from ..format.tree import name_of, tensors
from ..frameworks import POSSIBLE_WRAPPERS, without_wrappers
from . import model_files
from .document import Document


class _Tensor(NamedTuple):
    dims: tuple[int, ...]
    dtype: str
    identity: Hashable


_State = dict[str, _Tensor]


def inherited(
    encoded: EncodedTree, metadata: Mapping[Any, Any], files: Mapping[str, bytes], base: Document
) -> tuple[Mapping[str, str], dict[str, bytes]]:
    """The base's settings and other files that go with a tree, beside those that it has."""
    sources = encoded.sources
    own = _state(
        {
            path: _Tensor(sources[n].dims, sources[n].data_type.name, n)
            for path, n in numbered_paths(encoded.tree)
        }
    )
    theirs = _state(
        {
            path: _Tensor(one.dims, one.data_type.name, one.identity)
            for path, one in tensors(base.tree)
        }
    )
    settings: Mapping[str, str] = {}
    # A model's settings belong together, and an adapter has no use for its base's.
    if not model_files.settings_in(metadata) and _covers(theirs, own) and _covers(own, theirs):
        floats = [one.dtype for one in own.values() if one.dtype in FLOATS]
        settings = model_files.with_dtype(model_files.settings_in(base.metadata), floats)
    small = base.small_files()
    sizes = _vocabulary_size(metadata), _vocabulary_size(base.metadata)
    is_resized = (None not in sizes and sizes[0] != sizes[1]) or _is_resized(own, theirs, sizes[1])
    if is_resized or model_files.has_tokenizer(files):  # Two tokenizers' files must not mix.
        small = {name: small[name] for name in small if not model_files.is_of_a_tokenizer(name)}
    return settings, small


def _state(tree: Mapping[Any, _Tensor]) -> _State:
    """A tree's state dict, which may lie under "model" or "state_dict", without wrappers' names."""
    inner = {path[1:]: tree[path] for path in tree if path[:-1] in (("model",), ("state_dict",))}
    return {
        without_wrappers(name_of(path, "."), POSSIBLE_WRAPPERS): one
        for path, one in (inner or tree).items()
    }


def _covers(one: _State, other: _State) -> bool:
    """Whether `one` has each float tensor of `other`, under one of its names and in its shape."""
    found = {t.identity for name, t in other.items() if name in one and one[name].dims == t.dims}
    return bool(found) and all(t.identity in found for t in other.values() if t.dtype in FLOATS)


def _vocabulary_size(metadata: Mapping[Any, Any]) -> Any:
    config = model_files.config_in(metadata)
    inner = config.get("text_config")
    return (inner if isinstance(inner, dict) else config).get("vocab_size")


def _is_resized(own: _State, theirs: _State, size: Any) -> bool:
    """Whether a layer with a row for each of the base's tokens now has another number of rows."""
    tables = (name for name, t in theirs.items() if len(t.dims) == 2 and t.dims[0] == size)
    layers = {name.removesuffix(".weight").rpartition(".")[2] for name in tables}
    endings = tuple(f".{layer}{end}.weight" for layer in layers for end in ("", ".base_layer"))
    rows = {t.dims[:1] for name, t in own.items() if f".{name}".endswith(endings)}
    return bool(rows) and (size,) not in rows
