"""`tsf vocab train|encode|decode`. Text is bytes from end to end."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import IO, Annotated, Any

import typer

from .. import storage
from ..convert import read_vocabulary, token_file, write_vocabulary
from ..convert.conversion import check_target
from ..display import terminal
from ..display.terminal import counted
from ..errors import Mismatch
from ..foreign.document import Target, pieces
from ..foreign.streams import as_file
from ..storage.urls import without_credentials
from ..vocabulary import ByteSegmentEncoding
from . import options

vocab = typer.Typer(
    name="vocab", help="Train a vocabulary, and encode and decode with one.", no_args_is_help=True
)

Vocabulary = Annotated[
    str, options.path("VOCABULARY", "A vocabulary of any format, or a checkpoint that has one.")
]


@vocab.command()
def train(
    texts: Annotated[
        list[str], options.path("TEXT...", "Files to learn from; - is standard input.")
    ],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="The vocabulary to write.")
    ] = "vocabulary.tsf",
    size: Annotated[int, typer.Option(help="How many ids, with bytes and special tokens.")] = 4096,
    max_length: Annotated[int, typer.Option(help="The most bytes in a segment.")] = 16,
    special: Annotated[
        list[str] | None, typer.Option(metavar="TOKEN", help="A special token. Can be repeated.")
    ] = None,
    sample: Annotated[
        int,
        typer.Option(
            parser=options.byte_count, metavar="SIZE", help="How much text to learn from."
        ),
    ] = "4MiB",  # type: ignore[assignment]
    to: options.To = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Learn the byte segments that save the most tokens."""
    check_target(output, to and str(to), overwrite)
    with terminal.progress("Training", in_bytes=False) as progress:
        vocabulary = ByteSegmentEncoding.train(
            _read(texts, lambda done, total: None),
            size,
            max_length,
            special_tokens=special or (),
            sample_bytes=sample,
            progress=progress,
        )
    write_vocabulary(vocabulary, output, to=to and str(to), overwrite=overwrite)
    if vocabulary.size < size:
        terminal.note(f"the text repeats too little to fill {size:,} ids")
    if as_json:
        terminal.print_json({"size": vocabulary.size, "special_tokens": vocabulary.special_tokens})
    else:
        terminal.line(f"Wrote {without_credentials(output)}: {counted(vocabulary.size, 'id')}.")


@vocab.command()
def encode(
    vocabulary: Vocabulary,
    texts: Annotated[
        list[str] | None, options.path("[TEXT]...", "Files to encode as one; else standard input.")
    ] = None,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="A .npy, .tsf or raw token file."),
    ] = None,
    special: Annotated[bool, typer.Option(help="Recognise the text of special tokens.")] = True,
    key: options.Keys = None,
    pattern: options.Pattern = "",
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Turn text into ids: printed, or streamed to a token file."""
    encoding = read_vocabulary(vocabulary, *key or (), pattern=pattern)
    try:
        if output is None:
            corpus = _read(texts or ["-"], lambda done, total: None)
            _print_ids(encoding.encode_stream(corpus, special=special), as_json)
            return
        with terminal.progress("Encoding") as progress:
            corpus = _read(texts or ["-"], progress)
            count = token_file.write_tokens(
                encoding, corpus, output, special=special, overwrite=overwrite
            )
    except ValueError as error:
        raise Mismatch(f"Cannot encode: {error}.") from None
    data_type = token_file.token_type(encoding).name
    if as_json:
        terminal.print_json({"tokens": count, "dtype": data_type})
    else:
        terminal.line(
            f"Wrote {without_credentials(output)}: {counted(count, 'token')} as {data_type}."
        )


@vocab.command()
def decode(
    vocabulary: Vocabulary,
    tokens: Annotated[
        str, options.path("[TOKENS]", "A token file, or printed ids; else standard input.")
    ] = "-",
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="The text file to write.")
    ] = None,
    key: options.Keys = None,
    pattern: options.Pattern = "",
    overwrite: options.Overwrite = False,
) -> None:
    """Turn ids back into the bytes of the text."""
    encoding = read_vocabulary(vocabulary, *key or (), pattern=pattern)
    if tokens == "-":
        ids = token_file.parse_printed(sys.stdin.buffer, "standard input")
    else:
        ids = token_file.read_tokens(encoding, tokens)
    texts = map(encoding.decode, ids)
    try:
        if output is not None:
            Target(*storage.locate(output), overwrite).write(pieces(texts))
        elif sys.stdout.isatty():
            terminal.print_text(texts)
        else:
            sys.stdout.buffer.writelines(texts)
    except ValueError as error:
        raise Mismatch(
            f"Cannot decode: {error}. Is it the vocabulary that encoded these?"
        ) from None


def _read(paths: list[str], progress: Callable[[int, int], object]) -> Iterator[bytes]:
    paths = list(map(os.path.expanduser, paths))
    # A missing last file should not cost the work on the others.
    sizes = [_size(path) for path in paths]
    done, total = 0, 0 if None in sizes else sum(filter(None, sizes))
    for path, size in zip(paths, sizes, strict=True):
        with ExitStack() as stack:
            file: IO[bytes]
            if size is not None:
                file = as_file(stack.enter_context(closing(storage.open_reader(path))))
            else:
                file = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            while block := file.read(1 << 20):
                yield block
                progress(done := done + len(block), total)


def _size(path: str) -> int | None:
    """None for standard input or a pipe."""
    if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        return None
    with closing(storage.open_reader(path)) as reader:
        return reader.size


def _print_ids(blocks: Iterator[Any], as_json: bool) -> None:
    separator, first = ", " if as_json else " ", True
    sys.stdout.write("[" if as_json else "")
    for ids in filter(len, blocks):
        sys.stdout.write(("" if first else separator) + separator.join(map(str, ids.tolist())))
        first = False
    sys.stdout.write("]\n" if as_json else "\n")
