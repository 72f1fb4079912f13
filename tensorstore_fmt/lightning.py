"""Lightning's checkpoints as `.tsf` files: `Trainer(plugins=[TsfCheckpointIO()])`."""

import os
from typing import Any

from . import api, storage
from .errors import missing_extra
from .format import header

try:
    from lightning.fabric.plugins import CheckpointIO
except ImportError as error:
    raise missing_extra("The Lightning plugin", "lightning") from error

__all__ = ["TsfCheckpointIO"]


class TsfCheckpointIO(CheckpointIO):
    """Saves atomically and with checksums, and never unpickles more than weights.

    It also reads what Lightning saved before the plugin was added, so that such a run resumes.
    """

    def __init__(self, *, compress: bool = False) -> None:
        self.compress = compress

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: storage.Location, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("TsfCheckpointIO takes no storage_options. Configure fsspec instead.")
        store, name = storage.locate(path)
        store.make_directory(os.path.dirname(store.absolute(name)))
        api.save(checkpoint, path, compress=self.compress)

    def load_checkpoint(
        self, path: storage.Location, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Tensors come to the CPU, or to `map_location` where that is one device."""
        if callable(map_location) or isinstance(map_location, dict):
            raise TypeError("TsfCheckpointIO takes a device as map_location, or None.")
        reader = storage.open_reader(path)
        try:
            # Before version 1.6, torch wrote a bare pickle.
            if header.other_format(reader.read(0, min(reader.size, 16))) in ("zip", "pickle"):
                from .foreign.torch_file import load_safely

                checkpoint: dict[str, Any] = load_safely(reader, device=map_location or "cpu")
            else:
                checkpoint = api.load(path, device=map_location)
        finally:
            reader.close()
        return checkpoint

    def remove_checkpoint(self, path: storage.Location) -> None:
        store, name = storage.locate(path)
        store.remove(name)
