"""The settings that a run's objects hold themselves tell it from another."""

import time
from functools import partial

import pytest
import transformers
from torch import nn

import loops
from loops.snapshots.descriptions import flat
from loops.snapshots.identity import changes
from loops.snapshots.values import values_of
from tests.loops.runs import interrupt, outcome, regression

pytestmark = pytest.mark.filterwarnings("error::loops.Notice")


class Loss:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __call__(self, model, batch):
        return scaled(model, batch, self.scale)


def scaled(model, batch, scale):
    return (model(batch[0]) - batch[1]).square().mean() * scale


LOSSES = {
    "an attribute": lambda value: Loss(scale=value),
    "a closure": lambda value: lambda model, batch: scaled(model, batch, value),
    "a partial": lambda value: partial(scaled, scale=value),
    "a criterion": lambda value: loops.supervised(nn.HuberLoss(delta=value)),
}


def given(directory, loss, steps=6):
    return regression(loops.Simple(steps=steps), loss=loss, snapshots=loops.Snapshots(directory))


@pytest.mark.parametrize("make", LOSSES.values(), ids=LOSSES)
def test_a_finished_run_is_not_the_result_of_a_loss_with_another_value(make, tmp_path):
    first = outcome(given(tmp_path, make(0.5)))
    assert outcome(given(tmp_path, make(0.5))) == first
    with pytest.raises(loops.SettingsChanged, match=r"was 0\.5 and is 0\.25"):
        loops.fit(**given(tmp_path, make(0.25)))


class Fading(Loss):
    def __call__(self, model, batch):
        self.scale *= 0.9
        return super().__call__(model, batch)


def test_a_value_that_the_run_itself_has_changed_is_no_difference(tmp_path):
    interrupt(given(tmp_path / "a", live := Fading(scale=1.0)), 2)
    interrupt(given(tmp_path / "a", live), 4)
    found = outcome(given(tmp_path / "a", Fading(scale=1.0)))
    assert found == outcome(given(tmp_path / "b", Fading(scale=1.0)))


def kinds(one, other, role="loss"):
    return set(changes(values_of({role: one}), values_of({role: other}), of_fit=False))


def test_what_belongs_to_one_start_is_no_difference():
    def start(number):
        clocks = {
            "began": time.time() + number,
            "tic": time.perf_counter(),
            "timeout": 1.5 * number,
        }
        return Loss(**clocks, job_id=number, scratch=f"/scratch/{number}", api_key=f"k{number}")

    assert not kinds(start(1), start(2))


def test_a_count_or_a_flag_is_a_hint_and_a_callbacks_text_is_nothing():
    assert kinds(Loss(size=1), Loss(size=2)) == {"hints"}
    assert kinds(Loss(size=1), Loss(size=2), "Callback") == {"hints"}
    assert kinds(Loss(freezes=True), Loss(freezes=False), "Callback") == {"hints"}
    assert not kinds(Loss(label="a"), Loss(label="b"), "Callback")
    assert kinds(Loss(decay=0.9), Loss(decay=0.99), "Callback") == {"training"}


def test_a_loaded_teacher_and_a_stock_collators_options_count():
    def with_a_teacher():
        teacher = nn.Linear(2, 2)
        teacher.weight._is_hf_initialized = True  # As from_pretrained leaves it.
        return Loss(teacher=teacher)

    assert kinds(with_a_teacher(), with_a_teacher()) == {"training"}
    assert kinds(Loss(teacher=nn.Linear(2, 2)), Loss(teacher=nn.Linear(2, 2))) == {"hints"}
    collator = partial(transformers.DataCollatorForLanguageModeling, Loss(mask_token="m"))
    assert kinds(collator(), collator(mlm_probability=0.3), "collator") == {"training"}


def test_the_schedulers_id_for_the_job_is_no_part_of_a_path(monkeypatch):
    def described(job, path):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        return flat("data_root", path)

    assert described("4711", "/local/job_4711") == described("4712", "/local/job_4712")
    assert described("4711", "/local/14711") != described("4712", "/local/14712")
