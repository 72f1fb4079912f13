import pytest
from accelerate.state import AcceleratorState, GradientState


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(autouse=True)
def cheap_copies(monkeypatch):
    """A tiny state is copied aside before each evaluation, however busy the machine is."""
    monkeypatch.setattr("loops.snapshots.policy._SHORT_SECONDS", 5.0)


@pytest.fixture
def job(tmp_path):
    """Makes jobs, each in a directory of its own unless it is given one's name."""
    from tools.drills.trainer_jobs import Job

    def make(name=None, **options):
        name = name or f"run-{len(made)}"
        made.append(name)
        return Job(str(tmp_path / name), **options)

    made = []
    return make
