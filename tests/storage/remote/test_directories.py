"""Directories of checkpoints on S3, where there are no locks."""

import os
import signal
import subprocess
import sys
import tempfile
import threading

import numpy as np
import pytest

import tensorstore_fmt as tsf
from tests import processes
from tools.drills.s3_server import refusal

from .environment import use


def state(step, size=1000):
    return {"frozen": np.arange(50_000), "w": np.full(size, step), "step": step}


def elsewhere(url, tmp_path, monkeypatch):
    """A writer on another machine, as far as it can tell."""
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path))
        return tsf.Checkpoints(url, keep_last=1)


def test_retention_frees_data_and_leaves_other_objects(bucket):
    bucket.put("run/notes.txt", b"mine")
    bucket.put("run-2/00000001-step-1.tsf", b"another run's")
    for steps in (1, 2), (3, 4):
        with tsf.Checkpoints(bucket / "run/", keep_last=2, incremental=True) as checkpoints:
            for step in steps:
                checkpoints.save(step, state(step), background=True)
    assert checkpoints.steps() == [3, 4]
    assert tsf.dumps(tsf.load(checkpoints.path())) == tsf.dumps(state(4))
    assert bucket.keys() == [
        "run-2/00000001-step-1.tsf",
        "run/.lock",
        *(f"run/0000000{n}-step-{n}.tsf" for n in (3, 4)),
        *(f"run/data/0000000{n}-step-{n}.tsf" for n in (1, 3, 4)),
        "run/notes.txt",
    ]


def test_a_later_step_a_base_and_a_lost_runs_data_all_stay(bucket):
    bucket.put("run/data/00000007-step-7.tsf", b"of a run that has lost its checkpoints")
    tsf.save(state(0), base := bucket / "base.tsf")
    tsf.save(state(1), bucket / "tuned.tsf", base=base)
    with pytest.warns(match="its old content is kept"):
        tsf.pack(base, base, compress=True)
    with tsf.Checkpoints(bucket / "run", keep_last=1) as checkpoints:
        checkpoints.save(10, state(10))
        tsf.save(state(2), bucket / "other.tsf", base=bucket / "run")
        checkpoints.save(11, state(11))
    with tsf.Checkpoints(bucket / "run") as checkpoints, pytest.raises(ValueError, match="rewind"):
        checkpoints.save(1, state(1))
    assert [tsf.load(bucket / f"{name}.tsf")["w"][0] for name in ("tuned", "other")] == [1, 2]
    assert "run/data/00000007-step-7.tsf" in bucket.keys()  # noqa: SIM118 (it is no dict)


def test_a_listing_of_several_pages_is_read_to_its_end_and_afresh(bucket, server):
    def two_a_page(request, serve):
        if "list-type" in request.query and "max-keys" not in request.query:
            request.environ["QUERY_STRING"] += "&max-keys=2"

    server.meddle = two_a_page
    with tsf.Checkpoints(bucket / "", keep_last=0) as writer:
        reader = tsf.Checkpoints(bucket / "", readonly=True)
        for step in range(5):
            writer.save(step, step)
            assert reader.steps() == list(range(step + 1))
    assert any("continuation-token" in request.query for request in server.requests)


def test_damage_falls_back_and_an_outage_does_not(bucket, server, monkeypatch):
    with tsf.Checkpoints(bucket / "run") as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, state(step))
        newest = "run/00000002-step-2.tsf"
        monkeypatch.setenv("TSF_RETRY_SECONDS", "0")
        server.meddle = lambda request, serve: (
            refusal(503, "SlowDown") if request.path.endswith(newest) else None
        )
        with pytest.raises(OSError, match="SlowDown"):
            checkpoints.load()
        server.meddle = None
        bucket.put(newest, bucket.get(newest)[:-1])
        with pytest.warns(UserWarning, match="Using step 1"):
            assert checkpoints.load()["step"] == 1
    assert bucket.keys()[1:] == ["run/00000001-step-1.tsf", f"{newest}.damaged"]


def test_an_outage_while_pruning_costs_no_checkpoint_that_is_kept_by_the_hour(
    bucket, server, monkeypatch
):
    options = {"keep_last": 1, "keep_every_hours": 1e-9}
    with tsf.Checkpoints(bucket / "run", **options) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step, step)
    monkeypatch.setenv("TSF_RETRY_SECONDS", "0")
    server.meddle = lambda request, serve: (
        refusal(503, "SlowDown") if request.method == "GET" and "step-2" in request.path else None
    )
    with tsf.Checkpoints(bucket / "run", **options) as checkpoints:
        with pytest.warns(UserWarning, match="were not removed"):
            checkpoints.save(4, 4)
        assert checkpoints.steps() == [2, 3, 4]


def test_a_second_job_on_the_same_machine_is_refused_with_the_owner_named(bucket):
    with tsf.Checkpoints(bucket / "run") as first:
        with pytest.raises(tsf.Locked, match=f"in use by process {os.getpid()} on "):
            tsf.Checkpoints(bucket / "run")
        first.save(1, 1)
    with tsf.Checkpoints(bucket / "run") as second:
        assert second.load() == 1


