"""`.tsf` files put together byte by byte, without the library, and with no rule checked."""

import io
import json
import struct
import zipfile

import msgpack
from xxhash import xxh3_64_intdigest, xxh3_128_digest

MAGIC = b"\x89TSF\r\n\x1a\n"
UINT8, INT16, INT32, INT64, FLOAT32, COMPLEX32, BOOL, BFLOAT16 = 0, 2, 3, 4, 6, 8, 11, 15
ABSENT = object()


def header(major=1, minor=0, reserved=bytes(44)):
    fields = MAGIC + struct.pack("<HH", major, minor) + reserved
    return fields + struct.pack("<Q", xxh3_64_intdigest(fields))


def seal(manifest, stored=b"", head=None):
    """A file around these bytes, with the right footer."""
    footer = struct.pack("<QQQ", 64 + len(stored), len(manifest), xxh3_64_intdigest(manifest))
    return (head or header()) + stored + manifest + footer + MAGIC


def unseal(file):
    """A file's manifest and its chunks' stored bytes."""
    offset = int.from_bytes(file[-32:-24], "little")
    return file[offset:-32], file[64:offset]


def digest(file):
    return xxh3_128_digest(unseal(file)[0])


def changed(fields, **changes):
    return {key: value for key, value in (fields | changes).items() if value is not ABSENT}


def file(tree=None, stored=b"", head=None, **changes):
    """By default the stored bytes are one raw chunk."""
    fields = {
        "features": [],
        "chunks": [chunk(stored)] if stored else [],
        "lists": [],
        "tree": tree,
        "metadata": ["dict"],
        "vocabularies": [],
    }
    return seal(msgpack.packb(changed(fields, **changes)), stored, head)


def chunk(stored, length=None, codec=0):
    length = len(stored) if length is None else length
    return [length, len(stored), codec, xxh3_64_intdigest(stored)]


def tensor_list(*tensors, **changes):
    fields = {"location": "", "digest": b"", "byte_offset": 64, "byte_length": 64}
    return changed(fields | {"tensors": list(tensors)}, **changes)


def with_tensors(tree, *tensors, **changes):
    """A file with one list. Each tensor is (dims, data_type, bytes)."""
    stored, rows = b"", []
    for dims, data_type, data in tensors:
        rows.append([dims, data_type, len(stored), len(data)])
        stored += data + bytes(-len(data) % 64)
    return file(tree, stored, lists=[tensor_list(*rows, byte_length=len(stored))], **changes)


def integers(dims, *values, data_type=INT64):
    code = {INT64: "q", INT32: "i", INT16: "h"}[data_type]
    return dims, data_type, struct.pack(f"<{len(values)}{code}", *values)


def floats(dims, *values):
    return dims, FLOAT32, struct.pack(f"<{len(values)}f", *values)


def reference(location, target, *tensors, **changes):
    """A file whose tree is its first tensor, which lies in the file `target`."""
    fields = {"location": location, "digest": digest(target)} | changes
    lists = [tensor_list(*tensors or [[[2], FLOAT32, 0, 8]], **fields)]
    return file(["tensor", 0], features=["references"], lists=lists)


def grid(dims, cuts, runs, files, **changes):
    """A float32 grid. Tensors 0 and 1 are the first two floats and the first one in `files`."""
    (location, first), *others = ([name, digest(data)] for name, data in files.items())
    both = {"location": location, "digest": first, "copies": changes.pop("group", 0)}
    fields = {
        "features": ["references", "shards", "grids"],
        "lists": [tensor_list([[n, 1], FLOAT32, 0, 4 * n], **both) for n in (2, 1)],
        "copies": [others],
    }
    return file(["grid", dims, FLOAT32, cuts, runs, {}], **fields | changes)


def frame(byte, count, declared=None):
    """A zstd frame of one byte repeated, as run-length blocks, the same for any zstd version."""
    data = b"\x28\xb5\x2f\xfd\xe0" + struct.pack("<Q", count if declared is None else declared)
    while count:
        taken = min(count, 1 << 17)
        count -= taken
        data += (taken << 3 | 2 | (not count)).to_bytes(3, "little") + bytes([byte])
    return data


