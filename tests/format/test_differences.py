"""Files that hold only their differences from a base."""

import io
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorstore_fmt as tsf
from tests.compare import assert_same
from tools import second_reader
from tools.conformance import json_form


def model():
    sizes = {"embed": 700_001, "bias": 33, "norm": 5000, "head": 200_000}
    return {name: (torch.randn(size) / 50).bfloat16() for name, size in sizes.items()}


def nudged(tensors, share=0.01):
    """So many of the elements move to a neighbouring value."""
    steps = {
        k: (torch.rand(t.shape) < share) * torch.randn(t.shape).sign() for k, t in tensors.items()
    }
    return {k: (t.view(torch.int16) + steps[k].short()).view(t.dtype) for k, t in tensors.items()}


@pytest.fixture
def pair(tmp_path):
    """A base, a file of differences beside it, and what that holds."""
    tsf.save(old := model(), tmp_path / "base.tsf", compress=True)
    tsf.save(new := nudged(old), tmp_path / "new.tsf", base=tmp_path / "base.tsf")
    return tmp_path / "base.tsf", tmp_path / "new.tsf", new


@pytest.mark.parametrize("share", [0.01, 0.3])
def test_differences_of_one_in_the_last_place_stay_near_their_entropy(tmp_path, share):
    tsf.save(old := model(), tmp_path / "base.tsf")
    data = tsf.dumps(new := nudged(old, share), base=tmp_path / "base.tsf")
    assert_same(tsf.loads(data, base=tmp_path / "base.tsf"), new)
    bits = share - share * np.log2(share) - (1 - share) * np.log2(1 - share)
    assert len(data) < 1.55 * bits / 8 * sum(tensor.numel() for tensor in new.values())


def test_every_reader_finds_a_base_beside_the_file_also_after_a_move(pair, tmp_path):
    (moved := tmp_path / "moved").mkdir()
    _, path = (shutil.move(one, moved) for one in pair[:2])
    assert_same(tsf.load(path), pair[2])
    tsf.load_into(target := model(), path)
    assert_same(target, pair[2])
    tsf.verify(path)
    with tsf.open(path) as file:
        assert torch.equal(file.slice("embed")[600_000:600_009], pair[2]["embed"][600_000:600_009])
    tsf.pack(path, tmp_path / "whole.tsf")
    shutil.rmtree(moved)
    assert_same(tsf.load(tmp_path / "whole.tsf"), pair[2])


def test_a_base_elsewhere_is_named_until_it_is_given(pair, tmp_path):
    base, _, new = pair
    (tmp_path / "sub").mkdir()
    tsf.save(new, path := tmp_path / "sub/new.tsf", base=base)
    with tsf.open(path) as file:
        assert file.keys() == list(new)
    for read in (tsf.load, tsf.verify, lambda *given, **o: tsf.load_into(model(), *given, **o)):
        with pytest.raises(tsf.MissingFile, match=r"from 'base\.tsf'.*base= or --base"):
            read(path)
        read(path, base=base)
    assert_same(tsf.load(io.BytesIO(path.read_bytes()), base=base), new)


def test_a_missing_changed_or_damaged_base_is_named(pair):
    base, path, _ = pair
    data, target = bytearray(base.read_bytes()), model()
    before = {name: tensor.clone() for name, tensor in target.items()}
    base.unlink()
    with pytest.raises(tsf.MissingFile, match=r"'base\.tsf', which is missing"):
        tsf.load_into(target, path)
    tsf.save(model(), base)
    with pytest.raises(tsf.MissingFile, match=r"base\.tsf has other content"):
        tsf.load_into(target, path)
    assert_same(target, before)
    data[1000] ^= 1
    base.write_bytes(data)
    with pytest.raises(tsf.CorruptFile, match=r"base of .*base\.tsf is damaged.*\(embed\)"):
        tsf.load(path)


def test_a_file_cannot_be_its_own_base(pair, tmp_path):
    base, path, new = pair
    with pytest.raises(ValueError, match="its own base"):
        tsf.save(new, base, base=base)
    assert sorted(tmp_path.glob("*.tsf")) == [base, path]


def test_tensors_are_matched_by_name_and_the_rest_is_stored_whole(pair, tmp_path):
    base, path, new = pair
    tree = {"extra": torch.randn(99), "model": dict(reversed(new.items()))}
    tsf.save(tree, other := tmp_path / "other.tsf", base=base)
    assert_same(tsf.load(other), tree)
    assert other.stat().st_size < path.stat().st_size + 2000
    with pytest.warns(match="No tensor has the name, shape and dtype"):
        tsf.save({"embed": new["embed"].float()}, other, base=base)
    tsf.save(unrelated := model(), path, base=base)
    base.unlink()
    assert_same(tsf.load(path), unrelated)
    assert tsf.load(other)["embed"].dtype == torch.float32


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from("bhifdD"), st.integers(0, 900)), max_size=5), st.floats(0, 1)
)
def test_the_second_reader_gets_the_same_from_any_types_and_changes(tmp_path_factory, forms, share):
    folder, random = tmp_path_factory.mktemp("differences"), np.random.default_rng(0)
    old = [np.frombuffer(random.bytes(n * np.dtype(kind).itemsize), kind) for kind, n in forms]
    new = [(one.view("u1") + (random.random(one.nbytes) < share**3)).view(one.dtype) for one in old]
    tsf.save([*old, np.zeros(1)], folder / "base.tsf", compress=share < 0.5)
    tsf.save([*new, np.zeros(1)], folder / "new.tsf", base=folder / "base.tsf")
    assert list(map(bytes, tsf.load(folder / "new.tsf")[:-1])) == list(map(bytes, new))
    assert second_reader.read(folder / "new.tsf") == json_form.of_file(folder / "new.tsf")
