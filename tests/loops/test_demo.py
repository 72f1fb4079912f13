import os
import re
import signal
import subprocess
import sys

import pytest
import torch

import loops
from loops.demo import train
from loops.demo.__main__ import main
from tensorstore_fmt.checkpoints.checks import CheckFiles
from tests import processes
from tools.emulated_cuda import without_races
from tools.starts import on_ranks


@pytest.fixture
def arguments(tmp_path):
    (tmp_path / "text").write_bytes(train.read(None)[0][:20_000])
    return [str(tmp_path / "text"), "--epoch-steps", "2", "--out"]


def stopped_by(number, at, arguments):
    """The demo, with a signal in the middle of a step."""
    loss, steps = train.next_token_loss, []

    def signalling_loss(model, batch):
        steps.extend([None] * model.training)
        if len(steps) == at:
            os.killpg(0, number)
        return loss(model, batch)

    train.next_token_loss = signalling_loss
    sys.exit(main(arguments))


def test_an_interrupted_and_killed_demo_ends_with_the_same_digest(tmp_path, arguments, capsys):
    broken = [*arguments, str(tmp_path / "broken")]
    for number, at, status in ((signal.SIGINT, 3, 130), (signal.SIGKILL, 16, -9)):
        child = processes.start(stopped_by, number, at, broken)
        child.join()
        assert child.exitcode == status
    assert main(broken) == 0
    resumed = capsys.readouterr()
    assert "Resumed at step 1" in resumed.err
    assert (
        CheckFiles(tmp_path / "broken")
        .verdicts()[0]["message"]
        .startswith("The resume from step 3 is verified: steps 4 to 5")
    )
    assert main([*arguments, str(tmp_path / "unbroken")]) == 0
    unbroken = capsys.readouterr().out
    digest = train.digest(loops.read_weights(tmp_path / "unbroken"))
    assert f"Digest of the weights: {digest}" in resumed.out
    assert resumed.out.split("Digest")[0] == unbroken.split("Digest")[0]
    plot = re.findall(r"^ +(\d\.\d+) \|(.*)", unbroken, re.MULTILINE)
    marks = sorted((at, float(loss)) for loss, row in plot for at, c in enumerate(row) if c == "*")
    assert len(marks) == 11 and marks[-1][1] < marks[0][1] - 0.5

    (tmp_path / "text").write_bytes(train.read(None)[0][20_000:40_000])
    assert main(broken) == 1
    assert "give another --out" in capsys.readouterr().err


def test_the_demo_is_preempted_once_by_itself_and_says_that_its_resume_was_verified(arguments):
    text = arguments[0]
    command = [sys.executable, "-m", "loops.demo", text, "--epoch-steps=6", f"--out={text}-run"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr.count("Preempted at step 10") == 1 and " is verified: " in done.stderr
    assert "The resume was verified" in done.stdout


@pytest.mark.parametrize(("text", "message"), [(b"", "is empty"), (b"a few words", "too short")])
def test_a_text_that_will_not_do_gets_a_message(tmp_path, capsys, text, message):
    (tmp_path / "text").write_bytes(text)
    assert main([str(tmp_path / "text"), "--out", str(tmp_path / "run")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_missing_text_is_a_wrong_call(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([str(tmp_path / "missing")])
    assert "there is no file" in capsys.readouterr().err


def test_a_sample_cannot_send_codes_to_the_terminal():
    assert train.quoted(b"a\x1b[2Jb\r\n\xffc") == "  a[2Jb\n  \ufffdc"


def on_the_gpu(rank, arguments):
    with without_races():
        assert main(arguments) == 0
    return torch.cuda.max_memory_allocated() > 0 and torch.are_deterministic_algorithms_enabled()


@pytest.mark.gpu
def test_the_demo_takes_a_gpu_and_asks_for_its_deterministic_kernels(arguments, tmp_path):
    assert on_ranks(1, on_the_gpu, [*arguments, str(tmp_path / "run")], method="forkserver")[0]
