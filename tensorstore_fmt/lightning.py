"""Lightning's checkpoints as `.tsf` files: `Trainer(plugins=[TsfCheckpointIO()])`."""

import os
import pickle
from contextlib import closing
from typing import Any, cast

import torch

from . import api, storage
from .errors import UnsupportedValue, missing_extra, some, warn
from .file import load_with_classes
from .foreign import formats
from .foreign.streams import as_file
from .format.descriptors import Compress
from .format.encoding import encode_tree
from .format.lightning_layout import LIGHTNING as LIGHTNING
from .format.lightning_layout import UNSTORED as UNSTORED
from .format.lightning_layout import as_checkpoint
from .format.lightning_layout import key_of_model as key_of_model
from .frameworks import adapt
from .pipeline import bases
from .pipeline.writer import write_file

try:
    from lightning.fabric.plugins import CheckpointIO
except ImportError as error:
    raise missing_extra("The Lightning plugin", "lightning") from error

__all__ = ["TsfCheckpointIO"]


class TsfCheckpointIO(CheckpointIO):
    """A Lightning plugin that saves atomically and with checksums, and never runs a file's code.

    It also reads what Lightning saved before the plugin was added, so that such a run resumes, and
    the snapshots of `loops.integrations.lightning.Trainer`.

    Args:
        compress: As for `tsf.save`.
    """

    def __init__(self, *, compress: Compress = False) -> None:
        self.compress = compress

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: storage.Location, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("TsfCheckpointIO takes no storage_options. Configure fsspec instead.")
        store, name = storage.locate(path)
        store.make_directory(os.path.dirname(store.absolute(name)))
        checkpoint = storable(checkpoint)
        if names := [str(name) for one in checkpoint.get(UNSTORED, {}).values() for name in one]:
            warn(f"These hyperparameters cannot be stored, and are left out: {some(names)}.")
        if not name.endswith(".ckpt"):  # Lightning gives that suffix to any plugin's format.
            formats.require_suffix(str(store.public(name)), formats.promised_by(store, name), "tsf")
        write_file(encode_tree(checkpoint, None, adapt), store, name, compress=self.compress)

    def load_checkpoint(
        self, path: storage.Location, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Tensors come to the CPU, or to `map_location` where that is one device."""
        if callable(map_location) or isinstance(map_location, dict):
            raise TypeError("TsfCheckpointIO takes a device as map_location, or None.")
        checkpoint: Any
        try:
            with api.open(path) as file:
                checkpoint = as_checkpoint(load_with_classes(file, device=map_location))
        except UnsupportedValue as refusal:
            # Lightning's own file may hold classes that the user has declared safe for torch.load.
            with closing(storage.open_reader(path)) as reader:
                try:
                    checkpoint = torch.load(
                        as_file(reader), map_location or "cpu", weights_only=True
                    )
                except (pickle.UnpicklingError, RuntimeError):
                    raise refusal from None
        return cast(dict[str, Any], checkpoint)

    def remove_checkpoint(self, path: storage.Location) -> None:
        store, name = storage.locate(path)
        bases.before_replacing(store, name, None)
        store.remove(name)


def storable(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint without hyperparameters that cannot be stored, which a resume does not read.

    Their reprs go under a key of their own, where nothing takes them for the values.
    """
    # With OmegaConf, Lightning adds the class of the hyperparameters, and code is never stored.
    found = {
        key: value for key, value in checkpoint.items() if not str(key).endswith("hparams_type")
    }
    for key in ("hyper_parameters", "datamodule_hyper_parameters"):
        if isinstance(given := found.get(key), dict):
            texts = {name: repr(value) for name, value in given.items() if not _can_be_saved(value)}
            if texts:
                found[key] = {name: value for name, value in given.items() if name not in texts}
                found[UNSTORED] = found.get(UNSTORED, {}) | {key: texts}
    return found


def _can_be_saved(value: Any) -> bool:
    try:
        api.check(value)
    except UnsupportedValue:
        return False
    return True
