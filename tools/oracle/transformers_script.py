"""The script of a Transformers set-up: a tiny model, its data, and each kind of trainer."""

import copy
import random
from pathlib import Path

import datasets
import peft
import sentence_transformers
import torch
import transformers
from sentence_transformers.sentence_transformer import losses, modules
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from transformers.trainer_utils import get_last_checkpoint
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import loops
from loops.integrations.transformers import ExactResume, Trainer

from .checks import require
from .reports import finished_row, require_close, require_weights
from .stock import RUN, comparable, contents

_WORDS = ["[pad]", "[end]", "[unknown]", *"abcdefghijklm"]
_EVENTS = [name for name in vars(transformers.TrainerCallback) if name.startswith("on_")]


def train(s, launch, rank):
    datasets.disable_progress_bars()
    transformers.set_seed(0)
    calls = []
    kind, arguments = (TRAINERS | NAMED_ONLY)[s.trainer](s)
    callbacks = arguments.pop("callbacks", [])
    if not launch.stock:
        is_plain = kind is transformers.Trainer
        kind = Trainer if is_plain else type(kind.__name__, (ExactResume, kind), {})
    trainer = kind(**arguments, callbacks=[*callbacks, _recorder(s, launch, calls)])
    # Our class goes on by itself, but from the stock class's folders only when it is asked to.
    resumes = launch.resumes and (launch.stock or not Path(RUN, ".lock").exists())
    output = trainer.train(resume_from_checkpoint=get_last_checkpoint(RUN) if resumes else None)
    assert getattr(trainer, "resume_verified", None) is not False, "the verdict: not the same bits"
    if not (launch.stock or rank):
        _require_true_reports(s, trainer)
    return {
        "weights": [
            trainer.model.state_dict(),
            [getattr(one, "average", None) for one in (trainer, *callbacks)],
            getattr(trainer, "loss", nn.Module()).state_dict(),
        ],
        "logs": [trainer.state.log_history, output.global_step, output.training_loss],
        "calls": calls,
    }


def _require_true_reports(s, trainer):
    """The oracle finds these logs and weights to be the stock class's."""
    state = trainer.state
    row = finished_row(RUN, state.global_step)
    losses = {one["step"]: one["eval_loss"] for one in state.log_history if "eval_loss" in one}
    require_close("score", losses.get(row["weights_step"]), row["validation_loss"], 0)
    if row["weights"] == "best":
        named = state.best_model_checkpoint
        require(named.endswith(f"-{row['weights_step']}"), "the reported step", named, row)
    if row["weights"] == "last" or (row["weights"] and s.loads_best):
        require_weights(row, trainer.model.state_dict())
    if row["snapshot_step"] is not None:
        found = {one["step"]: one["validation_loss"] for one in loops.read_history(RUN)}
        require_close("curve", [*losses.values()], [*map(found.get, losses)], 0)


def _recorder(s, launch, calls):
    """A callback that notes each call. Having `on_save` at all changes how a folder is written."""

    def hook(event):
        def record(self, args, state, control, logs=None, metrics=None, **others):
            seen = logs or metrics
            if event == "on_save" and state.is_world_process_zero:
                # The other rank may not have written its file yet, and a card may hold times.
                unsure = ("rng_state_1.pth", "README.md")
                seen = contents(Path(RUN, f"checkpoint-{state.global_step}"), unsure)
            calls.append(comparable([event, state.global_step, state.epoch, vars(control), seen]))
            if event == "on_step_end":
                launch.after_step(state.global_step)

        return record

    hooks = {event: hook(event) for event in _EVENTS if s.on_save or event != "on_save"}
    return type("Recorder", (transformers.TrainerCallback,), hooks)()


def _arguments(s, kind=transformers.TrainingArguments, **more):
    is_ranked = s.loads_best or s.saves == "best"
    return kind(
        output_dir=RUN,
        max_steps=s.steps,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=s.accumulate,
        learning_rate=0.05,
        warmup_steps=2,
        logging_steps=2,
        save_strategy=s.saves,
        save_steps=s.every,
        eval_strategy=s.evaluates,
        eval_steps=s.every,
        save_total_limit=s.limit,
        load_best_model_at_end=s.loads_best,
        metric_for_best_model="loss" if is_ranked else None,
        save_only_model=s.only_model,
        include_num_input_tokens_seen="all" if s.counts_tokens else "no",
        dataloader_num_workers=s.workers,
        train_sampling_strategy="random" if s.shuffles else "sequential",
        ddp_find_unused_parameters=False,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
        log_level="error",
        **more,
    )


# Models and data


def _words():
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(_WORDS)}, "[unknown]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return words


def _tokenizer():
    special = {"pad_token": "[pad]", "eos_token": "[end]", "unk_token": "[unknown]"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=_words(), **special)


def _in_its_dtype(s, model):
    return model.to(torch.bfloat16 if s.bfloat16 else torch.float32)


def _language_model(s):
    config = transformers.LlamaConfig(
        vocab_size=len(_WORDS),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=0.2 * s.dropout,
        tie_word_embeddings=True,
        pad_token_id=0,
        eos_token_id=1,
    )
    model = _in_its_dtype(s, transformers.LlamaForCausalLM(config))
    if not s.peft:
        return model
    adapter = peft.LoraConfig(r=2, target_modules="..*[qv]_proj", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, adapter)


class _Module(nn.Module):
    """A model that is not one of Transformers' own."""

    def __init__(self, s):
        super().__init__()
        size = len(_WORDS)
        self.layers = nn.Sequential(
            nn.Embedding(size, 8), nn.Dropout(0.2 * s.dropout), nn.Linear(8, size)
        )

    def forward(self, input_ids, labels):
        logits = self.layers(input_ids)[:, :-1].flatten(0, 1)
        return {"loss": nn.functional.cross_entropy(logits.float(), labels[:, 1:].flatten())}


