"""A `Job` gives what its script gives without one, wherever it is broken off."""

import copy
import dataclasses
import enum
import gc
import itertools
import math
import os
import random
import signal
import threading
import weakref
from collections import defaultdict, deque, namedtuple
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from typer.testing import CliRunner

import loops
import tensorstore_fmt as tsf
from tensorstore_fmt.cli.app import app
from tests import processes

from .scripts import crash, network, plain, require_plain_result, start, terminate, update, weights

pytestmark = pytest.mark.filterwarnings("error::loops.Notice")


def by_steps(begin, steps=9, rate=0.01, width=3):
    """The next batch is fetched ahead, as a view of the data, and the rate is set by hand."""
    data, (model, _) = torch.randn(40, 3), network()
    optimizer = torch.optim.Adam(model.parameters(), rate)

    def get_batch():
        return (data[(at := random.randrange(36)) : at + 4],)

    state = {"model": model, "optimizer": optimizer, "batch": get_batch(), "best": math.inf}
    with begin(config={"width": width, "iterations": steps}, **state) as job:
        for step in job.steps(steps):
            optimizer.param_groups[0]["eps"] = 1e-3 / (step + 1)
            loss = update(model, optimizer, *job.batch)
            job.batch, job.best = get_batch(), min(job.best, loss.item())
            job.log(loss=loss)
    return weights(model), job.best, data.tolist()


def adversarial(begin, epochs=3):
    """Two optimizers, an average, and schedulers and a validation after each pass."""
    (maker, first), (critic, second) = network(), network()
    average, scores = copy.deepcopy(maker), []
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(one, 0.5) for one in (first, second)]
    loader = DataLoader(torch.randn(12, 3), 4, shuffle=True)
    state = {"maker": maker, "critic": critic, "average": average, "optimizers": [first, second]}
    with begin(**state, schedulers=schedulers, scores=scores) as job:
        for epoch in job.epochs(epochs):
            shift, sums = torch.randn(()), defaultdict(float)
            job.sums = sums
            maker.train()
            for index, real in job.batches(loader):
                sums[index] += update(critic, second, real + shift + maker(real)).item()
                job.log(loss=update(maker, first, torch.randn(4, 3) + critic(real)))
                for own, other in zip(average.parameters(), maker.parameters(), strict=True):
                    own.data.lerp_(other.data, 0.1)
            for scheduler in schedulers:
                scheduler.step()
            scores.append((epoch, dict(sums), maker.eval()(torch.randn(2, 3)).sum().item()))
            job.log(score=scores[-1][-1])
    return weights(maker, critic, average), scores, maker.training


Transition = namedtuple("Transition", "state reward")
Weather = enum.Enum("Weather", "CALM WINDY")


@dataclasses.dataclass(slots=True)
class Episode:
    length: int
    weather: Weather


class World:
    def __init__(self):
        self.rng, self.kind, self.lock = np.random.default_rng(1), np.dtype("f4"), threading.Lock()
        self.episode, self.move, self.token = Episode(0, Weather.CALM), np.tanh, "hf_" + "a1" * 17
        self.itself = self

    def step(self, action):
        self.episode.length += 1
        self.state = self.move(self.rng.normal(size=3) + action).astype(self.kind)
        return self.state


class Buffer:
    def __init__(self):
        self.states, self.count, self.recent = np.zeros((5, 3), "f4"), 0, deque(maxlen=3)


def reinforcement(begin):
    (model, optimizer), world, buffer, episodes = network(), World(), Buffer(), []
    state = {"model": model, "optimizer": optimizer, "world": world, "buffer": buffer}
    with begin(**state, episodes=episodes, seen=world.step(0)) as job:
        for step in job.steps(9):
            job.seen = buffer.states[buffer.count % 5] = world.step(job.seen[0])
            buffer.count += 1
            buffer.recent.append(Transition(torch.tensor(job.seen), np.float32(step)))
            batch = torch.from_numpy(buffer.states[np.random.randint(5, size=4)])
            update(model, optimizer, batch + buffer.recent[0].state * buffer.recent[0].reward)
            if step % 3 == 2:
                episodes.append(world.episode)
                world.episode = Episode(0, random.choice(list(Weather)))
    return weights(model), episodes, world.episode, job.seen is world.state, world.itself is world


