"""The values that the pickle in a torch.save file stands for, as a lazy tree.

Tensors and harmless types of Python's and numpy's are made here from the pickle's data. Any other
object becomes an `Unreadable`.
"""

import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, Protocol

import numpy as np

from ..errors import LimitExceeded, UnsupportedValue, some
from ..format import limits
from ..format.decoding import DEVICE, check_sparse_parts
from ..format.descriptors import ScalarType
from ..format.manifest import FormatViolation, decode_dims, require
from ..format.tensors import LazyTensor
from ..format.tree import Object, Sparse, TorchValue, Unreadable, problem_with_keys, show
from .document import as_lazy
from .pickles import Call, Global, Persistent

_QUANTIZED = {"qint8": ScalarType.int8, "quint8": ScalarType.uint8, "qint32": ScalarType.int32}
_CONSTANT = re.compile(r"torch\.(qu?int[0-9x]+|per_(tensor|channel)_[a-z_]+)")
_NUMPY_DTYPE = re.compile(r"[biufcUSO][0-9]{1,9}")
_PLAIN = frozenset({str, int, float, bool, bytes, type(None)})
SPARE_VALUES = 100_000
"""How many values a file may stand for, beyond those that its size accounts for."""
_TRUST = (
    "which only running the file's code could make. If you trust the file, load it yourself with "
    "torch.load(path, weights_only=False), and pass its tensors and plain values to tsf.save"
)


class Storage(Protocol):
    """The bytes that a persistent key stands for."""

    dtype: str

    def view(
        self, data_type: ScalarType, offset: int, dims: Any, strides: Any, bits: dict[str, bool]
    ) -> LazyTensor: ...


