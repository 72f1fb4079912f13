import subprocess
import sys

import pytest

SCRIPT = """
import os, sys
from loops.runtime.ending import once_it_has_ended
once_it_has_ended(lambda: print("ended"))
"""


@pytest.mark.parametrize(
    "end", ["", "sys.exit()", "sys.exit(3)", "exit(3)", "quit(0)", "1 / 0", "os._exit(9)"]
)
def test_a_script_has_ended_exactly_if_its_status_is_0(end):
    done = subprocess.run([sys.executable, "-c", SCRIPT + end], capture_output=True, text=True)
    assert ("ended" in done.stdout) == (done.returncode == 0)
