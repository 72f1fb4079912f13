import io
import json
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import loops
from loops import events, listeners


def train(directory, *heard, every_steps=4, lr=0.1, plan=None, **options):
    """Three epochs of five steps."""
    loops.seed_everything(0)
    model = nn.Linear(3, 2)
    batches = [(torch.randn(4, 3), torch.randint(2, (4,))) for _ in range(5)]
    return loops.fit(
        model,
        torch.optim.SGD(model.parameters(), lr=lr),
        batches,
        plan=plan or loops.Simple(epochs=3),
        validation=batches[:2],
        snapshots=loops.Snapshots(directory, every_steps=every_steps),
        listeners=list(heard) or None,
        **{"loss": loops.supervised(F.cross_entropy)} | options,
    )


class Crash(Exception):
    pass


def crash_at(step):
    def listener(event):
        if isinstance(event, events.StepEnded) and event.step == step:
            raise Crash

    return listener


def test_off_a_terminal_there_is_a_plain_line_for_each_epoch(tmp_path, capsys):
    result = train(tmp_path, metrics={"accuracy": loops.metrics.Accuracy()})
    out, err = capsys.readouterr()
    assert out == ""
    assert err.splitlines()[:-1] == [
        f"epoch {row.epoch + 1}/3  step {row.step}  loss {row.training_loss:.4f}  "
        f"accuracy {row.training_metrics['accuracy']:.4f}  val loss {row.validation_loss:.4f}  "
        f"val accuracy {row.validation_metrics['accuracy']:.4f}  lr 0.1"
        for row in result.history
    ]


def test_one_line_says_where_a_run_resumed(tmp_path, capsys):
    with pytest.raises(Crash):
        train(tmp_path, crash_at(10))
    path = train(tmp_path).resumed_from
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == f"Resumed at step 8, epoch 2/3, from {path}"
    assert lines[1].startswith("The resume from step 8 is verified")
    assert [line[:9] for line in lines[2:-1]] == ["epoch 2/3", "epoch 3/3"]
    path = train(tmp_path).resumed_from
    assert capsys.readouterr().err == f"Already finished, at step 15: {path}\n{lines[-1]}\n"


def test_validations_in_mid_epoch_get_lines_of_their_own(tmp_path, capsys):
    train(tmp_path, plan=loops.Simple(epochs=1, validate_every_steps=2, ema=0.5))
    found = re.findall(
        r"^step (\d+)  val loss \S+  ema loss", capsys.readouterr().err, re.MULTILINE
    )
    assert found == ["2", "4"]


@pytest.mark.parametrize("every_steps", [4, 5])
@pytest.mark.parametrize("plan", [None, loops.Simple(epochs=3, validate_every_steps=4)])
def test_after_a_restart_a_log_file_shows_each_step_once(tmp_path, every_steps, plan):
    def run(name, *more):
        log = listeners.LogLines(1, tmp_path / f"{name}.log")
        train(tmp_path / name, log, *more, every_steps=every_steps, plan=plan)
        return re.sub(r"  \S+ steps/s .*", "", (tmp_path / f"{name}.log").read_text()).splitlines()

    for step in (3, 7, 11):
        with pytest.raises(Crash):
            run("broken", crash_at(step))
    assert [line for line in run("broken") if "Resumed" not in line] == run("unbroken")


def scalars(directory):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    read = EventAccumulator(str(directory)).Reload()
    return {tag: [(s.step, s.value) for s in read.Scalars(tag)] for tag in read.Tags()["scalars"]}


@pytest.mark.parametrize("every_steps", [4, 5])
def test_after_a_restart_tensorboard_shows_each_step_once(tmp_path, every_steps):
    def run(name, *more):
        board = listeners.TensorBoard(tmp_path / f"{name}-board", every_seconds=0)
        train(tmp_path / name, board, *more, every_steps=every_steps)
        return scalars(tmp_path / f"{name}-board")

    for step in (3, 7, 11):
        with pytest.raises(Crash):
            run("broken", crash_at(step))
    expected = run("unbroken")
    assert [step for step, _ in expected["step/loss"]] == list(range(1, 16))
    assert [step for step, _ in expected["validation/loss"]] == [5, 10, 15]
    assert run("broken") == expected
    assert run("broken") == expected


