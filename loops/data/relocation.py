"""Where a saved position lies in data, or among ranks, that may have changed since."""

from collections.abc import Mapping
from typing import Any

from loops.data.source import Position
from loops.data.sources import Sources
from loops.errors import notify


def position_in(
    state: Mapping[str, Any], sources: Sources, fingerprint: Mapping[str, Any]
) -> Position:
    """The position of a loader's state, with a notice if it was saved for other data."""
    saved = {"kind": state["kind"], **state["fingerprint"]}
    now = {"kind": sources.kind, **fingerprint}
    if sources.given_seed is not None:
        saved, now = {"seed": state["seed"], **saved}, {"seed": sources.seeds.order, **now}
    changes = [
        f"{name} was {saved.get(name)} and is {value}"
        for name, value in now.items()
        if saved.get(name) != value
    ]
    if changes:
        notify(
            f"The data has changed since its position was saved: {'; '.join(changes)}. "
            "The batches from here on differ from an unbroken run's."
        )
    if state["kind"] != sources.kind:
        return Position(state["epoch"])
    return Position(state["epoch"], state["position"], state["mark"], not changes)


def for_these_ranks(position: Position, state: Mapping[str, Any], sources: Sources) -> Position:
    """The nearest position for the present ranks, with a notice unless it is the saved one."""
    ranks, shared = state["ranks"], bool(state["shared"])
    now, is_shared = sources.share.ranks, bool(sources.shared)
    if ranks == now and (shared == is_shared or now == 1):
        return position
    if ranks == now:
        how = "is now" if is_shared else "is no longer"
        notify(f"The data {how} divided among the ranks, so the run is no longer bit-exact.")
        return Position(position.epoch, position.batch // (now if is_shared else 1))
    if (shared or ranks == 1) and (is_shared or now == 1):
        notify(
            f"The number of ranks was {ranks} and is {now}. The rest of the epoch is shared "
            "out anew, each sample once; the run is no longer bit-exact."
        )
        return position._replace(comparable=position.comparable and shared == is_shared)
    notify(
        f"The number of ranks was {ranks} and is {now}, and each rank has data of its own. "
        "The epoch goes on from about the same place, so samples may be repeated or missed; "
        "the run is no longer bit-exact."
    )
    return Position(position.epoch, position.batch * ranks // now)
