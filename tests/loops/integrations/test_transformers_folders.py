"""The `checkpoint-N` folders are Transformers' own, with our commit and checksums around them."""

import os
import shutil
import signal
import time
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint
from typer.testing import CliRunner

import loops
import tensorstore_fmt as tsf
from loops.integrations.transformers import ExactResume, Trainer
from loops.runtime.digests import digest
from tensorstore_fmt.cli.app import app
from tensorstore_fmt.convert import convert
from tools.drills.trainer_jobs import (
    Model,
    transformers_outcome,
    transformers_trainer,
    with_transformers,
)
from tools.starts import Start, on_ranks

from .stops import (
    Crash,
    crash,
    crashing,
    flip,
    killed_at_a_rename,
    same,
    signalled,
    size_of,
    terminate,
)
from .test_transformers import (
    BEST,
    CrashAt,
    arguments,
    folders_in,
    gpt,
    lora_with_trl,
    rows,
    steps_in,
    tokenizer,
    train,
)

pytestmark = pytest.mark.filterwarnings("error::loops.Notice")


def language_model(directory, kind=Trainer, model=None, snapshots=None, **more):
    data = {"train_dataset": rows(), "eval_dataset": rows(4), "processing_class": tokenizer()}
    own = {} if snapshots is None else {"snapshots": snapshots}
    return kind(model or gpt(), arguments(directory, **more), **data, **own)


def test_each_folder_has_the_stock_files_and_little_lies_beside_them(tmp_path):
    for name, kind in {"stock": transformers.Trainer, "ours": Trainer}.items():
        language_model(tmp_path / name, kind).train()
    folders = sorted(os.listdir(tmp_path / "stock"))
    assert folders == sorted(one.name for one in (tmp_path / "ours").glob("checkpoint-*"))
    for folder in folders:
        theirs, ours = tmp_path / "stock" / folder, tmp_path / "ours" / folder
        assert sorted(os.listdir(theirs)) == sorted(os.listdir(ours))
        for name in ("model.safetensors", "tokenizer.json", "config.json", "scheduler.pt"):
            assert (theirs / name).read_bytes() == (ours / name).read_bytes()
        assert digest(torch.load(theirs / "optimizer.pt")) == digest(
            torch.load(ours / "optimizer.pt")
        )
        assert transformers.pipeline("text-generation", str(ours), device="cpu")(
            "a b", max_new_tokens=1
        )
    assert size_of(tmp_path / "ours") < 1.15 * size_of(tmp_path / "stock")


def test_the_stock_class_goes_on_from_ours_and_ours_from_it(job):
    options = {"fixed": True, "options": {"save_total_limit": 2}}
    unbroken, mixed = with_transformers(job(stock=True, **options)), job(**options)
    crash(with_transformers, mixed, 7)
    with pytest.raises(Crash):
        train(crashing(replace(mixed, stock=True), 16), True)
    assert with_transformers(replace(mixed, resume=True))["bits"] == unbroken["bits"]
    assert steps_in(mixed) == [18, 21]


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt"])
@pytest.mark.parametrize("harm", [flip, os.remove], ids=["flipped", "missing"])
def test_damage_in_any_file_is_named_and_the_run_falls_back(job, name, harm, unbroken_end):
    crash(with_transformers, broken := job(), 11)
    harm(Path(broken.directory, "checkpoint-9", name))
    shown = CliRunner().invoke(app, ["verify", broken.directory])
    assert shown.exit_code == 1 and name in shown.output.replace("\n", "")
    with pytest.warns(UserWarning, match=f"{name}.*Using step 6"):
        assert same(with_transformers(broken), unbroken_end(with_transformers))


def test_a_finished_run_may_be_tidied(job):
    options = {"options": BEST | {"greater_is_better": True}}
    unbroken = with_transformers(run := job(**options))
    run = replace(run, resume=True)
    Path(run.directory, "checkpoint-3", "optimizer.pt").unlink()
    flip(Path(run.directory, "checkpoint-21", "trainer_state.json"))
    for step, status in {3: 1, 6: 0, 21: 1}.items():
        shown = CliRunner().invoke(app, ["verify", f"{run.directory}/checkpoint-{step}"])
        assert shown.exit_code == status
    with pytest.warns(loops.Notice, match=r"not as they were saved: checkpoint-21.trainer_state"):
        assert same(with_transformers(replace(run, in_forward=pytest.fail)), unbroken)
        shutil.rmtree(Path(run.directory, "checkpoint-3"))
        with pytest.warns(loops.Notice, match="The best checkpoint is gone"):
            with_transformers(run)


