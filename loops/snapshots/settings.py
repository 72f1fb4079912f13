"""A start's settings beside those of the snapshot that it loads: what is applied, and what not."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

import tensorstore_fmt as tsf
from loops.errors import SettingsChanged, notify, say
from loops.runtime.device import Device, device_at
from loops.runtime.ranks import RankGroup
from loops.snapshots import identity
from loops.snapshots.descriptions import Settings, flat
from loops.snapshots.fingerprints import note_trained, weights_of
from loops.snapshots.identity import REFUSED_CHANGES, Changes, Earlier, listed
from loops.snapshots.values import HINTS, VALUES, values_of
from loops.state.objects import UserObjects
from loops.verdict.restored import unpacked
from tensorstore_fmt.internal import COMPILED, Progress, Stage, require_loop

_left_by: defaultdict[str, list[dict[str, str]]] = defaultdict(list)
"""By a run's id, the weights that its starts in this process have left in the model."""
_values_left_by: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)


def environment(model: nn.Module, device: Device, ranks: RankGroup) -> dict[str, str]:
    found = {
        "torch's version": torch.__version__,
        "numpy's version": np.__version__,
        **device.settings(),
        "the number of ranks": ranks.size,
        "the number of threads": torch.get_num_threads(),
        "the processor's instruction set": torch.backends.cpu.get_cpu_capability(),
        "torch.use_deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "torch.compile": any(COMPILED in module._modules for module in model.modules()),
    }
    return {name: str(value) for name, value in found.items()}


def trainer_settings(
    groups: Mapping[str, Mapping[str, Any]],
    model: nn.Module,
    device: torch.device,
    ranks: RankGroup,
) -> Settings:
    """Those of another library's trainer. Its `limits` decide how long the run is."""
    own = {
        group: {name: text for key, one in values.items() for name, text in flat(key, one).items()}
        for group, values in groups.items()
    }
    return own | {"environment": environment(model, device_at(device), ranks)}


def note_end(settings: Settings, objects: UserObjects, ranks: RankGroup) -> None:
    """A start that has taken steps is over. A later one may be given the same live model."""
    note_trained(objects.trained())
    if "run" in settings:
        _left_by[settings["run"]["id"]].append(weights_of(objects.modules, ranks.size))
        for group in values_of({**objects.code, **objects.modules}).values():
            _values_left_by[settings["run"]["id"]].update(group.items())


def as_at_first(old: Settings, new: Settings) -> Settings:
    """A start's values, with the first ones for those that the run has changed in live objects."""
    left = _values_left_by.get(old.get("run", {}).get("id", ""), ())
    return {
        group: {
            name: old[group][name] if (name, text) in left else text
            for name, text in new[group].items()
            if (name, text) not in left or name in old.get(group, {})
        }
        for group in (VALUES, HINTS)
        if group in new
    }


def produced_by(settings: Settings, file: tsf.File) -> Iterator[Mapping[str, str]]:
    """The digests of weights that a run has left in this process, and of those in a snapshot."""
    yield from _left_by.get(settings.get("run", {}).get("id", ""), ())
    record = "trainer" if "trainer" in file.keys() else "resume"  # noqa: SIM118 (a file is no dict)
    if "found" in file.keys(record):
        digests = unpacked(file.load(record, "found", "ranks", 0, "digests")).items()
        yield {name: f"{one:016x}" for (part, name), one in digests if part == "parameter"}


def trainer_notices(
    file: tsf.File, now: Settings, allowed: Collection[str] = (), *, is_new_branch: bool = False
) -> list[str]:
    """What has changed since a trainer's snapshot. `now` takes over what its first start knew."""
    old, progress = file.load("trainer", "settings"), require_loop(file.lazy(), file.path).progress
    found = identity.changes(old, now, of_fit=False)
    has_work = progress.stage is not Stage.FINISHED or "limits" in found
    comparison = Comparison(old, now, file, progress, has_work, is_new_branch)
    return comparison.notices([*allowed, "code"])


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The settings of a snapshot beside those of this start, which `notices` completes."""

    old: Settings
    new: Settings
    file: tsf.File
    progress: Progress
    has_work: bool
    """Whether this start will train at all."""
    is_new_branch: bool
    of_fit: bool = False
    own_data: bool = False

    def notices(
        self, allowed: Collection[str], way_on: str = identity.ANOTHER_DIRECTORY
    ) -> list[str]:
        """What keeps the resume from being exact. Raises `SettingsChanged` if it may not go on."""
        old, new, path = self.old, self.new, str(self.file.path)
        new.update(as_at_first(old, new))
        is_own = identity.is_own(old, new, produced_by(old, self.file))
        compared = new | {"weights": {}} if is_own or self.is_new_branch else new
        found = identity.changes(old, compared, of_fit=self.of_fit, own_data=self.own_data)
        run = Earlier(1, path, found, is_finished=not self.has_work)
        choice = identity.decide(
            "resume",
            [run],
            allowed=REFUSED_CHANGES if self.is_new_branch else allowed,
            how_to_start_afresh=way_on,
        )
        if choice.action == "refuse":
            raise SettingsChanged(choice.line)
        self._sort_plan_changes(found)
        if "training" in found and not self.has_work:
            reason = "That run has done all its training, so the change would have no effect."
            raise self._refusal(found, "training", reason)
        if not self.is_new_branch:
            keeps_weights = identity.STARTING_WEIGHTS not in found.get("model", {})
            new.update(identity.carried_on(old, new, keeps_weights=keeps_weights))
            self._mention(found)
        applied = [kind for kind in REFUSED_CHANGES if kind != "code"]
        notices = []
        if text := listed(found, [*applied, "order", "training", "batch", "limits"]):
            notices.append(f"Resuming with changed settings: {text}.")
        if self.has_work and (text := listed(found, ["environment"])):
            notices.append(f"The resumed run is no longer bit-exact: {text}.")
        return notices

    def _mention(self, found: Changes) -> None:
        """These may change nothing, so the steps that are repeated are still compared."""
        if "code" in found and self.has_work:
            notify(f"Resuming with changed code: {listed(found, ['code'])}.")
        if HINTS in found:
            say(f"These values differ from the run's, if they matter: {listed(found, [HINTS])}.")
        if "fresh" in found:
            notify(
                f"This start counts as the run in {self.file.path}, though "
                f"{listed(found, ['fresh'])}. If it is meant to be another, give it another seed."
            )

    def _sort_plan_changes(self, found: Changes) -> None:
        current = len(self.progress.phases) - 1
        for number in range(2):
            if (group := f"phase {number}") in found and number < current:
                raise self._refusal(
                    found, group, "That phase is over, and the next one has started."
                )
            for name, sentence in found.get(group, {}).items():
                only_length = name.endswith((" epochs", " steps", " patience"))
                kind = "limits" if only_length or number > current else "training"
                found.setdefault(kind, {})[name] = sentence

    def _refusal(self, found: Changes, kind: str, reason: str) -> SettingsChanged:
        return SettingsChanged(
            f"{self.file.path} was made with other settings: {listed(found, [kind])}. {reason} "
            + identity.ANOTHER_DIRECTORY
        )
