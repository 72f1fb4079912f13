"""The ends of processes, and limits on descriptors and memory, each in a process of its own."""

import errno
import gc
import multiprocessing
import os
import resource
import subprocess
import sys
import time
import warnings

import numpy as np
import pytest
import torch

import tensorstore_fmt as tsf
from tensorstore_fmt.cli import main
from tensorstore_fmt.convert import convert
from tests import processes

from .test_local import failing


def status_of(function, *args):
    (process := processes.start(function, *args)).join(100)
    process.kill()
    return process.exitcode


def save_and_leave(directory, fails):
    fsync, run = os.fsync, tsf.Checkpoints(directory)
    os.fsync = failing(errno.ENOSPC) if fails else lambda file: (time.sleep(0.05), fsync(file))
    run.save(1, np.ones(1000), background=True)


def start_a_saver(how, directory, fails):
    if how == "os.fork":
        if not (child := os.fork()):
            try:
                save_and_leave(directory, fails)
            except OSError:
                os._exit(1)
            os._exit(0)
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    if how == "pool":
        with multiprocessing.Pool(1) as pool:
            pool.apply(save_and_leave, (directory, fails))
    elif how == "fork":
        (child := multiprocessing.Process(target=save_and_leave, args=(directory, fails))).start()
        child.join()
        sys.exit(child.exitcode)
    else:
        save_and_leave(directory, fails)


@pytest.mark.parametrize("how", ["forkserver", "fork", "pool", "os.fork"])
def test_a_childs_background_save_is_committed_or_its_status_is_1(tmp_path, how):
    assert status_of(start_a_saver, how, tmp_path, True) == 1
    assert tsf.Checkpoints(tmp_path, readonly=True).steps() == []
    assert status_of(start_a_saver, how, tmp_path, False) == 0
    assert tsf.load(tmp_path).sum() == 1000


def allow_descriptors(more):
    limit = max(map(int, os.listdir("/proc/self/fd"))) + 1 + more
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))


def work_with_few_descriptors(directory):
    os.chdir(directory)
    os.fsync = lambda descriptor: None
    warnings.simplefilter("ignore")
    tree = {f"w{n}": np.full(2000, n, np.float32) for n in range(60)}
    allow_descriptors(20)
    with tsf.Checkpoints("run", keep_last=0, incremental=True) as run:
        for step, array in enumerate(tree.values()):
            array += 60  # So that the last step needs a data file of each.
            run.save(step, tree)
    assert len(os.listdir("run/data")) >= 60
    convert("run", "model/", shard_bytes=8000)
    assert len(os.listdir("model")) == 61
    tsf.pack("model", "packed.tsf")
    for source in ("run", "model", "packed.tsf"):
        found = tsf.load(source, framework="numpy")
        assert [found[name].mean() for name in tree] == list(range(60, 120))
    with pytest.raises(SystemExit, match="0"):
        main(["average", "run", "--last", "60", "-o", "mean.tsf"])
    assert tsf.load("mean.tsf")["w30"][0] == 60


def test_sixty_files_are_written_read_and_averaged_with_twenty_descriptors(tmp_path):
    assert status_of(work_with_few_descriptors, tmp_path) == 0


@pytest.mark.parametrize("call", ["open", "preadv"])
@pytest.mark.parametrize("source", ["model", "a.pt", "a.npz", "run"])
def test_a_failure_of_any_call_is_raised_as_itself_and_never_as_damage(
    tmp_path, monkeypatch, source, call
):
    with tsf.Checkpoints(tmp_path / "run", incremental=True) as run:
        run.save(1, {"a": torch.ones(5000), "b": torch.zeros(5000)})
    if source != "run":
        with warnings.catch_warnings(action="ignore"):
            to = "huggingface" if source == "model" else None
            convert(tmp_path / "run", tmp_path / source, to=to, shard_bytes=1)
    real = getattr(os, call)
    for failing_from in range(100):
        calls = iter([real] * failing_from)
        with monkeypatch.context() as patch:
            patch.setattr(os, call, lambda *a, c=calls: next(c, failing(errno.EMFILE))(*a))
            try:
                assert tsf.load(tmp_path / source)["a"].sum() == 5000
                break
            except OSError as error:
                assert error.errno == errno.EMFILE
    assert 0 < failing_from < 99


AT_THE_LIMIT = """
import os, resource, signal, sys, time, numpy as np, tensorstore_fmt as tsf
from tensorstore_fmt.runtime import threads
threads._START_SECONDS, os.fsync = 0.1, lambda descriptor: None
os.chdir(sys.argv[1])
tree, run = {"w": np.ones(2_200_000)}, tsf.Checkpoints("run", keep_last=1)
run.save(0, tree, background=True)
run.restore(tree)
for step, room in enumerate(map(int, sys.argv[2:]), 1):
    signal.alarm(60)
    time.sleep(0.01)
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + room, -1))
    try:
        run.save(step, tree, background=step % 2)
        run.restore(tree)
    except (MemoryError, OSError, RuntimeError):
        pass
    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    assert run.load()["w"].all() and not any("damaged" in name for name in os.listdir("run"))
"""


def test_at_a_limit_on_memory_a_save_ends_or_raises(tmp_path):
    rooms = [0, 0, 16 << 10, 32 << 10, 1 << 20, 9 << 20, 20 << 20]
    subprocess.run([sys.executable, "-c", AT_THE_LIMIT, tmp_path, *map(str, rooms)], check=True)


def save_too_many_numbers(path):
    trees = [[1 << 20] * 3_000_000, (0.5,) * 3_000_000, [[n + 0.5] * 100 for n in range(30_000)]]
    gc.collect()
    with open("/proc/self/statm") as statm:
        used = int(statm.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (16 << 20),) * 2)
    for tree in trees:
        refusal = pytest.raises(tsf.LimitExceeded, match=r"up to ids.*as tensors or arrays")
        with tsf.limits(manifest_bytes=6_000_000), refusal:
            tsf.save({"ids": tree}, path)


def test_too_many_numbers_are_refused_before_they_take_memory(path):
    assert status_of(save_too_many_numbers, path) == 0 and not path.exists()


def test_numbers_that_just_fit_the_limit_are_not_refused():
    tree = [list(range(-40_000, 70_000)), [0.5] * 1000, [1 << 70] * 100]
    with tsf.limits(manifest_bytes=len(data := tsf.dumps(tree))):
        assert tsf.loads(tsf.dumps(tree)) == tree and tsf.dumps(tree) == data
