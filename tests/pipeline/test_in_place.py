"""Chunks that several tensors share are read straight into those tensors."""

import os

import pytest
import torch

import tensorstore_fmt as tsf


@pytest.fixture
def state(path):
    """Over 4 MiB, in sizes that need padding."""
    state = {str(number): torch.randn(30_001 + number) for number in range(50)}
    tsf.save(state, path)
    return state


def test_reads_that_end_early_go_on_in_the_right_tensor(state, path, monkeypatch):
    preadv = os.preadv

    def short(file, parts, *rest):
        return preadv(file, [*parts[:2], *(part[:1000] for part in parts[2:3])], *rest)

    monkeypatch.setattr(os, "preadv", short)
    torch.testing.assert_close(tsf.load(path), state, rtol=0, atol=0)


def test_no_damaged_byte_stays_in_a_tensor(state, path):
    data = bytearray(path.read_bytes())
    data[data.index(state["20"].numpy().tobytes()) + 3] ^= 1
    path.write_bytes(data)
    target = {name: torch.zeros_like(one) for name, one in state.items()}
    with pytest.raises(tsf.CorruptFile, match="fails its checksum"):
        tsf.load_into(target, path)
    assert not target["20"].any()
    assert all(((one == 0) | (one == state[name])).all() for name, one in target.items())


def test_targets_that_overlap_are_not_taken_for_damage(state, path):
    target = {name: torch.zeros_like(one) for name, one in state.items()}
    target["0"] = target["1"][1:]
    tsf.load_into(target, path)
    torch.testing.assert_close({**target, "0": state["0"]}, state, rtol=0, atol=0)
