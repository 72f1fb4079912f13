"""Loading into a target that differs from the checkpoint: `rename`, `skip`, and what came of it."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from ..errors import Mismatch, some
from ..frameworks import POSSIBLE_WRAPPERS, without_wrappers

Shapes = Mapping[str, tuple[int, ...] | None]
_MOST_RULES = 6


@dataclass(frozen=True, repr=False)
class LoadReport:
    """What `load_into` did. A name is the path in the target, joined with dots.

    Attributes:
        loaded: What was filled or replaced. A module has a name for each entry of its state dict.
        skipped: What `skip` matched, on either side.
        missing: What the target has and the checkpoint lacks.
        unexpected: What the checkpoint has and the target lacks.
    """

    loaded: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        others = (
            f", {kind}: {some(names)}" for kind, names in list(vars(self).items())[1:] if names
        )
        return f"<LoadReport: {len(self.loaded):,} loaded{''.join(others)}>"


class Adaptation:
    """The caller's `rename`, `skip` and `cast`. It remembers which rules found a use.

    A rule applies to a whole name, and to its part inside a module.
    """

    def __init__(
        self,
        rename: Mapping[str, str] | None = None,
        skip: str | Iterable[str] = (),
        cast: bool = False,
        *,
        advises: bool = False,
    ) -> None:
        """With `advises`, an error suggests these options."""
        if not isinstance(rename := {} if rename is None else rename, Mapping):
            raise TypeError('rename takes a dict of prefixes, such as {"encoder.": "backbone."}.')
        self.rename, self.skip = dict(rename), [skip] if isinstance(skip, str) else list(skip)
        if not all(isinstance(one, str) for one in (*rename, *rename.values(), *self.skip)):
            raise TypeError('rename and skip take strings, as in skip=["head.*"].')
        self.cast, self.advises = cast, advises
        self._used: set[tuple[str, str]] = set()
        self._skipped_by_old_name: set[str] = set()

    def unused(self) -> list[str]:
        rules = [*(("rename", old) for old in self.rename), *(("skip", one) for one in self.skip)]
        return [f"{rule[0]} {rule[1]!r}" for rule in rules if rule not in self._used]

    def skips(self, place: str, name: str) -> bool:
        """Whether to leave the entry `name` of the container whose names start with `place`."""
        if not self.skip:
            return False
        names = {name, place + name, _bare(name), place + _bare(name)}
        found = {
            ("skip", pattern)
            for pattern in self.skip
            if any(fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*") for n in names)
        }
        self._used |= found
        return bool(found) or place + _bare(name) in self._skipped_by_old_name

    def renamed(self, place: str, stored: dict[Any, Any]) -> dict[Any, Any]:
        """A stored mapping under the target's names."""
        if not self.rename:
            return stored
        result: Any = OrderedDict()
        origins: dict[Any, Any] = {}
        for old, value in stored.items():
            new = self._new_name(place, old, isinstance(value, dict)) if type(old) is str else old
            if origins.setdefault(new, old) != old:
                raise Mismatch(f"rename gives both {origins[new]!r} and {old!r} the name {new!r}.")
            if new != old and self.skips(place, old):
                self._skipped_by_old_name.add(place + _bare(new))
            result[new] = value
        if isinstance(versions := getattr(stored, "_metadata", None), dict):
            result._metadata = {
                _apply(self.rename, f"{path}.")[0].removesuffix(".") if path else path: entry
                for path, entry in versions.items()
            }
        return result  # type: ignore[no-any-return]

    def _new_name(self, place: str, name: str, is_container: bool) -> str:
        if is_container:  # Only a rule for exactly this key. The others are for what it holds.
            rules = self.rename.items()
            old, new = next(((o, n) for o, n in rules if n and o.rstrip(".") == name), (None, name))
            if old is None or "." in new.rstrip("."):
                return name
            self._used.add(("rename", old))
            return new.rstrip(".")
        for start, rest in dict.fromkeys((s, n) for s in (place, "") for n in (name, _bare(name))):
            new, old = _apply(self.rename, start + rest)
            if old is not None and len(old) >= len(start) and new.startswith(start):
                self._used.add(("rename", old))
                return new.removeprefix(start)
        return name


