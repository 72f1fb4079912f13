"""When snapshots are taken, what they hold, and reading them."""

import collections
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import loops
import tensorstore_fmt as tsf
from loops import Snapshots
from loops.events import SnapshotEnded, StepEnded
from tests.loops.runs import bits, interrupt, job, network, on, outcome, regression, scripted


def steps_in(directory):
    with tsf.Checkpoints(directory, readonly=True) as checkpoints:
        return checkpoints.steps()


def test_snapshots_come_by_steps_and_at_the_end_and_the_last_five_stay(tmp_path):
    heard = []
    listeners = [on(SnapshotEnded, lambda e: heard.append((e.step, e.reason, e.background)))]
    snapshots = Snapshots(tmp_path, every_steps=2)
    loops.fit(**regression(loops.Simple(5), snapshots=snapshots, listeners=listeners))
    assert heard == [*((step, "steps", True) for step in range(2, 15, 2)), (15, "end", False)]
    assert steps_in(tmp_path) == [8, 10, 12, 14, 15]
    defaults = Snapshots("anywhere")
    assert (defaults.every_steps, defaults.every_seconds, defaults.keep_last) == (1000, 600, 5)


def test_snapshots_come_by_the_clock(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(
        "loops.snapshots.checkpointer.time", type("Clock", (), {"monotonic": lambda: now[0]})
    )
    tick = on(StepEnded, lambda _: now.__setitem__(0, now[0] + 250))
    loops.fit(**regression(loops.Simple(3), sizes=[1] * 4, snapshots=tmp_path, listeners=[tick]))
    assert steps_in(tmp_path) == [3, 6, 9, 12]


def test_the_best_snapshot_outlives_the_last_ones(tmp_path):
    snapshots = Snapshots(tmp_path, every_steps=1, keep_last=1, keep_best=True)
    loops.fit(**regression(loops.Simple(4), snapshots=snapshots, **scripted([3, 1, 2, 2])))
    assert steps_in(tmp_path) == [6, 12]
    best = tsf.Checkpoints(tmp_path).path(6)
    assert bits(loops.read_weights(best, "last")) == bits(loops.read_weights(tmp_path))


def test_resume_can_be_forbidden_or_demanded(tmp_path):
    with pytest.raises(FileNotFoundError, match="resume is 'must'"):
        loops.fit(**job(snapshots=Snapshots(tmp_path, resume="must")))
    assert loops.fit(**job(snapshots=Snapshots(tmp_path, resume="never"))).resumed_from is None
    with pytest.raises(FileExistsError, match="resume is 'never'"):
        loops.fit(**job(snapshots=Snapshots(tmp_path, resume="never")))


def test_going_back_to_a_snapshot_abandons_the_later_ones(tmp_path):
    loops.fit(**job(snapshots=Snapshots(tmp_path, every_steps=3)))
    with tsf.Checkpoints(tmp_path, readonly=True) as checkpoints:
        earlier = checkpoints.path(3)
    with pytest.warns(loops.Notice, match="lr was"):
        interrupt(job(lr=0.01, snapshots=Snapshots(tmp_path, resume=earlier)), step=5)
    assert "step-5" in loops.fit(**job(lr=0.01, snapshots=tmp_path)).resumed_from


def test_a_damaged_snapshot_is_passed_over_and_the_run_is_still_exact(tmp_path):
    interrupt(job(snapshots=Snapshots(tmp_path, every_steps=2)), step=7)
    newest = max(tmp_path.glob("*.tsf"))
    with tsf.open(newest) as file:
        last = file.tensor_lists[-1]
    data = bytearray(newest.read_bytes())
    data[last.byte_offset] ^= 1
    newest.write_bytes(data)
    with pytest.warns(UserWarning, match="Using step 6"):
        assert outcome(job(snapshots=tmp_path)) == outcome(job())


def test_a_second_run_in_the_same_directory_is_refused(tmp_path):
    with loops.Run(**job(snapshots=tmp_path)), pytest.raises(tsf.Locked):
        loops.fit(**job(snapshots=tmp_path))


def test_a_function_in_a_later_phases_scheduler_is_refused_before_any_step(tmp_path):
    def factory(optimizer, total):
        scheduler = lr_scheduler.StepLR(optimizer, 1)
        scheduler.shape = lambda step: step
        return scheduler

    plan = loops.SimpleThenSWA(loops.Simple(1), loops.SWA(2, factory))
    with pytest.raises(tsf.UnsupportedValue, match="schedulers/0/shape"):
        loops.fit(**job(plan, snapshots=tmp_path, loss=lambda model, batch: pytest.fail()))
    with pytest.raises(tsf.UnsupportedValue, match="extras/thing"):
        loops.fit(**job(snapshots=tmp_path, extras={"thing": object()}))


def test_init_runs_only_when_nothing_was_restored_and_is_seeded(tmp_path):
    drawn = []

    def init(model):
        drawn.append(nn.init.normal_(model[5].weight).clone())

    interrupt(job(snapshots=tmp_path, init=init), step=2)
    assert outcome(job(snapshots=tmp_path, init=init)) == outcome(job(init=init)) != outcome(job())
    assert len(drawn) == 2 and torch.equal(*drawn)


def test_extras_of_every_kind_come_back_in_the_users_own_objects(tmp_path):
    def arguments():
        extras = {
            "seen": collections.Counter(),
            "log": [],
            "total": torch.zeros(1),
            "array": np.zeros(2),
            "teacher": nn.Linear(1, 1),
            "generators": {"numpy": np.random.default_rng(0), "python": random.Random(0)},
            "name": "first",
        }

        def count(event):
            draws = [generator.random() for generator in extras["generators"].values()]
            extras["seen"]["steps"] += 1
            extras["log"].append(draws)
            extras["total"] += 1
            extras["array"] += 1
            extras["teacher"].bias.data.fill_(event.step)

        return regression(loops.Simple(2), extras=extras, listeners=[on(StepEnded, count)])

    interrupt(arguments() | {"snapshots": tmp_path}, step=4)
    unbroken, resumed = arguments(), arguments() | {"snapshots": tmp_path}
    resumed["extras"]["name"] = "second"
    loops.fit(**unbroken)
    with pytest.warns(loops.Notice, match="keeps the snapshot's 'first'"):
        result = loops.fit(**resumed)
    extras = resumed["extras"]
    assert extras["log"] == unbroken["extras"]["log"]
    assert extras["seen"]["steps"] == extras["total"] == extras["array"][1] == 6
    assert result.extras["name"] == "first" and result.extras["teacher"] is extras["teacher"]


def test_a_module_in_extras_can_be_trained_with_the_model(tmp_path):
    def arguments(**options):
        made, head = regression(loops.Simple(2), **options), nn.Linear(1, 1)
        made["optimizer"] = torch.optim.Adam([*made["model"].parameters(), *head.parameters()])
        made["loss"] = lambda model, batch: head(model(batch[0])).square().mean()
        return made | {"extras": {"head": head}}

    interrupt(arguments(snapshots=tmp_path), step=4)
    assert outcome(arguments(snapshots=tmp_path)) == outcome(arguments())
    assert "extras.head.bias" in loops.read_state(tmp_path).optimizer["state"]


def with_frozen_base(value=0.5):
    layers = network()
    nn.init.constant_(layers[0].weight, value).requires_grad_(False)
    return layers


@pytest.mark.filterwarnings("error")
def test_frozen_parameters_can_be_left_out_and_are_checked_on_resuming(tmp_path):
    snapshots = Snapshots(tmp_path, skip_frozen=True)
    interrupt(job(model=with_frozen_base, snapshots=snapshots), step=5)
    with tsf.open(max(tmp_path.glob("*.tsf"))) as file:
        assert not any("0.weight" in path for path in file.descriptors)
    with pytest.raises(loops.SettingsChanged, match=r"weights differ in model\.0\.weight"):
        loops.fit(**job(model=lambda: with_frozen_base(0.6), snapshots=snapshots))
    found = outcome(job(model=with_frozen_base, snapshots=snapshots))
    assert found == outcome(job(model=with_frozen_base))


def test_a_frozen_parameter_that_changes_is_not_left_out_in_silence(tmp_path):
    arguments = job(model=with_frozen_base, snapshots=Snapshots(tmp_path, skip_frozen=True))
    change = on(StepEnded, lambda _: arguments["model"][0].weight.add_(1))
    loops.fit(**arguments | {"listeners": [change]})
    stored = loops.read_weights(tmp_path)
    assert torch.equal(stored["0.weight"], arguments["model"][0].weight)


def test_an_init_that_sets_parameters_which_are_left_out_is_refused_before_any_step(tmp_path):
    arguments = job(model=with_frozen_base, snapshots=Snapshots(tmp_path, skip_frozen=True))
    arguments |= {"init": lambda model: model[0].weight.data.add_(1), "loss": lambda *_: 1 / 0}
    with pytest.raises(ValueError, match="rather than in init="):
        loops.fit(**arguments)


def test_read_state_and_read_weights_give_what_the_run_had(tmp_path):
    arguments = job("simple_then_swa", snapshots=tmp_path)
    result = loops.fit(**arguments)
    state = loops.read_state(tmp_path)
    assert isinstance(state, loops.SimpleThenSWALoopState) and bits(state) == bits(result.state)
    assert (state.simple.model, state.simple.optimizer) == ({}, {})
    for which, expected in {
        "final": arguments["model"].state_dict(),
        "last": state.swa.model,
        "best": state.simple.min_validation_loss_model.tensors,
        "average": {**arguments["model"].state_dict(), **state.swa.averaged_models},
    }.items():
        assert bits(loops.read_weights(tmp_path, which)) == bits(expected)


def test_a_live_run_can_be_read_and_has_no_final_weights_yet(tmp_path):
    with loops.Run(**job(snapshots=tmp_path)) as run:
        next(event for event in run if event.step == 5)
        run.snapshot()
        assert loops.read_state(tmp_path).epoch == 1
        with pytest.raises(tsf.Mismatch, match="has not finished"):
            loops.read_weights(tmp_path)
        assert run.finish().finished


def test_what_is_not_a_snapshot_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="Holds no snapshot"):
        loops.read_state(tmp_path)
    tsf.save({"model": {}}, tmp_path / "a.tsf")
    with pytest.raises(tsf.Mismatch, match="not a snapshot of a run"):
        loops.read_state(tmp_path / "a.tsf")
    tsf.save({"loop": {"kind": "SWALoopState", "version": 3}}, tmp_path / "a.tsf")
    with pytest.raises(tsf.UnsupportedVersion, match="version 3"):
        loops.read_weights(tmp_path / "a.tsf")


