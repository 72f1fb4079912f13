"""A pickle as data. Its names stay names and its calls stay records, so nothing in it can run."""

import pickletools
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

from ..format import limits
from ..format.manifest import FormatViolation

_OLD_MODULES = {
    "__builtin__": "builtins",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "pathlib._local": "pathlib",
}
# About what a record takes in memory, and what is free for each byte of the pickle.
_CALL_BYTES, _FREE_BYTES = 256, 64


@dataclass(frozen=True)
class Global:
    """A class or a function, by its dotted name."""

    name: str


@dataclass(eq=False, slots=True)
class Call:
    """An object that the pickle would make, with all that it would then put into it."""

    target: Any
    arguments: Any = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    """What is appended or added. For a mapping, keys and values in turn."""


@dataclass(eq=False, slots=True)
class Persistent:
    """What stands for a value that lies outside the pickle."""

    key: Any


class Pickle(NamedTuple):
    value: Any
    persistent: list[Persistent]


# What an opcode does, where that is not its own name, and with what, if the pickle does not say.
_ACTIONS: dict[str, tuple[str, Any]] = {
    **dict.fromkeys(("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"), ("PUT", None)),
    **dict.fromkeys(("GET", "BINGET", "LONG_BINGET"), ("GET", None)),
    **dict.fromkeys(("BINUNICODE", "SHORT_BINUNICODE"), ("TEXT", None)),
    **dict.fromkeys(("PROTO", "FRAME", "READONLY_BUFFER"), ("PASS", None)),
    **dict.fromkeys(("APPENDS", "SETITEMS", "ADDITEMS"), ("ADD", None)),
    **dict.fromkeys(
        ("INST", "OBJ", "PERSID", "NEXT_BUFFER", "EXT1", "EXT2", "EXT4"), ("REFUSE", None)
    ),
    **{f"TUPLE{count}": ("TUPLE", count) for count in (1, 2, 3)},
    **{f"EMPTY_{n.upper()}": ("EMPTY", Global(f"builtins.{n}")) for n in ("dict", "list", "set")},
    **{n.upper(): ("FILLED", Global(f"builtins.{n}")) for n in ("dict", "list", "frozenset")},
    "NONE": ("PUSH", None),
    "NEWTRUE": ("PUSH", True),
    "NEWFALSE": ("PUSH", False),
    "EMPTY_TUPLE": ("PUSH", ()),
    "APPEND": ("ADD", 1),
    "SETITEM": ("ADD", 2),
    "REDUCE": ("CALL", 2),
    "NEWOBJ": ("CALL", 2),
    "NEWOBJ_EX": ("CALL", 3),
    "POP": ("POP", 1),
    "POP_MARK": ("POP", None),
    "GLOBAL": ("GLOBAL", None),
    "STACK_GLOBAL": ("GLOBAL", None),
}
# Most arguments are, or begin with, a number of so many bytes. pickletools reads the others.
_WIDTHS = {"uint1": 1, "uint2": 2, "uint4": 4, "unicodestring1": 1, "unicodestring4": 4}


def _row_of(opcode: pickletools.OpcodeInfo) -> tuple[str, Any, int, Any]:
    """Its action, its fixed argument, and the width or the reader of one that follows it."""
    if opcode.arg is None:
        return *_ACTIONS.get(opcode.name, (opcode.name, None)), 0, None
    action = _ACTIONS.get(opcode.name, ("PUSH", None))
    return *action, _WIDTHS.get(opcode.arg.name, 0), opcode.arg.reader


_OPCODES = {opcode.code.encode("latin-1"): _row_of(opcode) for opcode in pickletools.opcodes}
_NO_OPCODE = ("REFUSE", None, 0, None)


