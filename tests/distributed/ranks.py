"""Groups of real gloo processes on loopback, which stay up to run one function after another."""

import traceback
import warnings
from functools import partial
from multiprocessing.connection import wait

import torch.distributed as dist

from tests import processes
from tools import emulated_cuda
from tools.starts import Start


class Group(Start):
    def __init__(self, size):
        self._pipes, theirs = zip(*(processes.context.Pipe() for _ in range(size)), strict=True)
        super().__init__([partial(_serve, pipe) for pipe in theirs], method="forkserver")
        for pipe in theirs:
            pipe.close()

    def run(self, function, *args):
        """Each rank's result of `function(rank, *args)`; "died" for one that did."""
        for pipe in self._pipes:
            pipe.send((function, args))
        results = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = wait(waiting, timeout=200)
            for pipe in ready:
                try:
                    failure, results[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    failure, results[pipe] = None, "died"
                if failure:
                    self.__exit__()
                    raise AssertionError(f"On rank {self._pipes.index(pipe)}:\n{failure}")
            if not ready:
                self.__exit__()
                raise AssertionError("A rank hangs.")
        return [results[pipe] for pipe in self._pipes]


def _serve(pipe, rank):
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    warnings.filterwarnings("error", module="tensorstore_fmt|tests")
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:
            return
        try:
            with emulated_cuda.without_races():
                result = function(rank, *args)
            pipe.send((None, result))
        except BaseException:
            pipe.send((traceback.format_exc(), None))


def groups():
    """A fixture's body. `run(size, function, *args)` gives each rank's `function(rank, *args)`."""
    by_size = {}

    def run(size, function, *args):
        if size not in by_size or not by_size[size].is_alive():
            by_size[size] = Group(size)
        return by_size[size].run(function, *args)

    yield run
    for group in by_size.values():
        group.__exit__()
