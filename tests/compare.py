"""Equality down to types and bits, written without the package's help."""

import struct

import numpy as np
import torch


def bits(tensor):
    dense = tensor.detach().cpu().resolve_conj().resolve_neg()
    if not dense.numel():
        return b""
    same_size = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return dense.view(same_size.get(dense.element_size(), dense.dtype)).numpy().tobytes()


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        for name in ("shape", "dtype", "layout", "requires_grad"):
            assert getattr(found, name) == getattr(expected, name), name
        if expected.layout is not torch.strided:
            found, expected = found.to_dense(), expected.to_dense()
        assert bits(found) == bits(expected)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert found.tobytes() == expected.tobytes()
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
        assert getattr(found, "_metadata", None) == getattr(expected, "_metadata", None)
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for one, other in zip(found, expected, strict=True):
            assert_same(one, other)
    elif isinstance(expected, float | complex):
        packed = [struct.pack("dd", value.real, value.imag) for value in (found, expected)]
        assert packed[0] == packed[1]
    else:
        assert found == expected


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset, 0 if offset >= 0 else 2)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 0x10]))
