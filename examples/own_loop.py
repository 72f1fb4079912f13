"""A training loop written by hand that resumes to the same bits.

    python examples/own_loop.py [DIRECTORY]

Interrupt or kill it and run it again: the last line is the same. The lines marked "resume" are
all that it adds to a plain PyTorch loop.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import loops
import tensorstore_fmt as tsf


class NoisyWave(Dataset):
    """Points on a sine wave, with new noise each time that one is loaded."""

    def __init__(self, size):
        self.points = torch.linspace(-3, 3, size)[:, None]

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        return point, torch.sin(2 * point) + 0.1 * torch.randn(1)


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

    loader = loops.ResumableLoader(loader)  # resume
    job = {"model": model, "optimizer": optimizer, "scheduler": scheduler}  # resume
    job |= {"loader": loader, "random": loops.RandomState()}  # resume
    with tsf.Checkpoints(directory) as checkpoints, loops.StopSignal() as stop:  # resume
        step = checkpoints.restore(job) or 0  # resume
        while loader.epoch < epochs:
            for inputs, targets in loader:
                loss = F.mse_loss(model(inputs), targets)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                scheduler.step()
                step += 1
                if step % every == 0:
                    log(f"step {step}  loss {loss.item():.4f}")
                    checkpoints.save(step, job, background=True)  # resume
                if stop.requested:  # resume
                    checkpoints.save(step, job)  # resume
                    stop.exit()  # resume
        checkpoints.save(step, job)  # resume
    log(f"After {step} steps, the model has sin(2) = {model.eval()(torch.ones(1, 1)).item()!r}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