def test_readers_are_told_of_later_folders_of_the_stock_class(job):
    crash(with_transformers, run := job(), 7)
    train(replace(run, stock=True), True)
    with pytest.warns(UserWarning, match="end at step 6.*checkpoint-21"):
        loops.read_weights(run.directory, "last")


def test_no_damaged_weight_is_ever_read(job):
    options = BEST | {"greater_is_better": True}
    crash(with_transformers, broken := job(options=options), 11)
    flip(Path(broken.directory, "checkpoint-3", "model.safetensors"))
    with pytest.raises(tsf.CorruptFile, match=r"model\.safetensors fails its checksum"):
        loops.read_weights(f"{broken.directory}@3")
    with pytest.raises(tsf.CorruptFile, match="checkpoint-3"):
        with_transformers(broken)


def test_deleting_folders_goes_back_or_starts_afresh(job, capsys):
    unbroken = with_transformers(run := job())
    for step in (18, 21):
        shutil.rmtree(f"{run.directory}/checkpoint-{step}")
    assert same(with_transformers(run), unbroken) and "at step 15" in capsys.readouterr().err
    for name in folders_in(run):
        shutil.rmtree(Path(run.directory, name))
    assert same(with_transformers(run), unbroken) and "Resuming" not in capsys.readouterr().err


def test_a_kill_at_any_point_of_saving_one_step_twice_loses_nothing(job):
    # The last step is saved for being the last, and again for ending an epoch.
    options = {"save_strategy": "epoch", "save_total_limit": 1, "eval_strategy": "no"}
    options = {"samples": 16, "epochs": 2, "options": options}
    unbroken, reached = with_transformers(job(**options)), set()
    for number in range(1, 100, 2):
        broken = job(**options)
        with Start([lambda rank, job=broken, n=number: killed_at_a_rename(job, n, rank)]) as start:
            if start.join() == [0]:
                break
        steps = steps_in(broken) if os.path.isdir(broken.directory) else []
        assert max(steps, default=0) >= max(reached, default=0)
        reached.update(steps)
        if steps:
            tsf.verify(f"{broken.directory}@{steps[-1]}")
        assert same(
            transformers_outcome(train(broken, get_last_checkpoint(broken.directory))), unbroken
        )
        assert (
            folders_in(broken) == ["checkpoint-4"]
            and not Path(broken.directory, ".writing").exists()
        )
    assert reached == {2, 4} and 10 < number < 99


def test_what_get_last_checkpoint_gives_goes_on_from_a_later_signal(job, capsys):
    terminate(with_transformers, broken := job(), 5)
    train(broken, get_last_checkpoint(broken.directory))
    assert "at step 5" in capsys.readouterr().err


def test_a_callback_finds_the_folder_whole_and_may_change_it(job, unbroken_end):
    class Upload(transformers.TrainerCallback):
        def on_save(self, args, state, control, **options):
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            seen.append({one.name for one in folder.iterdir()})
            (folder / "optimizer.pt").unlink()
            if state.global_step == 6:
                shutil.rmtree(folder)

    seen, broken = [], job(callbacks=[Upload()])
    for step in (5, 8):
        crash(with_transformers, broken, step)
    assert same(with_transformers(broken), unbroken_end(with_transformers))
    assert all(
        names >= {"model.safetensors", "optimizer.pt", "trainer_state.json"} for names in seen
    )
    assert len(seen) == 7


class WithAverage(transformers.Trainer):
    """It saves a moving average in place of the weights, and its own count beside them."""

    count = 0

    def training_step(self, *given, **options):
        self.count += 1
        return super().training_step(*given, **options)

    def _save_checkpoint(self, model, trial):
        bias = model.layers[0].bias.data
        trained = bias.clone()
        bias.zero_()
        super()._save_checkpoint(model, trial)
        bias.copy_(trained)
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        (folder / "count").write_text(str(self.count))

    def _load_from_checkpoint(self, folder, *given):
        super()._load_from_checkpoint(folder, *given)
        self.count = int(Path(folder, "count").read_text())


