"""Arguments that several commands share. Paths are strings, since a Path would mangle a URL."""

import re
from collections.abc import Iterable
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import typer

from ..foreign import formats
from ..format.weights import CHOICES


def _choices(name: str, values: Iterable[str]) -> Any:
    return StrEnum(name, {value: value for value in values})


if TYPE_CHECKING:
    Format: TypeAlias = str
    Which: TypeAlias = str
else:
    Format, Which = _choices("Format", formats.TARGETS), _choices("Which", CHOICES)


def path(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text, show_default=False)


Source = Annotated[str, path("SOURCE", "A file of any format, a run's or a model's directory.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", "--force", "-f", help="Replace the target.")
]
Compress = Annotated[bool, typer.Option("--compress", help="Compress without loss.")]
CompressSmall = Annotated[
    bool,
    typer.Option(
        "--compress-small", help="Compress about 1% more, and slowly. Release 1.0 can read it."
    ),
]
Base = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="The base of a file of differences, if not beside it."),
]
Keys = Annotated[
    list[str] | None,
    typer.Option("--key", "-k", metavar="KEY", help="Take this subtree; a/b goes deeper."),
]
Weights = Annotated[Which | None, typer.Option(help="Take one of a run's models.")]
To = Annotated[Format | None, typer.Option(help="The target's format, if not by its suffix.")]
Pattern = Annotated[
    str,
    typer.Option(
        "--pattern",
        metavar="PATTERN",
        help="How a tiktoken source splits text: gpt2, cl100k, o200k or a regular expression.",
    ),
]
Filters = Annotated[
    list[str] | None,
    typer.Option(
        "--filter",
        metavar="PATTERN",
        help="Only names that contain this, or match it if it has * or ?. Can be repeated.",
    ),
]


def byte_count(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(text).lower())
    if found is None:
        raise typer.BadParameter(f"{text!r} is not a size such as 500MB or 2GiB.")
    power = " kmgt".index(found[2] or " ")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)
