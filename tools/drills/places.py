"""A job of saves in other places than one process's directory: on two ranks, and on S3."""

import multiprocessing
import os
import shutil
import tempfile
import uuid
import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

from tensorstore_fmt.distributed import ShardedCheckpoints

from ..starts import on_ranks
from .disk import Disk
from .jobs import Receipts, Saves, expect

BUCKET = "drills"
SERVERS = ("moto", "seaweedfs")
PLAIN = "moto without TLS"
"""For samples in the tests, where the handshakes would take more time than all else."""


@dataclass(frozen=True)
class OnTwoRanks:
    """Two real processes save together, each to its own data files."""

    job: Saves
    name = "sharded saves"

    @property
    def options(self):
        return self.job.options

    def run(self, directory, receipts):
        results = self.outcomes(directory, receipts)
        expect(results[0][0] == results[1][0], f"the ranks ended with {results}")
        return results[0][0]

    def outcomes(self, directory, receipts, victim=None, fault=None, at=None):
        """For each rank: its result or "raised", its storage calls, and whether a fault struck."""
        directory.parent.mkdir(parents=True, exist_ok=True)

        def run(rank):
            disk = Disk(directory, None, fault if rank == victim else None, at, modelled=False)
            with disk.mounted(), warnings.catch_warnings():
                warnings.simplefilter("ignore" if fault else "error", UserWarning)
                try:
                    found = self.job.run(
                        directory, Receipts() if rank else receipts, ShardedCheckpoints
                    )
                except OSError:
                    found = "raised"
            return found, disk.calls, disk.struck

        return on_ranks(2, run, nested=True)

    def check(self, directory, last, count):
        self.job.check(directory, last, count)


@dataclass(frozen=True)
class OnS3:
    """The directory is a copy of the bucket's prefix, which boto makes for the checks."""

    job: Saves
    name = "saves on S3"

    @property
    def options(self):
        return self.job.options

    def run(self, directory, receipts):
        found = self.job.run(f"s3://{BUCKET}/{_prefix(directory)}", receipts)
        _download(directory)
        return found

    def check(self, directory, last, count):
        _download(directory)
        self.job.check(directory, last, count)


def _prefix(directory):
    """A new one each time that the drill has removed the directory's parent."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    if not (link := directory.with_suffix(".prefix")).is_symlink():
        link.symlink_to(uuid.uuid4().hex)
    return os.readlink(link)


_clients = {}


def _client():
    import boto3

    key = os.getpid(), os.environ["AWS_ENDPOINT_URL"], os.environ.get("AWS_CA_BUNDLE")
    if key not in _clients:
        _clients[key] = boto3.client(
            "s3", aws_access_key_id="CHECKER", aws_secret_access_key="secret"
        )
    return _clients[key]


def _download(directory):
    shutil.rmtree(directory, ignore_errors=True)
    prefix = _prefix(directory)
    for item in _client().list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", ()):
        path = Path(directory, item["Key"].removeprefix(f"{prefix}/"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_client().get_object(Bucket=BUCKET, Key=item["Key"])["Body"].read())


@contextmanager
def s3(name=PLAIN, *, apart=False):
    """One of `SERVERS`, with this process pointed at it and at nothing else.

    apart: run it in a process of its own, so that this one has no threads and may fork.
    """
    import fsspec

    from .s3_server import Server, certify
    from .seaweedfs import seaweedfs

    if name not in (*SERVERS, PLAIN):
        raise ValueError(f"There is no server {name!r}. Choose from {SERVERS}.")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="s3-")))
        answer = stack.enter_context(seaweedfs(folder)) if name == "seaweedfs" else None
        make_server = partial(Server, None if name == PLAIN else certify(folder), answer)
        if apart:
            server = environment = stack.enter_context(_in_a_child(make_server))
        else:
            server = make_server()
            stack.callback(server.stop)
            environment = server.environment
        others = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "FSSPEC_"))}
        stack.enter_context(mock.patch.dict(os.environ, others | environment, clear=True))
        stack.enter_context(mock.patch.dict(fsspec.config.conf, clear=True))
        _client().create_bucket(Bucket=BUCKET)
        yield server


@contextmanager
def _in_a_child(make_server):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(make_server().environment))
    child.start()
    try:
        yield ours.recv()
    finally:
        child.kill()
        child.join()
