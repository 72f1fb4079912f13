"""`save_state` writes Accelerate's own folder, with our commit and checksums around it."""

import gc
import multiprocessing
import os
import shutil
import signal
import time
import warnings
import weakref
from fractions import Fraction
from pathlib import Path

import accelerate
import pytest
import torch
from accelerate.utils import ProjectConfiguration

import loops
import tensorstore_fmt as tsf
from loops.integrations.accelerate import Accelerator, host
from loops.runtime.digests import digest
from tools.drills.trainer_jobs import Counters
from tools.starts import Start, on_ranks

from .stops import flip, size_of
from .test_accelerate import Script

pytestmark = pytest.mark.filterwarnings("error::loops.Notice")
both_ways = pytest.mark.parametrize("background", [False, True], ids=["plain", "background"])


def state(script):
    return digest([script.model.state_dict(), script.optimizer.state_dict()])


def stock_files(folder):
    return sorted(n for n in os.listdir(folder) if ".tsf" not in n and n not in ("checks", ".lock"))


@both_ways
@pytest.mark.parametrize("safe", [True, False])
def test_the_stock_class_loads_the_folder(tmp_path, background, safe):
    stock, ours = Script(accelerate.Accelerator, shuffle=False), Script(shuffle=False)
    for one in (stock, ours):
        one.train(3)
    stock.accelerator.save_state(tmp_path / "stock", safe)
    ours.accelerator.save_state(tmp_path / "ours", safe, background=background)
    ours.train(2)
    ours.accelerator.wait_for_everyone()
    assert stock_files(tmp_path / "ours") == stock_files(tmp_path / "stock")
    assert state(Script(accelerate.Accelerator).loaded(tmp_path / "ours")) == state(stock)


def test_the_folder_is_whole_on_return_and_hardly_larger(tmp_path):
    for name, kind in {"stock": accelerate.Accelerator, "ours": Accelerator}.items():
        accelerator, model = kind(cpu=True), torch.nn.Linear(500, 500)
        accelerator.prepare(model)
        accelerator.register_for_checkpointing(torch.nn.Linear(500, 500))
        for _ in range(3):
            accelerator.save_state(tmp_path / name)
    copy = shutil.copytree(tmp_path / "ours", tmp_path / "copy")
    assert tsf.load(copy)["model"]["weight"].equal(model.weight)
    assert size_of(copy) < 1.02 * size_of(tmp_path / "stock")


def test_it_goes_to_the_stock_class_and_back_in_one_folder(tmp_path):
    (first := Script(shuffle=False)).train(2)
    first.accelerator.save_state(tmp_path)
    (stock := Script(accelerate.Accelerator, shuffle=False).loaded(tmp_path)).train(2)
    time.sleep(0.02)  # A file's time may be as coarse as the kernel's tick.
    stock.accelerator.save_state(tmp_path)
    with pytest.warns(loops.Notice, match="stock checkpoint"):
        back = Script(shuffle=False).loaded(tmp_path)
    assert state(back) == state(stock)
    back.accelerator.save_state(tmp_path)
    assert state(Script().loaded(tmp_path)) == state(stock)


def test_a_save_at_a_lower_step_overwrites_the_folder_as_stock_does(tmp_path):
    for steps in (4, 2):
        (script := Script()).train(steps)
        script.accelerator.save_state(tmp_path)
    assert state(Script().loaded(tmp_path)) == state(script)
    assert len(list(tmp_path.glob("*.tsf"))) == 1


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.bin", "random_states_0.pkl"])
def test_damage_is_named_and_nothing_is_loaded(tmp_path, name):
    (script := Script()).train(2)
    script.accelerator.save_state(tmp_path)
    flip(tmp_path / name)
    fresh = Script()
    with pytest.raises(tsf.CorruptFile, match=f"{name} fails its checksum"):
        fresh.loaded(tmp_path)
    assert state(fresh) == state(Script())


def with_hooks(script):
    """Its hooks keep the count of updates in a file of weights and in one of text."""

    def save(models, weights, folder):
        count = int(next(iter(script.optimizer.state.values()))["step"])
        Path(folder, "ema").mkdir(exist_ok=True)
        torch.save(count, Path(folder, "ema", "count.bin"))
        Path(folder, "count.txt").write_text(str(count))

    def load(models, folder):
        count = torch.load(Path(folder, "ema", "count.bin"))
        script.counts = count, int(Path(folder, "count.txt").read_text())

    script.accelerator.register_save_state_pre_hook(save)
    script.accelerator.register_load_state_pre_hook(load)
    return script