@pytest.mark.sampled
@pytest.mark.parametrize("first", [True, False], ids=["mixin first", "subclass of ours"])
@pytest.mark.parametrize("stop", [crashing, signalled])
def test_a_subclass_saves_and_loads_its_own_things(job, first, stop):
    kind = type("Mine", (ExactResume, WithAverage) if first else (WithAverage, Trainer), {})
    unbroken, broken = train(job(), kind=kind), job()
    with pytest.raises((Crash, loops.Interrupted)):
        train(stop(broken, 8), kind=kind)
    resumed = train(broken, kind=kind)
    assert resumed.count == unbroken.count == 39
    assert same(transformers_outcome(resumed), transformers_outcome(unbroken))
    assert not tsf.load(f"{broken.directory}/checkpoint-6")["layers.0.bias"].any()


def test_a_plain_module_with_tied_weights_is_saved(job):
    def script(job):
        loops.seed_everything(0)
        model = Model(job)
        model.twin = torch.nn.Linear(16, 16, bias=False)
        model.twin.weight = model.layers[3].weight
        return transformers_outcome(train(job, model=model))

    crash(script, broken := job(), 8)
    assert same(script(broken), script(job()))


class Float32Moments(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        for one in self.param_groups[0]["params"]:
            moment = self.state[one].setdefault("moment", torch.zeros(one.shape))
            one.sub_(moment.lerp_(one.grad.float(), 0.1).sign(), alpha=0.01)


def test_optimizer_state_keeps_a_dtype_that_its_parameters_lack(tmp_path):
    def trainer(name):
        made = language_model(tmp_path / name, model=gpt().bfloat16())
        made.optimizer = Float32Moments(made.model.parameters())
        return made

    (unbroken := trainer("unbroken")).train()
    (broken := trainer("broken")).add_callback(CrashAt(5))
    with pytest.raises(Crash):
        broken.train()
    (resumed := trainer("broken")).train()
    assert digest(resumed.optimizer.state_dict()) == digest(unbroken.optimizer.state_dict())


def test_save_only_model_keeps_one_snapshot_to_resume_from(job, unbroken_end):
    options = {"options": {"save_only_model": True}}
    crash(with_transformers, broken := job(**options), 11)
    assert same(with_transformers(broken), unbroken_end(with_transformers))
    assert len(folders_in(broken)) == 7 and steps_in(broken) == [21]
    assert not list(Path(broken.directory).rglob("optimizer.pt"))


@pytest.mark.sampled
@pytest.mark.parametrize("place", ["run", "elsewhere", "memory://bucket/run"])
def test_snapshots_come_by_their_own_options_beside_the_folders(tmp_path, place, capsys):
    place = f"{place}-{time.time_ns()}" if "//" in place else tmp_path / place
    snapshots = loops.Snapshots(place, every_steps=None, every_seconds=0, keep_last=2)
    (unbroken := language_model(tmp_path / "unbroken", save_steps=4)).train()
    broken = language_model(tmp_path / "run", snapshots=snapshots, save_steps=4)
    broken.add_callback(CrashAt(8))
    with pytest.raises(Crash):
        broken.train()
    (resumed := language_model(tmp_path / "run", snapshots=snapshots, save_steps=4)).train()
    assert "at step 7" in capsys.readouterr().err
    assert digest(resumed.model.state_dict()) == digest(unbroken.model.state_dict())
    assert digest(loops.read_weights(place)) == digest(dict(unbroken.model.state_dict()))
    assert len(list((tmp_path / "run").glob("checkpoint-*"))) == 3


def test_own_snapshots_alone_end_with_the_finished_run(tmp_path):
    language_model(tmp_path, snapshots=tmp_path, save_strategy="no").train()
    assert loops.read_weights(tmp_path, "final") and not list(tmp_path.glob("checkpoint-*"))


def test_a_finished_run_gives_its_best_and_its_final_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = BEST | {"eval_steps": 2, "greater_is_better": True, "logging_steps": 100}
    (trainer := language_model(tmp_path / "run", **options)).train()
    expected = digest(dict(trainer.model.state_dict()))
    for which in ("final", "best"):
        assert digest(loops.read_weights(tmp_path / "run", which)) == expected
    assert digest(loops.read_weights(tmp_path / "run", "last")) != expected
    convert(tmp_path / "run", f"{tmp_path}/export/", weights="best")
    loaded = transformers.pipeline("text-generation", f"{tmp_path}/export", device="cpu")
    assert digest(dict(loaded.model.state_dict())) == expected
    assert loaded.tokenizer.tokenize("a b") == ["a", "b"]
    shown = CliRunner().invoke(app, ["inspect", str(tmp_path / "run")]).output
    assert "finished" in shown and "nan" not in shown
    assert CliRunner().invoke(app, ["plot", str(tmp_path / "run")]).exit_code == 0


def test_a_converted_adapter_loads(tmp_path):
    (trainer := lora_with_trl(tmp_path / "run")).train()
    convert(f"{tmp_path}/run@9", f"{tmp_path}/export/", weights="last")
    loaded = peft.PeftModel.from_pretrained(gpt(), tmp_path / "export")
    assert digest(loaded.state_dict()) == digest(trainer.model.state_dict())


def test_a_packed_snapshot_needs_no_folder(job, tmp_path):
    unbroken = with_transformers(source := job())
    tsf.pack(f"{source.directory}@6", tmp_path / "packed.tsf")
    shutil.rmtree(source.directory)
    assert same(transformers_outcome(train(job(), tmp_path / "packed.tsf")), unbroken)


def test_the_best_of_an_epoch_is_kept_when_saves_go_by_steps(job):
    options = {"metric_for_best_model": "loss", "greater_is_better": True, "save_total_limit": 2}
    for run in (theirs := job(stock=True, every=1), ours := job(every=1)):
        best = train(replace(run, fixed=True, options=options)).state.best_model_checkpoint
        assert best == f"{run.directory}/checkpoint-7"
    assert folders_in(ours) == folders_in(theirs)


def test_a_resume_keeps_the_batch_size_that_was_found(job):
    class Small(Trainer):
        def compute_loss(self, model, inputs, *given, **options):
            if model.training and len(inputs["x"]) > 3:
                raise RuntimeError("CUDA out of memory.")
            return super().compute_loss(model, inputs, *given, **options)

    options = {"options": {"auto_find_batch_size": True}}
    with pytest.raises(Crash):
        train(crashing(broken := job(**options), 25), kind=Small)
    ends = [transformers_outcome(train(one, kind=Small)) for one in (broken, job(**options))]
    assert same(*ends) and ends[0]["steps"] == 27


def test_the_logged_rate_counts_the_tokens_of_this_start(tmp_path):
    (first := language_model(tmp_path, include_num_input_tokens_seen="all")).add_callback(
        CrashAt(5)
    )
    with pytest.raises(Crash):
        first.train()
    (second := language_model(tmp_path, include_num_input_tokens_seen="all")).train()
    assert second._initial_num_input_tokens_seen == 4 * 4 * 8


def test_ctrl_c_is_a_keyboard_interrupt(job):
    run = job(after_step=lambda step: step == 4 and signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(run)
    assert steps_in(run) == [3, 4]


def test_a_missing_checkpoint_and_a_url_are_refused(job, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="Can't find a valid checkpoint"):
        train(job(), str(tmp_path / "checkpoint-5"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="output_dir is a URL"):
        transformers_trainer(replace(job(), directory="s3://bucket/run"))
    assert not (tmp_path / "s3:").exists()


def whole_weights(rank, job):
    state = train(job).model.state_dict().items()
    return digest({name: getattr(one, "full_tensor", one.clone)() for name, one in state})


def test_under_fsdp2_the_tensors_are_read_from_the_dcp_folders(job):
    run = job(plugin=True, epochs=1, every=100)
    expected, _ = on_ranks(2, whole_weights, run, as_torchrun=True)
    assert digest(loops.read_weights(run.directory)) == expected
    assert loops.read_state(run.directory).optimizer["state"][0]["exp_avg"].shape == (16, 8)
    for name in ("pytorch_model_fsdp_0", "optimizer_0"):
        flip(next(Path(run.directory).glob(f"*/{name}/*.distcp")))
    with pytest.raises(tsf.CorruptFile, match="pytorch_model_fsdp_0"):
        tsf.open(run.directory).load("model")
    with pytest.raises(tsf.CorruptFile, match="optimizer_0"):
        tsf.open(run.directory).load("optimizer")
