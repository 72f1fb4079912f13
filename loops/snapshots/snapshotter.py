"""Saving a host's state in a directory and restoring it, with the guards that every run has."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

import tensorstore_fmt as tsf
from loops.errors import SettingsChanged, notify, say
from loops.runtime import wrappers
from loops.runtime.device import device_at
from loops.runtime.ranks import RankGroup
from loops.runtime.rng import RandomState, seed_from
from loops.snapshots.host import Host
from loops.snapshots.options import RESUMES, Snapshots
from loops.state.finite import FiniteGuard, floats_in
from loops.state.model import bare_state
from loops.state.objects import UserObjects
from loops.state.parts import Part, state_of
from loops.verdict.self_check import SelfCheck
from tensorstore_fmt.internal import (
    RunDirectory,
    check,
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
    set_generators: Callable[[], None]
    """The host calls this last, once nothing of its start-up draws any more."""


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
        self.is_new_branch = False
        """The run was restored from `start_from`, and has no snapshot of its own yet."""
        self.stock_files: StockFiles | None = None
        """The trainer's own save, which the next snapshot commits."""
        self._guard, self._keeps_guard = FiniteGuard(), False
        self._renew_dropout: Callable[[], None] | None = None
        self._finite_in: RunDirectory | None = None
        """An earlier directory of this run, whose last snapshot was finite."""
        self._overlaps = True
        self._told: set[object] = set()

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
        if hasattr(self, "directory"):
            directory.take_memory_of(self.directory)
            self._finite_in = self._finite_in if self.directory.not_finite else self.directory
        self.options, self.ranks, self.directory = options, ranks, directory
        self.check.attach(directory, ranks)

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
            raise FileExistsError(
                f"{directory.name} holds snapshots of an earlier run, and resume is 'never'. "
                "Use another directory."
            )
        if start is not None and not directory.has_started_from(start):
            self.is_new_branch = True
            return directory.start_from(start, self._load)
        if resume not in RESUMES:
            try:
                directory.rewind(resume)
            except tsf.Mismatch as error:
                advice = "To branch off from another run, give start_from=."
                raise tsf.Mismatch(f"{error} {advice}") from None
            notify(
                "Snapshots(resume=PATH) goes back to that snapshot at every start, also after a "
                "preemption. To go back once, give start_from= in its place, or run `tsf rewind`."
            )
        resumed = self.restore(None if resume in RESUMES else resume)
        if resumed is None and resume == "must":
            raise FileNotFoundError(f"{directory.name} holds no snapshot, and resume is 'must'.")
        return resumed

    def restore(self, at: Any = None) -> Resumed | None:
        """Load the newest intact snapshot, or go back to the one at a step or a path."""
        return self.directory.restore_snapshot(self._load, at)

    def restore_elsewhere(self, path: str) -> Resumed:
        self.directory.number_after(path)
        with tsf.open(path) as file:
            return self._load(file)

    def announce(self, resumed: Resumed, *, compares: bool = True) -> None:
        """Say what has changed since the snapshot, and have the steps that follow compared."""
        if self.host.trainer is not None:
            say(f"Resuming from {resumed.path} at step {resumed.step}.")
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

    def _load(self, file: tsf.File) -> Resumed:
        host, tree = self.host, file.lazy()
        if (found := trainer_of(tree)) != host.trainer:
            raise SettingsChanged(
                f"{file.path} is a snapshot of {found or 'another program'}, and this is a run of "
                f"{host.trainer or 'fit'}. Use another directory. loops.read_weights reads a "
                "snapshot's weights."
            )
        step = require_loop(tree, file.path).progress.step
        if not (is_finite := RunDirectory.is_finite(file)):
            self.note_start()  # What is about to be loaded is not so on purpose.
            self._keeps_guard = True
        notices, record = host.load(file, self.is_new_branch), host.record
        ranks = RankGroup() if host.ranks_alike else self.ranks
        same_ranks = len(tree[record]["ranks"]) == ranks.size
        own = ranks.rank * same_ranks
        has_generators = "random" in tree[record]["ranks"][own] and not host.ranks_alike
        random = file.load(record, "ranks", own, "random") if has_generators else None

        def set_generators() -> None:
            if random is not None:
                RandomState().load_state_dict(random)
            if ranks.rank and not same_ranks:
                seed_from(host.seed(), "training", ranks.rank, step)

        label = tree[record].get("check")
        return Resumed(str(file.path), step, notices, label, is_finite, set_generators)

    # Saving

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
        objects, tree = self.host.objects(), self._tree()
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
        if background and not in_background and self._is_news("memory"):
            say("A copy of the state does not fit in memory, so training waits for each snapshot.")
        self._report_replicas(objects)
        return in_background

    def keep_weights(self, step: int) -> None:
        parts = self.host.parts()
        tree = {name: parts[name].state_dict() for name in ("loop", "model")}
        self.directory.keep_weights(step, tree, self.host.metadata())

    def rehearse(self) -> None:
        """Raise what a snapshot would, without writing one."""
        tree = self._tree()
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
        if not self._is_news("not finite"):
            return
        path = self.directory.last_finite() or (self._finite_in and self._finite_in.last_finite())
        kept = f"The last one with finite state is kept: {path}. `tsf rewind` goes back to it."
        notify(
            f"The snapshot of step {step} has NaN or an infinity in {where}. "
            + (kept if path else "No earlier one is known to be finite.")
        )

    def _tree(self) -> dict[str, Any]:
        tree: dict[str, Any] = state_of(self.host.parts(), self.ranks)
        origins = list(map(asdict, self.directory.origins))
        return tree | {"origins": origins} if origins else tree

    def _report_replicas(self, objects: UserObjects) -> None:
        """Buffers may differ among the ranks. Parameters that are trained together should not."""
        model = next(iter(objects.modules), "model")
        differing = {
            f"{model}.{path[1]}" for path in self.directory.differing_replicas if path[0] == "model"
        }
        if not (new := differing - self._told):
            return
        self._told |= new
        trained = [name for _, name, tensor, _ in objects.tensors() if tensor.requires_grad]
        if names := [name.partition(".")[2] for name in trained if name in new]:
            notify(
                f"The ranks hold different values of trained parameters: {some(names)}. Each "
                "rank's are saved, so a resume is exact. Unless the forward pass changes them on "
                "purpose, their gradients are not exchanged, or a device is failing."
            )

    def _is_news(self, matter: str) -> bool:
        is_new = matter not in self._told
        self._told.add(matter)
        return is_new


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
