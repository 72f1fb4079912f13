"""Generated scripts train as a plain PyTorch loop or the stock trainer does, unbroken and killed.

    python -m tools.drills.plain_loop [--oracle NAME] [--first N] [--count N]

An oracle is a module of `tools.oracle` with `generate`, `is_valid`, `compare` and
`import_libraries`. A set-up that disagrees is printed in its simplest form.
"""

import importlib
from collections import Counter

from ..oracle.checks import described, disagreement, shrunk
from . import command
from .jobs import expect


def drill(root, oracle, first, count):
    module = importlib.import_module(f"tools.oracle.{oracle}")
    module.import_libraries()
    counts, failures = Counter(), 0
    for number in range(first, first + count):
        set_up = module.generate(number)
        if found := disagreement(module.compare, set_up):
            failures += 1
            simplest = described(shrunk(set_up, module.compare, module.is_valid))
            print(f"{number}: {simplest}\n    {found}", flush=True)
        counts.update(["set-ups", f"under {set_up.host}", f"on {set_up.ranks} rank(s)"])
    expect(not failures, f"{failures} of {count} set-ups disagree")
    return counts + getattr(module, "verdicts", Counter())


if __name__ == "__main__":
    command.main(drill, __doc__.partition("\n")[0], oracle="plain", first=0, count=2000)
