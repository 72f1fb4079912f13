"""Lightning's training loaders under stand-ins with a position, and remaking its loaders."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.fabric.utilities.types import _Stateful
from torch.utils.data import DataLoader

from loops.data.epochs import EpochSetter
from loops.data.passes import Passes, PlainPasses, has_started_workers, start_workers
from loops.data.seeding import DataSeeds
from loops.data.source import samplers_of
from loops.integrations.patching import copied_as, replaced
from loops.runtime import rng


class Loaders:
    """The loaders of one call of `fit`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.passes: list[Passes] = []
        self._combined: Any = None
        """The `CombinedLoader` that has the stand-ins."""
        self._seeds: list[DataSeeds] | None = []
        """For each loader, also after a reload. A run that release 1.1 began has none."""
        self._made: dict[str, dict[str, Any]] = {}
        """What the present loaders were made under, by the name of their hook."""
        self._positions: list[dict[str, Any]] | None = None
        """Those after the latest batch, where Lightning has read one more."""
        self._used_up: list[bool] | None = None
        self._is_unread = self._remakes = False

    @property
    def validation(self) -> list[Any] | None:
        combined = self._trainer.fit_loop.epoch_loop.val_loop._combined_loader
        return None if combined is None else list(combined.flattened)

    # Making them

    @contextmanager
    def making(self, source: Any) -> Iterator[None]:
        """The block asks a source for new loaders. On a resume they are to be the saved run's."""
        trainer = self._trainer
        if source is trainer.fit_loop._data_source:
            self._close_passes()  # The script may give the same CombinedLoader again.
        with ExitStack() as stack:
            if not self._remakes:
                self._made[source.name] = self._circumstances(source)
            elif source.name in self._made:
                self._go_back(stack, source, self._made[source.name])
            yield

    def _circumstances(self, source: Any) -> dict[str, Any]:
        trainer = self._trainer
        reloads = trainer.reload_dataloaders_every_n_epochs and source.is_module()
        own = vars(source.instance) if reloads else {}
        return {
            "epoch": trainer.current_epoch,
            "step": trainer.global_step,
            "random": rng.RandomState().state_dict(),
            "numbers": {name: one for name, one in own.items() if type(one) in (int, float)},
        }

    def _go_back(self, stack: ExitStack, source: Any, then: dict[str, Any]) -> None:
        """A hook may choose its data by the epoch, the step, a draw, or a counter of its own."""
        loop = self._trainer.fit_loop
        epochs = loop.epoch_loop
        stack.enter_context(replaced(loop.epoch_progress.current, completed=then["epoch"]))
        for steps in (
            epochs.automatic_optimization.optim_progress.optimizer.step,
            epochs.manual_optimization.optim_step_progress,
        ):
            stack.enter_context(replaced(steps.total, completed=then["step"]))
        if then["numbers"]:
            kept = {
                name: one for name, one in then["numbers"].items() if name in vars(source.instance)
            }
            stack.enter_context(replaced(source.instance, **kept))
        stack.enter_context(rng.preserved())
        rng.RandomState().load_state_dict(then["random"])

    def stand_in(self, combined: Any) -> None:
        """Stand in for new loaders. `trainer.train_dataloader` still gives the script's own."""
        self._close_passes()
        self.passes = [self._passes_over(*one) for one in enumerate(combined.flattened)]
        for passes in self.passes:
            passes.set_epoch(self._trainer.current_epoch)
        self._combined = combined
        combined._flattened = [
            (_StatefulStandIn if isinstance(one.data, _Stateful) else _StandIn)(one, self)
            for one in self.passes
        ]

    def _passes_over(self, number: int, loader: Any) -> Passes:
        if self._seeds is None:
            return Passes(loader, number=number)
        if number == len(self._seeds):
            with rng.preserved():  # The passes make the draws that the loader itself would.
                found = DataSeeds.of(loader, None)
            self._seeds.append(found.others(number))
        return PlainPasses(loader, self._seeds[number])

    def batches_of(self, passes: Passes) -> Iterator[Any]:
        return iter(() if self._is_unread else passes)

    # Lightning's loops

    def begin_resumed_epoch(self, fetcher: Any, begin: Any) -> None:
        """Have the fetcher go on in mid-epoch. `begin` is Lightning's own start of an epoch."""
        epochs = self._trainer.fit_loop.epoch_loop
        # Reading ahead may start a loader's next cycle, whose draw came before the snapshot.
        with rng.preserved(), replaced(self, _is_unread=epochs._num_ready_batches_reached()):
            if self._trainer.current_epoch == 0:
                iter(fetcher)  # Lightning does so in the later epochs.
            begin(fetcher)
        if self._used_up is not None:
            iterator = fetcher.combined_loader._iterator
            both = zip(iterator._consumed, self._used_up, strict=True)
            iterator._consumed = [now or before for now, before in both]

    def before_batch(self, fetcher: Any) -> None:
        has_read_ahead = bool(getattr(fetcher, "batches", None))
        self._positions = [one.state_dict() for one in self.passes] if has_read_ahead else None

    def after_last_batch(self) -> None:
        self._positions = None

    def end_epoch(self) -> None:
        self._positions = None
        for passes in self.passes:
            passes.end_pass()

    def close(self) -> None:
        """Give Lightning the script's loaders back, so that it ends their workers."""
        if any(_draws_nothing(one.data) for one in self.passes):
            rng.draw_seed()  # Or the next fit would have this one's augmentation and order.
        self._close_passes()
        validation = self._trainer.fit_loop.epoch_loop.val_loop
        if validation._combined_loader is not None and validation._data_fetcher is None:
            validation._combined_loader.reset()  # A resume may have started its workers.

    def _close_passes(self) -> None:
        passes, self.passes = self.passes, []
        if passes:
            self._combined._flattened = [one.data for one in passes]
        for one in passes:
            one.close()

    # Their place in a rank's record

    def state_dict(self) -> dict[str, Any]:
        loop, validation = self._trainer.fit_loop, self.validation
        return {
            "data": list(map(Passes.up_to_date, self.passes, self._positions))
            if self._positions
            else list(map(_position_of, self.passes)),
            "data_seeds": self._seeds and list(map(list, self._seeds)),
            "used_up": getattr(loop._combined_loader._iterator, "_consumed", None),
            "loaders_made_in": loop._last_train_dl_reload_epoch,
            "loaders_made_under": self._made,
            "validation_made_in": loop.epoch_loop.val_loop._last_val_dl_reload_epoch,
            "validation_workers": validation and list(map(has_started_workers, validation)),
        }

    def expect_restore(self, saved: dict[str, Any]) -> None:
        """Until `load_state_dict`, Lightning gets the loaders' lengths and no batch."""
        seeds = saved.get("data_seeds")
        self._seeds = seeds and [DataSeeds(*one) for one in seeds]
        self._is_unread = True

    def remake(self, saved: dict[str, Any], *, are_outdated: bool) -> None:
        """Make the saved run's loaders. Counting the steps of a schedule may have made others."""
        trainer, loop = self._trainer, self._trainer.fit_loop
        self._made = saved.get("loaders_made_under", {})
        if are_outdated or trainer.reload_dataloaders_every_n_epochs:
            loop._combined_loader = None
        with replaced(self, _remakes=True):
            loop.setup_data()
            if saved["validation_workers"] is not None and trainer.enable_validation:
                trainer.validating = True
                loop.epoch_loop.val_loop.setup_data()
                trainer.training = True
        # No reload is due before the epoch's start, which has the generators' state for it.
        loop._last_train_dl_reload_epoch = trainer.current_epoch

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer, loop, self._is_unread = self._trainer, self._trainer.fit_loop, False
        validation = loop.epoch_loop.val_loop
        if saved["validation_workers"] is None:
            validation._combined_loader = None
        for loader, started in zip(
            self.validation or (), saved["validation_workers"] or (), strict=False
        ):
            if started:
                start_workers(loader)
        if "validation_made_in" in saved:
            validation._last_val_dl_reload_epoch = saved["validation_made_in"]
        self._used_up = saved["used_up"]
        loop._last_train_dl_reload_epoch = saved["loaders_made_in"]
        for passes in self.passes:
            _announce(
                passes.data, saved["loaders_made_in"], trainer.current_epoch, saved["mid_epoch"]
            )
        if self.passes and not loop._should_reload_train_dl:
            for passes, position in zip(self.passes, saved["data"], strict=True):
                passes.load_state_dict(position)
            self._positions = saved["data"] if saved["mid_epoch"] else None


