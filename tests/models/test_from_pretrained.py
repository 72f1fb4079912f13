"""Models from `.tsf` files and runs, with each library's own loader as the oracle."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf

import loops
import tensorstore_fmt as tsf
from tensorstore_fmt.convert import convert
from tests.models.architectures import (
    ARCHITECTURES,
    IDS,
    assert_same_state,
    bert,
    llama,
    lora,
    tokenizer,
)

pytestmark = pytest.mark.filterwarnings("ignore::tensorstore_fmt.convert.ConversionWarning")
LM = hf.AutoModelForCausalLM


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_way_in_and_out_gives_the_librarys_own_model(name):
    kind = ARCHITECTURES[name]
    (model := kind.made()).save_pretrained("folder")
    loader = kind.loader or type(model)
    expected = loader.from_pretrained("folder")
    convert("folder", "plain.tsf")
    tsf.pack("plain.tsf", "small.tsf", compress=True)
    convert("small.tsf", "back/", shard_bytes=5000)
    found = [tsf.from_pretrained(loader, source) for source in ("plain.tsf", "small.tsf")]
    found.append(loader.from_pretrained("back"))
    if name != "adapter":
        tsf.save(model, "live.tsf", base="folder")
        found.append(tsf.from_pretrained(loader, "live.tsf"))
        tsf.load_into(filled := kind.made(seed=1), "folder")
        assert_same_state(filled, model)
    for one in found:
        assert type(one) is type(expected) and not one.training
        assert_same_state(one, expected)
        assert len(list(one.parameters())) == len(list(expected.parameters()))  # The same ties.
        # A kernel may sum in another order if safetensors has left its tensors unaligned.
        torch.testing.assert_close(kind.output(one), kind.output(expected), rtol=0, atol=1e-6)
    assert sorted(tsf.load("back")) == sorted(tsf.load("folder"))


@pytest.mark.parametrize(
    ("name", "dtype"), [("deepseek", "bfloat16"), ("t5", "float16"), ("unet", "bfloat16")]
)
def test_another_dtype_keeps_in_float32_what_the_library_keeps(name, dtype):
    (model := ARCHITECTURES[name].made()).save_pretrained("folder")
    options = {"dtype": getattr(torch, dtype)}
    expected = type(model).from_pretrained("folder", **options)
    convert("folder", "rounded/", dtype=dtype)
    convert("folder", "a.tsf")
    assert_same_state(type(model).from_pretrained("rounded", **options), expected)
    assert_same_state(tsf.from_pretrained(type(model), "a.tsf", **options), expected)
    assert {one.dtype for one in tsf.load("rounded").values()} == {
        one.dtype for one in expected.state_dict().values()
    }


@pytest.mark.parametrize("loader", [hf.AutoModelForSequenceClassification, hf.BertForMaskedLM])
def test_options_and_a_new_head_are_as_with_the_folder(loader):
    bert().save_pretrained("folder")
    convert("folder", "a.tsf")
    options = {"num_labels": 5, "attn_implementation": "eager", "output_loading_info": True}
    torch.manual_seed(0)
    expected, expected_info = loader.from_pretrained("folder", **options)
    torch.manual_seed(0)
    found, info = tsf.from_pretrained(loader, "a.tsf", **options)
    assert_same_state(found, expected)
    assert info == expected_info and found.config._attn_implementation == "eager"
    assert found.config.to_dict() == expected.config.to_dict() | {"_name_or_path": "a.tsf"}


def test_small_files_travel_and_others_do_not(cli, monkeypatch):
    (model := llama()).generation_config.max_length = 77
    model.save_pretrained("folder")
    (expected := tokenizer()).chat_template = "{{ messages[0].content }}!"
    expected.save_pretrained("folder")
    Path("folder/1_Pooling").mkdir()
    for name in ("1_Pooling/config.json", "secrets.json", "modeling.py"):
        Path("folder", name).write_text("{}")
    with pytest.warns(match=r"not converted: modeling\.py, secrets\.json$"):
        convert("folder", "a.tsf")
    cli("pack", "a.tsf", "b.tsf", "--compress")
    cli("average", "a.tsf", "b.tsf", "-o", "c.tsf")
    tsf.save(model.state_dict(), "d.tsf", base="c.tsf")
    convert("d.tsf", "out/")
    assert set(os.listdir("folder")) - set(os.listdir("out")) == {"secrets.json", "modeling.py"}
    for name in ("tokenizer.json", "chat_template.jinja", "1_Pooling/config.json"):
        assert Path("out", name).read_bytes() == Path("folder", name).read_bytes()
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir="."))
    found, chat = tsf.from_pretrained(hf.AutoTokenizer, "d.tsf"), [{"content": "a cabin"}]
    assert found.apply_chat_template(chat) == expected.apply_chat_template(chat)
    assert tsf.from_pretrained(LM, "d.tsf").generation_config.max_length == 77
    del found
    assert os.listdir(tempfile.tempdir) == []


def test_a_jobs_run_gives_its_model():
    model = llama()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with loops.Job("run", model=model, optimizer=optimizer, listeners=[]) as job:
        for _ in job.steps(1):
            model(IDS, labels=IDS).loss.backward()
            optimizer.step()
    assert torch.equal(tsf.from_pretrained(LM, "run")(IDS).logits, model.eval()(IDS).logits)


def test_a_run_gives_its_final_model_and_its_best_and_its_steps():
    model, states = llama(), {}

    def note(event):
        if isinstance(event, loops.events.StepEnded):
            states[len(states) + 1] = {n: one.clone() for n, one in model.state_dict().items()}

    loops.fit(
        model,
        torch.optim.SGD(model.parameters(), 1.0),
        [IDS],
        validation=[IDS.flip(1) + 1],
        loss=loops.causal_lm(),
        plan=loops.Simple(4),
        snapshots=loops.Snapshots("run", keep_weights_every=1),
        listeners=[note],
    )
    assert not torch.equal(model.lm_head.weight, states[4]["lm_head.weight"])
    for source in ("run", "run@best"):
        assert_same_state(tsf.from_pretrained(LM, source), model)
        tsf.load_into(filled := llama(), source)
        assert_same_state(filled, model)
    for step in (3, 4):
        found = tsf.from_pretrained(LM, f"run@{step}").state_dict()
        torch.testing.assert_close(found, states[step], rtol=0, atol=0)
    convert("run", "out/")
    assert_same_state(LM.from_pretrained("out"), model)


@pytest.mark.parametrize("with_lora", [False, True])
def test_a_trainers_run_gives_its_model_and_its_tokenizer(cli, with_lora):
    from loops.integrations.transformers import Trainer

    llama().save_pretrained("base")
    model = LM.from_pretrained("base")
    model = lora(model, task_type="CAUSAL_LM") if with_lora else model
    arguments = hf.TrainingArguments("run", max_steps=2, save_steps=2, use_cpu=True, report_to=[])
    data = [{"input_ids": IDS[0], "labels": IDS[0]}] * 8
    collate, words = hf.default_data_collator, tokenizer()
    Trainer(model, arguments, collate, data, processing_class=words).train()
    assert cli("pack", "run", "a.tsf", "--weights", "final").status == 0
    tsf.pack("run", "whole.tsf")
    for source in ("run", "a.tsf", "whole.tsf"):
        assert torch.equal(tsf.from_pretrained(LM, source)(IDS)[0], model.eval()(IDS)[0])
        assert tsf.from_pretrained(hf.AutoTokenizer, source)("a cab") == words("a cab")


@pytest.mark.parametrize("best", [1, 3])
def test_a_copy_of_a_trainers_run_stands_alone(cli, best):
    from loops.integrations.transformers import Trainer

    def train(run):
        torch.manual_seed(len(run))
        arguments = hf.TrainingArguments(
            run,
            max_steps=3,
            eval_strategy="steps",
            eval_steps=1,
            save_steps=1,
            load_best_model_at_end=True,
            greater_is_better=best == 1,
            learning_rate=0.01,
            use_cpu=True,
            report_to=[],
        )
        data = [{"input_ids": IDS[0], "labels": IDS[0]}]
        (trainer := Trainer(llama(), arguments, train_dataset=data, eval_dataset=data)).train()
        assert trainer.state.best_global_step == best
        return trainer.model

    model, _ = train("run"), train("other")
    llama().save_pretrained("other/base")
    last = LM.from_pretrained("run/checkpoint-3")
    tsf.pack("run", "other/0.tsf")
    convert("run", "other/1.tsf")
    assert cli("pack", "run", "other/2.tsf").status == 0
    assert cli("pack", "run@best", "other/3.tsf", "--base", "other/base").status == 0
    tsf.pack("other/0.tsf", "other/4.tsf")
    shutil.rmtree("run")
    for number in range(5):
        assert_same_state(tsf.from_pretrained(LM, source := f"other/{number}.tsf"), model)
        tsf.load_into(filled := llama(), source)
        assert_same_state(filled, model)
        convert(source, f"out{number}/")
        assert_same_state(LM.from_pretrained(f"out{number}"), model)
        torch.testing.assert_close(loops.read_weights(source, "best"), dict(model.state_dict()))
    torch.testing.assert_close(loops.read_weights("other/0.tsf", "last"), dict(last.state_dict()))
    if best == 1:
        tsf.save(tsf.load("other/0.tsf") | {"best": None, "final": None}, "other/bare.tsf")
        with pytest.raises(tsf.Mismatch, match="step 1, which it does not hold"):
            tsf.load_into(llama(), "other/bare.tsf")


def test_a_run_without_its_frozen_parameters_is_an_adapter_or_is_refused():
    llama().save_pretrained("base")
    adapted = lora(LM.from_pretrained("base"))
    (frozen := llama()).model.layers[0].requires_grad_(False)
    for run, model in {"adapter": adapted, "frozen": frozen}.items():
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        options = {"plan": loops.Simple(1), "snapshots": loops.Snapshots(run, skip_frozen=True)}
        loops.fit(model, optimizer, [IDS], loss=loops.causal_lm(), listeners=[], **options)
    assert torch.equal(tsf.from_pretrained(LM, "adapter")(IDS)[0], adapted.eval()(IDS)[0])
    with pytest.raises(tsf.Mismatch, match="leaves out the frozen parameters"):
        tsf.from_pretrained(LM, "frozen")


def test_a_directory_of_checkpoints_gives_its_newest_model():
    with tsf.Checkpoints("steps", incremental=True) as steps:
        for step in (1, 2):
            steps.save(step, {"model": (model := llama()), "step": step, "rng": torch.ones(2)})
    assert_same_state(tsf.from_pretrained(LM, "steps"), model)


@pytest.mark.parametrize("changes", [{}, {"use_dora": True}, {"bias": "all"}])
def test_a_live_peft_model_comes_back_whole_and_exports_its_adapter(changes):
    bert().save_pretrained("base")
    loader = hf.AutoModelForSequenceClassification
    model = lora(loader.from_pretrained("base"), task_type="SEQ_CLS", **changes).eval()
    tsf.save(model, "a.tsf", base="base")
    assert_same_state(tsf.from_pretrained(loader, "a.tsf"), model)
    convert("a.tsf", "out/")
    model.save_pretrained("expected")
    expected = tsf.load("expected")
    expected.pop("base_model.model.classifier.modules_to_save.bias", None)  # An unused copy.
    torch.testing.assert_close(tsf.load("out"), expected, rtol=0, atol=0)
    adapted = tsf.from_pretrained(peft.PeftModel, "a.tsf", model=loader.from_pretrained("base"))
    assert torch.equal(adapted(IDS)[0], model(IDS)[0])


def test_training_a_loaded_model_changes_neither_the_file_nor_an_untied_twin():
    tsf.save(torch.compile(model := llama()), "a.tsf")
    found = tsf.from_pretrained(LM, "a.tsf", tie_word_embeddings=False)
    found.lm_head.weight.data += 1
    assert torch.equal(found.model.embed_tokens.weight, model.lm_head.weight)
    assert_same_state(tsf.from_pretrained(LM, "a.tsf"), model)


def test_what_would_give_a_wrong_model_is_refused():
    tsf.save((model := llama()).state_dict(), "bare.tsf")
    with pytest.raises(tsf.Mismatch, match=r"no config\.json.*config="):
        tsf.from_pretrained(LM, "bare.tsf")
    assert_same_state(tsf.from_pretrained(LM, "bare.tsf", config=model.config), model)
    with pytest.raises(tsf.Mismatch, match="holds no tokenizer"):
        tsf.from_pretrained(hf.AutoTokenizer, "bare.tsf")
    tsf.save(torch.nn.ModuleDict({"net": model}), "nested.tsf")
    with pytest.raises(tsf.Mismatch, match="no weight of a LlamaForCausalLM"):
        tsf.from_pretrained(LM, "nested.tsf", config=model.config)


@pytest.mark.parametrize("name", ["llama", "unet"])
@pytest.mark.parametrize("compress", [False, True])
def test_damage_is_found(name, compress):
    tsf.save(model := ARCHITECTURES[name].made(), "a.tsf", compress=compress)
    (data := bytearray(Path("a.tsf").read_bytes()))[100] ^= 1
    Path("a.tsf").write_bytes(data)
    with pytest.raises(tsf.CorruptFile, match="checksum"):
        tsf.from_pretrained(type(model), "a.tsf")


def test_code_that_a_config_names_is_not_loaded():
    settings = json.loads((model := llama()).config.to_json_string())
    custom = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    for changes in (custom, {"attn_implementation": "./kernel"}):
        tsf.save(model, "a.tsf", metadata={"config.json": json.dumps(settings | changes)})
        with pytest.raises((ValueError, tsf.UnsupportedValue), match="trust_remote_code=True"):
            tsf.from_pretrained(LM, "a.tsf")
