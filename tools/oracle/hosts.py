"""A set-up under each host. A host takes the script, a directory, and what to call after a step."""

import copy
import dataclasses

import numpy as np
import torch

import loops
import tensorstore_fmt as tsf
from loops import events

from .data import RESHUFFLED
from .script import CLIP, DECAY
from .set_ups import OBSERVERS


def under_fit(script, directory, after_step):
    result = fitted(script, directory, after_step)
    script.verified, rows = result.resume_verified, result.history
    return [
        [r.training_loss, r.validation_loss, r.validation_metrics.get("accuracy")] for r in rows
    ]


def fitted(script, directory, after_step, ending="last", listeners=()):
    s = script.set_up

    def follow(event):
        if isinstance(event, events.StepStarted):
            script.step = event.step
        elif isinstance(event, events.StepEnded):
            after_step(event.step)

    def act(event):
        if isinstance(event, events.EpochStarted):
            script.at_epoch_start(event.epoch)

    def observe(event):
        if isinstance(event, events.EpochEnded | events.ValidationEnded) or event.step % 3 == 2:
            _sample(script)

    observe.observer = True
    schedule = loops.schedules.decrement(1, DECAY) if s.decays else loops.schedules.constant()
    ema = 0.5 if ending == "ema" and s.validates else None
    plan = loops.Simple(s.epochs, schedule, restore_best=ending != "last", ema=ema)
    return loops.fit(
        script.model,
        script.optimizer,
        script.loader,
        loss=_loss(script),
        plan=loops.SimpleThenSWA(plan, loops.SWA(2)) if ending == "average" else plan,
        validation=script.validation if s.validates else None,
        accumulate=s.accumulate,
        gradients=[loops.gradients.ClipGlobalNorm(CLIP)] * s.clips,
        metrics={"accuracy": loops.metrics.BinaryAccuracy()} if script.task.is_binary else None,
        listeners=[follow, observe if s.listener in OBSERVERS else act, *listeners],
        snapshots=directory
        and loops.Snapshots(directory, every_steps=s.save_every, background=False),
    )


def _loss(script):
    task = script.task
    if task.criterion is not None:
        inner = loops.supervised(task.criterion)
    elif script.set_up.task.startswith("language"):
        causal = loops.causal_lm()

        def inner(model, batch):
            return causal(model, {"input_ids": batch[0].long(), "labels": batch[1]})
    else:

        def inner(model, batch):
            return loops.Output(*task.plain(model, batch)[:2])

    def loss(model, batch):
        output = inner(model, batch)
        return dataclasses.replace(output, loss=output.loss * script.noise())

    return loss


def _sample(script):
    """What a careless observer does. The plain loop has no such observer."""
    kind, model, script.is_observed = script.set_up.listener, script.model, True
    if kind == "takes gradients":
        script.task.plain(model, script.validation[0])[0].backward()
    else:
        with torch.no_grad():
            script.task.plain(model.train(kind == "samples in training mode"), script.validation[0])
    script.is_observed = False


def in_own_loop(script, directory, after_step):
    s, loader = script.set_up, loops.ResumableLoader(script.loader)
    own = {"epoch": 0, "batches": 0, "sums": np.zeros(2), "numbers": []}
    job = {"model": script.model, "optimizer": script.optimizer, "loader": loader}
    job |= {"random": loops.RandomState(), "own": _Values(own)}
    if s.peeks:
        next(iter(loader))
    checkpoints = directory and tsf.Checkpoints(directory)
    script.step = (checkpoints and checkpoints.restore(job)) or 0
    for epoch in range(own["epoch"]):
        script.at_epoch_start(epoch) if s.listener == "unfreezes" else None
    while own["epoch"] < s.epochs:
        script.at_epoch_start(own["epoch"])
        script.start_epoch(own["epoch"])
        for batch in loader:
            own["batches"] += 1
            own["sums"] = own["sums"] + script.update([batch])
            if own["batches"] == s.limit:
                break
            if checkpoints and script.step % s.save_every == 0:
                checkpoints.save(script.step, job)
            after_step(script.step)
        own["numbers"].append(script.row(own["sums"]))
        own.update(epoch=own["epoch"] + 1, batches=0, sums=np.zeros(2))
        # Until the loader has seen what follows a `break`, it takes that for a pause.
        if checkpoints and (own["epoch"] > 1 or not s.limit):
            checkpoints.save(script.step, job)
        after_step(script.step)
    loader.close()
    return own["numbers"]


def in_a_job(script, directory, after_step):
    """The plain loop with a `Job` around it. Its snapshots also fall inside an accumulation."""
    s, state = script.set_up, {"model": script.model, "optimizer": script.optimizer}
    if s.peeks:
        next(iter(script.loader))
    snapshots = directory and loops.Snapshots(directory, every_steps=s.save_every, background=False)
    with loops.Job(snapshots, listeners=[], **state, updates=0, numbers=[]) as job:
        for epoch in job.epochs(s.epochs):
            if s.data in RESHUFFLED:
                script.loader.dataset.set_epoch(epoch)
            script.at_epoch_start(epoch)
            script.start_epoch(epoch)
            job.sums, job.group = np.zeros(2), []
            for index, batch in job.batches(script.loader):
                job.group.append(copy.deepcopy(batch))
                if len(job.group) == s.accumulate:
                    _update(script, job, after_step)
                if index + 1 == s.limit:
                    break
            if job.group:
                _update(script, job, after_step)
            job.numbers.append(script.row(job.sums))
    script.verified = job.resume_verified
    return job.numbers


def _update(script, job, after_step):
    script.step = job.updates
    job.sums += script.update(job.group)
    job.updates, job.group = script.step, []
    after_step(script.step)


@dataclasses.dataclass
class _Values:
    values: dict

    def state_dict(self):
        return self.values

    def load_state_dict(self, state):
        self.values.update(state)


HOSTS = {"fit": under_fit, "own loop": in_own_loop, "job": in_a_job}
