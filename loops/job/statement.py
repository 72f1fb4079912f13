"""What a script's `for` statement reads and assigns, from its bytecode.

Instructions are told apart by their names, so that one reading serves each version of Python.
"""

import dis
import re
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Names = frozenset[str]
Effects = tuple[Names, Names]
"""The variables outside it that a function reads, and those that it may assign."""

_ACCESS = re.compile(r"(LOAD|STORE|DELETE)_(?:FAST(?!_AND_CLEAR)|NAME|GLOBAL|DEREF)")
_NEVER_GOES_ON = re.compile(r"JUMP_(FOR|BACK)WARD.*|RETURN_(VALUE|CONST)|RAISE_VARARGS|RERAISE")
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})
_NONE: Names = frozenset()


@dataclass(frozen=True)
class Statement:
    """A `for` statement. A variable is live where it may be read before it is assigned again."""

    assigned: Names = _NONE
    """By its body, or by the functions that it calls."""
    named: Names = _NONE
    """What its body reads."""
    carried: Names = _NONE
    """Live where a round begins, for more than `print`."""
    used_after: Names = _NONE
    """Likewise where the statement ends."""
    read_after: Names = _NONE
    """Live there for any purpose."""
    assigned_before: Names = _NONE
    """By the earlier lines of its function."""
    parts: tuple[object, ...] = ()
    """Its body's instructions, in a form that the lines around it do not change."""


def statement_at(code: types.CodeType, offset: int, calls: Mapping[str, Effects]) -> Statement:
    """The loop over the result of the call at an offset. It is empty if the code has none."""
    flow = _Flow(code, calls)
    if (head := flow.loop_after(offset)) is None:
        return Statement()
    body, end = flow.body_of(head), flow.number_at[flow.instructions[head].argval]
    used, read = flow.live(prints=False), flow.live(prints=True)
    return Statement(
        _NONE.union(*(flow.assigns[number] for number in body)),
        _NONE.union(*(flow.reads[number] for number in body)),
        used[head + 1],
        used[end],
        read[end],
        _NONE.union(*flow.assigns[:head]),
        tuple(part for number in body for part in _parts_of(flow.instructions[number])),
    )


def effects_of(code: types.CodeType) -> Effects:
    flow, own = _Flow(code, {}), {*code.co_varnames, *code.co_cellvars}
    return flow.live(prints=False)[0] - own, _NONE.union(*flow.assigns) - own


def keeps_a_place(code: types.CodeType) -> bool:
    """Whether a generator function's next value may depend on how many it has given."""
    flow = _Flow(code, {})
    live, assigned = flow.live(prints=False), _NONE.union(*flow.assigns)
    kinds = [one.opname for one in flow.instructions]
    yields = [number for number, kind in enumerate(kinds) if kind == "YIELD_VALUE"]
    is_plain = len(yields) == 1 and "FOR_ITER" not in kinds and "SEND" not in kinds
    return not is_plain or bool(live[yields[0]] & assigned)


def _accesses(one: dis.Instruction) -> Iterable[tuple[str, str]]:
    """From Python 3.13 on, one instruction may stand for two."""
    names = one.argval if isinstance(one.argval, tuple) else (one.argval,)
    return zip(_ACCESS.findall(one.opname), names, strict=False)


def _parts_of(one: dis.Instruction) -> Iterator[object]:
    if accesses := list(_accesses(one)):
        yield from accesses
    elif one.opcode in _JUMPS:
        yield one.opname
    elif one.opname not in ("NOP", "PUSH_NULL", "LOAD_CLOSURE"):
        yield one.opname.replace("METHOD", "ATTR")
        yield one.argval


def _lies_in(inner: Any, outer: Any) -> bool:
    if None in (*inner, *outer):
        return False
    begins = (outer.lineno, outer.col_offset) <= (inner.lineno, inner.col_offset)
    ends = (inner.end_lineno, inner.end_col_offset) <= (outer.end_lineno, outer.end_col_offset)
    return bool(begins and ends)


