"""numpy's .npy, one array after a header, and .npz, a zip of those. No pickle is read."""

import io
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import chain
from typing import IO, Any

import numpy as np

from ..errors import CorruptFile, Error, UnsupportedValue, some
from ..format import limits
from ..format.descriptors import CHUNK_BYTES, ScalarType
from ..format.manifest import FormatViolation, decode_dims, require
from ..format.tensors import LazyTensor, TensorOptions, as_block
from ..format.tree import Object, Unreadable, name_of, show, walk
from ..frameworks.numpy_objects import ARRAY, FIXED_WIDTH
from ..storage import OutputStream
from .document import (
    Converter,
    Document,
    Input,
    Target,
    Writing,
    by_dotted_name,
    is_column_major,
    is_tensor,
    kind_of,
    notify,
    pieces,
)
from .streams import OutputFile, Spool, archive_errors, as_file, open_archive

_TYPES = {kind.name: kind for kind in ScalarType if kind.name in np.sctypeDict}
# Those that ml_dtypes registers are written as opaque bytes.
_TYPES = {name: kind for name, kind in _TYPES.items() if np.dtype(name).isbuiltin == 1}

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


def _read_npy(source: Input) -> Document:
    reader = source.reader
    return Document("npy", read_array(lambda: as_file(reader), reader.size, reader.name, source))