def save_until_killed(folder, number):
    def counted(function):
        def call(*given, **options):
            left[0] -= 1
            if not left[0]:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*given, **options)

        return call

    left, script = [number], with_hooks(Script(shuffle=False))
    script.train(4)
    os.replace, os.rmdir, os.fsync = map(counted, (os.replace, os.rmdir, os.fsync))
    script.accelerator.save_state(folder)


@pytest.mark.sampled
@pytest.mark.parametrize("before", ["ours", "stock", "nothing"])
def test_a_kill_at_any_point_leaves_the_old_checkpoint_or_the_new(tmp_path, before):
    old = with_hooks(Script(accelerate.Accelerator if before == "stock" else Accelerator, False))
    old.train(2)
    (new := Script(shuffle=False)).train(4)
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "notes.pt").write_text("mine")
    if before != "nothing":
        old.accelerator.save_state(tmp_path / "old")
    outcomes = []
    warnings.filterwarnings("ignore", ".*is a stock checkpoint")
    for number in range(1, 100, 2):
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(number))
        with Start([lambda rank, at=(folder, number): save_until_killed(*at)]) as start:
            if start.join() == [0]:
                break
        try:
            found = with_hooks(Script(shuffle=False)).loaded(folder)
            outcomes.append(
                {(state(old), 2, 2): "old", (state(new), 4, 4): "new"}[state(found), *found.counts]
            )
        except FileNotFoundError:
            outcomes.append("old" if before == "nothing" else "lost")
        assert (folder / "notes.pt").read_text() == "mine"
    assert outcomes == sorted(outcomes, reverse=True) and set(outcomes) == {"old", "new"}


def test_a_script_may_delete_its_last_folder_at_any_step(tmp_path):
    script = Script()
    for step in range(14):
        script.train(1)
        if step:
            shutil.rmtree(tmp_path / f"checkpoint-{step - 1}")
            script.train(1)
        script.accelerator.save_state(tmp_path / f"checkpoint-{step}")
    assert os.listdir(tmp_path) == ["checkpoint-13"]


def test_a_torn_folder_does_not_stay_the_latest(tmp_path):
    (script := with_hooks(Script(shuffle=False))).train(2)
    script.accelerator.save_state(tmp_path / "checkpoint-2")
    with Start([lambda rank: save_until_killed(tmp_path / "checkpoint-4", 8)]) as start:
        assert start.join() == [-signal.SIGKILL]
    with pytest.raises(FileNotFoundError, match="Start the script again"):
        Script().loaded(max(tmp_path.glob("checkpoint*")))
    assert state(Script(shuffle=False).loaded(max(tmp_path.glob("checkpoint*")))) == state(script)


def test_a_model_that_a_hook_has_taken_is_not_read_as_an_empty_one(tmp_path):
    (script := Script()).accelerator.register_save_state_pre_hook(lambda _, given, at: given.pop())
    script.accelerator.save_state(tmp_path)
    with pytest.raises(tsf.Mismatch, match="If a hook of the script saved it"):
        loops.read_weights(tmp_path, "last")


def test_a_log_in_the_folder_is_no_part_of_the_checkpoint(tmp_path):
    script, log = Script(), tmp_path / "train.log"
    log.write_text("begun")
    script.accelerator.register_save_state_pre_hook(lambda *_: log.write_text("saving"))
    script.accelerator.save_state(tmp_path)
    log.write_text("saved")
    assert state(Script().loaded(tmp_path)) == state(script)


def test_a_hook_that_fails_leaves_the_last_checkpoint(tmp_path):
    (script := Script()).train(2)
    script.accelerator.save_state(tmp_path)
    saved = state(script)
    script.train(2)
    script.accelerator.register_save_state_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        script.accelerator.save_state(tmp_path)
    assert state(Script(accelerate.Accelerator).loaded(tmp_path)) == saved


def test_an_object_that_only_a_pickle_can_hold_goes_in_the_stock_file(tmp_path):
    first, second, saved, loaded = Script(), Script(), Counters(), Counters()
    saved.ratio = iter([Fraction(1, 3)])
    first.accelerator.register_for_checkpointing(saved)
    first.accelerator.save_state(tmp_path)
    second.accelerator.register_for_checkpointing(loaded)
    second.loaded(tmp_path)
    assert list(loaded.ratio) == [Fraction(1, 3)]


