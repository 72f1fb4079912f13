import pytest
import torch

from tests.cli.conftest import cli  # noqa: F401


@pytest.fixture(autouse=True)
def seeded_in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
