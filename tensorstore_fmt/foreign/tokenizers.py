"""Hugging Face's tokenizer.json, where it is a byte-level BPE."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

from ..errors import CorruptFile, MissingExtra, UnsupportedValue, some
from ..format.manifest import FormatViolation
from ..vocabulary import ByteSegmentEncoding
from .document import Converter, Document, Input, Target, kind_of, notify

# A byte-level vocabulary spells each byte as a visible character: itself where Latin-1 has one,
# and otherwise the next free one from U+0100.
_HIDDEN = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_SPELLING = {byte: 0x100 + n for n, byte in enumerate(_HIDDEN)}
_READING = {chr(_SPELLING.get(byte, byte)): byte for byte in range(256)}

_BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}


def _read_json(source: Input) -> Document:
    return document_of("tokenizers", from_tokenizer_json(source.json))


def document_of(kind: str, vocabulary: ByteSegmentEncoding) -> Document:
    def check() -> None:
        """Where the library is installed, its objections come now and not at the first use."""
        with suppress(MissingExtra, ValueError):
            vocabulary.encode("a")

    return Document(kind, vocabulary, check=check)


def lacks(leaf: object) -> str | None:
    return None if isinstance(leaf, ByteSegmentEncoding) else kind_of(leaf)


def _write_json(document: Document, target: Target) -> None:
    target.write_bytes(_to_tokenizer_json(document.tree))


def from_tokenizer_json(content: dict[str, Any]) -> ByteSegmentEncoding:
    try:
        _check_byte_level(content)
        model, added = content["model"], content.get("added_tokens") or []
        table = {id_: _read(token) for token, id_ in model["vocab"].items()}
        # An added token such as "é" has the id of the byte that is spelled so, which stays a byte.
        added = [
            t for t in added if not (t["content"] in _READING and t["content"] in model["vocab"])
        ]
        special = {token["content"]: token["id"] for token in added if token.get("special")}
        table.update((token["id"], token["content"].encode()) for token in added)
        for id_ in special.values():
            table.pop(id_, None)
        vocabulary = ByteSegmentEncoding(
            [(table[id_], id_) for id_ in sorted(table)],
            model["vocab"].get(model.get("unk_token")),
            special_tokens=special,
            rule="tokenizers",
            # One spelling, so that files that differ only in layout give equal vocabularies.
            definition=_dump(content).decode(),
            template=_template(content.get("post_processor")),
        )
        if changes := _text_changes(content):
            notify(f"this tokenizer changes text ({some(changes)}), so decoding may differ from it")
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise FormatViolation(f"a field is missing or malformed ({error!r:.200})") from None
    return vocabulary


def _template(step: dict[str, Any] | None) -> tuple[list[int], list[int]]:
    """The ids that a post-processor puts before and after one text."""
    before: list[int] = []
    after: list[int] = []
    if step and step["type"] == "Sequence":
        for first, last in map(_template, step["processors"]):
            before, after = first + before, after + last
    elif step and step["type"] in ("RobertaProcessing", "BertProcessing"):
        before, after = [step["cls"][1]], [step["sep"][1]]
    elif step and step["type"] == "TemplateProcessing":
        side = before
        for piece in step["single"]:
            if "Sequence" in piece:
                side = after
            else:
                side += step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
    return before, after


def _post_processor(vocabulary: ByteSegmentEncoding, names: dict[int, str]) -> Any:
    if not any(vocabulary.template):
        return None
    sides = dict(zip(("before", "after"), vocabulary.template, strict=True))
    before, after = ({"SpecialToken": {"id": side, "type_id": 0}} for side in sides)
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [before, first, after],
        "pair": [before, first, after, before, second, after],
        "special_tokens": {
            side: {"id": side, "ids": ids, "tokens": [names[id_] for id_ in ids]}
            for side, ids in sides.items()
        },
    }


def _to_tokenizer_json(vocabulary: ByteSegmentEncoding) -> bytes:
    """A tokenizer.json with which `tokenizers` gives the vocabulary's own ids."""
    if vocabulary.rule == "tokenizers":
        return vocabulary.definition.encode()
    tokens = {_spell(segment): id_ for segment, id_ in vocabulary.encoding}
    if vocabulary.rule == "tiktoken":
        steps, merges = (
            [_split(_for_oniguruma(vocabulary.definition)), _BYTE_LEVEL],
            _merges(tokens),
        )
    else:
        # The split does all the matching, and the model only looks each piece up.
        steps, merges = [_BYTE_LEVEL, _split(_table_pattern(list(tokens), vocabulary.rule))], []
    special = vocabulary.special_tokens
    if clashes := sorted(special.keys() & tokens.keys()):
        raise UnsupportedValue(f"special tokens are spelled like segments: {some(clashes)}")
    tokens.update(special)
    unknown, names = None, {id_: token for token, id_ in tokens.items()}
    if vocabulary.unknown_token is not None:
        unknown = names.get(vocabulary.unknown_token, "<| unknown |>")
        tokens[unknown] = vocabulary.unknown_token
        if vocabulary.unknown_token not in names and vocabulary.unknown_byte != ord("?"):
            notify(f"the unknown token decodes to {unknown} there, and not to its own byte")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    model = {"type": "BPE", "vocab": tokens, "merges": merges, "unk_token": unknown}
    return _dump(
        {
            "version": "1.0",
            "added_tokens": [
                {"id": id_, "content": name, "special": True, **flags}
                for name, id_ in special.items()
            ],
            "normalizer": None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "post_processor": _post_processor(vocabulary, names),
            "decoder": _BYTE_LEVEL,
            "model": {**model, "ignore_merges": True},
        }
    )


