"""`fit` as a host of the checkpointer: its parts, in the layout of spec/loop-state.md."""

from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch

import tensorstore_fmt as tsf
from loops import events
from loops.engine.loss import Sums
from loops.engine.settings import EMA_WARMUP, check_plan, defaults_of, settings_of
from loops.engine.stages import VALIDATING, Stages
from loops.errors import SettingsChanged, diverged, notify
from loops.machine.plans import Simple
from loops.machine.transitions import Resumed as Restored
from loops.machine.transitions import advance
from loops.runtime.readback import Request, reading_ahead, request_for_numbers
from loops.snapshots.descriptions import Settings
from loops.snapshots.host import LABEL, Host
from loops.snapshots.settings import Comparison, note_end
from loops.snapshots.snapshotter import Resumed
from loops.state import parts
from loops.state.finite import FiniteGuard
from loops.state.parts import RANDOM, InPlace, OfEachRank, Part, Parts, Stored, Total
from loops.state.replicas import Buckets
from tensorstore_fmt.internal import Progress, Stage, check, model_settings, require_loop


def _validation_differs(old: Settings, new: Settings) -> bool:
    """A name that only one side has is of another release, unless the other has no validation."""
    before, now = (
        {
            name: text
            for name, text in (side["data"] | side.get("samples", {})).items()
            if name.startswith("validation") and "'s order" not in name
        }
        for side in (old, new)
    )
    return bool(before) != bool(now) or any(
        now.get(name, one) != one for name, one in before.items()
    )


