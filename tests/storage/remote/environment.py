"""Pointing a process at the test server, and at nothing else."""

import os

import fsspec


def use(environment):
    """For a child process, which has the environment that the fork server started with."""
    fsspec.config.conf.pop("s3", None)
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(environment)
