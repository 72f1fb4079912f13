"""Which of a model's small files go where, and what is never stored of them."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch import nn

import loops
import tensorstore_fmt as tsf
from tensorstore_fmt.convert import convert
from tests.models.architectures import IDS, assert_same_state, bert, llama, lora, tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::tensorstore_fmt.convert.ConversionWarning")
LM = hf.AutoModelForCausalLM
SECRET = "hf_" + "a1" * 17


def folder(name, model, template=None):
    model.save_pretrained(name)
    (words := tokenizer()).chat_template = template
    words.pad_token = words.eos_token
    words.save_pretrained(name)
    return model


@pytest.mark.parametrize("as_pickle", [False, True])
def test_a_sentence_transformer_keeps_its_dense_layer_or_is_refused(cli, as_pickle):
    library = pytest.importorskip("sentence_transformers")
    parts = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    folder("bert", bert(vocab_size=300))
    body = [parts.Transformer("bert"), parts.Pooling(16)]
    for name in ("other", "stock"):
        model = library.SentenceTransformer(modules=[*body, parts.Dense(16, 4)], device="cpu")
        model.save(name, create_model_card=False, safe_serialization=not as_pickle)
    convert("stock", "a.tsf")
    convert("a.tsf", "out/")
    assert (library.SentenceTransformer("out").encode("a cab") == model.encode("a cab")).all()
    assert "2_Dense" in cli("average", "other", "stock", "-o", "mean.tsf").err
    tsf.save(model, "live.tsf", base="stock")
    with pytest.raises(tsf.UnsupportedValue, match="whole SentenceTransformer"):
        convert("live.tsf", "wrong/")
    with pytest.raises(TypeError, match="SentenceTransformer has no from_pretrained"):
        tsf.from_pretrained(library.SentenceTransformer, "a.tsf")


def test_a_bases_config_goes_only_with_weights_that_fit_it():
    model = folder("base", llama())
    for tree in (model.state_dict(), {"model": model.state_dict(), "other": torch.ones(2)}):
        tsf.save(tree, "a.tsf", base="base")
        assert_same_state(tsf.from_pretrained(LM, "a.tsf"), model)
    part = dict(list(model.state_dict().items())[:3])
    for number, tree in enumerate([part, nn.ModuleDict({"a": nn.Sequential(model)})]):
        tsf.save(tree, "a.tsf", base="base")
        convert("a.tsf", f"out{number}/")
        assert "config.json" not in os.listdir(f"out{number}")
    shutil.copytree("base", "copy", ignore=shutil.ignore_patterns("*.in-use"))
    with pytest.raises(tsf.Mismatch, match="the directory's is for other weights"):
        convert("a.tsf", "copy/", overwrite=True)
    assert_same_state(LM.from_pretrained("copy"), model)


@pytest.mark.parametrize("wrap", [lambda m: m, lora, nn.Sequential, lambda m: m.state_dict()])
def test_a_bases_tokenizer_goes_only_with_its_vocabulary(wrap):
    folder("base", llama())
    tsf.save(wrap(LM.from_pretrained("base")), "a.tsf", base="base")
    assert tsf.from_pretrained(hf.AutoTokenizer, "a.tsf")("a cab") == tokenizer()("a cab")
    (model := LM.from_pretrained("base")).resize_token_embeddings(41, mean_resizing=False)
    tsf.save(wrap(model), "a.tsf", base="base")
    with pytest.raises(tsf.Mismatch, match=r"no tokenizer.*save_pretrained"):
        tsf.from_pretrained(hf.AutoTokenizer, "a.tsf")


def test_two_models_small_files_never_mix():
    folder("old", llama(), template="OLD")
    Path("old/1_Pooling").mkdir()
    for name in ("1_Pooling/config.json", "notes.txt"):
        Path("old", name).write_text("{}")
    shutil.copytree("old", "served")
    folder("new", bert())
    convert("new", "served/", overwrite=True)
    files = {one.name for one in Path("served").rglob("*") if one.is_file()}
    assert files == {*os.listdir("new"), "notes.txt"} and not os.listdir("served/1_Pooling")
    folder("tuned", LM.from_pretrained("old"))
    tsf.pack("tuned", "a.tsf", base="old")
    assert tsf.from_pretrained(hf.AutoTokenizer, "a.tsf").chat_template is None
    tsf.save(llama(), "alone.tsf")
    convert("alone.tsf", "served/", overwrite=True)
    assert hf.AutoTokenizer.from_pretrained("served")("a cab") == tokenizer()("a cab")


def test_credentials_are_never_stored_and_all_else_is():
    from loops.integrations.transformers import Trainer

    labels = {"id2label": {0: "password", 1: "token"}, "label2id": {"password": 0, "token": 1}}
    model = llama(**labels).to(torch.float64)
    model.config.update({"token": SECRET, "hub": {"use_auth_token": SECRET}})
    model.generation_config.api_key = SECRET
    tsf.save(model, "live.tsf")
    options = {"plan": loops.Simple(1), "snapshots": "fit", "listeners": []}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loops.fit(model, optimizer, [IDS], loss=loops.causal_lm(), **options)
    arguments = hf.TrainingArguments("run", max_steps=1, use_cpu=True, report_to=[])
    Trainer(model, arguments, train_dataset=[{"input_ids": IDS[0], "labels": IDS[0]}]).train()
    folder("folder", model)
    harmless = json.loads((path := Path("folder/tokenizer_config.json")).read_text())
    harmless |= {"bot_token": "<bot>", "use_auth_token": True}
    path.write_text(json.dumps(harmless | {"token": SECRET}))
    convert("folder", "converted.tsf"), convert("folder", "a.safetensors")
    tsf.pack("folder", "packed.tsf"), tsf.pack("run", "run.tsf")
    tsf.save(model.state_dict(), "tuned.tsf", base="folder")
    for source in ("live.tsf", "fit", "run", "run.tsf", "converted.tsf", "packed.tsf", "tuned.tsf"):
        with tsf.open(source) as file:
            assert SECRET not in str(file.metadata)
            config = json.loads(file.metadata["config.json"])
        assert config["label2id"] == labels["label2id"] and config["eos_token_id"] == 2
        assert config["dtype"] == "float64"
    assert SECRET.encode() not in Path("a.safetensors").read_bytes()
    for source in ("converted.tsf", "packed.tsf", "tuned.tsf"):
        assert "token" not in tsf.from_pretrained(hf.AutoTokenizer, source).init_kwargs
    convert("folder", "out/")
    assert json.loads(Path("out/tokenizer_config.json").read_text()) == harmless


def test_models_whose_rows_mean_other_things_are_not_averaged(cli):
    for name, order in {"a": "xy", "b": "xy", "c": "yx", "d": "xy"}.items():
        folder(name, bert(hf.BertForSequenceClassification, id2label=dict(enumerate(order))))
    (words := tokenizer()).add_tokens(["new"])
    words.save_pretrained("d")
    assert cli("average", "a", "b", "-o", "mean.tsf").status == 0
    for other, cause in [("c", "id2label"), ("d", "tokenizers")]:
        done = cli("average", "a", other, "-o", "wrong.tsf")
        assert done.status == 1 and cause in done.err


def test_a_wrong_location_gets_an_error_that_names_its_cause():
    model = folder(cached := "hub/models--org--name/snapshots/abc123", llama())
    Path("own").mkdir()
    tsf.save(model, "own/a.tsf", base=cached)
    with pytest.raises(tsf.MissingFile, match="models--org--name"):
        tsf.load("own/a.tsf")
    with pytest.raises(FileNotFoundError, match="snapshot_download"):
        tsf.save(model, "a.tsf", base="org/name-0.5B")
    with pytest.raises(FileNotFoundError, match="snapshot_download"):
        tsf.from_pretrained(LM, "org/name")
    for write in (lambda to: tsf.save(model, to), lambda to: tsf.pack(cached, to)):
        with pytest.raises(IsADirectoryError, match="Name a file"):
            write("new/")
    assert not os.path.exists("new")
    tsf.save(model, "whole.tsf"), tsf.save(model.state_dict(), "bare.tsf")
    assert_same_state(tsf.from_pretrained(LM, "bare.tsf", config="whole.tsf"), model)
    with pytest.raises(tsf.Mismatch, match=r"config= names bare\.tsf"):
        tsf.from_pretrained(LM, "whole.tsf", config="bare.tsf")
