"""A Hugging Face model directory: weights in one file or in shards with an index, and settings."""

import errno
import json
import os
import re
from dataclasses import replace
from typing import Any

from ..errors import CorruptFile, some
from ..format.manifest import FormatViolation, require
from ..format.tensors import LazyTensor
from . import formats, safetensors_file
from .document import Converter, Document, Input, Target, Writing, notify, pieces
from .streams import parse_json, read_text

# These travel in the metadata under their own names, so that an export can write them again.
SETTINGS = ("config.json", "generation_config.json", "adapter_config.json")
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def read(source: Input) -> Document:
    """The shards that an index names, as one."""
    places = source.json["weight_map"]
    valid = isinstance(places, dict) and all(isinstance(name, str) for name in places.values())
    require(valid, "its weight_map is not a map from tensors to files")
    tensors: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    shards = []
    for name in sorted(set(places.values())):
        shard = formats.read(source.beside(name), allowed=("safetensors", "torch"))
        require(isinstance(shard.tree, dict), f"{name!r} is not a map of tensors")
        if twice := sorted(map(str, tensors.keys() & shard.tree.keys())):
            raise FormatViolation(f"more than one shard holds {some(twice)}")
        tensors.update(shard.tree)
        metadata.update(shard.metadata)
        shards.append(shard)
    if missing := sorted(places.keys() - tensors.keys()):
        raise FormatViolation(f"its shards lack {some(missing)}")

    def check() -> None:
        for shard in shards:
            shard.check()

    return Document("huggingface", tensors, metadata, check)


def with_settings(document: Document, source: Input, names: list[str]) -> Document:
    settings = {}
    for name in (name for name in SETTINGS if name in names):
        try:
            content = parse_json(read_text(source.beside(name).reader), name)
        except FormatViolation as broken:
            raise CorruptFile(f"{name}, beside {document.path}, is not valid: {broken}.") from None
        settings[name] = json.dumps(content, indent=2) + "\n"
    used = {os.path.basename(reader.name) for reader in source.opened}
    ignored = sorted(name for name in names if name not in used and not name.startswith("."))
    return replace(document, metadata={**document.metadata, **settings}, ignored=ignored)


def write(document: Document, target: Target) -> None:
    store, directory = target.store, target.path
    present = store.names(directory)
    old = sorted(filter(_WEIGHTS.fullmatch, present))
    if old and not target.overwrite:
        raise FileExistsError(
            errno.EEXIST, "File exists", str(store.public(store.join(directory, old[0])))
        )
    metadata = dict(document.metadata)
    settings = {n: metadata.pop(n) for n in SETTINGS if isinstance(metadata.get(n), str)}
    files = _weight_files(*safetensors_file.prepare(document.tree, metadata), target.shard_bytes)
    for name, text in settings.items():
        if name in present and not target.overwrite:
            notify(f"the directory's own {name} is kept, in place of the source's")
        else:
            files[name] = pieces([text.encode()])
    if SETTINGS[0] not in (*files, *present):
        notify(
            "the source has no config.json, which Transformers needs. Write it with "
            "model.config.save_pretrained(directory)"
        )
    store.make_directory(directory)
    target.write_files({store.join(directory, name): writing for name, writing in files.items()})
    # Transformers would take an old single file before a new index.
    for name in set(old) - files.keys():
        store.remove(store.join(directory, name))


def _weight_files(
    tensors: dict[str, LazyTensor], metadata: dict[str, str], shard_bytes: int
) -> dict[str, Writing]:
    shards: list[dict[str, LazyTensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > shard_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    if len(shards) == 1:
        return {_SINGLE: safetensors_file.writing(tensors, metadata)}
    named = {
        f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard
        for number, shard in enumerate(shards, 1)
    }
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: file for file, shard in named.items() for name in shard},
    }
    files = {file: safetensors_file.writing(shard, metadata) for file, shard in named.items()}
    return {_INDEX: pieces([json.dumps(index, indent=2).encode()]), **files}


DIRECTORY = Converter(read, write, safetensors_file.lacks)