@pytest.mark.sampled
@pytest.mark.parametrize("script", [by_steps, adversarial, reinforcement])
def test_a_script_ends_as_it_does_without_a_job_whichever_steps_are_broken_off(script, tmp_path):
    assert start(script, tmp_path / "unbroken", every_steps=4) == plain(script)
    require_plain_result(script, tmp_path / "broken", range(2, 9))
    curves = (loops.read_history(tmp_path / one, by_step=True) for one in ("unbroken", "broken"))
    assert next(curves) == next(curves)


def until_killed(script, directory, at):
    start(script, directory, lambda step: step == at and os.kill(os.getpid(), signal.SIGKILL))


def test_another_process_goes_on_after_a_kill_with_the_scripts_own_classes(tmp_path):
    child = processes.start(until_killed, reinforcement, tmp_path, 6)
    child.join()
    assert child.exitcode == -signal.SIGKILL
    assert start(reinforcement, tmp_path) == plain(reinforcement)
    assert not any(World().token.encode() in one.read_bytes() for one in tmp_path.glob("*.tsf"))


# Epochs


def test_a_signal_in_the_code_after_a_pass_has_that_code_take_effect_once(tmp_path):
    def script(begin, signals=()):
        model, optimizer = network()
        with begin(model=model, optimizer=optimizer, ends=[]) as job:
            for epoch in job.epochs(3):
                for _, batch in job.batches(torch.randn(2, 4, 3)):
                    update(model, optimizer, batch)
                job.ends.append(random.random())
                if epoch in signals:
                    signal.raise_signal(signal.SIGTERM)
        return weights(model), job.ends

    for epoch in range(3):
        with pytest.raises(loops.Interrupted):
            start(partial(script, signals=[epoch]), tmp_path, every_steps=100, background=True)
    assert start(script, tmp_path) == plain(script)


def test_an_epochs_first_lines_run_again_on_the_values_that_they_had(tmp_path):
    def script(begin):
        (model, optimizer), data, rng = network(), torch.randn(16, 3), np.random.default_rng(0)
        order = list(range(16))
        with begin(model=model, optimizer=optimizer, order=order, rng=rng, size=4) as job:
            for _ in job.epochs(3):
                job.size += 4
                rng.shuffle(order)
                job.targets = targets = model(data).detach()
                for _, rows in job.batches([order[at : at + 4] for at in range(0, job.size, 4)]):
                    update(model, optimizer, data[rows] + targets[rows] + rng.random())
        return weights(model), order

    require_plain_result(script, tmp_path, range(2, 9))


def test_data_that_an_epoch_makes_with_the_model_is_the_first_attempts(tmp_path):
    def script(begin):
        model, optimizer = network()
        with begin(model=model, optimizer=optimizer) as job:
            for _ in job.epochs(2):
                job.rollout = model(torch.randn(12, 3)).detach().repeat(1, 3)
                for _, batch in job.batches(job.rollout.split(4)):
                    update(model, optimizer, batch)
        return weights(model)

    require_plain_result(script, tmp_path, [2, 4, 6])


def test_layers_that_an_epoch_unfreezes_and_an_optimizer_that_it_makes_anew_resume(tmp_path):
    def script(begin):
        model, _ = network()
        model[0].requires_grad_(False)
        with begin(model=model, optimizer=torch.optim.Adam(model[3].parameters())) as job:
            for epoch in job.epochs(4):
                if epoch == 1:
                    model[0].requires_grad_()
                    job.optimizer.add_param_group({"params": model[0].parameters()})
                if epoch == 3:
                    job.optimizer = torch.optim.Adam(model.parameters(), 0.1)
                for _, batch in job.batches(torch.randn(2, 4, 3)):
                    update(model, job.optimizer, batch)
        return weights(model)

    require_plain_result(script, tmp_path, range(2, 8))


