"""A script's own pause, and a file that it opens in each epoch, get over a restart."""

from dataclasses import replace

import lightning
import pytest
import transformers

from tools.drills.trainer_jobs import with_lightning, with_transformers

from .stops import crash, same


class Budget(transformers.TrainerCallback):
    def __init__(self):
        self.used = 0

    def on_step_end(self, args, state, control, **options):
        self.used += 1
        if self.used >= 5:
            control.should_training_stop = control.should_save = True


class LightningBudget(lightning.Callback):
    def __init__(self):
        self.used = 0

    def on_before_optimizer_step(self, trainer, *arguments):
        self.used += 1
        trainer.should_stop |= self.used >= 5


def with_callback(script, job, callback):
    if script is with_transformers:
        return replace(job, callbacks=(callback,))
    return replace(job, options={"callbacks": [callback]})


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("script", "kind"), [(with_transformers, Budget), (with_lightning, LightningBudget)]
)
def test_what_made_the_script_pause_does_not_stop_the_next_start(script, kind, job):
    run = job()
    assert [script(with_callback(script, run, kind()))["steps"] for _ in "abc"] == [5, 10, 15]


class EpochLog(lightning.Callback):
    def __init__(self, path):
        self.path = path

    def on_train_epoch_start(self, trainer, module):
        self.file = open(self.path, "a")  # noqa: SIM115

    def on_train_batch_end(self, *arguments):
        self.file.write("a batch\n")

    def on_train_epoch_end(self, *arguments):
        self.file.close()


@pytest.mark.filterwarnings("ignore::loops.Notice", "ignore::ResourceWarning")
def test_a_hook_that_opens_a_file_for_the_epoch_is_called_again(job, tmp_path):
    def logged(run):
        return with_callback(with_lightning, run, EpochLog(tmp_path / "log"))

    crash(with_lightning, logged(run := job()), 5)
    assert same(with_lightning(logged(run)), with_lightning(logged(job())))
