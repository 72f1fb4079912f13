"""Differences from a base of any format, under wrappers, heads and other names."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch import nn

import tensorstore_fmt as tsf
from tensorstore_fmt.convert import convert
from tests.compare import assert_same
from tests.models.architectures import SMALL, bert, lora

pytestmark = pytest.mark.filterwarnings("ignore::tensorstore_fmt.convert.ConversionWarning")
WIDE = {"hidden_size": 128, "intermediate_size": 512}
size = os.path.getsize


def tuned(model):
    for one in model.parameters():
        one.data.view(-1)[::7] *= 1.001
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        torch.compile,
        lambda model: nn.ModuleDict({"bert": model, "head": nn.Linear(128, 2)}),
        lambda model: {"a": {"b": model}},
        lambda model: lora(model, r=1),
        lambda model: list(model.parameters()),
    ],
)
def test_a_wrapper_costs_less_than_a_tenth_more(wrap):
    (model := bert(**WIDE)).save_pretrained("base")
    tsf.save(tuned(model), "plain.tsf", base="base")
    tsf.save(wrapped := wrap(model), "wrapped.tsf", base="base")
    assert size("wrapped.tsf") < 1.1 * size("plain.tsf") < size("base/model.safetensors") / 4
    assert_same(tsf.load("wrapped.tsf"), tsf.loads(tsf.dumps(wrapped)))


def test_tensors_that_transformers_renames_are_found_by_their_values():
    model = hf.ViTModel(hf.ViTConfig(image_size=8, patch_size=4, **SMALL | WIDE))
    model.save_pretrained("base")
    tsf.save(tuned(model), "a.tsf", base="base")
    assert size("a.tsf") < size("base/model.safetensors") / 4


@pytest.mark.parametrize("base", ["a.pt", "a.npz", "shards/", "differences.tsf", "steps"])
def test_any_source_is_a_base_that_moves_with_its_file(base):
    weights = {"odd": torch.randn(3, 7), "large": torch.randn(300_001), "none": torch.ones(0)}
    weights |= {"count": torch.arange(99), "more": torch.randn(9000).half()}
    Path("here").mkdir()
    tsf.save(weights, "here/whole.tsf")
    if base == "steps":
        with tsf.Checkpoints("here/steps", incremental=True) as steps:
            steps.save(1, weights), steps.save(2, weights)
    else:
        differences = "here/whole.tsf" if base == "differences.tsf" else None
        convert("here/whole.tsf", f"here/{base}", shard_bytes=20_000, base=differences)
    weights["large"][-5:] += 1
    tsf.save(weights, "here/tuned.tsf", base=f"here/{base}")
    assert size("here/tuned.tsf") < 2000
    shutil.move("here", "there")
    tsf.verify("there/tuned.tsf")
    assert_same(tsf.load("there/tuned.tsf"), weights)
    with tsf.open("there/tuned.tsf") as file:
        assert file.version == (1, 2) and "base_tensors" in file.features
    shutil.move("there/tuned.tsf", "alone.tsf")
    with pytest.raises(tsf.MissingFile, match="base="):
        tsf.load("alone.tsf")
    assert_same(tsf.load("alone.tsf", base=f"there/{base}"), weights)


def test_a_folder_is_known_by_its_tensors_and_is_not_overwritten():
    (model := bert(**WIDE)).save_pretrained("base")
    convert("base", "copy.tsf", compress=True)
    tsf.save(tuned(model), "a.tsf", base="base")
    with pytest.raises(OSError, match="base of a file of differences"):
        convert("a.tsf", "base/", overwrite=True)
    assert_same(tsf.load("a.tsf"), model.state_dict())
    bert(**WIDE).save_pretrained("base")
    with pytest.raises(tsf.MissingFile, match="has other content"):
        tsf.load("a.tsf")
    assert_same(tsf.load("a.tsf", base="copy.tsf"), model.state_dict())


def test_retention_keeps_an_incremental_checkpoint_that_is_a_base():
    weights = {"w": torch.randn(300_000)}
    with tsf.Checkpoints("steps", incremental=True, keep_last=1) as steps:
        steps.save(1, weights), steps.save(2, weights)
        tsf.save(weights, "a.tsf", base="steps")
        for step in (3, 4, 5):
            steps.save(step, {"w": torch.randn(300_000)})
    assert size("a.tsf") < 2000
    assert_same(tsf.load("a.tsf"), weights)


def test_a_replaced_base_of_differences_is_set_aside_and_found():
    tsf.save(weights := {"w": torch.randn(9000)}, "a.tsf")
    tsf.save(weights, "b.tsf", base="a.tsf")
    tsf.save(weights, "c.tsf", base="b.tsf")
    with pytest.warns(match="its old content is kept"):
        tsf.save({}, "b.tsf")
    assert_same(tsf.load("c.tsf"), weights)


def test_a_base_that_a_trainer_may_delete_gets_a_warning():
    (model := bert()).save_pretrained("run/checkpoint-5")
    with pytest.warns(match="its rotation may delete"):
        tsf.save(model, "a.tsf", base="run/checkpoint-5")
