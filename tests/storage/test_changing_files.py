"""Files that are rewritten, damaged or pruned while they are read."""

import errno
import os
import threading

import numpy as np
import pytest
import safetensors.torch
import torch

import tensorstore_fmt as tsf
from tensorstore_fmt.cli import main
from tensorstore_fmt.convert import convert
from tensorstore_fmt.runtime import core

from .test_limits import status_of
from .test_local import failing


def load_while_it_is_cut_short(path):
    real = core.in_use()

    class Cutting:
        def __getattr__(self, name):
            os.truncate(path, 0)  # The bytes have been asked for, and are about to be looked at.
            return getattr(real, name)

    with tsf.open(path) as file, pytest.raises(tsf.CorruptFile, match="cut short"):
        core.in_use = Cutting
        file.load()


@pytest.mark.parametrize("compress", [False, True])
def test_a_file_that_is_cut_short_under_a_read_does_not_kill_the_process(path, compress):
    tsf.save(torch.randn(3 << 20), path, compress=compress, durable=False)
    assert status_of(load_while_it_is_cut_short, path) == 0


WRITERS = {
    "a.safetensors": safetensors.torch.save_file,
    "a.pt": lambda tree, path: torch.save(tree, path, _use_new_zipfile_serialization=False),
    "a.npy": lambda tree, path: np.save(path, tree["w"].numpy()),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_without_checksums_that_is_rewritten_gives_no_other_values(tmp_path, name):
    for value, at in enumerate((path := tmp_path / name, other := tmp_path / f"other-{name}")):
        WRITERS[name]({"w": torch.full((100,), float(value))}, at)
    os.utime(path, (0, 0))
    with tsf.open(path) as file, pytest.raises(OSError, match="changed while it was being read"):
        path.write_bytes(other.read_bytes())
        file.load()


def test_a_checkpoint_that_is_only_touched_stays_readable(path):
    tsf.save(torch.ones(100), path)
    with tsf.open(path) as file:
        os.utime(path, (0, 0))
        assert file.load().all()


def damage(path):
    with open(path, "r+b") as file:
        file.seek(3_000_000)
        file.write(b"\x7f" * 4)


@pytest.mark.filterwarnings("ignore:Not loaded")
@pytest.mark.parametrize("how", ["restore", "load_into", "read"])
def test_what_the_older_checkpoint_lacks_stays_as_it_was(tmp_path, how):
    target = {"body": torch.zeros(8), "head": torch.zeros(1 << 20)}
    with tsf.Checkpoints(tmp_path) as run, pytest.warns(UserWarning, match="Using step 1"):
        run.save(1, {"body": torch.ones(8)})
        run.save(2, {name: tensor + 2 for name, tensor in target.items()})
        damage(run.path(2))
        {
            "restore": lambda: run.restore(target, strict=False),
            "load_into": lambda: tsf.load_into(target, tmp_path, strict=False),
            "read": lambda: run.read(lambda file: file.load_into(target, strict=False)),
        }[how]()
    assert target["body"].tolist() == [1] * 8 and not target["head"].any()


def test_a_follower_that_passes_over_damage_keeps_the_step_that_it_had(tmp_path):
    with tsf.Checkpoints(tmp_path) as run, pytest.warns(UserWarning, match="passed over"):
        run.save(1, torch.ones(1 << 20))
        for _ in run.follow(target := torch.zeros(1 << 20), every_seconds=0, timeout=0):
            run.save(2, target * 2)
            damage(run.path(2))
    assert target.unique().tolist() == [1]


def test_a_live_tensor_never_gets_a_damaged_byte(path):
    tsf.save(torch.ones(1 << 20), path)
    damage(path)
    with pytest.raises(tsf.CorruptFile, match="partly filled"):
        tsf.load_into(target := torch.zeros(1 << 20), path)
    assert set(target.unique().tolist()) <= {0, 1}


def as_nfs_does(preadv):
    """A file that another machine has removed cannot be read through its descriptor."""
    return lambda file, *rest: (preadv if os.fstat(file).st_nlink else failing(errno.ESTALE))(
        file, *rest
    )


def command(*arguments):
    with pytest.raises(SystemExit, match="0"):
        main(arguments)


JOBS = {
    "pack": lambda: tsf.pack("run", "out.tsf"),
    "convert": lambda: convert("run", "out.tsf"),
    "tsf pack": lambda: command("pack", "run", "out.tsf"),
    "tsf average": lambda: command("average", "run", "--last", "2", "-o", "out.tsf"),
    "load": lambda: tsf.save(tsf.load("run"), "out.tsf"),
}


@pytest.mark.parametrize("mount", ["local", "nfs"])
@pytest.mark.parametrize("job", JOBS)
def test_a_reader_that_retention_overtakes_at_any_read_gives_whole_steps(
    tmp_path, monkeypatch, job, mount
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    preadv, steps, found = as_nfs_does(os.preadv) if mount == "nfs" else os.preadv, [], set()

    def train():
        for _ in range(2):
            steps.append(len(steps))
            run.save(steps[-1], {name: torch.full((5000,), float(steps[-1])) for name in "ab"})

    with tsf.Checkpoints("run", keep_last=2, incremental=True) as run:
        train()
        for moment in range(100):
            events, before = iter([None] * moment + [train]), steps[-1]

            def read(*arguments, events=events):
                if event := next(events, None):
                    event()
                return preadv(*arguments)

            with monkeypatch.context() as patch:
                patch.setattr(os, "preadv", read)
                JOBS[job]()
            (value,) = torch.cat(list(tsf.load("out.tsf").values())).unique().tolist()
            os.remove("out.tsf")
            found.add(value + 0.5 * (job == "tsf average") - before)
            if steps[-1] == before:
                break
    assert found == {0, 2}


def test_a_stale_handle_of_a_file_that_is_still_there_is_replaced(path, monkeypatch):
    tsf.save(torch.ones(100), path)
    with tsf.open(path) as file:
        calls, preadv = iter([failing(errno.ESTALE)]), os.preadv
        monkeypatch.setattr(os, "preadv", lambda *arguments: next(calls, preadv)(*arguments))
        assert file.load().all()


def test_a_local_run_that_prunes_during_every_attempt_is_converted(tmp_path):
    lock = threading.Lock()

    def train(done, total):
        with lock:
            step = run.steps()[-1] + 1
            run.save(step, {name: torch.full((1 << 18,), step + n) for n, name in enumerate("ab")})

    with tsf.Checkpoints(tmp_path / "run", keep_last=1, incremental=True) as run:
        run.save(0, {"a": torch.ones(5000)})
        run.save(1, {"a": torch.ones(5000), "b": torch.zeros(5000)})
        convert(tmp_path / "run", tmp_path / "out.safetensors", progress=train)
    found = safetensors.torch.load_file(tmp_path / "out.safetensors")
    assert found["a"].all() and not found["b"].any()


def test_a_file_that_is_missing_for_good_is_an_error(tmp_path):
    with tsf.Checkpoints(tmp_path / "run", incremental=True) as run:
        run.save(1, torch.ones(5000))
    next((tmp_path / "run/data").iterdir()).unlink()
    with pytest.raises(tsf.MissingFile):
        tsf.pack(tmp_path / "run", tmp_path / "out.tsf")
