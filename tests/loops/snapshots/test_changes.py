"""A change between two starts is applied with a notice or refused with its cause."""

import argparse
import pathlib

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, random_split

import loops
import tensorstore_fmt as tsf
from loops import gradients, schedules
from tests.loops.runs import (
    PLANS,
    Augmented,
    bits,
    interrupt,
    job,
    learning_rates,
    network,
    outcome,
    regression,
)


def vocabulary(segment):
    return {"words": tsf.ByteSegmentEncoding([(b"a", 0), (segment, 1)], 2, ord("?"))}


def base(directory, **changes):
    return job(
        **{"config": {"width": 4}, "extras": vocabulary(b"b"), "snapshots": directory, **changes}
    )


@pytest.mark.parametrize(
    ("changes", "cause", "permit"),
    [
        ({"config": {"width": 8}}, r"config\['width'\] was 4 and is 8", "config"),
        (
            {"model": lambda: network(0.5)},
            r"module 3 was Dropout\(p=0.2.* is Dropout\(p=0.5",
            "model",
        ),
        ({"samples": 15}, "training data's length was 14 and is 15", "data"),
        ({"validation": None}, "validation data's length was 7 and is absent", "data"),
        ({"seed": 1}, r"seed was \d+ and is 1", "seed"),
        ({"extras": vocabulary(b"c")}, r"extras\['words'\] was a vocabulary", "vocabulary"),
    ],
)
def test_other_settings_are_refused_until_the_change_is_allowed(changes, cause, permit, tmp_path):
    interrupt(base(tmp_path), step=5)
    arguments = base(tmp_path, **changes)
    before = bits(arguments["model"].state_dict())
    with pytest.raises(loops.SettingsChanged, match=f"{cause}.*allow_changes=\\['{permit}'\\]"):
        loops.fit(**arguments)
    assert bits(arguments["model"].state_dict()) == before
    with pytest.warns(loops.Notice) as notices:
        assert loops.fit(
            **base(loops.Snapshots(tmp_path, allow_changes=[permit]), **changes)
        ).finished
    assert any("Resuming with changed settings" in str(notice.message) for notice in notices)


def test_a_split_that_was_not_seeded_is_caught(tmp_path):
    def arguments(seed):
        part, _ = random_split(Augmented(20), [14, 6], torch.Generator().manual_seed(seed))
        return job(train_loader=DataLoader(part, 4), snapshots=tmp_path)

    interrupt(arguments(1), step=2)
    with pytest.raises(loops.SettingsChanged, match=r"split was .* unless the script seeds it"):
        loops.fit(**arguments(2))


APPLIED = [
    ({"lr": 0.01}, "optimizer lr was 0.05 and is 0.01"),
    ({"accumulate": 2}, "accumulate was 1 and is 2"),
    ({"precision": "bfloat16"}, "precision was torch.float32 and is torch.bfloat16"),
    ({"gradients": [gradients.ClipNorm(0.01)]}, r"gradients was \[\] and is \[ClipNorm"),
    ({"train_loader": DataLoader(Augmented(14), 3, shuffle=True)}, "batch size was 4 and is 3"),
    ({"plan": loops.Simple(3, schedules.decrement(1, 0.9))}, "schedule was decrement"),
]


@pytest.mark.parametrize(("changes", "notice"), APPLIED)
def test_a_training_setting_is_applied_unless_the_training_is_over(changes, notice, tmp_path):
    interrupt(job(snapshots=tmp_path), step=5)
    with pytest.warns(loops.Notice) as notices:
        changed = outcome(job(snapshots=tmp_path, **changes))
    assert pytest.RaisesExc(match=notice).matches(notices[-1].message)
    assert changed != outcome(job())
    with pytest.raises(loops.SettingsChanged, match="would have no effect"):
        loops.fit(**job(snapshots=tmp_path))


@pytest.mark.parametrize(
    "schedule",
    [
        schedules.decrement(1, 0.5),
        schedules.warmup_cosine(2),
        schedules.by_step(
            lambda optimizer, total: lr_scheduler.CosineAnnealingLR(optimizer, total)
        ),
        schedules.by_epoch(
            lambda optimizer, total: lr_scheduler.LinearLR(optimizer, 1, 0.1, total)
        ),
    ],
)
def test_a_new_rate_and_length_give_the_rates_of_a_run_planned_so(schedule, tmp_path):
    interrupt(regression(loops.Simple(3, schedule), snapshots=tmp_path), step=4)
    longer = loops.Simple(5, schedule)
    with pytest.warns(loops.Notice, match="lr was 0.1 and is 0.02.*epochs was 3 and is 5"):
        found = learning_rates(regression(longer, lr=0.02, snapshots=tmp_path))
    assert found == learning_rates(regression(longer, lr=0.02))[4:]


