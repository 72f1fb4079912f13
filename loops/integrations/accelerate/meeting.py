"""Finding out whether all ranks make a call that Accelerate lets the main process make alone."""

import time
from collections import Counter

import torch.distributed as dist

_GLANCE_SECONDS = 0.002
_calls: Counter[str] = Counter()
_missed: dict[str, str] = {}
"""For each kind of call, the key of the arrivals at the last one, if rank 0 went on alone."""


def all_come(call: str, moment: object, patience: float) -> bool:
    """Rank 0 waits for the others, and decides for all. They cannot be told from slow ones.

    Args:
        moment: A rank that comes late knows by this that rank 0 has made its call without it.
        patience: In seconds. Rank 0 does not wait if the others never came to its last such call.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return True
    store, others = dist.distributed_c10d._get_default_store(), dist.get_world_size() - 1
    _calls[this := f"loops/{call}/{moment}"] += 1
    went_alone, rounds = f"{this}/{_calls[this]}", f"loops/{call}"
    arrivals = f"{rounds}/round {store.add(rounds, 0)}"
    if dist.get_rank():
        if store.check([went_alone]):
            store.add(store.get(went_alone).decode(), 1)
            return False
        store.add(arrivals, 1)
        return bool(store.get(f"{arrivals}/all") == b"1")
    if call in _missed and store.add(_missed.pop(call), 0) < others:
        patience = 0
    deadline = time.monotonic() + patience
    while not (have_come := store.add(arrivals, 0) >= others) and time.monotonic() < deadline:
        time.sleep(_GLANCE_SECONDS)
    if not have_come:
        _missed[call] = arrivals
        store.set(went_alone, arrivals)
    store.add(rounds, 1)
    store.set(f"{arrivals}/all", str(int(have_come)))
    return bool(have_come)