class _Flow:
    """A code's instructions by number, with what each reads and assigns, and what may follow it.

    A `for` statement is taken to have at least one round, and a `with` block to hide no exception.
    """

    def __init__(self, code: types.CodeType, calls: Mapping[str, Effects]) -> None:
        bytecode: Any = dis.Bytecode(code)
        self.instructions: list[dis.Instruction] = []
        self.number_at: dict[int, int] = {}
        for one in bytecode:
            self.number_at[one.offset] = len(self.instructions)
            if one.opname == "KW_NAMES":  # Python 3.11 gives only the number of the constant.
                one = one._replace(argval=code.co_consts[one.arg])
            self.instructions += [one] * (one.opname != "EXTENDED_ARG")
        self._next = [self._after(number) for number in range(len(self.instructions))]
        for entry in bytecode.exception_entries:
            handler = self.number_at[entry.target]
            if self.instructions[handler + 1].opname != "WITH_EXCEPT_START":
                for offset in filter(self.number_at.__contains__, range(entry.start, entry.end)):
                    self._next[self.number_at[offset]].append(handler)
        self.reads: list[Names] = []
        self.assigns: list[Names] = []
        self._kills: list[Names] = []
        self._is_printed: list[bool] = []
        self._note_accesses(calls)

    def _after(self, number: int) -> list[int]:
        one, following = self.instructions[number], self.instructions[number + 1 : number + 2]
        found = [self.number_at[one.argval]] if one.opcode in _JUMPS else []
        if following and not _NEVER_GOES_ON.fullmatch(one.opname):
            found.append(number + 1 + (following[0].opname == "FOR_ITER"))
        return found

    def _note_accesses(self, calls: Mapping[str, Effects]) -> None:
        # From Python 3.12 on, a comprehension's own variables are among its function's.
        hidden: defaultdict[str, list[Any]] = defaultdict(list)
        is_printed = False
        for one in self.instructions:
            if one.opname == "LOAD_FAST_AND_CLEAR":
                hidden[one.argval].append(one.positions)
            reads, kills = set[str](), set[str]()
            for kind, name in _accesses(one):
                if not any(_lies_in(one.positions, where) for where in hidden[name]):
                    (reads if kind == "LOAD" and name not in kills else kills).add(name)
            effects = [calls[name] for name in reads if name in calls]
            if isinstance(one.argval, types.CodeType):
                effects.append(effects_of(one.argval))
            is_printed = "print" in reads or (is_printed and one.opname != "POP_TOP")
            self.reads.append(_NONE.union(reads, *(read for read, _ in effects)))
            self.assigns.append(_NONE.union(kills, *(assigned for _, assigned in effects)))
            self._kills.append(frozenset(kills))
            self._is_printed.append(is_printed)

    def live(self, *, prints: bool) -> list[Names]:
        """The variables that are live before each instruction."""
        found, has_grown = [_NONE] * len(self.instructions), True
        while has_grown:
            has_grown = False
            for number in reversed(range(len(found))):
                now = _NONE.union(*map(found.__getitem__, self._next[number])) - self._kills[number]
                if prints or not self._is_printed[number]:
                    now |= self.reads[number]
                has_grown |= len(now) > len(found[number])
                found[number] = now
        return found

    def loop_after(self, offset: int) -> int | None:
        """The iterator may pass through calls, as of `tqdm`, and through variables."""
        names, is_at_hand = set[str](), True
        for number, one in enumerate(self.instructions):
            if one.offset <= offset:
                continue
            if is_at_hand and one.opname == "GET_ITER":
                return number + 1 if self.instructions[number + 1].opname == "FOR_ITER" else None
            for kind, name in _accesses(one):
                if kind == "STORE" and is_at_hand:
                    names.add(name)
                is_at_hand = kind == "LOAD" and (is_at_hand or name in names)
            is_at_hand &= one.opname not in ("POP_TOP", "STORE_ATTR", "STORE_SUBSCR")
        return None

    def body_of(self, head: int) -> list[int]:
        """The instructions from which the loop can come to its next round."""
        before = defaultdict(list)
        for number, following in enumerate(self._next):
            for one in following:
                before[one].append(number)
        found, left = {head}, [head]
        while left:
            if (number := left.pop()) != head + 1:
                new = {one for one in before[number] if one > head} - found
                found |= new
                left += new
        return sorted(found - {head})
