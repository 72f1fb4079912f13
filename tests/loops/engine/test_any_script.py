"""Scripts that do more than the usual loop does, held against plain torch."""

import copy
import signal
import time
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import MeanMetric

import loops
from loops import Snapshots
from loops.events import StepEnded
from tests import processes
from tests.loops.runs import bits, interrupt, job, on, outcome, regression

pytestmark = pytest.mark.filterwarnings("error::loops.Notice")


def test_a_consumer_that_takes_exactly_len_batches_gets_whole_epochs():
    def loader():
        return loops.ResumableLoader(DataLoader(range(10), 3, shuffle=True), seed=0)

    def epoch_of(loader):
        batches = iter(loader)
        return [next(batches).tolist() for _ in range(len(loader))]

    counting, plain = loader(), loader()
    expected = [[batch.tolist() for batch in plain] for _ in range(4)]
    assert [epoch_of(counting) for _ in range(3)] == expected[:3]
    (resumed := loader()).load_state_dict(counting.state_dict())
    assert epoch_of(resumed) == expected[3]


def test_a_stream_that_counts_its_epochs_in_persistent_workers_does_as_in_plain_torch():
    class Counting(IterableDataset):
        epoch = 0

        def __iter__(self):
            self.epoch += 1
            return iter([self.epoch] * 2)

    def epochs(wrap):
        loader = wrap(DataLoader(Counting(), None, num_workers=1, persistent_workers=True))
        return [list(loader) for _ in range(3)]

    assert epochs(loops.ResumableLoader) == epochs(lambda same: same) == [[1, 1], [2, 2], [3, 3]]


def test_a_loader_subclass_keeps_its_own_iteration():
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    assert [b.tolist() for b in loops.ResumableLoader(Doubling(range(3), 2))] == [[0, 2], [4]]


def test_a_loader_whose_length_raises_until_it_is_read_has_no_length():
    class Combined:
        def __len__(self):
            raise RuntimeError("Call iter first.")

        def __iter__(self):
            return iter([1, 2])

    loader = loops.ResumableLoader(Combined())
    assert loader.length is None and [batch for batch in loader] == [1, 2]  # noqa: C416


def test_a_frozen_parameter_that_moves_is_part_of_the_best_model():
    arguments = regression(loops.Simple(3))
    model, losses, seen = arguments["model"], iter([3.0, 1.0, 2.0]), []
    model.teacher = nn.Parameter(torch.zeros(()), requires_grad=False)
    model.register_forward_pre_hook(lambda *_: (model.teacher.data.add_(1), None)[1])

    def validation_loss(model, batch):
        seen.append(model.teacher.item())
        return torch.tensor(next(losses))

    loops.fit(**arguments, validation=[torch.zeros(1)], validation_loss=validation_loss)
    assert model.teacher.item() == seen[1] == 6


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda made: made["model"].register_module("more", nn.Linear(1, 1)), "more.weight"),
        (
            lambda made: made["optimizer"].add_param_group({"params": nn.Linear(1, 1).weight}),
            "group",
        ),
    ],
)
def test_a_model_or_optimizer_that_grows_is_refused_before_a_snapshot_of_it(
    change, words, tmp_path
):
    arguments = regression(loops.Simple(3), snapshots=Snapshots(tmp_path, every_steps=2))
    grow = on(StepEnded, lambda event: event.step == 3 and change(arguments))
    with pytest.raises(ValueError, match=words):
        loops.fit(**arguments | {"listeners": [grow]})
    assert loops.fit(**regression(loops.Simple(3), snapshots=tmp_path)).resumed_from


def test_extras_are_saved_with_their_live_values(tmp_path):
    def arguments():
        extras = {"seen": 0, "mean": MeanMetric()}

        def loss(model, batch):
            extras["seen"] += len(batch[0])
            extras["mean"].update(len(batch[0]))
            return F.mse_loss(model(batch[0]), batch[1])

        return regression(loops.Simple(2), loss=loss, extras=extras, snapshots=tmp_path)

    interrupt(arguments(), 2)
    extras = loops.fit(**arguments()).extras
    assert extras["seen"] == 20 and extras["mean"].compute() == pytest.approx(20 / 6)


