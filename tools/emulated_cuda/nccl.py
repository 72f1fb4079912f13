"""The backend "nccl": gloo for CUDA tensors alone, so that a CPU tensor gets torch's own error."""

import warnings
from functools import partial
from types import SimpleNamespace

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_map_only

# Each writes its first argument, and only reads the others.
_COLLECTIVES = """
    allreduce_ allreduce_coalesced_ broadcast_ reduce_ allgather_ _allgather_base_
    allgather_into_tensor_coalesced_ reduce_scatter_ _reduce_scatter_base_
    reduce_scatter_tensor_coalesced_ alltoall_base_ scatter_ gather_ barrier send recv_
"""
_operators = torch.library.Library("c10d", "IMPL")


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)


def install():
    with warnings.catch_warnings(action="ignore"):
        for name in _COLLECTIVES.split():
            run = partial(_run_on_the_host, getattr(torch.ops.c10d, name).default)
            _operators.impl(name, run, "CUDA", allow_override=True)
    c10d.ProcessGroupNCCL, c10d._NCCL_AVAILABLE = ProcessGroupNCCL, True
    c10d._new_process_group_helper = partial(_new_group, c10d._new_process_group_helper)
    dist.all_reduce = partial(_all_reduce, dist.all_reduce)
    torch.cuda.nccl.version = lambda: (2, 27, 0)
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # DDP has no timer for the device.


def _new_group(new_group, *arguments, device_id=None, **options):
    """torch would split a group that is bound to a device, which gloo cannot do."""
    return new_group(*arguments, **options)


def _all_reduce(all_reduce, tensor, op=dist.ReduceOp.SUM, *arguments, **options):
    """NCCL also averages integers."""
    if not tensor.is_cuda or op != dist.ReduceOp.AVG or tensor.is_floating_point():
        return all_reduce(tensor, op, *arguments, **options)
    work = all_reduce(tensor, dist.ReduceOp.SUM, *arguments, **options)
    tensor //= dist.get_world_size(arguments[0] if arguments else options.get("group"))
    return work


def _run_on_the_host(operator, written, *others):
    def lend(value, writes):
        view = torch.ops.emulated.for_collective
        return tree_map_only(torch.Tensor, lambda tensor: view(tensor, writes), value)

    result = operator(lend(written, True), *(lend(_for_the_cpu(one), False) for one in others))
    work = result[-1] if isinstance(result, tuple) else result
    dist.Work.unbox(work).wait()
    return (written, work) if isinstance(result, tuple) else work


def _for_the_cpu(value):
    """A process group becomes one with the same connections that takes CPU tensors."""
    if not isinstance(value, torch.ScriptObject) or value._type().name() != "ProcessGroup":
        return value
    group = dist.ProcessGroup.unbox(value)
    twin = dist.ProcessGroup(group.rank(), group.size())
    backend = group._get_backend(torch.device("cuda"))
    twin._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return twin.boxed()
