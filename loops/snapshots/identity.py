"""Which run a start belongs to: how two starts differ, and what follows from that. No I/O."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Literal

from loops.runtime.secrets import is_secret, masked_text, words_of
from loops.snapshots.descriptions import Settings
from loops.snapshots.fingerprints import LOADED
from loops.snapshots.values import HINTS, VALUES
from tensorstore_fmt.internal import some

Request = Literal["auto", "resume", "afresh"]
Changes = dict[str, dict[str, str]]
"""By kind, a sentence for each name that differs."""

REFUSED_CHANGES = ("config", "model", "data", "seed", "vocabulary", "code")
STARTING_WEIGHTS = "the starting weights"
ANOTHER_DIRECTORY = "For a new run, use another directory."
_SHARED_ONLY = ("training", "environment", "seed", "samples", "code", VALUES, HINTS)
_OF_IDENTITY = ("training", "optimizer", "model", "seed", "origin", "data")

_PLACES = "output|out|logs?|logging|save|cache|tmp|temp|scratch|work|run|results?|checkpoints?|ckpt"
_OF_ONE_START = re.compile(
    rf"(.* )?({_PLACES}|project|snapshots?|default root|tb|exp|experiment)"
    r" ?(dir|directory|folder|root)"
    r"|(output|out|log|save|cache|results?|resume|ckpt) (path|file)|output"
    r"|(run|job|exp|experiment|project|host|node) ?(name|id|tag)s?|project|entity"
    r"|(slurm|wandb|mlflow|comet|neptune|trackio|tensorboard|hub|master|ddp|logger|logging)( .*)?"
    r"|(log|save|print|report|checkpoint|ckpt) (every|steps|interval|freq|frequency|level|to)( .*)?"
    r"|(local|global|node) rank|world size|nnodes|(num |n )?(gpus?|devices?|workers|proc)( ids?)?"
    r"|(.* )?num (workers|proc)|(.* )?(host|hostname|port|pid|timestamp)|start time|date"
    r"|(transformers|peft|torch|lightning|library|python|cuda) version"
    r"|scratch|te?mp|(.* )?nodes?( ?list)?|dist (url|backend)|init method|(restart|requeue) count"
    r"|resume( from.*)?|verbose|pin memory|prefetch factor|persistent workers"
)
"""Settings that say where output goes, what is logged, or where the job runs."""
_OF_LENGTH = re.compile(
    r"(max |num |n |total )?(train |training )?epochs|max (train )?(steps|iters)"
)
_OF_THE_BATCH = re.compile(r".*(batch size|accumul).*")
_KEPT_BY_THE_OPTIMIZER = re.compile(
    r"lr|learning rate|weight decay|momentum|betas|adam .*|optim( args)?|(data )?seed"
)
_KEYS = re.compile(r"[^\[\]'\"]+")
_PATH = re.compile(r"(['\"])(?:[a-z0-9+:]+://|~|\.{0,2}(?=/))[^'\"]*/([^'\"/]+)/?\1")
_OPTION = re.compile(r"(?:, )?\b(\w+)=(?:\([^()]*\)|[^,()]*)")
_SHOWN, _SHOWN_BEFORE = 80, 24


def changes(old: Settings, new: Settings, *, of_fit: bool, own_data: bool = False) -> Changes:
    """What differs. A trainer's settings come and go with its version, so only shared ones count.

    With `own_data`, each rank has its own data, whose length depends on how many there are.
    """
    found: Changes = {}
    before, now = old.get("environment", {}), new.get("environment", {})
    has_other = {name: before.get(name) != now.get(name) for name in before.keys() & now.keys()}
    other_ranks = has_other.get("the number of ranks", False)
    for group in {**old, **new}.keys() - {"run", "weights"}:
        before, now = old.get(group, {}), new.get(group, {})
        is_strict = of_fit and group not in _SHARED_ONLY
        for name in {**before, **now} if is_strict else [one for one in now if one in before]:
            one, other = before.get(name, "absent"), now.get(name, "absent")
            if one == other:
                continue
            kind = {"samples": "order" if "'s order" in name else "data"}.get(group, group)
            if group == "config" or (group == "training" and not of_fit):
                kind = _kind_of_setting(name, one, other, group, other_ranks)
            elif group in (VALUES, HINTS):
                # A script may work a value out from the number of ranks.
                kind = "training" if group == VALUES and not other_ranks else HINTS
                kind = _kind_of_setting(re.split(r"[. ]", name)[-1], one, other, kind, other_ranks)
                kind = HINTS if kind in ("limits", "batch") else kind
            elif group == "model" and has_other.get("torch's version"):
                kind = "" if _is_same_module(one, other) else kind
            elif group == "data" and own_data and other_ranks:
                continue
            if kind:
                found.setdefault(kind, {})[name] = _sentence(name, one, other, group)
    loaded, fresh = differing_weights(old.get("weights", {}), new.get("weights", {}))
    if loaded:
        sentence = f"the starting weights differ in {some(loaded, 3)}"
        found.setdefault("model", {})[STARTING_WEIGHTS] = sentence
    elif fresh and len(fresh) > len(new["weights"]) // 4 and not _has_loaded(new["weights"]):
        found["fresh"] = {"": "the model is freshly initialised, with other values than before"}
    return found


def _kind_of_setting(name: str, one: str, other: str, group: str, other_ranks: bool) -> str:
    keys = _KEYS.findall(name)
    words = list(map(words_of, keys))
    if any(map(_OF_ONE_START.fullmatch, words)) or is_secret(keys[-1], one.strip("'")):
        return ""
    if _comparable(one) == _comparable(other):
        return ""
    if _OF_LENGTH.fullmatch(words[-1]):
        return "limits"
    return "batch" if other_ranks and _OF_THE_BATCH.fullmatch(words[-1]) else group


def _comparable(text: str) -> str:
    """Without secrets, with a path's last component alone, and for either of AdamW's kernels."""
    return re.sub("_fused|_FUSED", "", _PATH.sub(r"\1\2\1", masked_text(text)))


def _is_same_module(one: str, other: str) -> bool:
    """Equal but for options that only one names: torch 2.13 prints batch norm's bias, 2.11 not."""
    both = {*_OPTION.findall(one)} & {*_OPTION.findall(other)}
    shared = {_OPTION.sub(lambda at: at[0] * (at[1] in both), text) for text in (one, other)}
    return len(shared) == 1


