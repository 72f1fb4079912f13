"""Training runs whose only lasting storage is S3."""

import itertools
import os
import signal
import threading
from contextlib import nullcontext

import pytest
import torch
import torch.distributed.checkpoint as dcp

import loops
import tensorstore_fmt as tsf
from tensorstore_fmt.distributed import StorageReader, StorageWriter
from tensorstore_fmt.storage import s3
from tests import processes
from tests.distributed import jobs, test_resharding
from tests.distributed.ranks import Group
from tests.loops import runs
from tests.loops.snapshots import test_history as history
from tools.drills.s3_server import refusal

from .environment import use


def job(url=None, **options):
    if url:
        options["snapshots"] = loops.Snapshots(url, every_steps=2, keep_last=2)
    return runs.job("simple_then_swa", **options)


def train_in(directory, environment, url):
    use(environment)
    os.chdir(directory)
    loops.fit(**job(url))


def test_a_killed_run_resumes_exactly_in_an_empty_directory(bucket, server, tmp_path, monkeypatch):
    url, commits = bucket / "run", itertools.count(1)

    def kill(request, serve):
        if request.method == "PUT" and "-step-" in request.path and next(commits) == 4:
            os.kill(child.pid, signal.SIGKILL)
            return refusal(500, "InternalError")

    server.meddle = kill
    child = processes.start(train_in, tmp_path, server.environment, url)
    child.join()
    assert child.exitcode == -signal.SIGKILL
    assert tsf.Checkpoints(url, readonly=True).steps() == [4, 6]
    monkeypatch.chdir(tmp_path)
    steps = []
    record = runs.on(loops.events.StepEnded, lambda event: steps.append(event.step))
    resumed = job(url, listeners=[record])
    assert runs.outcome(resumed) == runs.outcome(job())
    assert steps[0] == 7 and not list(tmp_path.iterdir())
    assert runs.bits(loops.read_weights(url)) == runs.bits(resumed["model"].state_dict())


def test_a_run_outlives_a_short_outage_of_the_server(bucket, server, monkeypatch):
    refused, judge, back = [], s3.judge, threading.Lock()

    def come_back_after_a_few_attempts(causes):
        refused.append(causes[0])
        if sum("connect" in str(error) for error in refused) == 4 and back.acquire(blocking=False):
            server.start()
        return judge(causes)

    monkeypatch.setattr(s3, "judge", come_back_after_a_few_attempts)
    go_down = runs.on(loops.events.StepEnded, lambda event: event.step == 5 and server.stop())
    try:
        outcome = runs.outcome(job(bucket / "run", listeners=[go_down]))
    finally:
        if not (came_back := back.locked()):
            server.start()
    assert came_back and outcome == runs.outcome(job())
    assert loops.read_state(bucket / "run").swa.epoch == 2


def test_a_long_outage_ends_the_run_with_the_cause_and_loses_nothing(bucket, server, monkeypatch):
    monkeypatch.setenv("TSF_RETRY_SECONDS", "0.2")
    go_down = runs.on(loops.events.StepEnded, lambda event: event.step == 5 and server.stop())
    try:
        with pytest.raises(OSError, match="gave up after"):
            loops.fit(**job(bucket / "run", listeners=[go_down]))
    finally:
        server.start()
    assert tsf.Checkpoints(bucket / "run", readonly=True).steps()[-1] in (2, 4)
    assert runs.outcome(job(bucket / "run")) == runs.outcome(job())


def test_a_run_never_shows_or_stores_the_login_in_its_url(bucket, capsys):
    url = (bucket / "run").replace("://", "://HIDDENKEY:hidden/secret@")
    said = []
    for attempt in (
        lambda: loops.fit(**job(snapshots=loops.Snapshots(url, resume="must"))),
        lambda: loops.read_weights(url),
        lambda: runs.interrupt(job(url), 3),
        lambda: loops.fit(**job(snapshots=loops.Snapshots(url, resume="never"))),
        lambda: loops.fit(**job(url, listeners=None)).resumed_from,
    ):
        try:
            said.append(str(attempt()))
        except OSError as error:
            said.append(str(error))
    text = "".join([*said, *capsys.readouterr()])
    assert text.count(bucket / "run") >= 6
    text += "".join(bucket.get(key).decode("latin-1") for key in bucket.keys())  # noqa: SIM118
    assert "HIDDENKEY" not in text and "hidden/secret" not in text


def shard_to(rank, environment, url):
    use(environment)
    saved, _ = test_resharding.save_job(rank, f"{url}/run", background=True)
    assert test_resharding.restore_job(rank, f"{url}/run")[0] == saved
    for seed in (5, 0):
        model = jobs.job(seed, steps=2)["model"]
        dcp.save({"model": model}, storage_writer=StorageWriter(f"{url}/dcp"))
    return saved


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_ranks_write_their_shards_to_s3(bucket, server):
    with Group(2) as group:
        saved = group.run(shard_to, server.environment, bucket / "job")[0]
    assert jobs.bits(tsf.Checkpoints(bucket / "job/run", readonly=True).load()) == saved
    state = {"model": jobs.job(1, sharded=False)["model"]}
    dcp.load(state, storage_reader=StorageReader(bucket / "job/dcp"))
    assert jobs.bits(state) == {path: bits for path, bits in saved.items() if path[0] == "model"}
    assert sum("dcp/shards/" in key for key in bucket.keys()) == 2  # noqa: SIM118


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("late", ["PUT", "DELETE"])
def test_a_late_request_of_an_earlier_dcp_save_spares_a_later_one(
    bucket, server, monkeypatch, late
):
    def save(fill):
        dcp.save({"w": torch.full((99,), fill)}, storage_writer=StorageWriter(bucket / "dcp"))

    def save_again_first(request, serve):
        if (
            request.method == late
            and ("checkpoint.tsf" if late == "PUT" else "shards") in request.path
        ):
            server.meddle = None
            save(3)

    monkeypatch.setattr("tensorstore_fmt.storage.remote._lives_here", lambda token: False)
    save(1)
    server.meddle = save_again_first
    with (
        pytest.raises(dcp.CheckpointException, match="taken over")
        if late == "PUT"
        else nullcontext()
    ):
        save(2)
    assert server.meddle is None and tsf.load(bucket / "dcp")["w"][0] == 3


def test_a_run_keeps_its_weights_goes_back_and_is_followed(bucket):
    def run():
        snapshots = loops.Snapshots(bucket / "run", every_steps=6, keep_weights_every=4)
        return runs.job(snapshots=snapshots)

    expected = runs.outcome(run())
    kept = runs.bits(loops.read_weights(bucket / "run@8"))
    assert history.command("rewind", bucket / "run", 6) == 0
    follower = tsf.Checkpoints(bucket / "run", readonly=True).follow(runs.network(), "model")
    assert next(follower) == 6
    assert runs.outcome(run()) == expected and list(follower) == [8, 12]
    assert runs.bits(loops.read_weights(bucket / "run@8")) == kept
