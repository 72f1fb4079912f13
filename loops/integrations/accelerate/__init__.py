"""Accelerate's `Accelerator` with exact resume, through `save_state` and `load_state`."""

from functools import partial
from pathlib import Path
from typing import Any

import tensorstore_fmt as tsf
from loops.errors import notify
from loops.integrations.patching import replaced
from loops.integrations.support import refuse_unsupported, require_local, require_version
from tensorstore_fmt.internal import RunDirectory, missing_extra

try:
    require_version("accelerate", "1.16")
    import accelerate

    from loops.integrations.accelerate import folders
    from loops.integrations.accelerate.host import AccelerateHost
    from loops.integrations.accelerate.stock import stock_loaders
    from loops.integrations.prepared import PreparedLoader, is_prepared, resumable
except ImportError as error:
    raise missing_extra("This Accelerator", "'tensorstore-fmt[accelerate]'") from error

__all__ = ["Accelerator"]

_NO_URL = "Save to a local folder, and upload that."


class _NoCheckpoint(FileNotFoundError, ValueError):
    """Accelerate raises ValueError for a folder that is missing."""


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """`accelerate.Accelerator`, whose `load_state` goes on with the bits of an unbroken run.

    It takes the same arguments. `save_state` writes Accelerate's own files, atomically and with
    checksums, and adds the position of each prepared loader.
    """

    _dataloaders: list[Any]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        refuse_unsupported(self)
        if self.project_configuration.save_on_each_node:
            raise NotImplementedError(
                "Exact resume does not support save_on_each_node. All ranks need one directory."
            )
        if self.project_configuration.automatic_checkpoint_naming:
            require_local(self.project_dir, "project_dir", _NO_URL)
        self._run = AccelerateHost(self)

    @property
    def resume_verified(self) -> bool | None:
        """Whether the steps after `load_state` had the same bits. None if none was compared."""
        return self._run.snapshotter.check.verified

    def prepare_data_loader(self, data_loader: Any, *arguments: Any, **options: Any) -> Any:
        """As Accelerate does, but the loader has a position that `save_state` holds."""
        prepared = super().prepare_data_loader(data_loader, *arguments, **options)
        if isinstance(prepared, PreparedLoader) or not is_prepared(prepared):
            return prepared
        index = next(n for n, one in enumerate(self._dataloaders) if one is prepared)
        self._dataloaders[index] = loader = resumable(prepared, None, index, self._run.passes)
        return loader

    def prepare_model(self, model: Any, *arguments: Any, **options: Any) -> Any:
        prepared = super().prepare_model(model, *arguments, **options)
        self._run.add_model(model, prepared)
        return prepared

    def prepare_optimizer(self, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        prepared = super().prepare_optimizer(optimizer, *arguments, **options)
        self._run.watch(prepared.optimizer)
        return prepared

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """As Accelerate does, without reading them. A restored loader does not skip twice."""
        if not isinstance(dataloader, PreparedLoader):
            return super().skip_first_batches(dataloader, num_batches)
        dataloader.skip(num_batches)
        return dataloader

    def backward(self, loss: Any, **options: Any) -> None:
        self._run.before_backward(loss)
        super().backward(loss, **options)

    def save_state(
        self,
        output_dir: str | None = None,
        safe_serialization: bool = True,
        *,
        background: bool = False,
        **options: Any,
    ) -> Path:
        """Save the run in a folder. A kill leaves the folder's last checkpoint, or this one.

        Args:
            output_dir: The folder, unless the project has `automatic_checkpoint_naming`.
            safe_serialization: As in Accelerate.
            background: Only copy the state now. The folder is whole once `wait_for_everyone`,
                `end_training` or the next `save_state` or `load_state` has returned, or the script
                has ended.
            **options: As in Accelerate.

        Returns:
            The folder.
        """
        config, expired = self.project_configuration, list[Path]()
        require_local(output_dir, "save_state's folder", _NO_URL)
        ranks = self._run.meet("save_state")
        if config.automatic_checkpoint_naming:
            earlier = ranks.broadcast(folders.numbered(Path(self.project_dir, "checkpoints")))
            folder = Path(self.project_dir, "checkpoints", f"checkpoint_{config.iteration}")
            if folder in earlier and ranks.broadcast(folders.holds_checkpoint(folder)):
                raise ValueError(
                    f"Checkpoint directory {folder} already exists. Call load_state() to go "
                    "on with that run, or use another project_dir."
                )
            if config.total_limit is not None and ranks.rank == 0:
                others = [one for one in earlier if one != folder]
                expired = folders.expired(others, config.total_limit)
        elif output_dir is None:
            raise ValueError("No output_dir provided and automatic checkpoint naming is off.")
        else:
            folder = Path(output_dir).expanduser()
        stock = partial(super().save_state, str(folder), safe_serialization, **options)
        remove = partial(folders.remove, expired, folder.parent)
        # Accelerate would delete the old folders first.
        with replaced(config, automatic_checkpoint_naming=False, iteration=config.iteration):
            self._run.save(folder, ranks, stock, remove, background=background)
        config.iteration += 1
        return folder

    def load_state(
        self,
        input_dir: str | None = None,
        load_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """Go on from a folder's newest intact snapshot, or from a stock checkpoint.

        Each prepared loader's next iterator gives the rest of the pass that it was in.

        Args:
            input_dir: The folder, or `RUN@STEP`, unless the project has
                `automatic_checkpoint_naming`.
            load_kwargs: For a checkpoint that the stock class wrote, as in Accelerate.
            **options: The same. `strict` holds for any checkpoint.

        Raises:
            FileNotFoundError: If there is no checkpoint, as after a kill during the first save.
        """
        config = self.project_configuration
        require_local(input_dir, "load_state's folder", "Download it first.")
        ranks, automatic = self._run.meet("load_state"), config.automatic_checkpoint_naming
        if input_dir is None and not automatic:
            raise ValueError("No input_dir provided and automatic checkpoint naming is disabled.")
        parent = Path(self.project_dir, "checkpoints") if automatic else None
        numbered = ranks.broadcast(folders.numbered(parent) if parent else [])
        named = [folders.locate(input_dir)] if input_dir else []
        was_saving = not ranks.rank and any(map(RunDirectory.is_saving, named))
        whole = (
            ()
            if ranks.rank
            else filter(folders.holds_checkpoint, map(folders.settled, named or numbered))
        )
        found = ranks.broadcast(list(whole))
        if not found and ranks.broadcast(was_saving and folders.set_aside(named[0])):
            raise _NoCheckpoint(
                f"The save to {input_dir} was cut off, so that folder has been set aside. Start "
                "the script again, and it finds the checkpoint before it as the latest."
            )
        if not found:
            where = input_dir or parent
            raise _NoCheckpoint(
                f"There is no checkpoint in {where}. If a save to it had begun, that was cut off."
            )
        for folder in reversed(found):
            try:
                if ranks.broadcast(not ranks.rank and folders.is_for_the_stock_code(folder)):
                    self._load_stock_state(folder, load_kwargs, options)
                else:
                    self._run.load(folder, ranks, strict=options.get("strict", True))
                break
            except tsf.CorruptFile as error:
                if folder == found[0]:
                    raise
                notify(f"{folder} is damaged, so the checkpoint before it is used. {error}")
        # A save that was cut off is made again under its number.
        saved = () if ranks.rank else filter(folders.holds_checkpoint, reversed(numbered))
        if (newest := ranks.broadcast(next(iter(saved), None))) is not None:
            config.iteration = folders.number_of(newest) + 1

    def wait_for_everyone(self) -> None:
        """As Accelerate does, and also until the latest `save_state` is on disk."""
        if hasattr(self, "_run"):
            self._run.wait()
        super().wait_for_everyone()

    def free_memory(self, *objects: Any) -> Any:
        """As Accelerate does."""
        if hasattr(self, "_run"):
            self._run.forget()
        return super().free_memory(*objects)

    def end_training(self) -> None:
        """As Accelerate does, once the latest `save_state` is on disk."""
        self._run.close()
        super().end_training()

    def _load_stock_state(self, folder: Path, load_kwargs: Any, options: dict[str, Any]) -> None:
        with stock_loaders(self):
            super().load_state(str(folder), load_kwargs, **options)
        self._run.count_on()
        notify(
            f"{folder} is a stock checkpoint, which holds no loader's position. Use "
            "skip_first_batches to go on inside an epoch."
        )