def test_tensorboard_gets_the_gradient_norms_and_keeps_to_its_interval(tmp_path):
    def loss(model, batch):
        return (model.weight * 2).sum() + (model.bias * torch.tensor([3.0, 4.0])).sum()

    train(tmp_path / "run", listeners.TensorBoard(tmp_path / "board", 3600), loss=loss)
    found = scalars(tmp_path / "board")
    assert found["gradient_norm/bias"] == [(1, 5)]
    assert found["gradient_norm/all"] == [(1, pytest.approx(7))]


def test_without_tensorboard_the_error_names_the_package(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorboard.summary.writer.record_writer", None)
    with pytest.raises(ImportError, match="pip install tensorboard"):
        listeners.TensorBoard(tmp_path)


def test_on_a_terminal_a_bar_is_drawn_below_the_lines(tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("loops.listeners.progress.REDRAW_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    train(tmp_path)
    assert sys.stderr is terminal
    text = re.sub(r"\x1b\[[?0-9;]*[A-Za-z]", "", terminal.getvalue())
    assert re.search(r"━.* \d:\d\d:\d\d step 7/15  \S+ (steps/s|s/step)  loss ", text)
    assert len(re.findall(r"epoch \d/3  step", text)) == 3


def test_the_divergence_check_stops_a_finite_blow_up_also_after_a_restart(tmp_path):
    def loss(model, batch):
        return model.bias.square().sum()  # Each step doubles the bias, and so quadruples this.

    def run(*more):
        train(tmp_path, listeners.DivergenceCheck(1000, 1), *more, loss=loss, lr=1.5)

    with pytest.raises(Crash):
        run(crash_at(5))
    with pytest.raises(
        loops.Diverged, match=r"at step 6, more than 1000 times.*last good snapshot"
    ):
        run()


def test_timing_reports_p50_and_p90(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr("loops.listeners.timing.time.perf_counter", lambda: now[0])
    timing = listeners.Timing()
    for step in range(11):
        now[0] += 0.002
        timing(events.StepStarted(step, 0, "simple", []))
        now[0] += 0.010 * step
        timing(events.StepEnded(step + 1, 0, "simple", 0.1, False, float, dict))
    timing(events.RunEnded(11, 1, "simple", True, "epochs"))
    assert capsys.readouterr().err.splitlines() == [
        "step time: P50 50.00 ms, P90 90.00 ms",
        "data time: P50 2.00 ms, P90 2.00 ms",
    ]


def test_timing_and_memory_record_a_real_run(tmp_path):
    recorder, held = loops.metrics.Recorder(), []

    def allocate(event):
        if isinstance(event, events.StepEnded) and event.step == 7:
            held.append(torch.ones(100 * 2**20, dtype=torch.uint8))

    memory = listeners.Memory(recorder, every_steps=5)
    train(tmp_path, listeners.Timing(recorder), memory, allocate)
    counts = {name: len(recorder.records(name)) for name in recorder.names()}
    assert counts == {"data": 15, "step": 15, "validation": 3, "snapshot": 4, "host memory": 4}
    before, after = recorder.records("host memory")[:2]
    assert after.unit == "MiB" and after.value - before.value > 80


def test_the_profiler_traces_every_nth_step(tmp_path):
    train(tmp_path / "run", listeners.Profiler(tmp_path / "traces", every_steps=6))
    assert {path.name for path in (tmp_path / "traces").glob("*.json")} == {
        "step-6.json",
        "step-12.json",
    }
    trace = json.loads((tmp_path / "traces" / "step-6.json").read_text())
    assert [e["name"] for e in trace["traceEvents"]].count("Optimizer.step#SGD.step") == 1
