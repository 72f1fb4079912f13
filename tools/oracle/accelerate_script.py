"""The script of an Accelerate set-up, in each of the shapes that people give one."""

import copy
import math
from contextlib import suppress
from pathlib import Path

import accelerate
import torch
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration, set_seed
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from loops.integrations.accelerate import Accelerator

from .stock import RUN

_EPOCHS = 3


def train(s, launch, rank):
    script = _Script(s, launch)
    more = SHAPES[s.shape](script)
    script.accelerator.wait_for_everyone()
    verdict = getattr(script.accelerator, "resume_verified", None)
    assert verdict is not False, "the verdict: not the same bits"
    weights = [script.model.state_dict(), script.optimizer.state_dict(), more]
    return {"weights": weights, "logs": script.logs, "calls": script.calls}


class _Samples(Dataset):
    def __init__(self, count, augments=False):
        self.rows = torch.randn(count, 5, generator=torch.Generator().manual_seed(count))
        self.augments = augments

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + 0.1 * torch.randn(5) if self.augments else self.rows[index]


class _Stream(IterableDataset):
    def __init__(self, samples):
        self.rows = samples.rows

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        yield from self.rows[worker.id :: worker.num_workers] if worker else self.rows


class _Script:
    """What all shapes share: the prepared objects, a step, an evaluation, saving and loading."""

    def __init__(self, s, launch):
        self.set_up, self.launch, self.logs, self.calls = s, launch, [], []
        self.accelerator = (accelerate.Accelerator if launch.stock else Accelerator)(
            cpu=True,
            gradient_accumulation_steps=s.accumulate,
            project_config=ProjectConfiguration(
                RUN, automatic_checkpoint_naming=s.automatic, total_limit=s.limit
            ),
            dataloader_config=DataLoaderConfiguration(
                split_batches=s.split_batches,
                dispatch_batches=s.dispatch_batches,
                use_seedable_sampler=s.data == "seedable",
                use_stateful_dataloader=s.stateful,
            ),
        )
        set_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3 * s.dropout), nn.Linear(8, 1))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
        samples = _Samples(s.samples, augments=s.data == "augmented")
        loader = DataLoader(
            _Stream(samples) if s.data == "stream" else samples,
            batch_size=4,
            shuffle=s.data in ("seedable", "shuffled"),
            num_workers=s.workers,
            drop_last=s.drop_last,
        )
        prepared = self.accelerator.prepare(model, optimizer, scheduler, loader)
        self.model, self.optimizer, self.scheduler, self.loader = prepared
        if s.evaluates:
            self.validation = self.accelerator.prepare(DataLoader(_Samples(10), batch_size=4))

    @property
    def steps(self):
        return int(next((one["step"] for one in self.optimizer.state.values()), 0))

    def step(self, batch):
        """Gives whether the optimizer has made an update."""
        accelerator = self.accelerator
        with accelerator.accumulate(self.model):
            loss = nn.functional.mse_loss(self.model(batch[:, :4]), batch[:, 4:])
            accelerator.backward(loss)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        is_last = accelerator.gradient_state.end_of_dataloader
        self.calls.append(["step", len(batch), accelerator.sync_gradients, is_last])
        self.logs.append([loss.item(), self.scheduler.get_last_lr()])
        return accelerator.sync_gradients

    def may_stop(self):
        self.launch.after_step(self.steps)

    def evaluate(self):
        self.model.eval()
        with torch.no_grad():
            for batch in self.validation if self.set_up.evaluates else ():
                outputs = self.accelerator.gather_for_metrics(self.model(batch[:, :4]))
                self.calls.append(["evaluation", len(outputs)])
                self.logs.append(outputs.sum().item())
        self.model.train()

    def save(self, name="latest"):
        s = self.set_up
        options = {"background": True} if s.background and not self.launch.stock else {}
        folder = None if s.automatic else f"{RUN}/{name}"
        saved = self.accelerator.save_state(folder, s.safe_serialization, **options)
        self.calls.append(["save_state", str(saved)])

    def load(self):
        """Go on from the one folder, or from the newest that Accelerate has named."""
        if self.launch.resumes and any(Path(RUN).glob("*")):
            with suppress(FileNotFoundError):
                self.accelerator.load_state(None if self.set_up.automatic else f"{RUN}/latest")
            if self.set_up.automatic and self.launch.stock:
                # The stock class would number its folders from 0 again.
                numbers = (one.name.partition("_")[2] for one in Path(RUN).glob("checkpoints/*"))
                self.accelerator.project_configuration.iteration = max(map(int, numbers)) + 1

    def load_numbered(self, prefix):
        """Gives the number in the name of the newest whole folder, or 0."""
        folders = Path(RUN).glob(f"{prefix}*") if self.launch.resumes else ()
        for number in sorted((int(one.name[len(prefix) :]) for one in folders), reverse=True):
            with suppress(FileNotFoundError):
                self.accelerator.load_state(f"{RUN}/{prefix}{number}")
                return number
        return 0