@pytest.mark.parametrize("clears", ["after the update", "before a group", "in place", "never"])
def test_gradients_that_a_later_update_uses_are_saved(tmp_path, clears):
    def script(begin):
        model, optimizer = network()
        with begin(model=model, optimizer=optimizer) as job:
            for step in job.steps(10):
                if step % 2 == 0 and clears in ("before a group", "in place"):
                    optimizer.zero_grad(set_to_none=clears != "in place")
                model(torch.randn(4, 3)).sum().backward()
                if step % 2:
                    optimizer.step()
                    optimizer.zero_grad() if clears == "after the update" else None
        return weights(model)

    require_plain_result(script, tmp_path, [6, 6, 8, 9])


def test_gradients_that_are_used_up_take_no_room(tmp_path):
    start(by_steps, tmp_path, every_steps=None)
    assert tsf.load(tmp_path)["trainer"]["gradients"] == {}


def test_an_epoch_without_batches_is_a_step_and_needs_no_module(tmp_path):
    def script(begin):
        point = torch.ones(3, requires_grad=True)
        optimizer = torch.optim.SGD([point], 0.1, momentum=0.9)
        with begin(point=point, optimizer=optimizer) as job:
            for _ in job.epochs(6):
                optimizer.zero_grad()
                (point * torch.randn(3)).square().sum().backward()
                optimizer.step()
        return point.tolist()

    require_plain_result(script, tmp_path, [2, 3, 5])
    assert loops.read_runs(tmp_path)[0]["step"] == 6


# The run's end


@pytest.mark.parametrize("where", ["in a pass", "after a pass", "by steps"])
def test_stop_ends_the_run_for_good(tmp_path, where):
    def script(begin, count=5):
        with begin(seen=[]) as job:
            for epoch in job.steps(count) if where == "by steps" else job.epochs(count):
                for index, _ in () if where == "by steps" else job.batches(range(3)):
                    job.seen.append(index)
                    if where == "in a pass" and (epoch, index) == (2, 1):
                        job.stop()
                job.seen.append(f"end {epoch}")
                if where != "in a pass" and epoch == 2:
                    job.stop()
        return job.seen

    require_plain_result(script, tmp_path, [2] if where == "by steps" else [7, 8])
    assert start(partial(script, count=50), tmp_path) == plain(script)
    assert [row["state"] for row in loops.read_runs(tmp_path)] == ["finished"]


@pytest.mark.parametrize(("script", "name"), [(by_steps, "steps"), (adversarial, "epochs")])
def test_a_longer_loop_goes_on_from_a_finished_run_and_a_shorter_is_refused(tmp_path, script, name):
    start(partial(script, **{name: 2}), tmp_path)
    with pytest.warns(loops.Notice, match="the loop's length was 2 and is 4"):
        assert start(longer := partial(script, **{name: 4}), tmp_path) == plain(longer)
    with pytest.raises(loops.SettingsChanged, match=f"has begun 4 {name}"):
        start(partial(script, **{name: 3}), tmp_path)


def test_a_break_saves_nothing_more_and_after_stop_it_gets_a_notice(tmp_path):
    snapshots = loops.Snapshots(tmp_path, every_steps=2)
    with pytest.warns(loops.Notice, match="Take the `break` out"), loops.Job(snapshots) as job:
        for step in job.steps(9):
            if step == 4:
                job.stop()
                break
    assert tsf.Checkpoints(tmp_path, readonly=True).steps() == [2, 4]
    assert [row["state"] for row in loops.read_runs(tmp_path)] == ["paused"]


def test_a_bare_break_gets_a_notice_that_names_stop(tmp_path):
    named = pytest.warns(loops.Notice, match=r"left before its end.*job\.stop")
    with named, loops.Job(tmp_path) as job:
        for _ in job.epochs(9):
            break


