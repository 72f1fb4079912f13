"""Fine-tune distilgpt2 on a text file, with token-weighted accumulation, clipping and warm-up.

    pip install transformers
    python examples/finetune.py TEXT [--out DIRECTORY] [--steps N]

Interrupt or kill it and run it again: it ends with the same weights. They go to DIRECTORY-model,
which `AutoModelForCausalLM.from_pretrained` loads.
"""

import argparse
import hashlib
import os
import re
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import loops
from loops import gradients, listeners, schedules

PADDING = -100


def passages(text, tokenizer, length):
    """The text's paragraphs as token ids. Long ones are cut, so the lengths vary up to `length`."""
    paragraphs = [" ".join(part.split()) for part in re.split(r"\n\s*\n", text) if part.strip()]
    encoded = tokenizer(paragraphs, verbose=False)["input_ids"] if paragraphs else []
    parts = [ids[start : start + length] for ids in encoded for start in range(0, len(ids), length)]
    return [torch.tensor(part) for part in parts if len(part) > 1]


def pad(batch):
    labels = pad_sequence(batch, batch_first=True, padding_value=PADDING)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels != PADDING, "labels": labels}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--out", default="runs/finetune", help="where the snapshots go")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=128, help="tokens in a passage, at most")
    options = parser.parse_args(arguments)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":  # The same bits need deterministic kernels.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    loops.seed_everything(0)
    text = options.text.read_text(encoding="utf-8-sig")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    data = passages(text, tokenizer, options.length)
    if len(data) < 2:
        parser.error(f"{options.text} needs at least two paragraphs")
    held_out = data[::10][:16]
    training = [passage for index, passage in enumerate(data) if index % 10 or index >= 160]
    model = AutoModelForCausalLM.from_pretrained(options.model, use_cache=False).to(device)

    loops.fit(
        model,
        torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True),
        DataLoader(training, batch_size=2, shuffle=True, collate_fn=pad),
        loss=loops.causal_lm(),
        accumulate=4,
        gradients=[gradients.ClipGlobalNorm(1.0)],
        plan=loops.Simple(
            steps=options.steps,
            schedule=schedules.warmup_cosine(options.steps // 10),
            validate_every_steps=max(1, options.steps // 2),
            restore_best=False,
        ),
        validation=DataLoader(held_out, batch_size=4, collate_fn=pad),
        snapshots=loops.Snapshots(options.out, every_steps=50, keep_last=2),
        listeners=[listeners.LogLines(every_steps=max(1, options.steps // 20))],
        config={
            "model": options.model,
            "text": hashlib.sha256(text.encode()).hexdigest()[:16],
            "length": options.length,
        },
    )

    target = f"{options.out.rstrip('/')}-model"
    model.config.use_cache = model.generation_config.use_cache = True
    model.save_pretrained(target)
    tokenizer.save_pretrained(target)
    print(f"The fine-tuned model is in {target}")


if __name__ == "__main__":
    main()