def read_array(
    open_file: Opener, size: int, name: str, seekable: Input | None = None
) -> LazyTensor | Object | Unreadable:
    with open_file() as file:
        shape, fortran, dtype = _read_header(file)
        offset = file.tell()
    if dtype.hasobject:
        return Unreadable("it is an array of Python objects, which only pickle can read")
    is_text = FIXED_WIDTH.fullmatch(little := dtype.newbyteorder("<").str) is not None
    if dtype.name not in _TYPES and not is_text:
        return Unreadable(f"it has the numpy dtype {dtype!s:.80}, which is not a tensor's")
    dims = decode_dims(list(shape), dtype.itemsize)
    fortran = fortran and len(dims) > 1
    block = max(CHUNK_BYTES // dtype.itemsize, 1) * dtype.itemsize

    def row_major() -> Iterator[bytes]:
        with open_file() as file:
            file.read(offset)
            if fortran:
                limits.check("loaded_bytes", size, f"A column-major array in {name}")
                flat = np.frombuffer(_take(file, size - offset, name), dtype)
                array, step = flat.reshape(dims, order="F"), block // dtype.itemsize
                parts = (array.flat[start : start + step] for start in range(0, flat.size, step))
            else:
                counts = (min(block, size - at) for at in range(offset, size, block))
                parts = (np.frombuffer(_take(file, count, name), dtype) for count in counts)
            for part in parts:
                yield (part if dtype.isnative else part.byteswap()).tobytes()

    stored = ((*dims, dtype.itemsize), ScalarType.uint8) if is_text else (dims, _TYPES[dtype.name])
    if seekable is not None and dtype.isnative and not fortran:
        tensor = seekable.tensor(offset, *stored)
    else:
        tensor = LazyTensor(*stored, Spool(row_major, size - offset).read)
    if tensor.nbytes != size - offset:
        raise FormatViolation(
            f"a header describes {tensor.nbytes:,} bytes, and {size - offset:,} follow it"
        )
    if is_text:
        return Object(ARRAY, tensor.with_options(TensorOptions("numpy")), little)
    order = tuple(reversed(range(len(dims)))) if fortran else None
    return tensor.with_options(TensorOptions("numpy", order=order))


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    # numpy would allocate whatever length the header claims before it checks it.
    start = file.read(12)
    require(len(start) == 12 and start.startswith(b"\x93NUMPY"), "an array lacks its header")
    require(start[6] in (1, 2, 3), f"an array has the unknown version {start[6]}")
    require(start[6] == 1 or not any(start[10:]), "an array's header is too long")
    file.seek(8)
    formats: Any = np.lib.format
    parse = formats.read_array_header_1_0 if start[6] == 1 else formats.read_array_header_2_0
    try:
        shape, fortran, dtype = parse(file)
    except (Error, OSError, MemoryError):
        raise
    except Exception as error:  # The header is Python syntax, which can fail in many ways.
        raise FormatViolation(f"an array's header is malformed ({error!s:.100})") from None
    return shape, fortran, dtype


def _take(file: IO[bytes], count: int, name: str) -> bytes:
    if len(data := file.read(count)) != count:
        raise CorruptFile(f"{name} is damaged: an array ends before its last element.")
    return data


def lacks(leaf: object) -> str | None:
    return None if is_tensor(leaf) and leaf.data_type.name in _TYPES else kind_of(leaf)


def _write_npy(document: Document, target: Target) -> None:
    found = {path: leaf for path, leaf in walk(document.tree) if is_tensor(leaf)}
    if len(found) != 1:
        names = some(list(map(show, found)))
        raise UnsupportedValue(
            f"A .npy file holds one array, and this has {len(found)} ({names})."
            " Pick one with --key, or write a .npz file."
        )
    ((path, tensor),) = found.items()
    if path:
        notify(f"a .npy file has no names, so the array is no longer under {show(path)}")
    target.write(writing(tensor, *_text_dtypes(document.tree).values()))


def _keeps(stored: Object) -> bool:
    """Whether it is a well-formed array of text or times."""
    data, dtype = stored.parts, stored.details
    if stored.name != ARRAY or not is_tensor(data) or not FIXED_WIDTH.fullmatch(str(dtype)):
        return False
    with suppress(TypeError, ValueError):
        return data.data_type is ScalarType.uint8 and data.dims[-1:] == (np.dtype(dtype).itemsize,)
    return False


def _text_dtypes(tree: Any) -> dict[str, str]:
    found = ((path, one) for path, one in walk(tree, objects=True) if type(one) is Object)
    return {name_of(path, ".") if path else "tensor": one.details for path, one in found}


def writing(tensor: LazyTensor, text_dtype: str | None = None) -> Writing:
    fortran = is_column_major(tensor) and not text_dtype
    fields = {
        "descr": text_dtype or np.dtype(tensor.data_type.name).str,
        "fortran_order": fortran,
        "shape": tensor.dims[:-1] if text_dtype else tensor.dims,
    }
    file = io.BytesIO()
    formats: Any = np.lib.format
    formats.write_array_header_1_0(file, fields)
    return pieces(chain([file.getvalue()], _by_columns(tensor) if fortran else [tensor]))


def _by_columns(tensor: LazyTensor) -> Iterator[bytes]:
    limits.check("loaded_bytes", tensor.nbytes, "A column-major array")
    tensor.read(0, data := memoryview(bytearray(tensor.nbytes)))
    array = as_block(data, tensor.dims, tensor.data_type.itemsize).T
    step = CHUNK_BYTES // array.itemsize
    for start in range(0, array.size, step):
        yield array.flat[start : start + step].tobytes()


def _read_npz(source: Input) -> Document:
    name, archive = source.reader.name, source.archive or open_archive(source.reader)
    entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    if entries and not any(entry.filename.endswith(".npy") for entry in entries):
        raise UnsupportedValue(
            f"{name} is a zip archive, but not from torch.save or numpy. Unpack it first."
        )

    @contextmanager
    def open_entry(entry: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
        with archive_errors(name), archive.open(entry) as file:
            yield file

    tree = {
        entry.filename.removesuffix(".npy"): (
            read_array(partial(open_entry, entry), entry.file_size, name)
            if entry.filename.endswith(".npy")
            else Unreadable("it is not an array")
        )
        for entry in entries
    }
    require(len(tree) == len(entries), "two entries have the same name")

    def check() -> None:
        for entry in entries:
            with open_entry(entry) as file:
                while file.read(CHUNK_BYTES):
                    pass

    return Document("npz", tree, check=check)


def _write_npz(document: Document, target: Target) -> None:
    tensors, dtypes = by_dotted_name(document.tree), _text_dtypes(document.tree)
    for name in tensors:
        if zipfile.ZipInfo(name).filename != name or len(name.encode()) > 65_000:
            raise UnsupportedValue(f"An entry of a zip archive cannot be named {name!r:.200}.")

    def pack(output: OutputStream) -> None:
        with zipfile.ZipFile(OutputFile(output), "w") as archive:
            for name, tensor in tensors.items():
                entry = zipfile.ZipInfo(f"{name}.npy")
                entry.compress_type = zipfile.ZIP_DEFLATED if target.compress else 0
                with archive.open(entry, "w", force_zip64=True) as file:
                    writing(tensor, dtypes.get(name))(file)

    target.write(pack)


NPY = Converter(_read_npy, _write_npy, lacks, keeps=_keeps)
NPZ = Converter(_read_npz, _write_npz, lacks, keeps=_keeps)