class Interpreter:
    """Gives the value of each of a pickle's records once, however often the pickle names it."""

    def __init__(
        self,
        storage: Callable[[Persistent], Storage | Unreadable],
        size: int,
        name: str,
        spare: int = SPARE_VALUES,
        makers: Mapping[str, Callable[["Interpreter", Call], Any]] | None = None,
    ) -> None:
        """`makers` has further classes by their dotted names, each with what makes its value."""
        self._makers = {**_MAKERS, **makers} if makers else _MAKERS
        self.attributes: list[str] = []
        """Those of tensors, which are left out."""
        self.losses: dict[str, None] = {}
        """Notes on what else the tree lacks."""
        self._storage, self._name = storage, name
        self._limits = limits.current()
        self._allowed = min(4 * size + spare, self._limits.manifest_bytes)
        self._count = self._depth = self._deepest = 0
        self._done: dict[int, tuple[Any, int, int]] = {}

    def tree(self, record: Any) -> Any:
        try:
            return self.value(record)
        except RecursionError:
            raise LimitExceeded(f"{self._name} nests beyond Python's recursion limit.") from None
        except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
            raise FormatViolation(f"a value in its pickle is malformed ({error!s:.100})") from None

    def value(self, record: Any) -> Any:
        """What can stand in a tree."""
        if type(record) in _PLAIN:
            self._count += 1
            return record
        found = self._part(record)
        if hasattr(found, "view") and not isinstance(found, np.generic):
            return Unreadable("it is a storage, and no tensor")
        return Unreadable("it is a numpy dtype") if isinstance(found, np.dtype) else found

    def _part(self, record: Any) -> Any:
        self._count += 1
        if type(record) is Global:
            return _constant(record.name)
        if type(record) is Persistent:
            return self._storage(record)
        if type(record) not in (tuple, Call):
            return (
                Object("builtins.bytearray", bytes(record)) if type(record) is bytearray else record
            )
        if id(record) in self._done:
            found, count, height = self._done[id(record)]
            self._count += count
            self._reach(self._depth + height)
        else:
            before, deepest = self._count, self._deepest
            self._deepest = self._depth = self._depth + 1
            self._reach(self._depth)
            found = tuple(map(self.value, record)) if type(record) is tuple else self._call(record)
            self._depth -= 1
            if type(found) is LazyTensor:
                self._count = before
            self._done[id(record)] = found, self._count - before, self._deepest - self._depth
            self._deepest = max(deepest, self._deepest)
        if self._count > self._allowed:
            raise LimitExceeded(f"{self._name} repeats its values far beyond its size.")
        return found

    def _reach(self, depth: int) -> None:
        self._deepest = max(self._deepest, depth)
        if depth > self._limits.depth:
            self._limits.check("depth", depth, f"The depth of the tree in {self._name}")

    def _call(self, call: Call) -> Any:
        target = call.target
        if type(target) is Persistent and target.key[0] == "module":
            target = target.key[1]  # Old files keep a module's class with its source.
        name = target.name if type(target) is Global else "an object's result"
        if name in ("copyreg._reconstructor", "copy_reg._reconstructor"):
            name = call.arguments[0].name
        elif (make := self._makers.get(name)) is not None:
            try:
                return make(self, call)
            except UnsupportedValue as error:
                return Unreadable(str(error))
        return Unreadable(f"it needs {show([name])}, {_TRUST}")

    def arguments(self, call: Call) -> list[Any]:
        found = list(map(self._part, call.arguments))
        for argument in found:
            if type(argument) is Unreadable:
                raise UnsupportedValue(argument.reason)
        return found

    def items(self, call: Call) -> list[Any]:
        """Those that it is made with, and those that it gets afterwards."""
        given = self.arguments(call)[:1]
        require(not given or type(given[0]) in (list, tuple), "a container is made of no list")
        return [*(given[0] if given else ()), *map(self.value, call.items)]

    def pairs(self, call: Call, given: Any = ()) -> dict[Any, Any]:
        found = list(map(self.value, call.items))
        pairs = list(given.items() if isinstance(given, dict) else given)
        pairs += zip(found[::2], found[1::2], strict=True)
        _check_keys([key for key, _ in pairs], dict)
        return dict(pairs)

    def members(self, call: Call) -> set[Any]:
        _check_keys(items := self.items(call), set)
        return set(items)

    def ordered(self, call: Call) -> Any:
        mapping: Any = OrderedDict(self.pairs(call, *self.arguments(call)))
        state = {} if call.state is None else self.value(call.state)
        if "_metadata" in state:
            mapping._metadata = state["_metadata"]
        if others := [show([name]) for name in state if name != "_metadata"]:
            self.losses[f"an OrderedDict's attributes are left out: {some(others)}"] = None
        return mapping

    def attribute_dict(self, call: Call) -> dict[Any, Any]:
        self.losses["Lightning's AttributeDict becomes a dict"] = None
        return self.pairs(call)

    def numpy_dtype(self, call: Call) -> Any:
        code, order = self.value(call.arguments[0]), call.state[1]
        if not _NUMPY_DTYPE.fullmatch(code) or order not in ("<", ">", "|"):
            raise UnsupportedValue(f"it has the numpy dtype {code!r:.40}")
        return np.dtype(object if code[0] == "O" else order + code)

    def numpy_array(self, call: Call) -> Any:
        if call.state is None:
            data, dtype, shape, order = self.arguments(call)
        else:
            shape, dtype, is_fortran, data = self.arguments(Call(None, call.state[1:]))
            order = "F" if is_fortran else "C"
        if not dtype.hasobject:
            flat = np.frombuffer(_as_bytes(data), dtype)
        elif all(type(item) is str for item in data):
            flat, order = np.array(data, object), "C"
        else:
            raise UnsupportedValue("it is an array of Python objects")
        return as_lazy(flat.reshape(shape, order=order))

    def numpy_scalar(self, call: Call) -> Any:
        dtype, data = self.arguments(call)
        if dtype.kind in "US":
            return as_lazy(np.frombuffer(_as_bytes(data), dtype)[0] if data else dtype.type())
        as_lazy(scalar := np.frombuffer(_as_bytes(data), dtype)[0])  # It refuses a long double.
        return scalar

    def tensor(self, call: Call) -> Any:
        key, offset, dims, strides, *rest = call.arguments
        requires_grad, _, *rest = rest or (False, None)  # torch always leaves the hooks empty.
        # `view` checks the numbers, so their tuples need no interpreting.
        dims, strides = (one if type(one) is tuple else self.value(one) for one in (dims, strides))
        storage, *rest = self.arguments(Call(None, (key, *rest)))
        name = storage.dtype
        if call.target.name.endswith("v3"):
            dtype = rest.pop(0)
            name = dtype.value.name if type(dtype) is TorchValue else str(dtype.parts)
        if name not in ScalarType.__members__:
            raise UnsupportedValue(f"the format has no dtype {name:.40}")
        found = storage.view(ScalarType[name], offset, dims, strides, rest[0] if rest else {})
        return _with_grad(found, "tensor", requires_grad)

    def parameter(self, call: Call) -> Any:
        tensor, requires_grad = self.arguments(Call(None, call.arguments[:2]))
        self._note_attributes(call.arguments[3:])
        return _with_grad(tensor, "parameter", requires_grad)

    def tensor_with_state(self, call: Call) -> Any:
        function, kind, arguments, state = call.arguments
        if kind.name != "torch.Tensor":
            raise UnsupportedValue(f"it is a {show([kind.name])}, {_TRUST}")
        self._note_attributes([state])
        return self._call(Call(function, arguments))

    def _note_attributes(self, states: Any) -> None:
        names = (name for state in states if type(state) is Call for name in state.items[::2])
        self.attributes += (f"{n!r:.80}" for n in names if type(n) is str and n[:1] != "_")

    def quantized(self, call: Call) -> Object:
        storage, offset, dims, strides, settings, *_ = self.arguments(call)
        if storage.dtype not in _QUANTIZED:
            raise UnsupportedValue(f"it is packed as {storage.dtype}")
        values = storage.view(_QUANTIZED[storage.dtype], offset, dims, strides, {})
        parts = {
            "values": values,
            **dict(zip(("scale", "zero_point", "axis"), settings[1:], strict=False)),
        }
        return Object("torch.quantized", parts, {"dtype": storage.dtype, "shape": values.dims})

    def sparse(self, call: Call) -> Sparse:
        layout, fields = self.arguments(call)
        if layout.parts not in ("sparse_coo", "sparse_csr"):
            raise UnsupportedValue(f"it has the layout {layout.parts!r:.40}")
        count = 2 if layout.parts == "sparse_coo" else 3
        parts, dims = fields[:count], decode_dims(list(fields[count].value), 1)
        check_sparse_parts(layout.parts[-3:], dims, parts)
        return Sparse(layout.parts[-3:], dims, parts, fields[count + 1 :] == (True,))


