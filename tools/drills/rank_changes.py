"""SIGKILL at random moments, and another number of ranks at each start: the bits stay the same.

    python -m tools.drills.rank_changes --rounds 200 --elastic 1

Each job has `global_accumulate`, and is compared with an unbroken run in one plain process.
`--elastic` is the number of further jobs under torchrun, whose machines leave and join.
"""

import itertools
import multiprocessing
import os
import random
import socket
import sys
import time
from collections import Counter
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import loops
import tensorstore_fmt as tsf
from loops import events, gradients, metrics, schedules
from tools.drills import command
from tools.drills.jobs import Receipts, digest, expect, no_complaints
from tools.drills.restarts import kill_after, restarts
from tools.starts import Start, kill_group

SIZES = (1, 2, 3, 5)
PLANS = {
    "simple": loops.Simple(4, schedules.decrement(1, 0.5), ema=0.5, restore_best=True),
    "swa": loops.SWA(4, schedules.cyclic(0.1, 1, 2)),
    "simple-then-swa": loops.SimpleThenSWA(
        loops.Simple(2, validate_every_steps=2), loops.SWA(2, norm_batches=7)
    ),
}
_FORK = multiprocessing.get_context("fork")


class Sentences(Dataset):
    """Padded tokens of many lengths, with noise from all three global generators."""

    def __init__(self, size):
        generator = torch.Generator().manual_seed(size)
        self.tokens = torch.randint(1, 12, (size, 6), generator=generator)
        self.lengths = torch.randint(2, 7, (size,), generator=generator)

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        tokens = self.tokens[index] * (torch.arange(6) < self.lengths[index])
        return tokens, 0.1 * torch.randn(6, 8) * random.random() + 0.1 * np.random.normal()


class Tagger(nn.Module):
    """Only some batches use `rare`, and none uses `never`. Its buffers decide its output."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.drop = nn.Embedding(12, 8), nn.BatchNorm1d(8), nn.Dropout(0.2)
        self.rare, self.never = nn.Linear(8, 8), nn.Linear(8, 8)
        self.head = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 12))

    def forward(self, tokens, noise):
        hidden = self.drop(self.norm((self.embed(tokens) + noise).mT).mT)
        return self.head(self.rare(hidden) if tokens[0, 0] < 3 else hidden)


def token_loss(model, batch):
    real = batch[0] > 0
    logits, targets = model(*batch)[real].float(), batch[0][real]
    logs = {"largest logit": logits.max()}
    return loops.Output(F.cross_entropy(logits, targets), real.sum(), logits, targets, logs)


def job(plan="simple-then-swa", *, workers=0, **options):
    """An epoch has steps of 5, 5 and 2 micro-batches, of which the last has one sample."""
    loops.seed_everything(0)
    model = Tagger()
    return {
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters(), lr=0.02),
        "train_loader": DataLoader(Sentences(45), 4, shuffle=True, num_workers=workers),
        "validation": DataLoader(Sentences(26), 4),
        "loss": token_loss,
        "plan": PLANS[plan] if isinstance(plan, str) else plan,
        "global_accumulate": 5,
        "gradients": [gradients.ClipGlobalNorm(0.5)],
        "metrics": {"accuracy": metrics.Accuracy(), "perplexity": metrics.Perplexity()},
        "listeners": [],
        **options,
    }


def outcome(arguments):
    """A digest of the final weights, the optimizer's state, every kept copy and the curve."""
    result = loops.fit(**arguments)
    return digest([arguments["model"].state_dict(), result.state, result.history])


def drill(root, rounds, seed, elastic=0):
    chance, counts = random.Random(seed), Counter()
    expected = {plan: outcome(job(plan)) for plan in PLANS}
    for number, plan in enumerate(itertools.cycle(PLANS)):
        if counts["kills"] >= rounds:
            break
        directory, receipts, sizes = root / str(number), Receipts(), [0]
        start = partial(_start, directory, plan, sizes, receipts, chance)
        kills = [kill_after(receipts, range(1, 5), 0.05, chance)] * min(4, rounds - counts["kills"])
        for _ in restarts(start, kills, expected[plan]):
            counts.update(["kills", f"kills on {sizes[-1]} ranks"])
        counts["jobs that ended with the bits of an unbroken one"] += 1
        counts += _verdicts(directory)
    for number in range(elastic):
        counts += under_torchrun(root / f"elastic-{number}")
    return counts


