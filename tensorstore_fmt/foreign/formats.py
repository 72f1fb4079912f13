"""The table of formats, and opening a file or a directory whose format its content tells.

To add a format, write a module with a `Converter`, add its line to `FORMATS`, and have `_recognise`
know its content.
"""

import errno
import io
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

from .. import frameworks
from ..checkpoints import history
from ..checkpoints.resolve import Resolved, file_at, resolve
from ..errors import CorruptFile, LimitExceeded, UnsupportedValue
from ..file import File, digest_of, needed_files
from ..format import header
from ..format.encoding import EncodedTree, encode_tree
from ..format.manifest import FormatViolation
from ..pipeline.base_tensors import BaseTensors
from ..pipeline.bases import IN_USE, BaseAt, BaseOpener
from ..pipeline.folder_files import FolderFiles, Open
from ..pipeline.stored import FileSet
from ..pipeline.writer import write_file
from ..storage import Location, Reader, Store, locate
from . import model_files
from .document import Converter, Document, Input, Target
from .inheriting import inherited
from .model_files import SETTINGS, storable
from .streams import Section, open_archive, parse_json, read_all


@dataclass(frozen=True)
class Format:
    """What is known of a format before its converter is imported."""

    converter: str
    """Its module in this package, and its name there."""
    suffixes: tuple[str, ...] = ()
    nests: bool = False
    """Whether it keeps a tree's structure and ties."""
    has_metadata: bool = False
    compresses: bool = False
    is_target: bool = True


FORMATS = {
    "tsf": Format("formats.TSF", (".tsf",), nests=True, has_metadata=True, compresses=True),
    "safetensors": Format("safetensors.FILE", (".safetensors",), has_metadata=True),
    "huggingface": Format("model_folders.DIRECTORY", ("/", "\\"), has_metadata=True),
    "torch": Format("torch_file.TORCH", (".pt", ".pth", ".pth.tar", ".ckpt", ".bin"), nests=True),
    "dcp": Format("dcp.DCP", nests=True, is_target=False),
    "npz": Format("numpy_files.NPZ", (".npz",), compresses=True),
    "npy": Format("numpy_files.NPY", (".npy",)),
    "lamp": Format("lamp.LAMP"),
    "tiktoken": Format("tiktoken.TIKTOKEN", (".tiktoken",)),
    "tokenizers": Format("tokenizers.TOKENIZER_JSON", (".json",)),
}
TARGETS = [name for name, entry in FORMATS.items() if entry.is_target]
_HEAD_BYTES = 512
# Text may begin with a byte-order mark, and the characters of UTF-16 JSON have zero bytes.
_STARTS = {
    "JSON": rb"[\xef\xbb\xbf\xfe\xff]{0,3}[\s\0]*\{",
    "tiktoken": rb"(\xef\xbb\xbf)?\s*([A-Za-z0-9+/=]{4})+[ \t]+[0-9]+[ \t]*([\r\n]|$)",
    "safetensors": rb'(?s)(?![ -~\r\n]{8}).{8}\{"',
}
_JSON_FORMATS = {
    "weight_map": "huggingface",
    "pre_tokenizer": "tokenizers",
    "added_tokens": "tokenizers",
    **dict.fromkeys(("location", "type", "unknownToken", "activeFactor"), "lamp"),
}
DCP_METADATA = ".metadata"
# What stands for a directory that holds no run, in the order in which its library would look.
MAIN_FILES = (
    r"model\.safetensors",
    r"model\.safetensors\.index\.json",
    r"pytorch_model\.bin",
    r"pytorch_model\.bin\.index\.json",
    r"diffusion_pytorch_model\.safetensors\.index\.json",
    r"diffusion_pytorch_model\.safetensors",
    r"diffusion_pytorch_model\.bin",
    r"adapter_model\.safetensors",
    r"adapter_model\.bin",
    r".*\.safetensors\.index(\.\w+)?\.json",
    r"(?!.*-\d{5}-of-\d{5}).*\.safetensors",  # A shard without its index is no model.
    r".*\.tsf",
    re.escape(DCP_METADATA),
    r"__[0-9]+\.metadata",
    r"__0_0\.distcp",  # Only for the error that says what its folder lacks.
)
_MOST_BASES = 32


def converter(name: str) -> Converter:
    """Imported on first use, since some take longer to import than `tsf inspect` may run."""
    module, _, attribute = FORMATS[name].converter.partition(".")
    found: Converter = getattr(import_module(f"{__package__}.{module}"), attribute)
    return found


def for_target(path: str) -> str | None:
    path = path.lower()
    return next((name for name, entry in FORMATS.items() if path.endswith(entry.suffixes)), None)


def promised_by(store: Store, path: str) -> str | None:
    """The format that a reader expects of a file by its suffix, or by that of a link's target."""
    found = (for_target(name.rstrip("/\\")) for name in (store.absolute(path), path))
    return min(filter(None, found), key=lambda name: name == "tsf", default=None)