def _constant(name: str) -> Any:
    if name.startswith("torch.") and name[6:] in ScalarType.__members__:
        return TorchValue("dtype", ScalarType[name[6:]])
    if _CONSTANT.fullmatch(name):
        return Object("torch.constant", name[6:])
    return Unreadable(f"it is the class or function {name!r:.200}, and code is never stored")


def _check_keys(keys: list[Any], kind: type) -> None:
    def is_key(key: Any) -> bool:
        if type(key) in (tuple, Object):
            return all(map(is_key, key if type(key) is tuple else (key.parts, key.details)))
        return key is None or isinstance(key, int | float | str | bytes | np.generic)

    if not all(map(is_key, keys)):
        raise UnsupportedValue("one of its keys is of a type that keys cannot have")
    if problem := problem_with_keys(keys, kind):
        raise UnsupportedValue(problem)


def _as_bytes(data: Any) -> bytes:
    """Python 2 pickled bytes as text."""
    data = data.parts if type(data) is Object else data
    return data if type(data) is bytes else str.encode(data, "latin-1")


def _with_grad(tensor: Any, kind: str, requires_grad: Any) -> Any:
    if type(tensor) not in (LazyTensor, Sparse) or (kind, requires_grad) == tensor.options[:2]:
        return tensor
    values = tensor.parts[-1] if type(tensor) is Sparse else tensor
    is_real = re.search("float|complex", values.data_type.name) is not None
    options = tensor.options._replace(kind=kind, requires_grad=requires_grad is True and is_real)
    return tensor.with_options(options) if values is tensor else replace(tensor, options=options)


def _device(reader: Interpreter, call: Call) -> TorchValue:
    name = ":".join(map(str, reader.arguments(call)))
    require(DEVICE.fullmatch(name), "a device's name is malformed")
    return TorchValue("device", name)


def _size(reader: Interpreter, call: Call) -> TorchValue:
    sizes = tuple(reader.items(call))
    require(all(type(n) is int and abs(n) < 1 << 63 for n in sizes), "a size is malformed")
    return TorchValue("size", sizes)


def _defaultdict(reader: Interpreter, call: Call) -> Object:
    factory = getattr(call.arguments[0], "name", "") if call.arguments else None
    if factory:
        known = factory in ("builtins.list", "builtins.dict", "builtins.set", "builtins.float")
        is_int = factory in ("builtins.int", "builtins.long")
        factory = "int" if is_int else factory.removeprefix("builtins.") * known
    return Object("collections.defaultdict", reader.pairs(call), factory)


