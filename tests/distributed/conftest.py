import pytest

from .ranks import groups

on = pytest.fixture(groups, scope="package", name="on")
