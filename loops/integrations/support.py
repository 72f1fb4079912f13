"""The versions and the set-ups of the libraries that are refused before the first step."""

import re
from importlib import metadata
from typing import Any


def require_version(library: str, oldest: str) -> None:
    """An older version has other private methods, and would pass our overrides by in silence."""
    found = metadata.version(library)
    # Each of the libraries depends on this one.
    from packaging.version import Version

    if Version(found).release < Version(oldest).release:
        raise ImportError(f"{library} is at {found}, and must be at {oldest} or later.")


def refuse_unsupported(accelerator: Any) -> None:
    kind, config = accelerator.distributed_type.value, accelerator.parallelism_config
    problem = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}.get(kind)
    if kind == "FSDP" and not accelerator.is_fsdp2:
        problem = "FSDP1"
    if config is not None and config.non_data_parallel_size > 1:
        problem = "tensor, context or sequence parallelism"
    if problem:
        raise NotImplementedError(
            f"Exact resume does not support {problem}. One device, DDP and FSDP2 are supported. "
            "For this run, use the library's own class."
        )


def require_local(path: object, name: str, advice: str) -> None:
    if re.match(r"[A-Za-z][A-Za-z0-9+.:-]+://", str(path)):
        scheme = str(path).partition("://")[0]
        raise ValueError(
            f"{name} is a URL, and the library would write its files to a local folder named "
            f"'{scheme}:'. {advice}"
        )
