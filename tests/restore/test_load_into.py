import copy

import numpy as np
import pytest
import torch
from torch import nn

import tensorstore_fmt as tsf
from tests.compare import assert_same


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 2))


def train(model, optimizer, steps):
    for step in steps:
        batch = torch.randn(5, 3, 4, 4, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(batch.to(model[0].weight.dtype)).square().sum().backward()
        optimizer.step()


@pytest.mark.parametrize("used", [False, True], ids=["fresh", "used"])
@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.AdamW(p, fused=True),
        lambda p: torch.optim.SGD(p, 0.01, momentum=0.9),
        torch.optim.Adafactor,
        torch.optim.NAdam,
    ],
)
def test_a_channels_last_job_goes_on_to_the_same_bits(path, make, used):
    def job(seed):
        model = network(seed).to(memory_format=torch.channels_last)
        optimizer = make(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "epoch": seed}

    first, second = job(0), job(1)
    train(first["model"], first["optimizer"], range(2))
    first["scheduler"].step()
    train(second["model"], second["optimizer"], range(used))
    tsf.save(first, path)
    tsf.load_into(second, path)
    for side in (first, second):
        train(side["model"], side["optimizer"], range(2, 4))
    for key in ("model", "optimizer", "scheduler"):
        assert_same(second[key].state_dict(), first[key].state_dict())
    assert second["epoch"] == 0


def test_optimizer_state_keeps_its_dtype_takes_its_parameters_layout_and_follows_names(path):
    model = network().bfloat16()
    optimizer = torch.optim.AdamW(model.named_parameters())
    train(model, optimizer, range(1))
    for state in optimizer.state.values():
        state["exp_avg"] = torch.randn(state["exp_avg"].shape)
    tsf.save(optimizer, path)
    other = network().bfloat16().to(memory_format=torch.channels_last)
    reordered = torch.optim.AdamW(list(other.named_parameters())[::-1])
    tsf.load_into(reordered, path)
    for old, new in zip(model.parameters(), other.parameters(), strict=True):
        assert_same(reordered.state[new], optimizer.state[old])
        assert reordered.state[new]["exp_avg"].stride() == new.stride()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: torch.optim.AdamW(p[::-1]), r"exp_avg: .*its parameter \[2\]"),
        (lambda p: torch.optim.AdamW(p[1:]), r"groups of \[6\] parameters, the target \[5\]"),
        (lambda p: torch.optim.SGD(p), "another optimizer"),
    ],
)
def test_another_optimizer_is_a_mismatch(path, make, message):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, range(1))
    tsf.save(optimizer, path)
    with pytest.raises(tsf.Mismatch, match=message):
        tsf.load_into(make(list(model.parameters())), path)


def test_every_mismatch_is_listed_and_nothing_changes(path):
    tsf.save({name: torch.ones(2) for name in ("good", "shape", "dtype", "extra")} | {"n": 1}, path)
    target = {"good": torch.zeros(2), "shape": torch.zeros(3), "dtype": torch.zeros(2).half()}
    target |= {"absent": torch.zeros(1), "n": 0}
    before = copy.deepcopy(target)
    with pytest.raises(tsf.Mismatch) as caught:
        tsf.load_into(target, path)
    assert str(caught.value).splitlines()[1:] == [
        "  absent: not in the checkpoint",
        "  extra: not in the target",
        "  shape: the checkpoint has float32[2], the target float32[3]",
        "  dtype: the checkpoint has float32[2], the target float16[2]",
        "With skip=['shape', 'absent', 'extra'], cast=True, 3 of the target's 5 entries would be "
        "loaded.",
        "With cast=True, floats take the target's dtypes.",
    ]
    assert_same(target, before)


def test_without_strict_one_sided_names_get_a_warning_and_shapes_still_count(path):
    tsf.save({"a": torch.ones(2), "b": torch.ones(2)}, path)
    target = {"a": torch.zeros(2), "c": torch.zeros(2)}
    with pytest.warns(UserWarning, match="c: not in the checkpoint; b: not in the target"):
        tsf.load_into(target, path, strict=False)
    assert_same(target, {"a": torch.ones(2), "c": torch.zeros(2)})
    with pytest.raises(tsf.Mismatch):
        tsf.load_into({"a": torch.zeros(3)}, path, strict=False)


def compiled_inside(model):
    model[3] = torch.compile(model[3], backend="eager")
    return model


WRAPPERS = [
    lambda model: model,
    lambda model: torch.compile(model, backend="eager"),
    compiled_inside,
    lambda model: nn.DataParallel(compiled_inside(model)),
]


