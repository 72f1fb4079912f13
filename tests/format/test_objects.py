"""Values of classes that the format has no node for: they are stored as their parts."""

import argparse
import collections
import dataclasses
import enum
import io
import pathlib
import random
import sys
import types
import typing

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tensorstore_fmt as tsf
from tensorstore_fmt.format.tree import Object
from tensorstore_fmt.frameworks import objects
from tests.compare import assert_same
from tools import second_reader
from tools.conformance import forge


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(objects, "_by_class", {})
    monkeypatch.setattr(objects, "_by_name", {})


class Colour(enum.Enum):
    RED = "red"
    ODD = object()


class Level(enum.IntFlag):
    LOW = 1
    HIGH = 2


class Pair(typing.NamedTuple):
    left: object
    right: object


@dataclasses.dataclass
class Box:
    content: object
    label: str = "box"


@dataclasses.dataclass(frozen=True)
class Sealed:
    content: object


class Table(collections.UserDict):
    pass


class Row(list):
    pass


class Name(str):
    pass


OWN = (Colour, Level, Pair, Box, Sealed, Table, Row, Name)
names = st.text("abé/.\udc80", max_size=5)
words = st.text("abé", max_size=3)
keys = words | st.integers(-9, 9) | names.map(pathlib.PurePosixPath).map(lambda path: (path,))
text_arrays = arrays.arrays(
    arrays.unicode_string_dtypes(endianness="<", min_len=1, max_len=4)
    | arrays.byte_string_dtypes(min_len=1, max_len=4)
    | arrays.datetime64_dtypes(endianness="<")
    | arrays.timedelta64_dtypes(endianness="<"),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
)
leaves = st.one_of(
    st.none() | st.integers() | words | st.binary(max_size=3).map(bytearray),
    st.builds(
        lambda kind, name: kind(name),
        st.sampled_from([pathlib.Path, pathlib.PureWindowsPath]),
        names,
    ),
    st.builds(range, st.integers(), st.integers(), st.integers(1, 9)),
    st.integers(0, 9).map(lambda n: torch.arange(float(n))),
    text_arrays | text_arrays.map(lambda array: array.T) | words.map(np.str_),
    st.sampled_from([torch.qint8, torch.per_channel_affine, torch.channels_last, torch.strided]),
)


def standard(inner):
    mapping = st.dictionaries(keys, inner, max_size=3)
    attributes = st.dictionaries(st.sampled_from("abc"), inner, max_size=3)
    return st.one_of(
        mapping | st.lists(inner, max_size=3),
        st.builds(collections.deque, st.lists(inner, max_size=3), st.none() | st.integers(0, 4)),
        st.builds(collections.defaultdict, st.sampled_from([None, list, int, dict]), mapping),
        attributes.map(lambda found: argparse.Namespace(**found)),
        attributes.map(lambda found: types.SimpleNamespace(**found)),
    )


def own(inner):
    return st.one_of(
        standard(inner),
        st.builds(Pair, inner, inner) | st.builds(Box, inner, words) | st.builds(Sealed, inner),
        st.dictionaries(st.sampled_from([*Colour, 7]), inner, max_size=2).map(Table),
        st.lists(inner, max_size=2).map(Row),
    )


own_trees = st.recursive(
    leaves | st.sampled_from([*Colour, Level.LOW | Level.HIGH, Name("a")]), own, max_leaves=8
)


def assert_equal(found, expected):
    assert type(found) is type(expected)
    for name in ("maxlen", "default_factory"):
        assert getattr(found, name, None) == getattr(expected, name, None)
    if isinstance(expected, collections.abc.Mapping):
        assert_equal(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple | collections.deque):
        assert len(found) == len(expected)
        for one, other in zip(found, expected, strict=True):
            assert_equal(one, other)
    elif isinstance(expected, Box | Sealed | argparse.Namespace | types.SimpleNamespace):
        assert_equal(vars(found), vars(expected))
    else:
        assert_same(found, expected)


