"""Files that a reader must accept. What each holds is written out here, not read back from it."""

import hashlib
import math
import struct

import msgpack
from xxhash import xxh3_128_digest

from . import forge
from .forge import BFLOAT16, FLOAT32, INT16, INT32, UINT8, floats, integers

PAIR = floats([2], 1.5, -2.0)
TARGET = forge.with_tensors(["tensor", 0], PAIR)
TYPES = {
    "uint8": (0, 1), "int8": (1, 1), "int16": (2, 2), "int32": (3, 4), "int64": (4, 8),
    "float16": (5, 2), "float32": (6, 4), "float64": (7, 8), "complex32": (8, 4),
    "complex64": (9, 8), "complex128": (10, 16), "bool": (11, 1), "bfloat16": (15, 2),
    "float8_e5m2": (23, 1), "float8_e4m3fn": (24, 1), "float8_e5m2fnuz": (25, 1),
    "float8_e4m3fnuz": (26, 1), "uint16": (27, 2), "uint32": (28, 4), "uint64": (29, 8),
    "float8_e8m0fnu": (44, 1), "float4_e2m1fn_x2": (45, 1),
}  # fmt: skip
NAMES = {code: name for name, (code, _) in TYPES.items()}


def number(value):
    return {type(value).__name__: repr(value)}


def dense(tensor, memory=None, order=None, kind="tensor", requires_grad=False):
    dims, data_type, data = tensor
    form = {"tensor": NAMES[data_type], "dims": [str(dim) for dim in dims]}
    form |= {"kind": kind, "requires_grad": requires_grad}
    form |= (
        {"sha256": hashlib.sha256(data).hexdigest()} if len(data) > 256 else {"data": data.hex()}
    )
    if memory is not None:
        form["order"] = order or [axis for axis, dim in enumerate(dims) if dim > 1]
        form["memory"] = memory
    return form


def case(file, tree, metadata=()):
    return file, {"tree": tree, "metadata": {"dict": list(metadata)}}


def listed(*pairs):
    return case(forge.file(["list", *(node for node, _ in pairs)]), {"list": [p[1] for p in pairs]})


def nothing():
    """The smallest file: its tree is nil."""
    return case(forge.file(), None)


def plain_values():
    """Values that stand for themselves, and numbers of every kind."""
    numbers = [0, -1, 2**64 - 1, -(2**63), 0.1, -0.0, math.inf, -math.inf, math.nan]
    return listed(
        *((value, value) for value in (None, True, False, "", "naïve \0 🙂")),
        *((value, number(value)) for value in numbers),
        (b"\0\xff", {"bytes": "00ff"}),
        (["int", bytes(16) + b"\1"], number(2**128)),
        (["int", bytes(9) + b"\xff"], number(-(2**72))),
        (["int", b""], number(0)),
        (["complex", 1.0, -2.5], {"complex": ["1.0", "-2.5"]}),
        (["scalar", FLOAT32, b"\0\0\xc0\x3f"], {"scalar": "float32", "data": "0000c03f"}),
        (["scalar", BFLOAT16, b"\xc0\x3f"], {"scalar": "bfloat16", "data": "c03f"}),
        (["dtype", BFLOAT16], {"dtype": "bfloat16"}),
        (["device", "cuda:1"], {"device": "cuda:1"}),
        (["size", 2, -1], {"size": ["2", "-1"]}),
    )


def containers():
    """Every container, and every kind of key."""
    one = number(1)
    keys = ["a", b"a", 1, 1.5, None, False, ["tuple", 1, ["tuple"]], ["scalar", UINT8, b"\7"]]
    forms = ["a", {"bytes": "61"}, one, number(1.5), None, False]
    forms += [{"tuple": [one, {"tuple": []}]}, {"scalar": "uint8", "data": "07"}]
    return listed(
        (["dict", *(x for key in keys for x in (key, 1))], {"dict": [[k, one] for k in forms]}),
        (["ordered", None], {"ordered": [], "metadata": None}),
        (
            ["ordered", ["dict", "version", 1], "z", 1, "a", 1],
            {"ordered": [["z", one], ["a", one]], "metadata": {"dict": [["version", one]]}},
        ),
        (["counter", "a", 1], {"counter": [["a", one]]}),
        (["tuple", ["list"], ["dict"]], {"tuple": [{"list": []}, {"dict": []}]}),
        (["set", "b", "a"], {"set": ["a", "b"]}),
        (["frozenset", 1], {"frozenset": [one]}),
    )


