"""The encoders: by a table alone, or by the library that an imported vocabulary came from."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind

from ..errors import Error, missing_extra

if TYPE_CHECKING:
    from .encoding import ByteSegmentEncoding, Ids

# The matcher returns a tuple for each match. In small blocks those stay in the cache.
_BLOCK = 1 << 12
# A DFA is the fastest, and takes up to 1 KiB for each byte of the table.
_DFA_BYTES = 1 << 16


class Matcher:
    """Cuts bytes into segments from a table that holds every single byte."""

    def __init__(self, segments: Sequence[bytes], *, first: bool = False) -> None:
        self.lengths = np.fromiter(map(len, segments), np.int64, len(segments))
        self.reach = int(self.lengths.max())
        small = self.lengths.sum() <= _DFA_BYTES
        self._find = BytesAhoCorasick(
            segments,
            MatchKind.LeftmostFirst if first else MatchKind.LeftmostLongest,
            Implementation.DFA if small else Implementation.ContiguousNFA,
        ).find_matches_as_indexes

    def cut(self, data: bytes) -> Ids:
        """Each piece's place in the table."""
        parts = [np.empty(0, np.int64)]
        start = 0
        while start < len(data):
            matches = self._find(data[start : start + _BLOCK + self.reach])
            # A match that starts past the block might have been longer with more text in view.
            while matches[-1][1] >= _BLOCK:
                matches.pop()
            parts.append(np.fromiter(map(itemgetter(0), matches), np.int64, len(matches)))
            start += matches[-1][2]
        return np.concatenate(parts)


class TableEncoder:
    """Takes the longest match, or the one that stands first in the table."""

    def __init__(self, vocabulary: ByteSegmentEncoding, byte_ids: Sequence[int]) -> None:
        table = dict(vocabulary.encoding)
        for byte, id_ in enumerate(byte_ids):
            table.setdefault(bytes([byte]), id_)
        special = vocabulary.special_tokens
        names = [name.encode() for name in special]
        self._matcher = Matcher(list(table), first=vocabulary.rule == "first")
        self._special = BytesAhoCorasick(names, MatchKind.LeftmostLongest) if names else None
        self._first_special = len(table)
        self._ids = np.array([*table.values(), *special.values()], np.int64)
        self._lengths = np.array([*map(len, table), *map(len, names)], np.int64)
        self._reach = self._matcher.reach + max(map(len, names), default=0)

    def encode(self, data: bytes, special: bool, final: bool) -> tuple[Ids, int]:
        places = self._cut(data, special)
        if final:
            return self._ids[places], len(data)
        ends = np.cumsum(self._lengths[places])
        settled = int(np.searchsorted(ends, len(data) - self._reach, side="right"))
        return self._ids[places[:settled]], int(ends[settled - 1]) if settled else 0

    def _cut(self, data: bytes, special: bool) -> Ids:
        if self._special is None or not special:
            return self._matcher.cut(data)
        # Special tokens are found first, or a segment could swallow the start of one.
        parts, position = [], 0
        for index, start, end in self._special.find_matches_as_indexes(data):
            parts.append(self._matcher.cut(data[position:start]))
            parts.append(np.array([self._first_special + index], np.int64))
            position = end
        return np.concatenate([*parts, self._matcher.cut(data[position:])])


_TextEncoder = Callable[[str, bool], list[int]]

# How much text on each side of a cut is encoded, whole and in two, to see that the cut is harmless.
_WINDOW = 512
_CUTS_TRIED = 32
# Where a word may end: before white space, after a line, or before the punctuation of a script that
# has no spaces. Each pattern has the byte after the cut first, for a search in reversed text.
_CUTS = (rb"\s(?=\S)", rb"\S(?=\n)", rb"(?<=[\x81\x82]\x80)\xe3|(?<=[\x81\x8c\x9f]\xbc)\xef")


