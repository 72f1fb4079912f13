"""A run's directory beside a model of what it has promised, under any mix of events.

`pytest -m slow tests/checkpoints/test_model.py` takes a longer sample, and shows that the model
notices faults that are put into the product.
"""

import errno
import fcntl
import itertools
import os
import shutil
import tempfile
import time
import warnings
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import tensorstore_fmt as tsf
from tensorstore_fmt.checkpoints import directory, kept, relisting, retention
from tensorstore_fmt.checkpoints.resolve import steps_with_weights
from tensorstore_fmt.checkpoints.run import RunDirectory
from tensorstore_fmt.pipeline import bases
from tensorstore_fmt.storage import locks

NOISE = np.random.default_rng(0).random(500)
HOUR, DAY = 3600, 86_400
KEEP_LAST, ANY = st.integers(1, 3), st.integers(0, 99)


def tree(value):
    return {"value": value, "frozen": NOISE, "w": NOISE + value * (np.arange(500) < 20)}


def value_at(location):
    found = tsf.load(location, framework="numpy")
    assert tsf.dumps(found) == tsf.dumps(tree(found["value"]))
    return found["value"]


def no_room(unless="nothing"):
    def rename(source, target, real=os.replace):
        if unless not in os.path.basename(target):
            raise OSError(errno.ENOSPC, "No room")
        real(source, target)

    return mock.patch.object(os, "replace", rename)


@dataclass(frozen=True, eq=False)
class Snapshot:
    name: str
    step: int
    value: int
    parent: "Snapshot | None"
    weights: dict
    """The kept weights that led to it."""
    hour: float
    is_best: bool = False


def chain(snapshot):
    return [*chain(snapshot.parent), snapshot] if snapshot else []


