"""The drills on S3, over TLS, against moto's server and against SeaweedFS.

    python -m tools.drills.services

These are the S3 jobs of `storage`, and `takeovers`. SeaweedFS's program `weed` must be on PATH.
"""

from collections import Counter

from . import command, seaweedfs, storage, takeovers
from .places import SERVERS, OnS3


def drill(root, seed, every, only=""):
    """`only` is one server's name. Seeds 0 to `every` - 1 each try their share."""
    if only != "moto":
        seaweedfs.program()  # Say what to install before any work.
    counts = Counter()
    for server in [only] if only else SERVERS:
        found = takeovers.drill(root, seed, every, server=server)
        for number, job in enumerate(storage.JOBS):
            if isinstance(job, OnS3):
                found += storage.drill(root, seed, every, number, server)
        counts.update({f"{server}: {name}": count for name, count in found.items()})
    return counts


if __name__ == "__main__":
    command.main(drill, __doc__.partition("\n")[0], seed=0, every=29, only="")
