"""The table of commands, and the entry point, where failures become messages and exit statuses."""

import gc
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from .. import __version__
from ..display import terminal
from ..errors import Error
from ..runtime import core

COMMANDS = {
    "inspect": "inspecting",
    "status": "managing",
    "verify": "verifying",
    "diff": "diffing",
    "convert": "converting",
    "pack": "converting",
    "average": "converting",
    "rewind": "rewinding",
    "prune": "managing",
    "plot": "plotting",
    "vocab": "vocab",
}
"""The module that has each command, or group of commands, under its name."""
_FAILURE, _WRONG_CALL, _INTERRUPTED = 1, 2, 130


def app_with(names: Iterable[str]) -> typer.Typer:
    app = typer.Typer(
        name="tsf",
        help="Look into, check, compare and convert checkpoints. A path can also be a URL.",
        epilog="Exits with 0 for success, 1 for damage, a difference or a failure, 2 for a wrong "
        "call.",
        callback=_options,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in names:
        command = getattr(import_module(f"{__package__}.{COMMANDS[name]}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command)
        else:
            app.command()(command)
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        terminal.line(f"tsf {__version__} ({core.name_in_use()} core)")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Without `arguments`, the command is the whole process, and takes those of `sys.argv`."""
    if arguments is not None:
        _run(list(arguments))
    # Most objects come from imports. Looking for garbage among them, on the way and again at the
    # exit, would take a tenth of a short command's time.
    gc.set_threshold(10_000)
    try:
        _run(sys.argv[1:])
    finally:
        gc.freeze()


def _run(arguments: list[str]) -> NoReturn:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda text, *_: terminal.note(text)
                # Only the command that is called is imported and built.
                called = COMMANDS.keys() & arguments[:1]
                app_with(called or COMMANDS)(arguments, prog_name="tsf")
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:
        # Python flushes once more at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (Error, OSError, MemoryError) as error:
        terminal.error(terminal.explain(error))
    except ValueError as error:
        terminal.error(error)
        sys.exit(_WRONG_CALL)
    sys.exit(_FAILURE)
