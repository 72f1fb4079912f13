"""A second reader of `.tsf` files, written from spec/ alone: it shows that the spec is enough.

    python tools/second_reader.py FILE

It checks every rule, and prints the content in the JSON form of spec/conformance/README.md or
names the rule that the file breaks. It holds all in memory and has no limits: give it small files.
Of other formats, as a base or in a folder, it knows safetensors and the zip of `torch.save`.
"""

import functools
import hashlib
import io
import itertools
import json
import operator
import os
import pickle
import re
import struct
import sys
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from math import prod
from pathlib import Path

import ml_dtypes  # noqa: F401  (gives numpy the names bfloat16 and float8_*)
import msgpack
import numpy as np
import xxhash
import zstandard

MAGIC = b"\x89TSF\r\n\x1a\n"
TABLE = """0 uint8 1, 1 int8 1, 2 int16 2, 3 int32 4, 4 int64 8, 5 float16 2, 6 float32 4,
7 float64 8, 8 complex32 4, 9 complex64 8, 10 complex128 16, 11 bool 1, 15 bfloat16 2,
23 float8_e5m2 1, 24 float8_e4m3fn 1, 25 float8_e5m2fnuz 1, 26 float8_e4m3fnuz 1, 27 uint16 2,
28 uint32 4, 29 uint64 8, 44 float8_e8m0fnu 1, 45 float4_e2m1fn_x2 1"""
NAME = {int(code): name for code, name, _ in map(str.split, TABLE.split(","))}
WIDTH = {int(code): int(width) for code, _, width in map(str.split, TABLE.split(","))}
FEATURES = {"compression", "references", "shards", "objects", "exponents", "grids", "differences"}
FEATURES |= {"folder", "base_tensors", "templates", "empty_tokens"}
NEED_OTHER_FILES = {"references", "differences", "folder"}
OF_SAFETENSORS = {"U8": 0, "I8": 1, "I16": 2, "I32": 3, "I64": 4, "F16": 5, "F32": 6, "F64": 7}
OF_SAFETENSORS |= {"BOOL": 11, "BF16": 15}
OF_TORCH = {"Byte": 0, "Char": 1, "Short": 2, "Int": 3, "Long": 4, "Half": 5, "Float": 6}
OF_TORCH |= {"Double": 7, "Bool": 11, "BFloat16": 15}
NOT_NUMPY = (8, 45)
NIL = type(None)


class Refused(Exception):
    """Its argument is the rule that the file breaks; those of vocabulary.md start with V."""


@dataclass(frozen=True)
class Linked:
    """It takes the place of a link's nil. Equal ones are tied."""

    file: int
    keys: tuple
    place: tuple
    dims: tuple
    code: int
    data: bytes


def need(rule, condition):
    if not condition:
        raise Refused(rule)


def attempt(rule, function, *args, **options):
    try:
        return function(*args, **options)
    except (ValueError, TypeError, msgpack.UnpackException, zstandard.ZstdError) as error:
        raise Refused(rule) from error


def array_of(value, *types):
    return type(value) is list and all(type(item) in types for item in value)


def row_of(value, *types):
    return type(value) is list and tuple(map(type, value)) == types


def map_of(value, **types):
    return type(value) is dict and all(type(value.get(key)) is types[key] for key in types)


def sizes(value):
    return array_of(value, int) and all(0 <= item < 2**63 for item in value)


def fits(dims, width):
    return sizes(dims) and len(dims) <= 64 and prod(filter(None, dims)) * width < 2**63


def check_msgpack(value):
    need("M1", type(value) in (NIL, bool, int, float, str, bytes, list, dict))
    for item in value.values() if type(value) is dict else value if type(value) is list else ():
        check_msgpack(item)


def distinct_map(pairs):
    pairs = list(pairs)
    need("M1", len(dict(pairs)) == len(pairs))
    return dict(pairs)


