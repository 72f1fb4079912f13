"""The project's goals, each as a figure computed from the medians."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .measures import ASYNC_SAVE, COPY, OVERLAPPED
from .peers import OURS, OURS_COMPRESSED, PEERS
from .timing import Table


@dataclass(frozen=True)
class Goal:
    name: str
    figure: Callable[[Table], float]
    at_least: float | None = None
    at_most: float | None = None


def _speed(measure: str, ours: str, others: tuple[str, ...]) -> Callable[[Table], float]:
    def speed(table: Table) -> float:
        return (
            min(time for name, time in table[measure].items() if name in others)
            / table[measure][ours]
        )

    return speed


def _value(measure: str, tool: str) -> Callable[[Table], float]:
    return lambda table: table[measure][tool]


def _growth(large: str, small: str) -> Callable[[Table], float]:
    kinds = ("save", "load")
    return lambda t: max(t[f"{large}: {k}"][OURS] / t[f"{small}: {k}"][OURS] for k in kinds)


def _peak_memory(table: Table) -> float:
    return max(max(table[f"extra memory: {kind}"].values()) for kind in ("save", "load_into"))


def goals(on_gpu: bool) -> Iterator[Goal]:
    for state, size in (("float32", 0.84), ("bfloat16", 0.675)):
        for measure, plain, compressed in (
            ("save", 2.2, 2.8),
            ("restore from disk", 2, 2),
            ("restore again", 1.1, 0.9),
        ):
            measure = f"{state}: {measure}"
            yield Goal(
                f"{measure}, speed over the fastest peer", _speed(measure, OURS, PEERS), plain
            )
            figure = _speed(measure, OURS_COMPRESSED, PEERS)
            yield Goal(f"{measure}, compressed, speed over the fastest peer", figure, compressed)
        figure = _speed(f"{state}: save", OURS_COMPRESSED, (OURS,))
        yield Goal(f"{state}: save, compressed, speed over our plain save", figure, 1.25)
        for measure in (f"{state}: encode", f"{state}: decode"):
            figure = _speed(measure, OURS_COMPRESSED, ("ZipNN",))
            yield Goal(f"{measure}, speed over ZipNN", figure, 5)
        figure = _value(f"{state} weights: size", OURS_COMPRESSED)
        yield Goal(f"{state} weights: compressed size", figure, None, size)
    yield Goal(
        "stall without overlap, over a plain copy", _speed("stall", COPY, (OURS,)), None, 1.1
    )
    stall = _speed("stall", ASYNC_SAVE, (OVERLAPPED,))
    yield Goal("stall in a loop, share of dcp.async_save's", stall, None, 0.05 if on_gpu else 0.2)
    extra = _value("incremental: extra share", OURS)
    yield Goal("incremental: bytes beyond the changed ones, share of the whole", extra, None, 0.01)
    for kind in ("save", "load"):
        figure = _speed(f"100,000 tensors: {kind}", OURS, ("safetensors",))
        yield Goal(f"100,000 tiny tensors: {kind}, speed over safetensors", figure, 1)
    yield Goal("extra memory, MiB", _peak_memory, None, 64)
    yield Goal("ten times the bytes: time", _growth("500 MB", "50 MB"), None, 12)
    yield Goal(
        "ten times the tensors: time", _growth("100,000 tensors", "10,000 tensors"), None, 12
    )
    inspect = _speed("start-up", "import torch", ("tsf inspect",))
    yield Goal("tsf inspect, share of the time of import torch", inspect, None, 0.2)


def verdicts(table: Table, on_gpu: bool) -> Iterator[str]:
    """Rows of a Markdown table, for the goals whose measurements were made."""
    yield "| Measure | Goal | Measured | Met |\n|---|---|---|---|"
    for goal in goals(on_gpu):
        try:
            figure = goal.figure(table)
        except KeyError:
            continue
        if goal.at_least is not None:
            bound, met = f"≥ {goal.at_least:g}", figure >= goal.at_least
        else:
            bound, met = f"≤ {goal.at_most:g}", figure <= (goal.at_most or 0)
        yield f"| {goal.name} | {bound} | {figure:.3g} | {'yes' if met else '**no**'} |"