def refuse_directory(location: Location) -> None:
    """Refuse to write one file under a name that ends as a directory's does."""
    if os.fspath(location).endswith(("/", os.sep)):
        problem = "Is a directory. Name a file in it, or write a model's folder with `tsf convert`"
        store, path = locate(location)
        raise IsADirectoryError(errno.EISDIR, problem, str(store.public(path)))


def require_suffix(name: str, promised: str | None, to: str) -> None:
    """Refuse to write the format `to` where readers expect another, and may have had a good one."""
    if promised not in (None, to) and (promised, to) != ("tokenizers", "lamp"):  # Both are JSON.
        suffixes = FORMATS[to].suffixes
        advice = f"End the name in {suffixes[0]}" if suffixes else "Choose another suffix"
        raise ValueError(
            f"{name} would hold the format {to}, and its suffix says {promised}. {advice}. "
            "`tsf convert` writes other formats."
        )


@contextmanager
def open_document(
    source: Location, *, pattern: str = "", base: Location | None = None, holds: bool = False
) -> Iterator[Document]:
    """A file of any format, a run's newest checkpoint or a model's directory, as a lazy tree.

    With `holds`, the local files that a checkpoint needs are opened now, and so outlast pruning.
    """
    with ExitStack() as opened:
        read = partial(read_at, opened, holds=holds, pattern=pattern, open_base=opener_of(base))
        yield resolve(source, read, MAIN_FILES)


def base_at(location: Location | None) -> BaseAt | None:
    """The file that a user's `base` stands for."""
    return None if location is None else (*file_at(location, MAIN_FILES)[:2], _read_base)


def opener_of(base: Location | None, depth: int = 0) -> BaseOpener:
    def given(at: Resolved) -> tuple[Reader, Open]:
        store, path = at[:2]
        return store.open_reader(path), lambda name: store.open_reader(store.beside(path, name))

    opens = None if base is None else partial(resolve, base, given, MAIN_FILES)
    return BaseOpener(partial(_read_base, depth=depth), opens)


def _read_base(reader: Reader, open_beside: Open, depth: int = 0) -> BaseTensors:
    with ExitStack() as opened:
        opened.enter_context(closing(reader))
        if depth >= _MOST_BASES:
            raise LimitExceeded(f"{reader.name} ends a chain of more than {_MOST_BASES} bases.")
        document = read(Input(reader, open_beside, opened, open_base=opener_of(None, depth + 1)))
        digest = None if document.file is None else digest_of(document.file)
        return BaseTensors(document.tree, reader, digest, opened)


def encode_model(
    tree: Any,
    metadata: Mapping[Any, Any] | None,
    small_files: Mapping[str, bytes],
    base: Location | None,
) -> EncodedTree:
    """`encode_tree` with a model's small files, and with those that only its base has."""
    encoded = encode_tree(tree, metadata, frameworks.adapt)
    given = metadata = metadata or {}
    if base is not None:
        with open_document(base) as document:
            settings, files = inherited(encoded, metadata, small_files, document)
        metadata, small_files = {**metadata, **settings}, files | dict(small_files)
    whole = model_files.with_files(storable(metadata), storable(small_files))
    if len(whole) == len(given) and all(whole[key] is one for key, one in given.items()):
        return encoded
    return replace(encoded, metadata=encode_tree(None, whole, frameworks.adapt).metadata)


def read_at(opened: ExitStack, found: Resolved, holds: bool = False, **options: Any) -> Document:
    """The file that a source stands for. `opened` takes all that must be closed."""
    store, path, names, *_ = found
    reader = opened.enter_context(closing(store.open_reader(path)))
    held: dict[str, Reader] = {}

    def open_beside(name: str) -> Reader:
        if (one := held.get(name)) is not None:
            return Section(lambda: one, 0, one.size, one.name)
        return store.open_reader(store.beside(path, name))

    file = Input(reader, open_beside, opened, has_fallback=names is not None, **options)
    document = replace(read_whole(file), found=found)
    if document.file is not None:
        for name in needed_files(document.file) if holds and store.requests == 1 else ():
            with suppress(OSError, CorruptFile):  # It is raised if the file is read.
                held[name] = opened.enter_context(closing(open_beside(name)))
        if found.only_best:
            return replace(document, tree=found.narrowed(document.file).lazy(), replicas=None)
        line = history.lineage(history.entries_in(names or ()))
        return replace(document, steps=history.steps_of(line))
    return document if names is None else _with_small_files(document, file, found)


