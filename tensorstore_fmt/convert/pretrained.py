"""A live model or tokenizer from any checkpoint, through its class's own `from_pretrained`.

The class finds the small files in a temporary folder. Where its library has a way to take tensors,
it gets them straight from the checkpoint. Otherwise they are written to that folder too.
"""

import json
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import storage
from ..checkpoints.overtaken import again_if_overtaken
from ..errors import CorruptFile, Mismatch, UnsupportedValue, some
from ..foreign import model_files, model_folders
from ..foreign.document import Document, Target, is_tensor
from ..foreign.model_files import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG
from ..foreign.runs import open_model
from ..format.loop_record import read_loop
from ..format.tensors import PLAIN
from ..format.tree import map_tensors
from ..frameworks.pretrained import adapter_layers
from ..restore import Adaptation, ReadPlan, load_tree, restore
from ..storage import Location

_MODEL_ONLY = ("dtype", "torch_dtype", "quantization_config")


def from_pretrained(
    cls: Any, source: Location, *, base: Location | None = None, **options: Any
) -> Any:
    """Make a model, a tokenizer or a processor of Transformers, diffusers or PEFT.

    Args:
        cls: A class with `from_pretrained`, such as `transformers.AutoModelForCausalLM`.
        source: Anything that `load` reads. A finished run stands for its final weights.
        base: As for `load`.
        **options: For the class's `from_pretrained`, such as `dtype` or `device_map`. `config` is a
            config, or a folder or a checkpoint with one. `peft.PeftModel` takes the
            base model as `model`.

    Returns:
        What the class's `from_pretrained` gives.

    Raises:
        Mismatch: If the source lacks the files that the class needs, or has none of its weights.
        CorruptFile: If the source is damaged.
    """
    if isinstance(cls, type) and not hasattr(cls, "from_pretrained"):
        raise TypeError(
            f"{cls.__name__} has no from_pretrained. If it loads a folder, write one with "
            "`tsf convert SOURCE folder/`. Or build the model, and fill it with load_into."
        )
    if not isinstance(cls, type):
        raise TypeError(
            "The class comes first, as in from_pretrained(transformers.AutoModel, source). To fill "
            "a model that you have built, use load_into."
        )
    store, path = storage.locate(source)

    def attempt() -> Any:
        with ExitStack() as cleanup, open_model(source, base) as document:
            folder = Path(tempfile.mkdtemp(prefix="tsf-"))
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            result = _load(cls, document, folder, dict(options))
            made = result[0] if isinstance(result, tuple) else result
            _name(made, str(folder), str(store.public(path)))
            # A tokenizer copies its files when it is saved, and offloaded weights stay in theirs.
            if hasattr(made, "vocab_file") or "disk" in _devices(made):
                weakref.finalize(made, cleanup.pop_all().close)
            return result

    return again_if_overtaken(attempt, [source], source)


