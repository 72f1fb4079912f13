"""Real weights and tokenizers, with the peers' own loaders as the judges."""

import hashlib
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from tokenizers import Tokenizer

import tensorstore_fmt as tsf
from tensorstore_fmt.convert import convert, read_vocabulary
from tests.foreign.trees import assert_same_bits
from tests.vocabulary.peers import AWKWARD, TEXT

pytestmark = [
    pytest.mark.models,
    pytest.mark.filterwarnings("ignore::tensorstore_fmt.convert.ConversionWarning"),
]
LANGUAGE_MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


@pytest.fixture(autouse=True)
def remove_large_files(tmp_path):
    yield
    for path in tmp_path.rglob("*.*"):
        path.unlink()


def download(name):
    hf_hub_download(name, "config.json")
    return Path(hf_hub_download(name, "model.safetensors"))


@pytest.mark.parametrize("name", [*LANGUAGE_MODELS, "timm/resnet18.a1_in1k"])
def test_a_model_goes_in_and_out_with_every_bit(name):
    original = download(name)
    expected = load_file(original)
    convert(original, "a.tsf")
    assert_same_bits(tsf.load("a.tsf"), expected)
    peers = {"b.safetensors": load_file, "b.pt": lambda path: torch.load(path, weights_only=True)}
    if "SmolLM2" not in name:  # numpy has no bfloat16.
        peers["b.npz"] = lambda path: {k: torch.from_numpy(v) for k, v in np.load(path).items()}
    for path, load in peers.items():
        convert("a.tsf", path)
        assert_same_bits(load(path), expected)
        convert(path, "c.tsf", overwrite=True)
        assert_same_bits(tsf.load("c.tsf", framework="torch"), expected)
        Path(path).unlink()


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_an_exported_directory_loads_in_transformers_with_its_ties(name):
    from transformers import AutoModelForCausalLM

    directory = download(name).parent
    convert(directory, "a.tsf")
    convert("a.tsf", "out/", shard_bytes=100_000_000)
    original, exported = map(AutoModelForCausalLM.from_pretrained, (directory, "out"))
    assert exported.lm_head.weight is exported.get_input_embeddings().weight
    assert_same_bits(exported.state_dict(), original.state_dict())


@pytest.mark.parametrize("name", ["openai-community/gpt2", LANGUAGE_MODELS[1]])
def test_a_published_tokenizer_gives_its_own_ids(name):
    path, text = hf_hub_download(name, "tokenizer.json"), TEXT + AWKWARD + "<|endoftext|>"
    convert(path, "a.tsf")
    vocabulary, expected = tsf.load("a.tsf"), Tokenizer.from_file(path).encode(text).ids
    assert vocabulary.encode(text).tolist() == expected
    assert np.concatenate(list(vocabulary.encode_stream(text))).tolist() == expected
    assert vocabulary.decode(expected) == text.encode()


def test_gpt2_exported_for_tiktoken_is_openais_file_and_any_bytes_survive():
    path = hf_hub_download("openai-community/gpt2", "tokenizer.json")
    convert(path, "gpt2.tiktoken")
    # What tiktoken expects of r50k_base.tiktoken.
    assert hashlib.sha256(Path("gpt2.tiktoken").read_bytes()).hexdigest().startswith("306cd27f03c1")
    noise, expected = np.random.default_rng(0).bytes(20_000), Tokenizer.from_file(path).encode(TEXT)
    for vocabulary in map(read_vocabulary, (path, "gpt2.tiktoken")):
        assert vocabulary.encode(TEXT).tolist() == expected.ids
        assert vocabulary.decode(vocabulary.encode(noise)) == noise


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_load_into_gives_what_from_pretrained_does(name):
    from transformers import AutoModelForCausalLM

    expected = AutoModelForCausalLM.from_pretrained(directory := download(name).parent)
    tsf.load_into(model := AutoModelForCausalLM.from_config(expected.config), directory)
    assert_same_bits(model.state_dict(), expected.state_dict())
