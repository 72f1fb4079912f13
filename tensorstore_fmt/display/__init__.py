"""Trees and runs as text for people: what `tsf` prints, and what a notebook shows."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from ..format.loop_record import LoopRecord, Origin, read_loop, read_origins, trainer_of
from . import terminal
from .outline import outline_of, snapshot_outline
from .runs import run_rows


def text_of_run(record: LoopRecord, origins: Sequence[Origin], trainer: str | None = None) -> str:
    with redirect_stdout(io.StringIO()) as text:
        terminal.fields(run_rows(record, trainer, origins))
    return text.getvalue().rstrip()


def text_of_tree(tree: Any, path: str) -> str:
    record = read_loop(tree, path, with_curves=True)
    with redirect_stdout(io.StringIO()) as text:
        terminal.table(snapshot_outline(tree) if record else outline_of(tree))
    run = [text_of_run(record, read_origins(tree, path), trainer_of(tree))] if record else []
    return "\n\n".join([terminal.visible(path), *run, text.getvalue().rstrip()])
