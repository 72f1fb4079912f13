"""Where the entries of Lightning's checkpoint are in a snapshot of a Lightning run."""

from collections.abc import Mapping
from typing import Any

from ..errors import Mismatch, some
from .loop_record import trainer_of
from .tree import Unreadable

LIGHTNING = "Lightning"
UNSTORED = "unstored_hyper_parameters"
"""Under it a checkpoint has the repr of each hyperparameter that was left out."""


def key_of_model(checkpoint: Mapping[str, Any]) -> str:
    """The entry that a snapshot's `model` fills. `WeightAveraging` has its average in the first."""
    return "current_model_state" if "state_dict" in checkpoint else "state_dict"


def as_checkpoint(tree: Any) -> Any:
    """Rank 0's checkpoint from a Lightning run's snapshot, lazy or loaded. Other trees stay."""
    if trainer_of(tree) != LIGHTNING:
        return tree
    record = tree["trainer"]
    if record["frozen"]:
        raise Mismatch(
            f"The snapshot leaves out the frozen parameters {some(list(record['frozen']))}, so it "
            "is not a whole checkpoint. loops.read_weights gives the others."
        )
    return {
        **record["checkpoint"],
        **record["ranks"][0]["checkpoint"],
        key_of_model(record["checkpoint"]): tree["model"],
        "optimizer_states": list(tree["optimizer"].values()),
    }


def with_unstored_marked(tree: Any) -> Any:
    """`load_from_checkpoint` would silently take the default for a missing hyperparameter."""
    if not isinstance(tree, Mapping) or not isinstance(tree.get(UNSTORED), Mapping):
        return tree
    marked = {key: value for key, value in tree.items() if key != UNSTORED}
    for key, texts in tree[UNSTORED].items():
        marked[key] = marked[key] | {
            name: Unreadable(f"it was {text:.80}; give it to load_from_checkpoint yourself")
            for name, text in texts.items()
        }
    return marked
