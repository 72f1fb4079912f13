"""What it costs to keep a model at many steps, on pretrained models that are being fine-tuned.

python -m tools.benchmarks.history [--rounds N] [--directory PATH]
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import loops
import tensorstore_fmt as tsf

from .checkpoints import states
from .checkpoints.timing import Samples, disk_size, evict, extra_memory, interleaved, remove

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased"
PUBLISHED = {
    f"{DISTILBERT}-finetuned-sst-2-english": DISTILBERT,
    "dslim/bert-base-NER": "google-bert/bert-base-cased",
}
WARM_UP = 30


def fine_tune(directory: Path, rate: float, steps: int) -> None:
    """Contrastive training on pairs of neighbouring passages, with the weights of every step."""
    loops.seed_everything(0)
    model = AutoModel.from_pretrained(ENCODER, add_pooling_layer=False).train()
    ids = AutoTokenizer.from_pretrained(ENCODER)(" ".join(topics.values()), verbose=False).input_ids
    pairs = torch.tensor(ids[: len(ids) // 48 * 48]).view(-1, 2, 24)

    def loss(model, batch):
        vectors = F.normalize(model(batch.flatten(0, 1)).last_hidden_state.mean(1))
        return F.cross_entropy(20 * vectors[::2] @ vectors[1::2].T, torch.arange(len(batch)))

    loops.fit(
        model,
        torch.optim.AdamW(model.parameters(), rate),
        torch.utils.data.DataLoader(pairs, 8, shuffle=True),
        loss=loss,
        plan=loops.Simple(steps=steps),
        snapshots=loops.Snapshots(directory, keep_weights_every=1),
        listeners=[],
    )


def entropy(new, old) -> float:
    """Of the byte planes of each tensor's folded differences, as a share of the raw size."""
    bits = 0.0
    for name, tensor in new.items():
        kind = f"i{tensor.itemsize}"
        one, other = (
            t.reshape(-1).view(torch.uint8).numpy().view(kind) for t in (tensor, old[name])
        )
        folded = (change := one - other) << 1 ^ change >> 8 * tensor.itemsize - 1
        for plane in folded.view(np.uint8).reshape(-1, tensor.itemsize).T:
            counts = np.bincount(plane)
            bits -= counts[counts > 0] @ np.log2(counts[counts > 0] / len(plane))
    return bits / 8 / states.size(new)


def report(label: str, new, old, directory: Path, rounds: int) -> None:
    base, changes, whole = (directory / f"{name}.tsf" for name in ("base", "changes", "whole"))
    tsf.save(old, base, compress=True)
    tsf.save(new, changes, base=base)
    tsf.save(new, whole, compress=True)
    samples, target = Samples(), {name: torch.ones_like(tensor) for name, tensor in new.items()}
    for name in interleaved(("changes", "whole"), rounds):
        for path in (base, changes, whole):
            evict(path)
        for source in ("disk", "cache"):
            samples.time(source, name, tsf.load_into, target, directory / f"{name}.tsf")
        samples.add_highest("memory", name, extra_memory(tsf.load_into, target, changes))
        assert all(torch.equal(target[key], new[key]) for key in new)
    share, least = disk_size(changes) / states.size(new), entropy(new, old)
    times = [samples.paired_ratio(source, "changes", "whole") for source in ("disk", "cache")]
    memory = max(samples.medians()["memory"].values())
    print(
        f"| {label} | {share:.4f} | {least:.4f} | {share / least:.2f} "
        f"| {times[0]:.2f} | {times[1]:.2f} | {memory:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--directory", default=".", help="on the disk to measure")
    options = parser.parse_args()
    print("| Weights | Share of raw | Entropy | Over it | Read from disk | Read again | MiB |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=options.directory) as scratch:
        directory, run, lines = Path(scratch), Path(scratch, "run"), []
        for rate, apart, dtypes in (
            (2e-5, 10, (torch.bfloat16, torch.float32)),
            (1e-6, 1, (torch.bfloat16,)),
        ):
            fine_tune(run, rate, steps := WARM_UP + apart)
            both = [loops.read_weights(f"{run}@{step}", "last") for step in (steps, WARM_UP)]
            for dtype in dtypes:
                # Most rows of the embeddings get no gradient, which would flatter the figures.
                new, old = (
                    {k: t.to(dtype) for k, t in w.items() if "embed" not in k} for w in both
                )
                label = f"{dtype}, {apart} apart at {rate:g}".removeprefix("torch.")
                report(label, new, old, directory, options.rounds)
            kept = disk_size(run / "weights") / states.size(both[0]) / steps
            bases = sum("from" not in path.name for path in (run / "weights").iterdir())
            lines.append(f"All {steps} steps at {rate:g}: {kept:.3f} of raw each, {bases} bases.")
            remove(run)
        for tuned, base in PUBLISHED.items():
            new, old = (states.weights(AutoModel.from_pretrained(one)) for one in (tuned, base))
            new = {name: tensor for name, tensor in new.items() if "pooler" not in name}
            report(tuned, new, old, directory, options.rounds)
    print("", *lines, sep="\n")


if __name__ == "__main__":
    main()