@pytest.mark.parametrize("moment", ["between saves", "in mid-upload", "at the commit"])
def test_a_job_on_another_machine_takes_over_and_the_first_is_told(
    bucket, server, tmp_path, monkeypatch, moment
):
    url, second = bucket / "run", []

    def meddle(request, serve):
        due = request.completes if moment == "at the commit" else "partNumber=1" in request.query
        if due and not second:
            second.append(None)
            response = serve()
            second.append(elsewhere(url, tmp_path, monkeypatch))
            return response

    with tsf.Checkpoints(url, keep_last=1) as first:
        first.save(1, state(1))
        if moment == "between saves":
            second.append(elsewhere(url, tmp_path, monkeypatch))
        server.meddle = meddle
        with pytest.raises(tsf.Locked, match="taken over by process"):
            first.save(2, state(2, size=1_100_000))
    with second[-1] as checkpoints:
        assert checkpoints.steps() == ([1, 2] if moment == "at the commit" else [1])
        checkpoints.save(3, state(3))
        assert checkpoints.steps() == [3] and bucket.uploads() == []


def save_twice(environment, url):
    use(environment)
    checkpoints = tsf.Checkpoints(url)
    checkpoints.save(1, state(1))
    checkpoints.save(2, state(2, size=1_100_000))


def test_a_writer_killed_in_mid_upload_blocks_no_one_and_its_parts_are_dropped(bucket, server):
    def kill(request, serve):
        if request.completes:
            os.kill(child.pid, signal.SIGKILL)
            return refusal(500, "InternalError")

    server.meddle = kill
    child = processes.start(save_twice, server.environment, bucket / "run")
    child.join()
    server.meddle = None
    bucket.client.create_multipart_upload(Bucket=bucket.name, Key="run/export.tsf")
    assert child.exitcode == -signal.SIGKILL and len(bucket.uploads()) == 2
    with tsf.Checkpoints(bucket / "run") as checkpoints:
        assert checkpoints.load()["step"] == 1
    assert bucket.uploads() == ["run/export.tsf"]


def test_a_writer_that_may_not_list_uploads_is_told_what_to_do(bucket, server):
    server.meddle = lambda request, serve: (
        refusal(403, "AccessDenied") if request.query.startswith("uploads") else None
    )
    with pytest.warns(UserWarning, match="lifecycle rule"), tsf.Checkpoints(bucket / "run") as run:
        run.save(1, 1)


LEAVE_AT_ONCE = """
import sys, threading, numpy, tensorstore_fmt as tsf
from tensorstore_fmt.pipeline import writer
write = writer.write_stream
writer.write_stream = lambda *arguments: threading.main_thread().join() or write(*arguments)
tsf.Checkpoints(sys.argv[1]).save(1, numpy.ones(1_100_000), background=True)
assert "torch" not in sys.modules
"""


def test_a_background_upload_finishes_after_the_script_has_ended(bucket, server, monkeypatch):
    # A name has to be resolved after the script has ended. The setting is one that only s3fs has.
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://localhost:{server.port}")
    monkeypatch.setenv(
        "FSSPEC_S3", '{"config_kwargs": {"connector_args": {"use_dns_cache": false}}}'
    )
    command = [sys.executable, "-c", LEAVE_AT_ONCE, bucket / "run"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert tsf.loads(bucket.get("run/00000001-step-1.tsf")).sum() == 1_100_000


def one_file_each(directory, count):
    """A last checkpoint whose tensors lie in `count` data files."""
    tree = {}
    with tsf.Checkpoints(directory, keep_last=0, incremental=True) as checkpoints:
        for step in range(count):
            tree[step] = np.full(1000, step)
            checkpoints.save(step, tree)
    return tree


def uploaded(directory, bucket):
    for path in directory.rglob("*.tsf"):
        bucket.put(f"run/{path.relative_to(directory).as_posix()}", path.read_bytes())
    return bucket / "run"


def test_a_directory_opens_in_the_same_few_requests_however_many_steps_it_has(
    bucket, server, tmp_path
):
    tree, counts = one_file_each(tmp_path, 20), []
    for url in (bucket / "empty", uploaded(tmp_path, bucket)):
        server.requests.clear()
        with tsf.Checkpoints(url, keep_last=0, incremental=True) as checkpoints:
            counts.append(len(server.requests))
            checkpoints.save(20, tree)
    assert counts[0] == counts[1] <= 10
    read = {r.path for r in server.requests if r.method == "GET" and "/run/0" in r.path}
    assert len(read) == 1  # Only the newest manifest is needed.


def test_the_files_of_a_checkpoint_are_opened_and_read_at_the_same_time(bucket, server, tmp_path):
    tree, together = one_file_each(tmp_path, 10), threading.Barrier(10, timeout=20)

    def only_together(request, serve):
        if "/data/" in request.path:
            together.wait()

    url, server.meddle = uploaded(tmp_path, bucket), only_together
    assert tsf.dumps(tsf.load(url)) == tsf.dumps(tree)
    assert len({request.path for request in server.requests if "/data/" in request.path}) == 10
