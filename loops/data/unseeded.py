"""Randomness in the data that no seed decides, found without running anything.

To draw from a sampler twice may take minutes or run the model, and a stream may be readable only
once. So this reads their source, and counts only what happens under no condition.
"""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from loops.data import hugging_face
from loops.data.holders import MOST_HOLDERS, holders_in, roots_of
from loops.data.source import samplers_of

_MAKERS = ("default_rng", "RandomState", "Random", "seed", "manual_seed")
_NO_SEED = re.compile(r"\b(time|time_ns|perf_counter|monotonic|now|urandom|getpid|uuid4)\(")
_CONDITIONAL = (ast.If, ast.IfExp, ast.BoolOp, ast.Match, ast.ExceptHandler, ast.While)
_METHODS = ("__iter__", "__next__", "__getitem__", "__getitems__", "__call__")
_CONSEQUENCE = "so a resumed run gets other batches than an unbroken one"


def unseeded_parts(loader: Any) -> list[str]:
    """A sentence for each part of a loader whose draws do not follow from the seeds."""
    roots = roots_of(loader)
    held = islice(chain(*(holders_in(*root) for root in roots.items())), MOST_HOLDERS)
    parts = [*(("sampler", one) for one in samplers_of(loader)), *roots.items(), *held]
    found = [
        f"The data's {path} makes a generator with `{call}`, {_CONSEQUENCE}. Let it draw from the "
        "global generators of torch, numpy or random."
        for path, part in parts
        for function in (part, *(getattr(type(part), name, None) for name in _METHODS))
        if inspect.isfunction(function) and (call := _unseeded_call(function))
    ]
    dataset = roots.get("dataset")
    if hugging_face.has_no_seed(dataset) or _has_an_unseeded_stage(dataset):
        found.append(
            f"The stream shuffles without a seed, {_CONSEQUENCE}. Give its shuffle a seed=."
        )
    return list(dict.fromkeys(found))


@functools.lru_cache(maxsize=256)
def _unseeded_call(function: Any) -> str | None:
    if not set(_MAKERS) & set(function.__code__.co_names):
        return None
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return None
    # One that is seeded afterwards is harmless.
    calls = [one for one in _calls_in(tree) if _name_of(one) in _MAKERS]
    if not calls or (_name_of(calls[-1]) == "seed" and "self" in ast.unparse(calls[-1].func)):
        return None
    text = ast.unparse(last := calls[-1])
    return text if not (last.args or last.keywords) or _NO_SEED.search(text) else None


def _name_of(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _calls_in(node: ast.AST) -> Iterator[ast.Call]:
    if isinstance(node, ast.Call):
        yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _CONDITIONAL):
            yield from _calls_in(child)


def _has_an_unseeded_stage(dataset: object) -> bool:
    """WebDataset's `shuffle` seeds itself from the clock, unless it is given `seed` or `rng`."""
    stages = vars(dataset).get("pipeline") if hasattr(dataset, "__dict__") else None
    return any(
        getattr(function := getattr(stage, "f", None), "__module__", "") == "webdataset.filters"
        and getattr(function, "__name__", "") == "_shuffle"
        and len(stage.args) < 3
        and stage.kw.get("seed") is stage.kw.get("rng") is None
        for stage in (stages if isinstance(stages, list) else ())
    )
