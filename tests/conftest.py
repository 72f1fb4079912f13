import os

import hypothesis
import pytest

# The tests run side by side, and exact results need the same thread count in every process.
os.environ["OMP_NUM_THREADS"] = "1"

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.compare")


@pytest.fixture(autouse=True)
def seeded():
    import torch  # Only now, so that it sees the thread count.

    torch.manual_seed(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tsf"