def _load(cls: Any, document: Document, folder: Path, options: dict[str, Any]) -> Any:
    import torch

    settings = model_files.settings_in(document.metadata)
    if not options.get("trust_remote_code"):
        for name, text in settings.items():
            if model_files.without_code(content := model_files.parsed(text)) != content:
                raise UnsupportedValue(
                    f"The {name} in {document.path} names a kernel to fetch or a module to import. "
                    "If you trust it, pass trust_remote_code=True."
                )
    library = {kind.__module__.partition(".")[0] for kind in cls.__mro__}
    if cls.__name__.startswith("Auto"):
        options.setdefault("trust_remote_code", False)  # Otherwise it asks on the terminal.
    is_auto_model = re.match("Auto.*(Model|Backbone)", cls.__name__)
    if not (issubclass(cls, torch.nn.Module) or is_auto_model):
        files = document.small_files()
        if "Tokenizer" in cls.__name__ and not model_files.has_tokenizer(files):
            raise Mismatch(
                f"{document.path} holds no tokenizer. One comes from a model's folder, or from a "
                "base whose vocabulary is still the model's. To store your own, save the model and "
                "the tokenizer to one folder with save_pretrained, and `tsf pack` that folder."
            )
        _write_small(folder, settings, files)
        try:
            return cls.from_pretrained(str(folder), **options)
        except OSError as error:
            held = some([*settings, *files], 12) or "none"
            raise Mismatch(
                f"{document.path} lacks a file that {cls.__name__} needs. It has: {held}."
            ) from error

    if (given := options.get("config")) is not None and "peft" not in library:
        is_path = isinstance(given, str | os.PathLike)
        if is_path or "transformers" not in library:
            settings[CONFIG] = _text_of_config(options.pop("config"))
        else:
            settings[CONFIG] = given.to_json_string()
    if not settings.keys() & {CONFIG, ADAPTER_CONFIG} and "config" not in options:
        raise Mismatch(
            f"{document.path} holds no config.json, so the model's architecture is unknown. Give "
            "it as config=, or build the model and use load_into."
        )
    if "peft" in library and ADAPTER_CONFIG not in settings and "config" not in options:
        raise Mismatch(f"{document.path} holds no adapter_config.json, which {cls.__name__} needs.")
    stored = model_folders.state_of(document)
    weights = model_folders.as_peft_model(stored, document)
    if "peft" not in library and CONFIG in settings and model_folders.has_peft_base(weights):
        return _with_adapter(cls, replace(document, tree=stored), settings, folder, options)
    document = replace(document, tree=weights, metadata={**document.metadata, **settings})
    is_quantized = "quantization_config" in model_files.parsed(settings.get(CONFIG))
    is_adapter = "peft" in library or model_folders.is_adapter(settings, weights)
    loop = document.file and read_loop(document.file.lazy(), document.path)
    if loop and loop.left_out and not is_adapter:
        raise Mismatch(
            f"{document.path} leaves out the frozen parameters {some(loop.left_out, 3)}. Load the "
            "model that the run started from, and fill it with load_into(..., strict=False)."
        )
    is_custom = options.get("trust_remote_code") and "auto_map" in settings.get(CONFIG, "")
    if "transformers" in library and not (is_quantized or is_adapter or is_custom):
        settings.pop(ADAPTER_CONFIG, None)
        _write_small(folder, settings, {})
        return _of_transformers(cls, document, folder, options)
    if "diffusers" in library and not is_quantized and _takes_tensors(cls, options):
        _write_small(folder, settings, {})
        return _of_diffusers(cls, document, folder, options)
    target = Target(*storage.locate(folder), overwrite=True, shard_bytes=1 << 62, durable=False)
    model_folders.write_for_loading(document, target, as_adapter=is_adapter)
    first = [options.pop("model")] if "model" in options else []
    if not first and cls.__name__.startswith("Peft"):
        raise TypeError(f"{cls.__name__} needs the model to adapt. Give it as model=.")
    return cls.from_pretrained(*first, str(folder), **options)


def _text_of_config(config: Any) -> str:
    if not isinstance(config, str | os.PathLike):
        return json.dumps(dict(config))
    if (path := Path(config, CONFIG) if os.path.isdir(config) else Path(config)).suffix == ".json":
        with suppress(FileNotFoundError):
            return path.read_text("utf-8")
    with open_model(config) as document:
        if (text := model_files.settings_in(document.metadata).get(CONFIG)) is None:
            raise Mismatch(f"config= names {document.path}, which holds no config.json.")
        return text


