"""The curve by step, and the rows as columns."""

import math

import numpy as np
import pytest
import torch

import loops
import tensorstore_fmt as tsf
from loops import events, gradients, listeners
from loops.runtime.ranks import RankGroup
from loops.snapshots.curve import StepCurve
from tensorstore_fmt.format.curves import read_windows
from tests.loops.runs import on, regression


def test_full_windows_are_merged_a_spike_survives_and_snapshots_change_nothing(either_device):
    values = np.random.default_rng(0).random(3000)
    values[1234], values[2000] = 50, math.nan

    def state(snapshots):
        curve = StepCurve()
        for step, value in enumerate(values, 1):
            curve.add(
                step,
                {
                    "loss": torch.tensor(value).to(either_device),
                    "late": step if step > 2995 else None,
                },
            )
            if step in snapshots:  # Even in the middle of the next step.
                curve.add(step + 1, {"half": 1.0})
                saved, curve = tsf.dumps(curve.state_at(step, RankGroup())), StepCurve()
                curve.load_state_dict(tsf.loads(saved))
            elif step in (7, 512, 1500):
                curve.add(step + 1, {"half": 1.0})
            if step in (8, 513, 1501):
                curve.add(step, {"half": 2.0})
        return curve.state_at(3000, RankGroup())

    unbroken = state(())
    assert tsf.dumps(unbroken) == tsf.dumps(state((7, 512, 1500)))
    found = read_windows({"curve": unbroken}, "it")
    steps, means, highest = zip(*found["loss"], strict=True)
    assert steps == tuple(range(8, 3001, 8))
    np.testing.assert_allclose(means, np.nanmean(values.reshape(-1, 8), 1))
    np.testing.assert_array_equal(highest, values.reshape(-1, 8).max(1))
    assert found["late"] == [(3000, 2998, 3000)]
    assert found["half"] == [(8, 1.5, 1.5), (520, 1.5, 1.5), (1504, 1.5, 1.5)]


def test_a_run_of_one_pass_has_each_steps_own_values_while_it_goes_on(tmp_path):
    heard = []
    arguments = regression(
        loops.Simple(steps=9),
        sizes=[2] * 20,
        loss=lambda model, batch: loops.Output(
            model(batch[0]).square().mean(), logs={"x": batch[0].max()}
        ),
        gradients=[gradients.ClipGlobalNorm(0.01)],
        snapshots=loops.Snapshots(tmp_path, every_steps=6),
        listeners=[on(events.StepEnded, heard.append)],
    )
    loops.fit(**arguments)
    names = "step", "loss", "loss_max", "learning_rate", "gradient_norm", "x", "skipped"
    rows = loops.read_history(f"{tmp_path}@6", by_step=True)
    assert [tuple(map(row.get, names)) for row in rows] == [
        (e.step, e.loss, e.loss, 0.1, e.gradient_norm, e.logs["x"], 0) for e in heard[:6]
    ]


def test_many_values_fit_a_small_manifest_and_kept_weights_hold_none_of_them(tmp_path):
    values = {f"class/{number}": number / 7 for number in range(100)}
    arguments = regression(
        loops.Simple(60),
        sizes=[2],
        loss=lambda model, batch: loops.Output(model(batch[0]).square().mean(), logs=values),
        snapshots=loops.Snapshots(tmp_path, keep_weights_every=30),
    )
    with tsf.limits(manifest_bytes=40_000):
        loops.fit(**arguments)
    assert [row["training_class/99"] for row in loops.read_history(tmp_path)] == [99 / 7] * 60
    assert all(path.stat().st_size < 2000 for path in (tmp_path / "weights").iterdir())


def test_a_steps_line_has_the_total_the_speed_and_the_time_left(capsys, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("loops.listeners.console.time", type("", (), {"monotonic": lambda: now[0]}))
    tick = on(events.StepStarted, lambda event: now.insert(0, now[0] + (20 if event.step else 999)))
    loops.fit(**regression(loops.Simple(steps=9), listeners=[tick, listeners.LogLines(5)]))
    (line,) = (one for one in capsys.readouterr().err.splitlines() if one.startswith("step 5/9  "))
    assert line.endswith("  20.0 s/step  0:01:20 left")


@pytest.mark.parametrize(
    "change", [{"names": ["step"]}, {"given": np.ones((1, 1), bool)}, {"values": np.ones(3)}]
)
def test_columns_that_do_not_fit_are_refused(change, tmp_path):
    loops.fit(**regression(loops.Simple(2), snapshots=tmp_path / "run"))
    tree = tsf.load(tmp_path / "run")
    tree["loop"]["phases"][0]["curve"] |= change
    tsf.save(tree, tmp_path / "a.tsf")
    with pytest.raises(tsf.CorruptFile, match="curve"):
        loops.read_history(tmp_path / "a.tsf")