def _sentence(name: str, one: str, other: str, group: str) -> str:
    if group == "code":
        return name.partition(" under ")[0]
    if name.endswith("'s samples"):
        return f"the {name} differ"
    one, other = masked_text(one), masked_text(other)
    pairs = enumerate(zip_longest(one, other))
    start = next((at for at, (a, b) in pairs if a != b), 0) - _SHOWN_BEFORE
    start *= start > 0 and max(len(one), len(other)) > _SHOWN
    one, other = (
        "..." * bool(start) + text[start:][:_SHOWN] + "..." * (len(text) > start + _SHOWN)
        for text in (one, other)
    )
    return f"{name} was {one} and is {other}"


def differing_weights(
    old: Mapping[str, str], new: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """Those that were frozen or loaded in either start, and those that were fresh in both."""
    names = [name for name in new if name in old and old[name][:16] != new[name][:16]]
    loaded = {name: None for name in names if LOADED in old[name] + new[name]}
    return list(loaded), [name for name in names if name not in loaded]


def _has_loaded(weights: Mapping[str, str]) -> bool:
    return any(LOADED in one for one in weights.values())


def is_own(old: Settings, new: Settings, produced: Iterable[Mapping[str, str]]) -> bool:
    """Whether a start's weights, where they are not the run's first, are ones that it produced."""
    loaded, _ = differing_weights(old.get("weights", {}), now := new.get("weights", {}))
    return bool(loaded) and any(
        all(one.get(name, "")[:16] == now[name][:16] for name in loaded) for one in produced
    )


def carried_on(old: Settings, new: Settings, *, keeps_weights: bool) -> Settings:
    """The settings of a start that goes on with a run. What only its first start knew stays."""
    kept = ("run", "weights") if keeps_weights else ("run",)
    found = {group: old.get(group, new.get(group, {}) if group == "run" else {}) for group in kept}
    return new | found | {g: old.get(g, {}) | new.get(g, {}) for g in ("seed", "samples")}


def listed(found: Changes, kinds: Iterable[str]) -> str:
    sentences = [one for kind in kinds for one in found.get(kind, {}).values()]
    return "; ".join(sentences[:6]) + f"; and {len(sentences) - 6} more" * (len(sentences) > 6)


@dataclass(frozen=True)
class Earlier:
    """A run that the directory has, as this start sees it."""

    number: int
    where: str
    changes: Changes = field(default_factory=dict)
    is_finished: bool = False
    was_cut_short: bool = False
    """Its script was another process, which has not ended with status 0."""
    is_newest: bool = True


@dataclass(frozen=True)
class Choice:
    """What a start does, and the line that says why."""

    action: Literal["resume", "result", "new", "refuse"]
    line: str = ""
    number: int | None = None
    """That of the run which it goes on with."""
    is_notice: bool = False
    was_cut_short: bool = False
    moved_to: str | None = None
    """The subfolder that has what a new run found in its place."""


def decide(
    request: Request,
    runs: Sequence[Earlier],
    *,
    allowed: Collection[str] = (),
    how_to_start_afresh: str = ANOTHER_DIRECTORY,
) -> Choice:
    """`runs` are in the order of their first starts. `fit` has one, and always asks to resume."""
    if request == "afresh" or not runs:
        return Choice("new", "That was asked for." if runs else "")
    if request == "resume":
        return _asked_for(next(run for run in runs if run.is_newest), allowed, how_to_start_afresh)
    kinds = {run.number: set(_OF_IDENTITY) & run.changes.keys() - {*allowed} for run in runs}
    if "config" in allowed:
        kinds = {number: found - {"training"} for number, found in kinds.items()}
    same = [run for run in runs if not kinds[run.number]]
    for run in same:
        is_unchanged = not run.changes.keys() & {"limits", "code", HINTS}
        if run.is_finished and run.was_cut_short and is_unchanged:
            line = (
                f"{run.where} has this run finished, and its script was cut short later, so this "
                f"start gives its result and takes no step. {how_to_start_afresh}"
            )
            return Choice("result", line, run.number)
    if same and not same[-1].is_finished:
        choice = _asked_for(same[-1], allowed, how_to_start_afresh)
        line = "That run is unfinished, and has the same settings, data and starting weights."
        return choice if choice.action == "refuse" else Choice("resume", line, same[-1].number)
    if same:
        differs = listed(same[-1].changes, ["limits", HINTS, "code"])
        line = f"The run that has finished there differs: {differs}." if differs else ""
        return Choice("new", line or "The same run has finished there before.")
    for run in reversed(runs):
        if kinds[run.number] == {"data"} and not run.is_finished:
            line = (
                f"{run.where} has an unfinished run that differs only in its data: "
                f"{listed(run.changes, ['data'])}. A random split changes with each start unless "
                f"the script seeds it, and the run would then never finish. {how_to_start_afresh}"
            )
            return Choice("refuse", line)
    nearest = min(reversed(runs), key=lambda run: not run.is_newest)
    line = f"The run that was there differs: {listed(nearest.changes, _OF_IDENTITY)}."
    return Choice("new", line, is_notice=True)


def _asked_for(run: Earlier, allowed: Collection[str], how_to_start_afresh: str) -> Choice:
    """Changes are applied or refused, and never passed over."""
    found = run.changes
    # `fit` gives its optimizer the new values, and names them in another way.
    kept = {
        name: sentence
        for name, sentence in found.get("training", {}).items()
        if _KEPT_BY_THE_OPTIMIZER.fullmatch(words_of(_KEYS.findall(name)[-1]))
    }
    refused = [kind for kind in REFUSED_CHANGES if kind in found and kind not in allowed]
    refused = [kind for kind in refused if kind != "code" or run.is_finished]
    if kept or "optimizer" in found:
        found, kind = {"": found.get("optimizer", {}) | kept}, ""
        reason = "The state that it has saved does not fit this run, or would undo the change."
    elif refused:
        kind = refused[0]
        reason = _CAUSES.get(kind, "")
        reason += f"To go on from it all the same, give Snapshots allow_changes=[{kind!r}]."
    else:
        action: Any = "result" if run.is_finished else "resume"
        return Choice(action, number=run.number, was_cut_short=run.was_cut_short)
    what = "code" if kind == "code" else "settings"
    line = f"{run.where} was made with other {what}: {listed(found, [kind])}. {reason}"
    return Choice("refuse", f"{line} {how_to_start_afresh}")


_CAUSES = {
    "data": "Each fold or other dataset needs a directory of its own. If the data is meant to be "
    "the same, a random split changes with each start unless the script seeds it. ",
    "code": "That run has finished, so its result would be the old code's. ",
}
