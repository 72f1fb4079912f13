"""A seeded sample of the generated Lightning scripts, with the stock trainer as the oracle."""

import sys
from unittest import mock

import pytest

from tests import processes
from tools.oracle.checks import described, disagreement
from tools.starts import on_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the drills need fork and /proc")


def disagreements(rank, count):
    """In a process of its own, since one with threads must not fork."""
    from tools.oracle import lightning

    lightning.import_libraries()
    signalled = lightning.SetUp(data="stateful loader", workers=2, signal="SIGTERM", save_every=100)
    set_ups = [*map(lightning.generate, range(count)), signalled]
    found = {described(one): disagreement(lightning.compare, one) for one in set_ups}
    with mock.patch("loops.integrations.lightning.files.RunFiles._move"):
        return found, disagreement(lightning.compare, lightning.SetUp(save_every=5, kill=0.8))


@pytest.mark.parametrize("count", [3, pytest.param(8, marks=pytest.mark.slow)])
def test_generated_scripts_agree_with_the_stock_trainer_and_a_fault_is_found(count):
    ((found, with_a_fault),) = on_ranks(
        1, disagreements, count, method=processes.context.get_start_method()
    )
    assert {name: one for name, one in found.items() if one} == {}
    assert with_a_fault.startswith("the logs after a kill")