@settings(max_examples=150)
@given(st.recursive(leaves, standard, max_leaves=8), st.booleans())
def test_the_standard_librarys_and_numpys_values_come_back_as_they_were(tree, compress):
    assert_equal(tsf.loads(tsf.dumps(tree, compress=compress)), tree)


@settings(max_examples=100)
@given(own_trees)
def test_registered_classes_come_back_and_a_packed_copy_has_the_same_bytes(tree):
    for kind in OWN:
        tsf.register(kind, f"ours.{kind.__name__}")
    assert_equal(tsf.loads(data := tsf.dumps(tree)), tree)
    with tsf.open(io.BytesIO(data)) as file:
        assert tsf.dumps(file.lazy()) == data


def emptied(value):
    """A tree of the same classes and shapes, with other numbers."""
    if isinstance(value, torch.Tensor):
        return value - 1
    if isinstance(value, Box | Sealed):
        return dataclasses.replace(value, content=emptied(value.content))
    if isinstance(value, Pair):
        return Pair(*map(emptied, value))
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return type(value)(**emptied(vars(value)))
    if isinstance(value, collections.abc.MutableMapping):
        copy = value.copy()
        copy.update({key: emptied(item) for key, item in value.items()})
        return copy
    if isinstance(value, list | collections.deque):
        return type(value)(map(emptied, value))
    return np.zeros_like(value) if type(value) is np.ndarray else 0 if type(value) is int else value


@settings(max_examples=150)
@given(own_trees)
@pytest.mark.filterwarnings("error")
def test_load_into_fills_live_objects_of_classes_that_are_not_registered(tree):
    target = {"tree": emptied(tree)}
    tsf.load_into(target, io.BytesIO(tsf.dumps({"tree": tree})))
    assert_equal(target["tree"], tree)


def test_an_unknown_class_comes_back_as_its_parts_and_paths_lead_through_it(path):
    tree = Box(Pair(Colour.RED, Table(w=torch.ones(2), flags=Level.HIGH)), Name("x"))
    tsf.save(tree, path, metadata={"data": pathlib.Path("a"), "colour": Colour.ODD})
    content = (Colour.RED, {"w": torch.ones(2), "flags": Level.HIGH})
    assert_same(tsf.load(path), {"content": content, "label": "x"})
    with tsf.open(path) as file:
        assert file.version == (1, 1) and file.features == ("objects",)
        assert file.metadata == {"data": pathlib.Path("a"), "colour": Colour.ODD}
        assert list(file.descriptors) == [("content", 1, "w")]
        assert file.slice("content", 1, "w")[:1].tolist() == [1]
    assert second_reader.read(path)["tree"]["object"] == f"{__name__}.Box"


@pytest.mark.filterwarnings("error")
def test_a_defined_enum_comes_back_as_its_member_wherever_it_stands():
    local = enum.StrEnum("Local", ["ONE", "TWO"])
    tree = {Colour.RED: [Level.LOW | Level.HIGH, Level(0), {Colour.ODD}], "local": local.TWO}
    data, target = tsf.dumps(tree), {Colour.RED: None, "local": None, "w": torch.ones(1)}
    assert repr(tsf.loads(data)) == repr(tree) and tsf.loads(data)["local"] is local.TWO
    tsf.load_into(target, io.BytesIO(tsf.dumps(tree | {"w": torch.ones(1)})))
    assert target["local"] is local.TWO


def test_an_enums_name_imports_and_calls_nothing(monkeypatch, tmp_path):
    class Guessing(enum.Enum):
        KNOWN = 1
        _missing_ = classmethod(lambda kind, value: pytest.fail("It was called."))

    lazy, asked = types.ModuleType("lazy"), []
    lazy.__getattr__ = asked.append
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    (tmp_path / "unimported.py").write_text("import enum\nMode = enum.Enum('Mode', 'A B')")
    monkeypatch.syspath_prepend(tmp_path)
    names = "unimported.Mode", "lazy.Mode", "builtins.print"
    assert tsf.loads(tsf.dumps([Object(name, 2, None) for name in names])) == [2, 2, 2]
    assert "unimported" not in sys.modules and not asked
    with pytest.warns(UserWarning, match="Guessing.* that the class lacks"):
        assert tsf.loads(tsf.dumps(Object(objects.name_of_class(Guessing), 2, None))) == 2