@pytest.mark.parametrize("best", [5, {"weight": 5}, {"weight": np.zeros((1, 3))}, {"other": 1}])
def test_weights_that_do_not_fit_the_model_record_are_refused(best, tmp_path):
    loops.fit(**regression(loops.Simple(1), snapshots=tmp_path))
    tsf.save(tsf.load(max(tmp_path.glob("*.tsf"))) | {"best": best}, tmp_path / "odd")
    with pytest.raises(tsf.CorruptFile, match="malformed"):
        loops.read_weights(tmp_path / "odd", "best")


def test_weights_of_a_bfloat16_run_are_read_with_their_ties_and_without_torch(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).bfloat16()
    model[1].weight = model[0].weight
    loops.fit(
        model,
        torch.optim.SGD(model.parameters(), 0.1),
        [torch.ones(2, 3).bfloat16()],
        loss=lambda model, batch: model(batch).mean(),
        plan=loops.SWA(2),
        snapshots=tmp_path,
        listeners=[],
    )
    code = (
        "import sys, loops\n"
        "w = loops.read_weights(sys.argv[1], 'average', framework='numpy')\n"
        "print(w['0.weight'].dtype, w['0.weight'] is w['1.weight'], float(w['0.weight'][0, 0]))\n"
        "sys.exit('torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True)
    assert printed.split() == ["bfloat16", "True", str(model[0].weight[0, 0].item())]
