"""A run's state as the named parts of a snapshot, in the layout of spec/loop-state.md."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

import tensorstore_fmt as tsf
from loops.engine.loss import Sums
from loops.engine.optimizers import optimizer_state
from loops.engine.settings import defaults_of, settings_of
from loops.engine.state import TrainingState
from loops.engine.weights import Fingerprints
from loops.errors import SettingsChanged, notify
from loops.machine.transitions import Resumed, advance
from loops.runtime.rng import RandomState, seed_from
from loops.snapshots import parts
from loops.snapshots.parts import InPlace, OfEachRank, Part, Parts, Stored, Total
from loops.snapshots.reading import read_record
from loops.snapshots.settings import REFUSED_CHANGES, Comparison, check_plan
from loops.snapshots.snapshotter import Snapshots
from tensorstore_fmt.internal import GrowingList, PartialModule, Progress, Stage, adapt, check, some

_VALIDATING = (Stage.VALIDATING, Stage.VALIDATING_EMA)


class SnapshotState:
    """Names each part of a run for the snapshotter, and judges whether a snapshot fits the run."""

    def __init__(self, state: TrainingState, options: Snapshots) -> None:
        self._state, self._options = state, options
        self._settings = state.ranks.broadcast(settings_of(state))
        self._fingerprints = Fingerprints()
        self._curves = [GrowingList(vars, adapt) for _ in state.rules.phases]
        self._reported: set[str] = set()

    def left_out(self, *, afresh: bool = False) -> dict[str, str]:
        """The fingerprints of the parameters that snapshots leave out, which must not change."""
        frozen = self._state.weights.frozen() if self._options.skip_frozen else {}
        return self._fingerprints.of(frozen, afresh=afresh)

    def parts(self) -> Parts:
        """The parts to save. All ranks must save them together."""
        self._state.weights.check_structure()
        self._state.weights.track_moving()
        return _Layout(self._state, self._settings, self.left_out(), self._curves, None).parts()

    def overlappable_tensors(self, left_alone: Mapping[int, Any]) -> list[torch.Tensor]:
        """Those of the parts' tensors that only an update changes."""
        state = self._state
        parameters = [one for one in state.weights.updated() if id(one) in left_alone]
        values: list[Any] = [*parameters]
        for overlay in filter(None, state.weights.copies.values()) if parameters else ():
            values += overlay.values()
        values += optimizer_state(state.optimizers.by_name.values(), parameters)
        return list({id(value): value for value in values if torch.is_tensor(value)}.values())

    def report_replicas(self, differing: Iterable[tuple[Any, ...]]) -> None:
        """Buffers may differ among the ranks. Parameters that are trained together should not."""
        names = {path[1] for path in differing if path[0] == "model"} - self._reported
        self._reported |= names
        if trained := [name for name in self._state.weights.trained if name in names]:
            notify(
                f"The ranks hold different values of trained parameters: {some(trained)}. Each "
                "rank's are saved, so a resume is exact. Unless the forward pass changes them on "
                "purpose, their gradients are not exchanged, or a device is failing."
            )

    def rehearse(self) -> None:
        """Try a snapshot without writing it, now that the optimizers have their state."""
        check(parts.state_of(self.parts(), self._state.ranks), compress=self._options.compress)

    def check_that_it_can_be_saved(self) -> None:
        """Find a value that cannot be stored now, rather than hours into the run."""
        state = self._state
        self.left_out()
        for phase in reversed(state.rules.phases):
            state.rates.start_phase(phase)
            check({"resume": {"schedule": state.rates.state_dict()}})
        state.optimizers.reset_hyperparameters()
        state.weights.note_frozen()
        check(parts.state_of(self.parts(), state.ranks))

    def compare(self, file: tsf.File) -> tuple[Progress, list[str]]:
        """The snapshot's progress, and what to tell the user. Raises if the run may not go on."""
        state, path, progress = self._state, str(file.path), read_record(file).progress
        if "resume" not in file.keys():  # noqa: SIM118 (a file is no dict)
            raise SettingsChanged(
                f"{path} was imported from another program, and holds no exact position. Load its "
                "weights in init= with loops.read_weights, and use another directory."
            )
        check_plan(state.rules.phases, progress, path)
        after, _ = advance(state.rules, progress, Resumed())
        branching = state.snapshotter is not None and state.snapshotter.is_branching
        ending = after.before_ending is not None and not state.rules.another_phase_follows(after)
        notices = Comparison(
            file.load("resume", "settings"),
            self._settings,
            defaults_of(state),
            path,
            progress,
            has_work=not ending,
            allowed=REFUSED_CHANGES if branching else self._options.allow_changes,
            own_data=not state.batches.loader.shared,
        ).notices()
        self._fingerprints.check(file.load("resume", "frozen"), state.weights.parameters, path)
        if progress.stage in _VALIDATING and state.validation is None:
            raise SettingsChanged("The snapshot is from a validation, and this run has none.")
        recorded = file.lazy("resume").get("skipped", ())
        return progress, notices + state.skips.resume(recorded, progress.step)

    def restore(self, file: tsf.File, progress: Progress) -> dict[str, torch.Tensor]:
        """Load every part. Gives the buffers in which this rank differs from the stored model.

        No rank waits for another here, since one may meet damage and leave.
        """
        state, rank = self._state, self._state.distinct_ranks.rank
        layout = _Layout(state, self._settings, file.load("resume", "frozen"), (), progress)
        assert state.snapshotter is not None
        state.snapshotter.check.load_state_dict(None)
        parts.restore(layout.parts(), file, state.ranks)
        state.extras.compare_given(layout.extras_given)
        state.weights.note_frozen()
        state.progress = progress
        state.step.check.forget()
        if is_from_these_ranks(file, state):
            return layout.own_buffers
        if rank:
            seed_from(state.arguments.seed, "training", rank, progress.step)
        return {}