def test_the_signals_are_the_scripts_again_once_the_loop_has_ended(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    with loops.Job(tmp_path) as job:
        assert [signal.getsignal(signal.SIGTERM) == before for _ in job.steps(1)] == [False]
        assert signal.getsignal(signal.SIGTERM) == before


def test_the_model_is_freed_with_the_scripts_last_name_for_it(tmp_path):
    def script(begin):
        model, optimizer = network()
        with begin(model=model, optimizer=optimizer) as job:
            for _ in job.epochs(2):
                for _, batch in job.batches(DataLoader(torch.randn(8, 3), 4)):
                    update(model, optimizer, batch)
        return weakref.ref(model[0].weight)

    crash(script, tmp_path, 2)
    gc.disable()
    try:
        assert start(script, tmp_path, background=True)() is None
    finally:
        gc.enable()


def test_without_a_directory_the_loops_are_plain_ones():
    loops.seed_everything(0)
    assert adversarial(partial(loops.Job, None)) == plain(adversarial)


# Identity and the verdict


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"width": 4}, r"config\['width'\] was 3 and is 4"),
        ({"rate": 0.5}, "lr was 0.01 and is"),
    ],
)
def test_another_setting_is_refused_unless_it_is_allowed_and_then_applies(tmp_path, change, words):
    crash(by_steps, tmp_path, 5)
    with pytest.raises(loops.SettingsChanged, match=words):
        start(partial(by_steps, **change), tmp_path)
    with pytest.warns(loops.Notice, match=words):
        start(partial(by_steps, **change), tmp_path, allow_changes=["config"])
    rates = [row["learning_rate"] for row in loops.read_history(tmp_path, by_step=True)]
    assert rates == [0.01] * 4 + [change.get("rate", 0.01)] * 5


def test_other_data_or_another_seed_is_refused_also_by_a_finished_run(tmp_path):
    def script(begin, first=0, seed=0):
        torch.manual_seed(seed)
        loader = DataLoader(torch.arange(first, first + 8.0), 4)
        with begin() as job:
            return [list(job.batches(loader)) for _ in job.epochs(1)]

    start(script, tmp_path)
    for change, words in ({"first": 1}, "loader's samples"), ({"seed": 1}, "seed was 0 and is 1"):
        with pytest.raises(loops.SettingsChanged, match=words):
            start(partial(script, **change), tmp_path)


def test_a_notebook_goes_on_with_its_live_objects(tmp_path):
    def script(begin, live=None):
        model, optimizer = live or network()
        with begin(model=model, optimizer=optimizer) as job:
            for step in job.steps(6):
                optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
                update(model, optimizer, torch.randn(4, 3))
        return weights(model)

    def first(begin):
        live.extend(network())
        return script(begin, live)

    live = []
    crash(first, tmp_path, 4, every_steps=2)
    assert start(partial(script, live=live), tmp_path) == plain(script)


def test_a_scheduler_that_the_job_was_not_given_is_saved_and_a_module_is_named(tmp_path, capsys):
    def script(begin, has_average=False):
        model, optimizer = network()
        scheduler, average = torch.optim.lr_scheduler.StepLR(optimizer, 3), nn.Linear(1, 1)
        with begin(model=model, optimizer=optimizer) as job:
            for _ in job.steps(8):
                update(model, optimizer, torch.randn(4, 3))
                scheduler.step()
                average.bias.data += has_average
        return weights(model)

    require_plain_result(script, tmp_path / "saved", [3, 5])
    assert "also hold what training has changed in script -> scheduler" in capsys.readouterr().err
    forgetful = partial(script, has_average=True)
    with pytest.warns(loops.Notice, match=r"no snapshot holds it: script -> average.*in Job\("):
        terminate(forgetful, tmp_path / "lost", 3)
    with pytest.warns(loops.Notice) as notices:
        start(forgetful, tmp_path / "lost")
    assert "not exact: script -> average differs" in str(notices[0].message)


