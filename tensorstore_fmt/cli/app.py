"""The table of commands, and the entry point, where failures become messages and exit statuses."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from .. import __version__
from ..display import terminal
from ..errors import Error
from ..runtime import core
from . import converting, diffing, inspecting, managing, plotting, rewinding, verifying, vocab

_FAILURE, _WRONG_CALL, _INTERRUPTED = 1, 2, 130

app = typer.Typer(
    name="tsf",
    help="Look into, check, compare and convert checkpoints. A path can also be a URL.",
    epilog="Exits with 0 for success, 1 for damage, a difference or a failure, 2 for a wrong call.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(inspecting.inspect)
app.command()(managing.status)
app.command()(verifying.verify)
app.command()(diffing.diff)
app.command()(converting.convert)
app.command()(converting.pack)
app.command()(converting.average)
app.command()(rewinding.rewind)
app.command()(managing.prune)
app.command()(plotting.plot)
app.add_typer(vocab.app)


def _show_version(wanted: bool) -> None:
    if wanted:
        terminal.line(f"tsf {__version__} ({core.name_in_use()} core)")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda text, *_: terminal.note(text)
                app(sys.argv[1:] if arguments is None else list(arguments), prog_name="tsf")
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
