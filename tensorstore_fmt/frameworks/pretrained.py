"""The settings of a live model of Transformers, PEFT or diffusers, without importing those."""

import json
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..runtime.secrets import without_secrets
from . import unwrapped_model, without_wrappers

ADAPTERS = "tensorstore_fmt.adapters"
"""The key in the metadata for what a state dict does not say of a live model's adapters."""
PEFT_ROOT = "base_model.model."


def is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def with_settings(tree: Any, metadata: Any) -> Any:
    """A save's metadata, with the settings of a model that is its tree or its entry "model"."""
    settings = model_settings(tree.get("model") if type(tree) is dict else tree)
    is_valid = isinstance(metadata, Mapping | None)
    return settings | dict(metadata or {}) if settings and is_valid else metadata


def model_settings(model: Any) -> dict[str, str]:
    """The JSON files that its `save_pretrained` would write, by name. Any other value has none."""
    model, found = unwrapped_model(model), dict[str, str]()
    with suppress(AttributeError, TypeError, ValueError):  # Odd settings must not stop a save.
        if is_instance(model, "peft.peft_model", "PeftModel"):
            configs, model = model.peft_config, unwrapped_model(model.get_base_model())
            found |= _adapter_settings(configs, model)
        elif has_adapters(model):
            found |= _adapter_settings(model.peft_config, model)
        if is_instance(model, "diffusers.models.modeling_utils", "ModelMixin"):
            found["config.json"] = model.to_json_string()
        elif is_instance(model, "transformers.modeling_utils", "PreTrainedModel"):
            config = json.loads(model.config.to_json_string())
            config["architectures"] = [type(model).__name__.removeprefix("FSDP")]
            if floats := [one.dtype for one in model.parameters() if one.is_floating_point()]:
                config["dtype"] = str(floats[0]).removeprefix("torch.")
            found["config.json"] = json.dumps(config, indent=2, sort_keys=True) + "\n"
            if model.can_generate() and (generation := getattr(model, "generation_config", None)):
                found["generation_config.json"] = generation.to_json_string()
    return {name: without_secrets(text) for name, text in found.items()}


def has_adapters(model: Any) -> bool:
    """Whether PEFT has put layers into it. Merging and unloading can leave their config behind."""
    is_module = is_instance(model, "torch.nn", "Module")
    return is_module and hasattr(model, "peft_config") and bool(adapter_layers(model))


def adapter_layers(model: Any) -> dict[str, Any]:
    return {
        _bare(name): layer
        for name, layer in model.named_modules()
        if is_instance(layer, "peft.tuners.tuners_utils", "BaseTunerLayer")
    }


def _adapter_settings(configs: Mapping[str, Any], model: Any) -> dict[str, str]:
    found = {}
    merged = [name for name, layer in adapter_layers(model).items() if layer.merged]
    if list(configs) == ["default"]:
        adapter = configs["default"].to_dict()
        found["adapter_config.json"] = json.dumps(adapter, indent=2, default=sorted) + "\n"
    if (resized := _resized_layers(model)) or merged or not found:
        found[ADAPTERS] = json.dumps({"names": list(configs), "merged": merged, "resized": resized})
    return found


def _resized_layers(model: Any) -> list[str]:
    """The embeddings, if the config on disk that the model came from has another vocabulary."""
    with suppress(AttributeError, KeyError, OSError, TypeError, ValueError, NotImplementedError):
        path: Any = Path(name := model.name_or_path, "config.json")
        if not path.is_file():
            path = sys.modules["huggingface_hub"].try_to_load_from_cache(name, "config.json")
        before = json.loads(Path(path).read_bytes()) if name else {}
        size = model.config.get_text_config().vocab_size
        if before.get("text_config", before)["vocab_size"] != size:
            layers = model.get_input_embeddings(), model.get_output_embeddings()
            return [_bare(name) for name, layer in model.named_modules() if layer in layers]
    return []


def _bare(path: str) -> str:
    return without_wrappers(f"{path}.").removesuffix(".")


def name_in_file(name: str, adapter: str = "default") -> str:
    """What PEFT's files call a live model's tensor. They leave out the adapter's own name."""
    name = re.sub(rf"(.*?)(\.modules_to_save)?\.{re.escape(adapter)}(?=(\.\w+)?$)", r"\1", name)
    return re.sub(r"(?<=magnitude_vector)\.weight$", "", name)