def test_a_variable_that_is_assigned_in_the_jobs_stead_is_named(tmp_path):
    best = 9
    named = pytest.warns(loops.Notice, match="the variable `best`.*Read and assign job.best")
    with named, loops.Job(tmp_path, best=best) as job:
        for step in job.steps(2):
            best = min(best, step)


# What reads a run


def test_the_tools_read_a_jobs_run(tmp_path):
    start(adversarial, tmp_path, keep_weights_every=2, keep_last=1)
    (*modules, _), scores, _ = plain(adversarial)
    final = [one.tolist() for one in loops.read_weights(tmp_path).values()]
    assert final == modules[: len(final)]
    assert set(tsf.load(tmp_path)["extras"]) == {"critic", "average"}
    assert loops.read_weights(f"{tmp_path}@4")["1.num_batches_tracked"] == 8
    rows = loops.read_history(tmp_path, by_step=True)
    assert [row["score"] for row in rows[2::3]] == [score for *_, score in scores]
    for command, words in ("inspect", "Job"), ("status", "finished"), ("verify", ""):
        done = CliRunner().invoke(app, [command, str(tmp_path)])
        assert done.exit_code == 0 and words in done.output


def test_each_epoch_has_a_row_with_its_mean_loss_and_its_validation(tmp_path):
    def script(begin):
        model, optimizer = network()
        with begin(model=model, optimizer=optimizer, losses=[], scores=[]) as job:
            for epoch in job.epochs(3):
                for _, batch in job.batches(torch.randn(3, 4, 3)):
                    job.losses.append(update(model, optimizer, batch).item())
                    job.log(loss=job.losses[-1])
                job.scores.append(model(torch.randn(4, 3)).sum().item())
                job.log(validation_loss=job.scores[-1], accuracy=torch.tensor(epoch))
        return job.losses, job.scores

    require_plain_result(script, tmp_path, [4, 6, 8])
    (losses, scores), rows = plain(script), loops.read_history(tmp_path)
    found = [(one["step"], one["validation_loss"], one["validation_accuracy"]) for one in rows]
    assert found == list(zip([3, 6, 9], scores, range(3), strict=True))
    means = [np.mean(losses[at : at + 3]) for at in (0, 3, 6)]
    assert [one["training_loss"] for one in rows] == pytest.approx(means)
    assert loops.read_runs(tmp_path)[0]["validation_loss"] == scores[-1]


@pytest.mark.parametrize(
    ("when", "steps", "score"),
    [("before", [0, 1], None), ("after", [1, 2], 1), ("before a change", [1, 2], None)],
)
def test_a_score_belongs_to_the_weights_that_were_validated(tmp_path, when, steps, score):
    model, optimizer = network()
    with loops.Job(tmp_path, model=model, optimizer=optimizer) as job:
        for step in job.steps(2):
            job.log(val_loss=step if when == "before" else None)
            update(model, optimizer, torch.randn(4, 3))
            job.log(val_loss=step if when != "before" else None)
            if when == "before a change":
                model.load_state_dict(network()[0].state_dict())
    rows = loops.read_history(tmp_path)
    assert [one["step"] for one in rows if one["validation_loss"] is not None] == steps
    assert loops.read_runs(tmp_path)[0]["validation_loss"] == score


def test_a_loop_by_steps_is_resumed_without_a_word_of_epochs(tmp_path, capsys):
    crash(by_steps, tmp_path, 3)
    loops.seed_everything(0)
    by_steps(partial(loops.Job, tmp_path))
    assert "Resumed at step 2, from " in capsys.readouterr().err


def test_a_branch_from_inside_an_epoch_goes_on_as_its_parent_did(tmp_path):
    start(adversarial, tmp_path / "parent", keep_last=0)
    options = {"start_from": f"{tmp_path}/parent@4"}
    crash(adversarial, tmp_path / "branch", 7, **options)
    assert start(adversarial, tmp_path / "branch", **options) == plain(adversarial)


