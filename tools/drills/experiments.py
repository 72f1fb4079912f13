"""Scripts that train several models in one directory, killed at random moments.

    python -m tools.drills.experiments [--only WORDS] [--rounds N]

Each is started again with the same command until it ends. It must end with the stock class's
models, and never go back to a training that it has finished. The search needs optuna.
"""

import importlib
import logging
import multiprocessing
import os
import random
import re
import signal
import sys
import threading
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import datasets
import peft
import torch
import transformers
from torch.utils.data import DataLoader, Subset

from loops.integrations.transformers import ExactResume

from ..oracle import transformers_script as tiny
from ..oracle.transformers import SetUp, import_libraries
from ..starts import Start, seed_as_a_new_process
from . import command
from .jobs import digest, expect
from .restarts import by_itself, restarts
from .trainer_jobs import Job, Module, Samples, lightning_trainer

_TINY = SetUp(steps=6, samples=24, dropout=True, shuffles=True)
_KILLS_IN_A_ROUND = 3


@dataclass
class Launch:
    """One start of a script, which calls `transformers` or `lightning` for each training."""

    stock: bool
    furthest: object
    """The highest count of trainings that any start has reached, in shared memory."""
    steps_left: int = -1
    delay: float = 0
    trainings: int = 0

    def after_step(self, step):
        expect(self.trainings >= self.furthest.value, f"training {self.trainings} is repeated")
        self.furthest.value, self.steps_left = self.trainings, self.steps_left - 1
        if not self.steps_left:
            threading.Timer(self.delay, os.killpg, (0, signal.SIGKILL)).start()

    def transformers(self, kind=transformers.Trainer, **arguments):
        launch = self

        class Follow(transformers.TrainerCallback):
            def on_train_begin(self, *_, **others):
                launch.trainings += 1

            def on_step_end(self, args, state, control, **others):
                launch.after_step(state.global_step)

        kind = kind if self.stock else type(kind.__name__, (ExactResume, kind), {})
        return kind(**arguments, callbacks=[Follow()])

    def lightning(self, module, data, **options):
        # Behind a closure, or the snapshots would hold this launch's counters.
        job = Job("run", self.stock, epochs=2, every=2, options=options)
        job = replace(job, after_step=lambda step: self.after_step(step))
        module = module or Module(job)
        self.trainings += 1
        lightning_trainer(job).fit(module, DataLoader(data, 4))
        return module


def _trained(trainer):
    trainer.train()
    return digest(trainer.model.state_dict())


def _tokens(**changes):
    return {"args": replace(tiny._arguments(_TINY), **changes), **tiny._tokens(_TINY)}


def _base():
    return transformers.AutoModelForCausalLM.from_pretrained("../base")


def three_folds_with_an_unseeded_head(launch):
    rows = [one | {"labels": one["labels"][0] % 2} for one in _tokens()["train_dataset"]]
    for fold in range(3):
        model = transformers.AutoModelForSequenceClassification.from_pretrained("../base")
        kept = Subset(rows, [index for index in range(len(rows)) if index % 3 != fold])
        yield _trained(launch.transformers(model=model, args=_tokens()["args"], train_dataset=kept))


def a_sweep_over_seeds(launch):
    for seed in (1, 2, 3):
        yield _trained(launch.transformers(model=_base(), **_tokens(seed=seed)))


def a_sweep_over_beta_of_dpo(launch):
    for beta in (0.1, 0.5):
        transformers.set_seed(0)
        kind, arguments = tiny.TRAINERS["DPO"](_TINY)
        arguments["args"].beta = beta
        yield _trained(launch.transformers(kind, **arguments))


def a_sweep_over_alpha_of_lora(launch):
    for alpha in (2, 8):
        adapter = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["q_proj"])
        yield _trained(
            launch.transformers(model=peft.get_peft_model(_base(), adapter), **_tokens())
        )


