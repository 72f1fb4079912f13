"""Runs that are given the same log: each has its own steps once, and none loses any."""

import contextlib
import csv
import io
import os
import re
import resource
import shutil
import sys
import warnings

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import loops
from loops import events, listeners
from tests.loops.runs import on, regression
from tests.loops.snapshots.test_history import Preempted, die_at


def csv_rows(path):
    rows = csv.DictReader(io.StringIO(path.read_text("utf-8-sig")))
    return [(int(row["step"]), float(row["learning_rate"])) for row in rows]


def line_rows(path):
    found = re.findall(r"^step (\d+)/\d+  .* lr (\S+)", path.read_text(), re.MULTILINE)
    return [(int(step), float(rate)) for step, rate in found]


def board_rows(path):
    points = EventAccumulator(str(path)).Reload().Scalars("step/learning_rate")
    return [(point.step, round(point.value, 5)) for point in points]


KINDS = {
    "csv": (listeners.CSV, "log.csv", csv_rows),
    "lines": (lambda path: listeners.LogLines(1, path), "train.log", line_rows),
    "board": (lambda path: listeners.TensorBoard(path, 0), "board", board_rows),
}


def steps(last, lr, first=1):
    return [(step, lr) for step in range(first, last + 1)]


class Logs:
    """Runs with one log path. Each is known by its learning rate, and has three steps an epoch."""

    def __init__(self, root, kind):
        self.root, self.kind, (self.make, name, self.read) = root, kind, KINDS[kind]
        self.path = root / "logs" / name

    def arguments(self, name, lr, epochs=3, more=(), listener=None, **options):
        saving = name and loops.Snapshots(self.root / name, every_steps=4, **options)
        heard = [listener or self.make(self.path), *more]
        return regression(loops.Simple(epochs), lr=lr, snapshots=saving, listeners=heard)

    def fit(self, *args, dies=None, **options):
        with warnings.catch_warnings(), pytest.raises(Preempted) if dies else io.StringIO():
            warnings.filterwarnings("ignore", "Resuming with changed settings")
            loops.fit(**self.arguments(*args, **{"more": [die_at(dies)]} | options))

    def all(self):
        found = {path.parent for path in self.path.rglob("*tfevents*")}
        return sorted(map(self.read, found or self.path.parent.glob("[!.]*")))

    def as_in_release_1_1(self):
        """A listener of that release left no record, and no name in the snapshots."""
        listener = self.make(self.path)
        state = listener.state_dict
        listener.state_dict = lambda: {k: v for k, v in state().items() if k != "run"}
        return listener

    def drop_the_record(self):
        for record in self.root.rglob(".*.runs"):
            record.unlink()


@pytest.fixture(params=KINDS)
def logs(request, tmp_path):
    return Logs(tmp_path, request.param)


@pytest.mark.parametrize("names", [("a", "b"), (None, None)])
def test_a_second_run_keeps_the_first_ones_log(logs, names):
    listener = logs.make(logs.path)
    logs.fit(names[0], 0.1, listener=listener)
    logs.fit(names[1], 0.2, 1, listener=listener)
    assert logs.all() == [steps(9, 0.1), steps(3, 0.2)]
    assert logs.read(logs.path) == (steps(9, 0.1) if logs.kind == "board" else steps(3, 0.2))


def test_a_script_of_two_runs_is_killed_in_the_second(logs):
    for dies in (2, 3, 6, 7, None):
        logs.fit("a", 0.1, 2)
        assert logs.read(logs.path) == steps(6, 0.1)
        logs.fit("b", 0.2, dies=dies)
    assert logs.all() == [steps(6, 0.1), steps(9, 0.2)]


def test_kills_before_the_first_snapshot_leave_no_more_files(logs):
    counts = set()
    for _ in range(4):
        logs.fit("a", 0.1, dies=3)
        counts.add(len(list(logs.path.parent.rglob("*"))))
    logs.fit("a", 0.1)
    assert len(counts) == 1 and logs.all() == [steps(9, 0.1)]