def wide_msgpack():
    """Encodings longer than needed, and a 32-bit float: all are well-formed."""
    tree = b"\xdc\0\4\xd9\4list" + b"\xd3" + bytes(7) + b"\5" + b"\xca\x3f\xc0\0\0" + b"\xda\0\1a"
    manifest = forge.unseal(forge.file("@"))[0].replace(msgpack.packb("@"), tree)
    return case(forge.seal(manifest), {"list": [number(5), number(1.5), "a"]})


def metadata_and_clock():
    """The user's notes, and the optional clock."""
    file = forge.file("x", metadata=["dict", "seed", 7], clock=[1.7e9, 1.8e9])
    return case(file, "x", [["seed", number(7)]])


def data_types():
    """Two elements of every data type."""
    tensors = [([2], code, bytes(range(2 * width))) for code, width in TYPES.values()]
    tree = ["list", *(["tensor", n] for n in range(len(tensors)))]
    forms = [dense(tensor, n) for n, tensor in enumerate(tensors)]
    return case(forge.with_tensors(tree, *tensors), {"list": forms})


def shapes():
    """No dimensions, no elements, 64 dimensions, and no elements along a huge dimension."""
    tensors = [floats([], 3.0), floats([1] * 64, 4.0), floats([0]), floats([2**40, 0, 3])]
    tree = ["list", *(["tensor", n] for n in range(4))]
    forms = [dense(tensors[0], 0), dense(tensors[1], 1), dense(tensors[2]), dense(tensors[3])]
    return case(forge.with_tensors(tree, *tensors), {"list": forms})


def ties_and_options():
    """Tied tensors, an equal one that is separate, each kind, and channels-last."""
    image = floats([2, 3, 2, 2], *range(24))
    tree = ["list", ["tensor", 0], ["tensor", 0, {"kind": "parameter", "requires_grad": True}]]
    tree += [["tensor", 1, {"kind": "numpy"}], ["tensor", 2, {"order": [0, 2, 3, 1]}]]
    forms = [dense(PAIR, 0), dense(PAIR, 0, kind="parameter", requires_grad=True)]
    forms += [dense(PAIR, 1, kind="numpy"), dense(image, 2, order=[0, 2, 3, 1])]
    return case(forge.with_tensors(tree, PAIR, PAIR, image), {"list": forms})


def unusual_layout():
    """A tensor across chunks, gaps that are not zeros, an empty list, and an unused tensor."""
    stored = bytes(range(256)) + bytes(range(128))
    chunks = [forge.chunk(stored[:128]), forge.chunk(stored[128:192]), forge.chunk(stored[192:])]
    lists = [
        forge.tensor_list([[100], UINT8, 0, 100], byte_offset=128, byte_length=100),
        forge.tensor_list(byte_offset=256, byte_length=0),
        forge.tensor_list([[1], UINT8, 0, 1], [[3], UINT8, 64, 3], byte_offset=320, byte_length=67),
    ]
    file = forge.file(["list", ["tensor", 2], ["tensor", 0]], stored, chunks=chunks, lists=lists)
    forms = [dense(([3], UINT8, stored[320:323]), 0), dense(([100], UINT8, stored[64:164]), 1)]
    return case(file, {"list": forms})


def newer_minor_version():
    """Version 1.7, with additions wherever a reader must ignore them."""
    stored = PAIR[2] + bytes(56)
    file = forge.file(
        ["tensor", 0, {"colour": "red"}],
        stored,
        forge.header(minor=7, reserved=b"\xaa" * 44),
        chunks=[[*forge.chunk(stored), "more"]],
        lists=[forge.tensor_list([[2], FLOAT32, 0, 8, "more"], note={"a": 1})],
        signature=b"\1\2",
    )
    return case(file, dense(PAIR, 0))


def zeros():
    """A chunk of zeros before a raw one, so that addresses and file offsets differ."""
    stored = b"\1" * 64
    file = forge.file(
        ["tensor", 0],
        stored,
        features=["compression"],
        chunks=[forge.chunk(b"", 1024, 1), forge.chunk(stored)],
        lists=[forge.tensor_list([[1088], UINT8, 0, 1088], byte_length=1088)],
    )
    return case(file, dense(([1088], UINT8, bytes(1024) + stored), 0))


def planes_of_1():
    """One plane, which exchanges no bits."""
    file = forge.compressed(forge.planes(forge.frame(0x81, 128)))
    return case(file, dense(([128], UINT8, b"\x81" * 128), 0))