def _examples(script):
    """As in Accelerate's examples, the folder's name says how many batches to skip."""
    done = script.load_numbered("step_")
    first, skipped = divmod(done, len(script.loader))
    for epoch in range(first, _EPOCHS):
        batches = script.loader
        batches.set_epoch(epoch)
        if epoch == first and done:
            batches = script.accelerator.skip_first_batches(batches, skipped)
        for batch in batches:
            done += 1
            is_updated = script.step(batch)
            if script.accelerator.gradient_state.end_of_dataloader:
                script.evaluate()
            if done % script.set_up.every == 0:
                script.save(f"step_{done}")
            if is_updated:
                script.may_stop()


def _iteration(script):
    """The loader says which epoch it is in."""
    script.load()
    for _ in range(script.loader.iteration, _EPOCHS):
        for batch in script.loader:
            if script.step(batch):
                if script.steps % script.set_up.every == 0:
                    script.save()
                script.may_stop()
        script.evaluate()


class _Counter:
    def __init__(self):
        self.epoch = self.batches = 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def _counter(script):
    """A registered object counts. It also saves in the middle of an accumulation."""
    accelerator, done = script.accelerator, _Counter()
    accelerator.register_for_checkpointing(done)
    script.load()
    while done.epoch < _EPOCHS:
        batches = script.loader
        batches.set_epoch(done.epoch)
        if done.batches and not script.set_up.stateful:
            batches = accelerator.skip_first_batches(batches, done.batches)
        for batch in batches:
            done.batches += 1
            is_updated, is_last = script.step(batch), accelerator.gradient_state.end_of_dataloader
            if done.batches % script.set_up.every == 0 and not is_last:
                script.save()
            if is_updated:
                script.may_stop()
        script.evaluate()
        done.epoch, done.batches = done.epoch + 1, 0
        script.save()


def _diffusers(script):
    """Hooks save the model and its moving average, and only the main process calls `save_state`."""
    accelerator = script.accelerator
    model = accelerator.unwrap_model(script.model)
    average = copy.deepcopy(model).requires_grad_(False)

    def save_hook(models, weights, folder):
        script.calls.append(["save hook", len(models), len(weights), str(folder)])
        for name, one in {"average": average, "network": model}.items():
            Path(folder, name).mkdir(exist_ok=True)
            torch.save(one.state_dict(), Path(folder, name, "weights.bin"))
        weights.pop()

    def load_hook(models, folder):
        for name, one in {"average": average, "network": models.pop()}.items():
            state = torch.load(Path(folder, name, "weights.bin"))
            accelerator.unwrap_model(one).load_state_dict(state)

    accelerator.register_save_state_pre_hook(save_hook)
    accelerator.register_load_state_pre_hook(load_hook)
    in_an_epoch = math.ceil(len(script.loader) / script.set_up.accumulate)
    step = script.load_numbered("checkpoint-")
    for _ in range(step // in_an_epoch, _EPOCHS):
        for batch in script.loader:
            if script.step(batch):
                step += 1
                for mean, now in zip(average.parameters(), model.parameters(), strict=True):
                    mean.lerp_(now.detach(), 0.1)
                if accelerator.is_main_process and step % script.set_up.every == 0:
                    script.save(f"checkpoint-{step}")
                script.may_stop()
            if step >= _EPOCHS * in_an_epoch:
                break
    return average.state_dict()


SHAPES = {
    "examples": _examples,
    "iteration": _iteration,
    "counter": _counter,
    "diffusers": _diffusers,
}
