"""On a GPU: an exact resume, the stall beside dcp.async_save, and a restore beside safetensors.

python -m tools.benchmarks.gpu [--rounds N] [--directory PATH]

The model is GPT-2 with random weights, so nothing is downloaded. On the emulated GPU it is tiny,
and the table has no times.
"""

import argparse
import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import loops

from .. import emulated_cuda
from ..drills.jobs import digest
from .checkpoints import measures, states
from .checkpoints.peers import OURS
from .checkpoints.timing import Samples

_TINY = {"vocab_size": 64, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
_MILLISECONDS_IN_A_MINUTE = 60_000


def gpt2():
    """The model, its optimizer, and eight batches."""
    loops.seed_everything(0)
    config = GPT2Config(**_TINY if emulated_cuda.is_on() else {})
    model = GPT2LMHeadModel(config).cuda()
    batches = torch.randint(config.vocab_size, (8, 2, config.n_positions))
    return model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True), list(batches)


def resumes_exactly(directory):
    def train(*listeners, snapshots=None):
        model, optimizer, batches = gpt2()
        options = {"loss": loops.causal_lm(), "plan": loops.Simple(1), "precision": "bfloat16"}
        loops.fit(model, optimizer, batches, snapshots=snapshots, listeners=listeners, **options)
        return digest([model.state_dict(), optimizer.state_dict()["state"]])

    def stop(event):
        if isinstance(event, loops.events.StepEnded) and event.step == 3:
            signal.raise_signal(signal.SIGTERM)

    torch.use_deterministic_algorithms(True)
    with suppress(loops.Interrupted):
        train(stop, snapshots=directory)
    is_exact = train(snapshots=directory) == train()
    torch.use_deterministic_algorithms(False)
    return is_exact


def rows(directory, rounds):
    """Each has a measure, a tool, and its milliseconds."""
    model, optimizer, batches = gpt2()
    batch, samples = batches[0].cuda(), Samples()
    training = states.Training(model, optimizer, lambda: model(batch, labels=batch).loss.backward())
    training.backward()
    training.update()
    settings, state = measures.Settings(directory, rounds, "cuda"), training.tensors()
    print(f"\n{torch.cuda.get_device_name()}, {states.size(state) / 1e6:,.1f} MB of state\n")
    measures.stall(settings, samples, training)
    measures.save_and_restore(settings, samples, "GPU", state, (OURS, "safetensors"))
    table = samples.medians()
    for measure in (
        "stall",
        "three steps and a snapshot",
        "GPU: restore from disk",
        "GPU: restore again",
    ):
        for tool, milliseconds in sorted(table[measure].items()):
            if (measure, tool) != ("stall", "nothing"):
                yield measure.removeprefix("GPU: "), tool, milliseconds


def shown(measure, milliseconds):
    if emulated_cuda.is_on():
        return "ran"
    share = f", {milliseconds / _MILLISECONDS_IN_A_MINUTE:.2%} of a minute"
    return f"{milliseconds:,.1f} ms{share if measure == 'stall' else ''}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--directory", type=Path, default=".", help="on the disk to measure")
    arguments = parser.parse_args()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device.")
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=arguments.directory) as directory:
        is_exact = resumes_exactly(Path(directory, "resumed"))
        measured = list(rows(Path(directory), arguments.rounds))
    print("| Measure | Tool | Result |\n|---|---|---|")
    print(f"| exact resume | loops.fit | {'yes' if is_exact else '**no**'} |")
    for measure, tool, milliseconds in measured:
        print(f"| {measure} | {tool} | {shown(measure, milliseconds)} |")
    sys.exit(not is_exact)


if __name__ == "__main__":
    main()
