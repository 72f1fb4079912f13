import os
import signal

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import loops
import tensorstore_fmt as tsf
from examples import own_loop
from tests import processes


def with_signal(number, at, function, *arguments):
    """Run an example, and signal its whole process group in the middle of a step."""
    steps = []

    def before_update(*_):
        steps.append(None)
        if len(steps) == at:
            os.killpg(0, number)

    register_optimizer_step_pre_hook(before_update)
    function(*arguments)


def interrupt(number, at, *call):
    child = processes.start(with_signal, number, at, *call)
    child.join()
    assert child.exitcode == (-number if number == signal.SIGKILL else 128 + number)


def test_a_loop_written_by_hand_is_killed_and_resumes_to_the_same_bits(tmp_path):
    def arguments(name):
        return str(tmp_path / name), 5, 8 * 32, 3

    def last(name):
        with tsf.Checkpoints(tmp_path / name, readonly=True) as checkpoints:
            state = [checkpoints.load()[key] for key in ("model", "optimizer", "curve")]
            return checkpoints.steps()[-1], tsf.dumps(state)

    interrupt(signal.SIGTERM, 8, own_loop.main, *arguments("broken"))  # An epoch's last batch.
    assert last("broken")[0] == 8
    interrupt(signal.SIGKILL, 11, own_loop.main, *arguments("broken"))
    interrupt(signal.SIGINT, 2, own_loop.main, *arguments("broken"))
    interrupt(signal.SIGKILL, 9, own_loop.main, *arguments("broken"))
    assert 17 <= last("broken")[0] < 40
    own_loop.main(*arguments("broken"))
    own_loop.main(*arguments("unbroken"))
    assert last("broken") == last("unbroken")


def test_the_digits_example_learns(tmp_path):
    from examples import digits

    assert digits.main(tmp_path, epochs=2, swa_epochs=2) > 0.85


def with_lora(arguments):
    from examples import lora

    lora.main(arguments)


@pytest.mark.models
def test_lora_is_killed_and_resumes_and_peft_loads_its_adapter(tmp_path):
    from peft import AutoPeftModelForCausalLM

    arguments = ["--steps", "8", "--every", "2", "--length", "16", "--out"]
    interrupt(signal.SIGKILL, 6, with_lora, [*arguments, str(tmp_path / "broken")])
    assert all(path.stat().st_size < 8e6 for path in (tmp_path / "broken").glob("*.tsf"))
    for name in ("broken", "unbroken"):
        with_lora([*arguments, str(tmp_path / name)])
    assert tsf.load(tmp_path / "broken/checks/resumes.tsf")[-1]["verified"] is True
    state = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "broken-adapter").state_dict()
    expected = loops.read_weights(tmp_path / "unbroken")
    trained = [name for name in expected if "lora_B" in name]
    assert trained
    assert all(state[name].any() and state[name].equal(expected[name]) for name in trained)


def fine_tune(arguments):
    from examples import finetune

    finetune.main(arguments)


@pytest.mark.models
def test_fine_tuning_resumes_exactly_and_its_weights_load_in_transformers(tmp_path):
    from pydoc_data.topics import topics

    from transformers import AutoModelForCausalLM

    (tmp_path / "text").write_text("\n\n".join(topics.values())[:20_000], encoding="utf-8")
    arguments = [str(tmp_path / "text"), "--steps", "4", "--length", "16", "--out"]
    interrupt(signal.SIGTERM, 1, fine_tune, [*arguments, str(tmp_path / "broken")])
    for name in ("broken", "unbroken"):
        fine_tune([*arguments, str(tmp_path / name)])
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "broken-model")
    expected = loops.read_weights(tmp_path / "unbroken")
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    original = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    assert not torch.equal(model.lm_head.weight, original.lm_head.weight)
