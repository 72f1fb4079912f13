"""tiktoken's files, which have a line for each segment, with its bytes in base64 and its rank."""

import base64
import hashlib
import re
from collections.abc import Iterable

from ..errors import UnsupportedValue
from ..format.manifest import FormatViolation
from ..vocabulary import ByteSegmentEncoding
from .document import Converter, Document, Input, Target, notify
from .streams import read_all
from .tokenizers import document_of, lacks, merges_by_rank

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"

# How each family of OpenAI's encodings splits text. A file of ranks does not say.
PATTERNS = {
    "gpt2": r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s",
    "cl100k": (
        rf"{_CONTRACTION}|{_LEAD}+\p{{L}}++|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]++[\r\n]*+"
        r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
    ),
    "o200k": (
        rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
        r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
}

# The published files, by the SHA-256 that tiktoken expects of each: pattern and special tokens.
_END = "<|endoftext|>"
PUBLISHED = {
    "306cd27f03c1a714eca7108e03d66b7dc042abe8c258b44c199a7ed9838dd930": ("gpt2", {_END: 50256}),
    "94b5ca7dff4d00767bc256fdd1b27e5b17361d7b8a5f968547f9f23eb70d2069": ("gpt2", {_END: 50256}),
    "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7": (
        "cl100k",
        {
            _END: 100257,
            "<|fim_prefix|>": 100258,
            "<|fim_middle|>": 100259,
            "<|fim_suffix|>": 100260,
            "<|endofprompt|>": 100276,
        },
    ),
    "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d": (
        "o200k",
        {_END: 199999, "<|endofprompt|>": 200018},
    ),
}


def _read_ranks(source: Input) -> Document:
    text = read_all(source.reader).decode("utf-8-sig", "replace")
    vocabulary = _from_ranks(_parse(text), source.pattern)
    return document_of("tiktoken", vocabulary)


def _write_ranks(document: Document, target: Target) -> None:
    target.write_bytes(_to_ranks(document.tree))


def _parse(text: str) -> list[tuple[bytes, int]]:
    ranks = []
    for number, line in enumerate(text.splitlines(), 1):
        if line.strip():
            try:
                segment, rank = line.split()
                data = b"" if segment == "=" else base64.b64decode(segment, validate=True)
                ranks.append((data, int(rank)))
            except ValueError:
                raise FormatViolation(
                    f"line {number} is not base64 and a rank: {line!r:.60}"
                ) from None
    return sorted(ranks, key=lambda entry: entry[1])


def _from_ranks(ranks: list[tuple[bytes, int]], pattern: str) -> ByteSegmentEncoding:
    """`pattern` is a key of PATTERNS or a regular expression; empty if the file is published."""
    published, special = PUBLISHED.get(hashlib.sha256(_lines(ranks)).hexdigest(), ("", {}))
    pattern = pattern or published
    if not pattern:
        raise UnsupportedValue(
            "A tiktoken file does not say how text is split, and this is not one of OpenAI's. "
            f"Convert it with --pattern: {', '.join(PATTERNS)} or a regular expression."
        )
    if pattern not in PATTERNS and re.fullmatch(r"[\w-]+", pattern):
        raise UnsupportedValue(
            f"The pattern {pattern!r} is not {', '.join(PATTERNS)} or a regular expression."
        )
    try:
        return ByteSegmentEncoding(
            ranks,
            special_tokens=special,
            rule="tiktoken",
            definition=PATTERNS.get(pattern, pattern),
        )
    except ValueError as error:
        raise FormatViolation(str(error)) from None


def _to_ranks(vocabulary: ByteSegmentEncoding) -> bytes:
    same_ids = merges_by_rank(vocabulary)
    if len(dict(vocabulary.encoding)) != len(vocabulary.encoding):
        raise UnsupportedValue("two ids have the same bytes, which a tiktoken file cannot hold")
    if not same_ids:
        notify(
            "tiktoken merges by rank, which is not this vocabulary's rule: ids decode the same, "
            "but a text will be cut differently. A tokenizer.json keeps the rule."
        )
    if vocabulary.rule == "tiktoken":
        names = {pattern: name for name, pattern in PATTERNS.items()}
        pattern = names.get(vocabulary.definition, vocabulary.definition)
        notify(f"a tiktoken file does not hold the pattern, which is {pattern}")
    elif same_ids:
        notify("a tiktoken file does not hold the pattern that splits the text")
    if any(vocabulary.template):
        notify(f"a tiktoken file does not hold the ids around a text: {vocabulary.template}")
    has_all_bytes = sum(len(segment) == 1 for segment, _ in vocabulary.encoding) == 256
    if vocabulary.unknown_token is not None and not has_all_bytes:
        notify(f"a tiktoken file does not hold the unknown token, {vocabulary.unknown_token}")
    if special := vocabulary.special_tokens:
        notify(f"a tiktoken file does not hold the special tokens: {dict(special)!r:.400}")
    return _lines(sorted(vocabulary.encoding, key=lambda entry: entry[1]))


def _lines(ranks: Iterable[tuple[bytes, int]]) -> bytes:
    return b"".join(b"%s %d\n" % (base64.b64encode(part) or b"=", rank) for part, rank in ranks)


TIKTOKEN = Converter(_read_ranks, _write_ranks, lacks)
