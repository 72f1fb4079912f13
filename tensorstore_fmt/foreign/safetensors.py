"""A safetensors file: a length, a JSON header, and the tensors' bytes without gaps."""

import json
import re
from collections.abc import Hashable, Mapping
from typing import Any

from .. import frameworks
from ..errors import UnsupportedValue, some
from ..format import limits
from ..format.descriptors import ScalarType
from ..format.encoding import has_state_dict
from ..format.manifest import FormatViolation, decode_dims, is_size, require
from ..format.tensors import LazyTensor
from ..format.tree import Dense, Unreadable
from .document import (
    Converter,
    Document,
    Input,
    Target,
    Writing,
    by_dotted_name,
    is_tensor,
    kind_of,
    notify,
    pieces,
)
from .streams import parse_json

_NAMES = {
    ScalarType.bool: "BOOL",
    ScalarType.uint8: "U8",
    ScalarType.uint16: "U16",
    ScalarType.uint32: "U32",
    ScalarType.uint64: "U64",
    ScalarType.int8: "I8",
    ScalarType.int16: "I16",
    ScalarType.int32: "I32",
    ScalarType.int64: "I64",
    ScalarType.float16: "F16",
    ScalarType.bfloat16: "BF16",
    ScalarType.float32: "F32",
    ScalarType.float64: "F64",
    ScalarType.complex64: "C64",
    ScalarType.float8_e5m2: "F8_E5M2",
    ScalarType.float8_e4m3fn: "F8_E4M3",
    ScalarType.float8_e5m2fnuz: "F8_E5M2FNUZ",
    ScalarType.float8_e4m3fnuz: "F8_E4M3FNUZ",
    ScalarType.float8_e8m0fnu: "F8_E8M0",
    ScalarType.float4_e2m1fn_x2: "F4",
}
_TYPES = {name: data_type for data_type, name in _NAMES.items()}
# The header's shape counts its 4-bit numbers, and torch's counts their pairs.
_PAIRED = ScalarType.float4_e2m1fn_x2
_METADATA = "__metadata__"
_TIES = "tensorstore_fmt.ties"
_NUMBER = re.compile(r"([0-9]+)")


def read(source: Input) -> Document:
    reader = source.reader
    length = int.from_bytes(reader.read(0, 8), "little")
    require(8 + length <= reader.size, "its header is longer than the file, which may be cut short")
    limits.check("manifest_bytes", length, f"The header of {reader.name}")
    header = parse_json(reader.read(8, length), reader.name)
    metadata = header.pop(_METADATA, None) or {}
    all_text = isinstance(metadata, dict) and all(isinstance(v, str) for v in metadata.values())
    require(all_text, "its metadata is not a map of strings")

    tensors, end = {}, 0
    for (start, stop), name in sorted((_offsets(n, entry), n) for n, entry in header.items()):
        if start != end:
            raise FormatViolation(f"{name!r:.200} overlaps the tensor before it, or leaves a gap")
        tensors[name] = _tensor(source, name, header[name], 8 + length + start, stop - start)
        end = stop
    if (held := reader.size - 8 - length) != end:
        hint = ". It is cut short: copy or download it again" if held < end else ""
        raise FormatViolation(
            f"its header describes {end:,} bytes of tensors, and it has {held:,}{hint}"
        )
    # The file's own order is only by element size.
    in_order = {name: tensors[name] for name in _in_natural_order(list(tensors))}
    return _tied(in_order, dict(sorted(metadata.items())), reader.name)


def _in_natural_order(names: list[str]) -> list[str]:
    """With layer 2 before layer 10."""

    def key(name: str) -> str:
        parts = _NUMBER.split(name)
        parts[1::2] = [digits.zfill(10) for digits in parts[1::2]]
        return "".join(parts)

    return sorted(names, key=key)


def _tied(tensors: dict[str, Any], metadata: dict[str, str], name: str) -> Document:
    """Put back the names that a writer left out because they share a tensor."""
    if _TIES in metadata:
        ties = parse_json(metadata.pop(_TIES), name)
    else:
        # safetensors.torch.save_model marks them only by a parameter's name for key and value.
        ties = {alias: kept for alias, kept in metadata.items() if "." in alias}
    for alias, kept in ties.items():
        if isinstance(kept, str) and kept in tensors and alias not in tensors:
            tensors[alias] = tensors[kept]
            metadata.pop(alias, None)
    return Document("safetensors", tensors, metadata)