def test_lbfgs_takes_the_steps_of_its_own_closure():
    arguments = regression(loops.Simple(2))
    twin = copy.deepcopy(arguments["model"])
    optimizer = torch.optim.LBFGS(twin.parameters(), 0.1, max_iter=3)
    for inputs, targets in arguments["train_loader"] * 2:

        def closure(inputs=inputs, targets=targets):
            optimizer.zero_grad()
            (loss := F.mse_loss(twin(inputs), targets)).backward()
            return loss

        optimizer.step(closure)
    arguments["optimizer"] = torch.optim.LBFGS(arguments["model"].parameters(), 0.1, max_iter=3)
    assert bits(loops.fit(**arguments).state.model) == bits(dict(twin.state_dict()))


class TwoPoints(torch.optim.SGD):
    """Trains at one point and is evaluated at another, as schedule-free optimizers are."""

    def __init__(self, parameters):
        super().__init__(parameters, 0.1)
        self.param_groups[0]["train_mode"] = False

    def _switch(self, training):
        (group,) = self.param_groups
        if group["train_mode"] != training:
            group["train_mode"] = training
            for parameter in group["params"]:
                parameter.data.mul_(2 if training else 0.5)

    def train(self):
        self._switch(True)

    def eval(self):
        self._switch(False)


@pytest.mark.parametrize("stop", [2, 3])
def test_an_optimizer_with_modes_is_validated_and_shipped_in_evaluation_mode(stop, tmp_path):
    def arguments(**more):
        made = regression(loops.Simple(2, restore_best=False), **more)
        optimizer = made["optimizer"] = TwoPoints(made["model"].parameters())

        def loss(model, batch):
            assert optimizer.param_groups[0]["train_mode"] == torch.is_grad_enabled()
            return F.mse_loss(model(batch[0]), batch[1])

        return made | {"loss": loss, "validation": made["train_loader"]}

    interrupt(arguments(snapshots=tmp_path), stop)
    resumed = arguments(snapshots=tmp_path)
    assert outcome(resumed) == outcome(arguments())
    assert not resumed["optimizer"].param_groups[0]["train_mode"]


def test_a_resume_with_a_scheduler_of_torch_s_gives_no_warning(tmp_path):
    def arguments():
        plan = loops.Simple(2, lambda optimizer, _: torch.optim.lr_scheduler.StepLR(optimizer, 2))
        return regression(plan, snapshots=tmp_path)

    interrupt(arguments(), 3)
    with warnings.catch_warnings(action="error"):
        assert loops.fit(**arguments()).finished


def test_optimizer_state_that_cannot_be_saved_is_found_after_the_first_step(tmp_path):
    arguments, steps = regression(loops.Simple(9), snapshots=tmp_path), []
    state = arguments["optimizer"].state[arguments["model"].bias]
    arguments["optimizer"].register_step_post_hook(lambda *_: state.update(odd=object()))
    with pytest.raises(Exception, match="odd"):
        loops.fit(**arguments | {"listeners": [on(StepEnded, steps.append)]})
    assert len(steps) == 1


def test_an_observer_that_samples_changes_no_bit():
    draws = []
    sampling = on(StepEnded, lambda _: draws.append(torch.rand(()).item()))
    sampling.observer = True
    assert outcome(job(listeners=[sampling])) == outcome(job())
    assert len(set(draws)) == 12


def stuck_in_a_read(directory):
    class Stuck(IterableDataset):
        def __iter__(self):
            yield torch.ones(1, 3), torch.ones(1, 1)
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
            time.sleep(100)

    loops.runtime.signals.STUCK_SECONDS = 0.1
    loops.fit(**regression(loops.Simple(1), train_loader=Stuck(), snapshots=directory))


def test_a_second_sigterm_stops_a_read_that_is_stuck(tmp_path):
    child = processes.start(stuck_in_a_read, tmp_path)
    child.join(30)
    child.kill()
    assert child.exitcode == 143
