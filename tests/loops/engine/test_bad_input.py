import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import loops
from loops import gradients, schedules
from tests.loops.runs import Augmented, bits, regression


class Nothing:
    def __iter__(self):
        return iter(())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_loader": []}, "training data gives no batch"),
        ({"train_loader": Nothing()}, "training data gives no batch"),
        ({"train_loader": DataLoader(Augmented(3), 4, drop_last=True)}, "drop_last=True"),
        ({"validation": []}, "validation data gives no batch"),
        ({"validation": iter([1])}, "can be read only once"),
        ({"loss": lambda model, batch: model(batch[0])}, r"shape \(4, 1\), and must be a scalar"),
        ({"loss": lambda model, batch: 0.5}, "The loss is a float"),
        ({"loss": F.mse_loss}, r"loops\.supervised"),
        ({"loss": nn.MSELoss()}, r"loops\.supervised"),
        ({"loss": None}, "either loss="),
        ({"loss": lambda m, b: loops.Output(m(b[0]).mean(), -1)}, "weight is -1"),
        ({"train_loader": [{"x": torch.ones(1, 3)}]}, r"this one is a dict of \['x'\]"),
        ({"optimizer": torch.optim.SGD(nn.Linear(3, 1).parameters())}, "not in the model"),
        ({"plan": 3}, "plan must be loops.Simple"),
        ({"plan": loops.Simple(1, patience=2)}, "needs validation="),
        ({"plan": loops.Simple(1, schedules.reduce_on_plateau())}, "needs validation="),
        (
            {"plan": loops.Simple(1, schedules.warmup_cosine(1)), "train_loader": Nothing()},
            "length",
        ),
        ({"accumulate": 0}, "accumulate is 0"),
        ({"precision": "half"}, "must be one of float32, bfloat16, float16"),
        ({"gradients": [gradients.Multiply({"wieght": 2})]}, "matches no trained parameter"),
        ({"metrics": {"m": F.l1_loss}, "loss": lambda m, b: m(b[0]).mean()}, "need predictions"),
        ({"listeners": [loops.listeners.Timing]}, "A listener is a callable"),
        (
            {
                "plan": loops.Simple(1, best=loops.Best("acuracy", "max")),
                "validation": [(torch.ones(2, 3), torch.ones(2, 1))],
            },
            "acuracy",
        ),
        ({"config": [1]}, "config must be a dict"),
    ],
)
def test_a_mistake_gets_a_clear_error_before_any_work(changes, message, tmp_path):
    arguments = regression(loops.Simple(1), snapshots=tmp_path) | changes
    before = bits(arguments["model"].state_dict())
    with pytest.raises((TypeError, ValueError), match=message):
        loops.fit(**arguments)
    assert bits(arguments["model"].state_dict()) == before
    assert loops.fit(**regression(loops.Simple(1), snapshots=tmp_path)).resumed_from is None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: loops.Simple(epochs=0), "epochs is 0"),
        (lambda: loops.SWA(), "either epochs= or steps="),
        (lambda: loops.Simple(1, schedules.constant), "called"),
        (lambda: loops.Patience(2, "accuracy"), "mode='max'"),
        (lambda: loops.StopCriteria(max_steps=-1), "max_steps is -1"),
        (lambda: loops.Snapshots("d", every_steps=0), "every_steps is 0"),
        (lambda: loops.Snapshots("d", allow_changes=["lr"]), "the choices are"),
    ],
)
def test_a_wrong_option_is_refused_where_it_is_written(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_an_ambiguous_batch_size_is_an_error_where_updates_depend_on_it():
    batches = [(torch.ones(2, 3), torch.ones(5))] * 2
    arguments = regression(loops.Simple(1), train_loader=batches, loss=lambda m, b: m(b[0]).mean())
    with pytest.raises(ValueError, match=r"loops\.Output\(loss, weight=n\)"):
        loops.fit(**arguments | {"accumulate": 2})
    with pytest.warns(loops.Notice, match="count every batch alike"):
        loops.fit(**arguments)


def test_a_run_outside_its_block_says_how_to_use_it():
    with pytest.raises(RuntimeError, match=r"with loops\.Run"):
        next(iter(loops.Run(**regression(loops.Simple(1)))))
