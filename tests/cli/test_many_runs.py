"""`tsf status`, `tsf prune` and `RUN@best`."""

import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import loops
import tensorstore_fmt as tsf
from loops import events
from tensorstore_fmt.checkpoints import start_log
from tensorstore_fmt.storage.local import LocalStore
from tests.loops.runs import bits, interrupt, on, regression, scripted


def arguments(name, lr=0.1, losses=(3, 1, 2, 4), at_step=None, plan=None, **options):
    """Twelve steps, of which the sixth is the best."""
    snapshots = loops.Snapshots(name, **{"every_steps": 4, "keep_weights_every": 2} | options)
    made = regression(plan or loops.Simple(4), lr=lr, snapshots=snapshots, config={"lr": lr})
    hooks = [on(events.StepEnded, lambda event: event.step == 7 and at_step())] * bool(at_step)
    return made | scripted(losses) | {"listeners": hooks}


def fail():
    raise OSError("no room at s3://key:hidden@bucket/a\nand more")


def files_in(folder):
    return {str(one): one.stat().st_size for one in Path(folder).rglob("*") if one.is_file()}


def test_each_run_has_its_state_its_score_and_the_settings_that_differ(cli):
    loops.fit(**arguments("runs/done"))
    interrupt(arguments("runs/stopped", lr=0.2), 5)
    with pytest.raises(OSError, match="no room"):
        loops.fit(**arguments("runs/failed", at_step=fail))
    diverging = arguments("runs/nan", at_step=lambda: diverging["model"].bias.data.fill_(torch.nan))
    with pytest.raises(loops.Diverged):
        loops.fit(**diverging | {"validation": None, "validation_loss": None})
    loops.fit(
        **arguments("runs/paused"), stop=loops.StopCriteria(max_steps=2, restart_counting=True)
    )

    rows = {Path(row["run"]).name: row for row in loops.read_runs("runs")}
    assert {name: (row["state"], row["step"]) for name, row in rows.items()} == {
        "done": ("finished", 12),
        "failed": ("failed", 6),
        "nan": ("diverged", 7),
        "paused": ("paused", 2),
        "stopped": ("stopped", 5),
    }
    done = rows["done"]
    assert (done["weights"], done["validation_loss"], done["total_steps"]) == ("best", 1, 12)
    assert done["size"] == sum(files_in("runs/done").values()) and done["snapshot_age"] >= 0
    assert (rows["stopped"]["cause"], rows["stopped"]["config.lr"]) == ("SIGTERM", 0.2)
    assert rows["stopped"]["settings.optimizer lr"] == "0.2" and "settings.precision" not in done
    assert [row["state"] for row in cli("status", "runs", "--json").json] == [
        row["state"] for row in rows.values()
    ]
    shown = cli("status", "runs").words
    assert "stopped stopped: SIGTERM 5/12" in shown and "failed OSError: no room at" in shown
    assert "The lowest val loss is 1, in done." in shown and " 3.0000 " in shown
    assert "hidden" not in shown and "and more" not in shown
    assert "diverged after step 7: The loss is nan at step 8." in cli("inspect", "runs/nan").words

    loops.fit(**arguments("runs/stopped", lr=0.2))
    (row,) = loops.read_runs("runs/stopped")
    assert (row["state"], row["restarts"], row["verdict"]) == ("finished", 1, "restored")
    assert "resumes 1 restored" in cli("inspect", "runs/stopped").words
    assert "Holds no run" in cli("status", "runs/done/weights/absent").err


