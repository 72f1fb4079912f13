import json
import os
from dataclasses import replace
from pathlib import Path
from unittest import mock

import datasets
import peft
import pytest
import torch
import transformers
import trl
from accelerate import DistributedType
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import DataLoader
from transformers.trainer_jit_checkpoint import CheckpointManager

import loops
import tensorstore_fmt as tsf
from loops.integrations.transformers import ExactResume, Trainer
from loops.runtime.digests import digest
from tensorstore_fmt.convert import convert
from tools.drills.trainer_jobs import transformers_outcome, transformers_trainer, with_transformers
from tools.starts import Start

from .stops import Crash, crash, crashing, reads, same, signalled, terminate

pytestmark = pytest.mark.filterwarnings("error::loops.Notice")
BEST = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True}


def train(job, resume=None, **options):
    trainer = transformers_trainer(job, **options)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def steps_in(job):
    return tsf.Checkpoints(job.directory, readonly=True).steps()


def folders_in(job):
    return sorted(one.name for one in Path(job.directory).glob("checkpoint-*"))


@pytest.mark.sampled
@pytest.mark.parametrize("strategy", ["epoch", "no"])
def test_sigterm_saves_whatever_the_save_strategy(job, strategy):
    options = {"save_strategy": strategy, "eval_on_start": True}
    options = {"samples": 26, "epochs": 2, "options": options}
    unbroken, broken = with_transformers(job(**options)), job(**options)
    for step in range(1, unbroken["steps"] + 1):
        terminate(with_transformers, broken, step)
    assert same(with_transformers(broken), unbroken)


def test_shuffled_data_comes_in_the_stock_order(job):
    orders = []
    for stock in (True, False):
        with reads() as read:
            with_transformers(job(stock=stock))
        orders.append(list(read))
    assert orders[0] == orders[1] != sorted(orders[0])


@pytest.mark.slow
def test_persistent_workers_give_the_stock_bits_and_resume(job):
    options = {"fixed": True, "workers": 1, "options": {"dataloader_persistent_workers": True}}
    crash(with_transformers, broken := job(**options), 10)
    assert same(with_transformers(broken), with_transformers(job(stock=True, **options)))


def test_a_loader_of_the_users_own(job):
    class Own(Trainer):
        def get_train_dataloader(self):
            return DataLoader(self.train_dataset, 4, shuffle=True)

    def script(job):
        return transformers_outcome(train(job, kind=Own))

    broken = job(every=1)
    for step in (3, 8, 9):
        crash(script, broken, step)
    assert same(script(broken), script(job()))


def test_true_must_resume_and_false_starts_afresh(job):
    with pytest.raises(ValueError, match="No valid checkpoint"):
        train(used := job(), True)
    train(used, False)
    with pytest.raises(Crash):
        train(crashing(used, 4), False)
    assert steps_in(used) == [3] and Path(used.directory, "earlier-runs/1/checkpoint-21").is_dir()
    assert train(used, True).state.global_step == 21


def test_a_step_of_this_run_or_of_another_is_a_place_to_start(job):
    unbroken = with_transformers(source := job())
    with pytest.raises(Crash):
        train(crashing(branch := job(), 13), f"{source.directory}@6")
    assert steps_in(branch) == [9, 12]
    with reads() as read:
        assert same(transformers_outcome(train(branch, f"{source.directory}@6")), unbroken)
    assert len(read) < 100  # The second start went on from step 12.
    with pytest.warns(loops.Notice, match="Starting a new run.*did not start from"):
        train(branch, f"{source.directory}@9")
    assert steps_in(branch) == [12, 15, 18, 21]
    with pytest.raises(Crash):
        train(crashing(source, 10), f"{source.directory}/checkpoint-6")
    assert steps_in(source) == [3, 6, 9]


def test_a_finished_run_can_be_made_longer_but_not_changed(job):
    def with_steps(job, steps, **more):
        return replace(job, options={"max_steps": steps, "lr_scheduler_type": "constant", **more})

    short = job()
    train(with_steps(short, 5, eval_strategy="no"))
    with pytest.raises(loops.SettingsChanged, match=r"learning_rate was 0\.01 and is 0\.5"):
        train(with_steps(short, 5, learning_rate=0.5), True)
    with pytest.warns(loops.Notice, match="steps was 5 and is 12"):
        longer = with_transformers(replace(with_steps(short, 12, eval_strategy="no"), resume=True))
    assert same(longer, with_transformers(with_steps(job(), 12, eval_strategy="no")))


