"""A model's folder, as Transformers, diffusers and PEFT read it: shards, index and small files."""

import errno
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

from ..errors import Error, Mismatch, UnsupportedValue, some
from ..format.manifest import FormatViolation, require
from ..format.tensors import LazyTensor
from ..format.tree import unwrapped
from ..frameworks import REPLICATED, without_wrappers
from ..frameworks.pretrained import ADAPTERS, PEFT_ROOT, name_in_file
from ..pipeline.bases import refuse_if_base
from ..storage import Reader
from . import formats, model_files
from .document import Converter, Document, Input, Target, Writing, by_dotted_name, notify, pieces
from .model_files import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG
from .safetensors import lacks, prepare, writing
from .streams import read_all

_TRANSFORMERS, _DIFFUSERS, _PEFT = "model", "diffusion_pytorch_model", "adapter_model"
_SHARD = r"-\d{5}-of-\d{5}"
# How PEFT names a live model's tensors. In an adapter's file, the adapter's own name is left out.
_OF_THE_BASE = re.compile(r"\.(base_layer|original_module)(?=\.)")
_OF_THE_ADAPTER = re.compile(r"(\.modules_to_save)?\.default(?=\.|$)")


def _read_index(source: Input) -> Document:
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

    checks = [shard.check for shard in shards if shard.check is not None]

    def check() -> None:
        for check_shard in checks:
            check_shard()

    losses = [loss for shard in shards for loss in shard.losses]
    if differing := {k for shard in shards for k, v in shard.metadata.items() if metadata[k] != v}:
        losses.append(f"only the last shard's metadata is kept for {some(sorted(differing))}")
    own = source.json.get("metadata")
    if isinstance(own, dict) and (lost := [key for key in own if not key.startswith("total_")]):
        losses.append(f"the index's own metadata is left out: {some(lost)}")
    whole_check = check if len(checks) == len(shards) else None
    return Document("huggingface", tensors, metadata, whole_check, losses=losses)


def state_of(document: Document) -> dict[str, Any]:
    """A state dict without wrappers' names. It may lie under "model" or "state_dict"."""
    tree = unwrapped(document.tree)
    if isinstance(tree, dict):
        inner = unwrapped(tree.get("model", tree.get("state_dict")))
        tree = inner if isinstance(inner, dict) else tree
    if not isinstance(tree, dict) or not tree or not all(type(name) is str for name in tree):
        raise Mismatch(f"{document.path} holds no state dict. Pick one with `tsf pack --key`.")
    return _without_wrappers(tree)


def _without_wrappers(state: Mapping[str, Any]) -> dict[str, Any]:
    bare = {without_wrappers(name): value for name, value in state.items()}
    if all(name.startswith(f"{REPLICATED}.") for name in bare):
        bare = {name.partition(".")[2]: value for name, value in bare.items()}
    return bare if len(bare) == len(state) else dict(state)


def as_peft_model(state: Mapping[str, Any], document: Document) -> dict[str, Any]:
    """A state with a library's own `add_adapter` under the names that a `PeftModel` gives it."""
    if (names := _adapters_in(document, "names")) not in ([], ["default"]):
        raise UnsupportedValue(
            f"{document.path} holds a model with the adapters {some(list(map(repr, names)))}, and "
            "only a single one named 'default' can be loaded or exported. Build the model with its "
            "adapters, fill it with load_into, and call its save_pretrained."
        )
    is_injected = ADAPTER_CONFIG in document.metadata and any(map(_OF_THE_ADAPTER.search, state))
    if not is_injected or any(name.startswith((PEFT_ROOT, "prompt_e")) for name in state):
        return dict(state)
    return {PEFT_ROOT + name: value for name, value in state.items()}


def merged_layers(document: Document) -> list[str]:
    """The layers whose own weights have the adapter's change in them already."""
    return _adapters_in(document, "merged")


def _adapters_in(document: Document, key: str) -> list[str]:
    text = document.metadata.get(ADAPTERS)
    found = model_files.parsed(text).get(key) if isinstance(text, str) else None
    return list(map(str, found)) if isinstance(found, list) else []


def has_peft_base(state: Mapping[str, Any]) -> bool:
    """Whether it is the whole state of a live PEFT model."""
    layers = (name for name in peft_base(state) if not name.endswith("bias"))
    has_layers = any(f"{PEFT_ROOT}{name}" not in state for name in layers)
    return has_layers and any(map(_OF_THE_ADAPTER.search, state))


def peft_base(state: Mapping[str, Any]) -> dict[str, Any]:
    """The base model's part of a live PEFT model's state, under the base model's names."""
    return {
        _OF_THE_BASE.sub("", name.removeprefix(PEFT_ROOT)): value
        for name, value in state.items()
        if name.startswith(PEFT_ROOT) and not _OF_THE_ADAPTER.search(name)
    }


