"""Tiny models of twelve kinds, each with the class that loads it and an input."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pytest
import torch
import transformers as hf

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = dict(vocab_size=40, **SMALL)
IDS = torch.tensor([[3, 9, 4, 17, 5]])


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def bert(kind=hf.BertModel, **changes):
    return kind(hf.BertConfig(**TEXT | changes))


def llama(**changes):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT | {"tie_word_embeddings": True} | changes))


def t5():
    sizes = {"d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=40, **sizes))


def mixtral():  # With more than ten experts, the order of their names is not that of their numbers.
    return hf.MixtralForCausalLM(
        hf.MixtralConfig(num_local_experts=11, num_key_value_heads=2, **TEXT)
    )


def deepseek():
    experts = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
    heads = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
    others = {"moe_intermediate_size": 8, "first_k_dense_replace": 1, "num_key_value_heads": 2}
    config = hf.DeepseekV3Config(v_head_dim=8, **experts, **heads, **others, **TEXT)
    model = hf.DeepseekV3ForCausalLM(config)
    model.model.layers[1].mlp.gate.e_score_correction_bias.copy_(5 + noise(4) / 50)
    return model


def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **SMALL))


def resnet():
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    (model := hf.ResNetForImageClassification(config))(noise(2, 3, 16, 16))  # Its statistics move.
    return model


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    both = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    audio = {"num_mel_bins": 4, "max_source_positions": 6, "begin_suppress_tokens": None}
    config = hf.WhisperConfig(vocab_size=40, d_model=16, **both, **ids, **audio)
    return hf.WhisperForConditionalGeneration(config)


def wav2vec2():
    convolutions = {"conv_dim": [8], "conv_stride": [4], "conv_kernel": [4]}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    return hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**convolutions, **positions, **TEXT))


def lora(model, **changes):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **changes))


def adapter():
    llama().save_pretrained("base")
    return lora(hf.AutoModelForCausalLM.from_pretrained("base"), task_type="CAUSAL_LM")


def unet():
    blocks = {"down_block_types": ("AttnDownBlock2D",), "up_block_types": ("UpBlock2D",)}
    return pytest.importorskip("diffusers").UNet2DModel(
        block_out_channels=(4,), norm_num_groups=2, attention_head_dim=2, **blocks
    )


class Architecture(NamedTuple):
    build: Callable[[], Any]
    loader: Any = hf.AutoModelForCausalLM
    """None stands for the model's own class."""
    inputs: dict[str, Any] = {"input_ids": IDS}  # noqa: RUF012

    def made(self, seed=0):
        torch.manual_seed(seed)
        return self.build().eval()

    @torch.no_grad()
    def output(self, model):
        return model(**self.inputs)[0]


ARCHITECTURES = {
    "bert": Architecture(bert, hf.AutoModel),
    "llama": Architecture(lambda: llama().bfloat16()),
    "neox": Architecture(lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**TEXT)), None),
    "t5": Architecture(t5, hf.AutoModelForSeq2SeqLM, {"input_ids": IDS, "decoder_input_ids": IDS}),
    "mixtral": Architecture(mixtral),
    "deepseek": Architecture(deepseek),
    "vit": Architecture(vit, None, {"pixel_values": noise(1, 3, 8, 8)}),
    "resnet": Architecture(resnet, None, {"pixel_values": noise(1, 3, 16, 16)}),
    "whisper": Architecture(
        whisper, None, {"input_features": noise(1, 4, 12), "decoder_input_ids": IDS}
    ),
    "wav2vec2": Architecture(wav2vec2, hf.AutoModelForCTC, {"input_values": noise(1, 64)}),
    "adapter": Architecture(adapter),
    "unet": Architecture(unet, None, {"sample": noise(1, 3, 4, 4), "timestep": 3}),
}


def assert_same_state(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def tokenizer():
    return hf.GPT2Tokenizer().train_new_from_iterator(["a cab, a cabin and a bin"], 270)
