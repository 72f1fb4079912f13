"""Files of ids, written and read a block at a time."""

import codecs
import os
import re
import threading
from collections.abc import Iterator
from contextlib import closing
from typing import IO, Any

from .. import storage
from ..errors import CorruptFile, Mismatch
from ..foreign import formats
from ..foreign.document import Document, Target, pieces
from ..foreign.formats import open_document
from ..foreign.streams import as_file
from ..format import header
from ..format.descriptors import CHUNK_BYTES, ScalarType, numpy_dtype
from ..format.tensors import LazyTensor, blocks
from ..format.tree import distinct_tensors
from ..storage import Location
from ..vocabulary import ByteSegmentEncoding
from ..vocabulary.corpus import Corpus
from .conversion import check_target

_PRINTED = re.compile(r"[\s\d,\[\]]*", re.ASCII)


def token_type(vocabulary: ByteSegmentEncoding) -> ScalarType:
    return ScalarType.uint16 if vocabulary.size <= 1 << 16 else ScalarType.uint32


def write_tokens(
    vocabulary: ByteSegmentEncoding,
    corpus: Corpus,
    target: Location,
    *,
    special: bool = True,
    overwrite: bool = False,
) -> int:
    """Encode a corpus of any size to a file of ids: uint16 if they all fit, and otherwise uint32.

    Args:
        vocabulary: A `ByteSegmentEncoding`.
        corpus, special: As for its `encode_stream`.
        target: One that ends in .npy or .tsf holds one array. One that ends in .bin, or in no
            format's suffix, holds the ids' little-endian bytes alone.
        overwrite: Whether to replace a target that exists. Otherwise that is a `FileExistsError`.

    Returns:
        The number of tokens.
    """
    import tempfile

    data_type, to = token_type(vocabulary), formats.for_target(os.fspath(target))
    destination = Target(*storage.locate(target), overwrite)
    count = 0

    def encoded() -> Iterator[bytes]:
        nonlocal count
        for ids in vocabulary.encode_stream(corpus, special=special):
            count += len(ids)
            yield ids.astype(f"<u{data_type.itemsize}").tobytes()

    if to not in ("npy", "tsf"):
        if to is not None and not destination.path.lower().endswith(".bin"):
            raise ValueError(f"Ids are not written as {to}. End the name in .bin, .npy or .tsf.")
        destination.write(pieces(encoded()))
        return count
    check_target(target, to, overwrite)
    # These formats need the length before the first id.
    with tempfile.TemporaryFile() as spool:
        spool.writelines(encoded())
        lock = threading.Lock()

        def fill(start: int, out: memoryview) -> None:
            with lock:
                spool.seek(start)
                out[:] = spool.read(len(out))

        document = Document(to, LazyTensor((count,), data_type, fill))
        formats.converter(to).write(document, destination)
    return count


def read_tokens(vocabulary: ByteSegmentEncoding, source: Location) -> Iterator[Any]:
    """Blocks of ids from what `write_tokens` wrote, or from a file of printed ids."""
    import numpy as np

    with closing(storage.open_reader(source)) as reader:
        head, file = reader.read(0, min(reader.size, 4096)), as_file(reader)
        if head.startswith(header.MAGIC) or header.other_format(head) == "npy":
            with open_document(source) as document:
                tensors = distinct_tensors(document.tree)
                if len(tensors) != 1 or "int" not in tensors[0].data_type.name:
                    raise Mismatch(f"{reader.name} does not hold one array of integers.")
                dtype = numpy_dtype(tensors[0].data_type)
                yield from (np.frombuffer(block, dtype) for block in blocks(tensors[0]))
        # Raw ids can look like digits, so the usual suffix for them decides first.
        elif not reader.name.endswith(".bin") and _PRINTED.fullmatch(
            head.decode("utf-8-sig", "replace")
        ):
            yield from parse_printed(file, reader.name)
        else:
            data_type = token_type(vocabulary)
            if reader.size % data_type.itemsize:
                raise CorruptFile(
                    f"{reader.name} is neither printed ids nor whole {data_type.name}s."
                )
            while block := file.read(CHUNK_BYTES):
                yield np.frombuffer(block, numpy_dtype(data_type))


def parse_printed(file: IO[bytes], name: str) -> Iterator[list[int]]:
    """Ids with spaces, commas or line ends between them, in a JSON array or not."""
    pending = ""
    for block in codecs.iterdecode(
        iter(lambda: file.read(CHUNK_BYTES), b""), "utf-8-sig", "replace"
    ):
        text = pending + block
        if not _PRINTED.fullmatch(text) or re.search(r"\d{11}", text):
            raise CorruptFile(f"{name} holds something other than printed ids.")
        whole = text.rstrip("0123456789")
        pending = text[len(whole) :]
        yield list(map(int, re.findall(r"\d+", whole)))
    yield [int(pending)] if pending else []