def test_a_scripts_enum_is_found_in_another_script_that_imports_it(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "Colour", Colour, raising=False)
    stored = [Object(f"{script}.Colour", "red", None) for script in ("__main__", "__mp_main__")]
    assert tsf.loads(tsf.dumps(stored)) == [Colour.RED] * 2


def test_a_file_without_objects_stays_at_the_first_version():
    assert tsf.open(io.BytesIO(tsf.dumps({"a": (1, {2})}))).version == (1, 0)


def test_the_live_objects_keep_their_identity_and_their_tensors(path):
    tsf.save({"a": {"box": Box(torch.ones(2), "new"), "args": argparse.Namespace(lr=2)}}, path)
    box, args = Box(tensor := torch.zeros(2)), argparse.Namespace(lr=1, stale=True)
    tsf.load_into({"a": {"box": box, "args": args}}, path)
    assert box.content is tensor and tensor.tolist() == [1, 1] and box.label == "new"
    assert vars(args) == {"lr": 2}


def test_a_deque_takes_the_stored_length_and_its_items_get_the_targets_classes(path):
    tsf.save([collections.deque([Pair(torch.ones(1), n) for n in range(3)], 5)], path)
    replay = collections.deque([Pair(torch.zeros(1), 9)])
    tsf.load_into([replay], path)
    assert [pair.right for pair in replay] == [0, 1, 2] and replay.maxlen == 5
    with pytest.warns(UserWarning, match=r"plain parts: \S+Pair.*tsf\.register"):
        tsf.load_into([collections.deque()], path)


def test_other_fields_are_a_mismatch_before_anything_changes(path):
    other = collections.namedtuple("Pair", "right left")
    for stored, target in (Sealed(1), Box(0)), (other(torch.ones(1), 1), Pair(torch.zeros(1), 0)):
        tsf.save([torch.ones(1), stored], path)
        with pytest.raises(tsf.Mismatch, match=r"label|fields"):
            tsf.load_into(tree := [torch.zeros(1), target], path)
        assert tree[0] == 0


def test_a_default_factory_that_is_code_is_reported_and_a_live_one_is_kept(path):
    tsf.save([collections.defaultdict(lambda: 5, a=1)], path)
    with pytest.warns(UserWarning, match="without its default_factory"):
        assert tsf.load(path) == [{"a": 1}]
    tsf.load_into([live := collections.defaultdict(lambda: 6)], path)
    assert (live["a"], live["b"]) == (1, 6)


def test_strings_of_any_length_come_back_in_their_array():
    for dtype in (object, np.dtypes.StringDType()):
        array = np.array([["a", "é" * 50], ["", "\0"]], dtype)
        found = tsf.loads(tsf.dumps(array))
        assert found.dtype == array.dtype and found.tolist() == array.tolist()


GENERATORS = {
    "python": (random.Random, lambda g: g.gauss(0, 1)),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda g: torch.randn(1, generator=g),
    ),
    "RandomState": (np.random.RandomState, lambda g: g.normal()),
    **{
        name: (
            lambda seed, name=name: np.random.Generator(getattr(np.random, name)(seed)),
            lambda g: g.integers(99, dtype="u4"),
        )
        for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
    },
}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_goes_on_where_it_was_whether_it_is_loaded_or_filled(name, path):
    make, draw = GENERATORS[name]
    draw(saved := make(1))
    tsf.save({"rng": [saved]}, path)
    tsf.load_into({"rng": [live := make(2)]}, path)
    loaded = [tsf.load(path, framework=framework)["rng"][0] for framework in (None, "torch")]
    draws = [[float(draw(g)) for _ in range(5)] for g in (saved, live, *loaded)]
    assert draws[1:] == [draws[0]] * 3


def test_a_loaded_numpy_generator_spawns_the_same_children():
    (saved := np.random.default_rng(3)).spawn(2)
    assert tsf.loads(tsf.dumps(saved)).spawn(1)[0].random() == saved.spawn(1)[0].random()


