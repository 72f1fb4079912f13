"""Live models with adapters, with the model itself and its `save_pretrained` as the oracles."""

import os

import peft
import pytest
import torch
import transformers as hf

import tensorstore_fmt as tsf
from tensorstore_fmt.convert import convert
from tests.models.architectures import IDS, assert_same_state, bert, llama, lora, noise, unet

pytestmark = pytest.mark.filterwarnings("ignore::tensorstore_fmt.convert.ConversionWarning")
LM = hf.AutoModelForCausalLM


def injected(model, name="default", **changes):
    model.add_adapter(peft.LoraConfig(init_lora_weights=False, **changes), name)
    return model


def base():
    if not os.path.exists("base"):
        llama().save_pretrained("base")
    return LM.from_pretrained("base")


@pytest.mark.parametrize("adapt", [lora, injected])
@pytest.mark.parametrize("state", ["plain", "merged", "partly merged", "disabled"])
def test_an_adapter_is_applied_once(adapt, state):
    expected = (model := adapt(base()).eval())(IDS)[0]
    layers = [one for one in model.modules() if isinstance(one, peft.tuners.lora.LoraLayer)]
    for layer in {"merged": layers, "partly merged": layers[:1]}.get(state, ()):
        layer.merge()
    for layer in layers if state == "disabled" else ():
        layer.enable_adapters(False)
    model.save_pretrained("stock")
    tsf.save(model, "a.tsf", base="base")
    done = convert("a.tsf", "out/")
    torch.testing.assert_close(tsf.load("out"), tsf.load("stock"), rtol=0, atol=0)
    assert done.tensors == len(tsf.load("stock"))
    found = tsf.from_pretrained(LM, "a.tsf")
    assert type(found) is type(model)
    assert_same_state(found, model)
    for one in (found, LM.from_pretrained("out"), LM.from_pretrained("stock")):
        torch.testing.assert_close(one(IDS)[0], expected)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("adapt", [lora, injected])
def test_an_exported_adapter_has_the_embeddings_that_were_resized(adapt):
    llama(tie_word_embeddings=False).save_pretrained("base")
    (model := base()).resize_token_embeddings(41, mean_resizing=False)
    (model := adapt(model)).save_pretrained("stock")
    tsf.save(model, "a.tsf")
    convert("a.tsf", "out/")
    torch.testing.assert_close(tsf.load("out"), tsf.load("stock"), rtol=0, atol=0)


def test_an_adapter_that_was_loaded_is_saved_and_loaded_again():
    lora(base()).save_pretrained("adapter")
    tsf.save(model := tsf.from_pretrained(LM, "adapter"), "a.tsf")
    assert torch.equal(tsf.from_pretrained(LM, "a.tsf")(IDS)[0], model(IDS)[0])
    trainable = tsf.from_pretrained(LM, "a.tsf", is_trainable=True).named_parameters()
    assert all(one.requires_grad == ("lora_" in name) for name, one in trainable)
    tsf.save(model.state_dict(), "bare.tsf", base="base")
    with pytest.raises(tsf.Mismatch, match=r"no config\.json"):
        tsf.from_pretrained(LM, "bare.tsf")
    with pytest.raises(tsf.Mismatch, match="without the adapter's settings"):
        tsf.from_pretrained(LM, "bare.tsf", config="base")


def test_a_model_of_diffusers_keeps_its_adapter():
    config = peft.LoraConfig(target_modules=["to_q"], init_lora_weights=False)
    tsf.save(model := peft.inject_adapter_in_model(config, unet()).eval(), "a.tsf")
    found, sample = tsf.from_pretrained(type(model), "a.tsf"), noise(1, 3, 4, 4)
    assert torch.equal(found(sample, 3)[0], model(sample, 3)[0])


def test_a_model_whose_adapter_is_merged_and_unloaded_is_a_plain_one():
    tsf.save(model := lora(base()).merge_and_unload(), "a.tsf")
    convert("a.tsf", "out/")
    assert_same_state(LM.from_pretrained("out"), model)


@pytest.mark.parametrize("names", [["other"], ["default", "other"]])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_other_adapters_than_the_default_are_refused_by_name(names, is_wrapped):
    model = base()
    model = peft.get_peft_model(model, peft.LoraConfig(), names[0]) if is_wrapped else model
    for name in names[is_wrapped:]:
        model.add_adapter(name, peft.LoraConfig()) if is_wrapped else injected(model, name)
    tsf.save(model, "a.tsf", base="base")
    for attempt in (lambda: convert("a.tsf", "out/"), lambda: tsf.from_pretrained(LM, "a.tsf")):
        with pytest.raises(tsf.UnsupportedValue, match=r"the adapters .*'other'"):
            attempt()
    assert not os.path.exists("out")


@pytest.mark.parametrize("changes", [{}, {"use_dora": True}, {"modules_to_save": ["classifier"]}])
@pytest.mark.parametrize("adapt", [lora, injected, lambda m, **c: injected(m, "other", **c)])
def test_load_into_takes_an_adapters_file(adapt, changes):
    bert(kind := hf.BertForSequenceClassification).save_pretrained("base")
    model = lora(kind.from_pretrained("base"), **changes).eval()
    for one in (one for one in model.parameters() if one.requires_grad):
        one.data += 0.1
    model.save_pretrained("adapter")
    report = tsf.load_into(other := adapt(kind.from_pretrained("base"), **changes), "adapter")
    assert torch.equal(other.eval()(IDS)[0], model(IDS)[0])
    assert len(report.loaded) == len(tsf.load("adapter")) and not report.missing