def test_a_changed_number_inside_a_schedules_function_is_noticed(tmp_path):
    plan = loops.Simple(2, schedules.from_epoch(lambda epoch: 0.9**epoch))
    loops.fit(**regression(plan, snapshots=tmp_path))
    plan = loops.Simple(2, schedules.from_epoch(lambda epoch: 0.8**epoch))
    with pytest.raises(loops.SettingsChanged, match=r"0\.9.*0\.8"):
        loops.fit(**regression(plan, snapshots=tmp_path))


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        (PLANS["swa"], r"has run the phases \['simple', 'swa'\]"),
        (loops.SimpleThenSWA(loops.Simple(3), loops.SWA(2)), "That phase is over"),
        (loops.SimpleThenSWA(PLANS["simple_then_swa"].simple, loops.SWA(1)), "has begun 2 epochs"),
    ],
)
@pytest.mark.filterwarnings("ignore:The SWA phase will average a single")
def test_a_plan_that_contradicts_what_was_done_is_refused(plan, cause, tmp_path):
    interrupt(job("simple_then_swa", snapshots=tmp_path), step=14)
    with pytest.raises(loops.SettingsChanged, match=cause):
        loops.fit(**job(plan, snapshots=tmp_path))


def test_another_thread_count_or_library_version_is_said_to_end_exactness(tmp_path, monkeypatch):
    interrupt(job(snapshots=tmp_path), step=2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 99)
    monkeypatch.setattr(torch, "__version__", "9.9")
    with pytest.warns(
        loops.Notice, match=r"no longer bit-exact.*is 9\.9.*threads was \d+ and is 99"
    ):
        loops.fit(**job(snapshots=tmp_path))


@pytest.mark.parametrize(("shown", "resumes"), [("p=0.5, new=(1, 2)", True), ("p=0.9", False)])
def test_another_torch_may_print_other_options_of_a_module_but_not_other_values(
    tmp_path, monkeypatch, shown, resumes
):
    monkeypatch.setattr(torch.nn.Linear, "extra_repr", lambda self: "p=0.5, old=True")
    interrupt(job(snapshots=tmp_path), step=2)
    monkeypatch.setattr(torch.nn.Linear, "extra_repr", lambda self: shown)
    monkeypatch.setattr(torch, "__version__", "9.9")
    with pytest.warns(loops.Notice) if resumes else pytest.raises(loops.SettingsChanged):
        loops.fit(**job(snapshots=tmp_path))


@pytest.mark.filterwarnings("error::loops.Notice")
def test_optimizer_state_follows_names_when_parameters_are_reordered_and_regrouped(tmp_path):
    interrupt(job(snapshots=tmp_path), step=5)
    arguments = job(snapshots=tmp_path)
    backwards = list(arguments["model"].parameters())[::-1]
    groups = [{"params": backwards[::2]}, {"params": backwards[1::2]}]
    found = loops.fit(**arguments | {"optimizer": torch.optim.AdamW(groups, lr=0.05)}).state
    expected = loops.fit(**job()).state
    assert bits([found.model, found.optimizer["state"]]) == bits(
        [expected.model, expected.optimizer["state"]]
    )


class MasterWeights(torch.optim.Optimizer):
    """Keeps float32 state for bfloat16 parameters, and a running value among its options."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "calls": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] += 1
            for parameter in group["params"]:
                state = self.state[parameter]
                state.setdefault("master", parameter.float()).sub_(parameter.grad * group["lr"])
                state.update(codes=torch.tensor([1, 2], dtype=torch.uint8), kind="plain")
                parameter.copy_(state["master"])


def test_optimizer_state_keeps_its_own_dtype_and_running_values(tmp_path):
    def arguments(lr=0.001, **options):
        made = regression(loops.Simple(2), **options)
        made["loss"] = lambda model, batch: model(batch[0].bfloat16()).square().mean()
        return made | {"optimizer": MasterWeights(made["model"].bfloat16().parameters(), lr)}

    for name in "ab":
        interrupt(arguments(snapshots=tmp_path / name), step=4)
    assert outcome(arguments(snapshots=tmp_path / "a")) == outcome(arguments())
    with pytest.warns(loops.Notice, match="lr was"):
        state = loops.fit(**arguments(0.002, snapshots=tmp_path / "b")).state
    assert state.optimizer["param_groups"][0] == {
        "lr": 0.002,
        "calls": 6,
        "params": ["weight", "bias"],
    }


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda model: torch.optim.Adam(model.parameters()), "optimizer was SGD and is Adam"),
        (lambda model: torch.optim.SGD([model.weight]), "parameter bias in optimizer was present"),
    ],
)
def test_an_optimizer_that_does_not_fit_is_named(make, cause, tmp_path):
    interrupt(regression(loops.Simple(2), snapshots=tmp_path), step=2)
    arguments = regression(loops.Simple(2), snapshots=tmp_path)
    with pytest.raises(loops.SettingsChanged, match=cause):
        loops.fit(**arguments | {"optimizer": make(arguments["model"])})


def test_a_tensor_of_another_shape_is_named(tmp_path):
    def model(size):
        layers = network()
        layers.extra = nn.Parameter(torch.zeros(size))
        return layers

    interrupt(job(model=lambda: model(2), snapshots=tmp_path), step=2)
    with pytest.raises(tsf.Mismatch, match="extra"):
        loops.fit(**job(model=lambda: model(3), snapshots=tmp_path))


@pytest.mark.filterwarnings("error::loops.Notice")
def test_parsed_arguments_serve_as_config(tmp_path):
    config = argparse.Namespace(out=pathlib.Path("a/b"), tags={"x", "y"}, limit=float("nan"))
    for _ in range(2):
        loops.fit(**regression(loops.Simple(1), config=config, snapshots=tmp_path))
    assert tsf.Checkpoints(tmp_path).load()["config"]["out"] == str(config.out)
