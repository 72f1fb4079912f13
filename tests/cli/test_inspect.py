import math
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import tensorstore_fmt as tsf
from tests.foreign.trees import random_tensor


def test_a_run_shows_its_phase_position_best_loss_and_curve(cli, finished_run):
    directory, result = finished_run
    shown, best = cli("inspect", directory), result.state.simple.min_validation_loss
    assert shown.status == 0
    for part in (
        "SimpleThenSWALoopState, finished",
        "swa, 2 models averaged",
        "6 epochs, 18 steps",
        f"best loss {best:.4g} in epoch {result.state.simple.min_validation_loss_model[0] + 1}",
        "training █",
        "extras/vocabulary: 2 ids",
        "0.weight float32 [16, 8] 512 bytes",
        "width 16",
    ):
        assert part in shown.words
    report = cli("inspect", directory, "--json").json
    assert (report["loop"]["step"], report["loop"]["best_loss"]) == (18, best)
    losses = [row["training_loss"] for row in report["loop"]["learning_curve"]]
    assert losses == [row[1] for row in result.learning_curve]
    assert report["steps"][-1] == 18 and report["references"]


def test_a_damaged_newest_snapshot_is_passed_over_with_a_note_and_left_in_place(cli, finished_run):
    shutil.copytree(finished_run[0], "run")
    newest = tsf.Checkpoints("run", readonly=True).path()
    newest.write_bytes(newest.read_bytes()[:-1])
    shown = cli("inspect", "run", "--json")
    assert shown.status == 0 and "cut short" in shown.err
    assert not shown.json["path"].endswith(newest.name) and newest.exists()


def test_repeated_layers_share_a_line_and_long_lists_are_folded(cli):
    layers = {f"h.{n}.weight": np.zeros((2, 3), np.float32) for n in range(12)}
    others = {"x" * n: np.zeros(1) for n in range(1, 101)}
    tsf.save({"layers": layers, "others": others}, "a.tsf")
    shown = cli("inspect", "a.tsf")
    assert "h.{0..11}.weight float32 [2, 3] 12 x 24 bytes" in shown.words
    assert "… 77 more" in shown.words and len(shown.out.splitlines()) < 40
    listed = cli("inspect", "a.tsf", "--tensors").out
    assert listed.count("float") == 112 and "layers/h.11.weight" in listed


@pytest.mark.parametrize(
    ("patterns", "names"),
    [(["bias"], ["m/a.bias", "m/b.bias"]), (["m/a.*", "step"], ["m/a.weight", "m/a.bias", "step"])],
)
def test_a_filter_takes_parts_of_names_and_globs(cli, patterns, names):
    model = {name: np.zeros(1) for name in ("a.weight", "a.bias", "b.bias")}
    tsf.save({"m": model, "step": np.zeros(())}, "a.tsf")
    report = cli("inspect", "a.tsf", "--json", *(f"--filter={p}" for p in patterns)).json
    assert [entry["name"] for entry in report["tensors"]] == names


def test_other_formats_give_the_same_tensors_and_statistics(cli):
    tensors = {"a": torch.arange(6.0).reshape(2, 3), "b": torch.tensor([1, 2])}
    tsf.save(tensors, "tsf")
    save_file(tensors, "safetensors")
    torch.save(tensors, "torch")
    with open("npz", "wb") as file:
        np.savez(file, **tensors)
    expected = cli("inspect", "tsf", "--stats", "--json").json["tensors"]
    assert expected[0]["stats"]["mean"] == 2.5
    for name in ("safetensors", "torch", "npz"):
        report = cli("inspect", name, "--stats", "--json").json
        assert (report["format"], report["tensors"]) == (name, expected)


