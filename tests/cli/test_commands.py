import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import loops
import tensorstore_fmt as tsf
from tensorstore_fmt.cli import plotting, verifying
from tensorstore_fmt.format.loop_record import read_loop
from tests.foreign.trees import assert_same_bits
from tests.vocabulary.peers import SEEN


def flip(path, offset):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 1
    Path(path).write_bytes(data)


def test_verify_reports_each_file_and_names_the_damaged_tensor(cli):
    for name in ("good.tsf", "bad.tsf"):
        tsf.save({"fc.weight": np.ones(4)}, name)
    flip("bad.tsf", 64)
    assert cli("verify", "good.tsf").status == 0
    checked = cli("verify", "bad.tsf", "gone.tsf", "good.tsf", "--json")
    assert (checked.status, [entry["ok"] for entry in checked.json]) == (1, [False, False, True])
    assert "fc.weight" in checked.json[0]["error"]
    assert "FAILED bad.tsf is damaged" in cli("verify", "bad.tsf").words


def test_verify_names_the_tensors_of_every_damaged_chunk(cli):
    tsf.save({name: torch.ones(1 << 18) for name in "abcdefghijklm"}, "bad.tsf")
    for chunk in (1, 2, 11):
        flip("bad.tsf", 100 + (chunk << 20))
    (found,) = cli("verify", "bad.tsf", "--json").json
    assert "chunk 1 fails its checksum, and 2 more cannot be read (b, c, l)." in found["error"]


def test_verify_checks_the_crcs_of_a_torch_file(cli):
    torch.save(torch.ones(10_000), "a.pt")
    assert cli("verify", "a.pt").status == 0
    flip("a.pt", 20_000)
    assert cli("verify", "a.pt").status == 1


def test_verify_checks_every_snapshot_of_a_run_and_the_data_that_it_refers_to(cli, finished_run):
    shutil.copytree(finished_run[0], "run")
    checked = cli("verify", "run", "--json")
    assert checked.status == 0 and len(checked.json) == len(list(Path("run").glob("*.tsf"))) > 1
    flip(min(Path("run/data").iterdir()), 64)
    assert cli("verify", "run").status == 1


@pytest.mark.parametrize(("prunings", "status"), [(3, 0), (1000, 1)])
def test_verify_of_a_live_run_checks_a_checkpoint_or_fails(cli, monkeypatch, prunings, status):
    verify, steps = verifying._verify, iter(range(1, prunings))

    def after_a_save(*arguments):
        if step := next(steps, None):
            run.save(step, step)
        verify(*arguments)

    monkeypatch.setattr(verifying, "_verify", after_a_save)
    with tsf.Checkpoints("run", keep_last=1) as run:
        run.save(0, 0)
        checked = cli("verify", "run", "--json")
    assert (checked.status, [entry["ok"] for entry in checked.json]) == (status, [not status])


def test_a_directory_with_nothing_to_verify_is_a_failure(cli):
    assert cli("verify", ".").status == 1


def test_diff_says_what_was_added_removed_reshaped_and_changed_and_by_how_much(cli):
    old = {"same": torch.ones(2), "gone": torch.ones(1), "shape": torch.ones(2, 3), "lr": 0.1}
    new = {"same": torch.ones(2), "new": {}, "shape": torch.ones(3, 2), "lr": 0.2}
    old |= {"w": torch.tensor([3.0, 4.0]), "type": torch.ones(1), "n": torch.tensor([2**62])}
    new |= {"w": torch.tensor([3.0, 4.5]), "type": torch.ones(1).half(), "n": old["n"] + 1}
    tsf.save(old, "a.tsf")
    tsf.save(new, "b.tsf")
    compared = cli("diff", "a.tsf", "b.tsf", "--json")
    found = {entry["name"]: entry for entry in compared.json["differences"]}
    assert (compared.status, compared.json["unchanged"]) == (1, 1)
    assert {name: entry["change"] for name, entry in found.items()} == {
        **{"gone": "removed", "new": "added", "shape": "reshaped", "type": "retyped"},
        **dict.fromkeys(("lr", "w", "n"), "changed"),
    }
    assert found["n"]["max_absolute"] == 1
    text = cli("diff", "a.tsf", "b.tsf").words
    assert "w changed 1 of 2 differ, max 0.5, relative 0.1" in text and "0.1 → 0.2" in text
    relative = 0.5 / math.sqrt(2 + 25 + 1)
    assert text.startswith(
        f"distance 0.5, relative {relative:.4g}, in 1 of 3 float tensors largest w,"
    )
    assert cli("diff", "a.tsf", "b.tsf", "--filter", "same").status == 0
    assert cli("diff", "a.tsf", "b.tsf", "--filter", "typo").status == 2


