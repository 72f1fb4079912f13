import numpy as np
import pytest
import torch

import tensorstore_fmt as tsf
from tests.compare import assert_same

COUNT = 700_001


def share(tensor):
    data = tsf.dumps(tensor, compress=True)
    assert_same(tsf.loads(data), tensor)
    return len(data) / tensor.nbytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_weights_shrink_to_the_entropy_of_their_exponents(dtype):
    weights = (torch.randn(COUNT) * 0.02).to(dtype)
    _, counts = np.unique(torch.frexp(weights.float()).exponent.numpy(), return_counts=True)
    entropy = -(counts / COUNT * np.log2(counts / COUNT)).sum()
    ideal = (8 * dtype.itemsize - 8 + entropy) / (8 * dtype.itemsize)
    assert share(weights) < ideal + 0.01


def test_zeros_take_no_space_and_noise_is_stored_as_it_is():
    noise = torch.randint(256, (4 * COUNT,), dtype=torch.uint8).view(torch.int32)
    assert share(torch.zeros(4 * COUNT)) < 0.0001
    assert tsf.dumps(noise, compress=True) == tsf.dumps(noise)


def test_each_chunk_is_decided_alone():
    mixed = torch.zeros(3 << 20, dtype=torch.uint8)
    mixed[1 << 20 : 2 << 20].random_(256)
    mixed[-77] = 1
    assert share(mixed) < 0.335


@pytest.mark.parametrize("dtype", [torch.int16, torch.int64, torch.float64, torch.complex128])
def test_small_numbers_of_any_width_shrink(dtype):
    assert share(torch.randint(-50, 50, (COUNT,)).to(dtype)) < 0.7
