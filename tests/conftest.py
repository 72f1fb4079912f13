import gc
import os
import random
import signal
from collections import defaultdict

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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a `sampled` test's cases, a seeded third, and at most six, stay in the default run."""
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("slow"):
            cases[item.nodeid.partition("[")[0], bool(item.get_closest_marker("gpu"))].append(item)
    for (name, _), own in cases.items():
        for item in random.Random(name).sample(own, max(len(own) * 2 // 3, len(own) - 6)):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks all the libraries that the tests have imported.


@pytest.fixture(autouse=True)
def seeded():
    import torch  # Only now, so that it sees the thread count.

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def sigterm_is_left_as_it_was():
    before = signal.getsignal(signal.SIGTERM)
    yield
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tsf"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def either_device(request):
    return request.param