def a_search_with_optuna(launch):
    optuna = importlib.import_module("optuna")
    trainer = launch.transformers(model_init=_base, **_tokens())
    best = trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-3, 0.1)},
        n_trials=3,
        sampler=optuna.samplers.RandomSampler(0),
    )
    yield best.run_id, best.objective
    for trial in range(3):
        yield digest(_base().from_pretrained(f"run/run-{trial}/checkpoint-6").state_dict())


def two_stages(launch):
    model, second = _base(), _tokens(learning_rate=0.01)
    yield _trained(launch.transformers(model=model, **_tokens()))
    second["train_dataset"] = second["train_dataset"][:12]
    yield _trained(launch.transformers(model=model, **second))


def a_cell_that_is_run_twice(launch):
    for _ in range(2):
        yield _trained(trainer := launch.transformers(model=_base(), **_tokens()))
    yield _trained(trainer)


def three_folds_under_lightning(launch):
    for fold in range(3):
        kept = Subset(Samples(36, False), [index for index in range(36) if index % 3 != fold])
        yield digest(launch.lightning(None, kept).state_dict())


def a_sweep_over_seeds_under_lightning(launch):
    for seed in (1, 2):
        transformers.set_seed(seed)
        yield digest(launch.lightning(None, Samples(24, False)).state_dict())


def two_stages_under_lightning(launch):
    module = None
    for clip in (None, 0.1, 0.1):
        module = launch.lightning(module, Samples(24, False), gradient_clip_val=clip)
        yield digest(module.state_dict())


SCRIPTS = {
    one.__name__.replace("_", " "): one
    for one in (
        three_folds_with_an_unseeded_head,
        a_sweep_over_seeds,
        a_sweep_over_beta_of_dpo,
        a_sweep_over_alpha_of_lora,
        a_search_with_optuna,
        two_stages,
        a_cell_that_is_run_twice,
        three_folds_under_lightning,
        a_sweep_over_seeds_under_lightning,
        two_stages_under_lightning,
    )
}


def drill(root, rounds, seed, only):
    """`only` is a regular expression for the names of the scripts."""
    import_libraries()
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    tiny._language_model(_TINY).save_pretrained(root / "base")
    counts = Counter()
    for number, name in enumerate(name for name in SCRIPTS if re.search(only, name)):
        with _start(name, root / f"{number}", Launch(True, multiprocessing.RawValue("i"))) as start:
            (expected,) = start.results()
        for round in range(rounds):
            chance = random.Random(f"{seed} {name} {round}")
            counts["kills"] += _kill_and_restart(name, root / f"{number}-{round}", expected, chance)
        counts["scripts"] += 1
        print(f"{name:40} ends with the stock class's models", flush=True)
    expect(counts["kills"], f"no script that matches {only!r} was killed")
    return counts


def _kill_and_restart(name, directory, expected, chance):
    furthest = multiprocessing.RawValue("i")
    kills = [(chance.randint(2, 8), chance.uniform(0, 0.03)) for _ in range(_KILLS_IN_A_ROUND)]

    def start():
        return _start(name, directory, Launch(False, furthest, *(kills.pop() if kills else ())))

    return len(list(restarts(start, [by_itself] * len(kills), expected)))


def _start(name, directory, launch):
    # Only a start that finds a snapshot can get back what the first one drew without a seed.
    is_resumable = any(Path(directory, "run").rglob("0*.tsf"))
    return Start([partial(_run, name, directory, launch, os.getpid() * is_resumable)])


def _run(name, directory, launch, draws, rank):
    directory.mkdir(exist_ok=True)
    os.chdir(directory)
    seed_as_a_new_process(draws)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with open("output", "a") as sys.stderr:
        sys.stdout = sys.stderr
        try:
            models = list(SCRIPTS[name](launch))
        finally:
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    if launch.steps_left <= 0 < launch.delay:
        threading.Event().wait(10)  # The kill is on its way, and must not come after the end.
    return models


if __name__ == "__main__":
    command.main(drill, __doc__.partition("\n")[0], rounds=5, seed=0, only="")