def merges_by_rank(vocabulary: ByteSegmentEncoding) -> bool:
    """Whether the vocabulary merges pairs in the order of their ids, as tiktoken does."""
    if vocabulary.rule != "tokenizers":
        return vocabulary.rule == "tiktoken"
    try:
        content = json.loads(vocabulary.definition)
        model = content["model"]
        pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
        ids = [model["vocab"]["".join(pair)] for pair in pairs]
        return bool(ids) and all(a <= b for a, b in pairwise(ids)) and not _text_changes(content)
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError):
        raise CorruptFile("the vocabulary's definition is not a valid tokenizer.json") from None


def _check_byte_level(content: dict[str, Any]) -> None:
    model = content["model"]
    kind = model.get("type", "BPE" if "merges" in model else "unnamed")
    byte_level = any(step["type"] == "ByteLevel" for step in _steps(content.get("pre_tokenizer")))
    marks = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if kind != "BPE":
        found = f"has a model of the type {kind!r:.40}"
    elif marks:
        found = f"marks parts of words with {marks!r:.40}"
    elif not byte_level:
        found = "has no ByteLevel pre-tokenizer"
    else:
        return
    raise UnsupportedValue(f"This tokenizer {found}. Only a byte-level BPE can be imported.")


def _steps(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if step:
        yield step
        for inner in step.get("pretokenizers", ()):
            yield from _steps(inner)


def _text_changes(content: dict[str, Any]) -> list[str]:
    changes = []
    normalizer = content.get("normalizer")
    if normalizer and normalizer.get("normalizers") != []:
        changes.append(f"a normalizer, {normalizer['type']}")
    for step in _steps(content.get("pre_tokenizer")):
        if step.get("add_prefix_space"):
            changes.append("a space in front")
        if step["type"].startswith(("Whitespace", "Bert")) or step.get("behavior") == "Removed":
            changes.append(f"what {step['type']} removes")
    for token in content.get("added_tokens") or []:
        if token.get("lstrip") or token.get("rstrip"):
            changes.append(f"spaces next to {token['content']}")
    return changes


def _spell(segment: bytes) -> str:
    return segment.decode("latin-1").translate(_SPELLING)


def _read(token: str) -> bytes:
    try:
        return bytes(map(_READING.__getitem__, token))
    except KeyError:  # The library's decoder also takes such a token as plain text.
        return token.encode()


def _merges(tokens: dict[str, int]) -> list[list[str]]:
    """Every pair that makes a token, in the order of that token's rank."""
    return [
        [token[:cut], token[cut:]]
        for token in sorted(tokens, key=tokens.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in tokens and token[cut:] in tokens
    ]


def _table_pattern(tokens: list[str], rule: str) -> str:
    """A regular expression whose first match is the token that the rule takes."""
    if rule == "longest":
        tokens = sorted(tokens, key=len, reverse=True)
    tails: dict[str, list[str]] = {}
    for token in tokens:
        tails.setdefault(token[0], []).append(re.escape(token[1:]))
    groups = [f"{re.escape(head)}(?:{'|'.join(rest)})" for head, rest in tails.items()]
    return "|".join([*groups, "."])


def _for_oniguruma(pattern: str) -> str:
    """There `{1,3}+` repeats the group instead of holding it, and `$` ends any line."""
    same = {"$": r"\z"}
    syntax = r"\\[pP]\{\w+\}|\\.|\[(?:\\.|[^\]\\])*\]|(\{\d+(?:,\d*)?\})\+|\$"
    return re.sub(syntax, lambda match: match[1] or same.get(match[0], match[0]), pattern)


def _split(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _dump(content: dict[str, Any]) -> bytes:
    return json.dumps(content, sort_keys=True, ensure_ascii=False, separators=(",", ":")).encode()


TOKENIZER_JSON = Converter(_read_json, _write_json, lacks)