def planes_of_2():
    """bfloat16 1.0 and -1.0 in turn: the exponent is one plane, and the sign is in the other."""
    stored = forge.planes(b"\0\x80" * 32, forge.frame(0xBF, 64))
    file = forge.compressed(stored, tensor=([64], BFLOAT16))
    return case(file, dense(([64], BFLOAT16, b"\x80\x3f\x80\xbf" * 32), 0))


def planes_of_4():
    """float32 -0.75 with a rising lowest byte."""
    rest = (forge.frame(byte, 64) for byte in (0x00, 0xC0, 0x3F))
    file = forge.compressed(forge.planes(bytes(range(64)), *rest), 256, ([64], FLOAT32))
    data = b"".join(bytes([n]) + struct.pack("<f", -0.75)[1:] for n in range(64))
    return case(file, dense(([64], FLOAT32, data), 0))


def planes_of_8():
    """Eight planes under a tensor of bytes: the width need not be the data type's."""
    stored = forge.planes(*(forge.frame(byte, 32) for byte in b"\1\2\3\4\5\6\x87\x08"))
    return case(forge.compressed(stored, 256), dense(([256], UINT8, b"\1\2\3\4\5\6\7\x88" * 32), 0))


def exponents_of_1():
    """A symbol of every level and one that none names, a stored bit, and padding that is passed."""
    levels = forge.level(1, 2, 3, 3, 3, 3) + forge.level() + forge.level(0, 3, 3, 3, 3)
    levels += forge.level(1, 3, 3) + forge.level(2, 3)
    stored = b"\1" + bytes(range(1, 13)) + b"\x80" + b"\x09" + bytes(15) + levels + b"\x7f"
    data = b"\x82\3\4\x88\x0c\x7f".ljust(128, b"\1")
    return case(forge.exponents(stored, 128), dense(([128], UINT8, data), 0))


def exponents_of_2():
    """bfloat16 with a low plane as it is, exponents of 1.0 and 2.0, and a tail."""
    top = b"\xbf\x40" + bytes(10) + b"\0" + forge.level(*[0, 1] * 32)
    stored = b"\2" + b"\0\xff" + bytes(range(64)) + top + b"\x80\x3f" * 32
    data = b"".join(bytes([n | 0x80, 0x3F] if n % 2 == 0 else [n, 0x40]) for n in range(64))
    file = forge.exponents(stored, 192, ([96], BFLOAT16))
    return case(file, dense(([96], BFLOAT16, data + b"\x80\x3f" * 32), 0))


def exponents_of_4():
    """Two blocks of float32 with constant planes: all 1.0, and then -2.0 and 2.0 in turn."""
    first = bytes(6) + b"\xbf" + bytes(12) + forge.level() * 1024
    second = bytes(5) + b"\x80" + b"\x55" * 8 + b"\x40" + bytes(12) + forge.level()
    data = struct.pack("<f", 1) * 65536 + struct.pack("<2f", -2, 2) * 32
    file = forge.exponents(b"\4" + first + second, len(data), ([65600], FLOAT32))
    return case(file, dense(([65600], FLOAT32, data), 0))


BASE = forge.with_tensors(None, integers([32], 2**15 - 1, *range(1, 32), data_type=INT16))


def differences():
    """Differences of 1, which wraps around, and -2, from two ranges with zeros between them."""
    low = forge.sparse_plane(2, b"\1\3\0\0\0", b"\1\2\3")
    ranges = [[0, 64, 8], [60, 72, 4]]
    file = forge.differences(b"\2" + low + b"\0", BASE, "data/base.tsf", ranges, ([32], INT16))
    return case(
        file, dense(integers([32], -(2**15), -1, 2, 3, *[0] * 26, 4, 5, data_type=INT16), 0)
    )


def differences_in_levels():
    """One plane by the fast codec, against a base of which only one byte counts."""
    coded = b"\1\0\2\1" + bytes(10) + forge.level(1, 2)
    stored = b"\1\2" + struct.pack("<I", len(coded)) + coded
    file = forge.differences(stored, BASE, "data/base.tsf", [[0, 66, 1]])
    return case(file, dense(([64], UINT8, b"\2\xff" + bytes(62)), 0))


THREE = [3], UINT8, b"\7\6\5"
NAMED = forge.with_tensors(["dict", "b", ["tensor", 0], "a", ["list", ["tensor", 1]]], PAIR, THREE)
MODEL = forge.safetensors({"b": PAIR, "a.0": THREE})
"""It has the names and the tensors of `NAMED`, and so the same content digest."""


