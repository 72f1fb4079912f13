"""A pickle as data. Its names stay names and its calls stay records, so nothing in it can run."""

import pickletools
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from ..format import limits
from ..format.manifest import FormatViolation

_OLD_MODULES = {
    "__builtin__": "builtins",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "pathlib._local": "pathlib",
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_EMPTY = {"EMPTY_DICT": "dict", "EMPTY_LIST": "list", "EMPTY_SET": "set"}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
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


@dataclass(frozen=True, eq=False)
class Persistent:
    """What stands for a value that lies outside the pickle."""

    key: Any


class Pickle(NamedTuple):
    value: Any
    persistent: list[Persistent]


def parse(file: IO[bytes], name: str) -> Pickle:
    """Read one pickle of any protocol. Lists, dicts and sets are `Call`s too."""
    machine, allowed = _Machine(), limits.current()
    try:
        for opcode, argument, position in pickletools.genops(file):
            if opcode.name == "STOP":
                break
            machine.step(opcode, argument)
            excess = machine.calls * _CALL_BYTES - (position or 0) * _FREE_BYTES
            if excess > allowed.parsed_bytes:
                allowed.check("parsed_bytes", excess, f"The memory for the pickle in {name}")
        return Pickle(machine.stack.pop(), machine.persistent)
    except (
        ValueError,
        LookupError,
        AttributeError,
        TypeError,
        OverflowError,
        MemoryError,
    ) as error:
        raise FormatViolation(f"its pickle is malformed or cut short ({error!s:.100})") from None


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.persistent: list[Persistent] = []
        self.calls = 0
        self._marks: list[int] = []
        self._memo: dict[str, Any] = {}  # By text, since numbers can be chosen to collide.

    def step(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        stack, name = self.stack, opcode.name
        if name.endswith("PUT") or name == "MEMOIZE":
            self._memo[str(len(self._memo) if argument is None else argument)] = stack[-1]
        elif name.endswith("GET"):
            stack.append(self._memo[str(argument)])
        elif name == "MARK":
            self._marks.append(len(stack))
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in _EMPTY:
            self._call(Global(f"builtins.{_EMPTY[name]}"))
        elif name in _TUPLES or name == "TUPLE":
            stack.append(tuple(self._take(_TUPLES.get(name))))
        elif name in ("LIST", "DICT", "FROZENSET"):
            items = self._take(None)
            self._call(Global(f"builtins.{name.lower()}")).items = items
        elif name in ("APPEND", "SETITEM", "APPENDS", "SETITEMS", "ADDITEMS"):
            items = self._take({"APPEND": 1, "SETITEM": 2}.get(name))
            stack[-1].items += items
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            module, attribute = argument.split(" ", 1) if argument else self._take(2)
            if type(module) is not str or type(attribute) is not str:
                raise ValueError("a name is not text")
            stack.append(Global(f"{_OLD_MODULES.get(module, module)}.{attribute}"))
        elif name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            self._call(*self._take(len(opcode.stack_before))[:2])
        elif name == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif name == "BINPERSID":
            self.persistent.append(Persistent(stack.pop()))
            stack.append(self.persistent[-1])
        elif name in ("POP", "POP_MARK"):
            self._take(1 if name == "POP" else None)
        elif name == "DUP":
            stack.append(stack[-1])
        elif name in ("INST", "OBJ", "PERSID", "NEXT_BUFFER") or name.startswith("EXT"):
            raise ValueError(f"it uses {name}, which torch.save never writes")
        elif name not in ("PROTO", "FRAME", "READONLY_BUFFER"):
            stack.append(argument)  # A number, a string or bytes.

    def _call(self, target: Any, arguments: Any = ()) -> Call:
        self.calls += 1
        self.stack.append(call := Call(target, arguments))
        return call

    def _take(self, count: int | None) -> list[Any]:
        """So many values from the top of the stack, or all down to the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise ValueError("its stack runs empty")
        taken, self.stack[start:] = self.stack[start:], []
        return taken
