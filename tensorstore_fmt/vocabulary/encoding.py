"""The vocabulary as a value: its table, its rules and its stored record (spec/vocabulary.md)."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Protocol

from ..errors import CorruptFile, UnsupportedVersion
from .corpus import Corpus, Text, as_bytes, blocks_of

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

    Ids = NDArray[np.int64]

# A token that is no id: encoders give it for a byte that nothing covers when there is no unknown
# token, with the byte's value subtracted so that the error can name it.
UNCOVERED = -1


LIBRARY_RULES = ("tiktoken", "tokenizers")
RULES = ("longest", "first", *LIBRARY_RULES)
TEMPLATES, EMPTY_TOKENS = "templates", "empty_tokens"
MAX_ID = 2**31 - 1
MAX_SEGMENT_BYTES = 4096

_FIELD_TYPES: dict[str, tuple[type, ...]] = {
    "rule": (str,),
    "segments": (list, tuple),
    "ids": (list, tuple),
    "unknown_token": (int, type(None)),
    "unknown_byte": (int,),
    "special_tokens": (dict,),
    "definition": (str,),
}


class Encoder(Protocol):
    """A rule that turns bytes into ids."""

    def encode(self, data: bytes, special: bool, final: bool) -> tuple[Ids, int]:
        """The ids of the first bytes of `data`, and how many bytes those are.

        All of `data` if it is `final`; otherwise only a part that no further text can change.
        """


@dataclass(frozen=True, init=False, repr=False)
class ByteSegmentEncoding:
    """A vocabulary: a map from byte strings to token ids, with the rule that picks among them.

    Args:
        encoding: Pairs of a segment's bytes and its id.
        unknown_token: The id of a byte that no segment covers. With None, such a byte is an error.
        unknown_byte: What the unknown token decodes to.
        special_tokens: Ids by name, such as `{"<|end|>": 4095}`.
        rule: "longest" takes the longest match, and "first" the one that stands first in the table,
            as in lamp. "tiktoken" and "tokenizers" leave it to that library.
        definition: For "tiktoken", the pattern that splits the text. For "tokenizers", the text of
            a tokenizer.json.
        template: The ids that go before and after each text, such as a model's BOS token.

    Raises:
        ValueError: If the table or the rule is not valid.
    """

    encoding: tuple[tuple[bytes, int], ...]
    unknown_token: int | None
    unknown_byte: int
    rule: str
    definition: str
    template: tuple[tuple[int, ...], ...]
    _special: tuple[tuple[str, int], ...]

    def __init__(
        self,
        encoding: Iterable[tuple[bytes, int]],
        unknown_token: int | None = None,
        unknown_byte: int | bytes = b"?",
        *,
        special_tokens: Mapping[str, int] | None = None,
        rule: str = "longest",
        definition: str = "",
        template: Sequence[Sequence[int]] = ((), ()),
    ) -> None:
        if isinstance(unknown_byte, bytes):
            if len(unknown_byte) != 1:
                raise ValueError(f"unknown_byte must be one byte, not {unknown_byte!r}")
            unknown_byte = unknown_byte[0]
        special = ((name, operator.index(id_)) for name, id_ in (special_tokens or {}).items())
        self.__dict__.update(
            encoding=tuple((as_bytes(segment), operator.index(id_)) for segment, id_ in encoding),
            unknown_token=None if unknown_token is None else operator.index(unknown_token),
            unknown_byte=operator.index(unknown_byte),
            rule=rule,
            definition=definition,
            template=tuple(tuple(map(operator.index, ids)) for ids in template),
            _special=tuple(sorted(special, key=operator.itemgetter(1))),
        )
        _check_vocabulary(self)

    @classmethod
    def train(
        cls,
        corpus: Corpus,
        size: int = 4096,
        max_length: int = 16,
        *,
        special_tokens: Sequence[str] = (),
        rule: str = "longest",
        sample_bytes: int = 4 << 20,
        progress: Callable[[int, int], object] | None = None,
    ) -> ByteSegmentEncoding:
        """Learn a vocabulary from text. The same arguments give the same one.

        Args:
            corpus: Bytes, a string, an open binary file, or an iterable of texts.
            size: The most ids, with the special tokens.
            max_length: The most bytes in a segment.
            special_tokens: Their names. They get the last ids.
            rule: "longest", or "first" to train as lamp does.
            sample_bytes: Of a longer corpus, an even sample of this size is kept in memory.
            progress: Is called with the rounds done and the rounds in all.

        Returns:
            The vocabulary.
        """
        from . import training

        if not 1 <= max_length <= MAX_SEGMENT_BYTES:
            raise ValueError(f"max_length must be in 1..{MAX_SEGMENT_BYTES}, not {max_length}")
        segments = training.train(
            corpus, size, max_length, special_tokens, rule, sample_bytes, progress
        )
        special = {name: len(segments) + n for n, name in enumerate(special_tokens)}
        return ByteSegmentEncoding(
            zip(segments, range(len(segments)), strict=True),
            # With all 256 bytes nothing is unknown, and no id needs to be spent on it.
            unknown_token=ord("?") if rule == "longest" else len(segments) + len(special),
            special_tokens=special,
            rule=rule,
        )

    @property
    def special_tokens(self) -> Mapping[str, int]:
        """The special tokens' ids by name."""
        return MappingProxyType(dict(self._special))

    @cached_property
    def size(self) -> int:
        """One more than the highest id: the number of rows that an embedding needs."""
        return max(self._segments, default=-1) + 1

    def __len__(self) -> int:
        return self.size

    def __repr__(self) -> str:
        return f"<ByteSegmentEncoding of {self.size} ids, rule {self.rule!r}>"

    def __getstate__(self) -> dict[str, Any]:
        # Spawned loader workers get a pickle, and a compiled matcher has none.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def encode(self, data: Text, *, special: bool = True, template: bool = True) -> Ids:
        """Turn text into token ids.

        Args:
            data: Bytes, or a string, which stands for its UTF-8.
            special: With False, a special token's name is ordinary text, as a stranger's should be.
            template: With False, the ids that go before and after a text are left out.

        Returns:
            A numpy array of int64.

        Raises:
            ValueError: If no segment covers a byte, and there is no unknown token.
        """
        ids = self._encode(as_bytes(data), special, final=True)[0]
        return _between(ids, *self.template) if template else ids

    def encode_stream(
        self, corpus: Corpus, *, special: bool = True, template: bool = True
    ) -> Iterator[Ids]:
        """Encode a corpus of any size.

        Args:
            corpus: As for `train`.
            special, template: As for `encode`.

        Yields:
            The ids that `encode` gives for the whole corpus, a block at a time.
        """
        pending, (before, after) = b"", self.template if template else ((), ())
        for block in blocks_of(corpus, 1 << 18):
            pending += block
            ids, used = self._encode(pending, special, final=False)
            pending = pending[used:]
            yield _between(ids, before, ())
            before = ()
        yield _between(self._encode(pending, special, final=True)[0], before, after)

    def decode(self, ids: ArrayLike | Iterable[int]) -> bytes:
        """Turn token ids into text.

        Args:
            ids: A sequence, an array or a tensor.

        Returns:
            The text's bytes.

        Raises:
            ValueError: If an id is not in the vocabulary.
        """
        tokens: Any = ids.tolist() if hasattr(ids, "tolist") else ids
        try:
            return b"".join(map(self._segments.__getitem__, tokens))
        except KeyError as error:
            raise ValueError(f"{error} is not an id of this vocabulary of {self.size}") from None
        except TypeError:
            raise ValueError("decode takes one flat sequence of integer ids") from None

    def to_record(self) -> dict[str, Any]:
        """Turn the vocabulary into plain values.

        Returns:
            The record that a file stores.
        """
        return {
            "rule": self.rule,
            "segments": [segment for segment, _ in self.encoding],
            "ids": [id_ for _, id_ in self.encoding],
            "unknown_token": self.unknown_token,
            "unknown_byte": self.unknown_byte,
            "special_tokens": dict(self._special),
            "definition": self.definition,
            **({"template": list(map(list, self.template))} if any(self.template) else {}),
        }

    @classmethod
    def from_record(cls, record: object) -> ByteSegmentEncoding:
        """Make a vocabulary from plain values.

        Args:
            record: What `to_record` gave. It need not be trusted.

        Returns:
            The vocabulary.

        Raises:
            CorruptFile: If the record breaks a rule.
            UnsupportedVersion: If it needs a newer release.
        """
        rule = record.get("rule") if isinstance(record, dict) else None
        if isinstance(rule, str) and rule not in RULES:
            raise UnsupportedVersion(
                f"a vocabulary has the rule {rule[:40]!r}, and this reader knows only "
                f"{', '.join(RULES)}. Upgrade tensorstore-fmt."
            )
        try:
            checked = _check_record(record)
            return cls(
                zip(checked["segments"], checked["ids"], strict=True),
                checked["unknown_token"],
                checked["unknown_byte"],
                special_tokens=checked["special_tokens"],
                rule=checked["rule"],
                definition=checked["definition"],
                template=checked.get("template", ((), ())),
            )
        except ValueError as error:
            raise CorruptFile(f"a vocabulary is invalid: {error}") from None

    def _encode(self, data: bytes, special: bool, final: bool) -> tuple[Ids, int]:
        ids, used = self._encoder.encode(data, special, final)
        if self.unknown_token is None and ids.size and ids.min() <= UNCOVERED:
            raise ValueError(
                f"the text has the byte 0x{UNCOVERED - ids.min():02x}, for which this vocabulary "
                "has neither a segment nor an unknown token"
            )
        return ids, used

    def _byte_ids(self) -> list[int]:
        """The id that each of the 256 bytes has when it stands alone."""
        single = {part[0]: id_ for part, id_ in reversed(self.encoding) if len(part) == 1}
        unknown = self.unknown_token
        return [single.get(n, UNCOVERED - n if unknown is None else unknown) for n in range(256)]

    @cached_property
    def _segments(self) -> dict[int, bytes]:
        segments = {id_: segment for segment, id_ in self.encoding}
        segments.update((id_, name.encode()) for name, id_ in self._special)
        if self.unknown_token is not None:
            segments.setdefault(self.unknown_token, bytes([self.unknown_byte]))
        return segments

    @cached_property
    def _encoder(self) -> Encoder:
        from .encoders import LibraryEncoder, TableEncoder

        if self.rule in LIBRARY_RULES:
            return LibraryEncoder(self, self._byte_ids())
        return TableEncoder(self, self._byte_ids())


