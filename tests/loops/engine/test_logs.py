"""Named values, and the files and functions that a run's numbers go to."""

import csv
import random
import re
import tracemalloc

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import loops
from loops.listeners import CSV, LogLines, Scalars, TensorBoard
from tests.loops.runs import bits, interrupt, job, outcome, regression
from tests.loops.snapshots.test_history import Preempted, die_at


def logging(model, batch):
    logs = {"size": len(batch[0]), "=1+1": batch[0].mean()}
    return loops.Output(F.mse_loss(model(batch[0]), batch[1]), logs=logs)


def logged(plan=loops.Simple(2), **options):  # noqa: B008
    arguments = regression(plan, loss=logging, **options)
    return arguments | {"validation": arguments["train_loader"][2:]}


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_logged_values_are_weighted_like_the_loss_and_reach_every_listener(tmp_path, capsys):
    calls = []
    listeners = [LogLines(), TensorBoard(tmp_path / "board", 0), CSV(tmp_path / "log.csv")]
    listeners += [Scalars(lambda values, step: calls.append((step, values)))]
    loops.fit(**logged(snapshots=tmp_path / "run", listeners=listeners, accumulate=2))
    history = loops.read_history(tmp_path / "run")
    sizes = [(row["step"], row["training_size"], row["validation_size"]) for row in history]
    assert sizes == [(2, 3.6, 2), (4, 3.6, 2)]
    assert "size 3.6000" in capsys.readouterr().err
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [point.value for point in board.Scalars("step/size")] == [4, 2, 4, 2]
    assert [(step, values["size"]) for step, values in calls if "size" in values][1] == (2, 2)
    rows = rows_of(tmp_path / "log.csv")
    assert [(row["size"], row["epoch/size"]) for row in rows] == [("4.0", ""), ("2.0", "3.6")] * 2
    assert "'=1+1" in rows[0] and not any(name.startswith("=") for name in rows[0])


def test_a_custom_step_logs_through_its_context():
    def step(context, batch):
        context.backward(output := logging(context.model, batch))
        context.log(critic=context.step)
        context.update()
        return output

    result = loops.fit(**regression(loops.Simple(1), loss=None, step=step))
    assert (result.training_metrics["critic"], result.training_metrics["size"]) == (0.8, 3.6)


def test_logged_values_survive_a_stop_at_any_step(tmp_path):
    plan = loops.Simple(2, validate_every_steps=2)
    expected = outcome(logged(plan))
    for step in range(1, 6):
        interrupt(logged(plan, snapshots=tmp_path), step)
    assert outcome(logged(plan, snapshots=tmp_path)) == expected


@pytest.mark.parametrize(
    ("logs", "error", "words"),
    [
        ({"a": torch.ones(2)}, TypeError, r"'a' has shape \(2,\)"),
        ({"a": "1"}, TypeError, "is a str"),
        ({"loss": 1}, ValueError, "cannot be called 'loss'"),
        ({"a\x1b[2J": 1}, ValueError, "cannot be called"),
        ({"score": 1}, ValueError, "both a logged value and one of metrics"),
        ([1], TypeError, "Give a dict"),
    ],
)
def test_what_cannot_be_logged_is_refused_in_the_first_step(logs, error, words):
    def loss(model, batch):
        return loops.Output(model(batch[0]).sum(), None, batch[0], batch[0], logs)

    with pytest.raises(error, match=words):
        loops.fit(**regression(loops.Simple(1), loss=loss, metrics={"score": F.mse_loss}))


def as_a_spreadsheet_saves_it(data):
    return b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")


def sorted_backwards(data):
    header, *rows = data.splitlines(keepends=True)
    return b"".join([header, *reversed(rows)])


CHANGES = [
    bytes,
    sorted_backwards,
    as_a_spreadsheet_saves_it,
    lambda data: data[:-30],
    lambda data: data.replace(b",", b";"),
    lambda data: data.replace(b",", b"\t") + b"  \n",
    lambda data: data.replace(b",", b" , "),
    lambda data: data.replace(b"step,", b"STEP,").replace(b"learning_rate", b"Learning Rate"),
    lambda data: re.sub(rb"\n(\d+),", rb"\n\1.0,", data),
]


@pytest.mark.sampled
@pytest.mark.parametrize("change", CHANGES)
def test_the_csv_file_has_each_step_once_after_restarts(tmp_path, change):
    def run(name, *listeners):
        snapshots = loops.Snapshots(tmp_path / name, every_steps=3)
        listeners = [CSV(tmp_path / f"{name}.csv"), *listeners]
        loops.fit(**logged(loops.Simple(4), snapshots=snapshots, listeners=listeners))

    run("unbroken")
    for step in (2, 5, 7, 11):
        with pytest.raises(Preempted):
            run("broken", die_at(step))
        (path := tmp_path / "broken.csv").write_bytes(change(path.read_bytes()))
    run("broken")
    assert path.read_bytes() == (tmp_path / "unbroken.csv").read_bytes()
    assert [row["step"] for row in rows_of(path)] == [str(step) for step in range(1, 13)]


@pytest.mark.parametrize("last_row", ["", " 20001,0,1.5,0.1\n"])
def test_a_long_csv_file_is_continued_in_little_memory(tmp_path, monkeypatch, last_row):
    monkeypatch.setattr("loops.listeners.scalars._ROWS_AT_A_TIME", 100)
    kept = "step,epoch,loss,learning_rate\n" + "".join(f"{n},0,0.5,0.1\n" for n in range(20_001))
    (path := tmp_path / "log.csv").write_text(kept + last_row + "20002,0,9.0,0.1\n")
    log = CSV(path)
    log._path, log._number, log._step = path, 1, 20_001
    tracemalloc.start()
    log._write()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert path.read_text() == kept + last_row.lstrip() and peak < 2 << 20


@pytest.mark.parametrize(
    "content",
    [b"step;loss\n1;0,5\n", "step,a\n".encode("utf-16"), b"step\nx\n", b"step,,\n1,a,b\n"],
)
def test_a_file_that_is_not_our_log_is_left_alone(tmp_path, content):
    (path := tmp_path / "log.csv").write_bytes(content)
    with pytest.raises(ValueError, match="cannot be continued"):
        loops.fit(**logged(listeners=[CSV(path)]))
    assert path.read_bytes() == content


def test_a_logger_that_draws_random_numbers_does_not_change_the_run():
    noisy = Scalars(lambda values, step: (random.random(), torch.rand(1)))
    assert bits(outcome(job(listeners=[noisy]))) == bits(outcome(job()))
