"""`load_into` with `rename`, `skip` and `cast`."""

import copy
import re

import pytest
import torch
import transformers as hf
from torch import nn

import tensorstore_fmt as tsf
from tests.models.architectures import assert_same_state, bert, mixtral


def network(body, classes, head="head"):
    layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
    return nn.ModuleDict({body: layers, head: nn.Linear(8, classes)})


@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile])
def test_a_backbone_is_loaded_under_another_name_and_head(wrap):
    tsf.save(wrap(old := network("encoder", 10)), "a.tsf")
    head = copy.deepcopy((new := network("backbone", 3)).head)
    report = tsf.load_into(new, "a.tsf", rename={"encoder.": "backbone."}, skip=["head.*"])
    assert_same_state(new.backbone, old.encoder)
    assert_same_state(new.head, head)
    assert report.loaded == [name for name in new.state_dict() if name.startswith("backbone.")]
    assert report.skipped == ["head.weight", "head.bias"]
    assert report.missing == report.unexpected == []


@pytest.mark.parametrize(
    ("stored", "head"),
    [
        (lambda old: old, "head"),
        (lambda old: old, "classifier"),
        (lambda old: old.encoder, "head"),
        (lambda old: {"state_dict": old, "epoch": 3}, "head"),
        (lambda old: old.encoder.state_dict() | old.head.state_dict(prefix="head."), "head"),
    ],
)
@pytest.mark.parametrize("classes", [3, 10])
def test_the_options_that_the_error_suggests_work(stored, head, classes):
    tsf.save(stored(old := network("encoder", 10)), "a.tsf")
    with pytest.raises(tsf.Mismatch) as caught:
        tsf.load_into(new := network("backbone", classes, head), "a.tsf")
    options = re.search(r"With (.*), \d+ of the target's", str(caught.value))[1]
    tsf.load_into(new, "a.tsf", **eval(f"dict({options})"))
    assert_same_state(new.backbone, old.encoder)


def test_a_cast_rounds_as_torch_does_and_keeps_ties():
    def tied():
        model = nn.Sequential(nn.Linear(700, 700), nn.Linear(700, 700), nn.BatchNorm1d(2))
        model[1].weight = model[0].weight
        return model

    tsf.save({"model": (old := tied()), "scale": torch.tensor(0.1)}, "a.tsf")
    job = {"model": tied().bfloat16(), "scale": torch.tensor(0.0).half()}
    with pytest.raises(tsf.Mismatch, match="cast=True"):
        tsf.load_into(job, "a.tsf")
    tsf.load_into(job, "a.tsf", cast=True)
    assert_same_state(job["model"], old.bfloat16())
    assert job["scale"] == torch.tensor(0.1).half()
    with pytest.raises(tsf.Mismatch, match="int8"):
        tsf.load_into(
            {"scale": torch.tensor(0, dtype=torch.int8)}, "a.tsf", skip="model", cast=True
        )


def test_rules_reach_into_a_dict_of_objects_and_the_report_has_whole_names():
    tsf.save({"net": (old := network("encoder", 2)), "epoch": 3, "optimizer": {}}, "a.tsf")
    job = {"model": network("backbone", 2), "epoch": 0, "best": 1.0}
    rename = {"net": "model", "encoder.": "backbone."}
    with pytest.warns(match="Not loaded"):
        report = tsf.load_into(job, "a.tsf", rename=rename, skip="model.head", strict=False)
    assert_same_state(job["model"].backbone, old.encoder)
    assert report.loaded[0] == "model.backbone.0.weight" and report.loaded[-1] == "epoch"
    assert report.skipped == ["model.head.weight", "model.head.bias"]
    assert (report.missing, report.unexpected) == (["best"], ["optimizer"])


def test_a_rule_that_matches_nothing_or_merges_two_names_is_named():
    tsf.save(model := network("encoder", 2), "a.tsf")
    with pytest.warns(match=r"matches skip 'haed\.\*'"):
        tsf.load_into(model, "a.tsf", skip=["haed.*"])
    with pytest.raises(tsf.Mismatch, match="rename gives both"):
        tsf.load_into(model, "a.tsf", rename={"encoder.0.": "encoder.2."})


def test_a_published_backbone_goes_under_a_head_and_back():
    (backbone := bert()).save_pretrained("backbone")
    model = bert(hf.BertForSequenceClassification)
    tsf.load_into(model, "backbone", skip="classifier")
    assert_same_state(model.bert, backbone)
    model.save_pretrained("whole")
    tsf.load_into(bare := bert(), "whole", skip="classifier")
    assert_same_state(bare, backbone)


def test_experts_are_joined_under_a_wrapper_and_with_a_cast():
    mixtral().save_pretrained("folder")
    tsf.load_into(torch.compile(model := mixtral().bfloat16()), "folder", cast=True)
    assert_same_state(model, type(model).from_pretrained("folder").bfloat16())


def test_a_folder_stands_for_the_weights_that_its_library_would_take():
    bert().save_pretrained("folder", variant="ema")
    torch.save(bert().state_dict(), "folder/pytorch_model.bin")
    tsf.load_into(model := bert(), "folder")
    assert_same_state(model, hf.BertModel.from_pretrained("folder"))


def test_the_suggestion_for_another_name_and_dtype_works_at_once():
    (model := bert()).save_pretrained("published")
    wrapper = nn.ModuleDict({"backbone": bert(), "head": nn.Linear(16, 2)}).bfloat16()
    with pytest.raises(tsf.Mismatch) as caught:
        tsf.load_into(wrapper, "published")
    options = re.search(r"With (.*), \d+ of the target's", str(caught.value))[1]
    tsf.load_into(wrapper, "published", **eval(f"dict({options})"))
    assert_same_state(wrapper.backbone, model.bfloat16())
