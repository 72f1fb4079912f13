"""For `freeze`: a run's snapshot in each stage, which later releases must resume to the same bits.

The job has the same bits on any processor: each sum has two terms, and each product that a kernel
might fuse with a sum is by a power of two. The tests use the job too, so it may not change.
"""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import loops
import tensorstore_fmt as tsf
from loops import schedules
from tools.starts import on_ranks

SIMPLE = loops.Simple(2, schedules.decrement(1, 0.5), ema=0.5)
SWA = loops.SWA(2, schedules.constant(0.25))
# Each run's plan, and its number of ranks.
RUNS = {
    "simple": (SIMPLE, 1),
    "swa": (SWA, 1),
    "simple-then-swa": (loops.SimpleThenSWA(SIMPLE, SWA), 1),
    "two-ranks": (loops.SimpleThenSWA(SIMPLE, SWA), 2),
}


class Line(nn.Module):
    def __init__(self):
        super().__init__()
        self.slope, self.offset = nn.Parameter(torch.ones(())), nn.Parameter(torch.zeros(()))
        self.norm = nn.BatchNorm1d(1, momentum=0.5, affine=False)

    def forward(self, x):
        self.norm(x[:, None])  # Its statistics are exact, and its output is not.
        return self.slope * (x + torch.rand(2) * self.training) + self.offset


def job(name, snapshots):
    x = torch.arange(16) / 8 - 1
    data = TensorDataset(x, 3 * x + 0.5)
    model, generator = Line(), torch.Generator().manual_seed(1)

    def loss(model, batch):
        errors = model(batch[0]) - batch[1]
        if model.training and torch.is_grad_enabled():
            errors = errors + torch.rand(2, generator=generator) / 4
        return (errors * errors).sum() / 2

    return {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.125, momentum=0.5),
        "train_loader": DataLoader(data, 2, shuffle=True),
        "validation": DataLoader(data, 2),
        "loss": loss,
        "plan": RUNS[name][0],
        "accumulate": 2,
        "snapshots": snapshots,
        "extras": {"generator": generator},
        "listeners": [],
    }


def ending(arguments):
    """Run to the end, and give a digest of the weights, the momentum and the curve."""
    result = loops.fit(**arguments)
    momentum = [state["momentum_buffer"] for state in arguments["optimizer"].state.values()]
    numbers = [tensor.tolist() for tensor in arguments["model"].state_dict().values()]
    numbers += sorted(map(float, momentum))
    numbers += [(row.training_loss, row.validation_loss) for row in result.history]
    return hashlib.sha256(repr(numbers).encode()).hexdigest()[:32]


def _run(rank, name, scratch):
    torch.set_num_threads(1)
    every_turn = loops.Snapshots(f"{scratch}/run", every_seconds=0, keep_last=0, compress=True)
    return ending(job(name, every_turn))


def _one_for_each_stage(directory):
    """The middle snapshot of each stage of each phase."""
    found = {}
    for path in sorted(directory.glob("*.tsf")):
        with tsf.open(path) as file:
            record = file.load("loop")
        found.setdefault(f"{record['phases'][-1]['kind']}-{record['stage']}", []).append(path)
    return {stage: paths[len(paths) // 2] for stage, paths in found.items()}


def freeze(root):
    endings = {}
    for name, (_, size) in RUNS.items():
        with tempfile.TemporaryDirectory() as scratch:
            endings[name] = on_ranks(size, _run, name, scratch, method="spawn")
            for stage, path in _one_for_each_stage(Path(scratch, "run")).items():
                whole = name == "simple-then-swa"
                if whole or stage.endswith(("training", "norms", "finished")):
                    (root / name / stage).mkdir(parents=True)
                    shutil.copy(path, root / name / stage)
    (root / "endings.json").write_text(json.dumps(endings, indent=2) + "\n")
