"""`Job` as a host of the checkpointer: its parts, in the layout of spec/loop-state.md."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

import tensorstore_fmt as tsf
from loops.data import ResumableLoader
from loops.data.passes import has_started_workers, start_workers
from loops.engine.listeners import Listeners, is_built_in
from loops.errors import SettingsChanged, notify
from loops.events import Listener
from loops.job import settings
from loops.job.attributes import Attributes, Record
from loops.job.curve import Curve
from loops.job.epoch_start import EpochStart
from loops.job.optimizers import Optimizers
from loops.job.passes import Pass
from loops.job.schedules import schedules_of
from loops.job.variables import Variables
from loops.metrics.accumulators import RunningStates
from loops.runtime import wrappers
from loops.runtime.modes import Modes, Switches
from loops.runtime.ranks import RankGroup
from loops.runtime.rng import Seed
from loops.snapshots.descriptions import Settings, describe
from loops.snapshots.fingerprints import code_of_a_loop
from loops.snapshots.host import JOB, Host, loop_part, trainer_record
from loops.snapshots.options import Snapshots
from loops.snapshots.settings import Comparison, note_end
from loops.snapshots.snapshotter import Resumed
from loops.state import parts
from loops.state.model import FrozenParameters, bare_state
from loops.state.objects import UserObjects, by_kind, has_state
from loops.state.parts import RANDOM, InPlace, OfEachRank, Part, Parts, Stored, Total
from loops.state.replicas import Buckets, ShardedGradients, set_gradients
from tensorstore_fmt.internal import (
    Growable,
    Row,
    check,
    is_dtensor,
    model_settings,
    require_loop,
    some,
)


@dataclass
class Place:
    """Where a job is. All ranks have the same."""

    unit: str
    """What the loop counts: "steps" or "epochs"."""
    count: int | None
    step: int = 0
    epoch: int = 0
    in_epoch: bool = False
    """The epoch has begun a pass, and what follows that pass has not run to its end."""
    is_stopped: bool = False
    """The script has called `stop`."""

    @property
    def done(self) -> int:
        return self.step if self.unit == "steps" else self.epoch

    @property
    def stop_reason(self) -> str | None:
        if self.in_epoch:
            return None
        is_complete = self.count is not None and self.done >= self.count
        return "stop" if self.is_stopped else self.unit if is_complete else None


class JobHost:
    """Names each part of a job, and loads a snapshot into it if that fits."""

    def __init__(
        self,
        attributes: Attributes,
        place: Place,
        options: Snapshots | None,
        config: Mapping[Any, Any],
        listeners: Sequence[Listener],
        around: Variables,
        ranks: RankGroup,
    ) -> None:
        self._attributes, self._place, self._ranks = attributes, place, ranks
        if self._of_kind(ResumableLoader):  # The script's iterators go on from its position.
            around.objects = {
                k: v for k, v in around.objects.items() if not isinstance(v, Iterator)
            }
        self._around, variables = around, around.objects
        self._options, self._config, self.variables = options, config, dict(variables)
        self._own_listeners = [one for one in listeners if not is_built_in(one)]
        self.current: Pass | None = None
        """The latest pass of this process."""
        self._stored_pass: Record | None = None
        """That of the snapshot, until a pass has taken it over."""
        self.optimizers = Optimizers()
        self.epoch_start = EpochStart(attributes, self.optimizers)
        self._packed: Record | None = None
        self._orders: dict[int, list[int]] = {}
        self._options_to_keep: list[tuple[str, int, str, Any]] | None = None
        """None until a snapshot has been compared with this start."""
        self.follow_optimizers()
        self.curve = Curve(self.optimizers.versions, lambda: place.in_epoch)
        modules = self.modules()
        tensors = (one for _, _, one, _ in self.objects().tensors())
        self.device = next((one.device for one in tensors if not one.is_cpu), torch.device("cpu"))
        seed = Seed(torch.initial_seed())
        self.listeners = Listeners(listeners, seed, ranks.rank, modules.values())
        self._switches = Switches(modules, Modes(nn.Module()))
        self._buckets = Buckets(modules.values(), ranks)
        self._frozen = self._frozen_parameters()
        self._settings: Settings = {}
        every = (*attributes.loaded.values(), *variables.values()) if options else ()
        self._schedules = schedules_of(self._of_kind(Optimizer), every, settings.trained_with)
        if options is not None:
            self._settings = settings.settings_of(
                self.objects(), attributes.values, config, self._schedules, self.device, ranks
            )
            self._settings["code"] |= code_of_a_loop(around.statement.parts, around.functions)
            self._settings["limits"] = {settings.LENGTH: describe(place.count)}

    def host(self, before_save: Callable[[str], None], after_save: Callable[..., None]) -> Host:
        def prepare(reason: str | None) -> None:
            if reason is not None:
                before_save(reason)
            self._packed = self._attributes.packed()
            self.follow_optimizers()

        return Host(
            JOB,
            self.objects,
            self._parts_to_save,
            self._load,
            before_save=prepare,
            after_save=after_save,
            requests=lambda: [
                *self._frozen.requests(),
                self._around.request(),
                self.curve.request_for_rows(),
            ],
            device=lambda: None if self.device.type == "cpu" else self.device,
            curve=self.curve,
            metadata=cache(lambda: model_settings(self.model)),
        )

    # The objects

    def _of_kind(self, kind: Any) -> dict[str, Any]:
        return {k: one for k, one in self._attributes.loaded.items() if isinstance(one, kind)}

    def modules(self) -> dict[str, nn.Module]:
        """First the one that is called `model`, or else the first with parameters."""
        found = self._of_kind(nn.Module)
        names = sorted(found, key=lambda k: (k != "model", not [*found[k].parameters()]))
        return {name: found[name] for name in names}

    @property
    def model(self) -> nn.Module:
        return next(iter(self.modules().values()), nn.Module())

    def objects(self) -> UserObjects:
        attributes, current = self._attributes, self.current and self.current.loader
        others = [v for v in attributes.loaded.values() if not isinstance(v, nn.Module | Optimizer)]
        return UserObjects(
            self.modules(),
            self._of_kind(Optimizer),
            None,
            by_kind(self._own_listeners),
            "Job(...)",
            ignored=[*attributes.held.values(), *attributes.others],
            saved=[*others, *filter(has_state, self._own_listeners)],
            loaders=[one for one in (*others, current) if isinstance(one, ResumableLoader)],
            variables=self.variables,
        )

    def follow_optimizers(self) -> None:
        self.optimizers.follow(self._of_kind(Optimizer))

    def _frozen_parameters(self) -> FrozenParameters:
        model, names = self.model, []
        if leaves_out := self._options is not None and self._options.skip_frozen:
            trained = {id(one) for one in self.optimizers.parameters() if one.requires_grad}
            names = [name for name, one in bare_state(model).items() if id(one) not in trained]
        return FrozenParameters(model, names, self._ranks, leaves_out=leaves_out)

    def note_end(self) -> None:
        settings.trained_with.update(self._of_kind(Optimizer).values())
        settings.trained_with.update(s for one in self._schedules.values() for s in one.schedulers)
        note_end(self._settings, self.objects(), self._ranks)

    def begin_pass(self, own: Pass) -> Record | None:
        """Gives the snapshot's pass, if this is the first since it was loaded."""
        stored, self._stored_pass, self.current = self._stored_pass, None, own
        return stored

    # Restoring

    def regroup(self) -> None:
        """Call this once all ranks have loaded the same snapshot."""
        self._buckets.regroup(self._orders)

    def finish(self, resumed: Resumed) -> None:
        """Complete a restore. A scheduler may be among the found state, which that sets."""
        resumed.finish()
        for schedule in self._schedules.values():
            schedule.apply()
        for loader in self._of_kind(ResumableLoader).values():
            loader._go_on_in_the_script()

    def _load(self, file: tsf.File, is_new_branch: bool) -> list[str]:
        notices = [] if self.current is not None else self._compare(file, is_new_branch)
        self._attributes.packed()
        self.follow_optimizers()
        parts.restore(self._parts(), file, self._ranks)
        self._frozen.note()
        progress = require_loop(file.lazy(), file.path, with_curves=True).progress
        self.curve.load_rows(progress.phase.curve, file.load("trainer", "losses"))
        for name, number, option, value in self._options_to_keep or ():
            self.optimizers.by_name[name].param_groups[number][option] = value
        return notices

    def _compare(self, file: tsf.File, is_new_branch: bool) -> list[str]:
        """What to tell the user of changes since the snapshot. Raises if the run may not go on."""
        assert self._options is not None
        path, now, optimizers = str(file.path), self._place, self._of_kind(Optimizer)
        stored = Place(count=now.count, **file.load("trainer", "place"))
        begun = stored.done + stored.in_epoch
        if stored.unit != now.unit or (now.count is not None and now.count < begun):
            raise SettingsChanged(
                f"{path} was made with another loop: it has begun {begun} {stored.unit}, and this "
                f"one is job.{now.unit}({now.count}). Go back to an earlier snapshot with "
                "Snapshots(resume=path), or use another directory."
            )
        old = settings.stored_settings(file, self._settings, optimizers, self._schedules)
        for schedule in self._schedules.values():
            schedule.compare(old)
        if self._options_to_keep is None:
            self._options_to_keep = settings.changed_options(old, self._settings, optimizers)
        progress, has_work = require_loop(file.lazy(), path).progress, not stored.stop_reason
        comparison = Comparison(old, self._settings, file, progress, has_work, is_new_branch, True)
        if stored.is_stopped and not has_work:
            old["limits"] = self._settings["limits"]
        notices = comparison.notices(
            self._options.allow_changes, settings.way_on(old, self._settings)
        )
        self._frozen.check(file.load("trainer", "frozen"), path)
        names = file.keys("trainer", "ranks", 0, "values", "value")
        given = (one for one in self._attributes.values if not self._attributes.is_left_out(one))
        if added := [name for name in given if name not in names]:
            notify(f"The snapshot has no {some(added)}, so they start as they were given.")
        return notices

    # The parts

    def check_that_it_can_be_saved(self) -> None:
        """Find a value that cannot be stored now, rather than hours into the run."""
        tree = parts.state_of(self._parts(), self._ranks)
        check(Part(lambda: tree))

    def _parts_to_save(self) -> Parts:
        self._frozen.find_moved()
        rows = self.curve.rows_at(self._place.step, self._ranks)
        return self._parts(self._buckets.state_dict(), rows)

    def _parts(
        self, orders: Mapping[int, list[int]] | None = None, rows: Sequence[Row] = ()
    ) -> Parts:
        place, frozen, modules, model = self._place, self._frozen, self.modules(), self.model
        optimizers, reason = self._of_kind(Optimizer), place.stop_reason
        rest = {k: one for k, one in self._attributes.loaded.items() if k not in optimizers}
        rest = {k: one for k, one in rest.items() if one is not model}
        shared = {k: one for k, one in rest.items() if isinstance(one, nn.Module | torch.Tensor)}
        sharded = ShardedGradients(modules.values(), is_open=self.optimizers.are_accumulating)
        metrics = RunningStates(modules)
        return {
            "loop": loop_part(
                place.step, place.epoch, stop_reason=reason, curve=rows, left_out=frozen.left_out()
            ),
            "model": InPlace(lambda: frozen.without_left_out(bare_state(model)), self._load_model),
            "optimizer": {
                name if len(optimizers) > 1 else "main": InPlace(
                    one.state_dict, partial(self._load_optimizer, name)
                )
                for name, one in optimizers.items()
            },
            "final": Part(lambda: None if reason is None else {}),
            "config": Part(lambda: self._config),
            "extras": {name: _in_place(one) for name, one in shared.items()},
            "trainer": {
                **trainer_record(JOB, self._settings),
                "place": Part(self._place_as_plain, vars(place).update),
                "losses": Part(self.curve.losses.copy),
                "frozen": Part(frozen.left_out),
                "moving": Part(lambda: sorted(frozen.moved), frozen.mark_moved),
                "groups": Part(self._groups),
                "switches": self._switches,
                "gradients": Part(self._gradients, self._set_gradients),
                "sharded_gradients": InPlace(
                    sharded.reduced,
                    lambda stored: sharded.set_reduced(sharded.read_reduced(stored)),
                ),
                "buckets": Part(lambda: orders or {}, self._orders.update),
                "ranks": OfEachRank(
                    {
                        "objects": {k: self._own(v) for k, v in rest.items() if k not in shared},
                        "values": InPlace(self._values, self._load_values),
                        "variables": Part(self._around.state_dict, self._around.load_state_dict),
                        "results": InPlace(
                            self._around.results,
                            lambda stored: self._around.load_results(stored.load()),
                        ),
                        "epoch_start": InPlace(
                            lambda: self.epoch_start.record if place.in_epoch else None,
                            lambda stored: self.epoch_start.load(stored.load()),
                        ),
                        "pass": InPlace(self._pass, self._load_pass),
                        "started": Part(self._with_started_workers, self._start_workers),
                        "listeners": self.listeners,
                        "torchmetrics": Total(metrics.state_dict, metrics.load_sum),
                        "syncs": self._buckets.syncs,
                        "unreduced": Part(sharded.own, sharded.set_own),
                        "random": RANDOM,
                    }
                ),
            },
        }

    def _own(self, value: Any) -> Part:
        if isinstance(value, ResumableLoader) and self._around.is_done_with(value):
            return Part(lambda: value.state_dict() | {"left": True}, value.load_state_dict)
        return _in_place(value)

    def _place_as_plain(self) -> Record:
        return {name: one for name, one in vars(self._place).items() if name != "count"}

    def _load_model(self, stored: Stored) -> None:
        if self._frozen.missing_from(stored.file):
            self._frozen.load_model(stored)
        elif self.modules():
            wrappers.reshard(self.model)
            stored.load_into(self.model)

    def _named_parameters(self) -> dict[str, torch.Tensor]:
        return {name: one for part, name, one, _ in self.objects().tensors() if part == "parameter"}

    def _groups(self) -> dict[str, list[list[str]]]:
        known = self._named_parameters()
        return {name: self.optimizers.groups(name, known) for name in self._of_kind(Optimizer)}

    def _load_optimizer(self, name: str, stored: Stored) -> None:
        self.optimizers.load(name, stored, self._named_parameters())

    def _parameters(self) -> list[torch.Tensor]:
        return [one for one in self._named_parameters().values() if not is_dtensor(one)]

    def _gradients(self) -> dict[int, torch.Tensor]:
        return self.optimizers.open_gradients(self._parameters())

    def _set_gradients(self, saved: Mapping[int, torch.Tensor]) -> None:
        set_gradients(self._parameters(), saved)

    def _values(self) -> Record:
        packed, self._packed = self._packed, None
        return packed or self._attributes.packed()

    def _load_values(self, stored: Stored) -> None:
        self._attributes.load(stored.load(), in_pass=self.current is not None)

    def _pass(self) -> Record | None:
        return self._stored_pass if self.current is None else self.current.state_dict()

    def _load_pass(self, stored: Stored) -> None:
        if self.current is None:
            self._stored_pass = stored.load()

    def _plain_loaders(self) -> dict[str, Any]:
        every = {**self.variables, **self._attributes.values}.items()
        return {k: one for k, one in every if isinstance(one, DataLoader) and not has_state(one)}

    def has_workers(self) -> bool:
        """Whether a loader has workers, which a signal to the whole job may end in a validation."""
        return any(one.num_workers for one in self._plain_loaders().values())

    def _with_started_workers(self) -> list[str]:
        """Persistent workers draw a seed only at their first start, which a resume must not add."""
        current, loaders = self.current and self.current.loader, self._plain_loaders().items()
        return [name for name, one in loaders if has_started_workers(one) and one is not current]

    def _start_workers(self, names: list[str]) -> None:
        for name, loader in self._plain_loaders().items():
            if name in names and not has_started_workers(loader):
                start_workers(loader)


def _in_place(value: Any) -> InPlace:
    """A module goes in whole, so that the format sees through its wrappers."""
    if not isinstance(value, nn.Module | torch.Tensor):
        return InPlace(value.state_dict, lambda stored: stored.load_into(Growable(value)))

    def whole() -> Any:
        if isinstance(value, nn.Module):
            wrappers.reshard(value)
        return value

    return InPlace(whole, lambda stored: stored.load_into(whole()))
