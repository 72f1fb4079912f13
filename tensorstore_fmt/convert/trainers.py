"""Where the models of a run under another library's trainer lie."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from ..checkpoints.resolve import file_at
from ..file import folder_files
from ..foreign.document import Document, Input
from ..foreign.formats import SETTINGS, open_document, read_whole
from ..format.loop_record import select_weights
from ..storage import Location

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
_NOT_OF_THE_MODEL = re.compile(
    r".*(\.safetensors(\.index\.json)?|\.bin|\.pth?|\.pkl|/.*)|trainer_state\.json"
)


@contextmanager
def of_a_trainer(
    source: Location, which: str, as_model: bool
) -> Iterator[tuple[Document, str | None]]:
    """The document that holds these weights, and what they are called there.

    Args:
        as_model: Take the trainer's own export, which has its library's names and a tokenizer.
    """
    with ExitStack() as opened:
        document = opened.enter_context(open_document(source, holds=True))
        if holder := file_at(source).holder_of(document.tree, which):
            document, which = opened.enter_context(open_document(holder, holds=True)), "last"
        files = folder_files(document.file) if as_model and which in ("last", "final") else None
        names = files.record.files if files else ()
        main = next((name for name in _WEIGHTS if name in names), None)
        if files is None or main is None or not any(name in names for name in SETTINGS):
            yield document, which
            return
        select_weights(document.tree, which, document.path)  # An unfinished run has no final ones.
        small = {}
        for name in (name for name in names if not _NOT_OF_THE_MODEL.fullmatch(name)):
            with closing(files.open(name)) as reader:
                small[os.path.basename(name)] = reader.read(0, reader.size)
        model = read_whole(
            Input(opened.enter_context(closing(files.open(main))), files.open, opened)
        )
        settings = {name: small.pop(name).decode() for name in SETTINGS if name in small}
        yield replace(model, metadata={**model.metadata, **settings}, small_files=small), None
