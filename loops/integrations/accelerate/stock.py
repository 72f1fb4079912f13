"""Running Accelerate's own saving and loading, with the script's hooks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

from loops.integrations.patching import replaced
from loops.integrations.stock_files import StockFiles
from loops.state.model import bare_state


class _NoStockFiles(Exception):
    """Ends Accelerate's save after the script's hooks."""


def stock_loaders(accelerator: Any) -> AbstractContextManager[None]:
    """In this block, the accelerator has the loaders that its own code prepared."""
    loaders = [getattr(one, "stock", one) for one in accelerator._dataloaders]
    return replaced(accelerator, _dataloaders=loaders)


def run_save(accelerator: Any, stock: Callable[[], object], files: StockFiles | None) -> list[Any]:
    """Gives the state of each model that the script's hooks have left to us.

    Without `files`, only those hooks run.
    """
    hooks, left = list(accelerator._save_model_state_pre_hook.values()), list[Any]()

    def run_hooks(models: list[Any], weights: list[Any], folder: str) -> None:
        given = [(one, list(one), model) for one, model in zip(weights, models, strict=False)]
        for hook in hooks:
            hook(models, weights, folder)
        for one in weights:
            same = (model for dict_, names, model in given if dict_ is one and [*one] == names)
            left.append(next(map(bare_state, same), dict(one)))
        if files is None:
            raise _NoStockFiles
        if not accelerator.is_fsdp2:
            stack.enter_context(files.watching())

    with (
        ExitStack() as stack,
        stock_loaders(accelerator),
        replaced(accelerator, _save_model_state_pre_hook={None: run_hooks}),
        suppress(_NoStockFiles),
    ):
        if accelerator.is_fsdp2 and files is not None:
            stack.enter_context(files.watching())
        stock()
    return list(map(bare_state, accelerator._models)) if accelerator.is_fsdp2 else left
