"""Kept weights, following a run, going back and branching."""

import errno
import os
import shutil
import threading
import warnings

import pytest
import torch
from torch import nn

import loops
import tensorstore_fmt as tsf
from tensorstore_fmt.cli import main
from tests.loops.runs import bits, interrupt, job, on, outcome, regression


class Preempted(Exception):
    pass


def die_at(step):
    def die(event):
        if event.step == step:
            raise Preempted

    return on(loops.events.StepEnded, die)


def options(directory, **more):
    return loops.Snapshots(directory, **{"every_steps": 2, "keep_last": 0} | more)


def command(*arguments):
    with pytest.raises(SystemExit) as end:
        main(map(str, arguments))
    return end.value.code


def recorded(arguments):
    """The arguments, and a dict that gets the model's bits after each step."""
    seen, model = {}, arguments["model"]
    note = on(loops.events.StepEnded, lambda e: seen.update({e.step: bits(model.state_dict())}))
    return arguments | {"listeners": [note, *arguments["listeners"]]}, seen


def wide(directory, epochs=8, lr=1e-4, **more):
    arguments = regression(loops.Simple(epochs), **more)
    model = nn.Sequential(nn.Linear(3, 2000), nn.Linear(2000, 1))
    snapshots = options(directory, every_steps=6, keep_last=1, keep_weights_every=1)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    return arguments | {"model": model, "optimizer": optimizer, "snapshots": snapshots}


def test_kept_weights_outlive_retention_and_restarts_and_can_be_moved(tmp_path):
    arguments, expected = recorded(wide(tmp_path / "unbroken"))
    loops.fit(**arguments)
    for step in (10, 17):
        with pytest.raises(Preempted):
            loops.fit(**wide(tmp_path / "run", listeners=[die_at(step)]))
    with tsf.Checkpoints(tmp_path / "run", readonly=True) as checkpoints:
        [unfinished] = checkpoints.steps()
    assert bits(loops.read_weights(f"{tmp_path}/run@{unfinished}")) == expected[unfinished]
    loops.fit(**wide(tmp_path / "run"))
    run = shutil.move(tmp_path / "run", tmp_path / "moved")
    assert {n: bits(loops.read_weights(f"{run}@{n}")) for n in range(1, 25)} == expected
    assert list(tsf.load(f"{run}@3")) == ["loop", "model"]
    assert bits(loops.read_weights(f"{run}@3", "last")) == expected[3]
    with tsf.Checkpoints(run, readonly=True) as checkpoints:
        assert checkpoints.steps() == [24]
        assert bits(checkpoints.load(5)["model"]) == expected[5]
    files = list((run / "weights").iterdir())
    assert len(files) <= 26 and sum("from" in file.name for file in files) >= 18
    assert sum(file.stat().st_size for file in files) < 0.65 * 24 * 4 * 10_001


def test_a_new_base_starts_when_differences_stop_paying_or_the_base_is_damaged(tmp_path):
    def shake(event):
        if event.step == 9:
            for parameter in arguments["model"].parameters():
                parameter.data.normal_(std=0.01)
        if event.step == 20:
            (base,) = tmp_path.glob("weights/*-step-10.tsf")
            base.write_bytes(base.read_bytes()[:-1])

    arguments = wide(tmp_path, lr=0, listeners=[on(loops.events.StepEnded, shake)])
    arguments["snapshots"] = options(tmp_path, background=False, keep_weights_every=1)
    with pytest.warns(match="step 20 starts a new base"):
        loops.fit(**arguments)
    bases = [name for name in sorted(os.listdir(tmp_path / "weights")) if "from" not in name]
    assert bases == [f"{step:08d}-step-{step}.tsf" for step in (1, 10, 20)]


def test_no_run_goes_on_from_kept_weights(tmp_path, capsys):
    loops.fit(**wide(run := tmp_path / "run", epochs=2))
    with pytest.raises(tsf.Mismatch, match="only weights"):
        loops.fit(**wide(tmp_path) | {"snapshots": options(tmp_path / "b", start_from=f"{run}@2")})
    assert command("rewind", run, 2) == 1
    assert "only the weights of step 2" in capsys.readouterr().err
    for snapshot in run.glob("*.tsf"):
        snapshot.unlink()
    assert loops.fit(**wide(run, epochs=2)).resumed_from is None


def test_a_follower_gets_new_steps_while_the_run_prunes_and_ends_with_it(tmp_path):
    arguments, expected = recorded(wide(tmp_path, epochs=4))
    follower, seen, began = wide(tmp_path)["model"], {}, threading.Event()

    def follow():
        with tsf.Checkpoints(tmp_path, readonly=True) as checkpoints:
            for step in checkpoints.follow(follower, "model", every_seconds=0.001, timeout=60):
                assert seen.setdefault(step, found := bits(follower.state_dict())) is found
                began.set()

    arguments["listeners"] += [on(loops.events.StepEnded, lambda e: e.step == 2 and began.wait(60))]
    (thread := threading.Thread(target=follow)).start()
    loops.fit(**arguments)
    thread.join(30)
    assert not thread.is_alive() and seen == expected and list(seen) == list(range(1, 13))


