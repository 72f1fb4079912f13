"""Tensor subclasses and quantized tensors, with torchao and OmegaConf themselves."""

import io
import signal
from contextlib import suppress

import pytest
import torch
from torch import nn

import loops
import tensorstore_fmt as tsf

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated")


def through_a_file(source, target):
    tsf.load_into(target, io.BytesIO(tsf.dumps(source)))
    return target


class Scaled(torch.Tensor):
    """It can do nothing but be taken apart, so `copy_` cannot fill it."""

    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes"], self.scale

    @staticmethod
    def __tensor_unflatten__(inner, scale, size, stride):
        return Scaled(inner["codes"], scale)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)


def scaled(fill, size=3):
    return Scaled(torch.full((size,), fill, dtype=torch.int8), fill / 2)


def test_a_subclass_is_filled_through_its_inner_tensors_and_gets_its_context():
    codes = (live := scaled(0)).codes
    through_a_file([scaled(3)], [live])
    assert live.codes is codes and codes.tolist() == [3] * 3 and live.scale == 1.5
    parts = tsf.loads(tsf.dumps(scaled(3)))
    assert parts["codes"].tolist() == [3] * 3 and parts["__context__"] == 1.5


@pytest.mark.parametrize("target", [scaled(0, size=4), torch.zeros(3)], ids=["shape", "class"])
def test_a_subclass_does_not_fit_another_shape_or_class(target):
    with pytest.raises(tsf.Mismatch, match=r"has a \S+Scaled of 'float32' \(3,\)"):
        through_a_file([scaled(3)], [target])


def test_an_optimizer_is_not_given_the_parts_of_a_subclass_that_nobody_has_named():
    parameter = nn.Parameter(torch.ones(3))
    saved, fresh = (torch.optim.SGD([parameter], 1.0) for _ in range(2))
    saved.state[parameter]["codes"] = scaled(1)
    with pytest.raises(tsf.Mismatch, match=r"Scaled.*tsf\.register"):
        through_a_file(saved, fresh)
    assert not fresh.state


def test_a_subclass_with_its_own_data_is_stored_as_that_data():
    class Tagged(torch.Tensor):
        pass

    saved = torch.arange(3.0).as_subclass(Tagged)
    assert type(tsf.loads(tsf.dumps(saved))) is torch.Tensor
    for target in torch.zeros(3), torch.zeros(3).as_subclass(Tagged):
        assert through_a_file(saved, target).tolist() == [0, 1, 2]


def test_quantized_tensors_come_back_with_their_scales():
    values = torch.randn(3, 4)
    tensors = [
        torch.quantize_per_tensor(values, 0.1, 3, kind) for kind in (torch.quint8, torch.qint32)
    ]
    tensors += [
        torch.quantize_per_channel(values, torch.rand(4) + 0.1, torch.arange(4), 1, torch.qint8)
    ]
    for found, saved in zip(tsf.loads(tsf.dumps(tensors)), tensors, strict=True):
        assert (found.dtype, found.qscheme()) == (saved.dtype, saved.qscheme())
        assert torch.equal(found.dequantize(), saved.dequantize())
    live = torch.quantize_per_tensor(torch.zeros(3, 4), 1.0, 0, torch.quint8)
    assert torch.equal(through_a_file(tensors[0], live).dequantize(), tensors[0].dequantize())


def layers(width=64):
    return nn.Sequential(nn.Linear(64, width), nn.Tanh(), nn.Linear(width, 64))


def with_torchao(config="Int8WeightOnlyConfig"):
    from torchao import quantization

    quantization.quantize_(model := layers(), getattr(quantization, config)())
    return model


QUANTIZED = {
    "torchao's int8 weights": with_torchao,
    "torchao's int8 activations": lambda: with_torchao("Int8DynamicActivationInt8WeightConfig"),
    "quantize_dynamic": lambda: torch.ao.quantization.quantize_dynamic(layers(), {nn.Linear}),
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_model_computes_the_same_after_a_restore(name):
    saved, live, batch = QUANTIZED[name](), QUANTIZED[name](), torch.randn(32, 64)
    assert not torch.equal(saved(batch), live(batch))
    assert torch.equal(through_a_file(saved, live)(batch), saved(batch))


def eight_bit_state():
    from torchao.optim import AdamW8bit

    model = layers(128)
    return {"model": model, "optimizer": AdamW8bit(model.parameters())}


def frozen_base():
    model = nn.Sequential(with_torchao().requires_grad_(False), nn.Linear(64, 64))
    return {"model": model, "optimizer": torch.optim.AdamW(model[1].parameters())}


def hydra_config():
    from omegaconf import OmegaConf

    config = OmegaConf.create({"sizes": [1, {"a": 2}], "lr": 0.1, "same": "${lr}", "unset": "???"})
    model = layers()
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "config": config}


@pytest.mark.parametrize(
    ("build", "skip_frozen"),
    [(eight_bit_state, False), (frozen_base, False), (frozen_base, True), (hydra_config, False)],
)
def test_a_run_with_such_state_resumes_to_the_same_bits(build, skip_frozen, tmp_path):
    def run(directory, stop=None):
        def halt(event):
            if isinstance(event, loops.events.StepEnded) and event.step == stop:
                signal.raise_signal(signal.SIGTERM)

        loops.seed_everything(0)
        data = [(torch.randn(4, 64), torch.randn(4, 64)) for _ in range(3)]
        arguments = build() | {
            "loss": loops.supervised(nn.functional.mse_loss),
            "listeners": [halt],
        }
        snapshots = loops.Snapshots(directory, every_steps=2, skip_frozen=skip_frozen)
        with suppress(loops.Interrupted), torch.compiler.set_stance("force_eager"):
            loops.fit(train_loader=data, plan=loops.Simple(2), snapshots=snapshots, **arguments)
        return tsf.dumps([arguments["model"], arguments["optimizer"]])

    run(tmp_path / "stopped", stop=3)
    assert run(tmp_path / "stopped") == run(tmp_path / "unbroken")


def test_an_omegaconf_config_is_stored_resolved_and_filled_in_place():
    from omegaconf import OmegaConf

    saved = OmegaConf.create({"lr": 2, "same": "${lr}", "layers": [1, {"a": [3]}]})
    assert tsf.loads(tsf.dumps(saved)) == {"lr": 2, "same": 2, "layers": [1, {"a": [3]}]}
    live = OmegaConf.create({"lr": 1, "same": 0, "layers": [5]})
    layers_before = live.layers
    assert through_a_file(saved, live) == saved and live.layers is layers_before
    OmegaConf.set_readonly(saved, True)
    assert OmegaConf.to_container(through_a_file(saved, saved))["same"] == "${lr}"
    unresolved = {"a": "${gone}", "b": ["???"]}
    assert tsf.loads(tsf.dumps(OmegaConf.create(unresolved))) == unresolved
