"""The settings of a live model of Transformers, PEFT or diffusers, without importing those."""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from . import unwrapped_model


def is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def with_settings(tree: Any, metadata: Any) -> Any:
    """A save's metadata, with the settings of a model that is its tree or its entry "model"."""
    settings = model_settings(tree.get("model") if type(tree) is dict else tree)
    is_valid = isinstance(metadata, Mapping | None)
    return settings | dict(metadata or {}) if settings and is_valid else metadata


def model_settings(model: Any) -> dict[str, str]:
    """The JSON files that its `save_pretrained` would write, by name. Any other value has none."""
    model, found = unwrapped_model(model), {}
    with suppress(AttributeError, TypeError, ValueError):  # Odd settings must not stop a save.
        if is_instance(model, "peft.peft_model", "PeftModel"):
            if list(model.peft_config) == ["default"]:
                adapter = model.peft_config["default"].to_dict()
                found["adapter_config.json"] = json.dumps(adapter, indent=2, default=sorted) + "\n"
            model = unwrapped_model(model.get_base_model())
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
    return found
