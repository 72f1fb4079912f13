"""Finding out whether all ranks make a call that Accelerate lets the main process make alone."""

import time
from collections import Counter

import torch.distributed as dist

_GLANCE_SECONDS = 0.002
_calls: Counter[str] = Counter()
_missed: dict[str, str] = {}
"""For each kind of call, the key of the last one if rank 0 went on alone."""


def all_come(call: str, moment: object, patience: float) -> bool:
    """Rank 0 waits for the others, and decides for all. They cannot be told from slow ones.

    Args:
        moment: It is the same on all ranks that make one call together.
        patience: In seconds. Rank 0 does not wait if the others never came to its last such call.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return True
    store, others = dist.distributed_c10d._get_default_store(), dist.get_world_size() - 1
    _calls[key := f"loops/{call}/{moment}"] += 1
    key = f"{key}/{_calls[key]}"
    if dist.get_rank():
        store.add(key, 1)
        return bool(store.get(f"{key}/all") == b"1")
    if call in _missed and store.add(_missed.pop(call), 0) < others:
        patience = 0
    deadline = time.monotonic() + patience
    while not (have_come := store.add(key, 0) >= others) and time.monotonic() < deadline:
        time.sleep(_GLANCE_SECONDS)
    store.set(f"{key}/all", str(int(have_come)))
    if not have_come:
        _missed[call] = key
    return bool(have_come)