def _bare(name: str) -> str:
    return without_wrappers(name, POSSIBLE_WRAPPERS)


def _apply(rename: Mapping[str, str], name: str) -> tuple[str, str | None]:
    """The name with its longest matching prefix replaced, and that prefix."""
    old = max((old for old in rename if name.startswith(old)), key=len, default=None)
    return (name, None) if old is None else (rename[old] + name.removeprefix(old), old)


def flattened(stored: dict[Any, Any], own: Collection[Any]) -> dict[Any, Any]:
    """Nested dicts under dotted names, apart from those that are entries of the module."""
    flat: Any = OrderedDict()
    for key, value in stored.items():
        if isinstance(value, dict) and key not in own and not str(key).endswith("_extra_state"):
            flat.update((f"{key}.{name}", item) for name, item in flattened(value, ()).items())
        else:
            flat[key] = value
    flat._metadata = getattr(stored, "_metadata", None)
    return flat  # type: ignore[no-any-return]


def advice(
    wanted: Shapes, stored: Shapes, floats: Mapping[str, str], stored_floats: Mapping[str, str]
) -> str | None:
    """The options with which these names would fit. The last two have the floats' dtypes."""
    ours, theirs = ({_bare(n): kind for n, kind in one.items()} for one in (floats, stored_floats))
    wanted, stored = ({_bare(n): dims for n, dims in one.items()} for one in (wanted, stored))
    rename = _best_rename(wanted, stored)
    old_names = {_apply(rename, name)[0]: name for name in stored}
    stored = {name: stored[old] for name, old in old_names.items()}
    fitting = {name for name in wanted if name in stored and wanted[name] == stored[name]}
    if not fitting:
        return None
    needed = {start for name in fitting for start in _starts(name) + _starts(old_names[name])}
    left = (name for name in {**wanted, **stored} if name not in fitting)
    starts = ((next((s for s in _starts(name) if s not in needed), None), name) for name in left)
    skip = list(dict.fromkeys(name if start is None else f"{start}*" for start, name in starts))
    options = [f"rename={rename!r}"] * bool(rename)
    if skip:
        options.append(f"skip={skip!r}" if len(skip) <= _MOST_RULES else "strict=False")
    if options and any(theirs.get(old_names[n], ours[n]) != ours[n] for n in fitting & ours.keys()):
        options.append("cast=True")
    count = f"{len(fitting):,} of the target's {len(wanted):,} entries"
    return f"With {', '.join(options)}, {count} would be loaded." if options else None


def _starts(name: str) -> list[str]:
    """The prefixes of a name that end in a dot."""
    return [name[: at + 1] for at, character in enumerate(name) if character == "."]


def _best_rename(wanted: Shapes, stored: Shapes) -> dict[str, str]:
    """Names with one ending and one shape propose rules, and those that gain the most are taken."""
    by_ending = defaultdict(list)
    for name in (name for name in wanted if name not in stored):
        for start in ("", *_starts(name)):
            by_ending[name.removeprefix(start), wanted[name]].append(start)
    votes: Counter[tuple[str, str]] = Counter()
    for name, dims in stored.items():
        if name in wanted:  # A rule for all names needs an exception for this one.
            votes[((_starts(name) or [name])[0],) * 2] += 1
            continue
        for old in ("", *_starts(name)):
            if news := by_ending.get((name.removeprefix(old), dims)):
                votes.update((old, new) for new in news[:8])
                break

    def score(rules: dict[str, str]) -> tuple[int, int]:
        names = {_apply(rules, name)[0]: dims for name, dims in stored.items()}
        fitting = sum(name in wanted and wanted[name] == dims for name, dims in names.items())
        return fitting * (len(names) == len(stored)), len(names.keys() & wanted.keys())

    rename: dict[str, str] = {}
    proposed = [rule for rule, _ in votes.most_common(32)]
    for _ in range(_MOST_RULES):
        trials = [rename | {old: new} for old, new in proposed if old not in rename]
        if (best := max([rename, *trials], key=score)) is rename:
            break
        rename = best
    return rename
