"""Write spec/loop-machine.md from the machine's table: `python -m tools.draw_machine`."""

from pathlib import Path

from loops.machine.transitions import TRANSITIONS, Resumed
from tensorstore_fmt.internal import Stage

PAGE = Path(__file__).parent.parent / "spec" / "loop-machine.md"

INTRODUCTION = """\
# The loop's state machine

<!-- Generated from loops/machine/transitions.py by `python -m tools.draw_machine`. -->

All three plans run on this machine. A snapshot can be taken in any state, and names it in the
`stage` of its [loop record](loop-state.md). A phase that has begun to end goes back to where it
did so when a later start gives it more to do; the diagram shows that only from `finished`.
"""


def words(values) -> str:
    return ", ".join(value.lower().replace("_", " ") for value in values)


def page() -> str:
    arrows = [
        f"    {source} --> {row.target}: {row.label}"
        for row in TRANSITIONS
        for source in ((Stage.FINISHED,) if Resumed in row.reports else row.sources)
    ]
    rows = [
        f"| {', '.join(f'`{source}`' for source in row.sources)} "
        f"| {words(report.__name__ for report in row.reports)} | {row.label} "
        f"| `{row.target}` | {words(action.name for action in row.actions)} |"
        for row in TRANSITIONS
    ]
    diagram = ["```mermaid", "stateDiagram-v2", f"    [*] --> {Stage.NEW}", *arrows, "```", ""]
    table = [
        "The first row that fits is taken.",
        "",
        "| From | Report | When | To | Actions |",
        "|---|---|---|---|---|",
        *rows,
    ]
    return "\n".join([INTRODUCTION, *diagram, *table, ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
