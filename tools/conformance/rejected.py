"""Files that a reader must refuse. Each breaks the rule that its name starts with.

Checksums are right unless the rule is about one.
"""

import math
import struct

import msgpack
from xxhash import xxh3_128_digest

from . import forge
from .accepted import EARLIER_MODEL, MODEL, PAIR, RANKS, TARGET
from .forge import (
    ABSENT,
    COMPLEX32,
    FLOAT32,
    INT32,
    UINT8,
    chunk,
    compressed,
    exponents,
    file,
    floats,
    frame,
    integers,
    level,
    planes,
    reference,
    seal,
    sparse_plane,
    tensor_list,
    vocabulary,
    with_tensors,
)

EMPTY, _ = forge.unseal(file())
DATA = bytes(range(128))
RELAY = file(
    None,
    DATA,
    features=["references"],
    lists=[tensor_list(location="pair.tsf", digest=forge.digest(TARGET))],
)
BY_TENSORS = ["compression", "differences", "base_tensors"]
NEEDS_A_NEWER_READER = ("H3", "M3", "V0")


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


def with_lists(*lists):
    return file(None, DATA, lists=list(lists))


def with_rows(*rows):
    return with_lists(tensor_list(*rows, byte_length=128))


def with_options(options, tensor=PAIR):
    return with_tensors(["tensor", 0, options], tensor)


def sharded(dims, cells, *tensors, features=("shards",)):
    return with_tensors(["sharded", dims, FLOAT32, cells, {}], *tensors, features=features)


def grid(dims=(8, 1), rows=((2, 4),), runs=((0, 0, 1, 4),), **changes):
    return forge.grid(dims, [rows, [[1, 1]]], runs, RANKS, **changes)


def differences(stored=b"\1\0", base=TARGET, location="data/pair.tsf", **changes):
    return forge.differences(stored, base, location, **changes)


CHANGES = differences(location="pair.tsf")


LINK = [[0], 0, ["b"], [2], FLOAT32]
ROW = ["model.safetensors", len(MODEL), xxh3_128_digest(MODEL)]


def folder(*links, tree=("list", None), files=(ROW,), **changes):
    return forge.with_folder(tree, files, links or [LINK], **changes)


COMMIT = file(None, DATA, features=["folder"], folder=["", "0a", [], []])


def sparse(layout, dims, *parts, **options):
    nodes = [["tensor", number] for number in range(len(parts))]
    return with_tensors([layout, dims, nodes, options], *parts)


def csr(starts, columns):
    return sparse("csr", [3, 3], integers([4], *starts), integers([2], *columns), PAIR)


