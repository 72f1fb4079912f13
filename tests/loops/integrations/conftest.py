import gc

import pytest
from accelerate.state import AcceleratorState, GradientState


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Each start of Transformers collects garbage, and need not walk what earlier tests left."""
    with pytest.MonkeyPatch.context() as patch:
        # torch waits this long for each persistent worker that the collector finds.
        patch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.5)
        gc.collect()
        gc.freeze()
        yield
        gc.collect()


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


@pytest.fixture(scope="session")
def outcomes():
    return {}


@pytest.fixture
def unbroken_end(job, outcomes):
    """What a script's unbroken run ends with. It runs once, so the test must patch none of it."""

    def end(script, **options):
        if (key := (script, *sorted(options.items()))) not in outcomes:
            outcomes[key] = script(job(**options))
        return outcomes[key]

    return end