def _from_tensors_of(name):
    rows = [["a.0", *THREE], ["b", *PAIR]]
    digest = xxh3_128_digest(msgpack.packb([[*row[:3], xxh3_128_digest(row[3])] for row in rows]))
    features = ["compression", "differences", "base_tensors"]
    manifest, stored = forge.unseal(forge.differences(b"\1\0", NAMED, "", features=features))
    fields = msgpack.unpackb(manifest) | {"base": [f"data/{name}", digest, name]}
    file = forge.seal(msgpack.packb(fields), stored, forge.header(minor=2))
    return case(file, dense(([64], UINT8, THREE[2] + bytes(61)), 0))


def base_tensors():
    """No difference from the base's first tensor by name, with the base known by its content."""
    return _from_tensors_of("named.tsf")


def base_of_another_format():
    """The same, from a safetensors file."""
    return _from_tensors_of("model.safetensors")


FOLDER = {"model.safetensors": MODEL, "optimizer.pt": forge.torch_file(PAIR[2]), "notes": b"text"}
EARLIER_MODEL = forge.safetensors({"b": floats([2], 3, 4)})


def folder():
    """Tied links, one with a place, one into a torch.save file, and a file and a nil with none."""
    tree = ["dict", "model", ["ordered", None, "w", None, "tied", None], 7, ["list", *[None] * 3]]
    links = [[["model", name], 0, ["b"], [2], FLOAT32] for name in ("w", "tied")]
    links += [[[7, 0], 0, ["a.0"], [3], UINT8, "accelerator"], [[7, 2], 1, [0, 0], [2], FLOAT32]]
    model = {"ordered": [["w", dense(PAIR, 0)], ["tied", dense(PAIR, 0)]], "metadata": None}
    others = {"list": [dense(THREE, 1), None, dense(PAIR, 2)]}
    content = {"dict": [["model", model], [number(7), others]]}
    return case(forge.with_folder(tree, FOLDER, links), content)


def replaced_folder():
    """A later save has taken the place of its file, which lies aside under its token."""
    files, links = {"model.safetensors": EARLIER_MODEL}, [[[0], 0, ["b"], [2], FLOAT32]]
    file = forge.with_folder(["list", None], files, links, token="1f")
    return case(file, {"list": [dense(floats([2], 3, 4), 0)]})


def places():
    """Each place, and one that counts as nil. They change nothing in the content."""
    names = "accelerator", "pinned", "elsewhere"
    tree = ["list", *(["tensor", n, {"place": name}] for n, name in enumerate(names))]
    file = forge.with_tensors(tree, *[PAIR] * 3, head=forge.header(minor=2))
    return case(file, {"list": [dense(PAIR, n) for n in range(3)]})


def references():
    """Two lists on the same bytes of another file: equal tensors that are not tied."""
    row = [[2], FLOAT32, 0, 8]
    entry = forge.tensor_list(row, location="data/pair.tsf", digest=forge.digest(TARGET))
    tree = ["list", ["tensor", 0], ["tensor", 1]]
    file = forge.file(tree, features=["references"], lists=[entry, entry])
    return case(file, {"list": [dense(PAIR, 0), dense(PAIR, 1)]})


def shards():
    """An uneven grid in no particular order, tied to a second node; and a tensor with no shards."""
    blocks = [([1, 2], 0, 1), ([1, 1], 2), ([2, 2], 3, 4, 6, 7), ([2, 1], 5, 8)]
    cells = [[[1, 2], 3], [[0, 0], 0], [[1, 0], 2], [[0, 2], 1]]
    node = ["sharded", [3, 3], INT16, cells, {}]
    tree = ["list", node, node, ["sharded", [0, 3], INT16, [], {}]]
    tensors = [integers(*block, data_type=INT16) for block in blocks]
    whole = dense(integers([3, 3], *range(9), data_type=INT16), 0)
    forms = [whole, whole, dense(([0, 3], INT16, b""))]
    return case(forge.with_tensors(tree, *tensors, features=["shards"]), {"list": forms})


RANKS = {f"data/rank-{n}.tsf": forge.with_tensors(None, floats([2], n, n + 0.5)) for n in range(4)}


def grid():
    """Uneven rows in two columns, from the copies of two lists, with a step of 2 among them."""
    runs = [[0, 0, 2, 2], [0, 1, 2, 2], [1, 3, 1, 1], [1, 2, 1, 1]]
    file = forge.grid([5, 2], [[[2, 2], [1, 1]], [[1, 2]]], runs, RANKS)
    return case(file, dense(floats([5, 2], 0, 2, 0.5, 2.5, 1, 3, 1.5, 3.5, 3, 2), 0))


