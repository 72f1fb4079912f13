"""Saving a host's state in a directory and restoring it, with the guards that every run has."""

import errno
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

import tensorstore_fmt as tsf
from loops.errors import SettingsChanged, notify, say
from loops.runtime import wrappers
from loops.runtime.device import device_at
from loops.runtime.digests import request_for
from loops.runtime.ranks import RankGroup
from loops.runtime.readback import Request, reading_ahead
from loops.runtime.rng import RandomState, seed_from
from loops.snapshots.host import JOB, Host
from loops.snapshots.identity import Choice
from loops.snapshots.options import RESUMES, Snapshots, used_directory
from loops.snapshots.reports import Reports
from loops.state.finite import FiniteGuard, floats_in
from loops.state.found import FoundState, shared_among
from loops.state.model import bare_state
from loops.state.objects import UserObjects
from loops.state.optimizer_objects import register_optimizer_objects
from loops.state.parts import OfEachRank, Part, state_of
from loops.verdict.restored import Restored, of_state, packed, state_in, unpacked
from loops.verdict.self_check import SelfCheck
from tensorstore_fmt.internal import (
    LoopRecord,
    RunDirectory,
    Stage,
    check,
    load_with_classes,
    rank_coordinator,
    require_loop,
    some,
    trainer_of,
)

if TYPE_CHECKING:
    from loops.integrations.stock_files import StockFiles


@dataclass(frozen=True)
class Resumed:
    """A snapshot that a host has loaded."""

    path: str
    step: int
    notices: list[str]
    label: str | None
    is_finite: bool
    finish: Callable[[], None]
    """Sets the found state and the generators. The host calls it after the start hooks."""
    unsaved: Sequence[str] = ()
    """These paths include what training had changed, and no record of found state has."""


