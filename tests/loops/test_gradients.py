import pytest
import torch

from loops import gradients
from loops.gradients import ClipAverageNorm, ClipGlobalNorm, ClipNorm, ClipValue, Multiply

# Norms of 5 and 12, and 13 together.
GRADIENTS = {"a.weight": [3.0, -4.0], "b.weight": [0.0, 0.0, 0.0, 12.0]}
CASES = [
    (Multiply({"a.weight": 2}), [6, -8], [0, 0, 0, 12]),
    (Multiply({"*.weight": 0.5, "b.*": 3}), [1.5, -2], [0, 0, 0, 18]),
    (ClipValue(-1, 3.5), [3, -1], [0, 0, 0, 3.5]),
    (ClipNorm(6), [3, -4], [0, 0, 0, 6]),
    (ClipNorm(1), [0.6, -0.8], [0, 0, 0, 1]),
    (ClipAverageNorm(0.5), [0.6, -0.8], [0, 0, 0, 2]),
    (ClipAverageNorm(2.5), [3, -4], [0, 0, 0, 10]),
    (ClipGlobalNorm(6.5), [1.5, -2], [0, 0, 0, 6]),
    (ClipGlobalNorm(41), [3, -4], [0, 0, 0, 12]),
]
TRANSFORMS = [case[0] for case in CASES]


def parameters(convert=lambda gradient: gradient):
    made = {"unused": torch.nn.Parameter(torch.zeros(1))}
    for name, values in GRADIENTS.items():
        gradient = convert(torch.tensor(values))
        made[name] = torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
        made[name].grad = gradient
    return made


def in_two_halves(gradient):
    """Sparse and not coalesced, as an embedding's gradient is."""
    index = torch.arange(len(gradient)).repeat(2)[None]
    return torch.sparse_coo_tensor(index, gradient.repeat(2) / 2, check_invariants=True)


@pytest.mark.parametrize(
    "convert", [torch.Tensor.float, torch.Tensor.double, torch.Tensor.bfloat16, in_two_halves]
)
@pytest.mark.parametrize(("transform", "a", "b"), CASES, ids=str)
def test_each_transform_follows_its_formula(transform, a, b, convert):
    trained = parameters(convert)
    transform(trained)
    for name, expected in (("a.weight", a), ("b.weight", b)):
        got = trained[name].grad.to_dense()
        torch.testing.assert_close(got, torch.tensor(expected, dtype=got.dtype))
    assert trained["unused"].grad is None


@pytest.mark.parametrize("transform", TRANSFORMS, ids=str)
def test_zero_stays_zero(transform):
    trained = parameters(torch.zeros_like)
    transform(trained)
    assert not any(trained[name].grad.any() for name in GRADIENTS)


@pytest.mark.parametrize("transform", [ClipNorm(41), ClipAverageNorm(41), ClipGlobalNorm(41)])
def test_gradients_under_the_limit_keep_their_bits(transform):
    trained = parameters(lambda gradient: gradient / 7)
    transform(trained)
    assert all(torch.equal(trained[n].grad, torch.tensor(g) / 7) for n, g in GRADIENTS.items())


def test_the_global_norm_agrees_with_torch():
    ours, theirs = (parameters(lambda g: torch.complex(g, g.flip(0))) for _ in "ab")
    ClipGlobalNorm(0.3)(ours)
    torch.nn.utils.clip_grad_norm_(theirs.values(), 0.3)
    for name in GRADIENTS:
        torch.testing.assert_close(ours[name].grad, theirs[name].grad)


def test_a_norm_beyond_float16_does_not_overflow():
    weight = torch.zeros(4, dtype=torch.float16)
    weight.grad = torch.full_like(weight, 60_000)
    assert gradients.norms({"weight": weight})["weight"] == 120_000


@pytest.mark.parametrize("transform", TRANSFORMS, ids=str)
def test_no_transform_reads_a_value_on_the_host(transform):
    trained = parameters(lambda gradient: gradient.to("meta"))  # Reading one would raise.
    transform(trained)
    assert trained["a.weight"].grad.is_meta


def test_a_multiplier_that_matches_nothing_is_an_error():
    with pytest.raises(ValueError, match=r"'c\.\*' matches no trained parameter"):
        Multiply({"c.*": 2})(parameters())
    with pytest.raises(ValueError, match="'bias' matches no"):
        gradients.check([ClipNorm(1), Multiply({"bias": 2})], list(GRADIENTS))
    with pytest.raises(TypeError, match="must be callable"):
        gradients.check([1.0], list(GRADIENTS))


def test_one_of_several_optimizers_gets_its_own_multipliers():
    transforms = [Multiply({"a.*": 2, "b.*": 3}), ClipNorm(1)]
    assert gradients.restricted(transforms, ["b.weight"]) == [Multiply({"b.*": 3}), ClipNorm(1)]


@pytest.mark.parametrize(
    "make", [lambda: ClipNorm(0), lambda: ClipGlobalNorm(float("nan")), lambda: ClipValue(1, -1)]
)
def test_limits_that_make_no_sense_are_refused(make):
    with pytest.raises(ValueError, match="needs"):
        make()


@pytest.mark.gpu
@pytest.mark.parametrize(("transform", "a", "b"), CASES, ids=str)
def test_on_cuda_no_transform_waits_for_the_device(transform, a, b):
    trained = parameters(torch.Tensor.cuda)
    torch.cuda.set_sync_debug_mode("error")
    try:
        transform(trained)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trained["a.weight"].grad.tolist() == pytest.approx(a)
    assert trained["b.weight"].grad.tolist() == pytest.approx(b)
