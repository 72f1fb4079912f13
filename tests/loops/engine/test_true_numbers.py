"""What a run reports is what its returned weights and its steps' own values give."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import loops
from loops import events, gradients, listeners, metrics, schedules
from tests.loops.runs import bits, interrupt, job, learning_rates, on, regression, scripted


def mae(predictions, targets):
    return (predictions - targets).abs().mean()


def validated(plan, **options):
    arguments = regression(plan, metrics={"mae": mae}, **options)
    return arguments | {"validation": arguments["train_loader"][2:]}


@pytest.mark.parametrize(
    ("plan", "which"),
    [
        (loops.Simple(6), "best"),
        (loops.Simple(6, schedules.constant(4), ema=0.7, ema_warmup=False), "ema"),
        (loops.Simple(6, restore_best=False), "last"),
        (loops.Simple(5, validate_every=2, restore_best=False), "last"),
        (loops.SimpleThenSWA(loops.Simple(2), loops.SWA(3)), "average"),
    ],
)
def test_the_result_and_the_last_line_have_the_score_of_the_returned_weights(
    plan, which, tmp_path, capsys
):
    name = "best" if which == "ema" else which
    for _ in ("the run", "the same script again"):
        arguments = validated(plan, snapshots=tmp_path, listeners=[listeners.LogLines()])
        result = loops.fit(**arguments)
        ((inputs, targets),) = arguments["validation"]
        outputs = arguments["model"](inputs).detach()
        loss, error = F.mse_loss(outputs, targets).item(), mae(outputs, targets).item()
        assert (result.weights, result.validation_loss) == (name, pytest.approx(loss))
        (row,) = loops.read_runs(tmp_path)
        assert (row["weights"], row["validation_loss"]) == (name, pytest.approx(loss))
        assert bits(loops.read_weights(tmp_path, name)) == bits({**arguments["model"].state_dict()})
        assert result.validation_metrics == {"mae": pytest.approx(error)}
        last = capsys.readouterr().err.splitlines()[-1]
        assert last.endswith(f"val loss {loss:.4f}  val mae {error:.4f}")
        assert {"ema": "the EMA of step", "average": "averaged"}.get(which, which) in last


def test_swa_is_validated_with_its_new_batch_norm_statistics(tmp_path):
    arguments = job("swa") | {"snapshots": tmp_path}
    arguments["validation"] = list(arguments["validation"])
    result = loops.fit(**arguments)
    model, batches = arguments["model"].eval(), arguments["validation"]
    total = sum(F.cross_entropy(model(x), y, reduction="sum").item() for x, y in batches)
    assert result.validation_loss == pytest.approx(total / 7)
    assert bits(loops.read_weights(tmp_path, result.weights)) == bits({**model.state_dict()})


def test_weights_that_have_moved_since_their_validation_have_no_score(tmp_path):
    plan = loops.Simple(3, restore_best=False, eligible=())
    stop = loops.StopCriteria(max_steps=4, restart_counting=True)
    result = loops.fit(**validated(plan, snapshots=tmp_path, stop=stop))
    for row in (vars(result), *loops.read_runs(tmp_path)):
        assert (row["weights"], row["weights_step"], row["validation_loss"]) == ("last", 4, None)
        assert row["last_validation_loss"] == result.history[0].validation_loss


def test_a_branch_says_that_it_ends_on_its_parents_weights(tmp_path, capsys):
    def train(name, losses, **options):
        snapshots = loops.Snapshots(tmp_path / name, every_steps=3, keep_last=0, **options)
        arguments = regression(loops.Simple(3), snapshots=snapshots, **scripted(losses))
        return loops.fit(**arguments | {"listeners": [listeners.LogLines()]})

    train("a", [1, 2, 3])
    assert train("b", [4, 5], start_from=f"{tmp_path}/a@6").weights_step == 3
    assert "best weights, of step 3, inherited from a@6" in capsys.readouterr().err


def with_bad_gradients(is_bad, steps):
    arguments, calls = regression(loops.Simple(steps=steps), non_finite="skip"), iter(range(999))

    def loss(model, batch):
        output = model(batch[0])
        return output.square().mean() + (
            (output * 0).abs().sqrt().mean() if is_bad(next(calls)) else 0
        )

    return arguments | {"loss": loss, "listeners": [listeners.LogLines(every_steps=steps)]}


def test_skipped_steps_are_counted_and_shown_and_a_long_streak_has_diverged(capsys):
    assert loops.fit(**with_bad_gradients(lambda call: call % 100, 201)).skipped_steps == 198
    assert all("skipped 198" in line for line in capsys.readouterr().err.splitlines()[-3:])
    with pytest.raises(loops.Diverged, match=r"Steps 6 to 105 were all skipped.*gradients were"):
        loops.fit(**with_bad_gradients(lambda call: call >= 5, 150))


@pytest.mark.parametrize("warmup", [None, False])
def test_the_ema_warms_up_and_a_resume_keeps_what_the_run_began_with(warmup, tmp_path):
    weights, seen = [], {}

    def arguments(warmup):
        plan = loops.Simple(10, ema=0.7, ema_warmup=warmup)
        made = validated(plan, snapshots=loops.Snapshots(tmp_path, keep_weights_every=30))
        made["listeners"] = [
            on(events.StepEnded, lambda _: weights.append(made["model"].weight.detach().clone())),
            on(
                events.ValidationEnded,
                lambda e: seen.update({e.weights: bits(made["model"].weight)}),
            ),
        ]
        return made

    interrupt(arguments(warmup), 4)
    loops.fit(**arguments(None))
    average = weights[0]
    for earlier, weight in enumerate(weights[1:], 1):  # As diffusers' EMAModel has it.
        decay = 0.7 if warmup is False else min(0.7, (1 + earlier) / (10 + earlier))
        average = decay * average + (1 - decay) * weight
    stored = loops.read_weights(tmp_path, "ema")["weight"]
    torch.testing.assert_close(stored, average)
    assert seen == {"model": bits(weights[-1]), "ema": bits(stored)}
    (kept,) = (tmp_path / "weights").iterdir()
    assert bits(loops.read_weights(kept, "ema")["weight"]) == bits(stored)


@pytest.mark.parametrize("clip", [gradients.ClipGlobalNorm(1.0), gradients.ClipValue(-1, 1)])
def test_the_logged_norm_is_that_before_clipping(clip):
    model, values = torch.nn.Linear(2, 1, bias=False), {}
    loops.fit(
        model,
        torch.optim.SGD(model.parameters(), 0.1),
        [torch.tensor([[300.0, 400.0]])],
        loss=lambda model, batch: model(batch).sum(),
        plan=loops.Simple(1),
        gradients=[clip],
        listeners=[listeners.Scalars(lambda row, step: values.update(row))],
    )
    assert values["gradient_norm"] == 500


def test_a_plan_in_steps_counts_the_epochs_that_it_takes():
    plan = loops.SimpleThenSWA(loops.Simple(steps=5), loops.SWA(steps=3, average_every_steps=1))
    totals = []
    heard = on(events.RunStarted, lambda event: totals.append(event.total_epochs))
    assert [loops.fit(**regression(plan, listeners=[heard])).epochs] == totals == [4]


@pytest.mark.parametrize("options", [{}, {"global_accumulate": 1}], ids=["plain", "in order"])
def test_each_point_has_the_means_since_the_last_and_each_epoch_its_own(options, tmp_path):
    torch.manual_seed(0)
    model, losses, batches = torch.nn.Embedding(8, 8), [], [torch.arange(8)[None]] * 10
    result = loops.fit(
        model,
        torch.optim.SGD(model.parameters(), 1.0),
        batches,
        loss=loops.causal_lm(),
        plan=loops.Simple(2, validate_every_steps=4),
        validation=batches[:1],
        metrics={"ppl": metrics.Perplexity()},
        snapshots=tmp_path,
        listeners=[on(events.StepEnded, lambda event: losses.append(event.loss))],
        **options,
    )
    rows, ends = loops.read_history(tmp_path), [0, 4, 8, 10, 12, 16, 20]
    means = [sum(losses[a:b]) / (b - a) for a, b in itertools.pairwise(ends)]
    assert [row["training_loss"] for row in rows] == pytest.approx(means)
    assert [row["training_ppl"] for row in rows] == pytest.approx(list(map(math.exp, means)))
    epochs = [sum(losses[:10]) / 10, sum(losses[10:]) / 10]
    assert [row.training_loss for row in result.history] == pytest.approx(epochs)


@pytest.mark.filterwarnings("ignore:Resuming with changed settings")
def test_a_cooldown_that_branches_off_equals_a_run_planned_that_long(tmp_path):
    def arguments(steps, **options):
        plan = loops.Simple(steps=steps, schedule=schedules.warmup_stable_decay(2, 4, floor=0.2))
        return regression(plan, lr=0.1, **options)

    factors = [0, 0.5, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4]
    assert learning_rates(planned := arguments(10)) == pytest.approx([0.1 * f for f in factors])
    loops.fit(
        **arguments(20, snapshots=loops.Snapshots(tmp_path / "a", every_steps=6, keep_last=0))
    )
    branch = arguments(10, snapshots=loops.Snapshots(tmp_path / "b", start_from=f"{tmp_path}/a@6"))
    loops.fit(**branch)
    assert bits(branch["model"].state_dict()) == bits(planned["model"].state_dict())