def test_a_first_snapshot_that_fails_leaves_no_more_logs(logs, monkeypatch):
    def fail(*args, **options):
        raise Preempted

    with monkeypatch.context() as patched:
        patched.setattr("tensorstore_fmt.checkpoints.directory.Directory.commit", fail)
        for _ in range(2):
            logs.fit("a", 0.1, dies=99)
    logs.fit("a", 0.1)
    assert logs.all() == [steps(9, 0.1)]


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_a_kill_while_logs_change_places_loses_nothing(tmp_path, monkeypatch, renames):
    logs = Logs(tmp_path, "csv")
    logs.fit("a", 0.1, dies=6)
    logs.fit("b", 0.2, dies=6)
    done = []

    def dying(rename):
        def call(old, new):
            if "log." in str(new) and len(done) >= renames:
                raise Preempted
            done.extend([new] * ("log." in str(new)))
            return rename(old, new)

        return call

    with monkeypatch.context() as patched:
        patched.setattr(os, "rename", dying(os.rename))
        patched.setattr(os, "replace", dying(os.replace))
        logs.fit("a", 0.1, dies=99)
    logs.fit("b", 0.2)
    logs.fit("a", 0.1)
    assert logs.all() == [steps(9, 0.1), steps(9, 0.2)]


def test_a_run_goes_on_in_its_log_while_another_starts(logs):
    other = on(events.StepEnded, lambda event: event.step == 5 and logs.fit("b", 0.2, 1))
    logs.fit("a", 0.1, more=[other])
    assert logs.all() == [steps(9, 0.1), steps(3, 0.2)]


def test_a_moved_run_goes_on_in_its_log(logs):
    logs.fit("a", 0.1, dies=7)
    (logs.root / "a").rename(logs.root / "b")
    logs.fit("b", 0.1)
    assert logs.all() == [steps(9, 0.1)]


def test_a_copied_run_leaves_the_originals_log_alone(logs):
    logs.fit("a", 0.1, dies=7)
    shutil.copytree(logs.root / "a", logs.root / "b")
    logs.fit("a", 0.1)
    logs.fit("b", 0.2, dies=6)
    logs.fit("b", 0.2)
    assert logs.all() == [steps(9, 0.1), steps(4, 0.1) + steps(9, 0.2, 5)]


def test_a_log_in_the_runs_directory_is_copied_with_it(logs):
    logs.path = logs.root / "a/logs" / logs.path.name
    logs.fit("a", 0.1, dies=7)
    shutil.copytree(logs.root / "a", logs.root / "b")
    logs.path = logs.root / "b/logs" / logs.path.name
    logs.fit("b", 0.1)
    assert logs.all() == [steps(9, 0.1)]


def test_deleting_the_snapshots_begins_another_log(logs):
    logs.fit("a", 0.1)
    shutil.rmtree(logs.root / "a")
    logs.fit("a", 0.2, 1)
    assert logs.all() == [steps(9, 0.1), steps(3, 0.2)]


def test_a_branch_has_its_parents_steps_and_leaves_the_parents_log(logs):
    logs.fit("a", 0.1)
    for dies in (6, None):
        logs.fit("b", 0.2, start_from=f"{logs.root}/a@4", dies=dies)
    assert logs.all() == [steps(9, 0.1), steps(4, 0.1) + steps(9, 0.2, 5)]


@pytest.mark.parametrize("folder", ["logs", "b/logs"])
def test_a_log_of_release_1_1_is_continued_by_the_run_that_is_unfinished(logs, folder):
    logs.path = logs.root / folder / logs.path.name
    logs.fit("a", 0.1, 1, listener=logs.as_in_release_1_1())
    shutil.rmtree(logs.path.parent)
    logs.fit("b", 0.2, dies=7, listener=logs.as_in_release_1_1())
    logs.drop_the_record()
    (before,) = logs.all()
    for dies in (6, None):
        logs.fit("a", 0.1, 1)
        logs.fit("b", 0.2, dies=dies)
    # Outside its directory, the rows after the snapshot might be another run's.
    kept = [before] if folder == "logs" and logs.kind != "board" else []
    assert logs.all() == [*kept, steps(9, 0.2)]
    assert logs.read(logs.path) == steps(9, 0.2)


