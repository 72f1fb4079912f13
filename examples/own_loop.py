"""A training loop written by hand that resumes to the same bits.

    python examples/own_loop.py [DIRECTORY]

Interrupt or kill it and run it again: the last line is the same. The lines marked "resume" are
all that a plain PyTorch loop needs for that.
"""

import math
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import loops


class NoisyWave(Dataset):
    """Points on a sine wave, with new noise each time that one is loaded."""

    def __init__(self, size):
        self.points = torch.linspace(-3, 3, size)[:, None]

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        return point, torch.sin(2 * point) + 0.1 * torch.randn(1)


@torch.no_grad()
def error_of(model):
    points = torch.linspace(-3, 3, 101)[:, None]
    return F.l1_loss(model.eval()(points), torch.sin(2 * points)).item()


def main(directory="runs/own", epochs=30, size=8192, every=500, log=print):
    loops.seed_everything(0)
    model = nn.Sequential(
        nn.Linear(1, 64),
        nn.Tanh(),
        nn.Linear(64, 64),
        nn.Tanh(),
        nn.Dropout(0.05),
        nn.Linear(64, 1),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    loader = DataLoader(NoisyWave(size), batch_size=32, shuffle=True, num_workers=1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))

    snapshots = loops.Snapshots(directory, every_steps=every)  # resume
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}  # resume
    with loops.Job(snapshots, **state, least_error=math.inf) as job:  # resume
        for _ in job.epochs(epochs):  # resume
            model.train()
            for _, (inputs, targets) in job.batches(loader):  # resume
                loss = F.mse_loss(model(inputs), targets)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                scheduler.step()
                job.log(loss=loss)
            error = error_of(model)
            job.least_error = min(job.least_error, error)
            job.log(error=error)
    log(f"After {job.step} steps, the error is {error_of(model)}. The least was {job.least_error}.")


if __name__ == "__main__":
    main(*sys.argv[1:2])