def _verdicts(directory):
    path = directory / "checks/resumes.tsf"
    verdicts = tsf.load(path) if path.exists() else []
    expect(all(one["verified"] is not False for one in verdicts), f"the run found {verdicts}")
    verified = sum(bool(one["verified"]) for one in verdicts)
    return Counter({"resumes that verified themselves on other ranks": verified})


def _start(directory, plan, sizes, receipts, chance):
    """On another number of ranks than the last of `sizes`, to which it is added."""
    sizes.append(size := chance.choice([one for one in SIZES if one != sizes[-1]]))

    def work(rank):
        def note(event):
            if rank == 0 and isinstance(event, events.StepEnded):
                receipts.add(event.step)

        snapshots = loops.Snapshots(directory, every_steps=2, every_seconds=0.1)
        with no_complaints(), open(os.devnull, "w") as nowhere, redirect_stderr(nowhere):
            return outcome(
                job(plan, workers=size % 2 * (size > 1), snapshots=snapshots, listeners=[note])
            )

    return Start([work] * size)


_ELASTIC_PLAN = loops.SimpleThenSWA(loops.Simple(12), loops.SWA(2))


def under_torchrun(root):
    """Two machines start with 1 and 2 ranks. The second is killed, and then one with 1 joins."""
    root.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    machines = []

    def add_machine(ranks):
        machines.append(_FORK.Process(target=_torchrun, args=(root, port, ranks, not machines)))
        machines[-1].start()

    def wait_for(size):
        deadline = time.monotonic() + 120
        while not (root / f"{size}-ranks-have-trained").exists():
            expect(
                machines[0].is_alive() and time.monotonic() < deadline, f"no run on {size} ranks"
            )
            time.sleep(0.01)

    try:
        add_machine(1)
        add_machine(2)
        wait_for(3)
        kill_group(machines[1])
        wait_for(1)
        add_machine(1)
        wait_for(2)
        machines[0].join(120)
        expect(machines[0].exitcode == 0, "torchrun failed")
    finally:
        for machine in machines:
            kill_group(machine)
    found = (root / "outcome").read_text()
    expect(found == outcome(job(_ELASTIC_PLAN)), "the elastic job ended with other bits")
    return _verdicts(root / "run") + Counter(["jobs on 3, 1 and 2 ranks under elastic torchrun"])


def _torchrun(root, port, ranks, is_host):
    """The real launcher, forking its workers so that they need not import torch each time."""
    from torch.distributed import run

    os.setsid()
    log = os.open(root / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 2)
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    waits = f"is_host={is_host},last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3"
    options = ["--nnodes=1:2", f"--nproc-per-node={ranks}", "--max-restarts=9", "--rdzv-id=drill"]
    options += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf={waits}"]
    options += ["--local-addr=127.0.0.1", "--start-method=fork", "--run-path"]
    run.main([*options, __file__, "--rank-of", str(root)])


def _rank_of(root):
    size, steps = int(os.environ["WORLD_SIZE"]), itertools.count(1)
    is_due = size == 3 or (root / f"{3 if size == 1 else 1}-ranks-have-trained").exists()

    def pace(event):
        """After three steps, go slowly until the drill has changed the machines."""
        if isinstance(event, events.StepEnded) and (next(steps) >= 3 or not is_due):
            if is_due:
                (root / f"{size}-ranks-have-trained").touch()
            time.sleep(0 if size == 2 and is_due else 1)

    snapshots = loops.Snapshots(root / "run", every_steps=2)
    found = outcome(job(_ELASTIC_PLAN, snapshots=snapshots, listeners=[pace]))
    if os.environ["RANK"] == "0":
        (root / "outcome").write_text(found)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank-of"]:
        _rank_of(Path(sys.argv[2]))
    else:
        command.main(drill, __doc__.partition("\n")[0], rounds=200, seed=0, elastic=1)
