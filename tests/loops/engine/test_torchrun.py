import os
import sys

import pytest

import tensorstore_fmt as tsf
from tests import processes
from tests.loops import parallel_job


def torchrun(kind, directory):
    """The real launcher, forking its workers so that they need not import torch each time."""
    from torch.distributed import run

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    options = ["--nproc-per-node=2", "--max-restarts=2", "--start-method=fork", "--run-path"]
    options += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    run.main([*options, parallel_job.__file__, kind, str(directory)])


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["unwrapped", "fsdp"])
def test_torchrun_restarts_a_job_whose_rank_is_killed_also_in_mid_save_to_the_same_bits(
    kind, tmp_path
):
    launcher = processes.start(torchrun, kind, tmp_path)
    try:
        launcher.join()
    finally:
        launcher.terminate()
    assert launcher.exitcode == 0
    starts = sorted(tuple(map(int, path.name.split("-")[1:])) for path in tmp_path.glob("from-*"))
    assert [attempt for attempt, _ in starts] == [0, 1, 2]
    assert 0 == starts[0][1] < starts[1][1] < starts[2][1] <= 8
    for rank in range(2):
        found, unbroken = tsf.load(tmp_path / f"outcomes-{rank}.tsf")
        assert found == unbroken