CASES = {
    "H1-empty": b"",
    "H1-text-mode-transfer": file().replace(b"\r\n", b"\n"),
    "H1-header-alone": forge.header(),
    "H2-damaged-version": flipped(file(), 9),
    "H3-version-2": file(head=forge.header(major=2)),
    "E1-cut-short": TARGET[:-1],
    "E2-byte-before-the-footer": file()[:-32] + b"\0" + file()[-32:],
    "E2-length-wraps-around": (
        file()[:-32] + struct.pack("<QQ", 2**64 - 1, len(EMPTY) + 65) + file()[-16:]
    ),
    "E3-damaged-manifest": flipped(file(), 70),
    "M1-two-values": seal(EMPTY + b"\xc0"),
    "M1-cut-short": seal(EMPTY[:-1]),
    "M1-array-longer-than-the-file": seal(b"\xdd\xff\xff\xff\xff"),
    "M1-invalid-utf-8": seal(forge.unseal(file("@"))[0].replace(b"@", b"\xff")),
    "M1-repeated-key": seal(b"\x87" + EMPTY[1:] + b"\xa4tree\1"),
    "M1-integer-key": file(more={1: 2}),
    "M1-extension": file(more=msgpack.ExtType(5, b"")),
    "M1-timestamp": file(more=msgpack.Timestamp(1)),
    "M2-not-a-map": seal(b"\x90"),
    "M2-no-tree": file(ABSENT),
    "M2-feature-is-a-number": file(features=[1]),
    "M2-clock-is-nan": file(clock=[0.0, math.nan]),
    "M3-unknown-feature": file(features=["holograms"], chunks="of a new kind"),
    "M4-compression": file(chunks=[chunk(b"", 64, 1)]),
    "M4-references": file(
        lists=[tensor_list(location="data/pair.tsf", digest=forge.digest(TARGET))]
    ),
    "M4-shards": sharded([2], [[[0], 0]], PAIR, features=[]),
    "C1-short-row": file(None, DATA, chunks=[[128, 128, 0]]),
    "C1-boolean-codec": file(None, DATA, chunks=[chunk(DATA, codec=False)]),
    "C1-negative-length": file(features=["compression"], chunks=[chunk(b"", -64, 1)]),
    "C2-unaligned": file(None, DATA[:100]),
    "C2-empty": file(chunks=[chunk(b"")]),
    "C2-too-long": file(features=["compression"], chunks=[chunk(b"", 2**24 + 64, 1)]),
    "C3-unknown-codec": file(None, DATA, features=["compression"], chunks=[chunk(DATA, 256, 9)]),
    "C3-raw-but-shorter": file(None, DATA, chunks=[chunk(DATA, 2**24)]),
    "C3-planes-that-save-nothing": compressed(DATA),
    "C4-more-than-the-file-holds": file(None, DATA, chunks=[[2**24, 2**24, 0, 0]]),
    "C4-bytes-in-no-chunk": file(None, DATA, chunks=[chunk(DATA[:64])]),
    "C5-damaged-tensor": flipped(TARGET, 64),
    "C5-damaged-padding": flipped(TARGET, 127),
    "P1-width-3": compressed(planes(*[frame(0, 64)] * 3), 192),
    "P1-byte-left-over": compressed(planes(frame(0, 128)) + b"\0"),
    "P1-sizes-cut-short": compressed(b"\x08\0\0"),
    "P2-not-a-frame": compressed(planes(b"no zstd here")),
    "P2-declares-a-terabyte": compressed(planes(frame(0, 128, declared=2**40))),
    "P2-declares-no-size": compressed(planes(b"\x28\xb5\x2f\xfd\0\0\3\4\0\0")),
    "P2-inflates-past-its-size": compressed(planes(frame(0, 2**20, declared=128))),
    "P2-gives-too-little": compressed(planes(frame(0, 100, declared=128))),
    "P2-second-frame": compressed(planes(frame(0, 128) * 2)),
    "M4-exponents": exponents(b"\1" + bytes(13) + level(), features=["compression"]),
    "F1-width-8": exponents(b"\x08" + bytes(27) + level(), 512),
    "F2-no-level": exponents(b"\1" + bytes(13)),
    "F2-no-bit-array": exponents(b"\2\0\x0f" + bytes(31), 128),
    "F2-passed-to-nothing": exponents(b"\1" + bytes(13) + level(3)),
    "F2-no-rest": exponents(b"\1" + bytes(13) + level() + level(3) * 4, 128),
    "F2-no-tail": exponents(b"\2" + bytes(15) + level(), 192),
    "F2-left-over": exponents(b"\1" + bytes(13) + level() + b"\0"),
    "F3-no-coded-bits": exponents(b"\2" + bytes(14) + b"\xff" + bytes(64) + level(), 128),
    "M4-differences": differences(features=["compression"]),
    "D1-no-base": file(features=["differences"]),
    "R1-base-in-the-parent": differences(location="../accept/data/pair.tsf"),
    "D2-no-ranges": differences(ranges=[]),
    "D2-past-the-chunk": differences(ranges=[[1, 64, 64]]),
    "D2-overlap": differences(ranges=[[0, 64, 8], [7, 64, 8]]),
    "D3-width-8": differences(b"\x08" + bytes(8)),
    "D3-a-plane-short": differences(b"\2\0"),
    "D3-left-over": differences(b"\1\0\0"),
    "D4-form-4": differences(b"\1\4" + bytes(4)),
    "D4-more-bytes-than-the-plane": differences(b"\1" + sparse_plane(2**31, b"\0", b"\0")),
    "D4-more-marks-than-bytes": differences(b"\1" + sparse_plane(1, b"\1" + b"\xff" * 8, b"\0")),
    "D4-too-deep": differences(b"\1" + sparse_plane(0, b"\3\0\0\0\0" * 3 + bytes(4), b"\0")),
    "D5-missing-base": differences(location="data/gone.tsf"),
    "D5-base-not-beside-it": differences(location=""),
    "D5-another-base": differences(base=CHANGES),
    "D5-past-the-base": differences(ranges=[[0, 65, 64]]),
    "D6-base-with-a-base": differences(base=CHANGES, location="data/changes.tsf"),
    "D6-base-with-references": differences(base=RELAY, location="data/relay.tsf"),
    "D7-another-base": differences(base=CHANGES, features=BY_TENSORS),
    "D7-unaligned": differences(ranges=[[0, 66, 8]], features=BY_TENSORS),
    "R4-reference-to-differences": reference("data/changes.tsf", CHANGES),
    "D7-another-base-of-another-format": differences(
        location="data/model.safetensors", features=BY_TENSORS
    ),
    "D6-base-with-a-folder": differences(base=COMMIT, location="data/commit.tsf"),
    "R4-reference-to-a-folder": reference("data/commit.tsf", COMMIT),
    "R1-folder-in-the-parent": folder(location="../accept/data"),
    "R1-file-outside-its-folder": folder(files=[["../data/model.safetensors", *ROW[1:]]]),
    "K1-no-folder": file(features=["folder"]),
    "K1-token": folder(token=".."),
    "K1-short-digest": folder(files=[[*ROW[:2], bytes(8)]]),
    "K1-one-name-twice": folder(files=[ROW, ROW]),
    "K2-short-row": folder(LINK[:4]),
    "K2-empty-path": folder([[], *LINK[1:]], tree=None),
    "K2-boolean-key": folder([[False], *LINK[1:]]),
    "K2-no-such-file": folder([[0], 1, *LINK[2:]]),
    "K2-dims-overflow": folder([*LINK[:3], [2**62], FLOAT32]),
    "K2-place": folder([*LINK, "elsewhere"]),
    "K3-out-of-the-tree": folder([[1], *LINK[1:]]),
    "K3-through-a-tuple": folder(tree=["tuple", None]),
    "K3-not-a-nil": folder(tree=["list", 1]),
    "K3-one-path-twice": folder(LINK, LINK),
    "K4-missing": folder(location="gone"),
    "K4-another-size": folder(files={"model.safetensors": EARLIER_MODEL}),
    "K4-another-digest": folder(files={"model.safetensors": flipped(MODEL, len(MODEL) - 1)}),
    "K5-no-such-tensor": folder([[0], 0, ["c"], [2], FLOAT32]),
    "K5-other-dims": folder([*LINK[:3], [1, 2], FLOAT32]),
    "K5-other-data-type": folder([*LINK[:4], INT32]),
    "L1-no-tensors": with_lists(tensor_list(tensors=ABSENT)),
    "L1-unaligned": with_lists(tensor_list(byte_offset=65)),
    "L1-digest-without-location": with_lists(tensor_list(digest=bytes(16))),
    "L2-in-the-header": with_lists(tensor_list(byte_offset=0)),
    "L2-overlap": with_lists(tensor_list(byte_length=65), tensor_list(byte_offset=128)),
    "L2-past-the-end": with_lists(tensor_list([[2**60], UINT8, 0, 2**60], byte_length=2**60)),
    "L3-short-row": with_rows([[1], UINT8, 0]),
    "L3-quantized": with_rows([[1], 12, 0, 1]),
    "L4-negative": with_rows([[-1, -1], UINT8, 0, 1]),
    "L4-65-dims": with_rows([[1] * 65, UINT8, 0, 1]),
    "L4-product-wraps-to-0": with_rows([[2**32, 2**32], UINT8, 0, 0]),
    "L4-overflow-without-elements": with_rows([[0, 2**61], FLOAT32, 0, 0]),
    "L5-wrong-length": with_rows([[2**30], FLOAT32, 0, 8]),
    "L6-unaligned": with_rows([[1], UINT8, 1, 1]),
    "L6-negative": with_rows([[1], UINT8, -64, 1]),
    "L6-overlap": with_rows([[65], UINT8, 0, 65], [[1], UINT8, 64, 1]),
    "L6-past-its-list": with_rows([[65], UINT8, 64, 65]),
    "R1-climbs": reference("../accept/data/pair.tsf", TARGET),
    "R1-absolute": reference("/data/pair.tsf", TARGET),
    "R1-url": reference("memory://data/pair.tsf", TARGET),
    "R1-backslash": reference("data\\pair.tsf", TARGET),
    "R1-dots-and-spaces": reference("data/.. /pair.tsf", TARGET),
    "R1-null": reference("data/pair.tsf\0", TARGET),
    "R1-too-long": reference("a/" * 512 + "a", TARGET),
    "R2-missing": reference("data/missing.tsf", TARGET),
    "R2-directory": reference("data", TARGET),
    "R2-other-digest": reference("data/pair.tsf", file()),
    "R2-damaged": reference("E1-cut-short.tsf", TARGET),
    "R3-past-the-end": reference("data/pair.tsf", TARGET, byte_offset=128),
    "R3-in-the-header": reference("data/pair.tsf", TARGET, byte_offset=0),
    "R4-second-hop": reference("data/relay.tsf", RELAY),
    "R4-cycle": reference("R4-cycle.tsf", TARGET),
    "M4-objects": file(["object", "a.B", 1, None]),
    "Q1-not-a-pair": with_tensors(None, PAIR, PAIR, replicas=[2]),
    "Q1-rank": with_tensors(None, PAIR, PAIR, replicas=[2, [[2, 0, 1]]]),
    "Q1-tensor": with_tensors(None, PAIR, PAIR, replicas=[2, [[1, 0, 2]]]),
    "Q2-other-dims": with_tensors(None, PAIR, floats([1], 1), replicas=[2, [[1, 0, 1]]]),
    "Q3-two-for-one-rank": with_tensors(None, *[PAIR] * 3, replicas=[2, [[1, 0, 1], [1, 0, 2]]]),
    "Q3-used-twice": with_tensors(None, PAIR, PAIR, replicas=[3, [[1, 0, 1], [2, 0, 1]]]),
    "T1-object-without-details": file(["object", "a.B", 1], features=["objects"]),
    "T1-object-name": file(["object", b"a.B", 1, None], features=["objects"]),
    "T2-object-of-a-list": file(["set", ["object", "a.B", ["list"], None]], features=["objects"]),
    "T3-object-and-its-parts": file(["set", ["object", "a.B", 1, None], 1], features=["objects"]),
    "T6-tensor-in-details": with_tensors(
        ["object", "a.B", None, ["tensor", 0]], PAIR, features=["objects"]
    ),
    "T1-map": file({"a": 1}),
    "T1-no-tag": file([]),
    "T1-unknown-tag": file(["pickle", b"."]),
    "T1-key-without-value": file(["dict", "a"]),
    "T1-extra-field": file(["complex", 1.0, 2.0, 3.0]),
    "T1-short-scalar": file(["scalar", FLOAT32, b"\0"]),
    "T1-device": file(["device", "cpu\n"]),
    "T1-size": file(["size", 2**63]),
    "T1-dims-overflow": sparse("coo", [2**32, 2**32], integers([2, 0]), floats([0])),
    "T2-list": file(["dict", ["list"], 1]),
    "T2-nan": file(["set", ["tuple", math.nan]]),
    "T2-nan-scalar": file(["set", ["scalar", FLOAT32, b"\0\0\xc0\x7f"]]),
    "T3-same-str": file(["dict", "a", 1, "a", 2]),
    "T3-true-and-1.0": file(["set", True, 1.0]),
    "T3-int-and-scalar": file(["counter", ["int", b"\7"], 1, ["scalar", UINT8, b"\7"], 1]),
    "T4-tensor": with_tensors(["tensor", 1], PAIR),
    "T4-negative": with_tensors(["tensor", -1], PAIR),
    "T4-vocabulary": file(["vocabulary", 0]),
    "T5-kind": with_options({"kind": "module"}),
    "T5-order": with_options({"order": [0, 0]}, floats([1, 2], 1, 2)),
    "T5-gradient-of-integers": with_options({"requires_grad": True}, integers([1], 1)),
    "T5-numpy-complex32": with_options({"kind": "numpy"}, ([1], COMPLEX32, bytes(4))),
    "T5-coalesced": with_options({"coalesced": 1}),
    "T6-not-a-dict": file(metadata=["ordered", None]),
    "T6-tensor": with_tensors(None, PAIR, metadata=["dict", "a", ["list", ["tensor", 0]]]),
    "T6-device-in-ordered": file(["ordered", ["device", "cpu"]]),
    "S1-data-type": sharded([2], [[[0], 0]], integers([2], 1, 2, data_type=INT32)),
    "S1-rank": sharded([2], [[[0, 0], 0]], PAIR),
    "S1-used-twice": sharded([4], [[[0], 0], [[2], 0]], PAIR),
    "S1-in-two-tensors": with_tensors(
        ["list", *(["sharded", [4], FLOAT32, [[[0], n], [[2], 1 - n]], {}] for n in (0, 1))],
        *[PAIR] * 2,
        features=["shards"],
    ),
    "M4-grid": grid(features=["references", "shards"]),
    "T1-grid-with-a-short-run": grid(runs=[[0, 0, 4]]),
    "T4-grid-of-no-tensor": grid(runs=[[2, 0, 1, 4]]),
    "R1-copy-in-the-parent": grid(copies=[[["../pair.tsf", bytes(16)]]]),
    "R2-copy-with-another-digest": grid(copies=[[[name, bytes(16)] for name in list(RANKS)[1:]]]),
    "G1-no-copies": grid(copies=ABSENT),
    "G1-no-such-group": grid(group=1),
    "G1-one-file-twice": grid(copies=[[["data/pair.tsf", forge.digest(TARGET)]] * 3]),
    "G2-too-few-rows": grid(dims=[9, 1]),
    "G2-empty-shards": grid(rows=[[2, 4], [0, 2**60]]),
    "G3-no-such-copy": grid(runs=[[0, 1, 1, 4]]),
    "G3-a-trillion-times-one-copy": grid([2**41, 1], [[2, 2**40]], [[0, 0, 0, 2**40]]),
    "G3-used-twice": grid(runs=[[0, 0, 1, 3], [0, 2, 1, 1]]),
    "G3-too-few-shards": grid([2**41, 1], [[2, 2**40]]),
    "G4-wrong-shape": grid(runs=[[0, 0, 1, 3], [1, 3, 1, 1]]),
    "Q2-replica-with-copies": grid(replicas=[2, [[1, 0, 0]]]),
    "S2-gap": sharded([2**40], [[[0], 0]], PAIR),
    "S2-overlap": sharded([3], [[[0], 0], [[1], 1]], PAIR, PAIR),
    "S2-empty-shard": sharded([2], [[[0], 0], [[2], 1]], PAIR, floats([0])),
    "S2-missing-cell": sharded([2, 2], [[[0, 0], 0], [[1, 1], 1]], *[floats([1, 1], 1)] * 2),
    "X1-int32-coordinates": sparse("coo", [3], integers([1, 2], 0, 1, data_type=INT32), PAIR),
    "X1-too-few-values": sparse("coo", [3], integers([1, 3], 0, 1, 2), PAIR),
    "X1-too-few-starts": sparse("csr", [3, 3], integers([2], 0, 2), integers([2], 0, 1), PAIR),
    "X1-numpy": sparse("coo", [3], integers([1, 2], 0, 1), PAIR, kind="numpy"),
    "X2-out-of-range": sparse("coo", [3], integers([1, 2], 0, 3), PAIR),
    "X2-negative": sparse("coo", [3], integers([1, 2], -1, 0), PAIR),
    "X2-not-coalesced": sparse("coo", [3], integers([1, 2], 1, 1), PAIR, coalesced=True),
    "X2-starts-fall": csr([0, 2**40, 1, 2], [0, 1]),
    "X2-starts-end-early": csr([0, 1, 1, 1], [0, 1]),
    "X2-column-out-of-range": csr([0, 1, 2, 2], [0, 3]),
    "X2-columns-fall": csr([0, 2, 2, 2], [1, 0]),
    "V0-unknown-rule": vocabulary(rule="unigram"),
    "V1-no-unknown-token": vocabulary(unknown_token=ABSENT),
    "V1-str-segment": vocabulary(segments=["a", b"ab", b"c"]),
    "V1-boolean-id": vocabulary(ids=[0, True, 2]),
    "V2-too-few-ids": vocabulary(ids=[0]),
    "V3-empty-segment": vocabulary(segments=[b"a", b"", b"c"]),
    "V3-long-name": vocabulary(special_tokens={"é" * 2049: 6}),
    "V4-large-id": vocabulary(ids=[0, 2**31, 2]),
    "V5-shared-id": vocabulary(special_tokens={"<end>": 5}),
    "V6-repeated-segment": vocabulary(segments=[b"a", b"a", b"c"]),
    "V7-not-a-byte": vocabulary(unknown_byte=256),
    "V8-needless-definition": vocabulary(definition="."),
    "V8-no-definition": vocabulary(rule="tiktoken"),
    "V9-unknown-id": vocabulary(["templates"], template=[[9], []]),
    "V9-one-side": vocabulary(["templates"], template=[[6]]),
    "M4-templates": vocabulary(template=[[6], []]),
    "M4-empty-tokens": vocabulary(rule="tiktoken", definition=".", segments=[b"a", b"", b"c"]),
}
BESIDE = RANKS | {"data/changes.tsf": CHANGES, "data/pair.tsf": TARGET, "data/relay.tsf": RELAY}
BESIDE |= {"data/commit.tsf": COMMIT, "data/model.safetensors": MODEL}