def _position_of(passes: Passes) -> dict[str, Any]:
    return passes.last_state_dict() if isinstance(passes, PlainPasses) else passes.state_dict()


def _announce(loader: Any, first: int, epoch: int, is_begun: bool) -> None:
    """Repeat Lightning's calls of `set_epoch`: all of them, if the sampler may count them."""
    setters = [one for one in map(EpochSetter, samplers_of(loader)) if one.can_be_set]
    counts = not all(one.shows_its_epoch for one in setters)
    for number in range(first if counts else epoch, epoch + is_begun):
        _set_sampler_epoch(loader, number)


def _draws_nothing(loader: Any) -> bool:
    """Whether its passes leave torch's generator as it was, though loading may be random."""
    if isinstance(loader, DataLoader):
        return loader.generator is not None
    return type(loader) not in (list, tuple)


class _StandIn:
    """What Lightning iterates over in place of a loader, whose other attributes it has."""

    def __init__(self, passes: Passes, loaders: Loaders) -> None:
        self._passes, self._loaders = passes, loaders

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._passes.data, name)

    def __len__(self) -> int:
        return len(self._passes)

    def __iter__(self) -> Iterator[Any]:
        return _Batches(self._loaders.batches_of(self._passes))

    def __reduce__(self) -> tuple[Any, ...]:
        return copied_as(self._passes.data)


class _Batches(Iterator[Any]):
    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches

    def __next__(self) -> Any:
        return next(self._batches)

    def __reduce__(self) -> tuple[Any, ...]:
        return copied_as(None)  # As Lightning does with a DataLoader's iterator.


class _StatefulStandIn(_StandIn):
    """Lightning's checkpoints get the loader's own state, and nothing of the position."""

    def state_dict(self) -> Any:
        passes = self._passes
        if isinstance(passes, PlainPasses):
            return passes.state_of_data()
        with rng.preserved():  # A loader that has been rebuilt begins a pass to answer.
            return passes.data.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._passes.data.load_state_dict(state)
