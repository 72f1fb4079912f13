"""What `fit` adds keeps the script's meaning. The generated scripts cover the combinations."""

import copy
import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils import data
from torch.utils.data import DataLoader

import loops
from loops import events
from tests.loops.runs import bits, interrupt, job, network, on, outcome, regression
from tools.starts import seed_as_a_new_process

# Seeds


def noisy_regression(**options):
    def loss(model, batch):
        return F.mse_loss(model(F.dropout(batch[0])), batch[1]) * np.random.random()

    np.random.seed(0)
    return regression(loops.Simple(2), loss=loss, **options)


def test_a_run_on_a_list_has_the_draws_of_a_plain_loop_and_leaves_the_same_generators():
    plain = noisy_regression()
    for batch in 2 * plain["train_loader"]:
        plain["optimizer"].zero_grad()
        plain["loss"](plain["model"], batch).backward()
        plain["optimizer"].step()
    expected = bits([plain["model"].state_dict(), torch.rand(1), np.random.random()])
    loops.fit(**(own := noisy_regression()))
    assert bits([own["model"].state_dict(), torch.rand(1), np.random.random()]) == expected


@pytest.mark.parametrize("options", [{"seed": 0}, {"global_accumulate": 2}])
def test_a_run_with_generators_of_its_own_gives_the_scripts_back(options):
    arguments = job(**options)
    expected = random.Random(0).random()
    loops.fit(**arguments)
    assert random.random() == expected


@pytest.mark.parametrize("options", [{}, {"global_accumulate": 2}])
def test_a_script_without_a_seed_resumes_with_the_first_starts(options, tmp_path):
    def unseeded(seed, directory):
        arguments = job(snapshots=directory, **options)
        arguments["validation"] = DataLoader(arguments["validation"].dataset, 4, shuffle=True)
        seed_as_a_new_process(seed)
        return arguments

    interrupt(unseeded(1, tmp_path), 5)
    assert (
        outcome(unseeded(2, tmp_path)) == outcome(unseeded(1, None)) != outcome(unseeded(2, None))
    )


def test_evaluate_follows_the_scripts_seed_and_leaves_its_generators():
    arguments = job()

    def score(seed):
        torch.manual_seed(seed)
        found = loops.evaluate(arguments["model"], arguments["validation"], loss=arguments["loss"])
        assert torch.equal(torch.get_rng_state(), torch.manual_seed(seed).get_state())
        return found.loss

    assert score(1) == score(1) != score(2)


# Modes


def modes_in_training(model, parameters=None, batch=None, loss=None):
    seen = {}

    def note(event):
        seen.update({name: layer.training for name, layer in model.named_modules()})

    arguments = job(loops.Simple(1), model=lambda: model, listeners=[on(events.StepEnded, note)])
    arguments["optimizer"] = torch.optim.SGD(parameters or model.parameters(), 0.1)
    loops.fit(
        **arguments | ({"train_loader": [batch], "loss": loss, "validation": None} if loss else {})
    )
    return {name for name, training in seen.items() if not training}


def test_the_run_says_which_layers_stay_in_evaluation_mode():
    model = nn.Sequential(network().eval().requires_grad_(False), nn.Linear(3, 3))
    with pytest.warns(loops.Notice, match=r"batch norm stay off: 0\. "):
        assert modes_in_training(model) == {"0", *(f"0.{n}" for n in range(6))}


def test_a_single_batch_norm_that_is_trained_gets_training_mode_with_a_notice():
    model = network()
    model[1].eval()
    with pytest.warns(loops.Notice, match=r"put in training mode.*: 1\. "):
        assert modes_in_training(model) == set()


@pytest.mark.filterwarnings("error::loops.Notice", "ignore:fan_in_fan_out")
def test_a_pretrained_model_under_lora_trains_with_all_its_dropout():
    import peft
    from transformers import GPT2Config, GPT2LMHeadModel

    base = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2)).eval()
    model = peft.get_peft_model(base, peft.LoraConfig(lora_dropout=0.1))
    batch = torch.randint(9, (2, 5))
    assert modes_in_training(model, batch=batch, loss=loops.causal_lm()) == set()


def test_an_observer_cannot_freeze_parameters_or_turn_gradients_off():
    arguments = job()

    def observer(event):
        arguments["model"].requires_grad_(False)
        torch.set_grad_enabled(False)

    observer.observer = True
    assert outcome(arguments | {"listeners": [observer]}) == outcome(job())


# Weights of batches