class _Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(self.rows[worker.id :: worker.num_workers] if worker else self.rows)


def _data(s, row, wrap=datasets.Dataset.from_list):
    """The training and evaluation data. `row` makes a sample from a source of random tokens."""
    chance = random.Random(0)
    rows = [row(lambda: chance.choices(range(3, len(_WORDS)), k=4)) for _ in range(s.samples + 4)]
    return {"train_dataset": wrap(rows[4:]), "eval_dataset": wrap(rows[:4])}


def _texts(s, *columns, **constants):
    def row(tokens):
        texts = {name: "".join(f" {_WORDS[n]}" for n in tokens()) for name in columns}
        return texts | constants

    return _data(s, row)


def _tokens(s):
    data = _data(s, lambda tokens: dict.fromkeys(("input_ids", "labels"), tokens()), list)
    return data | ({"train_dataset": _Stream(data["train_dataset"])} if s.stream else {})


# Each of these gives a stock class and its arguments.


class _Averaging(transformers.Trainer):
    """It keeps a running average of the loss, which scales the next, in a file of its own."""

    average = torch.tensor(1.0)

    def compute_loss(self, model, inputs, return_outputs=False, **options):
        if not model.training:
            return super().compute_loss(model, inputs, return_outputs, **options)
        loss = super().compute_loss(model, inputs, **options) / self.average
        self.average = 0.9 * self.average + 0.1 * self.accelerator.reduce(loss.detach(), "mean")
        return loss

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        if self.args.should_save:
            torch.save(self.average, f"{RUN}/checkpoint-{self.state.global_step}/average.pt")

    def _load_from_checkpoint(self, folder, model=None):
        super()._load_from_checkpoint(folder, model)
        self.average = torch.load(f"{folder}/average.pt")


def _plain(s, kind=transformers.Trainer):
    return kind, {"model": _language_model(s), "args": _arguments(s), **_tokens(s)}


def _module(s, kind=_Module):
    model = _in_its_dtype(s, kind(s))
    return transformers.Trainer, {"model": model, "args": _arguments(s), **_tokens(s)}


def _of_trl(s, config, data, **options):
    args = _arguments(s, config, **options)
    return {"model": _language_model(s), "args": args, "processing_class": _tokenizer(), **data}


def _sft(s):
    data = _texts(s, "text")
    if s.stream:
        data["train_dataset"] = data["train_dataset"].to_iterable_dataset(num_shards=2)
    return SFTTrainer, _of_trl(s, SFTConfig, data)


def _dpo(s, moves=False):
    data = _texts(s, "prompt", "chosen", "rejected")
    options = {"sync_ref_model": moves, "ref_model_sync_steps": 2, "disable_dropout": not s.dropout}
    arguments = _of_trl(s, DPOConfig, data, **options)
    reference = None if s.peft else copy.deepcopy(arguments["model"])
    return DPOTrainer, arguments | {"ref_model": reference}


def _grpo(s):
    def reward(completion_ids, **others):
        return [float(sum(one)) for one in completion_ids]

    options = {"num_generations": 2, "num_iterations": 2, "max_completion_length": 3}
    arguments = _of_trl(s, GRPOConfig, _texts(s, "prompt"), shuffle_dataset=s.shuffles, **options)
    return GRPOTrainer, arguments | {"reward_funcs": reward}


def _sentences(s, has_weights=False):
    layers = [modules.StaticEmbedding(_words(), embedding_dim=8), modules.Dropout(0.2 * s.dropout)]
    model = sentence_transformers.SentenceTransformer(modules=layers, device="cpu")
    model.model_card_data.generate_widget_examples = False
    if has_weights:
        loss, data = losses.SoftmaxLoss(model, 8, 2), _texts(s, "first", "second", label=1)
    else:
        loss, data = losses.MultipleNegativesRankingLoss(model), _texts(s, "anchor", "positive")
    args = _arguments(s, sentence_transformers.SentenceTransformerTrainingArguments)
    arguments = {"model": model, "args": args, "loss": _in_its_dtype(s, loss), **data}
    return sentence_transformers.SentenceTransformerTrainer, arguments


class _MovingAverage(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, model, **others):
        self.average = {name: one.detach().clone() for name, one in model.named_parameters()}

    def on_step_end(self, args, state, control, model, **others):
        for name, one in model.named_parameters():
            self.average[name].lerp_(one.detach(), 0.1)


def _averaged(s):
    kind, arguments = _plain(s)
    return kind, arguments | {"callbacks": [_MovingAverage()]}


class _WarmsUp(_Module):
    calls = 0

    def forward(self, input_ids, labels):
        self.calls += self.training
        return {"loss": super().forward(input_ids, labels)["loss"] * min(1, self.calls / 20)}


def _galore(s):
    options = {"optim_target_modules": ["attn", "mlp"], "optim_args": "rank=2, update_proj_gap=3"}
    kind, arguments = _plain(s)
    return kind, arguments | {"args": _arguments(s, optim="galore_adamw_layerwise", **options)}


NAMED_ONLY = {
    "average in a callback": _averaged,
    "counter in a module": lambda s: _module(s, _WarmsUp),
    "layerwise GaLore": _galore,
}
"""The generator draws none of these. The last needs galore-torch."""

TRAINERS = {
    "Trainer": _plain,
    "module": _module,
    "subclass": lambda s: _plain(s, _Averaging),
    "SFT": _sft,
    "DPO": _dpo,
    "DPO with a moving reference": lambda s: _dpo(s, moves=True),
    "GRPO": _grpo,
    "sentences": _sentences,
    "sentences with weights in the loss": lambda s: _sentences(s, has_weights=True),
}
