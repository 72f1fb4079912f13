"""Real processes for tests, drills and benchmarks: one start of a job, on any number of ranks."""

import multiprocessing
import os
import pickle
import random
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

_LONGEST_SECONDS = 600


class Start:
    """A process for each of `works`, which is called with its rank.

    Several ranks meet in a gloo group on loopback. With `as_torchrun`, they only get torchrun's
    variables. Each leads a process group of its own, unless it is `nested` in another start.
    """

    def __init__(self, works, *, method="fork", as_torchrun=False, nested=False):
        self._folder = tempfile.TemporaryDirectory()
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1] if as_torchrun else None
        self.members = [
            multiprocessing.get_context(method).Process(
                target=_run, args=(work, rank, len(works), self._folder.name, port, nested)
            )
            for rank, work in enumerate(works)
        ]
        for member in self.members:
            member.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self._folder.cleanup()

    def is_alive(self):
        return all(member.is_alive() for member in self.members)

    def kill(self):
        for member in self.members:
            member.kill()  # All at once, before any can notice the death of another.
        for member in self.members:
            kill_group(member)

    def join(self):
        """Each rank's exit status. One that hangs is an error."""
        for member in self.members:
            member.join(_LONGEST_SECONDS)
            if member.is_alive():
                raise TimeoutError("A rank hangs.")
        return [member.exitcode for member in self.members]

    def results(self):
        """What each rank's work returned."""
        if any(statuses := self.join()):
            raise ChildProcessError(f"The ranks ended with the statuses {statuses}.")
        files = (Path(self._folder.name, str(rank)) for rank in range(len(statuses)))
        return [pickle.loads(file.read_bytes()) for file in files]


def on_ranks(size, work, *arguments, **options):
    """Each rank's result of `work(rank, *arguments)`."""
    with Start([partial(_with, work, arguments)] * size, **options) as start:
        return start.results()


def _with(work, arguments, rank):
    return work(rank, *arguments)


def _run(work, rank, size, folder, port, nested):
    import torch

    if not nested:
        os.setsid()
    # Loader workers must start as they do in a script, and some libraries ask for the name.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.current_process().name = "MainProcess"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if size > 1:
        torch.set_num_threads(1)
    if size > 1 and port is None:
        meeting = f"file://{folder}/store"
        torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=size)
    elif size > 1:
        places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GROUP_RANK": 0}
        os.environ.update({name: str(value) for name, value in (places | meeting).items()})
        os.environ.update(TORCHELASTIC_RUN_ID="start", OMP_NUM_THREADS="1")
    Path(folder, str(rank)).write_bytes(pickle.dumps(work(rank)))


def seed_as_a_new_process(number):
    """Leave the generators as a script finds them that sets no seed. Torch's own has 64 bits."""
    import numpy as np
    import torch

    torch.manual_seed(number + (1 << 60)), np.random.seed(number), random.seed(number)


def kill_group(leader):
    """Kill a process and all that it has started, and wait until none can write or holds a lock."""
    leader.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader.pid, signal.SIGKILL)
    leader.join()
    while any(_runs_in_group(status, leader.pid) for status in Path("/proc").glob("[0-9]*")):
        time.sleep(0.005)


def _runs_in_group(process, group):
    with suppress(OSError):
        state, _, its_group, *rest = (process / "stat").read_text().rpartition(")")[2].split()
        threads = int(rest[14])
        return int(its_group) == group and (state != "Z" or threads > 1)
    return False
