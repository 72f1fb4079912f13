"""Gradient transforms, metrics and loaders in two real gloo processes."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

from loops import gradients
from loops.data import ResumableLoader
from loops.metrics import Accumulators, Accuracy


def compare_sharded_with_whole_gradients(rank):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    # The last layer has one row, so rank 1's shard of it is empty.
    whole = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 1))
    sharded = fully_shard(copy.deepcopy(whole))
    inputs = torch.randn(3, 4)
    for transform in (
        gradients.Multiply({"0.*": 3}),
        gradients.ClipValue(-0.1, 0.2),
        gradients.ClipNorm(0.1),
        gradients.ClipAverageNorm(0.01),
        gradients.ClipGlobalNorm(0.1),
    ):
        for model in (whole, sharded):
            model.zero_grad()
            model(inputs).sum().backward()
            transform(dict(model.named_parameters()))
        for one, other in zip(whole.parameters(), sharded.parameters(), strict=True):
            torch.testing.assert_close(other.grad.full_tensor(), one.grad)


def compare_summed_with_whole_metrics(rank):
    from torchmetrics.classification import MulticlassAccuracy

    def sum_over_ranks(numbers):
        dist.all_reduce(total := torch.tensor(numbers, dtype=torch.float64))
        return total.tolist()

    torch.manual_seed(0)
    scores, labels = torch.randn(21, 3), torch.randint(3, (21,))
    totals = Accumulators({"ours": Accuracy(), "theirs": MulticlassAccuracy(3, average="micro")})
    for batch in ResumableLoader(DataLoader(TensorDataset(scores, labels), 5), even=False):
        totals.update("validation", *batch)
    right = (scores.argmax(1) == labels).float()
    if rank == 0:  # Alone, which would hang if it communicated.
        own = pytest.approx(right[::2].mean().item())
        assert totals.compute("validation") == {"ours": own, "theirs": own}
    expected = pytest.approx(right.mean().item())
    assert totals.compute("validation", sum_over_ranks) == {"ours": expected, "theirs": expected}


@pytest.mark.sampled
@pytest.mark.parametrize(
    "check", [compare_sharded_with_whole_gradients, compare_summed_with_whole_metrics]
)
def test_two_ranks_agree_with_one_process(check, ranks):
    assert ranks(2, check) == [None, None]