def _between(ids: Ids, before: Sequence[int], after: Sequence[int]) -> Ids:
    if not before and not after:
        return ids
    import numpy as np

    return np.concatenate([np.array(before, np.int64), ids, np.array(after, np.int64)])


def features_of(vocabulary: ByteSegmentEncoding) -> set[str]:
    """The format's features that a file with this vocabulary lists."""
    has_empty = vocabulary.rule == "tiktoken" and not all(part for part, _ in vocabulary.encoding)
    return {*[TEMPLATES] * any(vocabulary.template), *[EMPTY_TOKENS] * has_empty}


def _check_record(record: object) -> dict[str, Any]:
    """Raise ValueError unless a stored record has every field, each of its exact type."""
    if not isinstance(record, dict):
        raise ValueError("its record is not a map")
    for name, types in _FIELD_TYPES.items():
        if name not in record or type(record[name]) not in types:
            raise ValueError(f"the field {name!r} is missing or has the wrong type")
    if len(record["segments"]) != len(record["ids"]):
        raise ValueError(f"it has {len(record['segments'])} segments and {len(record['ids'])} ids")
    if not set(map(type, record["segments"])) <= {bytes}:
        raise ValueError("a segment is not a byte string")
    if not set(map(type, [*record["ids"], *record["special_tokens"].values()])) <= {int}:
        raise ValueError("an id is not an integer")
    template = record.get("template", [])
    is_nested = type(template) is list and all(type(ids) is list for ids in template)
    if not is_nested or any(type(id_) is not int for ids in template for id_ in ids):
        raise ValueError("its template is not a pair of lists of ids")
    return record


