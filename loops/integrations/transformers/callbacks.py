"""`TrainerState` and the callbacks' states, as a snapshot holds them."""

from typing import Any

import transformers
from transformers.trainer_callback import ExportableState

from loops.runtime.ranks import RankGroup
from loops.state.parts import by_class

# These entries of `TrainerState` follow from this start's arguments and processes.
_OF_THIS_START = frozenset(
    {"max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps"}
    | {"train_batch_size", "is_local_process_zero", "is_world_process_zero", "stateful_callbacks"}
)


def trainer_state(trainer: Any, ranks: RankGroup) -> dict[str, Any]:
    """Rank 0's, since the logs hold times."""
    state = {name: one for name, one in vars(trainer.state).items() if name not in _OF_THIS_START}
    callbacks = [*trainer.callback_handler.callbacks, trainer.control]
    exportable: Any = [one for one in callbacks if isinstance(one, ExportableState)]
    exported = transformers.TrainerState(stateful_callbacks=exportable)
    state["stateful_callbacks"] = exported.stateful_callbacks
    shared: dict[str, Any] = ranks.broadcast(state)
    return shared


def set_trainer_state(trainer: Any, saved: dict[str, Any]) -> None:
    """Transformers' save needs an entry for each callback, also for one that is new."""
    callbacks = trainer.state.stateful_callbacks | saved["stateful_callbacks"]
    vars(trainer.state).update(saved, stateful_callbacks=callbacks)


def with_state(trainer: Any) -> dict[str, Any]:
    """The callbacks that have Transformers' `state`, or a state dict."""
    return by_class(
        one
        for one in trainer.callback_handler.callbacks
        if isinstance(one, ExportableState) or hasattr(one, "load_state_dict")
    )


def states(trainer: Any) -> dict[str, Any]:
    return {
        name: one.state() if isinstance(one, ExportableState) else one.state_dict()
        for name, one in with_state(trainer).items()
    }


def set_states(trainer: Any, saved: dict[str, Any]) -> None:
    for name, callback in with_state(trainer).items():
        if name in saved and isinstance(callback, ExportableState):
            for attribute, value in saved[name].get("attributes", {}).items():
                setattr(callback, attribute, value)
        elif name in saved:
            callback.load_state_dict(saved[name])
