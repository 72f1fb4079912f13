"""The model that a source stands for, where that may be a run, also one under another trainer."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

from ..errors import warn
from ..file import folder_files
from ..format.loop_record import Stage, has_only_weights, is_snapshot, read_loop, trainer_of
from ..storage import Location
from .document import Document, Input, pick_weights
from .formats import open_document, read_whole
from .model_files import SETTINGS

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
_NOT_OF_THE_MODEL = re.compile(
    r".*(\.safetensors(\.index\.json)?|\.bin|\.pth?|\.pkl|/.*)|trainer_state\.json"
)


def default_weights(document: Document) -> str | None:
    """A finished run stands for its final weights, and a step or any other run for the last."""
    if (loop := read_loop(document.tree, document.path)) is None:
        return None
    if has_only_weights(document.tree) or (document.found and document.found.is_step):
        return "last"
    if loop.progress.stage is Stage.FINISHED:
        is_known = document.tree.get("final") is not None or _holder(document, "final")
        return "final" if is_known else "last"
    if document.steps:
        step = loop.progress.step
        warn(
            f"The run has not finished, so this takes the weights of step {step}, {document.path}."
        )
    return "last"


def _holder(document: Document, which: str) -> str | None:
    return document.found and document.found.holder_of(document.tree, which)


@contextmanager
def weights_of(document: Document, which: str | None, *, as_exported: bool) -> Iterator[Document]:
    """A document of one of a snapshot's models. With None, the document as it is.

    Args:
        as_exported: Take a trainer's own files, which have its library's names.
    """
    if which is None:
        yield document
        return
    with ExitStack() as opened:
        if is_snapshot(document.tree) and (holder := _holder(document, which)):
            document, which = opened.enter_context(open_document(holder, holds=True)), "last"
        files = folder_files(document.file) if trainer_of(document.tree) else None
        names = files.record.files if files else ()
        main = next((name for name in _WEIGHTS if name in names), None)
        if files is None or not any(name in names for name in SETTINGS):
            yield replace(document, tree=pick_weights(document.tree, which, document.path))
            return

        def read(name: str) -> bytes:
            with closing(files.open(name)) as reader:
                return reader.read(0, reader.size)

        small = [name for name in names if not _NOT_OF_THE_MODEL.fullmatch(name)]
        settings = {name: read(name).decode() for name in small if name in SETTINGS}
        is_exported = as_exported and which in ("last", "final")
        tree: Any = pick_weights(document.tree, which, document.path, quietly=is_exported)
        if is_exported and main is not None:
            reader = opened.enter_context(closing(files.open(main)))
            document = read_whole(Input(reader, files.open, opened))
            tree = document.tree
        yield replace(
            document,
            tree=tree,
            metadata={**document.metadata, **settings},
            small_files=lambda: {name: read(name) for name in small if name not in SETTINGS},
        )


@contextmanager
def open_model(source: Location, base: Location | None = None) -> Iterator[Document]:
    """The weights that a source stands for, with their small files."""
    with (
        open_document(source, base=base, holds=True) as document,
        weights_of(document, default_weights(document), as_exported=True) as model,
    ):
        yield model
