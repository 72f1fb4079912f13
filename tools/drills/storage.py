"""Every storage call fails in turn, and the power is cut before each one.

    python -m tools.drills.storage

After a failure or a cut, every visible checkpoint must be intact, the last one that the job was
told of must be there, and the job must go on to the bits of an unbroken one. A job whose call
failed also loses power after it has gone on, since a failure can leave a name unsynced.
On two ranks and on S3, each call or request fails in turn, without power cuts. A
connection to S3 that is dropped once must not even fail the job.
"""

import os
import random
import shutil
import warnings
from collections import Counter
from functools import partial
from itertools import product
from unittest import mock

from . import command
from .disk import Disk, lay_out, read_back
from .jobs import (
    EVERY_OPTION,
    LARGE,
    Broken,
    Options,
    Overwrite,
    Receipts,
    Saves,
    Training,
    expect,
    leftovers,
    no_complaints,
)
from .places import PLAIN, OnS3, OnTwoRanks, s3

JOBS = [
    Overwrite(compress=False),
    Overwrite(compress=True),
    *(Saves(options, 6, 500, carries_on=options.compress) for options in EVERY_OPTION),
    Training("simple-then-swa", Options(True, True, True), 4, 16, every_seconds=None),
    Overwrite(compress=False, size=LARGE),
    Overwrite(compress=True, size=2 * LARGE),
    OnTwoRanks(Saves(Options(False, False, False), 4, 500, carries_on=True)),
    OnTwoRanks(Saves(Options(True, True, True), 4, 500)),
    OnS3(Saves(Options(True, False, True), 4, 500, carries_on=True)),
    OnS3(Saves(Options(False, False, False), 2, LARGE // 2)),
]
# The orders of reaching the disk that are most likely to break a commit.
WORST_CUTS = [
    set(),
    {"create", "rename", "remove"},
    {"create", "rename", "remove", "length"},
    {"remove"},
    {"rename", "length", "sector"},
    {"create", "rename", "remove", "length", "sector"},
]


def drill(root, seed, every, only=-1, server=PLAIN):
    """`only` is one job's number. Seeds 0 to `every` - 1 each try their share of the calls."""
    counts = Counter()
    for job in JOBS if only < 0 else [JOBS[only]]:
        if not isinstance(job, OnS3 | OnTwoRanks):
            counts += power_cuts(job, root, seed, every)
        on_s3 = partial(failed_requests, name=server)
        fail = {OnS3: on_s3, OnTwoRanks: failures_on_a_rank}.get(type(job), failures)
        found = fail(job, root, lambda call, fault: (call + seed) % every == 0)
        expect(found["failures"], f"no call of {job} was made to fail")
        counts += found
    return counts


def power_cuts(job, root, seed=0, every=1):
    chance, receipts, images = random.Random(seed), Receipts(), {}

    def cut(disk):
        if (len(disk.calls) + seed) % every == 0:
            cuts = [kinds.__contains__ for kinds in WORST_CUTS]
            for survives in cuts + [lambda kind: chance.random() < 0.5] * 4:
                image = disk.image(survives)
                images[_key(image), receipts.read()] = image, receipts.read(), len(disk.calls)

    live = _fresh(root / "live")
    with Disk(live, cut).mounted() as disk:
        expected = job.run(live / "run", receipts)
    cut(disk)
    if getattr(job, "size", 0) >= LARGE:
        expect(disk.direct_writes, "it made no direct write. Give --inside a directory on a disk")
    expect(disk.image(lambda kind: True) == read_back(live), "a write went past the model")
    for image, told, call in images.values():
        _recover(job, root, image, told, expected, f"a power cut before call {call}")
    counts = {"storage calls": len(disk.calls), "direct writes": disk.direct_writes}
    return Counter(counts | {"power cuts, distinct": len(images)})


def failures(job, root, among):
    live, counts = _fresh(root / "live"), Counter()
    with Disk(live).mounted() as clean:
        expected = job.run(live / "run", Receipts())
    trials = [(call, fault) for call, faults in enumerate(clean.calls) for fault in faults]
    for call, fault in (trial for trial in trials if among(*trial)):
        live, receipts, event = _fresh(live), Receipts(), f"{fault} at call {call}"
        with Disk(live, None, fault, call).mounted() as disk:
            try:
                raised = _meet_fault(job, live / "run", receipts, expected)
                # The clock decides how many early syncs a large file gets, and where the calls of a
                # run's self-check fall among those of its snapshots.
                varies = isinstance(job, Training) or getattr(job, "size", 0) >= LARGE
                expect(disk.struck or varies, "the call was never made")
                expect(not raised or fault != "short write", "the write was not continued")
                disk.fault = None
                cuts = [(disk.image(kinds.__contains__), receipts.read()) for kinds in WORST_CUTS]
                _go_on(job, live / "run", receipts, expected)
            except Broken as broken:
                raise Broken(f"{job}, after {event}: {broken}") from broken
        cuts.append((disk.image(lambda kind: False), receipts.read()))
        for image, told in {(_key(cut[0]), cut[1]): cut for cut in cuts}.values():
            _recover(job, root, image, told, None, f"{event} and then a power cut")
            counts["power cuts after a failure"] += 1
        counts.update(["failures", f"failures: {fault}"] if disk.struck else [])
    return counts


def failures_on_a_rank(job, root, among):
    live, counts = _fresh(root / "live"), Counter()
    for victim, (expected, calls, _) in enumerate(job.outcomes(live / "run", Receipts())):
        trials = [(call, fault) for call, faults in enumerate(calls) for fault in faults]
        for call, fault in (trial for trial in trials if among(*trial)):
            live, receipts = _fresh(live), Receipts()
            try:
                found = job.outcomes(live / "run", receipts, victim, fault, call)
                expect(found[0][0] == found[1][0], "the error was not raised on both ranks")
                expect(found[0][0] in (expected, "raised"), "it ended with other bits")
                _go_on(job, live / "run", receipts, expected)
            except Broken as broken:
                event = f"{fault} at call {call} of rank {victim}"
                raise Broken(f"{job}, after {event}: {broken}") from broken
            # The ranks race to make a directory, so the calls can differ from those counted.
            counts.update(["failures", "failures on one of two ranks"] if found[victim][2] else [])
    return counts


def failed_requests(job, root, among, name):
    """A request is refused, or it takes effect and its answer is lost, and is not tried again.

    Or its connection is dropped, before or after it takes effect, and it is tried again.
    """
    from .s3_server import refusal

    live, counts = _fresh(root / "live"), Counter()
    with s3(name) as server:

        def own_requests():
            return [r for r in server.requests if "CHECKER" not in r.environ["HTTP_AUTHORIZATION"]]

        def meddle(request, serve):
            if not struck and len(own := own_requests()) > call and own[call] is request:
                struck.append(serve() if "answer" in fault else None)
                return request.drop() if "dropped" in fault else refusal(500, "InternalError")

        expected, clean = job.run(live / "run", Receipts()), own_requests()
        counts["parts uploaded"] = sum(request.is_part for request in clean)
        writes = [n for n, request in enumerate(clean) if request.method not in ("GET", "HEAD")]
        trials = [*product(range(len(clean)), ("refusal", "dropped request"))]
        trials += product(writes, ("lost answer", "dropped answer"))
        for call, fault in (trial for trial in trials if among(*trial)):
            live, receipts, struck = _fresh(live), Receipts(), []
            server.requests.clear()
            server.meddle = meddle
            try:
                patience = "60" if "dropped" in fault else "0"
                with mock.patch.dict(os.environ, TSF_RETRY_SECONDS=patience):
                    raised = _meet_fault(job, live / "run", receipts, expected)
                expect(struck, "the request was never made")
                expect(not raised or patience == "0", "the request was not tried again")
                _go_on(job, live / "run", receipts, expected)
            except Broken as broken:
                raise Broken(f"{job}, after a {fault} at request {call}: {broken}") from broken
            counts.update(["failures", f"failures on S3: {fault}"])
    return counts


def _key(image):
    return tuple((n, _key(one) if type(one) is dict else hash(one)) for n, one in image.items())


def _meet_fault(job, directory, receipts, expected):
    """Whether the job raised. If it did not, its result must be right."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            expect(job.run(directory, receipts) == expected, "it ended with other bits")
        except OSError:
            return True
    return False


def _go_on(job, directory, receipts, expected):
    job.check(directory, *receipts.read())
    with no_complaints():
        expect(job.run(directory, receipts) == expected, "it ended with other bits")
    expect(job.name == "overwrite" or not leftovers(directory), "it left files behind")


def _recover(job, root, image, told, expected, event):
    shutil.rmtree(root / "cut", ignore_errors=True)
    lay_out(image, root / "cut")
    try:
        job.check(root / "cut" / "run", *told)
        if expected is not None:
            with mock.patch.object(os, "fsync", lambda descriptor: None):  # Only for speed.
                _go_on(job, root / "cut" / "run", Receipts(), expected)
    except Broken as broken:
        raise Broken(f"{job}, after {event}: {broken}") from broken


def _fresh(directory):
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    return directory


if __name__ == "__main__":
    command.main(drill, __doc__.partition("\n")[0], seed=0, every=1, only=-1, server="moto")
