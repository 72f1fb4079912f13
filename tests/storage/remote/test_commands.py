"""The `tsf` command on URLs."""

import numpy as np
import pytest

import tensorstore_fmt as tsf
from tests.cli.conftest import cli  # noqa: F401 (a fixture)

TREE = {"w": np.arange(500_000, dtype=np.float32)}


@pytest.fixture
def run(bucket):
    with tsf.Checkpoints(bucket / "run") as checkpoints:
        checkpoints.save(1, TREE)
    return bucket / "run"


def test_inspect_fetches_only_the_header_and_the_tail(cli, run, server):  # noqa: F811
    for url in run, f"{run}/00000001-step-1.tsf":
        server.requests.clear()
        shown = cli("inspect", url)
        assert shown.status == 0 and "float32" in shown.out
        fetched = [request.sent for request in server.requests if "-step-" in request.path]
        assert fetched == [65536, 512]


def test_commands_read_and_write_urls_and_never_show_a_login(cli, run, bucket):  # noqa: F811
    root = (bucket / "").replace("://", "://HIDDENKEY:hidden/secret@")
    calls = [
        (0, "inspect", f"{root}run", "--json"),
        (0, "inspect", f"{root}run", "--stats"),
        (0, "verify", f"{root}run"),
        (0, "pack", f"{root}run", f"{root}packed.tsf"),
        (0, "convert", f"{root}packed.tsf", f"{root}model.safetensors"),
        (0, "convert", f"{root}model.safetensors", f"{root}back.npz"),
        (0, "diff", f"{root}run", f"{root}back.npz"),
        (1, "convert", f"{root}run", f"{root}back.npz"),
        (1, "inspect", f"{root}absent"),
        (1, "verify", f"{root}absent", "--json"),
        (1, "plot", f"{root}run", "-o", f"{root}curve.png"),
    ]
    for status, *arguments in calls:
        outcome = cli(*arguments)
        assert outcome.status == status, outcome.err
        assert "hidden" not in "".join((outcome.out + outcome.err).lower().split()), arguments
    assert bucket.get("packed.tsf") == tsf.dumps(TREE)
    bucket.put("packed.tsf", tsf.dumps(TREE).replace(b"\x00\x00\x80\x3f", bytes(4), 1))
    assert cli("verify", bucket / "packed.tsf").status == 1


def test_status_and_prune_work_on_a_folder_of_runs_in_a_bucket(cli, bucket):  # noqa: F811
    import loops
    from tests.loops.runs import bits, regression

    snapshots = loops.Snapshots(bucket / "runs/a", every_steps=2)
    loops.fit(**(arguments := regression(loops.Simple(2), snapshots=snapshots)))
    root = (bucket / "runs").replace("://", "://HIDDENKEY:hidden/secret@")
    (row,) = (shown := cli("status", root, "--json")).json
    assert (row["state"], row["size"]) == (
        "finished",
        sum(map(len, map(bucket.get, bucket.keys()))),
    )
    assert row["snapshot_age"] >= 0 and "hidden" not in shown.out.lower()
    assert cli("prune", root, "--keep", "final", "--yes").status == 0
    assert sum("-step-" in key for key in bucket.keys()) == 1  # noqa: SIM118
    assert bits(loops.read_weights(bucket / "runs/a")) == bits(
        dict(arguments["model"].state_dict())
    )