def _offsets(name: str, entry: Any) -> tuple[int, int]:
    pair = entry.get("data_offsets") if type(entry) is dict else None
    start, stop = pair if type(pair) is list and len(pair) == 2 else (-1, -1)
    if not (type(start) is int and is_size(stop) and 0 <= start <= stop):
        raise FormatViolation(f"{name!r:.200} has no valid data_offsets")
    return start, stop


def _tensor(source: Input, name: str, entry: dict[str, Any], offset: int, length: int) -> object:
    code = entry.get("dtype")
    if not isinstance(code, str):
        raise FormatViolation(f"{name!r:.200} has no dtype")
    if (data_type := _TYPES.get(code)) is None:
        return Unreadable(f"it has the dtype {code!r:.40}, which torch lacks")
    dims = decode_dims(entry.get("shape"), data_type.itemsize)
    if data_type is _PAIRED:
        if not dims or dims[-1] % 2:
            return Unreadable("its 4-bit numbers do not pair up along the last dimension")
        dims = (*dims[:-1], dims[-1] // 2)
    tensor = source.tensor(offset, dims, data_type)
    if tensor.nbytes != length:
        raise FormatViolation(f"the shape of {name!r:.200} does not agree with its offsets")
    return tensor


def lacks(leaf: object) -> str | None:
    holds = is_tensor(leaf) and leaf.data_type in _NAMES
    if is_tensor(leaf) and leaf.data_type is _PAIRED and not leaf.dims:
        holds = False
    return None if holds else kind_of(leaf)


def write(document: Document, target: Target) -> None:
    target.write(writing(*prepare(document.tree, document.metadata)))


def writing_of_live(tree: Any, metadata: Mapping[Any, Any], name: str) -> Writing:
    """For a model or a flat dict of tensors, which is all that would come back as it was."""
    state = tree.state_dict() if has_state_dict(tree) else tree
    advice = "End the name in .tsf to save any tree."
    if not isinstance(state, Mapping):
        raise UnsupportedValue(f"{name} can hold only a dict of tensors. {advice}")
    tensors = {key: _as_source(value) for key, value in state.items()}
    if others := [repr(key) for key, one in tensors.items() if type(key) is not str or lacks(one)]:
        raise UnsupportedValue(
            f"{name} can hold only tensors of safetensors' dtypes by name, and not what is under "
            f"{some(others)}. {advice}"
        )
    return writing(*prepare(tensors, metadata))


def _as_source(value: Any) -> Any:
    if type(dense := frameworks.adapt(value)) is not Dense:
        return value
    live: Any = dense.source
    return LazyTensor(live.dims, live.data_type, live.read, identity=dense.identity)


def prepare(tree: Any, metadata: Mapping[Any, Any]) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """The tensors with each tie under its first name, as Transformers expects, and the metadata."""
    tensors: dict[str, LazyTensor] = {}
    first_names: dict[Hashable, str] = {}
    ties = {}
    for name, tensor in by_dotted_name(tree).items():
        if name == _METADATA:
            raise UnsupportedValue(f"safetensors reserves the name {name}.")
        if (first := first_names.setdefault(tensor.identity, name)) == name:
            tensors[name] = tensor
        else:
            ties[name] = first
    texts = {str(key): _as_text(value) for key, value in metadata.items()}
    if changed := [str(key) for key, value in metadata.items() if texts.get(key) != value]:
        notify(f"safetensors holds only strings as metadata, so these are JSON: {some(changed)}")
    if ties:
        listed = some([f"{alias} = {kept}" for alias, kept in ties.items()])
        notify(f"tied tensors are stored once, with their ties in the metadata: {listed}")
        texts = {**ties, **texts, _TIES: json.dumps(ties)}
    # Transformers refuses a file whose metadata does not name a framework.
    return tensors, {"format": "pt", **texts}


def writing(tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str]) -> Writing:
    header: dict[str, Any] = {_METADATA: metadata}
    # With the widest types first, every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].data_type.itemsize)
    end = 0
    for name, tensor in ordered:
        shape = list(tensor.dims)
        if tensor.data_type is _PAIRED:
            shape[-1] *= 2
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _NAMES[tensor.data_type], "shape": shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return pieces([len(text).to_bytes(8, "little") + text, *(tensor for _, tensor in ordered)])


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, default=str)
    except (TypeError, ValueError):  # A key that JSON cannot have, or an endless integer.
        raise UnsupportedValue("The metadata cannot be written as JSON for safetensors.") from None


FILE = Converter(read, write, lacks)
