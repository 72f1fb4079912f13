"""The lines that a run prints beside other libraries' progress bars."""

import multiprocessing
import os
import signal
import sys

from tqdm import tqdm

from loops.errors import say
from tests import processes


def _die_with_the_lock():
    with tqdm.get_lock():
        os.kill(os.getpid(), signal.SIGKILL)


def _say_after_a_sibling_was_killed():
    tqdm.get_lock()
    (sibling := multiprocessing.Process(target=_die_with_the_lock)).start()
    sibling.join()
    signal.alarm(20)
    say("resumed")


def test_a_line_does_not_wait_for_the_lock_of_a_process_that_was_killed():
    child = processes.start(_say_after_a_sibling_was_killed)
    child.join()
    assert child.exitcode == 0


def test_a_line_clears_a_bar_and_draws_it_again(capsys):
    with tqdm(total=3, file=sys.stderr, bar_format="bar {n}"):
        say("resumed")
        assert capsys.readouterr().err.split("\r")[-3:] == ["     ", "resumed\n", "bar 0"]
