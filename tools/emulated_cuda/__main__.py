"""Runs a script or a module as Python does, on a GPU or else on the emulated one."""

import os
import runpy
import sys

from .build import is_possible

if is_possible():
    from . import on  # noqa: F401

match sys.argv[1:]:
    case ["-m", module, *_]:
        del sys.argv[:2]
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    case [script, *_] if not script.startswith("-"):
        del sys.argv[0]
        sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
        runpy.run_path(script, run_name="__main__")
    case _:
        sys.exit("Usage: python -m tools.emulated_cuda (SCRIPT | -m MODULE) [ARGUMENTS]")