def _path(name: str, kind: type) -> Callable[[Interpreter, Call], Object]:
    return lambda reader, call: Object(name, kind(*reader.arguments(call)).as_posix())


def _namespace(reader: Interpreter, call: Call) -> Object:
    return Object(call.target.name, {} if call.state is None else reader.value(call.state))


def _without_data(reader: Interpreter, call: Call) -> None:
    raise UnsupportedValue("it has no data: it is on the meta device")


_MAKERS: dict[str, Callable[[Interpreter, Call], Any]] = {
    "builtins.dict": Interpreter.pairs,
    "builtins.list": Interpreter.items,
    "builtins.set": Interpreter.members,
    "builtins.frozenset": lambda reader, call: frozenset(reader.members(call)),
    "builtins.complex": lambda reader, call: complex(*reader.arguments(call)),
    "builtins.bytes": lambda reader, call: b"".join(reader.arguments(call)),
    "builtins.bytearray": lambda reader, call: Object(
        "builtins.bytearray", b"".join(map(_as_bytes, reader.arguments(call)[:1]))
    ),
    **dict.fromkeys(
        ("builtins.range", "builtins.xrange"),
        lambda reader, call: Object("builtins.range", reader.value(call.arguments)),
    ),
    "_codecs.encode": lambda reader, call: _as_bytes(call.arguments[0]),
    "collections.OrderedDict": Interpreter.ordered,
    "collections.Counter": lambda reader, call: Counter(
        reader.pairs(call, *reader.arguments(call))
    ),
    "collections.defaultdict": _defaultdict,
    "collections.deque": lambda reader, call: Object(
        "collections.deque", reader.items(call), (*reader.arguments(call), None, None)[1]
    ),
    "argparse.Namespace": _namespace,
    "types.SimpleNamespace": _namespace,
    "random.Random": lambda reader, call: Object("random.Random", reader.value(call.state)),
    "pathlib.PosixPath": _path("pathlib.Path", PurePosixPath),
    "pathlib.WindowsPath": _path("pathlib.Path", PureWindowsPath),
    "pathlib.PurePosixPath": _path("pathlib.PurePosixPath", PurePosixPath),
    "pathlib.PureWindowsPath": _path("pathlib.PureWindowsPath", PureWindowsPath),
    **{
        f"{module}.AttributeDict": Interpreter.attribute_dict
        for module in (
            "lightning.fabric.utilities.data",
            "lightning_fabric.utilities.data",
            "lightning.pytorch.utilities.parsing",
            "pytorch_lightning.utilities.parsing",
        )
    },
    "numpy.dtype": Interpreter.numpy_dtype,
    "numpy._core.multiarray._reconstruct": Interpreter.numpy_array,
    "numpy._core.numeric._frombuffer": Interpreter.numpy_array,
    "numpy._core.multiarray.scalar": Interpreter.numpy_scalar,
    "torch.Size": _size,
    "torch.device": _device,
    "torch.torch_version.TorchVersion": lambda reader, call: "".join(reader.arguments(call)),
    "torch.serialization._get_layout": lambda reader, call: Object(
        "torch.constant", reader.arguments(call)[0].removeprefix("torch.")
    ),
    "torch._tensor._rebuild_from_type_v2": Interpreter.tensor_with_state,
    "torch._utils._rebuild_tensor": Interpreter.tensor,
    "torch._utils._rebuild_tensor_v2": Interpreter.tensor,
    "torch._utils._rebuild_tensor_v3": Interpreter.tensor,
    "torch._utils._rebuild_parameter": Interpreter.parameter,
    "torch._utils._rebuild_parameter_with_state": Interpreter.parameter,
    "torch._utils._rebuild_qtensor": Interpreter.quantized,
    "torch._utils._rebuild_sparse_tensor": Interpreter.sparse,
    "torch._utils._rebuild_meta_tensor_no_storage": _without_data,
    **dict.fromkeys(
        (f"torch._utils._rebuild_device_tensor_from_{kind}" for kind in ("cpu_tensor", "numpy")),
        lambda reader, call: _with_grad(
            reader.value(call.arguments[0]), "tensor", call.arguments[3]
        ),
    ),
}
