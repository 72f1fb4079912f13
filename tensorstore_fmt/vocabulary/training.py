"""Choosing segments by what they save when the sample is really encoded with them.

Each round encodes the sample, drops the segments that save the least, and adds the pairs of
neighbours that occur the most. Counting n-grams instead would credit " the", "the" and "he " with
the same text. All arithmetic that decides is exact, so every machine learns the same table.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from .corpus import Corpus, sample_of
from .encoders import Matcher

if TYPE_CHECKING:
    from .encoding import Ids

_BYTES = [bytes([n]) for n in range(256)]
_LAMP_MAX_LENGTH = 7


def train(
    corpus: Corpus,
    size: int,
    max_length: int,
    special_tokens: Sequence[str],
    rule: str,
    sample_bytes: int,
    progress: Callable[[int, int], object] | None,
) -> list[bytes]:
    if rule not in ("longest", "first"):
        raise ValueError(f"the rules that can be trained are longest and first, not {rule!r}")
    if isinstance(special_tokens, str) or len(set(special_tokens)) != len(special_tokens):
        raise ValueError("special_tokens must be a list of distinct strings")
    if sample_bytes < 1:
        raise ValueError(f"sample_bytes must be positive, not {sample_bytes}")
    room = size - len(special_tokens)
    if rule == "longest" and room < len(_BYTES):
        raise ValueError(
            f"size must be at least {len(_BYTES) + len(special_tokens)}, to hold every byte and "
            f"special token, not {size}"
        )
    sample = sample_of(corpus, sample_bytes)
    if not sample:
        raise ValueError("the corpus is empty")
    # Segments never span a special token, so its text is not worth learning.
    for name in sorted(special_tokens, key=len, reverse=True):
        sample = sample.replace(name.encode(), b"")

    if rule == "first":
        return _frequent_ngrams(sample, room - 1, min(max_length, _LAMP_MAX_LENGTH))
    return _BYTES + _best_savers(sample, room - len(_BYTES), max_length, progress)


def _best_savers(
    sample: bytes, room: int, max_length: int, progress: Callable[[int, int], object] | None
) -> list[bytes]:
    learned: list[bytes] = []
    rounds = _rounds(room)
    for done, (keep, total) in enumerate(rounds, 1):
        table = _BYTES + learned
        matcher = Matcher(table)
        places = matcher.cut(sample)
        learned = _by_saving(table, places)[:keep]
        learned += _frequent_pairs(table, matcher.lengths, places, max_length, total - len(learned))
        if progress:
            progress(done, len(rounds))
    return sorted(learned, key=lambda segment: (len(segment), segment))


def _rounds(room: int) -> list[tuple[int, int]]:
    """For each round, how many segments may stay, and how many there are with the new ones."""
    rounds, count = [], 0
    while count < room:
        count, keep = min(room, count + max(32, count // 2)), count - count // 8
        rounds.append((keep, count))
    # Then ever fewer newcomers compete for the places. Dropping a segment changes what its
    # neighbours save, so the excess goes in steps.
    for share in (4, 6, 8, 12, 16, 32) if room else ():
        extra = max(16, room // share)
        rounds += [(room, room + extra), (room + extra // 2, room + extra // 2)]
    return [*rounds, (room, room)]


def _by_saving(table: Sequence[bytes], places: Ids) -> list[bytes]:
    """The learned segments that are in use, those that save the most tokens first."""
    known = set(table)
    uses = np.bincount(places, minlength=len(table)).tolist()
    # One use is discounted: the sample's own accidents do not come again in other text.
    savings = {
        segment: ((count - 1) * (_pieces_without(segment, known) - 1), count)
        for segment, count in zip(table[len(_BYTES) :], uses[len(_BYTES) :], strict=True)
        if count
    }
    return sorted(savings, key=savings.__getitem__, reverse=True)


def _pieces_without(segment: bytes, known: Collection[bytes]) -> int:
    """How many tokens a segment's text takes if the segment itself is dropped."""
    pieces, start, end = 0, 0, len(segment) - 1
    while start < len(segment):
        while segment[start:end] not in known:
            end -= 1
        pieces, start, end = pieces + 1, end, len(segment)
    return pieces


def _frequent_pairs(
    table: Sequence[bytes], lengths: Ids, places: Ids, max_length: int, wanted: int
) -> list[bytes]:
    if wanted <= 0:
        return []
    spans = lengths[places].astype(np.uint16)
    pairs = (places[:-1] * len(table) + places[1:])[spans[:-1] + spans[1:] <= max_length]
    pairs, counts = np.unique(pairs, return_counts=True)
    pairs, counts = pairs[counts > 1], counts[counts > 1]
    best = pairs[np.argsort(-counts, kind="stable")[:wanted]].tolist()
    # No pair is in the table already, or the longest match would have taken it whole.
    return list(dict.fromkeys(table[n // len(table)] + table[n % len(table)] for n in best))


def _frequent_ngrams(sample: bytes, room: int, max_length: int) -> list[bytes]:
    """lamp's table: the single bytes seen, then the most frequent alphanumeric n-grams."""
    singles = [bytes([byte]) for byte, _ in Counter(sample).most_common()]
    if room < len(singles):
        raise ValueError(f"size is too small for the {len(singles)} different bytes of the corpus")
    counts: Counter[bytes] = Counter()
    for word, count in Counter(re.findall(rb"[0-9A-Za-z]+", sample)).items():
        for length in range(2, max_length + 1):
            for start in range(len(word) - length + 1):
                counts[word[start : start + length]] += count
    return singles + [ngram for ngram, _ in counts.most_common(room - len(singles))]
