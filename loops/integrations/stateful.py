"""The state of torchdata's `StatefulDataLoader`, which Accelerate keeps in `dl_state_dict.bin`.

Our loaders never read through that class, so its state is derived from a count of batches.
"""

from typing import Any

_FINISHED, _SINCE_SNAPSHOT = "_iterator_finished", "_steps_since_snapshot"


def state_after(
    unread: dict[str, Any], batches: int, batch_size: int, *, is_finished: bool
) -> dict[str, Any]:
    """The state after so many batches of a pass, from that of a loader that has given none."""
    if is_finished or not batches:
        return unread | {_FINISHED: is_finished}
    if _SINCE_SNAPSHOT in unread:
        # With workers, the loader reads and drops the batches since their last snapshot.
        return unread | {_SINCE_SNAPSHOT: batches}
    sampler = _with_samples(unread["_sampler_iter_state"], batches * batch_size)
    counts = dict.fromkeys(("_num_yielded", "_sampler_iter_yielded"), batches)
    return unread | counts | {"_sampler_iter_state": sampler}


def with_stream(state: dict[str, Any], position: dict[str, Any] | None) -> dict[str, Any]:
    """The state with that of a stream that has its own, as a `ResumableLoader`'s position has it.

    Without workers, the loader gives such a stream its state back, and skips no batches.
    """
    mark = (position or {}).get("mark") or {}
    if state.get("fetcher_state") is None or not mark.get("lanes"):
        return state
    own, iterator = mark["lanes"][0]["dataset"], mark["lanes"][0]["iterator"]
    if state["dataset_state"] is None and iterator is None:
        own, iterator = None, own  # The stream is its own iterator.
    fetcher = state["fetcher_state"] | {"dataset_iter_state": iterator}
    return state | {"dataset_state": own, "fetcher_state": fetcher}


def take_loaded_position(loader: Any) -> int | None:
    """How many batches of its pass were read by the state that was loaded into a loader, if any.

    A pass that was read to its end counts as 0, since the loader would begin the next one.
    """
    if (state := vars(loader).get("next_iter_state")) is None:
        return None
    loader.next_iter_state = None
    if state[_FINISHED]:
        return 0
    if _SINCE_SNAPSHOT in state:
        return int(state["_snapshot"]["_snapshot_step"] + state[_SINCE_SNAPSHOT])
    return int(state["_num_yielded"])


def _with_samples(state: Any, samples: int) -> Any:
    if not isinstance(state, dict):
        return state
    return {
        name: samples if name in ("samples_yielded", "yielded") else _with_samples(one, samples)
        for name, one in state.items()
    }
