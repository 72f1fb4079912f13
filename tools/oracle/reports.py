"""What a run's directory reports, against values that were computed without it."""

import io
import json
from contextlib import redirect_stdout

import numpy as np

import loops
from tensorstore_fmt.cli.inspecting import inspect

from .checks import require


def require_close(what, expected, found, tolerance):
    """None stands for no value, and so does NaN."""
    one, other = (np.array(values, dtype=float) for values in (expected, found))
    agree = one.shape == other.shape and np.allclose(one, other, tolerance, tolerance, True)
    require(agree, f"the reported {what}", expected, found)


def finished_row(directory, step):
    """The row of `read_runs`, which `tsf inspect` must agree with."""
    row = loops.read_runs(directory)[0]
    found = row["state"], row["step"]
    require(found == ("finished", step), "the reported state", ("finished", step), found)
    if row["snapshot_step"] is not None:
        with redirect_stdout(io.StringIO()) as text:
            inspect(str(directory), as_json=True)
        final = json.loads(text.getvalue())["loop"]["final"]
        if final["step"] == row["weights_step"]:
            loss = (final["score"] or {}).get("loss")
            require_close("loss in inspect", row["validation_loss"], loss, 0)
    return row


def require_weights(row, state):
    """The row's name for the weights gives those of this state dict."""
    for name, one in loops.read_weights(row["run"], row["weights"]).items():
        if hasattr(one, "equal") and name in state:
            same = one.equal(state[name].detach())
            require(same, "the reported weights", row["weights"], f"other values in {name}")
