"""torch's tensors, dtypes, devices and sizes, as values that the pipeline can read and fill."""

import warnings
from collections.abc import Iterable
from itertools import chain
from typing import Any, cast

import torch
from numpy.typing import NDArray

from ..errors import UnsupportedValue
from ..format import boxes
from ..format.descriptors import ScalarType
from ..format.sparse import problem_with
from ..format.tensors import (
    PLAIN,
    Contiguous,
    LiveTensor,
    TensorOptions,
    bits_dtype,
    dimension_order,
)
from ..format.tree import Dense, Sparse, TorchValue
from ..runtime import memory
from . import devices, is_dtensor, torch_objects

DTYPES: dict[ScalarType, torch.dtype] = {kind: getattr(torch, kind.name) for kind in ScalarType}
_CPU = torch.device("cpu")
_SCALAR_TYPES = {dtype: kind for kind, dtype in DTYPES.items()}


def adapt(value: Any) -> Any:
    kind = type(value)
    if is_plain(value):
        return _adapt_tensor(value)
    if kind is torch.dtype and value in _SCALAR_TYPES:
        return TorchValue("dtype", scalar_type(value))
    if kind is torch.device:
        return TorchValue("device", str(value))
    if kind is torch.Size:
        return TorchValue("size", tuple(value))
    if is_dtensor(value):
        raise UnsupportedValue(
            "it is a DTensor, of which this process holds one shard. Save it from all ranks with "
            "tensorstore_fmt.distributed.ShardedCheckpoints, or store its .full_tensor()"
        )
    if torch.nn.parameter.is_lazy(value):
        raise UnsupportedValue(
            "it belongs to a lazy module that has not been run. Run one forward pass first"
        )
    if isinstance(value, torch.Tensor):
        _refuse_nested(value)
    return torch_objects.take_apart(value) or NotImplemented


def is_plain(value: object) -> bool:
    """Whether it is a tensor whose class adds nothing to its elements.

    That holds for a subclass of Parameter which detaches to a Tensor, as it does in a state dict.
    """
    if type(value) is torch.Tensor or type(value) is torch.nn.Parameter:
        return not value.is_quantized
    is_parameter = isinstance(value, torch.nn.Parameter) and not torch.nn.parameter.is_lazy(value)
    return is_parameter and type(cast(torch.Tensor, value).detach()) is torch.Tensor


def shard_box(tensor: Any) -> boxes.Box | None:
    """Where this rank's shard of a DTensor lies in the whole. None if the rank has none."""
    if tensor.device_mesh.get_coordinate() is None:
        return None
    try:
        (chunk,) = tensor.__create_chunk_list__()
    except (ValueError, RuntimeError) as error:
        raise UnsupportedValue(f"its shard is not one block of the whole ({error})") from None
    return boxes.placed(chunk.offsets, chunk.sizes)


def options_of(tensor: torch.Tensor) -> TensorOptions:
    is_parameter = type(tensor) is not torch.Tensor and isinstance(tensor, torch.nn.Parameter)
    kind = "parameter" if is_parameter else "tensor"
    order = None
    # With a dimension of size 1, a channels-last tensor is contiguous too.
    if tensor.layout is torch.strided and (1 in tensor.shape or not tensor.is_contiguous()):
        order = dimension_order(tuple(tensor.shape), tensor.stride())
    place = place_of(tensor)
    if kind == "tensor" and order is None and place is None and not tensor.requires_grad:
        return PLAIN
    return TensorOptions(kind, tensor.requires_grad, order, place)


def place_of(tensor: torch.Tensor) -> str | None:
    if not tensor.is_cpu:
        return "accelerator"
    can_be_pinned = torch.cuda.is_initialized() and is_plain(tensor)
    return (
        "pinned"
        if can_be_pinned and tensor.layout is torch.strided and tensor.is_pinned()
        else None
    )


