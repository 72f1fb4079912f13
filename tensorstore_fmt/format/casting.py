"""A lazy tensor in another floating-point type."""

from ..errors import UnsupportedValue
from .descriptors import ScalarType, numpy_dtype
from .tensors import LazyTensor


def cast(tensor: LazyTensor, data_type: ScalarType, name: str) -> LazyTensor:
    """The tensor in another dtype, converted as it is read. No finite value becomes infinite."""
    if tensor.data_type == data_type:
        return tensor
    import numpy as np

    old, new = numpy_dtype(tensor.data_type), numpy_dtype(data_type)

    def fill(start: int, out: memoryview) -> None:
        values = np.empty(len(out) // new.itemsize, old)
        tensor.read(start // new.itemsize * old.itemsize, values.view(np.uint8).data)
        with np.errstate(over="ignore", invalid="ignore"):
            converted = values.astype(new)
            if (too_large := np.isinf(converted) & np.isfinite(values)).any():
                raise UnsupportedValue(
                    f"{name} holds {float(values[too_large][0]):g}, which is too large for "
                    f"{data_type.name}."
                )
        out[:] = converted.view(np.uint8).data

    return LazyTensor(tensor.dims, data_type, fill, tensor.options)
