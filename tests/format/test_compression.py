import numpy as np
import pytest
import torch

import tensorstore_fmt as tsf
from tests.compare import assert_same

COUNT = 700_001


def share(tensor, compress=True):
    data = tsf.dumps(tensor, compress=compress)
    assert_same(tsf.loads(data), tensor)
    return len(data) / tensor.nbytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_weights_shrink_to_the_entropy_of_their_exponents(dtype):
    weights = (torch.randn(COUNT) * 0.02).to(dtype)
    _, counts = np.unique(torch.frexp(weights.float()).exponent.numpy(), return_counts=True)
    entropy = -(counts / COUNT * np.log2(counts / COUNT)).sum()
    ideal = (8 * dtype.itemsize - 8 + entropy) / (8 * dtype.itemsize)
    assert share(weights, "small") < ideal + 0.01
    assert share(weights) < ideal + 0.015


def test_zeros_take_no_space_and_noise_is_stored_as_it_is():
    noise = torch.randint(256, (4 * COUNT,), dtype=torch.uint8).view(torch.int32)
    assert share(torch.zeros(4 * COUNT)) < 0.0001
    assert tsf.dumps(noise, compress=True)[64:] == tsf.dumps(noise)[64:]


def test_each_chunk_is_decided_alone():
    mixed = torch.zeros(3 << 20, dtype=torch.uint8)
    mixed[1 << 20 : 2 << 20].random_(256)
    mixed[-77] = 1
    assert share(mixed) < 0.335


@pytest.mark.parametrize("dtype", [torch.int16, torch.int64, torch.float64, torch.complex128])
def test_small_numbers_of_any_width_shrink(dtype):
    assert share(torch.randint(-50, 50, (COUNT,)).to(dtype)) < 0.7


FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2]
SHAPED = {
    "normal": lambda noise: noise,
    "second moments": lambda noise: noise**2 * noise.flip(0).exp(),
    "widened": lambda noise: noise.bfloat16(),
    "pruned": lambda noise: noise * (noise.abs() > 1),
    "mask": lambda noise: noise > 0,
    "half ones": lambda noise: noise.where(torch.arange(len(noise)) % 2**18 < 2**17, 1),
    "near one": lambda noise: 1.3 + noise / 50,
    "repeated row": lambda noise: noise[:1024].repeat(len(noise) // 1024),
    "repeated odd row": lambda noise: noise[:768].repeat(len(noise) // 768),
    "sorted": lambda noise: noise.sort().values,
    "quantized": lambda noise: (noise * 4).round() * 0.37,
    "sines": lambda noise: (torch.arange(len(noise)) / 300).sin(),
}


@pytest.mark.parametrize("kind", SHAPED)
def test_the_fast_codec_takes_at_most_three_percent_more_than_the_small_one(kind):
    for dtype in FLOATS:
        for count in (2_000, 40_000, 600_000):
            tensor = SHAPED[kind](torch.randn(count)).to(dtype)
            small = len(tsf.dumps(tensor, compress="small"))
            assert share(tensor) * tensor.nbytes <= 1.03 * small, (dtype, count)


@pytest.mark.parametrize("dtype", FLOATS)
def test_only_the_fast_codec_needs_a_reader_newer_than_release_1_0(dtype, path):
    weights = torch.randn(COUNT).to(dtype)
    for compress, version, more in ((True, (1, 1), ("exponents",)), ("small", (1, 0), ())):
        tsf.save(weights, path, compress=compress)
        with tsf.open(path) as file:
            assert (file.version, file.features) == (version, ("compression", *more))


def test_an_unknown_codec_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match="not 'smal'"):
        tsf.save(torch.ones(1), tmp_path / "model.tsf", compress="smal")
    with pytest.raises(ValueError, match="not 'smal'"):
        tsf.Checkpoints(tmp_path / "run", compress="smal")
    assert not list(tmp_path.iterdir())