def planes(*parts):
    return struct.pack(f"<B{len(parts)}I", len(parts), *map(len, parts)) + b"".join(parts)


def level(*codes):
    """One group of a level of the codec "exponents". The codes that are left out are 0."""
    masks = (sum((code >> bit & 1) << at for at, code in enumerate(codes)) for bit in (0, 1))
    return struct.pack("<2Q", *masks)


def exponents(stored, length=64, tensor=None, features=("compression", "exponents")):
    return compressed(stored, length, tensor, 3, features)


def sparse_plane(size, mask, values):
    return b"\3" + struct.pack("<I", size) + mask + values


def differences(stored, base, location, ranges=((0, 64, 64),), tensor=([64], UINT8), **changes):
    """A file whose tree is one tensor of 64 bytes, as differences from the file `base`."""
    fields = {
        "features": ["compression", "differences"],
        "chunks": [[*chunk(stored, 64, 4), ranges]],
        "lists": [tensor_list([*tensor, 0, 64])],
        "base": [location, digest(base), "base.tsf"],
    }
    return file(["tensor", 0], stored, **fields | changes)


def compressed(stored, length=128, tensor=None, codec=2, features=("compression",)):
    """A file whose tree is one tensor, which fills one chunk."""
    row = [*(tensor or ([length], UINT8)), 0, length]
    lists = [tensor_list(row, byte_length=length)]
    chunks = [chunk(stored, length, codec)]
    return file(["tensor", 0], stored, features=features, chunks=chunks, lists=lists)


def vocabulary(features=(), **changes):
    record = {
        "rule": "longest",
        "segments": [b"a", b"ab", b"\xff"],
        "ids": [0, 5, 2],
        "unknown_token": 7,
        "unknown_byte": 63,
        "special_tokens": {"<end>": 6},
        "definition": "",
    }
    return file(["vocabulary", 0], features=features, vocabularies=[changed(record, **changes)])


def safetensors(tensors):
    """Such a file of (dims, data_type, bytes) by name."""
    header, data = {}, b""
    for name, (dims, data_type, own) in tensors.items():
        dtype, offsets = {UINT8: "U8", FLOAT32: "F32"}[data_type], [len(data), len(data + own)]
        header[name], data = {"dtype": dtype, "shape": dims, "data_offsets": offsets}, data + own
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def torch_file(data):
    """What `torch.save` writes for `{0: [tensor]}`, where the tensor has these float32 bytes."""
    count = b"K" + bytes([len(data) // 4])
    storage = b"(X\7\0\0\0storagectorch\nFloatStorage\nX\1\0\0\x000X\3\0\0\0cpu" + count + b"tQ"
    layout = b"K\0" + count + b"\x85K\1\x85\x89ccollections\nOrderedDict\n)R"
    tensor = b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + layout + b"tR"
    parts = {"data.pkl": b"\x80\2}K\0]" + tensor + b"as.", "data/0": data, "version": b"3\n"}
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for name, content in parts.items():
            entry = zipfile.ZipInfo(f"archive/{name}")
            entry.create_system = 3  # As on Unix, so that the bytes are the same everywhere.
            archive.writestr(entry, content)
    return out.getvalue()


def with_folder(tree, files, links, location="data", token="0a"):
    """A file that commits `files`, which are bytes by name, or else the rows for them."""
    if type(files) is dict:
        files = [[name, len(data), xxh3_128_digest(data)] for name, data in files.items()]
    folder = [location, token, files, links]
    return file(tree, head=header(minor=2), features=["folder"], folder=folder)


def nested(depth, tag="list"):
    """A file whose tree is `depth` containers inside each other, deeper than msgpack packs."""
    manifest, _ = unseal(file("@"))
    opening = msgpack.packb([tag, None])[:-1]
    return seal(manifest.replace(msgpack.packb("@"), opening * depth + b"\xc0"))