def device_among(values: Iterable[Any]) -> torch.device:
    """Where these modules and tensors compute. If they cannot tell, it is the GPU in use."""
    on_host = False
    for value in values:
        is_module = isinstance(value, torch.nn.Module)
        for one in chain(value.parameters(), value.buffers()) if is_module else [value]:
            if isinstance(one, torch.Tensor) and not one.is_meta:
                if not one.is_cpu:
                    return one.device
                on_host |= is_module and not is_dtensor(one)
    in_use = torch.cuda.is_initialized() and not on_host
    return torch.device("cuda", torch.cuda.current_device()) if in_use else torch.device("cpu")


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    tensor = tensor.detach()
    if tensor.layout is torch.sparse_coo:
        return tensor._indices(), tensor._values()
    return tensor.crow_indices(), tensor.col_indices(), tensor.values()


def _refuse_nested(tensor: torch.Tensor) -> None:
    if tensor.is_nested:
        raise UnsupportedValue("it is a nested tensor. Store the list that .unbind() gives")


def _adapt_tensor(tensor: torch.Tensor) -> Dense | Sparse:
    _refuse_nested(tensor)
    if tensor.layout is torch.strided:
        return Dense(as_live(tensor), identity(tensor), options_of(tensor))
    if tensor.layout not in (torch.sparse_coo, torch.sparse_csr):
        raise UnsupportedValue(
            f"it has the layout {tensor.layout}. Convert it with .to_dense() or .to_sparse_coo()"
        )
    is_coo = tensor.layout is torch.sparse_coo
    parts = sparse_parts(tensor)
    coalesced = is_coo and tensor.is_coalesced()
    stored = Sparse(
        "coo" if is_coo else "csr", tuple(tensor.shape), parts, coalesced, options_of(tensor)
    )
    if problem := problem_with(stored, [_as_numpy(part) for part in parts[:-1]]):
        raise UnsupportedValue(problem)
    return stored


def _as_numpy(indices: torch.Tensor) -> Any:
    return indices.to("cpu", copy=True).numpy()


def allocate(
    dims: tuple[int, ...], data_type: ScalarType, order: tuple[int, ...] | None, device: Any
) -> LiveTensor:
    if device is None and order is None:  # The usual case, which needs none of as_live's checks.
        tensor = torch.empty(dims, dtype=DTYPES[data_type], device=_CPU)
        if type(tensor) is torch.Tensor:
            memory.prefer_huge_pages(address := tensor.data_ptr(), size := tensor.nbytes)
            return Contiguous(dims, data_type, memory.at(address, size), tensor)
    options: dict[str, Any] = {
        "dtype": DTYPES[data_type],
        "device": "cpu" if device in (None, "pinned") else device,
        "pin_memory": device == "pinned" and torch.cuda.is_initialized(),
    }
    if order is None:
        tensor = torch.empty(dims, **options)
    else:
        tensor = torch.empty_permuted(dims, order, **options)
    if tensor.is_cpu:
        memory.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return as_live(tensor)


def wrap(data: memoryview, dims: tuple[int, ...], data_type: ScalarType) -> torch.Tensor:
    if not data:
        return torch.empty(dims, dtype=DTYPES[data_type], device="cpu")
    return as_flat(data, data_type).view(dims).detach()


def as_flat(data: memoryview, data_type: ScalarType) -> torch.Tensor:
    return torch.frombuffer(data, dtype=DTYPES[data_type])


def finish(tensor: Any, options: TensorOptions) -> Any:
    if options.kind == "parameter":
        return torch.nn.Parameter(tensor, options.requires_grad)
    return tensor.detach().requires_grad_() if options.requires_grad else tensor


def sparse(stored: Sparse, parts: list[Any]) -> Any:
    """Raises ValueError for indices that break a rule."""
    if problem := problem_with(stored, [_as_numpy(part) for part in parts[:-1]]):
        raise ValueError(problem)
    indices, *rest = parts
    options = {"size": stored.dims, "device": indices.device, "check_invariants": False}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")  # That CSR support is in beta.
        if stored.layout == "coo":
            tensor = torch.sparse_coo_tensor(
                indices, *rest, is_coalesced=stored.coalesced, **options
            )
        else:
            tensor = torch.sparse_csr_tensor(indices, *rest, **options)
    return finish(tensor, stored.options)


