"""The manifest for many ranks, which says once what their files have in common."""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorstore_fmt as tsf
from tensorstore_fmt.distributed import planning
from tensorstore_fmt.format import boxes, grids
from tools import second_reader
from tools.conformance import forge, json_form

from .jobs import bits
from .test_replicas import save_hybrid
from .test_resharding import between_layouts, restore_job, save_job, whole_tensors


def as_many(rank, function, *args):
    with mock.patch.object(planning, "MANY_RANKS", 2):
        return function(rank, *args)


def has_grids(path):
    with tsf.open(path) as file:
        return "grids" in file.features


def test_every_layout_loads_into_every_other_and_the_second_reader_agrees(on, tmp_path):
    on(4, as_many, between_layouts, tmp_path)
    paths, tensors = sorted(tmp_path.glob("*.tsf")), whole_tensors()
    assert [has_grids(path) for path in paths] == [True, True, False, True, True, True, True]
    for path in paths:
        assert bits(tsf.load(path)) == bits(tensors)
        assert second_reader.read(path) == json_form.of_file(path)
        with tsf.open(path) as file:
            assert torch.equal(file.slice("matrix")[5:30:7, 8:], tensors["matrix"][5:30:7, 8:])
            named = {tmp_path / entry.location for entry in file.tensor_lists if entry.location}
        assert named == set(tmp_path.glob(f"data/{path.stem}-*"))


@pytest.mark.sampled
@pytest.mark.parametrize("options", [{}, {"compress": True, "incremental": True, "keep_last": 1}])
def test_a_job_resumes_from_grids_on_other_ranks_and_keeps_its_ties(on, tmp_path, options):
    for _ in range(2):
        saved, trained_on = on(3, as_many, save_job, tmp_path, options, True)[0]
    assert has_grids(tmp_path)
    assert on(3, restore_job, tmp_path) == [(saved, trained_on)] * 3
    assert [restored for restored, _ in on(2, restore_job, tmp_path)] == [saved] * 2
    model = tsf.load(tmp_path)["model"]
    assert model["head.weight"].data_ptr() == model["embed.weight"].data_ptr()


def test_differing_replicas_of_a_shard_come_back_to_their_ranks(on, tmp_path):
    expected = [([rank], [rank] * (rank + 1)) for rank in range(4)]
    assert on(4, as_many, save_hybrid, tmp_path) == expected


@given(st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=4), max_size=3), st.randoms())
def test_a_grid_gives_each_shard_back_whatever_order_the_ranks_are_in(cuts, random):
    dims = tuple(map(sum, cuts))
    extents = (itertools.pairwise(np.cumsum([0, *along]).tolist()) for along in cuts)
    cells = [tuple(range(*one) for one in cell) for cell in itertools.product(*extents)]
    random.shuffle(cells)
    by_shape = {}
    for cell in cells:
        by_shape.setdefault(boxes.shape(cell), []).append(tuple(axis.start for axis in cell))
    parts = list(by_shape.items())
    grid = grids.arrange(dims, parts)
    found = {box: (parts[n][1][copy], parts[n][0]) for box, n, copy in grid.shards(None)}
    assert found.keys() == set(cells)
    assert all(box == boxes.placed(*place) for box, place in found.items())
    selection = tuple(range(random.randrange(size), size - random.randrange(2)) for size in dims)
    if all(selection):
        met = {cell for cell in cells if boxes.meet(cell, selection) is not None}
        assert {box for box, _, _ in grid.shards(selection)} == met
    parts[0][1].append(parts[0][1][0])
    assert grids.arrange(dims, parts) is None


def test_copies_count_towards_the_limit_of_a_manifest():
    rows = [[[1], forge.UINT8, 64 * n, 1] for n in range(3000)]
    fields = {"location": "a", "digest": bytes(16), "byte_length": 64 * 3000, "copies": 0}
    data = forge.file(
        features=["references", "grids"],
        lists=[forge.tensor_list(*rows, **fields)],
        copies=[[[str(n), bytes(16)] for n in range(3000)]],
    )
    with pytest.raises(tsf.LimitExceeded, match="manifest_bytes"):
        tsf.loads(data)