def _write_small(folder: Path, settings: Mapping[str, str], files: Mapping[str, bytes]) -> None:
    small = {name: data for name, data in files.items() if model_files.travels(name)}
    for name, data in (small | {name: text.encode() for name, text in settings.items()}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


class _Arriving(Mapping[str, Any]):
    """A state dict whose values can be had once `wait` has returned."""

    def __init__(self, values: dict[str, Any], wait: Callable[[], object]) -> None:
        self._values, self._wait = values, wait

    def __getitem__(self, name: str) -> Any:
        self._wait()
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


@contextmanager
def _reading(document: Document, *, mmap: bool) -> Iterator[Mapping[str, Any]]:
    """A state dict that is read and checked while the block runs. Damage is raised by its end."""
    from concurrent.futures import ThreadPoolExecutor  # It would slow each command's start.

    tree = map_tensors(document.tree, lambda tensor: tensor.with_options(PLAIN))
    if not all(map(is_tensor, tree.values())):  # Such values are made of what has been read.
        yield load_tree(tree, document.path, framework="torch")
        return
    try:
        (reads := ReadPlan(document.path, framework="torch", mmap=mmap)).want(tree)
    except UnsupportedValue:  # Only a plain file can be mapped.
        (reads := ReadPlan(document.path, framework="torch", mmap=(mmap := False))).want(tree)
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(reads.run, in_mappings=True)
        try:
            yield reads.build(tree) if mmap else _Arriving(reads.build(tree), done.result)
        finally:
            if mmap and isinstance(done.exception(), CorruptFile):
                reads.verify()  # The file decides, since the library may have changed a tensor.
            else:
                done.result()


def _of_transformers(cls: Any, document: Document, folder: Path, options: dict[str, Any]) -> Any:
    import transformers

    library: Any = transformers
    wants_info = options.pop("output_loading_info", False)
    with _reading(document, mmap=not options.get("disable_mmap")) as state:
        if (config := options.pop("config", None)) is None:
            # As the Auto classes do: the config takes its own options, and leaves the rest.
            kept = {name: options.pop(name) for name in _MODEL_ONLY if name in options}
            reader = getattr(cls, "config_class", None) or library.AutoConfig
            config, options = reader.from_pretrained(folder, return_unused_kwargs=True, **options)
            options = {name: options[name] for name in options.keys() - {"name_or_path"}} | kept
        if hasattr(cls, "_model_mapping"):
            cls, config = _chosen_by(cls, config)
        if (folder / GENERATION_CONFIG).exists() and "generation_config" not in options:
            options["generation_config"] = library.GenerationConfig.from_pretrained(folder)
        options |= {"config": config, "state_dict": state, "output_loading_info": True}
        model, info = cls.from_pretrained(None, **options)
    _require_some(model, info["missing_keys"], document)
    _separate(model)
    model.name_or_path = model.config.name_or_path = str(folder)
    return (model, info) if wants_info else model


def _chosen_by(auto: Any, config: Any) -> tuple[Any, Any]:
    """The class and the config that an Auto class would take. It takes no state dict itself."""
    from transformers.models.auto import auto_factory

    if type(config) not in auto._model_mapping:
        raise Mismatch(f"{auto.__name__} has no class for a model of the type {config.model_type}.")
    cls = auto_factory._get_model_class(config, auto._model_mapping)  # type: ignore[no-untyped-call]
    is_text_only = cls.config_class is config.sub_configs.get("text_config", ...)
    return cls, config.get_text_config() if is_text_only else config


def _takes_tensors(cls: Any, options: Mapping[str, Any]) -> bool:
    """Whether diffusers would build this very class, and read one file to fill it."""
    is_own = hasattr(cls, "_fix_state_dict_keys_on_load")
    is_legacy = any(kind.__name__ == "LegacyModelMixin" for kind in cls.__mro__)
    plain = {"dtype", "torch_dtype", "low_cpu_mem_usage", "output_loading_info"}
    return is_own and not is_legacy and options.keys() <= plain


def _of_diffusers(cls: Any, document: Document, folder: Path, options: dict[str, Any]) -> Any:
    """diffusers takes no tensors, so it reads an empty file. Its hook for old names adds them."""
    wants_info = options.pop("output_loading_info", False)
    target = Target(*storage.locate(folder), overwrite=True, durable=False)
    model_folders.write_for_loading(replace(document, tree={}), target, as_adapter=False)

    def add_tensors(model: Any, state_dict: dict[str, Any]) -> Any:
        model.__class__ = cls
        state_dict.update(arriving.pop())
        return model._fix_state_dict_keys_on_load(state_dict)

    members = {"_fix_state_dict_keys_on_load": add_tensors, "__module__": cls.__module__}
    loader: Any = type(cls.__name__, (cls,), members)
    with _reading(document, mmap=True) as state:
        arriving = [state]  # The class outlives this call, and must not keep the tensors.
        model, info = loader.from_pretrained(str(folder), output_loading_info=True, **options)
    _require_some(model, info["missing_keys"], document)
    _separate(model)
    return (model, info) if wants_info else model


def _with_adapter(
    cls: Any, document: Document, settings: dict[str, str], folder: Path, options: dict[str, Any]
) -> Any:
    """A whole model with its adapter comes back as it was: wrapped by PEFT, or with its layers."""
    if ADAPTER_CONFIG not in settings:
        raise Mismatch(
            f"{document.path} holds a PEFT model without the adapter's settings. Build the model "
            "with peft.get_peft_model, and use load_into."
        )
    import peft

    _write_small(folder, settings, {})
    adapter = peft.PeftConfig.from_pretrained(str(folder))
    adapter.inference_mode = not options.pop("is_trainable", False)
    (folder / ADAPTER_CONFIG).unlink()
    wrapped = model_folders.as_peft_model(document.tree, document)
    plain = replace(document, tree=model_folders.peft_base(wrapped))
    plain = replace(plain, metadata={n: t for n, t in settings.items() if n != ADAPTER_CONFIG})
    model = _load(
        cls, plain, folder, options | {"disable_mmap": True, "output_loading_info": False}
    )
    model.name_or_path = adapter.base_model_name_or_path
    inner, is_frozen = model, adapter.inference_mode
    if wrapped.keys() == document.tree.keys():
        model = peft.get_peft_model(model, adapter)
    else:
        if hasattr(model, "add_adapter"):
            model.add_adapter(adapter)
        else:
            peft.inject_adapter_in_model(adapter, model)
        if is_frozen:
            model.requires_grad_(False)
    restore(model, document.tree, document.path, adaptation=Adaptation(cast=True))
    merged = set(model_folders.merged_layers(document))
    for name, layer in adapter_layers(inner).items():
        if name in merged:
            layer.merged_adapters[:] = ["default"]
    return model.eval()


def _require_some(model: Any, missing: Any, document: Document) -> None:
    """A library only logs it if no weight fits, and gives a model of random numbers."""
    hidden = (name for name in document.tree if ".base_layer." in name)
    if name := next((n for n in hidden if n.replace(".base_layer.", ".") in missing), None):
        raise Mismatch(
            f"{document.path} holds a model with an adapter's layers, such as {name}, without the "
            "adapter's settings. Build the model with its adapter, and use load_into."
        )
    if (names := dict(model.named_parameters())) and names.keys() <= set(missing):
        raise Mismatch(
            f"{document.path} has no weight of a {type(model).__name__}. It has "
            f"{some(list(document.tree), 3)}, and the model {some(list(names), 3)}. Build the "
            "model and use load_into, which can rename them."
        )


def _separate(model: Any) -> None:
    """What was tied in the checkpoint and is not in the model must not share memory."""
    seen = set()
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor.data).__name__ == "Tensor" and (address := tensor.data_ptr()):
            if address in seen:
                tensor.data = tensor.data.clone()
            seen.add(address)


def _name(made: Any, folder: str, source: str) -> None:
    """The temporary folder's name must not end up in a saved config."""
    if hasattr(made, "register_to_config"):
        made.register_to_config(_name_or_path=source)
        return
    for holder in (made, getattr(made, "config", None), getattr(made, "tokenizer", None)):
        if getattr(holder, "name_or_path", None) == folder:
            with suppress(AttributeError):
                holder.name_or_path = source  # type: ignore[union-attr]


def _devices(made: Any) -> Any:
    return (getattr(made, "hf_device_map", None) or {}).values()
