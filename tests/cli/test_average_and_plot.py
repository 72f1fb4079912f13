"""`tsf average`, `--base`, and plots of several runs."""

from pathlib import Path

import pytest
import safetensors.torch
import torch

import loops
import tensorstore_fmt as tsf
from tensorstore_fmt.cli import plotting
from tests.loops.engine.test_logs import logged
from tests.loops.runs import job


@pytest.mark.parametrize("decay", [1, 0.5])
def test_the_average_of_a_runs_last_steps_is_the_one_computed_directly(cli, decay):
    loops.fit(**job(snapshots=loops.Snapshots("run", keep_last=1, keep_weights_every=2)))
    assert cli("average", "run", "--last", 4, "--decay", decay, "-o", "mean.tsf").status == 0
    steps = [loops.read_weights(f"run@{step}", "last") for step in (6, 8, 10, 12)]
    factors = [decay**3, decay**2, decay, 1]
    for name, found in tsf.load("mean.tsf").items():
        total = sum(one[name].double() * factor for one, factor in zip(steps, factors, strict=True))
        expected = (total / sum(factors)).float() if found.is_floating_point() else steps[-1][name]
        assert torch.equal(found, expected)
    assert cli("convert", "mean.tsf", "model/").status == 0
    job()["model"].load_state_dict(safetensors.torch.load_file("model/model.safetensors"))
    assert "only 6 steps" in cli("average", "run", "--last", 7, "-o", "more.tsf").err


def test_an_average_of_bfloat16_is_summed_in_high_precision_and_keeps_ties(cli):
    values = [torch.randn(600_000).bfloat16() for _ in range(5)]
    for number, value in enumerate(values):
        torch.save({"a": value, "tied": value}, f"{number}.pt")
    assert cli("average", *(f"{n}.pt" for n in range(5)), "-o", "mean.tsf").status == 0
    mean = tsf.load("mean.tsf")
    assert torch.equal(mean["a"], (sum(value.double() for value in values) / 5).bfloat16())
    assert mean["a"].data_ptr() == mean["tied"].data_ptr()


def test_checkpoints_that_differ_in_form_are_not_averaged(cli):
    tsf.save({"a": torch.ones(2), "b": torch.ones(1)}, "one.tsf")
    tsf.save({"a": torch.ones(3)}, "two.tsf")
    done = cli("average", "one.tsf", "two.tsf", "-o", "mean.tsf")
    assert "a is float32[2] and float32[3]" in " ".join(done.err.split()) and done.status == 1
    assert cli("average", "one.tsf", "-o", "mean.tsf").status == 2
    assert cli("average", "one.tsf", "one.tsf", "--decay", 0, "-o", "mean.tsf").status == 2
    assert not Path("mean.tsf").exists()


def test_pack_stores_differences_and_each_command_takes_their_base(cli):
    tsf.save({"w": (weights := torch.randn(50_000))}, "base.tsf")
    tsf.save({"w": weights.index_fill(0, torch.arange(9), 1)}, "tuned.tsf")
    Path("far").mkdir()
    assert cli("pack", "tuned.tsf", "far/small.tsf", "--base", "base.tsf").status == 0
    assert Path("far/small.tsf").stat().st_size < 1000
    assert cli("inspect", "far/small.tsf", "--json").json["base"] == "base.tsf"
    for command in (["verify"], ["diff", "tuned.tsf"], ["inspect", "--stats"], ["convert", "a.pt"]):
        arguments = command[0], "far/small.tsf", *command[1:]
        assert cli(*arguments).status == 1
        assert cli(*arguments, "--base", "base.tsf").status == 0


def test_a_branch_is_drawn_from_where_it_left_its_parent(cli):
    loops.fit(**logged(loops.Simple(4), snapshots=loops.Snapshots("_a$", every_steps=6)))
    with pytest.warns(loops.Notice):
        branch = loops.Snapshots("b", start_from="_a$@6")
        loops.fit(**logged(loops.Simple(4), lr=0.01, snapshots=branch))
    assert cli("plot", "_a$", "b", "--value", "size", "-o", "both.png").status == 0
    losses, sizes, _ = plotting.draw([plotting._read(run) for run in ("_a$", "b")], ["size"]).axes
    lines = {line.get_gid(): line.get_xydata().tolist() for line in losses.lines}
    parent, child = lines["_a$, training"], lines["b, training"]
    assert child[0] == parent[1] and [x for x, _ in child] == [6, 9, 12] and child[1] != parent[2]
    assert [text.get_text() for text in losses.figure.legends[0].get_texts()][:2] == ["_a$", "b"]
    assert list(sizes.lines[0].get_ydata()) == [3.6] * 4
    assert "There is: loss, size" in cli("plot", "b", "--value", "sise").err