def test_a_callback_that_exits_after_a_save_keeps_that_snapshot(job):
    class Exit(transformers.TrainerCallback):
        def on_save(self, *arguments, **options):
            raise SystemExit

    with pytest.raises(SystemExit):
        train(left := job(), callbacks=[Exit()])
    assert steps_in(left) == [3]


@pytest.mark.sampled
@pytest.mark.parametrize("limit", [1, 2, 3])
def test_the_best_model_and_the_limit_mean_what_they_do_in_the_stock_class(job, limit):
    # The loss falls, so with this the best checkpoint is an early one.
    options = BEST | {"greater_is_better": True, "save_total_limit": limit}
    stock = train(theirs := job(stock=True, fixed=True, options=options))
    crash(with_transformers, broken := job(fixed=True, options=options), 11)
    ours = train(broken)
    best = stock.state.best_global_step
    assert best < 9 and ours.state.best_model_checkpoint == f"{broken.directory}/checkpoint-{best}"
    assert digest(ours.model.state_dict()) == digest(stock.model.state_dict())
    kept = sorted(int(name.partition("-")[2]) for name in os.listdir(theirs.directory))
    assert steps_in(broken) == kept and folders_in(broken) == folders_in(theirs)


def test_a_callback_with_a_state_dict_is_restored(job):
    class Count(transformers.TrainerCallback):
        steps = 0

        def on_train_begin(self, *arguments, **options):
            self.steps = 0

        def on_step_end(self, *arguments, **options):
            self.steps += 1

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    with pytest.raises(Crash):
        train(crashing(broken := job(), 5), callbacks=[Count()])
    train(broken, callbacks=[count := Count()])
    assert count.steps == 21


def test_it_takes_over_from_the_newest_whole_stock_checkpoint(job):
    options = {
        "fixed": True,
        "options": {"train_sampling_strategy": "random", "save_total_limit": 1},
    }
    unbroken, broken = with_transformers(job(stock=True, **options)), job(**options)
    crash(with_transformers, replace(broken, stock=True), 11)
    Path(broken.directory, "checkpoint-12").mkdir()
    stock = f"{broken.directory}/checkpoint-9"
    with pytest.warns(loops.Notice, match="checkpoint-12 is not a whole checkpoint"):
        crash(with_transformers, replace(broken, resume=stock), 17)
        assert transformers_outcome(train(broken, stock))["bits"] == unbroken["bits"]
    assert folders_in(broken) == ["checkpoint-21"] and steps_in(broken) == [21]


def test_a_directory_for_each_node_is_refused(job):
    with pytest.raises(NotImplementedError, match="save_on_each_node"):
        train(job(options={"save_on_each_node": True}))


def test_a_just_in_time_checkpoint_is_a_folder(job, monkeypatch):
    def start(job):
        return Start([lambda rank: with_transformers(job)])

    # The process cannot end before Transformers' own timer has, which takes three seconds.
    monkeypatch.setattr(CheckpointManager.__init__, "__defaults__", (0.2,))
    broken = job(options={"enable_jit_checkpoint": True})
    with start(signalled(broken, 5)) as stopped:
        assert stopped.join() == [143]
    assert folders_in(broken) == ["checkpoint-3", "checkpoint-5"]
    with start(broken) as resumed, start(job()) as unbroken:
        assert same(*resumed.results(), *unbroken.results())


def test_deepspeed_is_refused_before_the_first_step(job):
    trainer = transformers_trainer(refused := job())
    trainer.accelerator.state.distributed_type = DistributedType.DEEPSPEED
    with pytest.raises(NotImplementedError, match="does not support DeepSpeed"):
        trainer.train()
    assert not os.listdir(refused.directory)


# Real models


def tokenizer():
    words = {word: number for number, word in enumerate(["<eos>", "<unk>", *"abcdefghijklmn"])}
    inner = Tokenizer(models.WordLevel(words, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<eos>", pad_token="<eos>"
    )


def gpt():
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 32}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )


def rows(count=22):
    ids = torch.randint(2, 16, (count, 8), generator=torch.Generator().manual_seed(0)).tolist()
    return datasets.Dataset.from_dict({"input_ids": ids, "labels": ids})


def arguments(directory, kind=transformers.TrainingArguments, **more):
    usual = {"per_device_train_batch_size": 4, "save_steps": 2, "max_steps": 9, "bf16": False}
    return kind(str(directory), use_cpu=True, disable_tqdm=True, learning_rate=0.01, **usual | more)


class CrashAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **options):
        if state.global_step == self.step:
            raise Crash


def plain(directory, kind=Trainer):
    return kind(gpt(), arguments(directory), train_dataset=rows())


def streamed(directory, kind=Trainer):
    stream = rows().to_iterable_dataset(num_shards=2).shuffle(seed=1, buffer_size=5)
    return kind(gpt(), arguments(directory), train_dataset=stream)


