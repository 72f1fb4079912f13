"""What every comparison with an oracle uses: processes, disagreements, and shrinking a set-up."""

import dataclasses
import io
import signal
from contextlib import redirect_stderr

from ..starts import Start

_LONGEST_SECONDS = 90


class Disagreement(Exception):
    """Its text begins with what differs, up to a colon."""


def disagreement(compare, *arguments):
    """What a comparison finds different, or None."""
    try:
        compare(*arguments)
    except Disagreement as found:
        return str(found)
    return None


def shrunk(set_up, compare, is_valid):
    """A set-up with more of its defaults that disagrees in the same way."""

    def kind_of(one):
        return (disagreement(compare, one) or "").partition(":")[0]

    kind = kind_of(set_up)
    for field in dataclasses.fields(set_up):
        simpler = dataclasses.replace(set_up, **{field.name: field.default})
        if simpler != set_up and is_valid(simpler) and kind_of(simpler) == kind:
            set_up = simpler
    return set_up


def described(set_up):
    """A set-up as the call that makes it, without its defaults."""
    fields = dataclasses.fields(set_up)
    names = (one.name for one in fields if getattr(set_up, one.name) != one.default)
    return f"{type(set_up).__name__}({', '.join(f'{n}={getattr(set_up, n)!r}' for n in names)})"


def start(launch, work):
    """Each rank's result, or None if they were stopped."""

    def guarded(rank):
        signal.alarm(_LONGEST_SECONDS)
        try:
            with redirect_stderr(io.StringIO()):
                return work(rank)
        except Exception as error:
            is_ours = isinstance(error, Disagreement | AssertionError)
            return Disagreement(str(error) if is_ours else f"{type(error).__name__}: {error}")

    works = [guarded] * (2 if launch else 1)
    with Start(works, as_torchrun=launch in ("torchrun", "variables")) as ranks:
        statuses = ranks.join()
        require(-signal.SIGALRM not in statuses, "a hang", None, statuses)
        results = None if any(statuses) else ranks.results()
    for result in results or ():
        if isinstance(result, Disagreement):
            raise result
    return results


def pattern(values):
    """Which of the values are equal."""
    return [values.index(value) for value in values]


def require(holds, what, expected, found):
    if not holds:
        raise Disagreement(f"{what}: expected {expected!s:.300}, found {found!s:.300}")
