"""Fine-tune SmolLM2 with LoRA on Python's own help pages, and export the adapter.

    pip install transformers peft
    python examples/lora.py [--out DIRECTORY] [--steps N]

Kill it, with `kill -9` if you like, and run it again. It goes on from its last snapshot, says
whether the steps that it repeats have the same bits, and ends with the same adapter. That goes to
DIRECTORY-adapter, which `peft.AutoPeftModelForCausalLM.from_pretrained` loads.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import loops
from loops import gradients, listeners, metrics, schedules


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="runs/lora", help="where the snapshots go")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--every", type=int, default=10, help="steps between snapshots")
    parser.add_argument("--length", type=int, default=64, help="tokens in a passage")
    options = parser.parse_args(arguments)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":  # The same bits need deterministic kernels.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    loops.seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = " ".join(" ".join(topics.values()).split())
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    passages = ids.unfold(0, options.length, options.length)
    passages = passages[torch.randperm(len(passages))]

    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_cache=False)
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, lora_dropout=0.05)
    model = get_peft_model(base, lora).to(device).train()

    loops.fit(
        model,
        torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], lr=1e-3),
        DataLoader(passages[8:], batch_size=2, shuffle=True),
        loss=loops.causal_lm(),
        gradients=[gradients.ClipGlobalNorm(1.0)],
        plan=loops.Simple(
            steps=options.steps,
            schedule=schedules.warmup_cosine(options.steps // 10),
            validate_every_steps=max(1, options.steps // 3),
            restore_best=False,
        ),
        validation=DataLoader(passages[:8], batch_size=4),
        metrics={"perplexity": metrics.Perplexity()},
        # The snapshots hold the adapter and its optimizer state, and not the frozen base model.
        snapshots=loops.Snapshots(options.out, every_steps=options.every, skip_frozen=True),
        listeners=[listeners.LogLines(every_steps=options.every)],
        config={"model": options.model, "length": options.length},
    )

    target = f"{options.out.rstrip('/')}-adapter"
    model.save_pretrained(target)
    print(f"The adapter is in {target}")


if __name__ == "__main__":
    main()