def is_adapter(settings: Mapping[str, Any] | Sequence[str], state: Mapping[str, Any]) -> bool:
    is_pefts = any(name.startswith((PEFT_ROOT, "prompt_e")) for name in state)
    return ADAPTER_CONFIG in settings and (CONFIG not in settings or is_pefts)


def _as_adapter(state: dict[str, LazyTensor], document: Document) -> dict[str, LazyTensor]:
    """A live PEFT model's adapter under the names in PEFT's files. A saved one stays as it is."""
    if not (live := list(filter(_OF_THE_ADAPTER.search, state))):
        return state
    if unknown := [name for name in live if not re.search(r"\.(lora_|ia3_|modules_to)", name)]:
        raise UnsupportedValue(
            f"Only PEFT knows what to call {some(unknown, 3)} in a file. Build the model, fill it "
            "with load_into, and call its save_pretrained."
        )
    if has_peft_base(state):
        trained = str(model_files.parsed(document.metadata.get(ADAPTER_CONFIG)).get("bias"))
        ending = {"all": "bias", "lora_only": ".base_layer.bias"}.get(trained, ())
        resized = tuple(f"{PEFT_ROOT}{layer}." for layer in _adapters_in(document, "resized"))
        biases = (name for name in state if name.endswith(ending))
        tables = (n for n in state if n.startswith(resized) and ".original_module." not in n)
        state = {name: state[name] for name in (*live, *biases, *tables)}
    return {name_in_file(name): tensor for name, tensor in state.items()}


def write_for_loading(document: Document, target: Target, *, as_adapter: bool) -> None:
    """Write a folder that a library is about to read, and that nobody else sees."""
    state = by_dotted_name(document.tree)
    settings = model_files.settings_in(document.metadata)
    settings.pop(CONFIG if as_adapter else ADAPTER_CONFIG, None)
    metadata = {
        key: text for key, text in document.metadata.items() if type(key) is type(text) is str
    }
    metadata = {"format": "pt"} | {
        k: v for k, v in metadata.items() if k not in model_files.SETTINGS
    }
    stem = _PEFT if as_adapter else _stem(settings.get(CONFIG), ())
    files = {
        f"{stem}.safetensors": writing(
            _as_adapter(state, document) if as_adapter else state, metadata
        )
    }
    small = {n: data for n, data in document.small_files().items() if model_files.travels(n)}
    small |= {name: text.encode() for name, text in settings.items()}
    _commit(target, files | {name: pieces([data]) for name, data in small.items()}, [])


def _stem(config: str | bytes | None, present: Sequence[str]) -> str:
    if config is None:
        return _DIFFUSERS if any(name.startswith(_DIFFUSERS) for name in present) else _TRANSFORMERS
    return _DIFFUSERS if "_class_name" in model_files.parsed(config) else _TRANSFORMERS


def _write_directory(document: Document, target: Target) -> dict[str, LazyTensor]:
    store, directory = target.store, target.path
    present = formats.with_subfolders(store, directory, store.names(directory))
    settings = model_files.settings_in(document.metadata)
    metadata = {key: value for key, value in document.metadata.items() if key not in settings}
    state = _without_wrappers(named := by_dotted_name(document.tree))
    if wrapped := [name for name in named if name not in state]:
        notify(f"the prefixes of wrappers are taken out of names such as {wrapped[0]:.200}")
    state = as_peft_model(state, document)
    others = document.small_files()
    if "modules.json" in others and all(re.match(r"[0-9]+\.", name) for name in state):
        raise UnsupportedValue(
            f"{document.path} holds the state of a whole SentenceTransformer, which only that "
            "class can divide among its folders. Build it, fill it with load_into, and save it."
        )
    if is_adapter(settings or present, state):
        if has_peft_base(state):
            notify("a folder for PEFT holds only the adapter, so the base model is left out")
        elif CONFIG in settings:
            notify(f"a folder for PEFT holds only the adapter, so {CONFIG} is left out")
        stem, state = _PEFT, _as_adapter(state, document)
        settings.pop(CONFIG, None)  # Transformers would look for a whole model beside it.
    else:
        stem = _stem(settings.get(CONFIG) or _own_config(target, present), present)
    pattern = rf"{stem}({_SHARD})?\.safetensors(\.index\.json)?"
    old = sorted(name for name in present if re.fullmatch(pattern, name))
    if old and not target.overwrite:
        raise FileExistsError(
            errno.EEXIST, "File exists", str(store.public(store.join(directory, old[0])))
        )
    if stem != _PEFT and CONFIG in present and CONFIG not in settings:
        _require_same_model(document, state, target, old)
    if stem == _TRANSFORMERS:
        state, texts = prepare(state, metadata)
    else:  # The others tie nothing again.
        texts = prepare({}, metadata)[1]
        if len({tensor.identity for tensor in state.values()}) < len(state):
            notify("the target has no ties, so a tied tensor is written under each of its names")
    # PEFT knows no shards.
    files = _weight_files(state, texts, 1 << 62 if stem == _PEFT else target.shard_bytes, stem)
    small = {name: text.encode() for name, text in settings.items()} | others
    for name, content in small.items():
        if name in present and not target.overwrite:
            notify(f"the directory's own {name} is kept, in place of the source's")
        else:
            files[name] = pieces([content])
    if stem != _PEFT and CONFIG not in (*files, *present):
        notify(
            "the source has no config.json, which Transformers needs. Write it with "
            "model.config.save_pretrained(directory)"
        )
    if stem == _TRANSFORMERS and ADAPTER_CONFIG in present and ADAPTER_CONFIG not in files:
        notify("the directory also holds an adapter, which Transformers puts on these weights")
    stale = [name for name in present if name not in small and _is_superseded(name, small)]
    if stale := stale if target.overwrite else []:
        notify(f"the earlier model's other files are removed: {some(sorted(stale))}")
    _commit(target, files, old, stale)
    return state


