import pytest

from tests.devices import standing_in
from tests.distributed.ranks import groups

ranks = pytest.fixture(groups, scope="module", name="ranks")


@pytest.fixture
def late_device():
    with standing_in() as device:
        yield device


@pytest.fixture(params=["cpu", "late device"])
def either_device(request):
    if request.param != "cpu":
        request.getfixturevalue("late_device")
