"""`tsf convert` and `tsf pack`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from ..convert import conversion
from ..storage.urls import without_credentials
from . import options, terminal

Target = Annotated[
    str, options.path("TARGET", "The file to write, or DIRECTORY/ for Transformers.")
]


def convert(
    source: options.Source,
    target: Target,
    key: options.Keys = None,
    weights: options.Weights = None,
    to: options.To = None,
    overwrite: options.Overwrite = False,
    compress: options.Compress = False,
    skip_unsupported: Annotated[
        bool, typer.Option("--skip-unsupported", help="Leave out what the target cannot hold.")
    ] = False,
    untie: Annotated[
        bool, typer.Option("--untie", help="Write a tied tensor under each of its names.")
    ] = False,
    shard_size: Annotated[
        int,
        typer.Option(
            parser=options.byte_count, metavar="SIZE", help="The largest shard in a directory."
        ),
    ] = "5GB",  # type: ignore[assignment]
    pattern: options.Pattern = "",
    as_json: options.AsJson = False,
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="|".join(conversion.FLOATS), help="Round floating-point tensors to this type."
        ),
    ] = None,
    compress_small: options.CompressSmall = False,
) -> None:
    """Convert between tsf, safetensors, torch.save, numpy, lamp, tiktoken and tokenizer.json.

    The source's format is recognised by its content, and the target's by its suffix.
    """
    _run(
        source,
        target,
        key,
        as_json,
        to=to and str(to),
        weights=weights and str(weights),
        overwrite=overwrite,
        compress="small" if compress_small else compress,
        skip_unsupported=skip_unsupported,
        untie=untie,
        shard_bytes=shard_size,
        pattern=pattern,
        dtype=dtype,
    )


def pack(
    source: Annotated[str, options.path("SOURCE", "A checkpoint, or a run's directory.")],
    target: Annotated[str, options.path("TARGET", "The .tsf file to write.")],
    key: options.Keys = None,
    weights: options.Weights = None,
    overwrite: options.Overwrite = False,
    compress: options.Compress = False,
    as_json: options.AsJson = False,
    compress_small: options.CompressSmall = False,
) -> None:
    """Make one standalone file of an incremental or sharded checkpoint, or of a subtree."""
    settings = {"weights": weights and str(weights), "overwrite": overwrite}
    codec = "small" if compress_small else compress
    _run(source, target, key, as_json, to="tsf", compress=codec, **settings)


def _run(source: str, target: str, keys: list[str] | None, as_json: bool, **settings: Any) -> None:
    with terminal.progress("Writing") as progress:
        done = conversion.convert(source, target, *keys or (), progress=progress, **settings)
    if as_json:
        terminal.print_json(asdict(done))
        return
    held = f": {terminal.counted(done.tensors, 'tensor')}, {terminal.size(done.tensor_bytes)}"
    route = f"{done.source_format} → {done.target_format}"
    terminal.line(f"Wrote {without_credentials(target)} ({route}){held if done.tensors else ''}.")