def test_statistics_of_every_real_dtype_agree_with_torch(cli):
    kinds = [t.name for t in tsf.ScalarType if "complex" not in t.name and "float4" not in t.name]
    tensors = {name: random_tensor(getattr(torch, name), (70_000,)) for name in kinds}
    tensors["float64"] = torch.randn(70_000, dtype=torch.float64)
    tsf.save(tensors, "a.tsf", compress=True)
    for entry in cli("inspect", "a.tsf", "--stats", "--json").json["tensors"]:
        values = tensors[entry["name"]].double()
        finite = values[values.isfinite()]
        expected = [finite.min(), finite.max(), finite.mean(), finite.norm()]
        expected += [values.isnan().sum(), values.isinf().sum()]
        assert list(entry["stats"].values()) == pytest.approx(list(map(float, expected)), rel=1e-6)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_statistics_at_the_edges(cli):
    tree = {
        "huge": torch.tensor([1e308, 1e308], dtype=torch.float64),
        "exact": torch.tensor([2**62 + 1]),
        "nothing finite": torch.tensor([math.nan, -math.inf]),
        "empty": torch.empty(0),
        "complex": torch.tensor([3 + 4j]).to(torch.complex32),
        "pairs": torch.tensor([0xF1], dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "sparse": (3 * torch.eye(2)).to_sparse(),
    }
    tsf.save(tree, "a.tsf")
    found = {
        e["name"]: e["stats"] for e in cli("inspect", "a.tsf", "--stats", "--json").json["tensors"]
    }
    assert (found["huge"]["mean"], found["huge"]["norm"]) == pytest.approx((1e308, 2**0.5 * 1e308))
    assert found["exact"]["max"] == 2**62 + 1
    assert list(found["nothing finite"].values()) == [None, None, None, 0, 1, 1]
    assert found["empty"]["min"] is None
    assert (found["complex"]["max"], found["sparse"]["min"]) == (5, 3)
    assert (found["pairs"]["min"], found["pairs"]["max"]) == (-6, 0.5)
    assert "NaN or inf in 1 tensor: nothing finite" in cli("inspect", "a.tsf", "--stats").out


def test_tied_tensors_count_once(cli):
    shared = np.zeros(100, np.uint8)
    tsf.save({"a": shared, "b": shared}, "a.tsf")
    report = cli("inspect", "a.tsf", "--json").json
    assert (report["tensor_count"], report["tensor_bytes"]) == (1, 100)
    assert [entry["tied_to"] for entry in report["tensors"]] == [None, "a"]


@pytest.mark.parametrize(
    "tree",
    [
        np.zeros(2),
        None,
        {},
        {
            (1, b"\xff"): {None: 10**5000},
            10**5000: [np.float32(1), torch.float16, {1.5}, np.ones(1)],
        },
        {"²": np.ones(1), "a.٣": np.ones(1), "a.03": np.ones(1), "a.3": np.ones(1)},
    ],
    ids=["array", "none", "empty", "odd values", "odd digits"],
)
@pytest.mark.parametrize("flags", [[], ["--json"], ["--stats"]])
def test_any_tree_can_be_shown(cli, tree, flags):
    tsf.save(tree, "a.tsf", metadata={10**5000: math.nan, "b": {b"x", (10**5000,)}})
    shown = cli("inspect", "a.tsf", *flags)
    assert (shown.status, shown.err) == (0, "")
    assert shown.json["format"] == "tsf" if "--json" in flags else "tsf 1.0" in shown.out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 3}, "version 3"),
        ({"phases": []}, "no phase"),
        ({"phases": [{"kind": "simple", "epoch": 1, "curve": [3]}]}, "not a dict"),
        ({"step": "many"}, "'step'"),
    ],
)
def test_a_loop_record_that_cannot_be_read_is_named(cli, change, cause):
    loop = {"kind": "SimpleLoopState", "version": 1, "phases": [{"kind": "simple", "epoch": 0}]}
    tsf.save({"loop": {**loop, **change}, "model": {}}, "a.tsf")
    shown = cli("inspect", "a.tsf")
    assert shown.status == 1 and cause in shown.err


def test_a_notebook_shows_an_open_file_and_a_result_as_inspect_does(cli, finished_run):
    def shown(value):
        value._repr_pretty_(SimpleNamespace(text=(texts := []).append), False)
        return texts[0].splitlines()

    directory, result = finished_run
    lines = cli("inspect", directory).out.splitlines()
    with tsf.open(directory) as file:
        assert shown(file) == [lines[0], *lines[lines.index("") :]]
    assert "closed" in shown(file)[0]
    assert set(shown(result)) < set(lines)
    assert f"score       loss {result.validation_loss:.4g}" in shown(result)
