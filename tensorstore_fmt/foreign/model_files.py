"""A model's small files, such as its config and its tokenizer, which travel with its weights.

In a file, the `SETTINGS` are texts in the metadata under their own names. The others lie
compressed under one key.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import CorruptFile
from ..format import limits
from ..format.manifest import PACKED_FILES
from ..runtime.secrets import without_secrets

CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG = SETTINGS = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
)
SUBFOLDER = re.compile(r"[0-9]+_[A-Za-z]+|additional_chat_templates")
# By name, since a folder may also hold data, secrets or code, and a file's names cannot be trusted.
_TRAVELS = re.compile(
    r"(tokenizer|(video_|audio_)?(pre)?processor|audio_tokenizer|scheduler|sentence_bert"
    r"|quantize|quantization)_config\.json"
    r"|(tokenizer|tekken|special_tokens_map|added_tokens|chat_template|normalizer|modules"
    r"|config_sentence_transformers|(\w+_)?vocab(-\w+)?)\.json"
    r"|(vocab|merges|dict)\.txt|bpe\.codes|chat_template\.jinja|\w+\.(spm|tiktoken)"
    r"|(tokenizer|spiece|spm(_char)?|sentencepiece(\.bpe)?|tiktoken)\.model"
    r"|[0-9]+_[A-Za-z]+/(config\.json|model\.safetensors)|additional_chat_templates/\w+\.jinja",
    re.ASCII,
)
_HAS_A_VOCABULARY = re.compile(r"^(tokenizer|tekken)|vocab|\.(model|spm|tiktoken)$")
_BESIDE_A_VOCABULARY = re.compile(r"_tokens|merges|^dict|^bpe|^normalizer|chat_template")
_IS_A_CONFIG = re.compile(r"(.*[_/])?config(_sentence_transformers)?\.json")
_NAMES_A_KERNEL = re.compile(r"_?(attn|experts)_implementation(_internal)?")
_DTYPE_SETTING = re.compile(r'("(?:torch_)?dtype":\s*)"(b?float\d\d)"')


def travels(name: object) -> bool:
    return isinstance(name, str) and _TRAVELS.fullmatch(name) is not None


def has_tokenizer(names: Iterable[str]) -> bool:
    return any(map(_HAS_A_VOCABULARY.search, names))


def is_of_a_tokenizer(name: str) -> bool:
    return has_tokenizer([name]) or _BESIDE_A_VOCABULARY.search(name) is not None


def storable(files: Mapping[Any, Any]) -> dict[Any, Any]:
    """Metadata or small files, without the credentials in the configs among them."""

    def clean(name: object, content: Any) -> Any:
        if not isinstance(name, str) or not _IS_A_CONFIG.fullmatch(name):
            return content
        if isinstance(content, bytes):
            text = without_secrets(content.decode(errors="surrogateescape"))
            return text.encode(errors="surrogateescape")
        return without_secrets(content) if isinstance(content, str) else content

    return {name: clean(name, content) for name, content in files.items()}


def settings_in(metadata: Mapping[Any, Any]) -> dict[str, str]:
    return {name: metadata[name] for name in SETTINGS if isinstance(metadata.get(name), str)}


def config_in(metadata: Mapping[Any, Any]) -> dict[str, Any]:
    return parsed(settings_in(metadata).get(CONFIG))


def parsed(text: str | bytes | None) -> dict[str, Any]:
    """The settings in one of those files. Its library reports a malformed one."""
    try:
        content = json.loads(text or "{}")
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def without_code(settings: Any) -> Any:
    """Without the settings that make a library import a module or fetch a kernel unasked."""
    if not isinstance(settings, dict):
        return settings
    return {
        key: without_code(value)
        for key, value in settings.items()
        if not (_NAMES_A_KERNEL.fullmatch(key) and "/" in str(value))
        and not (key == "megatron_config" and value)
    }


def with_files(metadata: Mapping[Any, Any], files: Mapping[str, bytes]) -> Mapping[Any, Any]:
    """The metadata that a `.tsf` file stores."""
    if not (files := {name: data for name, data in files.items() if travels(name)}):
        return metadata
    from zstandard import compress

    return {**metadata, PACKED_FILES: {name: compress(files[name]) for name in sorted(files)}}


def unpacked(packed: object, source: str) -> dict[str, bytes]:
    if not isinstance(packed, dict):
        return {}
    import zstandard

    files, total = {}, 0
    for name in filter(travels, packed):
        try:
            if (size := zstandard.frame_content_size(packed[name])) < 0:
                raise TypeError("it declares no size")
            limits.check("manifest_bytes", total := total + size, f"The small files in {source}")
            files[name] = zstandard.decompress(packed[name])
        except (TypeError, zstandard.ZstdError) as error:
            raise CorruptFile(f"{source} is malformed: its {name} is invalid ({error}).") from None
    return files


def with_dtype(metadata: Mapping[Any, Any], dtypes: Iterable[str]) -> Mapping[Any, Any]:
    """Transformers loads a model in the dtype that its settings name, so name one of these."""
    if not isinstance(text := metadata.get(CONFIG), str) or not (names := list(dtypes)):
        return metadata
    text = _DTYPE_SETTING.sub(
        lambda old: f'{old[1]}"{old[2] if old[2] in names else names[0]}"', text
    )
    return {**metadata, CONFIG: text}