def is_from_these_ranks(file: tsf.File, state: TrainingState) -> bool:
    return len(file.keys("resume", "ranks")) == state.distinct_ranks.size


class _Layout:
    """The parts of one snapshot, which is being saved or restored."""

    def __init__(
        self,
        state: TrainingState,
        settings: Any,
        frozen: dict[str, str],
        curves: Sequence[GrowingList],
        restored: Progress | None,
    ) -> None:
        self._curves = curves
        self.extras_given: dict[str, str] = {}
        self._state, self._settings, self._frozen = state, settings, frozen
        self._restoring, self._progress = restored is not None, restored or state.progress
        self.own_buffers: dict[str, torch.Tensor] = {}

    def parts(self) -> Parts:
        state, weights = self._state, self._state.weights
        copies = {
            which: InPlace(partial(weights.copies.get, which), partial(weights.load_copy, which))
            for which in weights.copies
        }
        return {
            "loop": Part(lambda: state.record(self._frozen).to_plain(self._curves)),
            "model": InPlace(self._model, self._load_model),
            "optimizer": InPlace(state.optimizers.state_dict, state.optimizers.load_state_dict),
            **{which: copies[which] for which in ("best", "average", "ema", "final")},
            "config": Part(lambda: state.config),
            "extras": InPlace(self._extras, self._load_extras),
            "resume": {
                "settings": Part(lambda: self._settings),
                "schedule": Part(state.rates.state_dict, self._load_schedule),
                "scaler": state.step.scaler,
                "sums": Part(self._sums, self._load_sums),
                "trained": Part(lambda: list(weights.trained), weights.mark_trained),
                "frozen": Part(lambda: self._frozen),
                "moving": Part(lambda: sorted(weights.moving), weights.moving.update),
                "switches": state.switches,
                "skipped": Part(state.skips.state_dict),
                "extras_given": Part(lambda: state.extras.first_given, self.extras_given.update),
                "check": state.snapshotter and state.snapshotter.check,
                "best_before_ending": copies["best_before_ending"],
                "ranks": OfEachRank(self._own_parts(), alike=state.takes_turns),
            },
        }

    def _own_parts(self) -> Parts:
        state, batches = self._state, self._state.batches
        own: dict[str, Any] = {} if state.takes_turns else {"random": RandomState()}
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
        if (validation := state.validation) is not None and self._progress.stage in _VALIDATING:
            sums = Total(validation.sums.read, validation.load_sums)
            logs = Total(validation.logs.state_dict, validation.logs.load_sum)
            own["validation"] = {"data": validation.batches, "sums": sums, "logs": logs}
        if self._restoring or state.weights.swapped:
            own["buffers"] = Part(self._buffers, self.own_buffers.update)
        if state.distinct_ranks.distributed:
            own["extras"] = InPlace(
                partial(state.extras.state_dict, replicated=False), state.extras.load_state_dict
            )
        return own

    def _model(self) -> dict[str, Any]:
        model = self._state.weights.training()
        for name in self._frozen:
            del model[name]
        return model

    def _buffers(self) -> dict[str, torch.Tensor]:
        return {} if self._progress.stage is Stage.FINISHED else self._state.weights.buffers()

    def _load_model(self, stored: Stored) -> None:
        left_out = [self._state.weights.parameters[name] for name in self._frozen]
        stored.load_into(PartialModule(self._state.arguments.model, left_out))

    def _extras(self) -> dict[str, Any]:
        extras, ranks = self._state.extras, self._state.ranks
        found = extras.state_dict(replicated=False)
        if ranks.max(len(found))[0]:
            if self._state.takes_turns:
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

    def _load_schedule(self, record: dict[str, Any]) -> None:
        if self._progress.phases:
            phase = self._state.rules.phase(self._progress)
            self._state.rates.resume(record, phase, self._progress)

    def _sums(self) -> list[tuple[float, float]]:
        return [self._state.epoch_sums.read(), self._state.sums_at_last_row.read()]

    def _load_sums(self, pairs: list[tuple[float, float]]) -> None:
        self._state.epoch_sums, self._state.sums_at_last_row = (Sums(*pair) for pair in pairs)
