"""One run on 4, then 3, then 1 process, which ends on the bits of an unbroken run on 2.

    pip install scikit-learn
    python examples/any_ranks.py

It starts itself under torchrun, on the CPU, and kills all its ranks twice.
The digits are E. Alpaydin and C. Kaynak's, from the UCI Machine Learning Repository.
"""

import hashlib
import os
import signal
import subprocess
import sys
import tempfile

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import loops
import tensorstore_fmt as tsf


def train(directory, last_step):
    """An ordinary training script, apart from the listener that stands for a preemption."""
    loops.seed_everything(0)
    digits = load_digits()
    data = TensorDataset(torch.tensor(digits.data).float() / 16, torch.tensor(digits.target))
    model = nn.Sequential(
        nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)
    )

    def preempt(event):
        if isinstance(event, loops.events.StepEnded) and event.step == last_step:
            os.kill(os.getpid(), signal.SIGKILL)

    loops.fit(
        model,
        torch.optim.AdamW(model.parameters()),
        DataLoader(data, batch_size=16, shuffle=True),
        loss=loops.supervised(F.cross_entropy),
        plan=loops.Simple(epochs=4),
        global_accumulate=6,
        snapshots=loops.Snapshots(directory, every_steps=20),
        listeners=[preempt],
    )


def launch(ranks, directory, last_step=0):
    ending = f"killed at step {last_step}" if last_step else "to the end"
    print(f"  On {ranks} {'rank' if ranks == 1 else 'ranks'}, {ending}.", flush=True)
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, __file__, directory, str(last_step)]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    if done.returncode and not (last_step and "SIGKILL" in done.stderr):
        sys.exit(done.stderr)
    for line in done.stderr.splitlines():
        if line.startswith("The resume"):
            print(f"    {line}")


def digest(directory):
    found = hashlib.sha256(tsf.dumps(loops.read_weights(directory))).hexdigest()[:16]
    print(f"  The weights' digest is {found}.")
    return found


def main():
    with tempfile.TemporaryDirectory() as unbroken, tempfile.TemporaryDirectory() as broken:
        print("The unbroken run:")
        launch(2, unbroken)
        expected = digest(unbroken)
        print("The run that is preempted twice:")
        launch(4, broken, last_step=30)
        launch(3, broken, last_step=55)
        launch(1, broken)
        if digest(broken) != expected:
            sys.exit("The digests differ.")
    print("The digests are equal.")


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2])) if len(sys.argv) == 3 else main()