def test_a_new_run_keeps_a_log_of_unknown_origin(logs):
    logs.fit("a", 0.1)
    logs.drop_the_record()
    logs.fit("b", 0.2, 1)
    assert logs.all() == [steps(9, 0.1), steps(3, 0.2)]


def test_a_listener_whose_state_is_not_saved_knows_its_log_by_the_directory(logs):
    for dies in (6, 7, None):
        logs.fit("a", 0.1, dies=dies, listener=logs.make(logs.path).__call__)
    (rows,) = logs.all()
    assert [row for row in rows if row[0] != 4] == steps(3, 0.1) + steps(9, 0.1, 5)


def test_the_profiler_keeps_another_runs_traces(tmp_path):
    logs, traces = Logs(tmp_path, "csv"), tmp_path / "traces"
    logs.fit("a", 0.1, 1, listener=listeners.Profiler(traces, 2))
    first = (traces / "step-2.json").read_bytes()
    for dies in (3, None):
        logs.fit("b", 0.1, 1, listener=listeners.Profiler(traces, 2), dies=dies)
    assert sorted(traces.rglob("*.json")) == [traces / "run-2/step-2.json", traces / "step-2.json"]
    assert (traces / "step-2.json").read_bytes() == first


def test_a_tilde_is_the_home_directory(logs, monkeypatch):
    monkeypatch.setenv("HOME", str(logs.root))
    monkeypatch.chdir(logs.root)
    logs.fit("a", 0.1, dies=7)
    traces = listeners.Profiler("~/traces", 9)
    logs.fit("a", 0.1, listener=logs.make(f"~/logs/{logs.path.name}"), more=[traces])
    assert logs.all() == [steps(9, 0.1)]
    assert (logs.root / "traces/step-9.json").exists() and not (logs.root / "~").exists()


@contextlib.contextmanager
def limited_room():
    """Gives a function that sets the size at which files stop growing."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda size=before[0]: resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_finished_run_needs_no_room(logs, capsys):
    logs.fit("a", 0.1)
    with limited_room() as limit:
        limit(0)
        logs.fit("a", 0.1)
    assert logs.all() == [steps(9, 0.1)]


@pytest.mark.parametrize(("room", "until"), [(0, 5), (150, 5), (0, 99), (300, 99)])
def test_a_full_disk_neither_ends_the_run_nor_costs_a_row(logs, room, until, capsys):
    with limited_room() as limit, pytest.warns(loops.Notice, match="cannot be written") as told:
        limit(room)
        logs.fit(None, 0.1, more=[on(events.StepEnded, lambda e: e.step == until and limit())])
    assert len(told) == 1
    if until == 5:
        assert logs.all() == [steps(9, 0.1)]
    elif room == 300:
        (rows,) = logs.all()
        assert rows and rows == steps(len(rows), 0.1)


def test_a_full_disk_does_not_end_a_run_with_traces_or_lines_on_standard_error(
    tmp_path, monkeypatch
):
    heard = [listeners.Profiler(tmp_path, 2), listeners.LogLines(1), listeners.Timing()]
    with io.TextIOWrapper(io.FileIO("/dev/full", "w")) as full, monkeypatch.context() as patched:
        patched.setattr(sys, "stderr", full)
        with limited_room() as limit, warnings.catch_warnings(action="ignore"):
            heard.append(on(events.RunStarted, lambda event: limit(0)))
            assert loops.fit(**regression(loops.Simple(1), listeners=heard)).finished


def test_a_path_that_cannot_be_a_log_is_refused_at_the_first_start(logs):
    logs.path.parent.write_text("mine")
    with pytest.raises(OSError, match="logs"):
        logs.fit("a", 0.1)


def test_a_csv_file_may_be_saved_from_a_spreadsheet_during_the_run(tmp_path):
    logs = Logs(tmp_path, "csv")

    def save(event):
        header, *rows = logs.path.read_text().splitlines()
        lines = [",".join(reversed(line.split(","))) for line in [header, *reversed(rows)]]
        logs.path.write_text("\r\n".join(lines), "utf-8-sig")

    logs.fit("a", 0.1, more=[on(events.StepEnded, save)])
    assert logs.read(logs.path) == steps(9, 0.1)
