"""Half-finished runs of `fit`: in each stage, on several ranks, and with a real optimizer."""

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
from tools import second_reader
from tools.conformance import json_form
from tools.starts import on_ranks

from .files import pattern, vocabulary

SIMPLE = loops.Simple(2, schedules.decrement(1, 0.5), ema=0.5)
SWA = loops.SWA(2, schedules.constant(0.25))
# For `line_job`: each run's plan, and its number of ranks.
LINE_RUNS = {
    "simple": (SIMPLE, 1),
    "swa": (SWA, 1),
    "simple-then-swa": (loops.SimpleThenSWA(SIMPLE, SWA), 1),
    "two-ranks": (loops.SimpleThenSWA(SIMPLE, SWA), 2),
}
# For `network_job`: each run's plan, and the step in mid-epoch at which it is stopped.
NETWORK_RUNS = {
    "simple": (loops.Simple(4, schedules.decrement(1, 0.5), ema=0.9), 6),
    "swa": (loops.SWA(4, schedules.cyclic(0.1, 1, 2)), 10),
    "simple-then-swa": (loops.SimpleThenSWA(loops.Simple(2), loops.SWA(3)), 13),
}


class Line(nn.Module):
    """Under `sgd` and in batches of two, it has the same bits on any processor.

    Each sum has two terms, and each product that a kernel might fuse with a sum is by a power of 2.
    """

    def __init__(self):
        super().__init__()
        self.slope, self.offset = nn.Parameter(torch.ones(())), nn.Parameter(torch.zeros(()))
        self.norm = nn.BatchNorm1d(1, momentum=0.5, affine=False)

    def forward(self, x):
        self.norm(x[:, None])  # Its statistics are exact, and its output is not.
        return self.slope * (x + torch.rand(2) * self.training) + self.offset


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.125, momentum=0.5)


def line_job(name, snapshots):
    torch.manual_seed(0)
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
        "optimizer": sgd(model.parameters()),
        "train_loader": DataLoader(data, 2, shuffle=True),
        "validation": DataLoader(data, 2),
        "loss": loss,
        "plan": LINE_RUNS[name][0],
        "accumulate": 2,
        "snapshots": snapshots,
        "extras": {"generator": generator},
        "listeners": [],
    }


def any_ranks_job(directory):
    """It has the same bits on any processor, and on any number of ranks."""

    def loss(model, batch):
        errors = model(batch[0]) - batch[1]
        return loops.Output((errors * errors).mean(), logs={"first": errors[0]})

    snapshots = directory and loops.Snapshots(directory, keep_last=1, keep_weights_every=2)
    changes = {"accumulate": 1, "global_accumulate": 4, "skip_steps": [3], "extras": None}
    return line_job("simple-then-swa", snapshots) | changes | {"loss": loss}


def network_job(name, directory):
    """It draws from torch's generator in the same way on every processor, and rounds otherwise."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(5, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2)
    )
    data = TensorDataset(pattern(16, 5), pattern(16, 2, start=100))

    def loss(model, batch):
        noise = torch.rand(batch[0].shape) * 0.2 * model.training
        return nn.functional.mse_loss(model(batch[0] + noise), batch[1])

    return {
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-3),
        "train_loader": DataLoader(data, 4, shuffle=True),
        "validation": DataLoader(data, 8),
        "loss": loss,
        "plan": NETWORK_RUNS[name][0],
        "snapshots": directory and loops.Snapshots(directory, keep_last=1),
        "config": {"width": 6},
        "extras": {"vocabulary": vocabulary()["longest"]},
        "listeners": [],
    }


def digest_at_end(arguments):
    """Run a job on a `Line` to the end, for a digest of the weights, the momentum and the curve."""
    result = loops.fit(**arguments)
    momentum = [state["momentum_buffer"] for state in arguments["optimizer"].state.values()]
    numbers = [tensor.tolist() for tensor in arguments["model"].state_dict().values()]
    numbers += sorted(map(float, momentum))
    numbers += [(row.training_loss, row.validation_loss) for row in result.history]
    return hashlib.sha256(repr(numbers).encode()).hexdigest()[:32]


def numbers_at_end(arguments):
    """Run to the end: the result, and its losses and weights as one list of numbers."""
    result = loops.fit(**arguments)
    losses = [loss for row in result.history for loss in (row.training_loss, row.validation_loss)]
    weights = [tensor.flatten().float() for tensor in arguments["model"].state_dict().values()]
    return result, losses + torch.cat(weights).tolist()


def content_hash(form):
    return hashlib.sha256(json.dumps(form, sort_keys=True).encode()).hexdigest()


def record(path, endings):
    """Add to a JSON file of what unbroken runs have ended with."""
    earlier = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(earlier | endings) + "\n")


def _stop_after(step, arguments):
    with loops.Run(**arguments) as run:
        next(e for e in run if isinstance(e, loops.events.StepEnded) and e.step == step)


def _save_every_turn(rank, name, directory):
    every_turn = loops.Snapshots(directory, every_seconds=0, keep_last=0, compress=True)
    return digest_at_end(line_job(name, every_turn))


def _one_for_each_stage(directory):
    """The middle snapshot of each stage of each phase."""
    found = {}
    for path in sorted(directory.glob("*.tsf")):
        with tsf.open(path) as file:
            record = file.load("loop")
        found.setdefault(f"{record['phases'][-1]['kind']}-{record['stage']}", []).append(path)
    return {stage: paths[len(paths) // 2] for stage, paths in found.items()}


def _copy(snapshot, directory):
    with tsf.open(snapshot) as file:
        names = {snapshot.name, *filter(None, (entry.location for entry in file.tensor_lists))}
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(snapshot.parent / name, directory / name)


def _freeze_stages(root):
    for name, (_, size) in LINE_RUNS.items():
        with tempfile.TemporaryDirectory() as scratch:
            endings = on_ranks(size, _save_every_turn, name, scratch)
            for stage, path in _one_for_each_stage(Path(scratch)).items():
                if name == "simple-then-swa" or stage.endswith(("training", "norms", "finished")):
                    _copy(path, root / name / stage)
        record(root / "endings.json", {name: endings})


def freeze(root):
    _freeze_stages(root / "stages")
    on_ranks(3, lambda rank: _stop_after(5, any_ranks_job(root / "features/any-ranks")))
    record(root / "features/endings.json", {"any-ranks": digest_at_end(any_ranks_job(None))})
    for name, (_, stop) in NETWORK_RUNS.items():
        _stop_after(stop, network_job(name, root / name))
        (path,) = (root / name).glob("*.tsf")
        content = second_reader.read(path)
        assert content == json_form.of_file(path)
        unbroken = numbers_at_end(network_job(name, None))[1]
        record(root / "runs.json", {name: {"content": content_hash(content), "unbroken": unbroken}})