class Run(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack, self.job, self.numbers = ExitStack(), None, itertools.count(1)
        self.root = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.stack.enter_context(warnings.catch_warnings(action="ignore"))
        self.stack.enter_context(mock.patch.object(os, "fsync", lambda descriptor: None))
        self.path, self.now, self.began = self.root / "run", 1.8e9, None
        self.newest = self.head = self.left = None
        """The snapshot that a restart takes, the one that the job continues, and one it left."""
        self.step, self.weights = 0, {}
        self.promised, self.files = [], {}
        """The snapshots that have not been given up, and the values of the user's own files."""
        self.has_written, self.keeps_weights = True, False

    def teardown(self):
        with self.stack, suppress(Exception):
            self.job.close()

    @initialize(
        keep_last=KEEP_LAST,
        hourly=st.booleans(),
        incremental=st.booleans(),
        keeps_weights=st.sampled_from([True, True, False]),
        is_large=st.booleans(),
    )
    def start(self, keep_last, hourly, incremental, keeps_weights, is_large):
        self.keep_last, self.hourly, self.incremental = keep_last, hourly, incremental
        self.keeps_weights = keeps_weights
        for module in (relisting, directory) if is_large else ():
            self.stack.enter_context(mock.patch.object(module, "MANY_FILES", 3))
        self.resume(self.open())

    # What a job does

    def open(self, path=None):
        hours = 1 if self.hourly else None
        options = self.keep_last, hours, False, self.incremental
        return RunDirectory(path or self.path, *options, background=True)

    def resume(self, job):
        self.job, found = job, job.restore_snapshot(lambda file: file.load("value"))
        assert found == (self.newest and self.newest.value)
        self.has_written, self.left = False, None
        self.go_to(self.newest)

    def go_to(self, snapshot):
        self.head, self.step = snapshot, snapshot.step if snapshot else 0
        self.weights = dict(snapshot.weights) if snapshot else {}

    def snapshot(self, job, step, value, is_best=False):
        job.snapshot(
            step,
            tree(value),
            background=bool(value % 2),
            best_steps=(),
            is_best=is_best,
            not_finite=lambda copies: [],
            metadata=None,
        )
        job.wait()

    def train(self, steps):
        for _ in range(steps):
            self.step += 1
            if self.keeps_weights:
                self.weights[self.step] = value = next(self.numbers)
                self.job.keep_weights(self.step, tree(value), None)
                self.job.flush()
                self.has_written = True
                self.give_up()

    def give_up(self):
        """All that the manual does not promise to keep."""
        staying = {one for one in self.promised if f"from-{one.name}" in self.files}
        for line in (chain(self.newest), chain(self.head), chain(self.left)):
            staying.update(list({one.step: one for one in line}.values())[-self.keep_last :])
            staying.update([one for one in line if one.is_best][-1:])
            first = {one.hour: one for one in reversed(line)}
            staying.update(one for hour, one in first.items() if hour and self.hourly)
        self.promised = [one for one in self.promised if one in staying]

    def commit(self, snapshot):
        self.newest, self.head, self.left = snapshot, snapshot, None
        self.promised.append(snapshot)

    # Events

    @rule(
        steps=st.lists(st.integers(0, 2), min_size=1, max_size=4),
        is_best=st.sampled_from([False, False, True]),
        error=st.sampled_from([0, 0, DAY, -DAY]),
    )
    def save(self, steps, is_best, error):
        for count in steps:
            self.train(count)
            self.now, value = self.now + 0.4 * HOUR, next(self.numbers)
            with mock.patch.object(time, "time", return_value=self.now + error):
                self.snapshot(self.job, self.step, value, is_best)
            self.began = self.began or self.now + error
            hour, name = (self.now + error - self.began) // HOUR, self.job.path().name
            self.commit(
                Snapshot(name, self.step, value, self.head, dict(self.weights), hour, is_best)
            )
            self.has_written, is_best, error = True, False, 0
            self.give_up()

    @rule(unsaved=st.integers(0, 2), keep_last=KEEP_LAST, starts_keeping=st.booleans())
    def restart(self, unsaved=0, keep_last=None, starts_keeping=False):
        self.train(unsaved)
        self.job.close()
        self.keep_last = keep_last or self.keep_last
        self.keeps_weights |= starts_keeping
        self.resume(self.open())

    @precondition(lambda self: self.newest and self.newest.step)
    @rule(behind=st.integers(0, 1))
    def forget_to_restore(self, behind):
        self.job.close()
        with self.open() as job, pytest.raises(ValueError, match="rewind"):
            self.snapshot(job, self.newest.step - behind, 0)
        self.restart()

    @precondition(lambda self: self.promised)
    @rule(choice=ANY, trial=st.integers(0, 2), undoes=st.booleans())
    def go_back(self, choice, trial, undoes):
        self.left, to = self.head, self.promised[choice % len(self.promised)]
        for one, steps in [(to, trial), (self.left, 0)][: 1 + undoes]:
            assert self.job.restore_snapshot(lambda file: file.load("value"), one.name) == one.value
            self.has_written = True
            self.go_to(one)
            self.train(steps)

    @precondition(lambda self: self.newest)
    @rule(choice=ANY)
    def rewind_from_the_shell(self, choice):
        self.job.close()
        line = {one.step: one for one in chain(self.newest)}
        choices = [one for one in line.values() if one in self.promised]
        to = choices[choice % len(choices)]
        with RunDirectory(self.path) as job:
            job.rewind_for_good(to.step)
            if to is not self.newest:
                self.commit(replace(to, name=job.path().name, parent=to, is_best=False))
        self.restart()

    @rule()
    def fail_to_save(self):
        with no_room(), pytest.raises(OSError, match="No room"):
            self.snapshot(self.job, self.step, next(self.numbers))
        self.give_up()

    @precondition(lambda self: self.keeps_weights)
    @rule()
    def fail_to_keep_weights(self):
        with no_room(unless="-cut"), pytest.raises(OSError, match="No room"):
            self.job.keep_weights(self.step + 1, tree(0), None)
            self.job.flush()
        self.give_up()
        with pytest.raises(OSError, match="No room"):
            self.snapshot(self.job, self.step + 1, 0)
        self.restart()

    @precondition(lambda self: self.promised and not self.incremental)
    @rule(choice=ANY)
    def use_a_snapshot_as_a_base(self, choice):
        base, value = self.promised[choice % len(self.promised)].name, next(self.numbers)
        tsf.save(tree(value), self.path / f"from-{base}", base=self.path / base)
        self.files[f"from-{base}"] = value

    @rule(name=st.sampled_from(["base.tsf", "12:30.tsf"]), recompresses=st.booleans())
    def replace_a_base(self, name, recompresses):
        if recompresses and name in self.files:
            tsf.pack(self.path / name, self.path / name, compress=True)
        else:
            self.files[name] = next(self.numbers)
            tsf.save(tree(self.files[name]), self.path / name)
        value = self.files[f"tuned-{len(self.files)}.tsf"] = next(self.numbers)
        tsf.save(tree(value), self.path / list(self.files)[-1], base=self.path / name)

    @rule(is_replaced=st.booleans())
    def move(self, is_replaced):
        old, self.path = self.path, self.path.rename(self.root / f"run-{next(self.numbers)}")
        if is_replaced:
            with tsf.Checkpoints(old) as other:
                other.save(0, tree(0))
        self.expect_to_be_stopped()
        assert value_at(old) == 0 if is_replaced else not old.exists()
        self.restart()

    @rule(how=st.sampled_from([os.link, shutil.copy2]))
    def copy(self, how):
        copy = shutil.copytree(
            self.path, self.root / f"run-{next(self.numbers)}", copy_function=how
        )
        job = self.open(copy)
        self.snapshot(self.job, self.step, 0)  # The original goes on, and is not looked at again.
        self.job.close()
        self.path = copy
        self.resume(job)

    @rule(in_mid_write=st.booleans())
    def start_on_a_node_that_sees_no_lock(self, in_mid_write):
        second, rename = [], os.replace

        def take_over():
            second.append(None)
            with mock.patch.object(fcntl, "flock"):
                second.append(self.open())

        def just_before_the_commit(source, target):
            if not second and Path(target).parent == self.path:
                take_over()
            rename(source, target)

        if not in_mid_write:
            take_over()
        with mock.patch.object(os, "replace", just_before_the_commit):
            self.expect_to_be_stopped()
        self.give_up()
        self.job.close()
        self.resume(second[1])

    def expect_to_be_stopped(self):
        with pytest.raises(tsf.Locked, match="taken over"):
            self.snapshot(self.job, self.step, 0)
        with pytest.raises(tsf.Locked, match="taken over"):
            self.job.keep_weights(self.step + 1, tree(0), None)
            self.job.flush()

    # What must hold

    @invariant()
    def all_that_was_promised_is_readable(self):
        expected = {one.name: one.value for one in self.promised} | self.files
        assert {name: value_at(self.path / name) for name in expected} == expected

    @invariant()
    def the_history_is_one_attempts(self):
        found = directory.Directory(self.path).lineage()
        line = [one.name for one in chain(self.newest)]
        assert [one.name for one in found[-1:]] == line[-1:]
        assert {one.name for one in found} <= set(line)

    @invariant()
    def the_kept_weights_are_those_that_led_here(self):
        if self.has_written:
            run = directory.Directory(self.path)
            files = kept.by_step(kept.list_kept(run.store, run.root))
            found = {n: one.location for n, one in files.items() if n <= self.step}
            assert {n: value_at(self.path / one) for n, one in found.items()} == self.weights
            assert set(self.weights) <= set(steps_with_weights(run))


def explore(examples, steps, **more):
    run_state_machine_as_test(
        Run, settings=settings(max_examples=examples, stateful_step_count=steps, **more)
    )


def test_all_that_was_acknowledged_and_not_given_up_stays_readable():
    explore(30, 20)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_it_stays_readable_in_a_longer_sample():
    explore(300, 30)


def rising_periods(line, hours, manifests, is_whole):
    reached = 0
    for entry in line:
        began, saved = manifests.summary(entry).clock
        if (period := (saved - began) // (hours * HOUR)) > reached:
            reached = period
            yield entry


def counting_files(listing, options, manifests, real=retention._kept):
    line = retention.lineage(listing.entries)
    untagged = {entry for entry in line[: -options.keep_last] if not entry.tag}
    staying = real(listing, options, manifests)
    return staying if options.keep_every_hours or listing.bases else staying - untagged


FAULTS = {
    "a lower step is taken": (tsf.Checkpoints, "_head_for", lambda self, step: self._head),
    "retention counts files": (retention, "_kept", counting_files),
    "the clock is trusted": (retention, "_first_of_each_period", rising_periods),
    "data in use is freed": (retention, "_unused_data", lambda listing, *_: list(listing.data)[:1]),
    "the lock is trusted": (locks.LocalOwner, "check", lambda self: None),
    "a copy shares the lock": (locks.LocalOwner, "_is_linked", lambda self: False),
    "a base is not marked": (bases, "_mark", lambda *_: None),
    "a base is overwritten": (bases, "before_replacing", lambda *_: None),
    "a failed write is ignored": (kept.KeptWeights, "require_up_to", lambda *_: None),
    "an undo keeps the trial's weights": (kept, "_way_back", lambda *_: None),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_model_notices_a_fault(fault):
    noticed = AssertionError, pytest.fail.Exception, tsf.Error, FileNotFoundError
    with mock.patch.object(*FAULTS[fault]), pytest.raises(noticed):
        explore(300, 30, phases=[Phase.generate], report_multiple_bugs=False)