def test_a_live_run_is_shown_and_not_pruned_and_a_killed_one_is_known(cli, monkeypatch):
    seen = []

    def look():
        seen.extend([loops.read_runs("run")[0]["state"], cli("prune", "run", "--yes")])
        shutil.copytree("run", "copy", ignore=shutil.ignore_patterns(".*"))

    monkeypatch.setattr(start_log, "_BEAT_SECONDS", 0)
    loops.fit(**arguments("run", at_step=look, background=False))
    assert (seen[0], seen[1].status) == ("running", 1) and "is running" in seen[1].err

    def state(**changes):
        tsf.save(record | changes, "copy/checks/start-1.tsf")
        return loops.read_runs("copy")[0]["state"]

    record = tsf.load("copy/checks/start-1.tsf")
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        who = {"process": other.pid, "birth": start_log._birth(other.pid)}
        assert state(**who) == "running"
        os.kill(other.pid, signal.SIGKILL)
    assert state(**who) == "killed"
    assert state(birth="another machine") == "running"
    assert state(birth="another machine", seen=record["seen"] - 601) == "killed"


@pytest.mark.parametrize("options", [{}, {"keep_best": True}], ids=["a copy", "a snapshot"])
def test_the_best_model_is_read_as_a_step_is(cli, options):
    loops.fit(**(made := arguments("run", **options)))
    best = bits(dict(made["model"].state_dict()))
    assert bits(loops.read_weights("run@best")) == bits(dict(tsf.load("run@best")["model"])) == best
    assert cli("convert", "run@best", "a.safetensors", "--key", "model").status == 0
    assert bits(tsf.load("a.safetensors")) == best
    for which in ("best", "final", "last"):
        assert bits(loops.read_weights("run@best", which)) == best
        assert cli("convert", "run@best", f"{which}.safetensors", "--weights", which).status == 0
        assert bits(tsf.load(f"{which}.safetensors")) == best
        assert cli("diff", "run@best", "a.safetensors", "--weights", which).status == 0
    assert "done 2 epochs, 6 steps best loss 1" in cli("inspect", "run@best").words
    assert loops.read_history("run@best") == loops.read_history("run")[:2]
    assert tsf.Checkpoints("run", readonly=True).steps(kept_weights=True)[-5:] == [4, 6, 8, 10, 12]
    for name, how in ("branch", "start_from"), ("run", "resume"):
        again = arguments(name, **options, **{how: "run@best"})
        if options:
            assert "-step-6." in loops.fit(**again).resumed_from
        else:
            with pytest.raises(tsf.Mismatch, match=r"only (the )?weights"):
                loops.fit(**again)


@pytest.mark.parametrize("options", [{"keep_best": True}, {"every_steps": 3, "keep_last": 0}, {}])
def test_a_run_is_rewound_to_its_best_step_if_it_has_that_snapshot(cli, options):
    loops.fit(**arguments("run", **options))
    done = cli("rewind", "run", "best")
    assert "goes on from step 6" in done.out if options else "keep_best=True" in done.err
    assert loops.read_runs("run")[0]["step"] == (6 if options else 12)
    assert cli("rewind", "run", "worst").status == 2


def test_a_branch_has_not_restarted_and_long_settings_stay_apart(cli):
    def with_data(name, **options):
        config = {"data": f"/datasets/of/the/group/{name}/the/same/long/ending", "out_dir": name}
        return arguments(f"runs/{name}", **options) | {"config": config}

    loops.fit(**with_data("parent"))
    loops.fit(**with_data("branch", start_from="runs/parent@8"))
    assert {(row["restarts"], row["verdict"]) for row in loops.read_runs("runs")} == {(0, None)}
    shown = cli("status", "runs").out
    assert "/parent/" in shown and "/branch/" in shown and "out_dir" not in shown


def test_a_folder_of_runs_is_drawn_without_those_that_have_no_snapshot(cli):
    for name in "ab":
        loops.fit(**arguments(f"runs/a long name, {name}, that goes on for a good while longer"))
    with pytest.raises(OSError, match="no room"):
        loops.fit(**arguments("runs/c", at_step=fail, every_steps=None))
    for places in ["runs"], sorted(Path("runs").iterdir()):
        done = cli("plot", *places, "-o", "curve.svg")
        assert done.status == 0 and "runs/c: Holds no" in done.err and "left out" in done.err
        legend = re.findall(r"<!-- (a long name, .)", Path("curve.svg").read_text())
        assert legend == ["a long name, a", "a long name, b"]
    assert cli("plot", "runs/c").status == cli("plot", "runs", "mistyped").status != 0


