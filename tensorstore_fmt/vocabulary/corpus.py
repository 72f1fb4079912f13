"""Text in any of the forms that a caller may give it, as blocks of bytes."""

import random
from collections.abc import Iterable, Iterator
from typing import IO

Text = bytes | bytearray | memoryview | str
Corpus = Text | IO[bytes] | Iterable[Text]

_SAMPLE_BLOCK = 4096


def as_bytes(text: Text) -> bytes:
    if isinstance(text, str):
        # The inverse of how Python reads undecodable bytes from file names and standard input.
        return text.encode("utf-8", "surrogateescape")
    if isinstance(text, bytes | bytearray | memoryview):
        return bytes(text)
    raise TypeError(f"expected bytes or str, not {type(text).__name__}")


def blocks_of(corpus: Corpus, size: int) -> Iterator[bytes]:
    """The corpus's bytes in blocks of `size`, and a shorter last one."""
    pending = bytearray()
    for piece in _pieces(corpus):
        for start in range(0, len(piece), size):
            pending += as_bytes(piece[start : start + size])
            while len(pending) >= size:
                yield bytes(pending[:size])
                del pending[:size]
    if pending:
        yield bytes(pending)


def sample_of(corpus: Corpus, limit: int) -> bytes:
    """The corpus, or at most `limit` bytes drawn evenly from it in one pass."""
    size = min(_SAMPLE_BLOCK, limit)
    room = limit // size
    generator = random.Random(0)
    kept: list[bytes] = []
    for seen, block in enumerate(blocks_of(corpus, size)):
        if seen < room:
            kept.append(block)
        # random() is the one method whose sequence Python keeps from version to version.
        elif (slot := int(generator.random() * (seen + 1))) < room:
            kept[slot] = block
    return b"".join(kept)


def _pieces(corpus: Corpus) -> Iterator[Text]:
    if isinstance(corpus, Text):
        yield corpus
    elif hasattr(corpus, "read"):
        while piece := corpus.read(1 << 20):
            yield piece
    elif isinstance(corpus, Iterable):
        for text in corpus:
            yield text if isinstance(text, Text) else as_bytes(text)
    else:
        raise TypeError(
            "a corpus is bytes, a string, an open file or an iterable of texts, not "
            f"{type(corpus).__name__}. For a path, pass open(path, 'rb')."
        )
