import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel
from typer.testing import CliRunner

import tensorstore_fmt as tsf
from tensorstore_fmt.cli.app import app
from tensorstore_fmt.convert import ConversionWarning, convert


def gpt():
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=16, n_layer=1, n_head=2))


def test_an_adapter_comes_back_as_one_that_peft_loads(tmp_path):
    lora = peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=True)
    (model := peft.get_peft_model(gpt(), lora)).save_pretrained(tmp_path / "in")
    with pytest.warns(ConversionWarning, match="README.md"):
        convert(tmp_path / "in", tmp_path / "adapter.tsf")
    convert(tmp_path / "adapter.tsf", f"{tmp_path}/out/", shard_bytes=10)
    loaded = peft.PeftModel.from_pretrained(gpt(), tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    with pytest.raises(FileExistsError, match=r"adapter_model\.safetensors"):
        convert(tmp_path / "adapter.tsf", f"{tmp_path}/out/")


def test_a_model_in_another_dtype_loads_in_that_dtype(tmp_path):
    (model := gpt()).save_pretrained(tmp_path / "in")
    command = ["convert", f"{tmp_path}/in", f"{tmp_path}/out/", "--dtype", "bfloat16"]
    assert CliRunner().invoke(app, command).exit_code == 0
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_floats_are_rounded_as_torch_rounds_them_and_the_rest_stays(tmp_path, dtype):
    odd = torch.tensor([torch.inf, -torch.inf, torch.nan, -0.0, 1e-30])
    floats = {"big": torch.randn(700, 1001).t(), "odd": odd, "half": torch.randn(9).bfloat16()}
    others = {"count": torch.arange(3), "small": torch.ones(2).to(torch.float8_e4m3fn).view(-1)}
    tsf.save(floats | others | {"tied": floats["big"]}, tmp_path / "a.tsf")
    convert(tmp_path / "a.tsf", tmp_path / "b.tsf", dtype=dtype)
    found = tsf.load(tmp_path / "b.tsf")
    for name, tensor in floats.items():
        expected = tensor.to(getattr(torch, dtype))
        torch.testing.assert_close(found[name], expected, rtol=0, atol=0, equal_nan=True)
    assert found["tied"] is found["big"]
    assert all(found[name].dtype == tensor.dtype for name, tensor in others.items())


def test_a_value_that_would_become_infinite_is_refused_and_nothing_is_written(tmp_path):
    tsf.save({"layer": {"scale": torch.tensor([1.0, 1e6])}}, tmp_path / "a.tsf")
    with pytest.raises(tsf.UnsupportedValue, match=r"layer/scale holds 1e\+06.*float16"):
        convert(tmp_path / "a.tsf", tmp_path / "b.tsf", dtype="float16")
    assert [path.name for path in tmp_path.iterdir()] == ["a.tsf"]
    with pytest.raises(ValueError, match="dtype is 'int8'"):
        convert(tmp_path / "a.tsf", tmp_path / "b.tsf", dtype="int8")
