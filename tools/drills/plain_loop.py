"""Generated scripts train as a plain PyTorch loop does, unbroken and killed.

    python -m tools.drills.plain_loop [--first N] [--count N]

A set-up that disagrees is printed in its simplest form, which `tools.oracle.compare` takes.
"""

from collections import Counter

from ..oracle.compare import disagreement, import_libraries, shrunk
from ..oracle.set_ups import generate
from . import command
from .jobs import expect


def drill(root, first, count):
    import_libraries()
    counts, failures = Counter(), 0
    for number in range(first, first + count):
        set_up = generate(number)
        if found := disagreement(set_up):
            failures += 1
            print(f"{number}: {shrunk(set_up)}\n    {found}", flush=True)
        counts.update(["set-ups", f"under {set_up.host}", f"on {set_up.ranks} rank(s)"])
        counts["with randomness" if set_up.randomness else "on fixed data"] += 1
    expect(not failures, f"{failures} of {count} set-ups disagree with the plain loop")
    return counts


if __name__ == "__main__":
    command.main(drill, __doc__.partition("\n")[0], first=0, count=2000)
