"""The model that a source stands for, where that may be a run, also one under another trainer."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

from ..errors import Mismatch, warn
from ..file import folder_files
from ..format.loop_record import Stage, has_only_weights, is_snapshot, read_loop, trainer_of
from ..format.weights import select_weights
from ..pipeline.folder_files import FolderFiles
from ..storage import Location
from .document import Document, Input, pick_weights
from .formats import open_document, read_whole
from .model_files import SETTINGS, travels

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
_NOT_OF_THE_MODEL = re.compile(
    r".*(\.safetensors(\.index\.json)?|\.bin|\.pth?|\.pkl|/.*)|trainer_state\.json"
)


def default_weights(document: Document) -> str | None:
    """A finished run stands for its final weights, and a step or any other run for the last."""
    if (loop := read_loop(tree := _ended(document), document.path)) is None:
        return None
    if has_only_weights(document.tree) or (document.found and document.found.is_step):
        return "last"
    if loop.progress.stage is Stage.FINISHED:
        is_known = tree.get("final") is not None or _holder(document, "final")
        return "final" if is_known else "last"
    if document.steps:
        step = loop.progress.step
        warn(
            f"The run has not finished, so this takes the weights of step {step}, {document.path}."
        )
    return "last"


def _ended(document: Document) -> Any:
    found, tree = document.found, document.tree
    return found.ended(tree) if found and is_snapshot(tree) else tree


def _holder(document: Document, which: str) -> str | None:
    return document.found and document.found.holder_of(document.tree, which)


@contextmanager
def weights_of(
    document: Document, which: str | None, *, as_exported: bool = False, as_copy: bool = False
) -> Iterator[Document]:
    """A document of one of a snapshot's models, or with None of its whole tree.

    Args:
        as_exported: Take a trainer's own weight files, which have its library's names.
        as_copy: A whole tree is going into a file that must stand alone.
    """
    with ExitStack() as opened:
        if which is None and as_copy:
            document = opened.enter_context(_standing_alone(document))
        if (
            which is not None
            and is_snapshot(document.tree)
            and (holder := _holder(document, which))
        ):
            document, which = opened.enter_context(open_document(holder, holds=True)), "last"
        files, exported = _models_folder(document), None
        if files is not None and as_exported and which in ("last", "final"):
            exported = next((name for name in _WEIGHTS if name in files.record.files), None)
        if which is not None:
            tree = pick_weights(document.tree, which, document.path, quietly=exported is not None)
            document = replace(document, tree=tree)
        if files is not None and exported is not None:
            reader = opened.enter_context(closing(files.open(exported)))
            document = read_whole(Input(reader, files.open, opened))
        yield document if files is None else _with_small_files(document, files)


@contextmanager
def _standing_alone(document: Document) -> Iterator[Document]:
    """A snapshot with its run's end, and with the best and final weights that other steps hold."""
    if not (is_snapshot(document.tree) and trainer_of(document.tree)):
        yield document
        return
    tree = dict(_ended(document))
    with ExitStack() as opened:
        overlays: dict[str, Any] = {}
        for which in ("best", "final"):
            try:
                holder = _holder(document, which)
            except Mismatch:  # The run has lost that step, and a reader of the copy will say so.
                continue
            if holder is not None and holder not in overlays:
                other = opened.enter_context(open_document(holder, holds=True))
                is_own = other.path == document.path and not holder.endswith("@best")
                overlays[holder] = {} if is_own else select_weights(other.tree, "last", holder)[0]
            if holder is not None:
                tree[which] = overlays[holder]
        yield replace(document, tree=tree)


def _models_folder(document: Document) -> FolderFiles | None:
    """The files that a trainer wrote for a snapshot, if a library can load them as a model."""
    files = folder_files(document.file)
    return files if files and any(name in files.record.files for name in SETTINGS) else None


def _with_small_files(document: Document, files: FolderFiles) -> Document:
    def read(name: str) -> bytes:
        with closing(files.open(name)) as reader:
            return reader.read(0, reader.size)

    small = [n for n in files.record.files if travels(n) or not _NOT_OF_THE_MODEL.fullmatch(n)]
    settings = {name: read(name).decode() for name in small if name in SETTINGS}
    return replace(
        document,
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
