"""The steps whose data a run leaves out. Snapshots record them, so that each start agrees."""

import operator
from bisect import bisect_right
from collections.abc import Iterable

from loops.errors import notify
from tensorstore_fmt.internal import some

Spans = list[tuple[int, int]]
"""Each span's first and last step, in rising order and apart from each other."""


class SkippedSteps:
    """Those that this start was given, and those that its snapshots had recorded."""

    def __init__(self, given: Iterable[int | range]) -> None:
        try:
            items = [given] if isinstance(given, range) else list(given)
            spans = [span for item in items for span in _spans(item)]
        except TypeError:
            raise TypeError(
                f"skip_steps is {given!r:.60}; give a range, or a list of steps and ranges."
            ) from None
        if any(first < 1 for first, _ in spans):
            raise ValueError("skip_steps counts steps from 1, as the run's log does.")
        self._spans = _merged(spans)

    def __contains__(self, step: int) -> bool:
        before = bisect_right(self._spans, step, key=lambda span: span[0])
        return before > 0 and step <= self._spans[before - 1][1]

    def add(self, first: int, last: int) -> None:
        self._spans = _merged([*self._spans, (first, last)])

    def state_dict(self) -> list[list[int]]:
        return [list(span) for span in self._spans]

    def resume(self, recorded: Iterable[list[int]], step: int) -> list[str]:
        """Take on the record of the snapshot of `step`. Gives a notice of any new steps to skip."""
        known = _merged((first, last) for first, last in recorded)
        new = _without(self._spans, known)
        past, coming = _without(new, [(step + 1, 1 << 62)]), _without(new, [(0, step)])
        self._spans = _merged([*known, *coming])
        if past:
            notify(
                f"skip_steps has steps that were trained on already: {in_words(past)}. To leave "
                "them out, go back before them with `tsf rewind` or Snapshots(start_from=...)."
            )
        return [f"Resuming without the data of these steps: {in_words(coming)}."] * bool(coming)


def _spans(item: int | range) -> Spans:
    if isinstance(item, range) and item.step == 1:
        return [(item[0], item[-1])] if item else []
    steps = item if isinstance(item, range) else [operator.index(item)]
    return [(step, step) for step in steps]


def _merged(spans: Iterable[tuple[int, int]]) -> Spans:
    merged: Spans = []
    for first, last in sorted(spans):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(merged[-1][1], last)
        else:
            merged.append((first, last))
    return merged


def _without(spans: Spans, others: Spans) -> Spans:
    left = []
    for first, last in spans:
        start = bisect_right(others, first - 1, key=lambda span: span[1])
        for begin, end in others[start : bisect_right(others, last, key=lambda span: span[0])]:
            left += [(first, begin - 1)] * (first < begin)
            first = end + 1
        left += [(first, last)] * (first <= last)
    return left


def in_words(spans: Spans) -> str:
    return some([f"{first} to {last}" if first < last else str(last) for first, last in spans])
