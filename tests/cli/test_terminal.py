"""`tsf` as a real process, on pipes and on a pseudo-terminal."""

import os
import re
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

import tensorstore_fmt as tsf
from tensorstore_fmt.display import terminal

COMMAND = [sys.executable, "-m", "tensorstore_fmt.cli"]
HOSTILE = "a\x1b]0;title\x07\x1b[2J\x9b\r\nok \u202e[bold red]x[/]"


def on_a_terminal(*arguments, **variables):
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    inherited = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    environment = {**inherited, "TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1", **variables}
    process = subprocess.Popen(
        [*COMMAND, *arguments], stdout=theirs, stderr=theirs, env=environment
    )
    os.close(theirs)
    output = b""
    with suppress(OSError):  # Linux ends a pseudo-terminal with EIO.
        while data := os.read(ours, 1 << 16):
            output += data
    os.close(ours)
    assert process.wait() == 0
    return output.decode()


@pytest.mark.parametrize(
    "command",
    [
        "inspect a.tsf",
        "inspect a.tsf --stats",
        "inspect a.tsf --json",
        "diff a.tsf b.tsf",
        "convert a.tsf a.npz",
    ],
)
def test_names_from_a_file_are_printed_as_text(cli, command):
    vocabulary = tsf.ByteSegmentEncoding([], special_tokens={HOSTILE: 0})
    tree = {HOSTILE: np.full(1, np.nan), "text": HOSTILE, "v" + HOSTILE: vocabulary}
    tsf.save(tree, "a.tsf", metadata={HOSTILE: HOSTILE})
    tsf.save({}, "b.tsf")
    outcome = cli(*command.split())
    text = outcome.out + outcome.err
    assert text.replace("\n", "").isprintable() and "\nok" not in text
    assert "[bold red]x[/]" in text


def test_a_terminal_gets_colour_unless_it_asks_for_none_and_never_a_files_codes(cli):
    tsf.save({HOSTILE: np.ones(1), "v": tsf.ByteSegmentEncoding([(HOSTILE.encode(), 0)])}, "a.tsf")
    coloured = on_a_terminal("inspect", "a.tsf")
    assert "\x1b[36m" in coloured
    assert re.sub(r"\x1b\[\d+m", "", coloured) == on_a_terminal("inspect", "a.tsf", NO_COLOR="1")
    np.save("ids.npy", np.zeros(1, int))
    assert on_a_terminal("vocab", "decode", "a.tsf", "ids.npy").startswith(r"a\x1b]0;title\x07")


def test_a_progress_bar_shows_on_a_terminal_only(cli):
    tsf.save([np.ones(1000)], "a.tsf")
    assert "8.0/8.0 kB" in on_a_terminal("pack", "a.tsf", "b.tsf", NO_COLOR="1")
    assert cli("pack", "a.tsf", "c.tsf").err == ""


@pytest.mark.parametrize("columns", [40, 60, 80])
@pytest.mark.parametrize("flags", [[], ["--stats"]])
def test_a_narrow_terminal_loses_nothing(cli, finished_run, monkeypatch, columns, flags):
    wide = cli("inspect", finished_run[0], "--key", "model", *flags)
    monkeypatch.setenv("COLUMNS", str(columns))
    narrow = cli("inspect", finished_run[0], "--key", "model", *flags)
    assert max(map(len, narrow.out.splitlines()[1:])) <= columns
    numbers = [re.findall(r"[\d.]+", outcome.out) for outcome in (wide, narrow)]
    assert numbers[0] == numbers[1]


def test_an_ascii_stream_gets_escapes_for_what_it_cannot_show(cli, finished_run):
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    output = subprocess.check_output([*COMMAND, "inspect", finished_run[0]], env=environment)
    assert b"training    \\u2588" in output and b" model" in output


@pytest.mark.parametrize("flags", [["--tensors"], ["--filter", "1"]])
def test_a_closed_pipe_ends_the_command_quietly(cli, flags):
    tsf.save([np.ones(1) for _ in range(10)], "a.tsf")
    reading, writing = os.pipe()
    os.close(reading)
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    ended = subprocess.run(
        [*COMMAND, "inspect", "a.tsf", *flags], stdout=writing, stderr=subprocess.PIPE, env=buffered
    )
    os.close(writing)
    assert (ended.returncode, ended.stderr) == (1, b"")


@pytest.mark.parametrize(
    ("command", "unwanted"),
    [("inspect", {"torch", "numpy", "rich.console"}), ("verify", {"torch", "numpy"})],
)
def test_inspect_and_verify_import_no_torch(finished_run, command, unwanted):
    ended = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], command, finished_run[0]],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "msgpack" in imported and not imported & unwanted


def test_a_command_imports_no_other_command(finished_run):
    script = "import sys, atexit; atexit.register(lambda: print(*sys.modules))\n"
    script += "from tensorstore_fmt.cli import main; main()"
    output = subprocess.check_output([sys.executable, "-c", script, "verify", finished_run[0]])
    assert b"cli.verifying" in output and b"cli.inspecting" not in output


def test_the_shell_completes_commands_and_choices(cli, monkeypatch):
    monkeypatch.setenv("_TSF_COMPLETE", "complete_bash")
    for words, expected in [("tsf ins", "inspect"), ("tsf convert a b --weights av", "average")]:
        monkeypatch.setenv("COMP_WORDS", words)
        monkeypatch.setenv("COMP_CWORD", str(words.count(" ")))
        assert cli().out.split() == [expected]


def test_a_sparkline_scales_folds_and_marks_what_is_not_finite():
    assert terminal.sparkline(range(8), 48) == "▁▂▃▄▅▆▇█"
    assert terminal.sparkline([9, 7, 1, 1, 2, float("nan")], 3) == "█▁!"
    assert terminal.sparkline([1.7e308, -1.7e308], 9) == "█▁"
    assert terminal.sparkline([2, 2], 9) == "▁▁"
