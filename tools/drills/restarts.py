"""The harness that stops a job, starts it again, and compares its end with an unbroken run's."""

import signal
import time

from .jobs import expect


def restarts(start, stops, expected):
    """Start a job and stop it in each way in turn, and at last let it run to its end.

    `start()` gives a `Start`, and each of `stops` is called with that. This yields the ranks'
    statuses after each stop that came in time. `expected` is the end of an unbroken run, which
    every rank must reach, or else a function that judges the list of the ranks' results.
    """
    for stop in (*stops, None):
        with start() as running:
            if stop is not None:
                stop(running)
            if not any(statuses := running.join()):
                found = running.results()
                break
        # A rank may notice another's death before its own.
        is_stopped = -signal.SIGKILL in statuses or set(statuses) == {128 + signal.SIGTERM}
        expect(stop is not None and is_stopped, f"a start failed with the statuses {statuses}")
        yield statuses
    is_right = expected(found) if callable(expected) else found == [expected] * len(found)
    expect(is_right, f"the job ended with other bits than an unbroken one: {found}"[:2000])


def by_itself(running):
    """The stop for a job that sends its own signal."""


def kill_after(receipts, counts, longest_delay, chance):
    """The stop that is SIGKILL, at a random time after one of so many `counts` of new receipts."""

    def stop(running):
        wanted = receipts.read()[1] + chance.choice(counts)
        while receipts.read()[1] < wanted and running.is_alive():
            time.sleep(0.001)
        time.sleep(chance.uniform(0, longest_delay))
        running.kill()

    return stop