def test_pruning_reports_first_and_then_keeps_what_is_named(cli):
    loops.fit(**arguments("runs/a", keep_best=True, incremental=True))
    interrupt(arguments("runs/b"), 10)
    before, curve = files_in("runs"), loops.read_history("runs/a")
    assert "add --yes" in cli("prune", "runs", "--keep", "final").out and files_in("runs") == before
    assert cli("prune", "runs", "--keep", "finals").status == 2

    assert cli("prune", "runs/a", "--keep", "last,best", "--yes").status == 0
    assert tsf.Checkpoints("runs/a", readonly=True).steps(kept_weights=True) == [6, 12]
    assert cli("verify", "runs/a").status == 0
    final = bits(loops.read_weights("runs/a"))
    assert cli("prune", "runs", "--keep", "final", "--yes").status == 0
    assert len(list(Path("runs/a").glob("*.tsf"))) == 1 and not files_in("runs/a/data")
    assert bits(loops.read_weights("runs/a")) == bits(loops.read_weights("runs/a@best")) == final
    left = tsf.load("runs/a")
    assert "optimizer" not in left and left["config"] == {"lr": 0.1}
    assert loops.read_history("runs/a") == curve and cli("inspect", "runs/a").status == 0
    with pytest.raises(tsf.Mismatch, match="no last weights"):
        loops.read_weights("runs/a", "last")
    with pytest.raises(tsf.Mismatch, match=r"prune` has kept none. It has: final, best\.$"):
        loops.read_weights("runs/a", "average")
    with pytest.raises(loops.SettingsChanged, match="tsf prune"):
        loops.fit(**arguments("runs/a"))
    with pytest.raises(tsf.Mismatch, match="tsf prune"):
        loops.fit(**arguments("branch", start_from="runs/a@best"))
    assert all("tsf prune" in cli("rewind", "runs/a", step).err for step in ("best", 12))
    assert "nothing to remove" in cli("prune", "runs", "--keep", "final").out
    assert "-step-10." in loops.fit(**arguments("runs/b")).resumed_from


def test_pruning_that_is_cut_off_anywhere_loses_nothing_and_can_be_finished(cli, monkeypatch):
    plan = loops.SimpleThenSWA(loops.Simple(2), loops.SWA(2))
    loops.fit(**arguments("whole", losses=[1, 2, 3, 4, 5], plan=plan, incremental=True))
    wanted = [bits(loops.read_weights("whole", which)) for which in ("final", "best")]
    remove = LocalStore.remove
    for count in itertools.count():
        shutil.copytree("whole", run := f"run-{count}")
        left = iter(range(count))

        def cut_off(*given, left=left, **options):
            return sys.exit(137) if next(left, None) is None else remove(*given, **options)

        with monkeypatch.context() as patch:
            patch.setattr(LocalStore, "remove", cut_off)
            status = cli("prune", run, "--keep", "final,best", "--yes").status
        assert [bits(loops.read_weights(run, which)) for which in ("final", "best")] == wanted
        assert cli("prune", run, "--keep", "final,best", "--yes").status == 0
        assert len([one for one in files_in(run) if "-step-" in one]) == 1
        if status == 0:
            break
    assert count > 8


def test_nothing_is_pruned_if_what_would_stay_is_damaged(cli):
    loops.fit(**arguments("run"))
    data = bytearray((newest := tsf.Checkpoints("run", readonly=True).path()).read_bytes())
    data[100] ^= 1
    newest.write_bytes(data)
    before = files_in("run").keys()
    assert cli("prune", "run", "--yes").status == 1 and files_in("run").keys() == before