def _with_small_files(document: Document, source: Input, found: Resolved) -> Document:
    """A model's directory is its weights, its settings and the files that travel with them."""
    store, directory, names = found.store, os.path.dirname(found.path), list(found.names or ())
    settings = {}
    for name in (name for name in SETTINGS if name in names):
        try:
            content = parse_json(read_all(source.beside(name).reader), name)
        except FormatViolation as broken:
            raise CorruptFile(f"{name}, beside {document.path}, is not valid: {broken}.") from None
        settings[name] = json.dumps(content, indent=2) + "\n"
    names = with_subfolders(store, directory, names)
    # A module of sentence-transformers may have its weights in a pickle, and those do not travel.
    pickles = {
        safe: name
        for name in names
        if (safe := name.replace("/pytorch_model.bin", "/model.safetensors")) not in names
    }

    def read_small(name: str) -> bytes:
        with closing(source.open_beside(pickles.get(name, name))) as reader, ExitStack() as opened:
            if name not in pickles:
                return read_all(reader)
            from .safetensors import prepare, writing

            tree = read(Input(reader, source.open_beside, opened), allowed=("torch",)).tree
            output: Any = io.BytesIO()
            writing(*prepare(tree, {}))(output)
            return bytes(output.getvalue())

    small = list(filter(model_files.travels, [*names, *pickles]))
    used = {os.path.basename(reader.name) for reader in (source.reader, *source.opened)}
    used.update(pickles.values())
    others = (name for name in names if name not in used and name not in small)
    return replace(
        document,
        metadata={**document.metadata, **settings},
        ignored=sorted(name for name in others if name[0] != "." and not name.endswith(IN_USE)),
        small_files=lambda: {name: read_small(name) for name in small},
    )


def with_subfolders(store: Store, directory: str, names: Sequence[str]) -> list[str]:
    """A directory's listing, with their files in place of the subfolders that a model has."""
    found: list[str] = []
    for name in names:
        inner = store.join(directory, name)
        is_folder = model_files.SUBFOLDER.fullmatch(name) and store.is_directory(inner)
        found += [f"{name}/{one}" for one in store.names(inner)] if is_folder else [name]
    return found


def read_whole(source: Input) -> Document:
    """`read`, with the name and the size of all that was opened."""
    document, reader = read(source), source.reader
    size = reader.size + sum(other.size for other in source.opened)
    return replace(document, path=reader.name, size=size)


def read(source: Input, allowed: tuple[str, ...] | None = None) -> Document:
    """Read an open file as the format that its content shows, if that is one of `allowed`."""
    reader, kind = source.reader, ""
    try:
        if (kind := _recognise(reader)) == "zip":
            source = replace(source, archive=(archive := open_archive(reader)))
            is_torchs = any(name.endswith("/data.pkl") for name in archive.namelist())
            kind = "torch" if is_torchs else "npz"
        # What is no known format counts as ours, whose reader says what else it looks like.
        document = _read_tsf(source) if kind == "tsf" else None
        if allowed is not None and kind not in allowed:
            raise CorruptFile(f"{reader.name} is a {kind} file, not {' or '.join(allowed)}.")
        if kind == "JSON":
            source = replace(source, json=parse_json(read_all(reader), reader.name))
            kind = next((name for key, name in _JSON_FORMATS.items() if key in source.json), "")
        if not kind:
            raise UnsupportedValue(
                f"{reader.name} is JSON, but not an index of shards, a tokenizer.json or one of "
                "lamp's files."
            )
        return document or converter(kind).read(source)
    except FormatViolation as violation:
        what = f"a valid {kind} file" if kind else "valid"
        raise CorruptFile(f"{reader.name} is not {what}: {violation}.") from None


def _recognise(reader: Reader) -> str:
    head = reader.read(0, min(reader.size, _HEAD_BYTES))
    if head.startswith(header.MAGIC):
        return "tsf"
    if reader.name.endswith(".distcp"):  # It would pass for the last of its archives.
        raise CorruptFile(
            f"{reader.name} can only be read through the .metadata beside it, so give its "
            "folder. If that has no .metadata, the save did not finish or the copy left it out."
        )
    signature = header.other_format(head)
    if signature == "pickle" and b"torch.distributed.checkpoint.metadata" in head[:64]:
        return "dcp"
    if signature is not None:
        return "torch" if signature == "pickle" else signature
    return next((kind for kind, start in _STARTS.items() if re.match(start, head)), "tsf")


def _read_tsf(source: Input) -> Document:
    files = FileSet(source.reader, source.open_beside, source.open_base)
    file = source.closing.enter_context(File(files, source.verify, None, source.has_fallback))
    replicas, base = files.root.manifest.replicas, files.root.manifest.base
    name = None if base is None else base.location or base.name
    small = partial(model_files.unpacked, files.packed_files, files.name)
    about: Any = {"file": file, "replicas": replicas, "base": name, "small_files": small}
    return Document("tsf", files.tree, files.metadata, **about)


def _write_tsf(document: Document, target: Target) -> None:
    encoded = encode_model(document.tree, document.metadata, document.small_files(), target.base)
    options: Any = {"compress": target.compress, "exclusive": not target.overwrite}
    write_file(encoded, target.store, target.path, base=base_at(target.base), **options)


def _read_of_folder(reader: Reader, open_beside: Open, opened: ExitStack) -> Any:
    """The file has passed its checksum already."""
    source = Input(reader, open_beside, opened, verify=False)
    return read(source, allowed=("safetensors", "torch", "dcp")).tree


TSF = Converter(_read_tsf, _write_tsf)
FolderFiles.parse = _read_of_folder