def decode_planes(stored, length):
    width = stored[0]
    need("P1", width in (1, 2, 4, 8) and len(stored) >= 1 + 4 * width)
    ends = list(itertools.accumulate([1 + 4 * width, *struct.unpack_from(f"<{width}I", stored, 1)]))
    need("P1", ends[-1] == len(stored))
    planes = np.empty((width, n := length // width), np.uint8)
    for k, (start, end) in enumerate(itertools.pairwise(ends)):
        plane = stored[start:end]
        if len(plane) != n:
            need("P2", attempt("P2", zstandard.frame_content_size, plane) == n)
            plane = attempt("P2", zstandard.ZstdDecompressor().decompress, plane, 0, False, False)
        planes[k] = np.frombuffer(plane, np.uint8)
    return interleaved(planes)


def interleaved(planes):
    if len(planes) > 1:
        planes[-2:] ^= (planes[-1] ^ planes[-2]) & 0x80
    return planes.T.tobytes()


def decode_exponents(stored, length):
    stream, width = io.BytesIO(stored[1:]), sum(stored[:1])
    need("F1", width in (1, 2, 4))

    def take(count):
        need("F2", len(data := stream.read(count)) == count)
        return np.frombuffer(data, np.uint8)

    def bits(count):
        return np.unpackbits(take(count // 8), bitorder="little")

    def bit_arrays(mask, n):
        return sum((bits(n) << bit for bit in range(8) if mask >> bit & 1), np.zeros(n, np.uint8))

    def levels(symbols, n):
        if not symbols:
            return take(n).tolist()
        codes = [code for _ in range(0, n, 64) for code in bits(64) + 2 * bits(64)]
        passed = iter(levels(symbols[3:], codes.count(3)))
        return [next(passed) if code == 3 else symbols[code] for code in codes][:n]

    data, elements = b"", length // (64 * width) * 64
    for first in range(0, elements, 65536):
        planes = np.empty((width, n := min(elements - first, 65536)), np.uint8)
        for k in range(width - 1):
            constant, mask = take(2)
            planes[k] = take(n) if mask == 255 else constant | bit_arrays(mask, n)
        *symbols, mask = take(13).tolist()
        need("F3", mask != 255)
        planes[-1] = bit_arrays(mask, n) | np.array(levels(symbols, n), np.uint8)
        data += interleaved(planes)
    data += take(length - len(data)).tobytes()
    need("F2", not stream.read())
    return data


def decode_differences(stored, base):
    stream, width = io.BytesIO(stored[1:]), sum(stored[:1])
    need("D3", width in (1, 2, 4))

    def take(count):
        need("D3", len(data := stream.read(count)) == count)
        return data

    def plane(count, depth):
        (form,) = take(1)
        if form < 2:
            return take(count) if form else bytes(count)
        size = int.from_bytes(take(4), "little")
        need("D4", size < count and (form == 2 or (form == 3 and depth < 3)))
        if form == 2:
            return decode_exponents(take(size), count)
        mask, values = plane(-(-count // 8), depth + 1), plane(size, depth + 1)
        marks = [mask[n // 8] >> n % 8 & 1 for n in range(count)]
        need("D4", sum(marks) == size)
        values = iter(values)
        return bytes(next(values) if mark else 0 for mark in marks)

    planes = [plane(len(base) // width, 0) for _ in range(width)]
    need("D3", not stream.read())
    folded = np.frombuffer(bytes(itertools.chain(*zip(*planes, strict=True))), f"<u{width}")
    change = np.where(folded % 2, -(folded.astype(int) + 1) // 2, folded // 2)
    return (np.frombuffer(base, f"<i{width}") + change).astype(f"<i{width}").tobytes()


DECODERS = {2: decode_planes, 3: decode_exponents, 4: decode_differences}


def read_vocabulary(record, features):
    need("V1", map_of(record, rule=str))
    need("V0", record["rule"] in ("longest", "first", "tiktoken", "tokenizers"))
    need("V1", map_of(record, unknown_byte=int, special_tokens=dict, definition=str))
    segments, ids, special = record.get("segments"), record.get("ids"), record["special_tokens"]
    need("V1", array_of(segments, bytes) and array_of(ids, int) and array_of([*special], str))
    need("V1", array_of([*special.values()], int))
    need("V1", type(record.get("unknown_token", "")) in (int, NIL))
    need("V2", len(segments) == len(ids))
    filled = [item for item in segments if item or record["rule"] != "tiktoken"]
    need("V3", all(1 <= len(item) <= 4096 for item in [*filled, *map(str.encode, special)]))
    need("M4", filled == segments or "empty_tokens" in features)
    used = [*ids, *special.values()]
    need("V4", all(0 <= item < 2**31 for item in [*used, record["unknown_token"] or 0]))
    need("V5", len(set(used)) == len(used))
    need("V6", len(set(segments)) == len(segments) or record["rule"] == "tokenizers")
    need("V7", 0 <= record["unknown_byte"] <= 255)
    need("V8", (record["definition"] == "") == (record["rule"] in ("longest", "first")))
    keys = ("rule", "ids", "unknown_token", "unknown_byte", "special_tokens", "definition")
    template = record.get("template", [[], []])
    need("V9", row_of(template, list, list) and all(array_of(side, int) for side in template))
    need("V9", {*template[0], *template[1]} <= set(used))
    need("M4", not any(template) or "templates" in features)
    keys += ("template",) * any(template)
    return {key: record[key] for key in keys} | {"segments": [item.hex() for item in segments]}


def check_location(location):
    need("R1", len(location.encode()) <= 1024 and not re.search(r"[\\:\0-\x1f]", location))
    need("R1", all(name.strip(". ") for name in location.split("/")))


def read_safetensors(raw):
    """A dict of (dims, data_type, bytes)."""
    start = 8 + int.from_bytes(raw[:8], "little")
    header, data = json.loads(raw[8:start]), raw[start:]
    header.pop("__metadata__", None)
    return {
        name: (one["shape"], OF_SAFETENSORS[one["dtype"]], data[slice(*one["data_offsets"])])
        for name, one in header.items()
    }


class TorchFile(pickle.Unpickler):
    """`load` gives the tree, with (dims, data_type, bytes) for each tensor. It imports nothing."""

    def __init__(self, raw):
        with zipfile.ZipFile(io.BytesIO(raw)) as archive:
            self.parts = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
        super().__init__(io.BytesIO(self.parts["data.pkl"]))

    def find_class(self, module, name):
        known = {"OrderedDict": OrderedDict, "_rebuild_tensor_v2": self.tensor}
        known |= {"_rebuild_parameter": lambda tensor, *_: tensor}
        return known.get(name) or OF_TORCH[name.removesuffix("Storage")]

    def persistent_load(self, storage):
        return storage[1], self.parts[f"data/{storage[2]}"]

    @staticmethod
    def tensor(storage, offset, dims, strides, *_):
        (code, data), width = storage, WIDTH[storage[0]]
        view = np.ndarray(dims, f"V{width}", data, offset * width, [n * width for n in strides])
        return list(dims), code, view.tobytes()


class Container:
    """All but the tree: `data` by address, and `tensors` as (dims, data_type, bytes) by number."""

    def __init__(self, path, referred_to=False):
        raw = Path(path).read_bytes()
        need("H1", raw.startswith(MAGIC) and len(raw) >= 96)
        need("H2", xxhash.xxh3_64_intdigest(raw[:56]) == int.from_bytes(raw[56:64], "little"))
        need("H3", raw[8:10] == b"\1\0")
        offset, length, checksum, magic = struct.unpack("<QQQ8s", raw[-32:])
        need("E1", magic == MAGIC)
        need("E2", offset >= 64 and offset + length + 32 == len(raw))
        need("E3", xxhash.xxh3_64_intdigest(raw[offset:-32]) == checksum)
        self.digest = xxhash.xxh3_128_digest(raw[offset:-32])
        top = attempt("M1", msgpack.unpackb, raw[offset:-32], object_pairs_hook=distinct_map)
        check_msgpack(top)
        need("M2", type(top) is dict and array_of(top.get("features"), str))
        self.manifest, self.features = top, top["features"]
        need("M3", set(self.features) <= FEATURES)
        need("M2", map_of(top, chunks=list, lists=list) and array_of(top.get("vocabularies"), dict))
        need("M2", "tree" in top and "metadata" in top)
        if (clock := top.get("clock")) is not None:
            need("M2", row_of(clock, float, float) and all(0 <= time < 1e15 for time in clock))
        need("R4", not (referred_to and NEED_OTHER_FILES & set(self.features)))
        self.directory = Path(path).parent
        if "differences" in self.features:
            need("D1", row_of(top.get("base"), str, bytes, str) and len(top["base"][1]) == 16)
            if top["base"][0]:
                check_location(top["base"][0])
        self.data = self.read_chunks(raw, offset)
        self.groups = self.read_groups(top.get("copies")) if "grids" in self.features else None
        self.copies = list(self.read_lists(Path(path).parent))
        self.tensors = [copies[0] for copies in self.copies]
        self.world_size, self.replicas = self.read_replicas(top.get("replicas"))

    def read_folder(self):
        """Each link's path, and its tensor."""
        need("K1", row_of(self.manifest.get("folder"), str, str, list, list))
        location, token, files, links = self.manifest["folder"]
        need("K1", re.fullmatch("[0-9a-f]{1,32}", token))
        need("K1", all(row_of(row, str, int, bytes) for row in files))
        need("K1", all(sizes([size]) and len(digest) == 16 for _, size, digest in files))
        need("K1", len(names := {row[0] for row in files}) == len(files))
        for name in [*names, *filter(None, [location])]:
            check_location(name)
        contents = []
        for name, size, digest in files:
            places = (self.directory / folder / name for folder in (f".replaced/{token}", location))
            need("K4", path := next(filter(os.path.isfile, places), None))
            contents.append(raw := path.read_bytes())
            need("K4", len(raw) == size and xxhash.xxh3_128_digest(raw) == digest)
        for row in links:
            need("K2", type(row) is list and row_of(row[:5], list, int, list, list, int))
            path, file, keys, dims, code, *place = row
            need("K2", path and array_of(path + keys, str, int) and 0 <= file < len(files))
            need("K2", code in NAME and fits(dims, WIDTH[code]))
            need("K2", place in ([], ["accelerator"], ["pinned"]))
            try:
                raw = contents[file]
                found = TorchFile(raw).load() if raw.startswith(b"PK") else read_safetensors(raw)
                its_dims, its_code, data = functools.reduce(operator.getitem, keys, found)
            except (LookupError, TypeError, ValueError) as error:
                raise Refused("K5") from error
            need("K5", (its_dims, its_code) == (dims, code))
            yield path, Linked(file, tuple(keys), tuple(place), tuple(dims), code, data)

    def read_groups(self, groups):
        need("G1", array_of(groups, list))
        for group in groups:
            need("G1", all(row_of(row, str, bytes) and len(row[1]) == 16 for row in group))
            need("G1", len(dict(group)) == len(group))
            for location, _ in group:
                check_location(location)
        return groups

    def read_replicas(self, field):
        if field is None:
            return 0, []
        need("Q1", row_of(field, int, list) and sizes(field[:1]))
        world_size, rows = field
        for row in rows:
            need("Q1", sizes(row) and len(row) == 3)
            need("Q1", row[0] < world_size and max(row[1:]) < len(self.tensors))
            need("Q2", len(self.copies[row[1]]) == len(self.copies[row[2]]) == 1)
            need("Q2", self.tensors[row[1]][:2] == self.tensors[row[2]][:2])
        need("Q3", len({(rank, number) for rank, number, _ in rows}) == len(rows))
        need("Q3", len({other for _, _, other in rows}) == len(rows))
        return world_size, rows

    def read_chunks(self, raw, manifest_offset):
        rows, data, at = self.manifest["chunks"], bytearray(64), 64
        for row in rows:
            need("C1", type(row) is list and row_of(row[:4], *[int] * 4) and min(row[:4]) >= 0)
            length, stored, codec = row[:3]
            need("C2", length % 64 == 0 and 64 <= length <= 2**24)
            fitting = {0: stored == length, 1: stored == 0}
            need("C3", fitting.get(codec, codec in DECODERS and 0 < stored < length))
            need("M4", codec != 3 or "exponents" in self.features)
            need("M4", codec != 4 or "differences" in self.features)
            need("M4", codec == 0 or "compression" in self.features)
        need("C4", 64 + sum(row[1] for row in rows) == manifest_offset)
        for length, size, codec, checksum, *more in rows:
            stored, at = raw[at : at + size], at + size
            need("C5", xxhash.xxh3_64_intdigest(stored) == checksum)
            known = self.base_bytes(length, *more[:1]) if codec == 4 else length
            data += DECODERS[codec](stored, known) if codec > 1 else stored or bytes(length)
        return data

    def base_bytes(self, length, ranges=None):
        need("D2", array_of(ranges, list) and 1 <= len(ranges) <= 256)
        need("D2", all(sizes(one) and len(one) == 3 and one[2] for one in ranges))
        edges = [edge for start, _, count in ranges for edge in (start, start + count)]
        need("D2", [*edges, length] == sorted([*edges, length]))
        found = bytearray(length)
        for start, address, count in ranges:
            by_tensors = "base_tensors" in self.features
            need("D7" if by_tensors else "D5", 64 <= address <= len(self.base) - count)
            need("D7", not by_tensors or start % 64 == address % 64 == count % 64 == 0)
            found[start : start + count] = self.base[address : address + count]
        return found

    @functools.cached_property
    def base(self):
        location, digest, _ = self.manifest["base"]
        if "base_tensors" in self.features:
            return data_of_tensors(self.directory / location, digest)
        try:
            other = Container(self.directory / location, referred_to=True)
        except (Refused, OSError) as error:
            raise Refused("D6" if error.args[0] == "R4" else "D5") from error
        need("D5", other.digest == digest)
        return other.data

    def read_lists(self, directory):
        reached = 64
        for entry in self.manifest["lists"]:
            need("L1", map_of(entry, location=str, digest=bytes, tensors=list))
            start, length = entry.get("byte_offset"), entry.get("byte_length")
            need("L1", sizes([start, length]) and start % 64 == 0)
            need("L1", len(entry["digest"]) == (16 if entry["location"] else 0))
            files = [(entry["location"], entry["digest"])]
            if self.groups is not None and (group := entry.get("copies")) is not None:
                need("G1", sizes([group]) and group < len(self.groups) and entry["location"])
                files += self.groups[group]
            if entry["location"]:
                contents = [self.referred(directory, *file).data for file in files]
                need("R3", 64 <= start <= start + length <= min(map(len, contents)))
            else:
                need("L2", reached <= start <= start + length <= len(self.data))
                contents, reached = [self.data], start + length
            end = 0
            for row in entry["tensors"]:
                need("L3", type(row) is list and row_of(row[1:4], int, int, int) and row[1] in NAME)
                dims, code, offset, size = row[:4]
                need("L4", fits(dims, WIDTH[code]))
                need("L5", size == prod(dims) * WIDTH[code])
                need("L6", offset % 64 == 0 and end <= offset <= offset + size <= length)
                end = offset + size
                yield [(dims, code, bytes(data[start + offset : start + end])) for data in contents]

    def referred(self, directory, location, digest):
        need("M4", "references" in self.features)
        check_location(location)
        try:
            need("R2", (directory / location).is_file())
            other = Container(directory / location, referred_to=True)
        except (Refused, OSError) as error:
            raise Refused(error.args[0] if error.args[0] in ("R4", "C5") else "R2") from error
        need("R2", other.digest == digest)
        return other


def data_of_tensors(path, digest):
    """Of a `.tsf` base, this reader takes only whole tensors in dicts and lists."""

    def named(node, keys):
        match node:
            case ["tensor", number, *_]:
                yield ".".join(keys), *base.tensors[number]
            case ["dict", *items] | ["ordered", _, *items]:
                for key, item in zip(items[::2], items[1::2], strict=True):
                    yield from named(item, [*keys, str(key)])
            case ["list" | "tuple", *items]:
                for position, item in enumerate(items):
                    yield from named(item, [*keys, str(position)])

    try:
        if (raw := path.read_bytes()).startswith(MAGIC):
            base = Container(path)
            tensors, own_digest = named(base.manifest["tree"], []), base.digest
        else:
            tensors = [(name, *tensor) for name, tensor in read_safetensors(raw).items()]
            own_digest = None
    except (Refused, OSError, LookupError, ValueError) as error:
        raise Refused("D7") from error
    tensors = sorted(tensors, key=lambda row: row[0])
    rows = [[*row[:3], xxhash.xxh3_128_digest(row[3])] for row in tensors]
    need("D7", digest in (own_digest, xxhash.xxh3_128_digest(msgpack.packb(rows))))
    return bytes(64) + b"".join(row[3] + bytes(-len(row[3]) % 64) for row in tensors)


class Tree:
    """Turns nodes into their JSON form. `plain` is set inside metadata."""

    def __init__(self, file):
        self.file, self.ties, self.owners = file, {}, {}
        self.vocabularies = [
            read_vocabulary(item, file.features) for item in file.manifest["vocabularies"]
        ]

    def read(self, node, plain=False):
        torch_tags = ("dtype", "device", "size", "tensor", "sharded", "grid", "coo", "csr")
        need("T6", not (plain and type(node) is list and node and node[0] in torch_tags))
        match node:
            case None | bool() | str():
                return node
            case int() | float():
                return {type(node).__name__: repr(node)}
            case bytes():
                return {"bytes": node.hex()}
            case ["dict" | "counter" as tag, *items]:
                return {tag: self.pairs(items, plain)}
            case ["ordered", metadata, *items]:
                return {"metadata": self.read(metadata, True), "ordered": self.pairs(items, plain)}
            case ["list" | "tuple" as tag, *items]:
                return {tag: [self.read(item, plain) for item in items]}
            case ["set" | "frozenset" as tag, *items]:
                return {tag: sorted(self.keys(items), key=lambda key: json.dumps(key))}
            case ["object", str(name), parts, details]:
                need("M4", "objects" in self.file.features)
                form = {"object": name, "parts": self.read(parts, plain)}
                return form | {"details": self.read(details, True)}
            case ["int", bytes(data)]:
                return {"int": str(int.from_bytes(data, "little", signed=True))}
            case ["complex", float(real), float(imaginary)]:
                return {"complex": [repr(real), repr(imaginary)]}
            case ["scalar", code, bytes(data)] if type(code) is int and code in NAME:
                need("T5", code not in NOT_NUMPY)
                need("T1", len(data) == WIDTH[code])
                return {"scalar": NAME[code], "data": data.hex()}
            case ["dtype", code] if type(code) is int and code in NAME:
                return {"dtype": NAME[code]}
            case ["device", str(name)] if re.fullmatch("[a-z_]{1,32}(:[0-9]{1,3})?", name):
                return {"device": name}
            case ["size", *items] if all(type(n) is int and -(2**63) <= n < 2**63 for n in items):
                return {"size": [str(item) for item in items]}
            case ["vocabulary", number] if type(number) is int:
                need("T4", 0 <= number < len(self.vocabularies))
                return {"vocabulary": self.vocabularies[number]}
            case ["tensor", number, *options] if options == [] or row_of(options, dict):
                return self.dense(number, *self.numbered(number), *options or [{}])
            case ["sharded", dims, code, list(shards), dict(options)] if type(code) is int:
                need("T1", code in NAME and fits(dims, WIDTH[code]))
                need("M4", "shards" in self.file.features)
                data = self.assemble(dims, code, shards)
                return self.dense(str(shards), dims, code, data, options)
            case ["grid", dims, code, list(cuts), list(runs), dict(options)] if type(code) is int:
                need("T1", code in NAME and fits(dims, WIDTH[code]))
                need("M4", {"shards", "grids"} <= set(self.file.features))
                data = self.grid(dims, code, cuts, runs)
                return self.dense(str([cuts, runs]), dims, code, data, options)
            case ["coo" | "csr" as tag, dims, list(parts), dict(options)] if fits(dims, 1):
                return self.sparse(tag, dims, parts, options)
            case Linked():
                return self.dense(node, node.dims, node.code, node.data, {})
        raise Refused("T1")

    def put(self, node, path, tensor):
        """Put a link's tensor in the place of its nil, in a tree that has been read once."""
        for key in path:
            match node:
                case ["dict" | "counter", *items] | ["ordered", _, *items]:
                    keys, first = map(self.value_of_key, items[::2]), len(node) - len(items) + 1
                    places = dict(zip(keys, itertools.count(first, 2), strict=False))
                case ["list", *items]:
                    places = dict(enumerate(range(1, len(node))))
                case _:
                    places = {}
            need("K3", key in places)
            holder, at = node, places[key]
            node = holder[at]
        need("K3", node is None)
        holder[at] = tensor

    def pairs(self, items, plain):
        need("T1", len(items) % 2 == 0)
        values = [self.read(item, plain) for item in items[1::2]]
        return [list(pair) for pair in zip(self.keys(items[::2]), values, strict=True)]

    def keys(self, nodes):
        forms = [self.read(node) for node in nodes]
        need("T3", len({self.value_of_key(node) for node in nodes}) == len(nodes))
        return forms

    def value_of_key(self, node, counts=True):
        match node:
            case ["tuple", *items]:
                return tuple(self.value_of_key(item, counts) for item in items)
            case ["object", _, parts, details]:
                self.value_of_key(details, counts=False)
                return self.value_of_key(parts, counts)
            case ["int", data]:
                node = int.from_bytes(data, "little", signed=True)
            case ["scalar", code, data]:
                node = np.frombuffer(data, NAME[code]).item()
        need("T2", type(node) is not list and (node == node or not counts))
        return node

    def numbered(self, number):
        need("T1", type(number) is int)
        need("T4", 0 <= number < len(self.file.tensors))
        return self.file.tensors[number]

    def options(self, options, dims, code):
        kind, grad = options.get("kind", "tensor"), options.get("requires_grad", False)
        need("T5", kind in ("tensor", "parameter") or (kind == "numpy" and code not in NOT_NUMPY))
        need("T5", grad is False or (grad is True and re.search("float|complex", NAME[code])))
        need("T5", type(options.get("coalesced", False)) is bool)
        rising = list(range(len(dims)))
        order = rising if options.get("order") is None else options["order"]
        need("T5", array_of(order, int) and sorted(order) == rising)
        return {"kind": kind, "requires_grad": grad and kind != "numpy"}, order

    def dense(self, identity, dims, code, data, options):
        form, order = self.options(options, dims, code)
        form |= {"tensor": NAME[code], "dims": [str(dim) for dim in dims]}
        if len(data) > 256:
            form["sha256"] = hashlib.sha256(data).hexdigest()
        else:
            form["data"] = data.hex()
        if data and identity is not None:
            form["order"] = [axis for axis in order if dims[axis] > 1]
            form["memory"] = self.ties.setdefault(identity, len(self.ties))
        return form

    def assemble(self, dims, code, shards):
        need("T1", all(row_of(shard, list, int) for shard in shards))
        need("S1", len({number for _, number in shards}) == len(shards))
        cells = {}
        for offsets, number in shards:
            shape, its_code, data = self.numbered(number)
            need(
                "S1",
                its_code == code and sizes(offsets) and len(shape) == len(offsets) == len(dims),
            )
            need("S1", self.owners.setdefault(number, shards) == shards)
            need("S2", data)
            cells[tuple((at, at + n) for at, n in zip(offsets, shape, strict=True))] = data
        if not prod(dims):
            need("S2", not shards)
            return b""
        extents = [sorted({cell[axis] for cell in cells}) for axis in range(len(dims))]
        for dim, along in zip(dims, extents, strict=True):
            need("S2", [0] + [end for _, end in along] == [start for start, _ in along] + [dim])
        need("S2", len(shards) == len(cells) == prod(map(len, extents)))
        return self.whole(dims, code, cells)

    def grid(self, dims, code, cuts, runs):
        need("T1", array_of(cuts, list) and all(sizes(run) and len(run) == 4 for run in runs))
        need("T1", all(sizes(cut) and len(cut) == 2 for along in cuts for cut in along))
        need("G2", [sum(map(prod, along)) for along in cuts] == dims and all(dims))
        need("G2", all(all(cut) for along in cuts for cut in along))
        shards = []
        for number, first, step, count in runs:
            need("S1", self.numbered(number)[1] == code)
            need("S1", self.owners.setdefault(number, [cuts, runs]) == [cuts, runs])
            need(
                "G3", step and count and first + (count - 1) * step < len(self.file.copies[number])
            )
            shards += [(number, first + n * step) for n in range(count)]
        need("G3", len(set(shards)) == len(shards) == prod(sum(n for _, n in one) for one in cuts))
        lengths = ([size for size, n in along for _ in range(n)] for along in cuts)
        extents = (itertools.pairwise(itertools.accumulate(one, initial=0)) for one in lengths)
        cells = {}
        for cell, (number, copy) in zip(itertools.product(*extents), shards, strict=True):
            shape, _, cells[cell] = self.file.copies[number][copy]
            need("G4", shape == [end - start for start, end in cell])
        return self.whole(dims, code, cells)

    def whole(self, dims, code, cells):
        whole = np.empty(dims, f"V{WIDTH[code]}")
        for cell, data in cells.items():
            block = whole[(*(slice(*extent) for extent in cell), ...)]
            block[...] = np.frombuffer(data, whole.dtype).reshape(block.shape)
        return whole.tobytes()

    def sparse(self, tag, dims, nodes, options):
        need("X1", len(nodes) == (2 if tag == "coo" else 3))
        for node in nodes:
            need("X1", type(node) is list and node[:1] == ["tensor"])
            ties, self.ties = self.ties, {}
            self.read(node)
            self.ties = ties
            need("X1", len(node) == 2 or "kind" not in node[2])
        *indices, (shape, code, _) = parts = [self.numbered(node[1]) for node in nodes]
        form, _ = self.options(options, dims, code)
        need("X1", form["kind"] != "numpy")
        need("X1", {part[1] for part in indices} in ([{4}] if tag == "coo" else [{3}, {4}]))
        first, last = indices[0][0], indices[-1][0]
        numbers = [np.frombuffer(data, NAME[kind]).tolist() for _, kind, data in indices]
        if tag == "coo":
            need("X1", len(first) == 2 and first[0] <= len(dims))
            (rank, nnz), form["coalesced"] = first, options.get("coalesced", False)
            need("X1", shape == [nnz, *dims[rank:]])
            need("X2", all(0 <= n < dims[at // nnz] for at, n in enumerate(numbers[0])))
            rows = [[numbers[0][at::nnz] for at in range(nnz)]] if form["coalesced"] else []
        else:
            need("X1", last and len(dims) > len(last))
            *batch, nnz = last
            count, width, *dense = dims[len(batch) :]
            need("X1", dims[: len(batch)] == batch and first == [*batch, count + 1])
            need("X1", shape == [*batch, nnz, *dense])
            need("X2", all(0 <= column < width for column in numbers[1]))
            rows = []
            for at in range(prod(batch)):
                starts = numbers[0][at * (count + 1) : (at + 1) * (count + 1)]
                need("X2", starts[0] == 0 and starts[-1] == nnz and starts == sorted(starts))
                rows += [numbers[1][at * nnz :][a:b] for a, b in itertools.pairwise(starts)]
        need("X2", all(a < b for row in rows for a, b in itertools.pairwise(row)))
        parts = [self.dense(None, *part, {}) for part in parts]
        return form | {tag: parts, "dims": [str(dim) for dim in dims]}


def read(path, rank=None):
    """The file's content in JSON form; raises Refused if it breaks a rule.

    `rank` is the reader's rank and the number of ranks, if it is one of a job's.
    """
    file = Container(path)
    own = {n: file.tensors[other] for r, n, other in file.replicas if (r, file.world_size) == rank}
    file.tensors = [own.get(number, tensor) for number, tensor in enumerate(file.tensors)]
    if "folder" in file.features:
        (unlinked := Tree(file)).read(file.manifest["tree"])
        for link in file.read_folder():
            unlinked.put(file.manifest["tree"], *link)
    tree, metadata = Tree(file), file.manifest["metadata"]
    need("T6", type(metadata) is list and metadata[:1] == ["dict"])
    return {"tree": tree.read(file.manifest["tree"]), "metadata": tree.read(metadata, True)}


if __name__ == "__main__":
    sys.set_int_max_str_digits(0)
    try:
        print(json.dumps(read(sys.argv[1]), indent=1))
    except Refused as refusal:
        sys.exit(f"{sys.argv[1]} breaks rule {refusal}")