class Snapshotter:
    """Takes a host's snapshots, and holds their directory between `open` and `close`.

    It decides nothing about when to save. All ranks make every call.
    """

    options: Snapshots
    ranks: RankGroup
    directory: RunDirectory

    def __init__(self, host: Host) -> None:
        self.host = host
        self.check = SelfCheck(host.objects, ranks_alike=host.ranks_alike)
        self.found = FoundState()
        self.is_new_branch = False
        """The run was restored from `start_from`, and has no snapshot of its own yet."""
        self.had_finished = False
        """The snapshot that was loaded is of a finished run."""
        self.choice: Choice | None = None
        """Why this start has the run that it has, where the directory may hold several."""
        self.stock_files: StockFiles | None = None
        """The trainer's own save, which the next snapshot commits."""
        self._guard, self._keeps_guard = FiniteGuard(), False
        self._renew_dropout: Callable[[], None] | None = None
        self._finite_in: RunDirectory | None = None
        """An earlier directory of this run, whose last snapshot was finite."""
        self._overlaps, self._reports = True, Reports()
        self._refusal: OSError | None = None

    def open(
        self,
        options: Snapshots,
        ranks: RankGroup,
        *,
        readonly: bool = False,
        counts_best: bool = False,
        group: Any = None,
    ) -> None:
        """Take a directory, in place of any earlier one. `group` is one that nothing else uses."""
        directory = RunDirectory(
            options.directory,
            options.keep_last,
            options.keep_every_hours,
            options.compress,
            options.incremental,
            readonly,
            background=options.background,
            counts_best=counts_best,
            coordinator=rank_coordinator(group) if ranks.distributed else None,
        )
        self._counts_best = counts_best
        if hasattr(self, "directory"):
            directory.take_memory_of(self.directory)
            self._finite_in = self._finite_in if self.directory.not_finite else self.directory
        self.options, self.ranks, self.directory = options, ranks, directory
        self.found.leave_out = options.leave_out
        self.check.attach(directory, ranks)

    def open_if_only_to_read(self, options: Snapshots, ranks: RankGroup) -> None:
        """A finished run needs no right to write. `require_writable` raises what was put off."""
        try:
            self.open(options, ranks)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            try:
                self.open(options, ranks, readonly=True)
            except OSError:
                raise error from None
            self._refusal = error

    def require_writable(self) -> None:
        if self._refusal is not None:
            raise self._refusal

    def reopen(self) -> None:
        """Another run's files are in the directory now."""
        self.directory.close()
        del self.directory
        self.open(self.options, self.ranks, counts_best=self._counts_best)

    def close(self) -> None:
        self.directory.close()
        self.check.report_errors()
        self.report()

    # Steps

    def note_start(self) -> None:
        """Look at the models before the first step. What is not finite now is so on purpose."""
        modules = self.host.objects().modules
        for model in modules.values():
            device = device_at(next(model.parameters(), torch.zeros(())).device)
            if device.hides_dropout_state(model):
                self._renew_dropout = device.renew_dropout_state
        if not self._keeps_guard:
            self._guard = FiniteGuard(_weights(modules))

    def watch(self) -> None:
        """The start hooks have run. What changes in the run's objects from here on is state."""
        self.found.watch(self._objects())

    def _objects(self) -> UserObjects:
        objects = self.host.objects()
        for loader in objects.loaders:
            loader._leave_out(list(self.found.leave_out))
        return objects

    def after_forward(self, loss: Any) -> None:
        """Another library's loop has made a forward pass."""
        self.check.add_loss(loss)
        if self._renew_dropout is not None:
            self._renew_dropout()

    # Restoring

    def resume(self) -> Resumed | None:
        """Load the snapshot that the options ask for, if there is one."""
        resume, start, directory = self.options.resume, self.options.start_from, self.directory
        if resume == "never" and directory.steps():
            raise used_directory(directory.name)
        if start is not None and not directory.has_started_from(start):
            self.is_new_branch = True
            return self.start_from(start)
        if resume not in RESUMES and not directory.has_started_from(resume):
            try:
                directory.rewind(resume)
            except tsf.Mismatch as error:
                advice = "To branch off from another run, give start_from=."
                raise tsf.Mismatch(f"{error} {advice}") from None
            return self.go_back(resume, resume)
        if (resumed := self.restore()) is None:
            self.start_afresh()
        return resumed

    def start_afresh(self) -> None:
        directory = self.directory
        if self.options.resume == "must":
            raise FileNotFoundError(f"{directory.name} holds no snapshot, and resume is 'must'.")
        # A trainer's folder may have a final model. What a new run would overwrite has moved.
        signs = [] if self.ranks.rank else directory.signs_of_an_earlier_run()
        if signs := [one for one in signs if self.host.trainer is None or one == "data/"]:
            notify(
                f"{directory.name} has no snapshot, so the run starts from step 0. It does hold "
                f"{some(signs, 4)}, which an earlier run may have written. They are left alone."
            )

    def start_from(self, start: Any) -> Resumed:
        """Load a snapshot of any run, which this one branches off from."""
        return self.directory.start_from(start, partial(self._load, is_new_branch=True))

    def go_back(self, to: Any, given: Any) -> Resumed | None:
        """Load one of the run's own snapshots. Later starts know by `given` that it was done."""
        if (resumed := self.restore(to)) is not None:
            self.directory.add_origin(given, resumed.step)
        return resumed

    def restore(self, at: Any = None) -> Resumed | None:
        """Load the newest intact snapshot, or go back to the one at a step or a path."""
        return self.directory.restore_snapshot(self._load, at)

    def announce(self, resumed: Resumed, *, compares: bool = True) -> None:
        """Say what has changed since the snapshot, and have the steps that follow compared."""
        choice = self.choice or Choice("resume")
        if choice.action == "result" and choice.line:
            say(choice.line)
            compares = False
        elif self.host.trainer not in (None, JOB):  # Those have listeners that say it.
            why = choice.line * (choice.action == "resume")
            say(f"Resuming from {resumed.path} at step {resumed.step}. {why}".rstrip())
        for notice in resumed.notices:
            notify(notice)
        why_not = "it is a new branch." if self.is_new_branch else None
        if not resumed.is_finite:
            self._report_not_finite(resumed.step, "its state")
        elif self.ranks.broadcast(not self.ranks.rank and self.directory.has_just_left_a_failure()):
            why_not = "the state of the first attempt did not stay finite."
        if resumed.notices:
            why_not = "its settings or its environment have changed."
            self.directory.abandon_after(resumed.step)
        if compares:
            self.check.resumed(resumed.step, resumed.label, why_not)

    def _load(self, file: tsf.File, is_new_branch: bool = False) -> Resumed:
        host, tree = self.host, file.lazy()
        if (found := trainer_of(tree)) != host.trainer:
            raise SettingsChanged(
                f"{file.path} is a snapshot of {found or 'another program'}, and this is a run of "
                f"{host.trainer or 'fit'}. Use another directory. loops.read_weights reads a "
                "snapshot's weights."
            )
        if tree.get("pruned"):
            raise SettingsChanged(
                f"{file.path} is what `tsf prune` has left of a finished run, so no run can go on "
                "from it. loops.read_weights reads its final weights. To train, use another "
                "directory."
            )
        progress = require_loop(tree, file.path).progress
        step, self.had_finished = progress.step, progress.stage is Stage.FINISHED
        if not (is_finite := RunDirectory.is_finite(file)):
            self.note_start()  # What is about to be loaded is not so on purpose.
            self._keeps_guard = True
        register_optimizer_objects()
        file = RunDirectory.restoring_to(file, host.device())
        notices, record = host.load(file, is_new_branch), host.record
        ranks = RankGroup() if host.ranks_alike else self.ranks
        same_ranks = len(tree[record]["ranks"]) == ranks.size
        own = ranks.rank * same_ranks
        has_generators = "random" in tree[record]["ranks"][own] and not host.ranks_alike
        random = file.load(record, "ranks", own, "random") if has_generators else None

        host.curve.load_state_dict(file.load("curve") if "curve" in tree else None, ranks.rank)
        found, recorded = self._found_in(file, own, same_ranks)

        def finish() -> None:
            self.watch()
            self.found.restore(found)
            self._reports.note_restored(found)
            if random is not None:
                RandomState().load_state_dict(random)
            if ranks.rank and not same_ranks:
                seed_from(host.seed(), "training", ranks.rank, step)
            with reading_ahead(self._requests):
                self.check.restored = recorded and Restored.of(recorded, host.objects(), self.found)

        label = tree[record].get("check")
        unsaved = [
            path for part, path in recorded or () if part != "constant" and path not in found
        ]
        return Resumed(str(file.path), step, notices, label, is_finite, finish, unsaved)

    def _found_in(self, file: tsf.File, rank: int, same_ranks: bool) -> tuple[Any, Any]:
        """This rank's found state, and the digests that its restore must give."""
        if "found" not in file.keys(record := self.host.record):
            return {}, None
        # Most of it is copied into live tensors, and the rest has its own marks for the device.
        on_host = RunDirectory.restoring_to(file, "cpu")
        load = partial(load_with_classes, on_host, record, "found", as_saved=True)
        own = load("ranks", rank)
        records = load("shared") | own["own"]
        return records, unpacked(own["digests"]) if same_ranks else None

    # Saving

    def with_one_wait(self) -> AbstractContextManager[None]:
        """A block for `save`, in which all that it looks at on a device is read together."""
        host = self.host
        return reading_ahead(lambda: [*host.requests(), host.curve.request(), *self._requests()])

    def _requests(self) -> Iterator[Request]:
        yield from self.found.requests()
        objects = self.host.objects()
        state = state_in(objects, generators=False)
        yield request_for(state.values(), whole=False)
        if self.stock_files is not None:  # Those may hold tensors that the snapshot never copies.
            yield self._guard.request([*_weights(objects.modules), *floats_in(state, "")])

    def save(
        self,
        step: int,
        *,
        background: bool,
        overlaps: bool = False,
        is_best: bool = False,
        best_steps: Sequence[int] = (),
        standby: Callable[[], int] | None = None,
    ) -> bool:
        """Take a snapshot, and give whether it is in the background.

        With `standby`, it is only copied, and is written once that gives a signal's number.
        """
        self.directory.wait()
        self.report()
        objects = self._objects()
        tree = self._tree(objects)
        ranks = RankGroup() if self.host.ranks_alike else self.ranks
        tree["curve"] = self.host.curve.state_at(step, ranks)
        tree[self.host.record]["check"] = self.check.label_for(step, records=standby is None)
        watched = [
            *_weights(objects.modules, tree["model"]),
            *floats_in(tree["optimizer"], "optimizer"),
        ]
        addresses = [(name, tensor.data_ptr()) for name, tensor in watched]
        files, self.stock_files, found = self.stock_files, None, list[str]()
        overlaps &= self.options.overlap and self._overlaps and files is None
        if files is not None:
            tree, uncopied = files.link(tree, next(iter(objects.optimizers.values()), None))
            found = self._guard.offenders(one for one in watched if one[1].data_ptr() in uncopied)
        in_background = self.directory.snapshot(
            step,
            tree,
            background=background,
            best_steps=best_steps,
            is_best=is_best,
            not_finite=partial(_not_finite, self._guard, addresses, found),
            metadata=self.host.metadata(),
            overlap=objects.changed_only_by_updates() if overlaps else (),
            standby=standby,
            folder=files.folder if files else None,
        )
        self.is_new_branch &= standby is not None
        if background and not in_background and self._reports.is_news("memory"):
            say(
                "Training waits for each snapshot, since a copy of the state does not fit in "
                "memory, or this process could end without waiting for one."
            )
        self._reports.of_replicas(objects, self.directory.differing_replicas)
        if standby is None:
            self._reports.of_found_state(objects, self.found)
        return in_background

    def keep_weights(self, step: int) -> None:
        parts = self.host.parts()
        states = {key: parts[key].state_dict() for key in ("loop", "model", "ema") if key in parts}
        tree = {key: state for key, state in states.items() if state is not None}
        tree["loop"] = LoopRecord.without_curve(tree["loop"])
        self.directory.keep_weights(step, tree, self.host.metadata())

    def rehearse(self) -> None:
        """Raise what a snapshot would, without writing one."""
        with self.with_one_wait():
            tree = self._tree(self._objects())
        check(Part(lambda: tree), compress=self.options.compress)

    def wait(self) -> None:
        """Wait until all that was saved is on disk, and raise its error if it failed."""
        self.directory.flush()
        self.directory.checks.wait()
        self.check.report_errors()
        self.report()

    def report(self) -> None:
        """Give notice of what the background has found."""
        directory = self.directory
        if self._overlaps and directory.dropped:
            self._overlaps = False
            notify(
                "A parameter or its optimizer state changed while a snapshot was copying it, so "
                "that snapshot is taken again. Later ones are copied before training goes on."
            )
        if (found := directory.not_finite) is not None:
            self._report_not_finite(found[0], some(found[1], 3))

    def _report_not_finite(self, step: int, where: str) -> None:
        if not self._reports.is_news("not finite"):
            return
        path = self.directory.last_finite() or (self._finite_in and self._finite_in.last_finite())
        kept = f"The last one with finite state is kept: {path}. `tsf rewind` goes back to it."
        notify(
            f"The snapshot of step {step} has NaN or an infinity in {where}. "
            + (kept if path else "No earlier one is known to be finite.")
        )

    def _tree(self, objects: UserObjects) -> dict[str, Any]:
        host, ranks = self.host, self.ranks
        register_optimizer_objects()
        tree: dict[str, Any] = state_of(host.parts(), ranks)
        if not self.found.is_watching:
            self.watch()
        records = self.found.records(is_pausing=objects.is_pausing)
        shared = {path: records.pop(path) for path in shared_among(ranks, records)}
        digests = of_state(objects, whole=False, generators=not host.ranks_alike)
        if not host.ranks_alike:  # Those ranks' attributes follow the batches that each has had.
            digests |= self.found.digests()
        own = Part(lambda: {"own": records, "digests": packed(digests)})
        each = state_of(OfEachRank(own, host.ranks_alike), ranks)  # type: ignore[arg-type]
        tree[host.record]["found"] = {"shared": shared, "ranks": each}
        origins = list(map(asdict, self.directory.origins))
        return tree | {"origins": origins} if origins else tree


def _weights(modules: Mapping[str, Any], first: Any = None) -> Iterator[tuple[str, torch.Tensor]]:
    """The modules' parameters and buffers. `first` is the first module's, as it is being saved."""
    for number, (root, module) in enumerate(modules.items()):
        for name, value in (bare_state(module) if number or first is None else first).items():
            yield from floats_in(value, f"{root}.{wrappers.bare_name(module, name)}")


def _not_finite(
    guard: FiniteGuard,
    addresses: list[tuple[str, int]],
    found: list[str],
    copies: Mapping[int, torch.Tensor],
) -> list[str]:
    return found + guard.offenders(
        (name, copies[address]) for name, address in addresses if address in copies
    )