def seq2seq(directory, kind=None):
    class Mine(ExactResume, transformers.Seq2SeqTrainer):
        pass

    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "d_model": 16, "d_ff": 16, "d_kv": 4, "num_layers": 1}
    config = transformers.T5Config(**sizes, num_heads=2, decoder_start_token_id=0)
    given = arguments(directory, transformers.Seq2SeqTrainingArguments)
    return (kind or Mine)(
        transformers.T5ForConditionalGeneration(config), given, train_dataset=rows()
    )


def lora_with_trl(directory, kind=None, model=None):
    class Mine(ExactResume, trl.SFTTrainer):
        pass

    texts = [" ".join("abcdefghijklmn"[i % 5 : 6 + i % 7]) for i in range(22)]
    return (kind or Mine)(
        model=model or gpt(),
        args=arguments(directory, trl.SFTConfig, loss_type="nll"),
        train_dataset=datasets.Dataset.from_dict({"text": texts}),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(
            r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM"
        ),
    )


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("make", "stock"),
    [
        (plain, transformers.Trainer),
        (streamed, transformers.Trainer),
        (seq2seq, transformers.Seq2SeqTrainer),
        (lora_with_trl, trl.SFTTrainer),
    ],
)
def test_real_models_and_subclasses_resume_to_the_stock_bits(tmp_path, make, stock):
    (theirs := make(tmp_path / "stock", stock)).train()
    for step in (4, 8):
        (ours := make(tmp_path / "ours")).add_callback(CrashAt(step))
        with pytest.raises(Crash):
            ours.train()
    (ours := make(tmp_path / "ours")).train()
    assert ours.resume_verified is True
    assert digest(ours.model.state_dict()) == digest(theirs.model.state_dict())


def test_other_generation_settings_resume_a_sequence_to_sequence_run(tmp_path):
    class Seq2Seq(ExactResume, transformers.Seq2SeqTrainer):
        pass

    def train(steps, resume, **options):
        torch.manual_seed(0)
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
        config = transformers.T5Config(vocab_size=16, decoder_start_token_id=0, **sizes)
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (16, 4))]
        arguments = transformers.Seq2SeqTrainingArguments(
            tmp_path, max_steps=steps, lr_scheduler_type="constant", use_cpu=True, **options
        )
        model = transformers.T5ForConditionalGeneration(config)
        return Seq2Seq(model, arguments, train_dataset=data).train(resume).global_step

    train(2, None)
    with pytest.warns(loops.Notice, match="max_steps was 2"):
        assert train(3, True, predict_with_generate=True, generation_num_beams=3) == 3


def test_a_peft_run_leaves_its_base_out_and_notices_another(tmp_path):
    (trainer := lora_with_trl(tmp_path)).train()
    assert all("lora_" in name for name in tsf.load(tmp_path)["model"])
    trainer.save_model(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(gpt(), tmp_path / "adapter")
    assert digest(loaded.state_dict()) == digest(trainer.model.state_dict())
    (other := gpt()).transformer.wpe.weight.data += 1
    with pytest.raises(loops.SettingsChanged, match=r"weights differ in .*wpe\.weight"):
        lora_with_trl(tmp_path, model=other).train(resume_from_checkpoint=True)


@pytest.mark.filterwarnings("ignore:tied tensors")
def test_from_pretrained_loads_what_save_model_and_convert_write(tmp_path):
    (trainer := plain(tmp_path / "run")).train()
    trainer.save_model()
    convert(f"{tmp_path}/run@9", f"{tmp_path}/converted/", weights="last")
    for folder in ("run", "converted"):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        assert digest(loaded.state_dict()) == digest(trainer.model.state_dict())
    assert plain(tmp_path / "run").train().global_step == 9


def test_the_hub_gets_the_model_and_rules_that_keep_the_snapshots_out(tmp_path):
    uploads = []

    def upload_folder(folder_path, **options):
        uploads.append({path.name for path in Path(folder_path).iterdir()})
        return mock.Mock()

    hub = mock.Mock(upload_folder=upload_folder)
    hub.create_repo.return_value.repo_id = "someone/model"
    (tmp_path / ".gitignore").write_text("notes.txt")
    with mock.patch("transformers.trainer.hf_api", return_value=hub):
        Trainer(gpt(), arguments(tmp_path, push_to_hub=True), train_dataset=rows()).train()
    assert uploads and all({"model.safetensors", ".gitignore"} <= names for names in uploads)
    assert (tmp_path / ".gitignore").read_text().split()[:2] == ["notes.txt", "*.tsf"]
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "gpt2"
