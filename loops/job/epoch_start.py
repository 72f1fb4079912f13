"""What an epoch's first lines began with, so that a resume inside the epoch can run them again."""

from typing import Any

from loops.job.attributes import Attributes, Record
from loops.job.optimizers import Optimizers
from loops.runtime.rng import RandomState


class EpochStart:
    """The generators, the small attributes and the number of parameter groups at that time."""

    def __init__(self, attributes: Attributes, optimizers: Optimizers) -> None:
        self._attributes, self._optimizers = attributes, optimizers.by_name
        self.record: Record = {}
        self._values: dict[str, Any] = {}
        """The live attributes, until the epoch's pass begins."""

    def note(self, *, with_values: bool) -> None:
        self.record = {
            "random": RandomState().state_dict(),
            "values": self._attributes.copies({}) if with_values else [],
            "assigned": [],
            "groups": {name: len(one.param_groups) for name, one in self._optimizers.items()},
        }
        self._values = dict(self._attributes.values)

    def go_back(self) -> None:
        """Set what the first lines may use or change, so that they do as they did."""
        for record in self.record["values"]:
            self._attributes.load(record)
        for name, count in self.record["groups"].items():
            del self._optimizers[name].param_groups[count:]
        RandomState().load_state_dict(self.record["random"])

    def begin_pass(self, *, is_resumed: bool) -> None:
        """The data may be what the first lines have made with the weights of that time."""
        self._attributes.note_pass()
        if is_resumed:
            for record in self.record["assigned"]:
                self._attributes.load(record, in_pass=True)
        else:
            self.record["assigned"] = self._attributes.copies(self._values)
        self._values = {}

    def load(self, record: Record | None) -> None:
        self.record = record or {}
