import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.functional.text import perplexity
from transformers import GPT2Config, GPT2LMHeadModel

import loops
from loops import metrics

IDS = torch.randint(1, 16, (4, 9), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(9) < torch.tensor([[9], [2], [5], [7]])).long()


def gpt():
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16}
    return GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))


def batches(size):
    return [
        {"input_ids": ids, "attention_mask": mask}
        for ids, mask in zip(IDS.split(size), MASK.split(size), strict=True)
    ]


def test_uneven_batches_give_the_update_of_one_large_batch():
    plain, labels = gpt(), IDS.masked_fill(MASK == 0, -100)
    plain(IDS, attention_mask=MASK, labels=labels).loss.backward()
    torch.optim.SGD(plain.parameters(), 0.5).step()
    model = gpt()
    optimizer, plan = torch.optim.SGD(model.parameters(), 0.5), loops.Simple(epochs=1)
    loops.fit(
        model, optimizer, batches(1), loss=loops.causal_lm(), plan=plan, accumulate=4, listeners=[]
    )
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_perplexity_is_that_of_all_tokens_together():
    model = gpt().eval()
    chosen = {"perplexity": metrics.Perplexity(), "accuracy": metrics.Accuracy()}
    score = loops.evaluate(model, batches(3), loss=loops.causal_lm(), metrics=chosen)
    logits, labels = (
        model(IDS, attention_mask=MASK).logits[:, :-1],
        IDS.masked_fill(MASK == 0, -100)[:, 1:],
    )
    expected = perplexity(logits, labels, ignore_index=-100).item()
    assert score.metrics["perplexity"] == pytest.approx(expected, rel=1e-5)
    assert math.exp(score.loss) == pytest.approx(expected, rel=1e-5)
    right = (logits.argmax(-1) == labels).sum() / (labels != -100).sum()
    assert score.metrics["accuracy"] == pytest.approx(right.item())
    total, count = metrics.Perplexity().counts(logits, labels)
    assert math.exp(total.item() / count.item()) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("batch", [IDS, [IDS], {"input_ids": IDS}])
def test_a_model_that_only_gives_logits(batch):
    model = nn.Embedding(16, 16)
    output = loops.causal_lm()(model, batch)
    expected = F.cross_entropy(model(IDS[:, :-1]).flatten(0, 1), IDS[:, 1:].flatten())
    assert output.weight == 32 and output.loss.item() == pytest.approx(expected.item())


def test_a_batch_with_no_token_to_predict_counts_as_nothing():
    empty = {"input_ids": IDS, "labels": torch.full_like(IDS, -100)}
    model, loss = gpt(), loops.causal_lm()
    assert loops.evaluate(model, [empty, IDS], loss=loss) == loops.evaluate(model, [IDS], loss=loss)


@pytest.mark.parametrize("batch", [(IDS, IDS), {"tokens": IDS}, IDS.float(), IDS[0]])
def test_other_batches_are_refused(batch):
    with pytest.raises(TypeError, match="needs token ids"):
        loops.causal_lm()(gpt(), batch)


def bart(kind="BartForCausalLM"):
    import transformers

    layers = {f"{part}_{size}": 2 for part in ("encoder", "decoder") for size in SIZES}
    config = transformers.BartConfig(vocab_size=16, d_model=16, use_cache=False, **layers)
    return getattr(transformers, kind)(config)


def prompted(make):
    import peft

    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(make(), tuning)


SIZES = ("layers", "attention_heads", "ffn_dim")


@pytest.mark.parametrize("make", [gpt, bart, lambda: prompted(gpt), lambda: prompted(bart)])
def test_the_loss_is_the_next_tokens_whether_or_not_the_model_shifts_its_labels(make):
    model = make().eval()
    logits = model(input_ids=IDS).logits[:, -9:-1]
    expected = F.cross_entropy(logits.flatten(0, 1), IDS[:, 1:].flatten())
    if hasattr(model, "peft_config") and "GPT2" in type(model.base_model).__name__:
        expected = model(input_ids=IDS, labels=IDS).loss  # The prompt predicts the first token.
    torch.testing.assert_close(loops.causal_lm()(model, IDS).loss, expected)


def test_the_first_step_under_autocast_has_all_its_gradients():
    model = gpt()
    with torch.autocast("cpu", torch.bfloat16):
        output = loops.causal_lm()(model, IDS)
    output.loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_model_with_an_encoder_is_refused():
    with pytest.raises(TypeError, match="BartForConditionalGeneration has an encoder"):
        loops.causal_lm()(bart("BartForConditionalGeneration"), IDS)