@pytest.mark.parametrize(
    ("a", "b", "flags", "status"),
    [
        (100.0, 100.5, ["--atol", 0.5], 0),
        (100.0, 100.5, ["--tolerance", 0.4], 1),
        (100.0, 100.5, ["--rtol", 0.01], 0),
        (100.0, 100.5, ["--rtol", 0.001], 1),
        (0.0, -0.0, [], 1),
        (0.0, -0.0, ["--atol", 1e-9], 0),
        (math.nan, math.nan, [], 0),
        (1.0, math.nan, ["--atol", 1e9], 1),
        (math.inf, 1.0, ["--rtol", 1], 1),
        (math.inf, -math.inf, ["--atol", 1], 1),
        (1 + 1j, 1 + 2j, [], 1),
    ],
)
def test_diff_goes_by_bits_or_by_the_tolerance(cli, a, b, flags, status):
    for name, last in (("a.tsf", a), ("b.tsf", b)):
        tsf.save([np.append(np.full(70_000, math.nan), last)], name)
    assert cli("diff", "a.tsf", "b.tsf", *flags).status == status


def test_diff_compares_sparse_tensors(cli):
    tsf.save({"s": torch.eye(3).to_sparse()}, "a.tsf")
    torch.save({"s": torch.eye(3).to_sparse()}, "same.pt")
    tsf.save({"s": torch.eye(3).flip(0).to_sparse()}, "b.tsf")
    assert [cli("diff", "a.tsf", other).status for other in ("same.pt", "b.tsf")] == [0, 1]


@pytest.mark.parametrize("which", ["final", "best", "average", "last"])
def test_a_runs_model_is_exported_as_loops_reads_it(cli, finished_run, which):
    directory = finished_run[0]
    assert cli("convert", directory, "w.safetensors", "--weights", which).status == 0
    assert_same_bits(load_file("w.safetensors"), loops.read_weights(directory, which))
    other = "best" if which == "last" else "last"
    compared = [cli("diff", directory, "w.safetensors", "--weights", w) for w in (which, other)]
    assert [outcome.status for outcome in compared] == [0, 1]


def test_diff_finds_a_trainers_best_model_in_an_earlier_step(cli):
    phase = {"kind": "simple", "epoch": 1, "best_epoch": 0, "best_step": 1}
    with tsf.Checkpoints("run") as run:
        for step in (1, 2):
            loop = {"kind": "SimpleLoopState", "version": 1, "step": step, "phases": [phase]}
            model = {"w": torch.full((2,), float(step))}
            run.save(step, {"loop": loop, "trainer": {"name": "Transformers"}, "model": model})
    torch.save({"w": torch.ones(2)}, "first.pt")
    assert [cli("diff", "run", "first.pt", "--weights", w).status for w in ("best", "last")] == [
        0,
        1,
    ]


def test_a_run_exported_for_lamp_keeps_its_curve_and_says_what_is_left_out(cli, finished_run):
    directory, result = finished_run
    exported = cli("convert", directory, "state", "--to", "lamp")
    assert exported.status == 0 and "optimizer" in exported.err and "resume" in exported.err
    curve = cli("inspect", "state", "--json").json["loop"]["learning_curve"]
    expected = [(row[0], row[1]) for row in result.learning_curve]
    assert [(row["epoch"], row["training_loss"]) for row in curve] == expected


def test_pack_makes_a_standalone_file_as_the_function_does(cli, finished_run):
    directory = finished_run[0]
    assert cli("pack", directory, "a.tsf", "--key", "model", "--compress").status == 0
    tsf.pack(tsf.Checkpoints(directory, readonly=True).path(), "b.tsf", "model", compress=True)
    assert Path("a.tsf").read_bytes() == Path("b.tsf").read_bytes()
    assert "--overwrite" in cli("pack", directory, "a.tsf").err
    assert cli("pack", directory, "a.tsf", "--overwrite").status == 0
    assert cli("inspect", "a.tsf", "--json").json["references"] == []
    assert cli("diff", directory, "a.tsf").status == 0


def test_the_plot_has_the_curve_the_learning_rate_the_phases_and_the_best_epoch(cli, finished_run):
    directory, result = finished_run
    assert cli("plot", directory, "-o", "curve.png").status == 0
    assert Path("curve.png").read_bytes().startswith(b"\x89PNG")
    losses, rates = plotting.draw([plotting._read(str(directory))._replace(label="$x")]).axes
    training, _, best = losses.lines
    assert list(training.get_ydata()) == [row[1] for row in result.learning_curve]
    simple = result.state.simple
    expected = [simple.min_validation_loss_model[0] + 1, simple.min_validation_loss]
    assert best.get_xydata().tolist() == [expected]
    assert list(rates.lines[0].get_ydata()) == [0.02] * 6
    assert [text.get_text() for text in losses.texts] == ["simple", "SWA"]


