"""A live tree in the JSON form of spec/conformance/README.md, to compare trees exactly."""

import hashlib
import json
from collections import Counter, OrderedDict
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

import tensorstore_fmt as tsf
from tensorstore_fmt import storage
from tensorstore_fmt.foreign.formats import opener_of
from tensorstore_fmt.format.tree import Object
from tensorstore_fmt.pipeline.stored import FileSet
from tensorstore_fmt.restore import ReadPlan


def of_file(path, rank=None):
    """What the library reads from a file, after it has verified it. Objects stay as their parts."""
    tsf.verify(path)
    folder = Path(path).parent
    reader, beside = storage.open_reader(path), lambda name: storage.open_reader(folder / name)
    with closing(FileSet(reader, beside, opener_of(None))) as files:
        whole = {"tree": files.tree_of_rank(*rank or (0, 0)), "metadata": files.metadata}
        reads = _Unbuilt(files.name)
        reads.want(whole)
        reads.run()
        return {key: of(value) for key, value in reads.build(whole).items()}


class _Unbuilt(ReadPlan):
    def _object(self, stored):
        return stored


def of(tree):
    return _form(tree, {})


def _form(value, memories):
    kind = type(value)
    if value is None or kind in (bool, str):
        return value
    if kind in (int, float):
        return {kind.__name__: repr(value)}
    if kind is bytes:
        return {"bytes": value.hex()}
    if kind is complex:
        return {"complex": [repr(value.real), repr(value.imag)]}
    if kind in (dict, Counter, OrderedDict):
        pairs = [[of(key), _form(item, memories)] for key, item in value.items()]
        if kind is OrderedDict:
            return {"ordered": pairs, "metadata": of(getattr(value, "_metadata", None))}
        return {kind.__name__.lower(): pairs}
    if kind in (list, tuple):
        return {kind.__name__: [_form(item, memories) for item in value]}
    if kind in (set, frozenset):
        return {kind.__name__: sorted(map(of, value), key=json.dumps)}
    if kind is Object:
        parts = _form(value.parts, memories)
        return {"object": value.name, "parts": parts, "details": of(value.details)}
    if kind is torch.Size:
        return {"size": [str(size) for size in value]}
    if kind in (torch.dtype, torch.device):
        return {kind.__name__: _name(value)}
    if kind is tsf.ByteSegmentEncoding:
        record = value.to_record()
        return {"vocabulary": record | {"segments": [item.hex() for item in record["segments"]]}}
    if isinstance(value, np.generic):
        return {"scalar": value.dtype.name, "data": np.asarray(value).tobytes().hex()}
    if kind is np.ndarray or value.layout is torch.strided:
        return _dense(value, memories)
    return _sparse(value)


def _name(value):
    return str(value).removeprefix("torch.")


def _traits(value):
    kinds = {np.ndarray: "numpy", torch.Tensor: "tensor", torch.nn.Parameter: "parameter"}
    return {
        "dims": [str(dim) for dim in value.shape],
        "kind": kinds[type(value)],
        "requires_grad": getattr(value, "requires_grad", False),
    }


def _dense(value, memories):
    if type(value) is np.ndarray:
        data, address, strides = value.tobytes(), value.ctypes.data, value.strides
    else:
        data, address, strides = _bytes(value), value.data_ptr(), value.stride()
    form = {"tensor": _name(value.dtype)} | _traits(value)
    form |= (
        {"sha256": hashlib.sha256(data).hexdigest()} if len(data) > 256 else {"data": data.hex()}
    )
    if data and memories is not None:
        axes = [axis for axis, dim in enumerate(value.shape) if dim > 1]
        form["order"] = sorted(axes, key=lambda axis: -strides[axis])
        form["memory"] = memories.setdefault((address, value.shape, strides), len(memories))
    return form


def _bytes(tensor):
    if not tensor.numel():
        return b""
    # Not every dtype has a copy kernel, so the elements are moved as bytes.
    width = tensor.element_size()
    storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
    axes = [axis for axis, dim in enumerate(tensor.shape) if dim > 1]
    shape = [*(tensor.shape[axis] for axis in axes), width]
    strides = [*(tensor.stride(axis) * width for axis in axes), 1]
    return np.ndarray(shape, np.uint8, storage, tensor.storage_offset() * width, strides).tobytes()


def _sparse(value):
    plain = value.detach()
    if value.layout is torch.sparse_coo:
        parts = [_dense(part, None) for part in (plain._indices(), plain._values())]
        return _traits(value) | {"coo": parts, "coalesced": value.is_coalesced()}
    parts = plain.crow_indices(), plain.col_indices(), plain.values()
    return _traits(value) | {"csr": [_dense(part, None) for part in parts]}