def test_a_follower_passes_over_damage_and_pruned_steps_and_sees_a_rewind(tmp_path):
    target = {"w": torch.zeros(1)}
    with tsf.Checkpoints(tmp_path, keep_last=3) as writer:

        def save(*steps, value=0):
            for step in steps:
                writer.save(step, {"w": torch.tensor([step + value], dtype=torch.float32)})

        save(1, 2)
        steps = tsf.Checkpoints(tmp_path, readonly=True).follow(target, timeout=0)
        assert (next(steps), target["w"].item()) == (2, 2)
        save(3, 4, 5)
        assert next(steps) == 3
        save(6, 7)
        writer.path(5).write_bytes(b"torn")
        with pytest.warns(match="Step 5 is passed over") as warned:
            assert [next(steps), next(steps)] == [6, 7]
        writer.rewind(6)
        save(7, value=0.5)
        assert (list(steps), target["w"].item(), len(warned)) == ([7], 7.5, 1)


@pytest.mark.parametrize("plan", ["simple", "simple_then_swa"])
def test_a_branch_with_nothing_changed_ends_on_its_parents_bits(tmp_path, plan, capsys):
    expected = outcome(job(plan, snapshots=options(parent := tmp_path / "a")))
    branch = options(tmp_path / "b", start_from=f"{parent}@6", every_steps=100)
    with pytest.raises(Preempted):
        loops.fit(**job(plan, snapshots=branch, listeners=[die_at(8)]))
    shutil.rmtree(parent)
    with warnings.catch_warnings(action="error"):
        assert outcome(job(plan, snapshots=branch)) == expected
    assert command("inspect", tmp_path / "b") == 0
    assert "started from  a@6" in capsys.readouterr().out


def test_a_branch_may_change_its_settings_once(tmp_path):
    loops.fit(**job(snapshots=options(tmp_path / "a"), config={"width": 1}))
    branch = options(tmp_path / "b", start_from=f"{tmp_path}/a@4")
    with pytest.warns(loops.Notice, match=r"config\['width'\] was 1 and is 2.*lr was 0.05"):
        interrupt(job(snapshots=branch, config={"width": 2}, lr=0.01), 7)
    with pytest.raises(loops.SettingsChanged, match="was 2 and is 3"):
        loops.fit(**job(snapshots=branch, config={"width": 3}, lr=0.01))
    with pytest.raises(FileExistsError, match="did not start from a@6"):
        loops.fit(**job(snapshots=options(tmp_path / "b", start_from=f"{tmp_path}/a@6")))
    assert "step-7" in loops.fit(**job(snapshots=branch, config={"width": 2}, lr=0.01)).resumed_from


@pytest.mark.parametrize("way", ["start_from", "command"])
def test_going_back_applies_once_and_abandons_the_later_steps(tmp_path, way, capsys):
    loops.fit(**job(snapshots=options(tmp_path, keep_weights_every=1)))
    start = f"{tmp_path}@4" if way == "start_from" else None
    back = options(tmp_path, keep_last=1, keep_weights_every=1, start_from=start)
    assert start or command("rewind", tmp_path, 4) == 0
    with pytest.raises(Preempted), pytest.warns(loops.Notice, match="lr was"):
        loops.fit(**job(snapshots=back, lr=0.01, listeners=[die_at(10)]))
    capsys.readouterr()
    assert command("inspect", tmp_path) == 0
    assert "9 steps: …, 2, 3, 4, 5, 6, 7, 8, 9\n" in capsys.readouterr().out
    result = loops.fit(**job(snapshots=back, lr=0.01))
    assert "step-8" in result.resumed_from and result.resume_verified


def test_a_path_as_resume_goes_back_once(tmp_path):
    unbroken = outcome(job(snapshots=options(tmp_path)))
    back = options(tmp_path, resume=f"{tmp_path}@4")
    interrupt(job(snapshots=back), 7)
    assert "-step-7" in loops.fit(**job(snapshots=back)).resumed_from
    assert outcome(job(snapshots=back)) == unbroken
    with pytest.raises(tsf.Mismatch, match="give start_from="):
        loops.fit(**job(snapshots=options(tmp_path / "b", resume=f"{tmp_path}@4")))


