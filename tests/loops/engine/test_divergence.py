"""Where a run diverged, and leaving the data of some steps out."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import loops
from tests.loops.runs import bits, interrupt, job, outcome, regression

BAD = 13
"""The sample that does it. It is in step 4."""


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.function(x * self.scale)


def poisoned(value, function=lambda x: x, **options):
    inputs = torch.rand(24, 3, generator=torch.Generator().manual_seed(0)) + 1
    inputs[BAD, 1] = value
    torch.manual_seed(0)
    model = nn.Sequential(Apply(lambda x: x), Apply(function), nn.Dropout(0.1), nn.Linear(3, 1))
    return {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), 0.01),
        "train_loader": DataLoader(TensorDataset(inputs, torch.ones(24, 1)), 4),
        "loss": loops.supervised(F.mse_loss),
        "plan": loops.Simple(1),
        "listeners": [],
        **options,
    }


def failure(arguments):
    with pytest.raises(loops.Diverged) as caught:
        loops.fit(**arguments)
    return caught.value


def test_a_bad_sample_and_a_bad_module_are_named_even_without_snapshots():
    error = failure(poisoned(torch.nan))
    assert (error.step, error.module, error.samples) == (4, None, [BAD])
    assert "in the data itself, in batch 4 of epoch 1, for the dataset's samples 13" in str(error)
    error = failure(poisoned(-1, torch.log, accumulate=2))
    assert (error.step, error.module, error.samples) == (2, "1", [BAD])
    assert "output of 1 (Apply)" in str(error)


def popping(model, batch):
    return F.mse_loss(model(batch.pop("inputs")), batch["targets"])


def as_dicts(value, **options):
    arguments = poisoned(value, **options)
    samples = [{"inputs": x, "targets": y} for x, y in arguments["train_loader"].dataset]
    return arguments | {"train_loader": DataLoader(samples, 4), "loss": popping}


def test_a_loss_that_takes_entries_out_of_its_batch_can_be_evaluated_again():
    error = failure(as_dicts(torch.nan))
    assert (error.step, error.samples) == (4, [BAD]) and "in the data itself" in str(error)

    def searched(arguments):
        model = arguments["model"]
        loops.fit(**arguments | {"optimizer": torch.optim.LBFGS(model.parameters(), max_iter=3)})
        return bits(model.state_dict())

    assert searched(as_dicts(1)) == searched(poisoned(1))


def test_a_bad_gradient_is_traced_to_the_step_before_the_bad_loss(tmp_path):
    assert "replayed from a snapshot" in str(failure(poisoned(0, torch.sqrt)))
    error = failure(poisoned(0, torch.sqrt, snapshots=loops.Snapshots(tmp_path, every_steps=3)))
    assert str(error).startswith("The loss is nan at step 5.")
    assert (error.step, error.module) == (4, "1") and BAD in error.samples
    assert "backward pass of 1 (Apply)" in str(error) and "last good snapshot" in str(error)


def test_the_loss_function_and_the_optimizer_can_be_to_blame(tmp_path):
    def loss(model, batch):
        return F.mse_loss(model(batch[0]), batch[1]) / batch[0].min()

    error = failure(poisoned(0, loss=loss))
    assert "in the loss function" in str(error) and error.samples == [12, 13, 14, 15]
    arguments = poisoned(1, snapshots=tmp_path, recover=loops.Recovery(OSError))
    arguments["optimizer"] = torch.optim.SGD(arguments["model"][3].parameters(), torch.inf)
    assert "step 1, in the optimizer's update of 3.weight" in str(failure(arguments))


def test_skipped_steps_are_as_if_their_batches_were_not_there():
    skipping = regression(loops.Simple(1), sizes=[4] * 8, skip_steps=[range(2, 4), 7])
    without = regression(loops.Simple(1), sizes=[4] * 8)
    without["train_loader"] = [without["train_loader"][n] for n in (0, 3, 4, 5, 7)]
    results = [loops.fit(**arguments) for arguments in (skipping, without)]
    assert bits(skipping["model"].state_dict()) == bits(without["model"].state_dict())
    assert [(one.step, one.last_loss) for one in results] == [
        (n, results[1].last_loss) for n in (8, 5)
    ]


def test_a_skip_is_recorded_so_that_a_later_start_needs_no_telling(tmp_path):
    expected = outcome(job(skip_steps=range(5, 8)))
    interrupt(job(snapshots=tmp_path), 2)
    with pytest.warns(loops.Notice, match="without the data of these steps: 5 to 7"):
        interrupt(job(snapshots=tmp_path, skip_steps=range(5, 8)), 5)
    with pytest.warns(loops.Notice, match="trained on already: 1"):
        assert outcome(job(snapshots=tmp_path, skip_steps=[1])) == expected
    for wrong, error in (([0], ValueError), ([1.5], TypeError), (3, TypeError)):
        with pytest.raises(error, match="skip_steps"):
            loops.fit(**job(skip_steps=wrong))


@pytest.mark.parametrize("stop", [None, 1, 3, 5])
@pytest.mark.filterwarnings("ignore::loops.Notice")
def test_recovery_leaves_out_the_batches_up_to_the_cause_wherever_it_was_stopped(tmp_path, stop):
    def run():
        snapshots = loops.Snapshots(tmp_path, every_steps=1)
        recover = loops.Recovery(loops.Diverged, skip_batches=2)
        return poisoned(0, torch.sqrt, snapshots=snapshots, recover=recover)

    if stop:
        interrupt(run(), stop)
    assert outcome(run()) == outcome(poisoned(0, torch.sqrt, skip_steps=[3, 4]))