@pytest.mark.parametrize("way", ["by step", "iteration", "counter", "set_epoch"])
def test_a_save_on_an_epochs_last_batch_costs_no_step(tmp_path, way):
    def run(folder, stop=None):
        script, counters = Script(), Counters()
        if way == "counter":
            script.accelerator.register_for_checkpointing(counters)
        steps = 7 * folder.exists() and script.loaded(folder) and 7
        first = script.loader.iteration if way == "iteration" else counters.epoch
        for counters.epoch in range(steps // 7 if way in ("by step", "set_epoch") else first, 3):
            if way == "set_epoch":
                script.loader.set_epoch(counters.epoch)
            for batch in script.loader:
                script.train(loader=[batch])
                if (steps := steps + 1) == 7:
                    script.accelerator.save_state(folder)
                if steps == stop:
                    return script.accelerator.end_training()
        return steps, state(script), script.accelerator.resume_verified

    run(tmp_path / "broken", stop=10)
    verified = None if way == "by step" else True
    assert run(tmp_path / "broken") == (21, run(tmp_path / "unbroken")[1], verified)


def test_an_error_in_the_background_goes_to_the_accelerator_that_saved(tmp_path, monkeypatch):
    def full(*given, **options):
        raise OSError("No space left on device")

    first, second = Script(), Script()
    with monkeypatch.context() as patch:
        patch.setattr(accelerate.utils.other, "safe_save_file", full)
        first.accelerator.save_state(tmp_path / "first", background=True)
    second.accelerator.save_state(tmp_path / "second")
    with pytest.raises(OSError, match="No space"):
        first.accelerator.wait_for_everyone()
    with pytest.raises(FileNotFoundError):
        Script().loaded(tmp_path / "first")


@both_ways
def test_a_forked_process_ends_with_its_last_save_on_disk(tmp_path, background):
    def work():
        Script().accelerator.save_state(tmp_path, background=background)

    (process := multiprocessing.get_context("fork").Process(target=work)).start()
    process.join()
    assert state(Script().loaded(tmp_path)) == state(Script())


def test_a_dropped_accelerator_frees_its_model_at_once(tmp_path):
    def used():
        (script := Script()).train(2)
        script.accelerator.save_state(tmp_path)
        return weakref.ref(script.loaded(tmp_path).model)

    used()
    gc.disable()
    try:
        assert used()() is None
    finally:
        gc.enable()


def save_on_the_main_process(rank, folder, is_late):
    host._PATIENCE_SECONDS["save_state"] = 0.2
    script = Script(shuffle=False)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(2):
            script.train(1)
            if not rank or is_late:
                time.sleep(0.5 * rank)
                script.accelerator.save_state(folder)
        script.accelerator.wait_for_everyone()
        loaded = Script(shuffle=False).loaded(folder)
    assert state(loaded) == state(script) and len(loaded.train()) == 3
    return " ".join(str(one.message) for one in said)


@pytest.mark.sampled
@pytest.mark.parametrize("is_late", [False, True], ids=["alone", "the other is late"])
def test_the_main_process_may_save_alone(tmp_path, is_late):
    said, _ = on_ranks(2, save_on_the_main_process, tmp_path, is_late, as_torchrun=True)
    assert said.count("Only the main process has called save_state") == 1


def test_a_url_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (Script().accelerator.save_state, Script().accelerator.load_state):
        with pytest.raises(ValueError, match="is a URL"):
            call("s3://bucket/run")
    with pytest.raises(ValueError, match="project_dir is a URL"):
        Script(project_config=ProjectConfiguration("s3://b/run", automatic_checkpoint_naming=True))
    assert not os.listdir(tmp_path)


def accumulate_with_batch_norm(rank, folder):
    """The buffers after a second batch, in an unbroken loop and after a load of the first's."""
    found = []
    for loads in (False, True):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        batches = torch.randn(2, 4, 3) + rank
        if loads:
            accelerator.load_state(folder)
        for index in range(loads, 2):
            with accelerator.accumulate(model):
                accelerator.backward(model(batches[index]).square().sum())
            if index == 0:
                accelerator.save_state(folder)
        found.append([one.tolist() for one in model.buffers()])
    return found


def test_each_rank_keeps_its_buffers_when_it_goes_on_inside_an_accumulation(tmp_path):
    first, second = on_ranks(2, accumulate_with_batch_norm, tmp_path / "state", as_torchrun=True)
    assert first[0] == first[1] != second[0] == second[1]
