import pytest

from tests.devices import standing_in
from tests.distributed.ranks import Group


@pytest.fixture(scope="module")
def ranks():
    """`ranks(size, function, *arguments)` gives each rank's result."""
    groups = {}

    def run(size, function, *arguments):
        if size not in groups or not groups[size].usable:
            groups[size] = Group(size)
        return groups[size].run(function, *arguments)

    yield run
    for group in groups.values():
        group.__exit__()


@pytest.fixture
def late_device():
    with standing_in() as device:
        yield device


@pytest.fixture(params=["cpu", "late device"])
def either_device(request):
    if request.param != "cpu":
        request.getfixturevalue("late_device")
