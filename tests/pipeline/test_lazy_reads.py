import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorstore_fmt as tsf
from tensorstore_fmt.format.tree import Sharded
from tensorstore_fmt.frameworks.torch import as_live
from tensorstore_fmt.storage.readers import LocalReader
from tests.compare import assert_same, bits

MIB = 1 << 20


@pytest.fixture
def bytes_read(monkeypatch):
    counts, fill = [], LocalReader.fill

    def counting(self, offset, out):
        counts.append(len(out))
        fill(self, offset, out)

    monkeypatch.setattr(LocalReader, "fill", counting)
    return counts


@pytest.mark.parametrize("compress", [False, True])
def test_a_subtree_or_a_slice_reads_only_its_chunks(path, bytes_read, compress):
    big = torch.randn(8, MIB // 4)
    tsf.save({"model": {"big": big, "bias": big[0, :5]}, "other": big + 1}, path, compress=compress)
    with tsf.open(path) as file:
        assert bytes_read == []
        for read, expected, chunks in (
            (lambda: file.load("model", "bias"), big[0, :5], 0.001),
            (lambda: file.load("other"), big + 1, 8),
            (lambda: file.slice("model", "big")[2:4], big[2:4], 2),
            (lambda: file.slice("model", "big")[::4, 7:9], big[::4, 7:9], 2),
        ):
            bytes_read.clear()
            assert_same(read(), expected)
            assert 0 < sum(bytes_read) <= chunks * MIB


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    path = tmp_path_factory.mktemp("slices") / "cube.tsf"
    tensor = torch.arange(9 * 130 * 500, dtype=torch.int32).view(9, 130, 500)
    rows, columns = (slice(0, 4), slice(4, 9)), (slice(0, 1), slice(1, 300), slice(300, 500))
    shards = [((r.start, 0, c.start), as_live(tensor[r, :, c])) for r in rows for c in columns]
    tsf.save([tensor, Sharded(tuple(tensor.shape), tsf.ScalarType.int32, tuple(shards))], path)
    with tsf.open(path) as file:
        yield file, tensor


bound = st.none() | st.integers(-140, 520)
axis = st.integers(-9, 8) | st.builds(slice, bound, bound, st.none() | st.integers(1, 200))


@settings(max_examples=120)
@given(st.lists(axis, max_size=3), st.none() | st.integers(0, 3), st.integers(0, 1))
def test_any_slice_of_a_whole_or_sharded_tensor_equals_torchs(cube, index, gap, which):
    file, tensor = cube
    if gap is not None:
        index.insert(gap, ...)
    assert_same(file.slice(which)[tuple(index)], tensor[tuple(index)])


def test_a_sharded_tensor_loads_fills_and_packs_as_one(cube, path):
    file, tensor = cube
    target = torch.zeros(500, 130, 9, dtype=torch.int32).permute(2, 1, 0)
    file.load_into(target, 1)
    tsf.pack(file.path, path, 1)
    assert_same([file.load(1), target, tsf.load(path, mmap=True)], [tensor] * 3)
    with pytest.raises(tsf.UnsupportedValue, match="sharded"):
        file.load(1, mmap=True)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
@pytest.mark.parametrize("options", [{}, {"compress": True}])
def test_a_list_of_rows_gives_what_indexing_the_tensor_does(path, kind, options):
    tsf.save({"rows": (matrix := torch.randn(3000, 300))}, path, **options)
    for verify in (True, False):
        with tsf.open(path, verify=verify) as file:
            rows, chosen = file.slice("rows"), [2999, 3, -2, 3, 1500]
            assert rows.shape == matrix.shape and "rows" in file and "row" not in file
            assert_same(rows[kind(chosen)], matrix[chosen])
            assert_same(rows[kind(chosen), 7], matrix[chosen, 7])
            assert_same(rows[[], :2], matrix[[], :2])


def test_an_unverified_row_takes_only_its_own_bytes(path, bytes_read):
    tsf.save(matrix := torch.randn(3000, 300), path)
    with tsf.open(path, verify=False) as file:
        assert_same(file.slice()[2000], matrix[2000])
    assert sum(bytes_read) == 1200


BAD_ROWS = [[9], [True], [0.5], (0, np.arange(2))]


@pytest.mark.parametrize(
    "index", [9, (0, 0, 0, 0), slice(None, None, -1), None, (..., ...), *BAD_ROWS]
)
def test_a_bad_index_is_an_index_error(cube, index):
    with pytest.raises(IndexError):
        cube[0].slice(0)[index]


def test_descriptors_locate_the_bytes_in_an_uncompressed_file(path):
    tree = {
        "model": {"a": torch.randn(3), "b": torch.randn(2, 5).half()},
        "optimizer": [torch.ones(1)],
    }
    tsf.save(tree, path)
    with tsf.open(path) as file:
        assert list(file.descriptors) == [("model", "a"), ("model", "b"), ("optimizer", 0)]
        assert file.descriptors["model", "b"] == tsf.TensorDescriptor((2, 5), 5, 64, 20)
        assert [(t.location, t.byte_offset) for t in file.tensor_lists] == [("", 64), ("", 192)]
        assert file.keys("model") == ["a", "b"]
        with pytest.raises(tsf.Mismatch, match=r"no 'modle'.*include: model"):
            file.load("modle")
    assert path.read_bytes()[128:148] == bits(tree["model"]["b"])
    with pytest.raises(ValueError, match="closed"):
        file.load()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_mmap_gives_the_files_own_pages_and_never_changes_the_file(path):
    tree = {"w": torch.randn(300_000), "empty": torch.ones(0, 2), "scalar": torch.tensor(2)}
    tsf.save(tree, path)
    mapped = tsf.load(path, mmap=True)
    assert_same(mapped, tree)
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if str(path) in line]
    assert any(int(low, 16) <= mapped["w"].data_ptr() < int(high, 16) for low, high in spans)
    mapped["w"].zero_()
    assert_same(tsf.load(path), tree)


