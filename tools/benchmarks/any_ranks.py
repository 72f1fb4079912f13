"""A step with `global_accumulate` beside a step of a plain DDP loop with the same accumulation.

python -m tools.benchmarks.any_ranks [--rounds N] [--tokens N ...] [--micro-batches K ...]

It trains the first two blocks of distilgpt2, on two gloo ranks with a thread each.
"""

import argparse
import copy
import itertools
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import loops

from ..starts import on_ranks
from .checkpoints.timing import Samples, interleaved

RANKS = 2
PEER, OWN = "DDP", "global_accumulate"


def compare(start: Any, tokens: int, count: int, rounds: int) -> None:
    generator = torch.Generator().manual_seed(0)
    batches = list(torch.randint(50257, (count, 1, tokens), generator=generator))

    def loss(model: Any, batch: torch.Tensor) -> Any:
        return model(batch).last_hidden_state.square().mean()

    def optimizer_of(model: Any) -> torch.optim.Optimizer:
        trained = [one for one in model.parameters() if one.requires_grad]
        return torch.optim.AdamW(trained, lr=1e-5, fused=True)

    replica = DistributedDataParallel(copy.deepcopy(start), gradient_as_bucket_view=True)
    optimizer, own = optimizer_of(replica), batches[dist.get_rank() :: RANKS]

    def plain_step() -> None:
        for batch in own:
            with nullcontext() if batch is own[-1] else replica.no_sync():
                (loss(replica, batch) / len(own)).backward()
        optimizer.step()
        optimizer.zero_grad()

    model, samples = copy.deepcopy(start), Samples()
    options: Any = {"plan": loops.Simple(steps=rounds + 3), "loss": loss, "listeners": []}
    data = batches * (rounds + 3)
    with loops.Run(model, optimizer_of(model), data, global_accumulate=count, **options) as run:
        steps = (event for event in run if isinstance(event, loops.events.StepEnded))
        tools = {PEER: plain_step, OWN: steps.__next__}
        for step in 2 * list(tools.values()):  # DDP regroups its buckets after its first.
            step()
        for tool in interleaved(tools, rounds):
            dist.barrier()
            samples.time("step", tool, lambda step: (step(), dist.barrier()), tools[tool])
    if dist.get_rank() == 0:
        times, ratio = samples.medians()["step"], samples.paired_ratio("step", OWN, PEER)
        print(f"{tokens:7}{count:15}{times[PEER]:10.0f}{times[OWN]:19.0f}{ratio:8.2f}", flush=True)


def on_rank(rank: int, options: argparse.Namespace) -> None:
    from transformers import AutoModel

    model = AutoModel.from_pretrained("distilbert/distilgpt2").train()
    model.h = model.h[:2]
    model.wte.requires_grad_(False)
    if rank == 0:
        trained = sum(one.nbytes for one in model.parameters() if one.requires_grad)
        print(f"{trained / 1e6:.0f} MB of gradients on {RANKS} ranks; a step's median time in ms")
        print(f"{'Tokens':>7}{'Micro-batches':>15}{PEER:>10}{OWN:>19}{'Ratio':>8}")
    for tokens, count in itertools.product(options.tokens, options.micro_batches):
        compare(model, tokens, count, options.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, nargs="+", default=[32, 128, 512], help="in each")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[2, 8], help="even")
    on_ranks(RANKS, on_rank, parser.parse_args(), method="spawn")


if __name__ == "__main__":
    main()