WEIGHTS = torch.tensor([0.5, 1.0, 4.0])
TOKENS = torch.tensor([[0, 1, 2, 2], [1, 9, 9, 9], [9, 9, 9, 9], [2, 2, 9, 9]])


@pytest.mark.parametrize(
    "criterion",
    [
        nn.CrossEntropyLoss(ignore_index=9),
        nn.CrossEntropyLoss(WEIGHTS, ignore_index=9, label_smoothing=0.1),
        partial(F.nll_loss, ignore_index=9),
        lambda scores, targets: F.cross_entropy(
            scores.transpose(1, 2).flatten(0, 1), targets.flatten(), ignore_index=9
        ),
    ],
)
def test_padded_batches_give_the_update_and_the_loss_of_one_large_batch(criterion, either_device):
    inputs, model = torch.randn(4, 2, 4), nn.Conv1d(2, 3, 1)
    plain = copy.deepcopy(model.to(either_device))
    if isinstance(criterion, nn.Module):
        criterion = copy.deepcopy(criterion).to(either_device)
    (expected := criterion(plain(inputs.to(either_device)), TOKENS.to(either_device))).backward()
    torch.optim.SGD(plain.parameters(), 1).step()
    batches = list(zip(inputs.split(1), TOKENS.split(1), strict=True))
    options = {"loss": loops.supervised(criterion), "plan": loops.Simple(1), "listeners": []}
    result = loops.fit(
        model, torch.optim.SGD(model.parameters(), 1), batches, accumulate=4, **options
    )
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert result.last_loss == pytest.approx(expected.item())


@pytest.mark.parametrize("option", ["accumulate", "global_accumulate"])
def test_a_criterion_that_sums_gives_the_update_of_a_plain_loop(option):
    batches = [(torch.randn(size, 3), torch.randn(size, 1)) for size in (4, 4, 1)]
    model, criterion = nn.Linear(3, 1), nn.MSELoss(reduction="sum")
    plain = copy.deepcopy(model)
    losses = torch.stack([criterion(plain(inputs), targets) for inputs, targets in batches])
    losses.sum().backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    options = {"loss": loops.supervised(criterion), "plan": loops.Simple(1), option: 4}
    result = loops.fit(model, torch.optim.SGD(model.parameters(), 0.1), batches, **options)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert result.last_loss == pytest.approx(losses.mean().item())


def test_sequences_of_other_lengths_weigh_by_their_elements():
    pairs = [(torch.randn(2, length, 1), torch.randn(2, length, 1)) for length in (1, 7)]
    expected = F.mse_loss(*(torch.cat(part, 1) for part in zip(*pairs, strict=True)))
    found = loops.evaluate(nn.Identity(), pairs, loss=loops.supervised(nn.MSELoss()))
    assert found.loss == pytest.approx(expected.item())


@pytest.mark.parametrize(
    ("criterion", "batches"),
    [
        (F.binary_cross_entropy, [[0.9, 0.1], [0.6, 0.4]]),
        (F.binary_cross_entropy_with_logits, [[0.3, 0.2]]),
        (F.mse_loss, [[0.3, 0.2], [2.0, -1.0]]),
    ],
)
def test_binary_accuracy_tells_logits_from_probabilities_by_the_whole_pass(criterion, batches):
    threshold = 0.5 if criterion is F.binary_cross_entropy else 0
    pairs = [(one, (one >= threshold).float()) for one in torch.tensor(batches)]
    metrics = {"accuracy": loops.metrics.BinaryAccuracy()}
    found = loops.evaluate(nn.Identity(), pairs, loss=loops.supervised(criterion), metrics=metrics)
    assert found.metrics == {"accuracy": 1}


def test_each_batch_of_any_container_is_trained_on_though_the_loader_refills_it():
    class Holder:
        pass

    def refilled(batch, fill):
        for number in range(4):
            fill(batch, number)
            yield batch

    def seen_in(batches, read):
        seen, arguments = [], regression(loops.Simple(1), train_loader=batches, accumulate=4)

        def loss(model, batch):
            seen.append(int(read(batch)))
            return loops.Output(model.bias.sum(), 1)

        loops.fit(**arguments | {"loss": loss})
        return seen

    in_array = refilled({"x": [np.zeros(1)]}, lambda batch, n: batch["x"][0].fill(n))
    in_object = refilled(Holder(), lambda batch, n: setattr(batch, "x", n))
    assert seen_in(in_array, lambda batch: batch["x"][0][0]) == [0, 1, 2, 3]
    assert seen_in(in_object, lambda batch: batch.x) == [0, 1, 2, 3]