def symbol(symbol: TorchValue) -> Any:
    if symbol.kind == "dtype":
        return DTYPES[symbol.value]
    if symbol.kind == "size":
        return torch.Size(symbol.value)
    try:
        return torch.device(symbol.value)
    except RuntimeError:
        raise UnsupportedValue(f"This build of torch knows no device {symbol.value!r}.") from None


class TorchTensor:
    """A tensor with strides or view bits, or on a device. torch copies it a box at a time."""

    def __init__(
        self, tensor: torch.Tensor, data_type: ScalarType, copies: devices.CopyStream | None
    ) -> None:
        self.owner = tensor
        self.dims = tuple(tensor.shape)
        self.data_type = data_type
        self.nbytes = tensor.numel() * data_type.itemsize
        self.copies = copies
        self.elements = tensor.detach()
        if not (tensor.is_conj() or tensor.is_neg()):
            # As integers, because some dtypes have no kernel for a strided copy.
            self.elements = self.elements.view(getattr(torch, bits_dtype(data_type.itemsize)))
        self._linear = self.elements.view(-1) if tensor.is_contiguous() else self.elements

    def read(self, start: int, out: memoryview) -> None:
        download = devices.copy_directly if self.copies is None else self.copies.download
        for box, part in self._cover(start, out):
            with torch.inference_mode():
                download(self._on_host(part, box), self._linear[boxes.index(box)])

    def write(self, start: int, data: memoryview) -> None:
        for box, part in self._cover(start, data):
            self._upload(self._linear, box, part)

    def put(self, box: boxes.Box, block: NDArray[Any]) -> None:
        self._upload(self.elements, box, block.ravel().view("uint8").data)

    def _upload(self, target: torch.Tensor, box: boxes.Box, data: memoryview) -> None:
        upload = devices.copy_directly if self.copies is None else self.copies.upload
        with torch.inference_mode():
            upload(target[boxes.index(box)], self._on_host(data, box))

    def _cover(self, start: int, data: memoryview) -> Any:
        return boxes.cover_bytes(self._linear.shape, self.data_type.itemsize, start, data)

    def _on_host(self, data: memoryview, box: boxes.Box) -> torch.Tensor:
        # torch warns about read-only buffers, also when it only reads them.
        writable = memory.at(memory.address_of(data), len(data)) if data.readonly else data
        return torch.frombuffer(writable, dtype=self.elements.dtype).view(boxes.shape(box))


def scalar_type(dtype: torch.dtype) -> ScalarType:
    if dtype not in _SCALAR_TYPES:
        raise UnsupportedValue(f"the format has no dtype {dtype}. Store .view(torch.uint8)")
    return _SCALAR_TYPES[dtype]


def as_live(tensor: torch.Tensor) -> LiveTensor:
    """For a dense tensor. Call it on the thread that computed the tensor, or will use it."""
    data_type = scalar_type(tensor.dtype)
    address, size = tensor.data_ptr(), tensor.nbytes
    if not size:
        return Contiguous(tuple(tensor.shape), data_type, memory.at(0, 0), tensor)
    if address == tensor.storage_offset() * data_type.itemsize:
        raise UnsupportedValue("it has no data: it is on the meta device, or its storage was freed")
    if (stream := devices.stream_for(tensor)) is not None:
        stream.follow_caller()
        return TorchTensor(tensor, data_type, stream)
    if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return Contiguous(tuple(tensor.shape), data_type, memory.at(address, size), tensor)
    return TorchTensor(tensor, data_type, None)


def identity(tensor: torch.Tensor) -> Any:
    """Equal for tied tensors."""
    view = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.data_ptr(), tensor.is_cpu or tensor.device, view