class FitHost:
    """Names each part of a run, and loads a snapshot into it if that fits."""

    def __init__(self, stages: Stages) -> None:
        self._stages, self._state = stages, stages.state
        state = self._state
        self._settings = state.ranks.broadcast(settings_of(state)) if state.options else {}
        self._columns: dict[int, Any] = {}
        self._buckets = Buckets([state.model, *state.extras.modules()], state.distinct_ranks)
        self._guard = FiniteGuard()
        self._orders: dict[int, list[int]] = {}
        self._extras_given: dict[str, str] = {}
        self._own_buffers: dict[str, torch.Tensor] = {}
        """Those of a snapshot in which this rank differs from the stored model."""
        self.has_other_validation = False
        """The snapshot that was loaded last was validated on other data."""
        listeners = state.listeners
        acts, self.has_hooks = state.ranks.max(not listeners.only_observe, listeners.run_users_code)
        self.only_observers = not acts

    def host(self) -> Host:
        return Host(
            None,
            lambda: self._state.objects,
            self._parts_to_save,
            self._load,
            seed=lambda: self._state.seed.value,
            metadata=cache(lambda: model_settings(self._state.arguments.model)),
            ranks_alike=self._state.ranks_alike,
            curve=self._state.curve,
            before_save=self._before_save,
            after_save=partial(self._stages.emit, events.SnapshotEnded),
            requests=self._requests,
            device=lambda: self._state.device.where,
        )

    def check_that_it_can_be_saved(self) -> None:
        """Find a value that cannot be stored now, rather than hours into the run."""
        state = self._state
        for phase in reversed(state.rules.phases):
            state.rates.start_phase(phase)
            check({"resume": {"schedule": state.rates.state_dict()}})
        state.optimizers.reset_hyperparameters()
        tree = parts.state_of(self._parts(state.progress), state.ranks)
        check(Part(lambda: tree))

    def note_init(self) -> None:
        """A resumed run does not call init, so it would lack what that did to frozen parameters."""
        frozen = self._state.weights.frozen
        if frozen.left_out() and (moved := frozen.find_moved()):
            raise ValueError(
                f"The frozen parameter {moved[0]} has changed during the run, so a snapshot cannot "
                "leave it out. Set it before calling fit rather than in init=, or turn skip_frozen "
                "off."
            )
        frozen.note()

    def a_plain_step_follows(self) -> bool:
        """Whether the next change to the weights will be an optimizer's update."""
        state, progress = self._state, self._state.progress
        if state.arguments.step or state.optimizers.with_modes or not self.only_observers:
            return False
        is_training = progress.stage is Stage.TRAINING and not state.rules.ending(progress)
        return is_training and not state.batches.at_end()

    def note_start(self) -> None:
        if self._state.options is not None:
            self._guard = FiniteGuard(self._state.weights.trained_floats())

    def note_end(self) -> None:
        note_end(self._settings, self._state.objects, self._state.ranks)

    def bad_parameters(self) -> list[str]:
        return self._guard.offenders(self._state.weights.trained_floats())

    def _guards_requests(self) -> list[Request]:
        state = self._state
        return [state.step.check.request(), self._guard.request(state.weights.trained_floats())]

    def _requests(self) -> list[Request]:
        state = self._state
        sums = [state.epoch_sums, *state.epoch_logs._sums.values(), *state.row_logs._sums.values()]
        guards = self._guards_requests() if self.only_observers else []
        frozen = state.weights.frozen.requests()
        return [*guards, *frozen, request_for_numbers(one.loss for one in sums)]

    def _before_save(self, reason: str | None) -> None:
        """A finite loss can have NaN gradients, which show in the loss only a step later."""
        state = self._state
        # A listener may yet change the state, so then nothing of that is read ahead of it.
        with nullcontext() if self.only_observers else reading_ahead(self._guards_requests):
            state.step.check.read_flag()
            bad = self.bad_parameters()
        if state.ranks.max(len(bad))[0]:
            which = f"The parameter {bad[0]}" if bad else "A parameter on another rank"
            step = state.progress.step
            raise diverged(f"{which} is not finite after step {step}.", step)
        if reason is not None:
            self._stages.emit(events.SnapshotStarted, reason)

    # Restoring

    def go_on(self, resumed: Resumed | None) -> Resumed | None:
        """Finish a restore, now that all ranks have loaded the same snapshot."""
        if resumed is not None:
            self._buckets.regroup(self._orders)
            resumed.finish()
        return resumed

    def _load(self, file: tsf.File, is_new_branch: bool) -> list[str]:
        """Set the whole run from a snapshot, whatever state an error has left it in."""
        state, stages = self._state, self._stages
        progress = require_loop(file.lazy(), file.path, with_curves=True).progress
        notices = self._compare(file, progress, is_new_branch)
        stages.leave_stage()
        same_ranks = len(file.keys("resume", "ranks")) == state.distinct_ranks.size
        self._orders = file.lazy("resume").get("buckets", {})
        if same_ranks and progress.step and self._buckets.lacks_an_order(self._orders):
            self._warm_up_ddp(progress)
        self._own_buffers, self._extras_given = {}, {}
        parts.restore(self._parts(progress, restoring=True), file, state.ranks)
        state.extras.compare_given(self._extras_given)
        state.weights.frozen.note()
        state.progress = progress
        state.step.check.forget()
        stages.advance(Restored())
        stages.enter_stage()
        if same_ranks and self._own_buffers and state.progress.stage is progress.stage:
            state.weights.load(self._own_buffers)
        self._own_buffers = {}
        return notices

    def _compare(self, file: tsf.File, progress: Progress, is_new_branch: bool) -> list[str]:
        """What to tell the user of changes since the snapshot. Raises if the run may not go on."""
        state, path = self._state, str(file.path)
        assert state.options is not None
        if "resume" not in file.keys():  # noqa: SIM118 (a file is no dict)
            raise SettingsChanged(
                f"{path} was imported from another program, and holds no exact position. Load its "
                "weights in init= with loops.read_weights, and use another directory."
            )
        check_plan(state.rules.phases, progress, path)
        after, _ = advance(state.rules, progress, Restored())
        ending = after.before_ending is not None and not state.rules.another_phase_follows(after)
        settings = file.load("resume", "settings")
        self._adopt_seeds(settings["seed"], file.lazy("resume", "ranks", 0))
        self._adopt_ema_warmup(settings["phase 0"])
        # What a snapshot is older than is taken to have been the default.
        settings |= {g: one | settings[g] for g, one in defaults_of(state).items() if g in settings}
        own_data = not state.batches.loader.shared
        self.has_other_validation = _validation_differs(settings, self._settings)
        notices = Comparison(
            settings, self._settings, file, progress, not ending, is_new_branch, True, own_data
        ).notices(state.options.allow_changes)
        state.weights.frozen.check(file.load("resume", "frozen"), path)
        if progress.stage in VALIDATING and state.validation is None:
            raise SettingsChanged("The snapshot is from a validation, and this run has none.")
        recorded = file.lazy("resume").get("skipped", ())
        return notices + state.skips.resume(recorded, progress.step)

    def _adopt_seeds(self, stored: dict[str, str], of_a_rank: dict[str, Any]) -> None:
        """A seed that the script does not give is the snapshot's. A position has the data's."""
        state, own = self._state, self._settings["seed"]
        if state.arguments.seed is None:
            state.seed.value, own["seed"] = int(stored["seed"]), stored["seed"]
        if state.batches.loader._sources.given_seed is None:
            own["data seed"] = stored["data seed"]
        if state.validation is not None and "validation_seeds" not in of_a_rank:
            # Release 1.1 and earlier gave a loader the run's seed, or 0 if the script had made it.
            loader = state.validation.batches.loader
            seed = 0 if loader is state.arguments.validation else state.seed.value
            loader._adopt_seeds({"seed": seed, "shared": loader.shared, "ranks": state.ranks.size})

    def _adopt_ema_warmup(self, stored: dict[str, str]) -> None:
        """Release 1.1 and earlier had no warm-up."""
        plan, own = self._state.rules.phases[0], self._settings["phase 0"]
        if isinstance(plan, Simple):
            had = stored.setdefault(EMA_WARMUP, "False")
            if plan.ema_warmup is None:
                self._state.ema_warms_up, own[EMA_WARMUP] = had == "True", had

    def _warm_up_ddp(self, progress: Progress) -> None:
        """Have DDP find its order in a step whose results the restore is about to overwrite.

        Snapshots of releases 1.0 and 1.1 lack that order, and a static graph cannot be given it.
        """
        state = self._state
        if progress.stage is Stage.FINISHED and not state.rules.reopens(progress):
            return
        if state.batches.one_shot:
            notify("With data that can be read only once, DDP on three ranks or more is not exact.")
            return
        state.batches.start_pass(0)
        if (batches := state.batches.take(1)) is not None:
            self._stages.run_step(batches, 0, 0)

    # The parts

    def _parts_to_save(self) -> Parts:
        self._state.optimizers.check_groups()
        self._state.weights.check_structure()
        self._state.weights.track_moving()
        return self._parts(self._state.progress)

    def _parts(self, progress: Progress, *, restoring: bool = False) -> Parts:
        state, weights, frozen = self._state, self._state.weights, self._state.weights.frozen
        orders = {} if restoring else self._buckets.state_dict()
        copies = {
            which: InPlace(partial(weights.copies.get, which), partial(weights.load_copy, which))
            for which in weights.copies
        }
        return {
            "loop": Part(lambda: state.record(frozen.left_out()).to_plain(self._columns)),
            "model": InPlace(
                lambda: frozen.without_left_out(weights.training()), frozen.load_model
            ),
            "optimizer": InPlace(state.optimizers.state_dict, state.optimizers.load_state_dict),
            **{which: copies[which] for which in ("best", "average", "ema", "final")},
            "config": Part(lambda: state.config),
            "extras": InPlace(self._extras, self._load_extras),
            "resume": {
                "settings": Part(lambda: self._settings),
                "schedule": Part(state.rates.state_dict, partial(self._load_schedule, progress)),
                "scaler": state.step.scaler,
                "sums": Part(self._sums, self._load_sums),
                "trained": Part(lambda: list(weights.trained), weights.mark_trained),
                "frozen": Part(frozen.left_out),
                "moving": Part(lambda: sorted(frozen.moved), frozen.mark_moved),
                "switches": state.switches,
                "skipped": Part(state.skips.state_dict),
                "extras_given": Part(lambda: state.extras.first_given, self._extras_given.update),
                "check": LABEL,
                "best_before_ending": copies["best_before_ending"],
                "ranks": OfEachRank(self._own_parts(progress, restoring), alike=state.ranks_alike),
                **({"buckets": Part(lambda: orders)} if orders else {}),
            },
        }

    def _own_parts(self, progress: Progress, restoring: bool) -> Parts:
        state, batches = self._state, self._state.batches
        own: dict[str, Any] = {} if state.ranks_alike else {"random": RANDOM}
        own |= {
            "data": batches,
            "data_before_norm_pass": Part(
                lambda: batches.bookmark, partial(setattr, batches, "bookmark")
            ),
            "metrics": Total(state.metrics.state_dict, state.metrics._load_sum),
            "logs": {
                "epoch": Total(state.epoch_logs.state_dict, state.epoch_logs.load_sum),
                "row": Total(state.row_logs.state_dict, state.row_logs.load_sum),
            },
            "norms": Total(lambda: state.batch_norm.sums, state.batch_norm.load_sums),
            "listeners": state.listeners,
            "torchmetrics": Total(state.running_states.state_dict, state.running_states.load_sum),
        }
        if (validation := state.validation) is not None:
            loader = validation.batches.loader
            own["validation_seeds"] = Part(loader._sources.state_dict, loader._adopt_seeds)
        begins_again = restoring and self.has_other_validation
        if validation is not None and progress.stage in VALIDATING and not begins_again:
            sums = Total(validation.sums.read, validation.load_sums)
            logs = Total(validation.logs.state_dict, validation.logs.load_sum)
            own["validation"] = {"data": validation.batches, "sums": sums, "logs": logs}
        if restoring or state.weights.swapped:
            buffers = dict if progress.stage is Stage.FINISHED else state.weights.buffers
            own["buffers"] = Part(buffers, self._own_buffers.update)
        if state.distinct_ranks.distributed:
            own["extras"] = InPlace(
                partial(state.extras.state_dict, replicated=False), state.extras.load_state_dict
            )
        return own

    def _extras(self) -> dict[str, Any]:
        extras, ranks = self._state.extras, self._state.ranks
        found = extras.state_dict(replicated=False)
        if ranks.max(len(found))[0]:
            if self._state.ranks_alike:
                extras.report_differences(found, ranks)
            found = parts.of_rank0(found, ranks)
        found |= extras.state_dict(replicated=True)
        return {name: found[name] for name in (*extras.values, *found) if name in found}

    def _load_extras(self, stored: Stored) -> None:
        extras, names = self._state.extras, stored.names()
        if added := [name for name in extras.values if name not in names]:
            notify(f"The snapshot has no extras {added}, so they start as they were given.")
        has_own = self._state.distinct_ranks.distributed
        of_a_rank = stored.file.lazy("resume", "ranks", 0) if has_own else {}
        extras.load_state_dict(stored, skip=of_a_rank.get("extras", ()))

    def _load_schedule(self, progress: Progress, record: dict[str, Any]) -> None:
        if progress.phases:
            phase = self._state.rules.phase(progress)
            self._state.rates.resume(record, phase, progress)

    def _sums(self) -> list[tuple[float, float]]:
        return [self._state.epoch_sums.read(), self._state.sums_at_last_row.read()]

    def _load_sums(self, pairs: list[tuple[float, float]]) -> None:
        self._state.epoch_sums, self._state.sums_at_last_row = (Sums(*pair) for pair in pairs)