def _is_superseded(name: str, small: Mapping[str, bytes]) -> bool:
    """Whether a library would use this file of a folder together with the new ones."""
    if name == GENERATION_CONFIG:
        return CONFIG in small
    if not model_files.travels(name):
        return False
    if model_files.is_of_a_tokenizer(name):
        return model_files.has_tokenizer(small)
    return CONFIG in small and any(map(model_files.travels, small))


def _require_same_model(
    document: Document, state: Mapping[str, Any], target: Target, old: Sequence[str]
) -> None:
    """With the folder's own config, a library would load weights of other names as random ones."""

    def open_beside(name: str) -> Reader:
        return target.store.open_reader(target.store.join(target.path, name))

    def names(of: Mapping[str, Any]) -> set[str]:  # With and without a base model's prefix.
        return {*of, *(name.partition(".")[2] for name in of)}

    before: dict[str, Any] = {}
    for name in (name for name in old if not re.search(_SHARD, name)):
        with suppress(Error), ExitStack() as opened:  # Damaged weights may be replaced.
            reader = opened.enter_context(closing(open_beside(name)))
            before |= by_dotted_name(formats.read(Input(reader, open_beside, opened)).tree)
    if before and not (names(state) & before.keys() or names(before) & state.keys()):
        raise Mismatch(
            f"{document.path} has no config.json, and the directory's is for other weights. The "
            f"source has {some(list(state), 3)}, and the directory {some(list(before), 3)}. Pick "
            "the model with --key, or write to another directory."
        )


def _own_config(target: Target, present: Sequence[str]) -> bytes | None:
    if CONFIG not in present:
        return None
    with closing(target.store.open_reader(target.store.join(target.path, CONFIG))) as reader:
        return read_all(reader)


def _commit(
    target: Target, files: dict[str, Writing], old: Sequence[str], stale: Sequence[str] = ()
) -> None:
    """The folder has the old model, the new one or none that loads, wherever this is stopped.

    So the files by which a library finds the old weights go first, and the new one comes last.
    """
    store, at = target.store, partial(target.store.join, target.path)
    for folder in {name.rpartition("/")[0] for name in files}:
        store.make_directory(at(folder) if folder else target.path)
    entries = [name for name in old if not re.search(_SHARD, name)]
    for name in old:
        refuse_if_base(store, at(name))
    if list(files) == entries:
        entries = []  # One rename replaces it.

    def hide_the_old() -> None:
        for name in entries:
            store.rename(at(name), at(f".{name}.replaced"))
        for name in stale:
            store.remove(at(name))
        if entries:
            store.sync(target.path)

    target.write_files({at(name): writing for name, writing in files.items()}, hide_the_old)
    for name in (*(f".{name}.replaced" for name in entries), *(set(old) - files.keys())):
        store.remove(at(name))


def _weight_files(
    tensors: dict[str, LazyTensor], metadata: dict[str, str], shard_bytes: int, stem: str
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
        return {f"{stem}.safetensors": writing(tensors, metadata)}
    named = {
        f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors": shard
        for number, shard in enumerate(shards, 1)
    }
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: file for file, shard in named.items() for name in shard},
    }
    files = {file: writing(shard, metadata) for file, shard in named.items()}
    return {
        f"{stem}.safetensors.index.json": pieces([json.dumps(index, indent=2).encode()]),
        **files,
    }


DIRECTORY = Converter(_read_index, _write_directory, lacks)