def parse(
    file: IO[bytes],
    name: str,
    keys_in_use: Container[str] | None = None,
    on_items: Callable[[Call], None] | None = None,
) -> Pickle:
    """Read one pickle of any protocol. Lists, dicts and sets are `Call`s too.

    This is one loop, with the most frequent opcodes first, since a tensor takes about 30 of them.

    Args:
        keys_in_use: What `memo_keys_in_use` gave. Other values are then not kept in the memo.
        on_items: Is called with each container that has been given items.
    """
    stack: list[Any] = []
    marks: list[int] = []
    persistent: list[Persistent] = []
    memo: dict[str, Any] = {}  # By text, since numbers can be chosen to collide.
    read, memoized, calls, calls_allowed = file.read, 0, 0, 0

    def take(count: int | None) -> list[Any]:
        """So many values from the top of the stack, or all down to the last mark."""
        start = marks.pop() if count is None else len(stack) - count
        if start < 0:
            raise ValueError("its stack runs empty")
        taken = stack[start:]
        del stack[start:]
        return taken

    def push(call: Call) -> None:
        nonlocal calls, calls_allowed
        stack.append(call)
        if (calls := calls + 1) > calls_allowed:
            calls_allowed = _calls_allowed(calls, file.tell(), name)

    with _malformed():
        while (code := read(1)) != b".":
            action, argument, width, read_argument = _OPCODES.get(code, _NO_OPCODE)
            if width:
                argument = int.from_bytes(read(width), "little")
            elif read_argument:
                argument = read_argument(file)
            if action == "PUT":
                key = str(memoized if argument is None else argument)
                memoized += 1
                if keys_in_use is None or key in keys_in_use:
                    memo[key] = stack[-1]
            elif action == "PUSH":
                stack.append(argument)
            elif action == "GET":
                stack.append(memo[str(argument)])
            elif action == "TUPLE":
                stack.append(tuple(take(argument)))
            elif action == "MARK":
                marks.append(len(stack))
            elif action == "TEXT":
                stack.append(str(read(argument), "utf-8", "surrogatepass"))
            elif action == "CALL":
                push(Call(*take(argument)[:2]))
            elif action == "BINPERSID":
                persistent.append(Persistent(stack.pop()))
                stack.append(persistent[-1])
            elif action == "EMPTY":
                push(Call(argument))
            elif action == "FILLED":
                push(Call(argument, items=take(None)))
            elif action == "ADD":
                items = take(argument)
                stack[-1].items += items
                if on_items is not None:
                    on_items(stack[-1])
            elif action == "BUILD":
                state = stack.pop()
                stack[-1].state = state
            elif action == "GLOBAL":
                stack.append(_global(*argument.split(" ", 1) if argument else take(2)))
            elif action == "POP":
                take(argument)
            elif action == "DUP":
                stack.append(stack[-1])
            elif action != "PASS":
                raise ValueError(
                    f"it uses {code!r}, which torch.save never writes" if code else "it has no end"
                )
        return Pickle(stack.pop(), persistent)


def memo_keys_in_use(file: IO[bytes]) -> set[str]:
    """The keys of the values that a pickle names again."""
    without_tell: Any = SimpleNamespace(read=file.read, readline=file.readline)  # It is slow.
    with _malformed():
        opcodes = pickletools.genops(without_tell)
        return {str(key) for opcode, key, _ in opcodes if opcode.name.endswith("GET")}


@contextmanager
def _malformed() -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        LookupError,
        AttributeError,
        TypeError,
        OverflowError,
        MemoryError,
    ) as error:
        raise FormatViolation(f"its pickle is malformed or cut short ({error!s:.100})") from None


def _calls_allowed(calls: int, position: int, name: str) -> int:
    """How many records the bytes up to `position` allow. It raises if `calls` are too many."""
    allowed, free = limits.current(), position * _FREE_BYTES
    allowed.check(
        "parsed_bytes", calls * _CALL_BYTES - free, f"The memory for the pickle in {name}"
    )
    return (allowed.parsed_bytes + free) // _CALL_BYTES


def _global(module: object, attribute: object) -> Global:
    if type(module) is not str or type(attribute) is not str:
        raise ValueError("a name is not text")
    return Global(f"{_OLD_MODULES.get(module, module)}.{attribute}")