class LibraryEncoder:
    """Gives a library the text, and encodes byte by byte what the library would lose.

    That is whatever is not UTF-8, and characters with a byte that the vocabulary lacks, which
    `tokenizers` drops in silence.
    """

    def __init__(self, vocabulary: ByteSegmentEncoding, byte_ids: Sequence[int]) -> None:
        self._rule = vocabulary.rule
        with self._library_errors():
            self._encode_text = _LIBRARIES[vocabulary.rule](vocabulary)
        self._byte_ids = byte_ids
        covered = {segment[0] for segment, _ in vocabulary.encoding if len(segment) == 1}
        self._uncovered = frozenset(range(256)) - covered

    def encode(self, data: bytes, special: bool, final: bool) -> tuple[Ids, int]:
        with self._library_errors():
            used = len(data) if final else self._last_cut(data, special)
            return np.array(self._ids(data[:used], special), np.int64), used

    def _ids(self, data: bytes, special: bool) -> list[int]:
        text = data.decode("utf-8", "surrogateescape")
        lost = ""
        if not self._uncovered.isdisjoint(data):
            lost = "".join(c for c in set(text) if not self._uncovered.isdisjoint(_utf8(c)))
        ids: list[int] = []
        for n, run in enumerate(re.split(f"([\udc80-\udcff{re.escape(lost)}]+)", text)):
            if n % 2:
                ids += (self._byte_ids[byte] for byte in _utf8(run))
            elif run:
                ids += self._encode_text(run, special)
        return ids

    def _last_cut(self, data: bytes, special: bool) -> int:
        """The end of a late word at which the text can be cut without changing its ids, or 0."""
        limit = max(len(data) - _WINDOW, 0)
        backwards = data[limit::-1]
        each = (itertools.islice(re.finditer(one, backwards), _CUTS_TRIED) for one in _CUTS)
        for match in itertools.chain.from_iterable(each):
            cut = limit - match.start()
            before, after = data[max(cut - _WINDOW, 0) : cut], data[cut : cut + _WINDOW]
            apart = self._ids(before, special) + self._ids(after, special)
            if apart == self._ids(before + after, special):
                return cut
        return 0

    @contextmanager
    def _library_errors(self) -> Iterator[None]:
        try:
            yield
        except (Error, KeyboardInterrupt, SystemExit, MemoryError):
            raise
        # `tokenizers` raises plain Exceptions, and a panic in either library is a BaseException.
        except BaseException as error:
            raise Error(f"{self._rule} cannot use this vocabulary: {error}") from error


def _utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _tiktoken(vocabulary: ByteSegmentEncoding) -> _TextEncoder:
    try:
        import tiktoken
    except ImportError as error:
        raise missing_extra("A vocabulary from tiktoken", "tiktoken") from error
    encoding = tiktoken.Encoding(
        "imported",
        pat_str=vocabulary.definition,
        mergeable_ranks=dict(vocabulary.encoding),
        special_tokens=dict(vocabulary.special_tokens),
    )

    def encode(text: str, special: bool) -> list[int]:
        if special and encoding.special_tokens_set:
            return encoding.encode(text, allowed_special="all")
        return encoding.encode_ordinary(text)

    return encode


def _tokenizers(vocabulary: ByteSegmentEncoding) -> _TextEncoder:
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise missing_extra("A vocabulary from a tokenizer.json", "tokenizers") from error

    # One for each setting, since changing a shared one would race between threads.
    made: dict[bool, Any] = {}

    def encode(text: str, special: bool) -> list[int]:
        if special not in made:
            tokenizer: Any = Tokenizer.from_str(vocabulary.definition)
            tokenizer.no_truncation()
            tokenizer.no_padding()
            tokenizer.encode_special_tokens = not special
            made[special] = tokenizer
        return list(made[special].encode_batch_fast([text], add_special_tokens=False)[0].ids)

    return encode


_LIBRARIES = {"tiktoken": _tiktoken, "tokenizers": _tokenizers}