def sparse():
    """Coordinates with a dense dimension, coordinates that repeat, and batched compressed rows."""
    parts = [integers([1, 2], 0, 4), floats([2, 2], 1, 2, 3, 4), integers([2, 2], 1, 1, 0, 0), PAIR]
    parts += [integers([2, 3], 0, 2, 2, 0, 1, 2, data_type=INT32)]
    parts += [integers([2, 2], 0, 2, 1, 1, data_type=INT32), floats([2, 2], 5, 6, 7, 8)]
    nodes, forms = [["tensor", n] for n in range(7)], [dense(part) for part in parts]
    tree = ["list", ["coo", [5, 2], nodes[:2], {"coalesced": True}]]
    tree += [["coo", [2, 2], nodes[2:4], {}], ["csr", [2, 2, 3], nodes[4:], {}]]
    plain = {"kind": "tensor", "requires_grad": False}
    expected = [
        plain | {"coo": forms[:2], "dims": ["5", "2"], "coalesced": True},
        plain | {"coo": forms[2:4], "dims": ["2", "2"], "coalesced": False},
        plain | {"csr": forms[4:], "dims": ["2", "2", "3"]},
    ]
    return case(forge.with_tensors(tree, *parts), {"list": expected})


def vocabulary():
    """A vocabulary with gaps in its ids, and a key that a reader must ignore."""
    record = {"rule": "longest", "segments": ["61", "6162", "ff"], "ids": [0, 5, 2]}
    record |= {"unknown_token": 7, "unknown_byte": 63, "special_tokens": {"<end>": 6}}
    return case(forge.vocabulary(origin="?"), {"vocabulary": record | {"definition": ""}})


def vocabulary_with_a_template():
    """A token that goes before each text, and one without bytes."""
    record = {"rule": "tiktoken", "definition": ".", "template": [[6], []]}
    features, segments = ["templates", "empty_tokens"], [b"a", b"", b"c"]
    file = forge.vocabulary(features, segments=segments, **record)
    record |= {"segments": ["61", "", "63"], "ids": [0, 5, 2], "unknown_token": 7}
    return case(file, {"vocabulary": record | {"unknown_byte": 63, "special_tokens": {"<end>": 6}}})


def objects():
    """A known class, an unknown one that holds a tensor, and objects as a key and in metadata."""

    def form(name, parts, details=None):
        return {"object": name, "parts": parts, "details": details}

    queue = ["object", "collections.deque", ["list", "a"], 3]
    point = ["object", "os.system", ["tuple", ["tensor", 0]], ["tuple", "x"]]
    tree = ["dict", "queue", queue, ["object", "shapes.Colour", "red", None], point]
    pairs = [["queue", form("collections.deque", {"list": ["a"]}, number(3))]]
    pairs += [
        [
            form("shapes.Colour", "red"),
            form("os.system", {"tuple": [dense(PAIR, 0)]}, {"tuple": ["x"]}),
        ]
    ]
    notes = ["dict", "data", ["object", "pathlib.Path", "a/b", None]]
    options = {"features": ["objects"], "metadata": notes, "head": forge.header(minor=1)}
    file = forge.with_tensors(tree, PAIR, **options)
    return case(file, {"dict": pairs}, [["data", form("pathlib.Path", "a/b")]])


def replicas():
    """Rank 2 of 3 has [3, 4] in place of the tree's tensor. Any other reader gets the tree's."""
    options = {"replicas": [3, [[2, 0, 1]]], "head": forge.header(minor=1)}
    return case(
        forge.with_tensors(["tensor", 0], PAIR, floats([2], 3, 4), **options), dense(PAIR, 0)
    )


CASES = (
    nothing, plain_values, containers, wide_msgpack, metadata_and_clock, data_types, shapes,
    ties_and_options, unusual_layout, newer_minor_version, zeros, planes_of_1, planes_of_2,
    planes_of_4, planes_of_8, exponents_of_1, exponents_of_2, exponents_of_4, references, shards,
    differences, differences_in_levels, grid, sparse, vocabulary, objects, replicas,
    base_tensors, base_of_another_format, vocabulary_with_a_template, folder, replaced_folder,
    places,
)  # fmt: skip
BESIDE = {"data/pair.tsf": TARGET, "data/base.tsf": BASE, "data/named.tsf": NAMED, **RANKS}
BESIDE |= {f"data/{name}": data for name, data in FOLDER.items()}
BESIDE[".replaced/1f/model.safetensors"] = EARLIER_MODEL