def _check_vocabulary(vocabulary: ByteSegmentEncoding) -> None:
    """Raise ValueError for a table that cannot encode and decode without doubt."""
    rule, special = vocabulary.rule, vocabulary.special_tokens
    if rule not in RULES:
        raise ValueError(f"the rule must be one of {', '.join(RULES)}, not {rule!r}")
    if bool(vocabulary.definition) != (rule in LIBRARY_RULES):
        verb = "takes no" if vocabulary.definition else "needs a"
        raise ValueError(f"the rule {rule!r} {verb} definition")
    if not 0 <= vocabulary.unknown_byte <= 255:
        raise ValueError(f"unknown_byte is {vocabulary.unknown_byte}, which is not in 0..255")
    if not all(isinstance(name, str) for name in special):
        raise ValueError("a special token is not a string")

    segments = [segment for segment, _ in vocabulary.encoding]
    # Whisper's ranks end in a token without bytes, which no text gives.
    checked = filter(None, segments) if rule == "tiktoken" else segments
    for length in map(len, [*checked, *map(str.encode, special)]):
        if not 1 <= length <= MAX_SEGMENT_BYTES:
            raise ValueError(f"a token has {length} bytes, and must have 1 to {MAX_SEGMENT_BYTES}")
    ids = [*(id_ for _, id_ in vocabulary.encoding), *special.values()]
    for id_ in (min(ids, default=0), max(ids, default=0), vocabulary.unknown_token or 0):
        if not 0 <= id_ <= MAX_ID:
            raise ValueError(f"the id {id_} is not in 0..{MAX_ID}")
    _check_distinct("id", ids)
    added = {id_ for part in vocabulary.template for id_ in part}
    if len(vocabulary.template) != 2 or (added and not added <= set(ids)):
        raise ValueError("its template is not a pair of lists of its own ids")
    # A tokenizer.json may add a token whose bytes its model also has; the library tells them apart.
    if rule != "tokenizers":
        _check_distinct("segment", segments)


def _check_distinct(what: str, values: Collection[Hashable]) -> None:
    if len(set(values)) != len(values):
        raise ValueError(f"the {what} {Counter(values).most_common(1)[0][0]!r:.60} is used twice")
