"""numpy's arrays and scalars."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import UnsupportedValue
from ..format import boxes
from ..format.descriptors import ScalarType, numpy_dtype
from ..format.tensors import Contiguous, LiveTensor, TensorOptions, dimension_order
from ..format.tree import Dense, Scalar, Sparse, TorchValue


class _Strided:
    """A live array with gaps, another order or the other endianness."""

    copies = None

    def __init__(self, array: NDArray[Any], data_type: ScalarType) -> None:
        self.owner: Any = array
        self.dims: tuple[int, ...] = array.shape
        self.data_type = data_type
        self.nbytes = array.nbytes

    def _typed(self, data: Any, box: boxes.Box) -> NDArray[Any]:
        return np.frombuffer(data, numpy_dtype(self.data_type)).reshape(boxes.shape(box))

    def read(self, start: int, out: memoryview) -> None:
        for box, part in boxes.cover_bytes(self.dims, self.data_type.itemsize, start, out):
            np.copyto(self._typed(part, box), self.owner[(*boxes.index(box), ...)])

    def write(self, start: int, data: memoryview) -> None:
        for box, part in boxes.cover_bytes(self.dims, self.data_type.itemsize, start, data):
            self.owner[boxes.index(box)] = self._typed(part, box)

    def put(self, box: boxes.Box, block: NDArray[Any]) -> None:
        self.owner[boxes.index(box)] = block.view(numpy_dtype(self.data_type))


def scalar_type(dtype: np.dtype[Any]) -> ScalarType:
    if dtype.name not in ScalarType.__members__ or dtype.name == "complex32":
        raise UnsupportedValue(
            f"it has the numpy dtype {dtype}, and the format holds text, times, and numbers of up "
            "to 64 bits. Convert it, with .tolist() or .astype() for example"
        )
    return ScalarType[dtype.name]


def as_live(array: NDArray[Any]) -> LiveTensor:
    data_type = scalar_type(array.dtype)
    if array.flags.c_contiguous and array.dtype.isnative:
        return Contiguous(array.shape, data_type, array.reshape(-1).view(np.uint8).data, array)
    return _Strided(array, data_type)


def identity(array: NDArray[Any]) -> Any:
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype


def adapt(value: Any) -> Any:
    if type(value) is not np.ndarray or value.dtype.kind not in "biufc":
        from .numpy_objects import take_apart

        if (stored := take_apart(value)) is not None:
            return stored
    if isinstance(value, np.generic):
        return Scalar(scalar_type(value.dtype), np.asarray(value).tobytes())
    if type(value) not in (np.ndarray, np.memmap):
        return NotImplemented
    array = as_live(value)
    strides = tuple(stride // value.itemsize for stride in value.strides)
    order = None if value.flags.c_contiguous else dimension_order(value.shape, strides)
    return Dense(array, identity(value), TensorOptions("numpy", order=order))


def allocate(
    dims: tuple[int, ...], data_type: ScalarType, order: tuple[int, ...] | None, device: Any
) -> LiveTensor:
    dtype = numpy_dtype(data_type)
    if order is None:
        return as_live(np.empty(dims, dtype))
    return as_live(np.empty([dims[axis] for axis in order], dtype).transpose(np.argsort(order)))


def wrap(data: memoryview, dims: tuple[int, ...], data_type: ScalarType) -> NDArray[Any]:
    return np.frombuffer(data, numpy_dtype(data_type), prod(dims)).reshape(dims)


def finish(tensor: Any, options: TensorOptions) -> Any:
    return tensor


def sparse(stored: Sparse, parts: list[Any]) -> Any:
    raise UnsupportedValue(
        "numpy has no sparse tensors. Load this with torch, or load the other subtrees one by one."
    )


def symbol(symbol: TorchValue) -> Any:
    return numpy_dtype(symbol.value) if symbol.kind == "dtype" else symbol.value