@pytest.mark.parametrize("saved", WRAPPERS)
@pytest.mark.parametrize("loaded", WRAPPERS)
def test_wrappers_on_either_side_do_not_matter(path, saved, loaded):
    tsf.save(saved(network(0)), path)
    target = loaded(network(1))
    tsf.load_into(target, path)
    assert_same(list(target.state_dict().values()), list(network(0).state_dict().values()))


def test_a_submodule_that_is_really_called_module_is_not_confused(path):
    def build():
        outer = nn.Linear(2, 2)
        outer.module = nn.Linear(2, 2)
        return outer

    source, target = build(), build()
    tsf.save(nn.DataParallel(source), path)
    tsf.load_into(target, path)
    assert_same(target.state_dict(), source.state_dict())


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5))
    model[2].weight = model[0].weight
    return model


def test_a_model_on_the_meta_device_is_filled_with_its_ties_and_its_optimizer_still_fits(path):
    source = tied()
    tsf.save(source, path)
    with torch.device("meta"):
        model = tied()
    model[1].bias.requires_grad_(False)
    held = list(model.parameters())
    tsf.load_into(model, path)
    assert_same(model.state_dict(), source.state_dict())
    assert model[2].weight is model[0].weight and not model[1].bias.requires_grad
    assert all(old is new for old, new in zip(held, model.parameters(), strict=True))


def test_what_stays_on_the_meta_device_is_named(path):
    tsf.save(nn.Linear(2, 2), path)
    model = nn.Linear(2, 2, device="meta")
    model.register_buffer("frequencies", torch.ones(2, device="meta"), persistent=False)
    with pytest.warns(UserWarning, match="meta device: frequencies"):
        tsf.load_into(model, path)


def test_tied_targets_take_one_name_or_equal_values_and_refuse_different_ones(path):
    state = {name: tensor.clone() for name, tensor in tied().state_dict().items()}
    for stored in (state, {k: v for k, v in state.items() if k != "2.weight"}):
        tsf.save(stored, path)
        tsf.load_into(model := tied(), path)
        assert_same(dict(model.state_dict()), state)
    tsf.save(state | {"2.weight": state["2.weight"] + 1}, path)
    with pytest.raises(tsf.Mismatch, match=r"2\.weight: tied to 0\.weight"):
        tsf.load_into(tied(), path)


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_extra_state_and_lazy_modules_are_restored(path):
    source = nn.Sequential(Counting(2, 3), nn.Linear(3, 4))
    source[0].calls = 7
    tsf.save(source, path)
    target = nn.Sequential(Counting(2, 3), nn.LazyLinear(4))
    tsf.load_into(target, path)
    assert_same(target.state_dict(), source.state_dict())


def test_plain_values_are_replaced_and_containers_keep_their_identity(path):
    tsf.save({"history": [1, 2], "pair": (np.ones(2), "new"), "best": torch.ones(1)}, path)
    history, array = [], np.zeros(4)[::2]
    target = {"history": history, "pair": (array, "old"), "best": None}
    tsf.load_into(target, path)
    assert history == [1, 2] and target["pair"][0] is array
    assert_same(target, tsf.load(path))


def test_autograd_notices_that_a_weight_was_overwritten(path):
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * weight).sum()
    tsf.save(torch.zeros(2), path)
    tsf.load_into(weight, path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_dict_of_mixed_targets_is_filled_and_reported_in_its_own_order(path):
    values = {name: torch.rand(2, 3) for name in ("a", "strided", "b", "meta", "c")}
    tsf.save(values | {"inner": {"d": values["a"] + 1}, "step": 3}, path)
    a, b, c = (nn.Parameter(torch.zeros(2, 3)) for _ in range(3))
    target = {"a": a, "strided": torch.zeros(3, 2).T, "inner": {"d": torch.zeros(2, 3)}, "b": b}
    target |= {"meta": torch.zeros(2, 3, device="meta"), "step": 0, "c": c}
    losses = [one.square().sum() for one in (a, b, c)]
    report = tsf.load_into(target, path)
    assert report.loaded == ["a", "strided", "inner.d", "b", "meta", "step", "c"]
    assert all(torch.equal(target[name], value) for name, value in values.items())
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_targets_that_cannot_be_filled_are_refused(path):
    tsf.save(torch.ones(2, 2), path)
    with pytest.raises(tsf.Mismatch, match="expanded"):
        tsf.load_into(torch.zeros(2).expand(2, 2), path)
    with pytest.raises(tsf.Mismatch, match="a nested tensor"):
        tsf.load_into(torch.nested.nested_tensor([torch.zeros(2)] * 2), path)
    with pytest.raises(TypeError, match="cannot be filled"):
        tsf.load_into(3, path)