def test_frozen_parameters_may_be_left_out(tmp_path):
    def script(begin):
        model, _ = network()
        optimizer = torch.optim.Adam(model[3].parameters())
        with begin(model=model.requires_grad_(False), optimizer=optimizer) as job:
            for _ in job.steps(4):
                update(model[3].requires_grad_(), optimizer, model[:3](torch.randn(4, 3)))
        return weights(model)

    require_plain_result(script, tmp_path, [3], skip_frozen=True)
    assert {"0.weight", "3.weight"} & loops.read_weights(tmp_path).keys() == {"3.weight"}


def test_the_log_has_what_was_logged_and_no_other_loss(tmp_path, capsys):
    with loops.Job(tmp_path) as job:
        for _ in job.epochs(3):
            for _, reward in job.batches(range(50)):
                job.log(reward=reward)
    assert capsys.readouterr().err.startswith("step 100/150  reward 49.0000  ")


def test_a_logger_gets_each_value_at_its_step_also_after_a_pass():
    heard = []
    logger = loops.listeners.Scalars(lambda values, step: heard.append((step, values)))
    with loops.Job(None, listeners=[logger, loops.listeners.DivergenceCheck(None, 1)]) as job:
        for _ in job.epochs(1):
            for index, loss in job.batches([3.0, 2.0, 1.0]):
                job.log(loss=loss if index != 1 else None)
            job.log(accuracy=torch.tensor(0.5))
    assert heard == [(1, {"loss": 3}), (3, {"loss": 1}), (3, {"epoch/accuracy": 0.5})]


# Mistakes


def nested(job):
    for _ in job.steps(2):
        job.steps(2)


def twice(job):
    for _ in job.epochs(1):
        list(job.batches([1])), job.batches([1])


def in_a_step(action):
    return lambda job: [action(job) for _ in job.steps(1)]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (nested, "A Job has one loop"),
        (lambda job: [list(job.steps(1)), job.epochs(1)], "A Job has one loop"),
        (twice, "called twice in one epoch"),
        (lambda job: job.batches([1]), "belongs inside the loop over job.epochs"),
        (in_a_step(lambda job: job.batches([1])), "belongs inside `for epoch in"),
        (lambda job: job.steps(1e3), "takes a whole number"),
        (lambda job: setattr(job, "steps", 3), "cannot be called 'steps'"),
        (lambda job: job.best, r"no state called 'best'.*best=\.\.\."),
        (in_a_step(lambda job: job.log(loss=torch.ones(2))), r"'loss' has shape \(2,\)"),
        (in_a_step(lambda job: setattr(job, "copy", nn.Linear(1, 1))), "job.copy cannot be saved"),
        (
            in_a_step(lambda job: setattr(job, "data", [iter([1])])),
            r"job.data\[0\] cannot be",
        ),
    ],
)
def test_a_mistake_is_refused_in_words(tmp_path, mistake, words):
    with pytest.raises(Exception, match=words), loops.Job(tmp_path) as job:
        mistake(job)


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"log": []}, "cannot be called 'log'"),
        ({"data": itertools.cycle([1])}, "job.data cannot be saved.*an iterator's position"),
        ({"parts": {"all": memoryview(b"")}}, r"job.parts\['all'\] .* is not in its attributes"),
    ],
)
def test_state_that_cannot_be_stored_is_refused_when_it_is_given(tmp_path, state, words):
    with pytest.raises((AttributeError, tsf.UnsupportedValue), match=words):
        loops.Job(tmp_path, **state)


def test_what_is_left_out_stays_as_the_script_gives_it(tmp_path):
    def script(begin):
        world = World()
        world.engine = engine = memoryview(b"")
        with begin(world=world) as job:
            for _ in job.steps(4):
                world.step(0)
        return world.state.tolist(), world.engine is engine

    require_plain_result(script, tmp_path, [3], leave_out=["world.engine"])


def test_a_job_is_used_inside_its_block(tmp_path):
    with pytest.raises(RuntimeError, match="inside its block"):
        loops.Job(tmp_path).steps(1)
    with loops.Job(tmp_path) as job:
        steps = job.steps(1)
    with pytest.raises(RuntimeError, match="inside the `with` block"):
        next(steps)
