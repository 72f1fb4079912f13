"""`tsf convert`, `tsf pack` and `tsf average`."""

from dataclasses import asdict, replace
from typing import Annotated, Any

import typer

from ..checkpoints.overtaken import again_if_overtaken
from ..convert import averaging, conversion
from ..display import terminal
from ..foreign import formats
from ..foreign.runs import weights_of
from ..format.descriptors import FLOATS
from ..storage.urls import without_credentials
from . import options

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
        typer.Option(metavar="|".join(FLOATS), help="Round floating-point tensors to this type."),
    ] = None,
    compress_small: options.CompressSmall = False,
    base: options.Base = None,
) -> None:
    """Convert between tsf, safetensors, torch.save, numpy, lamp, tiktoken and tokenizer.json.

    The source's format is recognised by its content, and the target's by its suffix.
    """
    with terminal.progress("Writing") as progress:
        done = conversion.convert(
            source,
            target,
            *key or (),
            to=to and str(to),
            weights=weights and str(weights),
            overwrite=overwrite,
            compress="small" if compress_small else compress,
            skip_unsupported=skip_unsupported,
            untie=untie,
            shard_bytes=shard_size,
            pattern=pattern,
            progress=progress,
            dtype=dtype,
            base=base,
        )
    _report(done, target, as_json)


def pack(
    source: Annotated[str, options.path("SOURCE", "A checkpoint, or a run's directory.")],
    target: Annotated[str, options.path("TARGET", "The .tsf file to write.")],
    key: options.Keys = None,
    weights: options.Weights = None,
    overwrite: options.Overwrite = False,
    compress: options.Compress = False,
    as_json: options.AsJson = False,
    compress_small: options.CompressSmall = False,
    base: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Store only the differences from this file or folder."),
    ] = None,
) -> None:
    """Make one standalone file of an incremental or sharded checkpoint, or of a subtree."""
    codec: Any = "small" if compress_small else compress
    to, output = conversion.target_at(target, "tsf", overwrite, codec)
    output = replace(output, base=base)

    def attempt() -> conversion.Conversion:
        opened = formats.open_document(source, base=base, holds=True)
        with (
            opened as found,
            weights_of(found, weights and str(weights), as_copy=not key) as picked,
            terminal.progress("Writing") as show,
        ):
            tree = picked.subtree(key or ())
            return conversion.write(replace(picked, tree=tree), to, output, show)

    _report(again_if_overtaken(attempt, [source], target), target, as_json)


def average(
    sources: Annotated[
        list[str], options.path("SOURCE...", "Checkpoints of any format, oldest first.")
    ],
    target: Annotated[
        str,
        typer.Option(
            "--output", "-o", metavar="TARGET", help="The file to write, or DIRECTORY/ for a model."
        ),
    ],
    last: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="Take the last K steps of each run.")
    ] = None,
    decay: Annotated[
        float, typer.Option(metavar="D", help="Count each one D times as much as the next.")
    ] = 1.0,
    weights: options.Weights = None,
    key: options.Keys = None,
    to: options.To = None,
    overwrite: options.Overwrite = False,
    base: options.Base = None,
    as_json: options.AsJson = False,
) -> None:
    """Average the weights of several checkpoints, or of a run's last steps.

    Of a run it takes the final weights, or the training weights of a step or an unfinished run,
    unless --weights or --key says otherwise.
    """
    to, output = conversion.target_at(target, to and str(to), overwrite)
    if last is None and len(sources) < 2:
        raise ValueError("Give at least two checkpoints, or a run's directory with --last K.")

    def attempt() -> tuple[list[str], conversion.Conversion]:
        taken = [s for run in sources for s in averaging.last_steps(run, last)] if last else sources
        keys, which = tuple(key or ()), weights and str(weights)
        mean = averaging.open_average(taken, keys, which, decay, base)
        with mean as document, terminal.progress("Averaging") as show:
            own = conversion.with_base(output, to, base, is_needed=document.base is not None)
            return taken, conversion.write(document, to, own, show)

    taken, done = again_if_overtaken(attempt, sources, target)
    if not as_json:
        first, final = map(without_credentials, (taken[0], taken[-1]))
        terminal.line(f"Averaged {terminal.counted(len(taken), 'checkpoint')}, {first} to {final}.")
    _report(done, target, as_json)


def _report(done: conversion.Conversion, target: str, as_json: bool) -> None:
    if as_json:
        terminal.print_json(asdict(done))
        return
    held = f": {terminal.counted(done.tensors, 'tensor')}, {terminal.size(done.tensor_bytes)}"
    route = f"{done.source_format} → {done.target_format}"
    terminal.line(f"Wrote {without_credentials(target)} ({route}){held if done.tensors else ''}.")
