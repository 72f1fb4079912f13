"""Whether the mean of adapters' tensors is the mean of what the adapters do.

LoRA changes a weight by the product of two factors. The product of their means is near the mean of
their products only for adapters that lie close together, as the late steps of one run do.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import Mismatch, some
from ..foreign import model_files
from ..foreign.document import Document
from ..format.descriptors import numpy_dtype
from ..format.tensors import LazyTensor, same_bytes

TOLERANCE = 0.02
_SECOND_FACTORS = {"lora_A": "lora_B", "lora_embedding_A": "lora_embedding_B"}
_SECOND_FACTORS |= {"lora_down": "lora_up", "lora.down": "lora.up", "lora_a": "lora_b"}
_FIRST_FACTOR = re.compile(rf"\b({'|'.join(map(re.escape, _SECOND_FACTORS))})\b")
_OTHER_PRODUCTS = re.compile(r"\b(hada_[wt]\d|lokr_[wt]\d|lora_E\b|vera_lambda|oft_R|boft_R)")
_SCALING = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora")
_PROBES = 8


def require_averageable(
    documents: Sequence[Document], named: Sequence[Mapping[str, LazyTensor]], factors: list[float]
) -> None:
    texts = (
        model_files.settings_in(one.metadata).get(model_files.ADAPTER_CONFIG) for one in documents
    )
    known = [
        (one.path, model_files.parsed(t)) for one, t in zip(documents, texts, strict=True) if t
    ]
    for path, settings in known:
        last_path, last = known[-1]
        if differing := [
            key for key in _SCALING if (settings.get(key) or 0) != (last.get(key) or 0)
        ]:
            raise Mismatch(f"The adapters {path} and {last_path} differ in {some(differing)}.")
    advice = "Merge each adapter into its model, and average the models."
    errors, total = {}, 0.0
    for name, tensor in named[-1].items():
        if _OTHER_PRODUCTS.search(name) and not all(same_bytes(n[name], tensor) for n in named):
            raise Mismatch(f"{name} is a factor of an adapter, and cannot be averaged. {advice}")
        second = _FIRST_FACTOR.sub(lambda found: _SECOND_FACTORS[found[1]], name)
        if second != name and second in named[-1] and len(tensor.dims) > 1 and tensor.nbytes:
            errors[name], size = _error([(one[name], one[second]) for one in named], factors)
            total += size
    if (error := sum(errors.values())) > TOLERANCE**2 * total:
        raise Mismatch(
            f"These LoRA adapters are too far apart: the mean of their factors would miss the mean "
            f"of their changes by {(error / (total or error)) ** 0.5:.0%}, most of all in "
            f"{max(errors, key=errors.__getitem__)}. {advice}"
        )


def _error(pairs: list[tuple[LazyTensor, LazyTensor]], factors: list[float]) -> tuple[float, float]:
    """The squared error and the squared size of the mean change, on a few random inputs."""
    import numpy as np

    wanted: Any = 0
    first: Any = 0
    second: Any = 0
    for (down, up), factor in zip(pairs, factors, strict=True):
        a, b, share = _matrix(down), _matrix(up), factor / sum(factors)
        if b.shape[1] != len(a):  # Some libraries store both transposed.
            a, b = a.T, b.T
        if b.shape[1] != len(a):
            return 0.0, 0.0
        inner = a @ np.random.default_rng(0).standard_normal((a.shape[1], _PROBES))
        wanted, first, second = (
            wanted + share * b @ inner,
            first + share * inner,
            second + share * b,
        )
    return float(np.square(second @ first - wanted).sum()), float(np.square(wanted).sum())


def _matrix(tensor: LazyTensor) -> Any:
    import numpy as np

    tensor.read(0, data := memoryview(bytearray(tensor.nbytes)))
    return (
        np.frombuffer(data, numpy_dtype(tensor.data_type)).astype("f8").reshape(tensor.dims[0], -1)
    )