def test_a_curve_with_rows_in_mid_epoch_and_a_nan_is_drawn_by_step(cli):
    losses = {5: 2.0, 10: 1.0, 15: math.nan}
    curve = [
        {"epoch": 0, "step": step, "ends_epoch": False, "training_loss": x, "validation_loss": x}
        for step, x in losses.items()
    ]
    phase = {"kind": "simple", "epoch": 0, "best_epoch": 0, "best_step": 10, "curve": curve}
    tree = {"loop": {"kind": "SimpleLoopState", "version": 1, "phases": [phase]}, "model": {}}
    tsf.save(tree, "a.tsf")
    assert cli("plot", "a.tsf", "-o", "a.svg", "--log").status == 0
    (panel,) = plotting.draw([plotting.Curve("run", read_loop(tree, "run"))]).axes
    assert (panel.get_xlabel(), panel.lines[-1].get_xydata().tolist()) == ("step", [[10, 1.0]])
    assert "█▁!" in cli("inspect", "a.tsf").out


def test_a_missing_extra_names_its_install_command(cli, finished_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    outcome = cli("plot", finished_run[0])
    assert outcome.status == 1 and "pip install matplotlib" in outcome.err


@pytest.mark.parametrize("tokens", ["t.bin", "t.npy", "t.tsf"])
def test_text_of_any_encoding_and_line_end_survives_the_vocab_commands(cli, tokens):
    text = SEEN[:3000].replace("\n", "\r\n").encode("utf-16") + b"\xff\r<|e|>caf\xe9"
    Path("text").write_bytes(text)
    assert (
        cli("vocab", "train", "text", "-o", "v.tsf", "--size", 300, "--special", "<|e|>").status
        == 0
    )
    ids = tsf.load("v.tsf").encode(text).tolist()
    assert 299 in ids
    written = cli("vocab", "encode", "v.tsf", "text", "text", "-o", tokens, "--json")
    assert written.json["dtype"] == "uint16"
    assert cli("vocab", "decode", "v.tsf", tokens).raw == text * 2
    printed = cli("vocab", "encode", "v.tsf", stdin=text)
    assert (
        list(map(int, printed.out.split()))
        == ids
        == cli("vocab", "encode", "v.tsf", "text", "--json").json
    )
    assert cli("vocab", "decode", "v.tsf", "-o", "back", stdin=printed.raw).status == 0
    assert Path("back").read_bytes() == text


def test_printed_ids_are_read_whole_across_blocks(cli):
    tsf.save(tsf.ByteSegmentEncoding([(b"a", 12345)]), "v.tsf")
    Path("ids.txt").write_text("12345\n" * 200_000 + "12345")
    assert cli("vocab", "decode", "v.tsf", "ids.txt").raw == b"a" * 200_001


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ("inspect gone.tsf", 1, "gone.tsf: No such file"),
        ("inspect .hidden", 1, "Holds no checkpoint"),
        ("inspect text", 1, "not a .tsf file"),
        ("inspect a.tsf --key modle", 1, "include: model"),
        ("inspect", 2, "Missing argument"),
        ("inspect a.tsf --nonsense", 2, "No such option"),
        ("nonsense", 2, "No such command"),
        ("convert a.tsf a.xyz", 2, "--to"),
        ("convert a.tsf text --to torch", 1, "--overwrite"),
        ("convert a.tsf gone/a.pt", 1, "no directory"),
        ("convert a.tsf a.pt --compress", 2, "no compression"),
        ("convert a.tsf out/ --shard-size lots", 2, "not a size"),
        ("convert a.tsf a.pt --weights best", 1, "not a snapshot"),
        ("convert a.tsf a.json", 1, "no vocabulary"),
        ("convert v.tsf v.safetensors", 1, "cannot hold"),
        ("pack a.tsf .hidden", 2, "is a directory"),
        ("diff a.tsf a.tsf --atol -1", 2, "atol"),
        ("plot a.tsf", 1, "not a snapshot"),
        ("plot a.tsf -o curve.doc", 2, ".png"),
        ("vocab train text --size 10", 2, "at least 256"),
        ("vocab train text -o v.tsf", 1, "--overwrite"),
        ("vocab train text gone", 1, "gone: No such file"),
        ("vocab train .hidden", 1, "directory"),
        ("vocab encode v.tsf text", 1, "neither a segment nor"),
        ("vocab decode v.tsf text", 1, "is not an id"),
        ("vocab decode v.tsf a.tsf", 1, "array of integers"),
    ],
)
def test_a_mistake_gets_its_cause_and_its_status(cli, command, status, cause):
    tsf.save({"model": np.ones(1)}, "a.tsf")
    tsf.save(tsf.ByteSegmentEncoding([(b"a", 0)]), "v.tsf")
    Path("text").write_text("some words")
    Path(".hidden").mkdir()
    outcome = cli(*command.split())
    assert outcome.status == status and cause in outcome.err
    assert sorted(path.name for path in Path().iterdir()) == [".hidden", "a.tsf", "text", "v.tsf"]
