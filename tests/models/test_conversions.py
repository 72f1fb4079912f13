"""A converter or an average gives what the model's library would, or refuses by name."""

import itertools
import os
import shutil

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import loops
import tensorstore_fmt as tsf
from tensorstore_fmt.convert import ConversionWarning, convert
from tests.models.architectures import assert_same_state, bert, unet

pytestmark = pytest.mark.filterwarnings("ignore::tensorstore_fmt.convert.ConversionWarning")


def test_quantized_weights_are_averaged_only_if_they_are_the_same(cli):
    values = torch.randint(-99, 99, (4, 8), dtype=torch.int8)
    for name, weight, scale in [("a", values, 1.0), ("b", values, 3.0), ("c", -values, 1.0)]:
        state = {"weight": weight, "scale": torch.tensor(scale), "steps": torch.tensor(int(scale))}
        tsf.save(state, f"{name}.tsf")
    assert cli("average", "a.tsf", "b.tsf", "-o", "mean.tsf").status == 0
    assert tsf.load("mean.tsf")["scale"] == 2
    done = cli("average", "a.tsf", "c.tsf", "-o", "wrong.tsf")
    assert done.status == 1 and "weight is int8" in done.err


def test_adapters_are_averaged_only_where_that_averages_their_changes(cli):
    def change(folder):
        model = peft.PeftModel.from_pretrained(nn.Sequential(nn.Linear(32, 32)), folder)
        return model.base_model.model[0].get_delta_weight("default")

    for name, seed, alpha in [("a", 1, 8), ("near", 1, 8), ("far", 2, 8), ("scaled", 1, 64)]:
        torch.manual_seed(seed)
        config = peft.LoraConfig(lora_alpha=alpha, target_modules=["0"], init_lora_weights=False)
        model = peft.get_peft_model(nn.Sequential(nn.Linear(32, 32)), config)
        for one in model.parameters() if name == "near" else ():
            one.data += torch.randn_like(one) / 100
        model.save_pretrained(name)
    assert cli("average", "a", "near", "-o", "mean/").status == 0
    mean = (change("a") + change("near")) / 2
    assert (change("mean") - mean).norm() < 0.01 * mean.norm()
    for other, cause in [("far", "lora_A"), ("scaled", "lora_alpha")]:
        done = cli("average", "a", other, "-o", "wrong/")
        assert done.status == 1 and cause in done.err and not os.path.exists("wrong")


def test_a_soup_of_finished_runs_has_the_models_that_they_returned(cli):
    x, models = torch.ones(1, 1), [nn.Linear(1, 1, bias=False) for _ in range(2)]
    for name, model in zip("ab", models, strict=True):
        options = {
            "validation": [(x, x)],
            "snapshots": name,
            "listeners": [],
            "plan": loops.Simple(5),
        }
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        loops.fit(model, optimizer, [(x, x * 10)], loss=loops.supervised(F.mse_loss), **options)
    assert cli("average", "a", "b", "-o", "soup.tsf").status == 0
    assert tsf.load("soup.tsf")["weight"] == (models[0].weight + models[1].weight) / 2


def test_a_scale_is_kept_beside_its_weight_and_never_becomes_zero():
    scale, weight = torch.tensor([2e-8]), torch.ones(4, 4).to(torch.float8_e4m3fn)
    tsf.save({"fc.weight": weight, "fc.weight_scale": scale, "fc.bias": torch.ones(4)}, "a.tsf")
    with pytest.warns(ConversionWarning, match="keep their dtype.*fc.weight_scale"):
        convert("a.tsf", "b.tsf", dtype="float16")
    found = tsf.load("b.tsf")
    assert found["fc.weight_scale"] == scale and found["fc.bias"].dtype is torch.float16
    tsf.save({"input_scale": scale}, "alone.tsf")
    with pytest.raises(tsf.UnsupportedValue, match="input_scale holds the scale 2e-08"):
        convert("alone.tsf", "c.tsf", dtype="float16")


@pytest.mark.parametrize(("before", "after"), [(9000, 9000), (9000, 10**9), (10**9, 10**9)])
def test_an_export_that_fails_at_any_rename_leaves_no_mix(monkeypatch, before, after):
    models = {act: bert(hidden_act=act, max_position_embeddings=8) for act in ("relu", "gelu")}
    for name, model in models.items():
        tsf.save(model, f"{name}.tsf")
    real = os.replace
    for failing in itertools.count():
        shutil.rmtree("out", ignore_errors=True)
        convert("relu.tsf", "out/", shard_bytes=before)
        calls = itertools.count()

        def replace(*paths, calls=calls, failing=failing):
            if next(calls) >= failing:
                raise OSError("The disk has failed")
            real(*paths)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace)
            try:
                convert("gelu.tsf", "out/", shard_bytes=after, overwrite=True)
                break
            except OSError:
                pass
        try:
            found = type(model).from_pretrained("out")
        except OSError:
            with pytest.raises(OSError, match="Holds no checkpoint"):
                tsf.load("out")
        else:
            assert_same_state(found, models[found.config.hidden_act])
    assert_same_state(type(model).from_pretrained("out"), models["gelu"])
    assert not [name for name in os.listdir("out") if name.startswith(".")]


def test_diffusers_reads_the_weights_that_were_exported_over_its_folder():
    unet().save_pretrained("unet", max_shard_size="5KB")
    tsf.save(torch.compile(model := unet()).state_dict(), "a.tsf")
    convert("a.tsf", "unet/", overwrite=True)
    assert_same_state(type(model).from_pretrained("unet"), model)


def test_convert_writes_differences_from_a_base_that_its_source_does_not_need():
    tsf.save(weights := {"w": torch.randn(50_000)}, "base.tsf")
    torch.save(weights, "tuned.pt")
    convert("tuned.pt", "small.tsf", base="base.tsf")
    convert("small.tsf", "whole.tsf", base="base.tsf")
    assert os.path.getsize("small.tsf") < 1000 < 200_000 < os.path.getsize("whole.tsf")
    with pytest.warns(ConversionWarning, match="the base is not used"):
        convert("tuned.pt", "a.npz", base="base.tsf")


def test_views_that_overlap_get_a_note():
    flat, other = torch.zeros(6), torch.zeros(6)
    torch.save({"flat": flat, "part": flat[:3], "left": other[:3], "right": other[3:]}, "a.pt")
    with pytest.warns(ConversionWarning, match="separate tensors: flat, part$"):
        convert("a.pt", "b.pt")
