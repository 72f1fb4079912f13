import re
from collections import Counter, OrderedDict
from math import prod
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorstore_fmt as tsf
from tests.compare import assert_same, bits

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:Sparse")
DTYPES = [getattr(torch, kind.name) for kind in tsf.ScalarType]


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from(DTYPES))
    shape = draw(st.lists(st.integers(0, 5), max_size=4))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    count = (prod(shape) + 1) * dtype.itemsize
    high = 2 if dtype is torch.bool else 256
    raw = torch.randint(high, (count,), dtype=torch.uint8, generator=generator)
    tensor = raw.view(dtype)[1:].view(shape).permute(draw(st.permutations(range(len(shape)))))
    tensor = tensor[
        tuple(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in shape)
    ]
    return tensor.expand(2, *tensor.shape) if draw(st.booleans()) else tensor


keys = st.recursive(
    st.text(max_size=5) | st.integers() | st.none() | st.binary(max_size=3),
    lambda inner: st.tuples(inner, inner),
    max_leaves=3,
)
leaves = st.one_of(
    keys,
    st.booleans(),
    st.integers(-(2**130), 2**130),
    st.floats(),
    st.complex_numbers(),
    tensors(),
    st.sampled_from([torch.bfloat16, torch.device("cuda", 1), torch.Size([2, 0]), np.float32(1.5)]),
    st.sets(keys, max_size=3),
    st.frozensets(keys, max_size=3),
)
trees = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.dictionaries(keys, inner, max_size=4),
        st.dictionaries(keys, inner, max_size=4).map(OrderedDict),
        st.dictionaries(keys, st.integers(), max_size=4).map(Counter),
    ),
    max_leaves=12,
)


@settings(max_examples=150)
@given(trees, st.booleans())
def test_any_tree_comes_back_with_its_types_and_bits(tree, compress):
    assert_same(tsf.loads(tsf.dumps(tree, compress=compress)), tree)


@settings(max_examples=200)
@given(tensors(), st.booleans())
def test_any_dtype_and_strides_come_back_and_fill_a_target(tmp_path_factory, tensor, compress):
    path = tmp_path_factory.getbasetemp() / "strides.tsf"
    tsf.save(tensor, path, compress=compress, durable=False)
    assert_same(tsf.load(path), tensor)
    backwards = list(reversed(range(tensor.ndim)))
    target = torch.empty_permuted(tensor.shape, backwards, dtype=tensor.dtype)
    tsf.load_into(target, path)
    assert_same(target, tensor)


def test_scalar_type_codes_are_those_in_torchs_header():
    include = Path(torch.__file__).parent / "include"
    text = "".join(header.read_text() for header in include.glob("**/core/ScalarType.h"))
    codes = {name.lower(): int(n) for name, n in re.findall(r", (\w+)\) /\* (\d+) \*/", text)}
    older_names = {"byte": "uint8", "char": "int8", "complexhalf": "chalf"}
    older_names |= {"complexfloat": "cfloat", "complexdouble": "cdouble"}
    by_dtype = {getattr(torch, older_names.get(name, name), None): n for name, n in codes.items()}
    for kind in tsf.ScalarType:
        dtype = getattr(torch, kind.name)
        assert (int(kind), kind.itemsize) == (by_dtype[dtype], dtype.itemsize)


def test_real_optimizer_scheduler_and_generator_states_come_back():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, np.array([2, 5]))
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    objects = [model, optimizer, scheduler]
    plain = [
        np.random.default_rng(0).bit_generator.state,
        np.random.get_state(),
        torch.get_rng_state(),
    ]
    expected = [[item.state_dict() for item in objects], plain]
    assert_same(tsf.loads(tsf.dumps([objects, plain])), expected)


@pytest.mark.parametrize("compress", [False, True])
def test_views_across_many_chunks_come_back(path, compress):
    base = torch.randn(7, 301, 257, dtype=torch.complex64)
    views = [base, base.permute(2, 0, 1), base.conj(), base.conj().imag, base[1:, ::3, 5:]]
    views += [base.real.bfloat16().transpose(0, 1), base[0, 0].expand(900, -1)]
    assert views[2].is_conj() and views[3].is_neg()
    tsf.save(views, path, compress=compress)
    assert_same(tsf.load(path), views)
    targets = [torch.zeros(view.shape[::-1], dtype=view.dtype) for view in views]
    targets = [target.permute(*reversed(range(target.ndim))) for target in targets]
    targets[0] = targets[0].conj()
    tsf.load_into(targets, path)
    assert_same(targets, views)


def test_a_small_slice_of_a_huge_tensor_stores_only_itself():
    assert len(tsf.dumps(torch.zeros(5_000_000)[10:20])) < 500