# Pruning


def pruned(**options):
    arguments = job(loops.Simple(2), **options)
    layer, steps = arguments["model"][5], []

    def listener(event):
        steps.append(event.step)
        return event.step == 2 and prune.l1_unstructured(layer, "weight", 0.5)

    return arguments | {"listeners": [on(events.StepEnded, listener)]}, layer, steps


def test_a_run_that_keeps_no_copy_of_its_weights_may_prune_them():
    arguments, layer, _ = pruned(validation=None)
    assert loops.fit(**arguments).finished and layer.weight_mask.mean() == 0.5


@pytest.mark.parametrize("saves", [False, True])
def test_any_other_refuses_pruning_at_the_next_step(saves, tmp_path):
    arguments, _, steps = pruned(**{"snapshots": tmp_path, "validation": None} if saves else {})
    with pytest.raises(ValueError, match=r"as pruning does: 5\.weight"):
        loops.fit(**arguments)
    assert steps == [1, 2]


# Ranks


def batches_of(rank, make):
    seen, arguments = [], regression(loops.Simple(1), train_loader=make(rank))

    def loss(model, batch):
        seen.append(int(batch[0, 0]))
        return model(batch).mean()

    try:
        loops.fit(**arguments | {"loss": loss})
    except ValueError as error:
        return str(error)
    return seen


def same_generator(rank):
    return (torch.full((1, 3), float(number)) for number in range(6))


def own_generator(rank):
    return itertools.islice(same_generator(rank), rank, None, 2)


def alike_at_first(rank):
    return (torch.full((1, 3), float(number * (1 + rank * (number > 1)))) for number in range(6))


class ShufflesAndThenDivides:
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        return (torch.full((1, 3), float(n)) for n in torch.randperm(6)[self.rank :: 2])


@pytest.mark.parametrize("make", [same_generator, own_generator, ShufflesAndThenDivides])
def test_the_ranks_see_each_batch_of_a_stream_once_whether_or_not_it_divides_itself(ranks, make):
    assert sorted(itertools.chain(*ranks(2, batches_of, make))) == list(range(6))


ROWS = torch.arange(1600.0)[:, None].expand(-1, 3)


