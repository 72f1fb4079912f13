"""Ways to stop a trainer in this process, where a real kill would take too long."""

import os
import signal
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

import loops
from loops.integrations.accelerate.host import wait_for_saves
from loops.snapshots import starts


class Crash(Exception):
    pass


def crashing(job, at):
    def after_step(step):
        if step == at:
            raise Crash

    return replace(job, after_step=after_step)


def signalled(job, at):
    return replace(job, after_step=lambda step: step == at and os.kill(os.getpid(), signal.SIGTERM))


def crash(script, job, at):
    with pytest.raises(Crash):
        script(crashing(job, at))
    wait_for_saves()  # As the end of the process would.


def terminate(script, job, at):
    with pytest.raises(loops.Interrupted) as stop:
        script(signalled(job, at))
    assert stop.value.code == 143


def in_another_process():
    """The next start finds its script cut short, as if this process had been killed."""
    starts._claimed.clear()


def same(one, other):
    return one | {"verified": None} == other | {"verified": None}


def flip(path):
    data = bytearray(path.read_bytes())
    data[100] ^= 1
    path.write_bytes(data)


def damage_newest(directory):
    flip(max(Path(directory).glob("*.tsf")))


def size_of(directory):
    return sum(one.stat().st_size for one in Path(directory).rglob("*") if one.is_file())


@contextmanager
def reads():
    """The indices that the jobs' datasets are asked for."""
    from tools.drills.trainer_jobs import Samples

    Samples.read.clear()
    yield Samples.read


def killed_at_a_rename(job, number, rank):
    """SIGKILL just before the so-manieth rename or removal."""
    from tools.drills.trainer_jobs import with_transformers

    left = [number]

    def counted(function):
        def call(*given, **options):
            left[0] -= 1
            if not left[0]:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*given, **options)

        return call

    os.replace, os.rename, os.rmdir = map(counted, (os.replace, os.rename, os.rmdir))
    return with_transformers(job)
