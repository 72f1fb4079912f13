"""Every reason to save or to stop, without a run."""

import pytest

from loops import Snapshots
from loops.snapshots.policy import Boundary, Decision, Facts, decide

CALM = Facts(
    signal=0,
    signals=0,
    dropped=False,
    seconds_overdue=-1,
    next_seconds=0.1,
    copy_seconds=1,
    seconds_since_copy=10,
    last_step=6,
    seen_step=6,
    saved_step=5,
    saved_as_best=None,
    is_saved=False,
    is_new_branch=False,
    is_rehearsed=True,
    stopping=None,
)
SIGNAL = {"signal": 15, "signals": 1}
EVALUATES = {"next": "evaluation", "provisional": True}
CASES = {
    "nothing": ({}, {}, {}, Decision()),
    "the interval": ({"every_steps": 7}, {}, {}, Decision(saves="steps")),
    "an interval stepped over": ({"every_steps": 6}, {}, {"last_step": 5}, Decision(saves="steps")),
    "the same step again": ({"every_steps": 7}, {}, {"last_step": 7}, Decision()),
    "the clock": ({}, {}, {"seconds_overdue": 0}, Decision(saves="seconds")),
    "a request": ({}, {"requested": True}, {}, Decision(saves="request")),
    "a new branch": ({}, {}, {"is_new_branch": True}, Decision(saves="start")),
    "a dropped copy": ({}, {}, {"dropped": True, "is_saved": True}, Decision(saves="steps")),
    "the best": ({"keep_best": 1}, {"is_best": True}, {"is_saved": True}, Decision(saves="best")),
    "the best, once": ({"keep_best": 1}, {"is_best": True}, {"saved_as_best": 7}, Decision()),
    "the best, unasked": ({}, {"is_best": True}, {}, Decision()),
    "weights": ({"keep_weights_every": 7}, {}, {}, Decision(keeps_weights=True)),
    "a rehearsal": ({}, {}, {"is_rehearsed": False}, Decision(rehearses=True)),
    "the end": ({}, {"ends": True}, {}, Decision(saves="end", waits=True)),
    "a signal": ({}, {}, SIGNAL, Decision(saves="signal", waits=True, stops=True)),
    "a signal, saved": ({}, {}, SIGNAL | {"is_saved": True}, Decision(waits=True, stops=True)),
    "a signal, checked": (
        {"check_after_signal": True},
        {},
        SIGNAL,
        Decision(saves="signal", waits=True),
    ),
    "one step later": ({}, {}, SIGNAL | {"stopping": (6, 1)}, Decision()),
    "two steps later": ({}, {}, SIGNAL | {"stopping": (5, 1)}, Decision(stops=True)),
    "a second signal": ({}, {}, SIGNAL | {"stopping": (6, 0)}, Decision(stops=True)),
    "the interval comes after the evaluation": ({"every_steps": 7}, EVALUATES, {}, Decision()),
    "a first evaluation": ({}, EVALUATES, {"next_seconds": -1}, Decision(standby="copy or write")),
    "a long evaluation": ({}, EVALUATES, {"next_seconds": 6}, Decision(standby="copy or write")),
    "a small state": ({}, EVALUATES, {"copy_seconds": 0.01}, Decision(standby="copy")),
    "short epochs": (
        {},
        EVALUATES | {"is_frequent": True},
        {"copy_seconds": 0.04, "seconds_since_copy": 1},
        Decision(),
    ),
    "a save hook and a step": ({}, {"runs_hooks": True}, {"is_rehearsed": False}, Decision()),
    "a save hook and a short evaluation": (
        {},
        EVALUATES | {"runs_hooks": True},
        {"copy_seconds": 0.01},
        Decision(),
    ),
    "a save hook and a long one": (
        {},
        EVALUATES | {"runs_hooks": True},
        {"next_seconds": 6},
        Decision(standby="write"),
    ),
    "workers": ({}, EVALUATES | {"has_workers": True}, {}, Decision(standby="copy")),
    "a long step": ({}, {}, {"next_seconds": 9, "copy_seconds": 0.1}, Decision(standby="copy")),
    "a long step and a slow copy": ({}, {}, {"next_seconds": 9}, Decision()),
    "hooks after an hour": (
        {},
        {"next": "hooks"},
        {"seconds_since_copy": 3600},
        Decision(standby="copy"),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_decision(name):
    options, boundary, facts, expected = CASES[name]
    found = decide(Snapshots("run", **options), Boundary(7, **boundary), CALM._replace(**facts))
    assert found == expected


def test_without_a_directory_a_signal_only_stops():
    assert decide(None, Boundary(7, ends=True), CALM) == Decision()
    assert decide(None, Boundary(7), CALM._replace(**SIGNAL)) == Decision(stops=True)