class Synthetic(data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return ROWS[torch.randint(len(ROWS), ())]


class SyntheticStream(data.IterableDataset):
    def __iter__(self):
        return (Synthetic()[index] for index in range(8))


class Episodes:
    def __iter__(self):
        return iter(torch.randint(len(ROWS), (8,)).tolist())


def loaders_of(rank):
    own, rows = range(rank, 16, 2), ROWS[:16]
    split = data.random_split(rows, [12, 4])[0]
    return {
        "subset": DataLoader(data.Subset(rows, own)),
        "subset sampler": DataLoader(rows, sampler=data.SubsetRandomSampler(own)),
        "odd length": DataLoader(rows[:15][rank::2]),
        "same start": DataLoader(rows[[0, 0, *own[2:]]], 2),
        "synthetic": DataLoader(Synthetic()),
        "synthetic stream": DataLoader(SyntheticStream()),
        "replacement": DataLoader(ROWS, sampler=data.RandomSampler(ROWS, True, 8)),
        "episodes": DataLoader(ROWS, sampler=Episodes()),
        "shuffled": DataLoader(rows, shuffle=True),
        "unseeded split": DataLoader(data.Subset(split, range(rank, 12, 2))),
        "other batch size": DataLoader(rows, 1 + rank),
    }


def samples_of_each(rank):
    torch.distributed.is_initialized() or torch.distributed.init_process_group("gloo")
    torch.manual_seed(100 + rank)
    found = {}
    for name, plain in loaders_of(rank).items():
        try:
            found[name] = [int(row[0]) for batch in loops.ResumableLoader(plain) for row in batch]
        except ValueError as error:
            found[name] = str(error)
    return found, batches_of(rank, lambda rank: loaders_of(rank)["odd length"])


def test_data_that_is_one_ranks_is_left_whole_and_an_unseeded_split_is_refused(ranks):
    (first, trained), (second, _) = ranks(2, samples_of_each)
    for name in ("subset", "subset sampler"):
        assert (sorted(first[name]), sorted(second[name])) == (
            [*range(0, 16, 2)],
            [*range(1, 16, 2)],
        )
    assert trained == first["odd length"] == [*range(0, 15, 2)]
    assert second["odd length"] == [*range(1, 15, 2)]
    assert second["same start"] == [0, 0, *range(5, 16, 2)]
    for name in ("synthetic", "synthetic stream", "replacement", "episodes"):
        assert len(first[name]) == len(second[name]) == 8 and first[name][0] != second[name][0]
    assert sorted(first["shuffled"] + second["shuffled"]) == [*range(16)]
    for name in ("unseeded split", "other batch size"):
        assert "differs between the ranks" in first[name] == second[name]


def test_a_stream_that_only_begins_alike_on_the_ranks_is_refused(ranks):
    assert all("share=False" in found for found in ranks(2, batches_of, alike_at_first))


def with_empty_batches(rank, size, kind):
    from torch.distributed.fsdp import fully_shard

    arguments = regression(loops.Simple(1), sizes=[4] * 4, accumulate=2 // size)
    arguments["train_loader"][1][1].fill_(torch.nan)

    def loss(model, batch):
        errors, mask = (model(batch[0]) - batch[1].nan_to_num()).square(), ~batch[1].isnan()
        if kind == "constant" and not mask.any():
            return loops.Output(torch.zeros(()), 0)
        return loops.Output((errors * mask).sum() / mask.sum(), mask.sum())

    if kind == "sharded" and size > 1:
        fully_shard(arguments["model"])
        arguments["optimizer"] = torch.optim.SGD(arguments["model"].parameters(), 0.1, 0.9)
    loops.fit(**arguments | {"loss": loss})
    weight = arguments["model"].weight
    return (weight.full_tensor() if hasattr(weight, "full_tensor") else weight).tolist()


@pytest.mark.parametrize("kind", ["replicated", "sharded", "constant"])
def test_a_batch_of_weight_0_counts_on_two_ranks_as_on_one(ranks, kind):
    for found in ranks(2, with_empty_batches, 2, kind):
        torch.testing.assert_close(found, with_empty_batches(0, 1, kind), atol=1e-6, rtol=0)


# Curricula


class Scaled:
    factor = 1.0

    def __call__(self, row):
        return row * self.factor


class Lessons(data.Dataset):
    def __init__(self):
        self.rows, self.transform = list(range(16)), Scaled()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.transform(torch.full((3,), self.rows[index] / 20)), torch.ones(1)


CURRICULA = {
    "rows": lambda loader, epoch: setattr(loader.dataset, "rows", range(16 + 4 * epoch)),
    "batch size": lambda loader, epoch: setattr(loader.batch_sampler, "batch_size", 4 - epoch),
    "transform": lambda loader, epoch: setattr(
        loader.dataset.transform, "factor", loader.dataset.transform.factor / 2
    ),
}


def with_curriculum(change, directory=None, fails_at=None):
    loader = DataLoader(Lessons(), 4)

    def listener(event):
        if isinstance(event, events.EpochStarted):
            change(loader, event.epoch)
        if isinstance(event, events.StepEnded) and event.step == fails_at:
            raise OSError

    torch.manual_seed(0)
    model, snapshots = nn.Linear(3, 1), directory and loops.Snapshots(directory, every_steps=3)
    options = {
        "loss": loops.supervised(F.mse_loss),
        "listeners": [listener],
        "snapshots": snapshots,
    }
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return model, loops.fit(model, optimizer, loader, plan=loops.Simple(3), **options)


@pytest.mark.parametrize("kind", CURRICULA)
def test_what_a_listener_sets_in_the_data_holds_after_a_resume_in_mid_epoch(kind, tmp_path):
    torch.manual_seed(0)
    plain, loader = nn.Linear(3, 1), DataLoader(Lessons(), 4)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for epoch in range(3):
        CURRICULA[kind](loader, epoch)
        for inputs, targets in loader:
            optimizer.zero_grad()
            F.mse_loss(plain(inputs), targets).backward()
            optimizer.step()
    with pytest.raises(OSError):
        with_curriculum(CURRICULA[kind], tmp_path, fails_at=8)
    model, result = with_curriculum(CURRICULA[kind], tmp_path)
    assert result.resumed_from and result.resume_verified
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_dataset_that_has_grown_in_place_comes_back_as_large(tmp_path):
    def grow(loader, epoch):
        loader.dataset.rows.extend(range(4 * epoch))

    with pytest.raises(OSError):
        with_curriculum(grow, tmp_path, fails_at=8)
    resumed, unbroken = with_curriculum(grow, tmp_path)[0], with_curriculum(grow)[0]
    assert torch.equal(resumed.weight, unbroken.weight)