def test_saving_over_the_mapped_file_keeps_both_right(path):
    original = torch.randn(300_000)
    tsf.save({"w": original}, path)
    mapped = tsf.load(path, mmap=True)
    tsf.save({"first": torch.ones(77), **mapped}, path)
    assert_same([mapped["w"], tsf.load(path)["w"]], [original, original])


def test_mmap_is_refused_for_a_compressed_file_and_for_a_device(path):
    tsf.save(torch.zeros(1000), path, compress=True)
    with pytest.raises(tsf.UnsupportedValue, match="compressed"):
        tsf.load(path, mmap=True)
    with pytest.raises(ValueError, match="CPU"):
        tsf.load(path, mmap=True, device="cuda")


def test_pack_keeps_ties_kinds_and_metadata_and_can_replace_its_source(path):
    weight = torch.nn.Parameter(torch.randn(40, 3, 60, 50).to(memory_format=torch.channels_last))
    model = {"a": weight, "b": weight, "dtype": torch.half, "sparse": torch.eye(3).to_sparse()}
    tsf.save({"model": model, "rest": torch.ones(9)}, path, metadata={"k": 1})
    tsf.pack(path, path, "model", compress=True)
    assert path.read_bytes() == tsf.dumps(model, compress=True, metadata={"k": 1})


def test_numpy_gets_the_same_bits_without_importing_torch(path):
    values = torch.randn(5, 4)
    tree = {"bf16": values.bfloat16(), "f8": values.to(torch.float8_e4m3fn), "size": values.shape}
    tsf.save(tree, path, compress=True)
    found = tsf.load(path, framework="numpy")
    assert_same(found["bf16"], values.numpy().astype(ml_dtypes.bfloat16))
    assert found["f8"].dtype == ml_dtypes.float8_e4m3fn and found["f8"].tobytes() == bits(
        tree["f8"]
    )
    script = f"""
import sys, tensorstore_fmt as tsf
tsf.open({str(path)!r}).descriptors
assert "numpy" not in sys.modules
tsf.verify({str(path)!r})
tsf.dumps(tsf.load({str(path)!r}, framework="numpy"))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert_same(tsf.loads(tsf.dumps(np.ones(2)), framework="torch"), torch.ones(2).double())


def test_later_rows_of_a_chunk_read_little_of_it_and_are_still_checked(path, bytes_read):
    matrix = torch.randn(3000, 250)
    tsf.save(matrix, path)
    with tsf.open(path) as file, path.open("r+b", buffering=0) as raw:
        rows = file.slice()
        for row in (1500, 0, 2500, 1500):
            assert_same(rows[row], matrix[row])
        bytes_read.clear()
        for row in (*range(0, 1000, 7), *range(2100, 3000, 7), 2999):
            assert_same(rows[row], matrix[row])
        assert max(bytes_read) <= 64 << 10
        raw.seek(64 + 500 * 1000)
        raw.write(b"damage")
        with pytest.raises(tsf.CorruptFile, match="fails its checksum"):
            rows[500]


@pytest.mark.parametrize("compress", [False, True])
def test_small_tensors_that_are_loaded_in_turn_read_their_chunk_once(path, bytes_read, compress):
    tree = [torch.randn(10_000) for _ in range(60)]
    tsf.save(tree, path, compress=compress)
    with tsf.open(path) as file:
        assert_same([file.load(n) for n in range(60)], tree)
    assert sum(bytes_read) <= path.stat().st_size


def test_a_damaged_chunk_leaves_none_of_its_bytes_in_the_target(path):
    tsf.save(torch.ones(MIB), path)
    with path.open("r+b") as raw:
        raw.seek(64 + MIB + 8)
        raw.write(b"\x7f" * 4)
    with pytest.raises(tsf.CorruptFile, match="partly filled"):
        tsf.load_into(target := torch.zeros(MIB), path)
    assert set(target.unique().tolist()) <= {0, 1}
