import pytest

from tests.distributed.ranks import groups

ranks = pytest.fixture(groups, scope="module", name="ranks")
