import gzip
import pickle
import struct

import msgpack
import pytest
import torch
from xxhash import xxh3_64_intdigest

import tensorstore_fmt as tsf
from tests.compare import assert_same, flip


@pytest.fixture(params=[False, True], ids=["plain", "compressed"])
def small(request):
    tree = {"a": torch.arange(70, dtype=torch.float32), "b": [torch.ones(3, dtype=torch.int8), "x"]}
    return tsf.dumps(tree, compress=request.param, metadata={"k": 1})


def test_every_single_bit_flip_is_damage(small):
    for bit in range(8 * len(small)):
        data = bytearray(small)
        data[bit // 8] ^= 1 << bit % 8
        with pytest.raises(tsf.CorruptFile):
            tsf.loads(data)


def test_every_truncation_and_an_extension_is_damage(small, path):
    for data in (*(small[:length] for length in range(len(small))), small + b"\0", small * 2):
        path.write_bytes(data)
        for read in (tsf.load, tsf.verify):
            with pytest.raises(tsf.CorruptFile):
                read(path)


@pytest.mark.parametrize("compress", [False, True])
def test_a_flipped_bit_names_its_tensor_and_the_others_can_be_read(path, compress):
    tree = {"model": {"fc.weight": torch.randn(600_000), "other": torch.randn(600_000)}}
    tsf.save(tree, path, compress=compress)
    flip(path, 1_500_000)
    for read in (tsf.load, tsf.verify):
        with pytest.raises(tsf.CorruptFile, match=r"chunk 1 fails .* \(model/fc.weight\)"):
            read(path)
    with tsf.open(path) as file:
        assert_same(file.load("model", "other"), tree["model"]["other"])
    with pytest.raises(tsf.CorruptFile, match="partly filled"):
        tsf.load_into(tree, path)


@pytest.mark.parametrize(("offset", "part"), [(9, "header"), (-40, "manifest"), (-30, "footer")])
def test_damage_outside_the_data_names_its_part(path, offset, part):
    tsf.save(torch.ones(3), path)
    flip(path, offset)
    with pytest.raises(tsf.CorruptFile, match=f"its {part}"):
        tsf.open(path)


def test_only_verify_false_lets_damaged_values_through(path):
    tsf.save(torch.zeros(4, dtype=torch.uint8), path)
    flip(path, 65)
    assert tsf.load(path, verify=False).tolist() == [0, 16, 0, 0]
    with pytest.raises(tsf.CorruptFile):
        tsf.load(path, mmap=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (tsf.dumps(torch.ones(99))[:300], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>403</html>", "HTML.*Download"),
        (pickle.dumps({"a": 1}, 2), "pickle"),
        (gzip.compress(tsf.dumps(1), mtime=0), "gzip"),
        (tsf.dumps(1).replace(b"\r\n", b"\n"), "text-mode"),
        (bytes(500), "zeros"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_is_named_with_what_to_do(path, data, message):
    path.write_bytes(data)
    with pytest.raises(tsf.CorruptFile, match=message):
        tsf.load(path)


def from_the_future(major, minor, **fields):
    data = tsf.dumps({"w": torch.ones(2)})
    offset, length = struct.unpack("<QQ", data[-32:-16])
    manifest = msgpack.packb(msgpack.unpackb(data[offset : offset + length]) | fields)
    header = data[:8] + struct.pack("<HH", major, minor) + b"\1" * 44
    header += struct.pack("<Q", xxh3_64_intdigest(header))
    footer = struct.pack("<QQQ", offset, len(manifest), xxh3_64_intdigest(manifest)) + data[:8]
    return header + data[64:offset] + manifest + footer


def test_a_newer_writers_optional_additions_are_ignored_and_the_rest_refused():
    assert_same(tsf.loads(from_the_future(1, 7, signature=b"x")), {"w": torch.ones(2)})
    with pytest.raises(tsf.UnsupportedVersion, match=r"1\.7.*'encryption'.*1\.0"):
        tsf.loads(from_the_future(1, 7, features=["encryption"], chunks=None))
    with pytest.raises(tsf.UnsupportedVersion, match=r"2\.1.*1\.0"):
        tsf.loads(from_the_future(2, 1))
