import pytest

from tests.loops.devices import standing_in


@pytest.fixture
def late_device():
    with standing_in() as device:
        yield device


@pytest.fixture(params=["cpu", "late device"])
def either_device(request):
    if request.param != "cpu":
        request.getfixturevalue("late_device")