def test_ties_are_stored_once_and_kept_and_equal_tensors_stay_separate():
    weight = torch.nn.Parameter(torch.randn(100, 100))
    tree = [weight, weight, weight.detach(), weight.detach().clone(), weight.detach().t()]
    data = tsf.dumps(tree)
    found = tsf.loads(data)
    assert_same(found, tree)
    assert found[0] is found[1]
    assert [t.data_ptr() == found[0].data_ptr() for t in found] == [True] * 3 + [False] * 2
    assert len(data) < 3.1 * weight.nbytes


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (8, 1, 3, 3), (8, 4, 1, 1), (1, 4, 1, 3)])
def test_channels_last_comes_back_channels_last_and_the_file_is_row_major(path, shape):
    tensor = torch.randn(shape).to(memory_format=torch.channels_last)
    tsf.save(tensor, path)
    assert tsf.load(path).stride() == tensor.stride()
    assert path.read_bytes()[64 : 64 + tensor.nbytes] == bits(tensor)


def test_numpy_arrays_keep_dtype_order_and_ties(path):
    plain = np.arange(600_000.0).reshape(600, 1000)
    tree = [plain, plain, np.asfortranarray(plain), plain[::-2, 3::7], np.zeros((0, 3), bool)]
    tree += [np.array(3, np.uint16), plain.astype(ml_dtypes.bfloat16), ml_dtypes.float8_e5m2(2)]
    tsf.save([*tree, plain.astype(">f4")], path)
    *found, swapped = tsf.load(path)
    assert_same(found, tree)
    assert_same(swapped, plain.astype("<f4"))
    assert found[0] is found[1] and found[2].flags.f_contiguous


def sparse_tensors():
    dense = torch.randn(2, 4, 5).relu()
    repeated = torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 3.0], (4,))
    hybrid, batched = dense.to_sparse(2), torch.eye(3).expand(2, 3, 3).to_sparse_csr()
    return [
        dense.to_sparse(),
        hybrid,
        repeated,
        dense[0].to_sparse_csr(),
        batched,
        (0 * dense).to_sparse(),
    ]


def test_sparse_tensors_come_back_and_fill_targets(path):
    tree = sparse_tensors()
    tsf.save(tree, path)
    tsf.verify(path)
    found = tsf.load(path)
    assert_same(found, tree)
    assert found[0].is_coalesced() and not found[2].is_coalesced()
    targets = [tree[0] * 0, torch.zeros(4, 5).to_sparse_csr()]
    tsf.save([tree[0], tree[3]], path)
    tsf.load_into(targets, path)
    assert_same(targets, [tree[0], tree[3]])


def test_vocabulary_and_metadata_come_back(path):
    vocabulary = tsf.ByteSegmentEncoding.train(b"abcabcabd" * 20, size=260)
    tsf.save({"vocabulary": vocabulary}, path, metadata={"run": ("a", 1)})
    with tsf.open(path) as file:
        assert (file.metadata, file.load("vocabulary")) == ({"run": ("a", 1)}, vocabulary)


def test_the_same_tree_gives_the_same_bytes(path):
    tensor = torch.randn(900_000)
    assert list({0, 8}) != list({8, 0})
    tsf.save({"set": {0, 8}, "t": tensor}, path, compress=True)
    assert path.read_bytes() == tsf.dumps({"set": {8, 0}, "t": tensor.clone()}, compress=True)


def cycle():
    inner = []
    inner.append(inner)
    return inner


def freed():
    tensor = torch.ones(9)[3:]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: lambda epoch: 1, "code is never stored"),
        (object, "state_dict"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.quint4x2), "dequantize"),
        (lambda: torch.empty(2, device="meta"), "meta device"),
        (freed, "freed"),
        (lambda: torch.eye(2).to_sparse_csc(), "to_dense"),
        (lambda: torch.sparse_coo_tensor([[7]], [1.0], (3,), check_invariants=False), "range"),
        (lambda: np.array([{}]), "tolist"),
        (lambda: np.ma.masked_array([1]), "MaskedArray"),
        (lambda: {float("nan"): 1}, "NaN"),
        (lambda: {1j: 1}, "key"),
        (lambda: "\udc80", "Unicode"),
        (cycle, "contains itself"),
    ],
)
def test_an_unsupported_value_is_refused_with_its_path_before_a_byte_is_written(path, make, advice):
    with pytest.raises(tsf.UnsupportedValue, match=f"scheduler/1.*{advice}"):
        tsf.save({"weights": torch.ones(3), "scheduler": [0, make()]}, path)
    assert list(path.parent.iterdir()) == []


def test_metadata_refuses_tensors_and_swapped_arguments_are_named(path):
    with pytest.raises(tsf.UnsupportedValue, match="metadata/loss"):
        tsf.save({}, path, metadata={"loss": torch.ones(())})
    with pytest.raises(TypeError, match="tree comes first"):
        tsf.save(path, {})


def test_saving_leaves_a_tensor_resizable():
    tensor = torch.ones(3)
    tsf.dumps(tensor)
    assert tensor.resize_(100).shape == (100,)
