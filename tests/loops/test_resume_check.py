import itertools
import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split

import loops

pytestmark = pytest.mark.filterwarnings("ignore:The data owns a random generator")


class Points(Dataset):
    def __init__(self, generator=np.random):
        self.generator = generator

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.tensor([index / 20, self.generator.normal()]), index % 2


def arguments(dataset=None, layer=None, workers=0, **changes):
    layers = [nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(), layer or nn.Tanh(), nn.Linear(8, 2)]
    model = nn.Sequential(*layers)
    return {
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters()),
        "train_loader": DataLoader(dataset or Points(), 4, shuffle=True, num_workers=workers),
        "loss": loops.supervised(F.cross_entropy),
        "plan": loops.Simple(epochs=100),
    } | changes


class Ramp:
    def __init__(self):
        self.value = 1.0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def with_ramp(saved):
    ramp = Ramp()

    def loss(model, batch):
        ramp.value += 1
        return ramp.value * F.cross_entropy(model(batch[0]), batch[1])

    return arguments(loss=loss, extras={"ramp": ramp} if saved else {})


@pytest.mark.parametrize(
    "build", [arguments, lambda: arguments(workers=1), lambda: with_ramp(True)]
)
def test_a_sound_set_up_is_exact(build):
    report = loops.check_resume(build)
    assert report
    assert str(report) == "Exact: resumed after step 3, the run has the same bits up to step 6."


def test_the_check_leaves_the_users_directory_logs_and_generators_alone(tmp_path):
    loops.seed_everything(1)
    log = loops.listeners.LogLines(1, tmp_path / "log")
    assert loops.check_resume(lambda: arguments(snapshots=tmp_path / "run", listeners=[log]))
    assert not list(tmp_path.iterdir())
    assert random.random() == random.Random(1).random()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_owns_a_generator_is_exact(workers):
    assert loops.check_resume(lambda: arguments(Points(np.random.default_rng(0)), workers=workers))


def test_an_object_missing_from_extras_is_named():
    report = loops.check_resume(lambda: with_ramp(False), steps=4, at=1)
    assert (report.step, report.part) == (2, "attribute")
    assert "loss -> ramp" in str(report) and "extras=" in str(report)


class Drifts(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.offset += 1
        return x + self.offset


class NoisyLater(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x + torch.rand(()) if self.calls >= 5 else x


@pytest.mark.parametrize("layer", [Drifts, NoisyLater])
def test_state_in_a_layer_is_exact(layer):
    assert loops.check_resume(lambda: arguments(layer=layer()))


def test_the_first_step_that_differs_may_come_later():
    def build():
        calls = itertools.count(1)

        def noisy(model, batch):
            return model(batch[0]).mean() + (next(calls) >= 5 and torch.rand(()))

        return arguments(loss=noisy)

    report = loops.check_resume(build)
    assert (report.step, report.part, report.name) == (5, "generator", "torch")


def test_an_optimizer_with_state_outside_its_state_dict_is_exact():
    class WarmsUp(torch.optim.SGD):
        updates = 0

        def step(self):
            self.updates += 1
            self.param_groups[0]["lr"] = self.updates / 100
            super().step()

    def build():
        built = arguments()
        return built | {"optimizer": WarmsUp(built["model"].parameters())}

    assert loops.check_resume(build)


def test_a_step_that_is_not_deterministic_is_told_from_lost_state():
    def loss(model, batch):
        return model(batch[0]).mean() * int.from_bytes(os.urandom(4))

    assert "Two resumes" in loops.check_resume(lambda: arguments(loss=loss)).cause


def test_an_unseeded_split_is_reported():
    report = loops.check_resume(lambda: arguments(random_split(Points(), [16, 4])[0]))
    assert report.part == "settings"
    assert "split" in report.cause


@pytest.mark.parametrize(
    ("forgotten", "part", "cause"),
    [
        (None, None, ""),
        ("random", "generator", "RandomState"),
        ("schedule", "attribute", "step -> schedule"),
    ],
)
def test_a_loop_written_by_hand_is_checked_too(forgotten, part, cause):
    def build():
        model, optimizer, loader, loss, _ = arguments().values()
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))

        def step(batch):
            optimizer.zero_grad()
            loss(model, batch).loss.backward()
            optimizer.step()
            schedule.step()

        job = {"model": model, "optimizer": optimizer, "schedule": schedule}
        job |= {"loader": loops.ResumableLoader(loader), "random": loops.RandomState()}
        return {name: value for name, value in job.items() if name != forgotten}, step

    report = loops.check_resume(build, steps=8, at=5)
    assert (report.exact, report.part) == (forgotten is None, part)
    assert cause in str(report)


def test_an_endless_stream_is_checked():
    def build():
        batches = ((torch.randn(4, 2), torch.arange(4) % 2) for _ in itertools.count())
        return arguments(train_loader=batches, plan=loops.Simple(steps=100))

    assert loops.check_resume(build)


def test_wrong_calls_are_explained():
    with pytest.raises(TypeError, match="must return the arguments of fit"):
        loops.check_resume(lambda: None)
    with pytest.raises(ValueError, match="0 < at < steps"):
        loops.check_resume(arguments, steps=1)
    with pytest.raises(ValueError, match="ends after 2 steps"):
        loops.check_resume(lambda: arguments(plan=loops.Simple(steps=2)))
    with pytest.raises(ValueError, match="no ResumableLoader"):
        loops.check_resume(lambda: ({}, print))
