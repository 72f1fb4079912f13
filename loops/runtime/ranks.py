"""How the processes of a distributed run agree."""

import atexit
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import compress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from loops.errors import notify
from loops.runtime import wrappers
from tensorstore_fmt.internal import folding, is_dtensor, new_gloo_group

T = TypeVar("T")
_PATIENCE_SECONDS = 30


def launched_size() -> int:
    """The number of ranks, by the process group or by the variables that any launcher sets."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE") or 1) if os.environ.get("RANK") else 1


def is_parallel(model: nn.Module) -> bool:
    return bool(wrappers.replicas(model)) or any(map(is_dtensor, model.parameters()))


class RankGroup:
    """The ranks of a run. With one process, every call is trivial.

    Decisions go through a gloo group of their own, so that they never wait for a GPU.
    """

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.distributed = group is not None
        self.rank = dist.get_rank() if self.distributed else 0
        self.size = dist.get_world_size() if self.distributed else 1

    def sum(self, *numbers: float) -> Sequence[float]:
        """Each number's sum over the ranks."""
        return numbers if self.size == 1 else self._reduce(numbers, dist.ReduceOp.SUM)

    def max(self, *numbers: float) -> Sequence[float]:
        return numbers if self.size == 1 else self._reduce(numbers, dist.ReduceOp.MAX)

    def each(self, number: int) -> list[int]:
        """Every rank's number, in order."""
        spread = [number if rank == self.rank else 0 for rank in range(self.size)]
        return [int(found) for found in self.sum(*spread)]

    def _reduce(self, numbers: Sequence[float], operation: Any) -> list[float]:
        together = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        dist.all_reduce(together, operation, group=self.group)
        return together.tolist()

    def broadcast(self, value: T, source: int = 0) -> T:
        """The value that rank `source` gave."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, source, group=self.group)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in order."""
        found = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(found, value, group=self.group)
        return found

    def agree_on(self, value: object) -> bool:
        """Whether all ranks have the same value."""
        return all(one == value for one in self.gather(value))

    def _group_for(self, tensor: torch.Tensor) -> Any:
        """The job's own group may be NCCL's, which takes no tensor on the host."""
        return self.group if tensor.is_cpu else None

    def add_up(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor, group=self._group_for(tensor))

    def overwrite(self, tensor: torch.Tensor, source: int) -> None:
        """Give the tensor the values that it has on rank `source`."""
        if self.size > 1:
            dense = tensor.contiguous()
            dist.broadcast(folding.as_bytes(dense), source, self._group_for(dense))
            if dense is not tensor and not torch.equal(dense, tensor):
                tensor.copy_(dense)

    def start_exchange(self, received: torch.Tensor, sent: torch.Tensor) -> Callable[[], object]:
        """Send each rank its slice of `sent`. Gives a function that waits for `received`.

        One process gives the same tensor twice.
        """
        if self.size == 1:
            return lambda: None
        work: Any = dist.all_to_all_single(
            folding.as_bytes(received), folding.as_bytes(sent), async_op=True
        )
        wait: Callable[[], object] = work.wait
        return wait

    def join(self, whole: torch.Tensor, own: torch.Tensor) -> None:
        """Fill `whole` with every rank's slice."""
        whole.view(self.size, len(own))[self.rank].copy_(own)
        slices = list(folding.as_bytes(whole).chunk(self.size)) if self.size > 1 else []
        if slices and not whole.is_cpu:
            dist.all_gather(slices, slices[self.rank])
            return
        # gloo's all-gather goes through a new tensor, and takes three times as long as these.
        for work in [dist.broadcast(one, rank, async_op=True) for rank, one in enumerate(slices)]:
            work.wait()

    def diff_from_rank0(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Those of rank 0's tensors that differ from this rank's."""
        different, by_device = {}, defaultdict(list)
        for name, tensor in tensors.items() if self.size > 1 else ():
            by_device[tensor.device].append(name)
        for names in by_device.values():
            own = [folding.as_bytes(tensors[name].detach()) for name in names]
            joined = torch.cat(own)
            found, sizes = joined.clone(), list(map(len, own))
            dist.broadcast(found, 0, self._group_for(found))
            differ = torch.stack([one.any() for one in (found != joined).split(sizes)]).tolist()
            for name, data in compress(zip(names, found.split(sizes), strict=True), differ):
                different[name] = data.clone().view(tensors[name].dtype).view(tensors[name].shape)
        return different


def _check_restarts() -> None:
    restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    if restarts and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        notify(
            "torchrun keeps its store across restarts, so restarted ranks can hang on the old "
            "ranks' addresses. Launch it with --rdzv-backend=c10d and the environment variable "
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1."
        )


@contextmanager
def joined(
    model: nn.Module, device: torch.device, *, wrap: bool = True
) -> Iterator[tuple[nn.Module, RankGroup]]:
    """The model to call, and its ranks. On several ranks, a model that is not wrapped gets DDP."""
    parallel = is_parallel(model)
    if not parallel and launched_size() == 1:
        yield model, RankGroup()
        return
    if not dist.is_initialized():
        dist.init_process_group(dist.Backend.default_device_backend_map.get(device.type, "gloo"))
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    _check_restarts()
    with all_ranks() as ranks:
        yield DistributedDataParallel(model) if wrap and not parallel else model, ranks


@contextmanager
def reminding(message: str) -> Iterator[None]:
    """Give a notice if the block waits long for the other ranks, which may never come."""
    reminder = threading.Timer(_PATIENCE_SECONDS, notify, (message,), {"of_this_rank": True})
    reminder.daemon = True
    reminder.start()
    try:
        yield
    finally:
        reminder.cancel()


@contextmanager
def all_ranks() -> Iterator[RankGroup]:
    """The ranks of the job that this process has joined, or else the process alone."""
    if not dist.is_available() or dist.group.WORLD is None:
        yield RankGroup()
        return
    group = new_gloo_group()
    try:
        yield RankGroup(group)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group(group)


class GradientSync:
    """Holds back DDP's and FSDP2's exchange of gradients until a step's last batch."""

    def __init__(self, model: nn.Module) -> None:
        self.replicas, self._shards = wrappers.replicas(model), wrappers.shards(model)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        with ExitStack() as stack:
            for replica in self.replicas:
                stack.enter_context(replica.no_sync())
            for shard in self._shards:
                shard.set_requires_gradient_sync(False, recurse=False)
                stack.callback(shard.set_requires_gradient_sync, True, recurse=False)
            yield