def test_a_generator_takes_a_stored_state_and_refuses_another_kinds(path):
    saved, live = torch.Generator().manual_seed(4), torch.Generator()
    tsf.save({"g": saved.get_state()}, path)
    tsf.load_into(job := {"g": live}, path)
    assert job["g"] is live and live.initial_seed() == 4
    for other in (random.Random(), np.random.default_rng()):
        with pytest.raises(tsf.Mismatch, match="g: "):
            tsf.load_into({"g": other}, path)


class Counter:
    def __init__(self, counts):
        self.counts = counts


def test_a_registered_class_is_stored_by_its_functions_and_filled_in_place(path):
    with pytest.raises(tsf.UnsupportedValue, match=r"Counter.*tsf\.register"):
        tsf.save(Counter(1), path)
    tsf.register(
        Counter, "ours.Counter", lambda c: {"n": c.counts}, lambda tree: Counter(tree["n"])
    )
    tsf.save(Counter(torch.ones(2)), path)
    assert tsf.load(path).counts.tolist() == [1, 1]
    tsf.load_into(live := Counter(tensor := torch.zeros(2)), path)
    assert live.counts is tensor and tensor.tolist() == [1, 1]
    objects._by_name.clear()
    assert_same(tsf.load(path), {"n": torch.ones(2)})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((Counter, "a.B"), "two functions"),
        ((Counter(1), "a.B", str, str), "the class and then its name"),
        ((Counter, "pathlib.Path", str, str), "cannot be a class's name"),
        ((dict, "a.B", str, str), "stores a dict itself"),
        ((Sealed, "taken"), "registered for .*Box already"),
    ],
)
def test_a_wrong_registration_is_refused(arguments, cause):
    tsf.register(Box, "taken")
    with pytest.raises((TypeError, ValueError), match=cause):
        tsf.register(*arguments)


def test_a_name_in_a_file_is_neither_imported_nor_called(tmp_path):
    marker = tmp_path / "ran"
    nodes = [
        ["object", name, str(marker), None] for name in ("os.mkdir", "this.s", "pathlib.Path.touch")
    ]
    data = forge.file(["list", *nodes], features=["objects"])
    assert tsf.loads(data) == [str(marker)] * 3
    with pytest.warns(UserWarning, match="plain parts"):
        tsf.load_into([None] * 3, io.BytesIO(data))
    assert not marker.exists() and "this" not in sys.modules


@pytest.mark.parametrize(
    ("name", "parts", "details"),
    [
        ("collections.deque", 1, None),
        ("collections.defaultdict", ["dict"], "eval"),
        ("builtins.bytearray", 1 << 40, None),
        ("argparse.Namespace", ["dict", 1, 2], None),
        ("torch.constant", "load", None),
        ("torch.Generator", "x", "cpu"),
        ("numpy.ndarray", 1, "O"),
        (
            "numpy.random.Generator",
            ["dict", "bit_generator", "MT19937", "state", ["dict", "pos", 999]],
            None,
        ),
    ],
)
def test_a_malformed_object_of_a_known_class_is_damage(name, parts, details):
    with pytest.raises(tsf.CorruptFile, match=f"its {name} is malformed"):
        tsf.loads(forge.file(["object", name, parts, details], features=["objects"]))


def test_keys_that_differ_only_in_their_classes_and_cycles_through_objects_are_refused():
    with pytest.raises(tsf.UnsupportedValue, match="differ only in their classes"):
        tsf.dumps({Colour.RED: 1, "red": 2})
    box = Box(None)
    box.content = [box]
    with pytest.raises(tsf.UnsupportedValue, match="contains itself"):
        tsf.dumps(box)


def test_a_tensors_attributes_are_reported_as_left_out_unless_an_object_owns_it(recwarn):
    layer = torch.nn.Linear(1, 1)
    layer.weight.no_decay = layer.weight._private = True
    tsf.dumps(layer)
    assert not recwarn
    with pytest.warns(UserWarning, match=r"not stored: w\.no_decay\. "):
        tsf.dumps({"w": layer.weight})
