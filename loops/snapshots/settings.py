"""What a change to each of a run's settings means on resuming."""

import dataclasses
import re
from collections.abc import Collection
from typing import Any

from loops.errors import SettingsChanged
from loops.machine.plans import Phase
from tensorstore_fmt.internal import Progress, Stage, some

Settings = dict[str, dict[str, str]]
"""Descriptions by name, in groups that are each treated in one way."""

REFUSED_CHANGES = ("config", "model", "data", "seed", "vocabulary")
_OPTION = re.compile(r"(?:, )?\b(\w+)=(?:\([^()]*\)|[^,()]*)")


def _same_module(one: str, other: str) -> bool:
    """Equal but for options that only one names: torch 2.13 prints batch norm's bias, 2.11 not."""
    both = {*_OPTION.findall(one)} & {*_OPTION.findall(other)}
    shared = {
        _OPTION.sub(lambda found: found[0] * (found[1] in both), text) for text in (one, other)
    }
    return len(shared) == 1


def _differences(old: Settings, new: Settings, group: str) -> list[tuple[str, str]]:
    """Each changed setting's name, and a sentence about it."""
    before, now = old.get(group, {}), new.get(group, {})
    return [
        (name, f"{name} was {before.get(name, 'absent')} and is {now.get(name, 'absent')}")
        for name in {**before, **now}
        if before.get(name) != now.get(name)
    ]


def _listed(changes: list[tuple[str, str]]) -> str:
    return some([sentence for _, sentence in changes], 6, "; ")


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The settings of a snapshot at `path`, beside those of this start."""

    old: Settings
    new: Settings
    defaults: Settings
    """What a setting is taken to have been if the snapshot is older than it."""
    path: str
    progress: Progress
    has_work: bool
    """Whether this start will train at all."""
    allowed: Collection[str]
    own_data: bool
    """Each rank has its own data, whose length depends on how many ranks there are."""

    def notices(self) -> list[str]:
        """What to tell the user. Raises `SettingsChanged` if the run may not go on."""
        if changes := self._of("optimizer"):
            raise self._refusal(changes, "Its optimizer state does not fit this run.")
        applied: list[tuple[str, str]] = []
        for group in REFUSED_CHANGES:
            changes = self._of(group)
            if changes and group not in self.allowed:
                advice = f"To go on from it all the same, give Snapshots allow_changes=[{group!r}]."
                raise self._refusal(changes, _CAUSES.get(group, "") + advice)
            applied += changes
        limits, training = self._of("limits"), self._of("training")
        self._sort_plan_changes(limits, training)
        if training and not self.has_work:
            raise self._refusal(
                training, "That run has done all its training, so the change would have no effect."
            )
        notices = []
        if applied := applied + training + limits:
            notices.append(f"Resuming with changed settings: {_listed(applied)}.")
        if self.has_work and (changes := self._of("environment")):
            notices.append(f"The resumed run is no longer bit-exact: {_listed(changes)}.")
        return notices

    def _of(self, group: str) -> list[tuple[str, str]]:
        defaults = self.defaults.get(group, {}) if group in self.old else {}
        changes = _differences({group: defaults | self.old.get(group, {})}, self.new, group)
        environment = dict(_differences(self.old, self.new, "environment"))
        if group == "data" and self.own_data and "the number of ranks" in environment:
            return []
        if group == "model" and "torch's version" in environment:
            before, now = self.old.get(group, {}), self.new.get(group, {})
            return [c for c in changes if not _same_module(before.get(c[0], ""), now.get(c[0], ""))]
        if group in ("training", "environment"):
            # A new release of torch may give an optimizer a new option.
            both = self.old.get(group, {}).keys() & self.new.get(group, {}).keys()
            return [change for change in changes if change[0] in both]
        return changes

    def _sort_plan_changes(self, limits: list[Any], training: list[Any]) -> None:
        current = len(self.progress.phases) - 1
        for number in range(2):
            changes = self._of(f"phase {number}")
            if changes and number < current:
                raise self._refusal(changes, "That phase is over, and the next one has started.")
            for change in changes:
                only_length = change[0].endswith((" epochs", " steps", " patience"))
                (limits if only_length or number > current else training).append(change)

    def _refusal(self, changes: list[tuple[str, str]], reason: str) -> SettingsChanged:
        return SettingsChanged(
            f"{self.path} was made with other settings: {_listed(changes)}. {reason} "
            "For a new run, use another directory."
        )


_CAUSES = {
    "data": "A random split changes with each start unless loops.seed_everything comes before it. "
}


def check_plan(phases: tuple[Phase, ...], progress: Progress, path: str) -> None:
    """Refuse a plan that does not contain what the run has done already."""
    done = [phase.kind for phase in progress.phases]
    planned = [phase.kind for phase in phases]
    problem = None
    if planned[: len(done)] != done:
        problem = f"it has run the phases {done}, and this plan has {planned}"
    elif progress.phases:
        position = progress.before_ending or progress
        plan, phase = phases[len(done) - 1], position.phase
        begun = phase.epoch + (position.stage is not Stage.BETWEEN_EPOCHS)
        if plan.epochs is not None and plan.epochs < begun:
            problem = f"it has begun {begun} epochs, and this plan has {plan.epochs}"
        elif plan.steps is not None and plan.steps < phase.step:
            problem = f"it has trained for {phase.step} steps, and this plan has {plan.steps}"
    if problem:
        raise SettingsChanged(
            f"{path} was made with another plan: {problem}. Go back to an earlier snapshot with "
            "Snapshots(resume=path), or use another directory."
        )
