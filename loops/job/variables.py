"""The variables around a hand-written loop, in which it may keep state that its job lacks."""

import types
from collections.abc import Mapping
from typing import Any

from loops.data.memory import is_unchanged
from loops.errors import notify
from loops.runtime.watch import SCALARS

_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType)


class Variables:
    """Those that the frame's own code names, as they are when its loop begins."""

    def __init__(self, frame: types.FrameType, state: Mapping[str, Any]) -> None:
        self._frame, self._state, now = frame, state, _values_in(frame)
        self.objects = {
            name: one
            for name, one in now.items()
            if type(one) not in SCALARS and not issubclass(type(one), _CODE)
        }
        self._given = {name: one for name, one in state.items() if now.get(name, self) is one}

    def report_stale_state(self) -> None:
        """Name each variable that was given to the job, and is assigned in the job's stead."""
        now = _values_in(self._frame) if self._given else {}
        for name, first in list(self._given.items()):
            own, variable = self._state.get(name), now.get(name, first)
            if not is_unchanged(own, first):
                del self._given[name]
            elif not is_unchanged(variable, first):
                del self._given[name]
                notify(
                    f"The loop has assigned the variable `{name}`, and snapshots hold job.{name}, "
                    f"which still has its first value. Read and assign job.{name} in the loop."
                )


def _values_in(frame: types.FrameType) -> dict[str, Any]:
    code = frame.f_code
    named = {*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars}
    return {
        name: one
        for name, one in {**frame.f_globals, **frame.f_locals}.items()
        if name in named and name.isidentifier() and not name.startswith("_")
    }
