"""What a loop carries from round to round, as a reader of its source would say."""

import sys
import textwrap

import pytest

from loops.job.statement import statement_at

BODIES = [
    ("n += 1", "n"),
    ("a = use(i); n = use(a); use(n, a)", ""),
    ("a, n = n, i", "n"),
    ("n = {k: n[k] for k in use()}", "n"),
    ("a = [n for n in use()]; n += 1", "n"),
    ("a = [n for n in use()]; n = 1", ""),
    ("if i < n: n = i", "n"),
    ("if i: kept = i", "kept"),
    ("if i: shown = i", ""),
    ("for _ in use(): n = i\nuse(n)", ""),
    ("with use(): n = use()\nuse(n)", ""),
    ("try: use(n)\nexcept KeyError: n = 1", "n"),
    ("if i: kept = 1; break", ""),
    ("if i:\n  n += 1\n  continue\n" + "use(i)\n" * 300, "n"),
]
HEADS = ["for i in steps():", "bar = list(steps())\nfor k in use(): a += 1\nfor i in bar:"]


def read(source, in_a_function):
    def steps():
        frame = sys._getframe(1)
        found.append(statement_at(frame.f_code, frame.f_lasti, {}))
        return ()

    found, source = [], f"n = a = kept = shown = 0\n{source}"
    if in_a_function:
        source = f"def main():\n{textwrap.indent(source, ' ')}\nmain()"
    exec(source, {"steps": steps, "use": lambda *_: (), "print": lambda *_: None})
    return found[0]


@pytest.mark.parametrize("in_a_function", [False, True])
@pytest.mark.parametrize("head", HEADS, ids=["directly", "through a variable"])
def test_a_variable_is_carried_if_it_is_read_before_it_is_assigned_again(head, in_a_function):
    for body, carried in BODIES:
        source = f"{head}\n{textwrap.indent(body, ' ')}\nuse(kept)\nprint(f'{{shown}}')"
        loop = read(source, in_a_function)
        assert loop.carried & loop.assigned == set(carried.split()), body


@pytest.mark.parametrize("in_a_function", [False, True])
def test_only_its_own_lines_are_a_loops_code(in_a_function):
    loop = "for i in steps():\n if i: n = use(n, rate=0.1)\n"
    first = read(loop, in_a_function).parts
    assert read(f"b = use(2)\n{loop}use(lambda: n + i, 3.0)", in_a_function).parts == first
    for old, new in ("0.1", "0.2"), ("rate", "decay"), ("if i", "if not i"), ("use(n", "use(a"):
        assert read(loop.replace(old, new), in_a_function).parts != first