def test_a_rewind_can_be_undone_and_never_disturbs_a_live_run(tmp_path, capsys):
    loops.fit(**job(snapshots=options(tmp_path, incremental=True)))
    steps = tsf.Checkpoints(tmp_path, readonly=True).steps
    assert (command("rewind", tmp_path, 4), steps()) == (0, [2, 4])
    assert (command("rewind", tmp_path, 10), steps()) == (0, [2, 4, 6, 8, 10])
    with tsf.Checkpoints(tmp_path):
        assert command("rewind", tmp_path, 2) == 1
    assert command("rewind", tmp_path, 5) == command("rewind", tmp_path / "typo", 2) == 1
    assert steps()[-1] == 10 and not (tmp_path / "typo").exists()


def test_undoing_a_rewind_brings_back_the_weights_that_a_trial_had_replaced(tmp_path):
    snapshots = options(tmp_path, every_steps=4, keep_weights_every=1)
    arguments, expected = recorded(job(snapshots=snapshots))
    interrupt(arguments, 12)
    assert command("rewind", tmp_path, 4) == 0
    with pytest.raises(Preempted), pytest.warns(loops.Notice, match="lr was"):
        loops.fit(**job(snapshots=snapshots, lr=0.01, listeners=[die_at(10)]))
    assert bits(loops.read_weights(f"{tmp_path}@6", "last")) != expected[6]
    assert command("rewind", tmp_path, 12) == 0
    for step in range(1, 13):
        assert bits(loops.read_weights(f"{tmp_path}@{step}", "last")) == expected[step]


def test_a_step_whose_weights_could_not_be_kept_is_repeated(tmp_path, monkeypatch):
    def rename(source, target, real=os.replace):
        if "weights" in str(target) and "-step-6" in str(target):
            raise OSError(errno.EIO, "The disk has failed")
        real(source, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk has failed"):
        patch.setattr(os, "replace", rename)
        loops.fit(**wide(tmp_path, epochs=3))
    loops.fit(**wide(tmp_path, epochs=3))
    steps = [int(path.stem.split("-")[2]) for path in tmp_path.glob("weights/*")]
    assert sorted(steps) == list(range(1, 10))


def test_another_run_neither_deletes_nor_takes_in_the_weights_of_lost_snapshots(tmp_path, capsys):
    loops.fit(**wide(tmp_path, epochs=3))
    for snapshot in tmp_path.glob("*.tsf"):
        snapshot.unlink()
    before = set(tmp_path.glob("weights/*"))
    loops.fit(**wide(tmp_path, epochs=1, lr=1e-3))
    assert before < set(tmp_path.glob("weights/*")) and command("inspect", tmp_path) == 0
    assert "3 steps: 1, 2, 3\n" in capsys.readouterr().out


def test_a_mirror_that_each_node_starts_from_and_syncs_to_has_the_newest_step(tmp_path):
    mirror = tmp_path / "mirror"
    for node, step in (("a", 9), ("b", 12)):
        start = mirror if mirror.exists() else None
        snapshots = options(tmp_path / node, start_from=start, keep_weights_every=1)
        interrupt(job(snapshots=snapshots), step)
        shutil.copytree(tmp_path / node, mirror, dirs_exist_ok=True)
    assert tsf.load(mirror)["loop"]["step"] == 12
    assert "step-12" in max(os.listdir(mirror / "weights"))


def scored(values, directory, **plan):
    """Each epoch of three steps gets the next of these as its validation's "f1"."""
    arguments = regression(loops.Simple(len(values), **plan))
    epoch = []
    arguments["listeners"] = [lambda event: epoch.append(event.epoch)]
    return arguments | {
        "validation": [torch.zeros(1)],
        "validation_loss": lambda model, batch: loops.Output(
            torch.tensor(9.0 - epoch[-1]), logs={"f1": values[epoch[-1]]}
        ),
        "snapshots": options(directory, keep_last=1, keep_best=2),
    }


def test_the_best_model_follows_a_metric_and_the_two_best_are_kept(tmp_path):
    values, best = [0.5, 0.9, 0.25, 0.75, float("nan"), 0.125], loops.Best("f1", "max")
    arguments, weights = recorded(scored(values, tmp_path, best=best))
    interrupt(arguments, 8)
    result = loops.fit(**(again := scored(values, tmp_path, best=best)))
    assert bits(again["model"].state_dict()) == weights[6]
    assert (result.state.min_validation_loss_model.epoch, result.state.min_validation_loss) == (
        1,
        4,
    )
    assert [path.name.split("-")[2] for path in sorted(tmp_path.glob("*.best.tsf"))] == [
        "6.best.tsf",
        "12.best.tsf",
    ]


def test_a_best_that_cannot_be_found_is_refused(tmp_path):
    with pytest.raises(ValueError, match="'F1', and the validation has only loss, f1"):
        loops.fit(**scored([1], tmp_path, best=loops.Best("F1", "max")))
    with pytest.raises(ValueError, match="best, which needs validation"):
        loops.fit(**regression(loops.Simple(1, best=loops.Best("f1", "max"))))
    with pytest.raises(ValueError, match="mode='max'"):
        loops.Best("f1", "highest")
