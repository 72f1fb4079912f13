"""`causal_lm`: the next-token loss, for a model with or without a loss of its own."""

import inspect
import weakref
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from loops.batches import on_host
from loops.engine.loss import Loss, Output, kind_of
from loops.runtime.modes import evaluating
from loops.runtime.rng import ScopedRng
from loops.runtime.wrappers import bare_modules

_IGNORED = -100


def causal_lm() -> Loss:
    """The loss of a language model that predicts each next token, weighted by tokens.

    A batch is a tensor of token ids, or a dict with `input_ids`. Tokens whose `labels` are -100 do
    not count, and without labels, nor do those whose `attention_mask` is 0. A model that takes
    `labels`, as those of Transformers do, computes the loss itself, and gets them shifted unless it
    shifts them. Any other gives logits. Metrics get the logits as (tokens, classes).

    Returns:
        A function for `loss=`.
    """
    shifts: weakref.WeakKeyDictionary[nn.Module, bool | None] = weakref.WeakKeyDictionary()

    def loss(model: Any, batch: Any) -> Output:
        inputs, (_, bare) = _token_inputs(batch), next(bare_modules(model))
        ids, labels = inputs["input_ids"], inputs.pop("labels", None)
        if labels is None:
            mask = inputs.get("attention_mask")
            labels = ids if mask is None else ids.masked_fill(mask == 0, _IGNORED)
        targets = F.pad(labels[:, 1:], (0, 1), value=_IGNORED).long()
        # Asking for the count before the forward pass is queued keeps the wait short.
        tokens = int((on_host(labels)[:, 1:] != _IGNORED).sum())
        if bare not in shifts:
            shifts[bare] = ScopedRng().call(("labels",), _shifts_labels, bare, inputs)
        if shifts[bare] is None:
            output = model(inputs.pop("input_ids"), **inputs)
        else:
            output = model(**inputs, labels=labels.long() if shifts[bare] else targets)
        mean, logits = _loss_and_logits(output)
        if logits is not None:
            # Prompt tuning puts positions of its own in front.
            logits = logits[:, -ids.shape[1] :].flatten(0, 1)
            mean = F.cross_entropy(logits.float(), targets.flatten()) if mean is None else mean
        return Output(mean, tokens, logits, targets.flatten())

    return loss


def _shifts_labels(model: nn.Module, inputs: Mapping[str, Any]) -> bool | None:
    """Whether the model's own loss shifts its labels, or None if it takes none.

    Nothing declares that. But a model that shifts has no use for the first label, so it is tried
    with that label alone and with none at all.
    """
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        raise TypeError(
            f"causal_lm() needs a decoder, and {type(model).__name__} has an encoder, which would "
            "see the tokens to predict. Give loss= a function that returns model(**batch).loss."
        )
    if "labels" not in inspect.signature(model.forward).parameters:
        return None
    ids = inputs["input_ids"]
    none = torch.full_like(ids, _IGNORED, dtype=torch.long)
    first = none.clone()
    first[:, 0] = ids[:, 0] == 0  # Not the token itself, which a model may copy at no loss.
    with evaluating(model):
        mean, logits = _loss_and_logits(model(**inputs, labels=first))
        is_used = mean is not None and not mean.isnan()
        if is_used and logits is not None and logits.shape[1] > ids.shape[1]:
            # After a prompt, the first label counts either way.
            other = F.cross_entropy(logits[:, -ids.shape[1]].float(), first[:, 0])
            before = F.cross_entropy(logits[:, -ids.shape[1] - 1].float(), first[:, 0])
            is_used = abs(mean - other) < abs(mean - before)
        elif is_used:
            is_used = not mean.isclose(_loss_and_logits(model(**inputs, labels=none))[0], 1e-3)
    torch.clear_autocast_cache()  # Its casts of the weights have no gradients.
    return not is_used


def _loss_and_logits(output: Any) -> tuple[Any, Any]:
    """Either may be None."""
    if isinstance(output, Mapping):
        return output.get("loss"), output.get("logits")
    if hasattr(output, "logits"):
        return getattr(output, "loss", None), output.logits
    tensors = list(
        filter(torch.is_tensor, output if isinstance(output, tuple | list) else [output])
    )
    losses, logits = ([one for one in tensors if one.ndim == ndim] or [None] for ndim in (0, 3))
    return losses[0], logits[0]


def _token_inputs(batch: Any) -> dict[str, Any]:
    one = batch[0] if isinstance(batch, tuple | list) and len(batch) == 1 else batch
    inputs = dict(one) if isinstance(one, Mapping) else {"input_ids": one}
    ids = inputs.get("input_ids")
    if not (isinstance(ids, torch.Tensor) and ids.ndim == 2 and not ids.is_floating_point()):
        found = f"a dict of {list(one)}" if isinstance(one, Mapping) else kind_of(one)
        raise TypeError(
            "causal_lm() needs token ids in an integer tensor of shape (batch, time), alone or as "
            f"a dict's input_ids, and this batch is {found}."
        )
    return inputs
