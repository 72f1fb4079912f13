"""Training scripts of many kinds, for the drill of resumes.

Each function gives those arguments of `fit` in which it differs from `usual`. It runs in a process
of its own, with the working directory set to a folder that outlives a kill.
"""

import copy
import os
import random
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader

import loops

SAMPLES, BATCH = 36, 4


@dataclass(frozen=True)
class SetUp:
    make: Callable[[], dict]
    needs: tuple[str, ...]
    """The libraries that it imports."""
    cause: str | None
    """What the verdict must say, as a regular expression. None where the resume must be exact."""
    foretold: str | None
    """What the first attempt must have said of that cause, by its first snapshot."""


SET_UPS: dict[str, SetUp] = {}


def set_up(*needs, cause=None, foretold=None):
    def register(make):
        SET_UPS[make.__name__.replace("_", " ")] = SetUp(make, needs, cause, foretold)
        return make

    return register


def arguments(name):
    loops.seed_everything(0)
    given = SET_UPS[name].make()
    model = given.setdefault("model", network())
    if not isinstance(optimizer := given.get("optimizer", adamw), torch.optim.Optimizer):
        optimizer = optimizer(model.parameters())
    return {**usual(), **given, "optimizer": optimizer}


def usual():
    return {
        "train_loader": DataLoader(Rows(), BATCH, shuffle=True),
        "loss": cross_entropy,
        "plan": loops.Simple(steps=30),
        "listeners": [],
    }


def adamw(parameters):
    return torch.optim.AdamW(parameters, 0.01)


def network(*middle):
    return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), *middle, nn.Dropout(0.2), nn.Linear(64, 3))


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def row(index):
    """A sample with augmentation from all three global generators."""
    noise = torch.randn(8) + np.random.normal() + random.random()
    return torch.arange(8.0).mul(int(index) + 1).sin() + 0.1 * noise, int(index) % 3


def by_index(model, indices):
    """For loaders whose batches are numbers of samples."""
    indices = torch.as_tensor(indices)
    inputs = (torch.arange(8.0) * (indices[:, None] + 1)).sin()
    return loops.Output(F.cross_entropy(model(inputs), indices % 3), len(indices))


def indices_from(loader):
    return {"train_loader": loader, "loss": by_index}


class Rows(data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return row(index)


def timm_without_torchvision():
    """timm imports torchvision, of which nothing is used here."""
    for name in ("ops", "ops.misc", "transforms", "transforms.functional", "datasets", "models"):
        sys.modules["torchvision"] = sys.modules[f"torchvision.{name}"] = mock.MagicMock()
    sys.modules["torchvision.models.feature_extraction"] = mock.MagicMock()
    sys.modules["torchvision.ops.misc"].FrozenBatchNorm2d = type("Frozen", (), {})
    import timm.data.distributed_sampler
    import timm.data.loader
    import timm.optim

    return timm


# Loaders and samplers


@set_up()
def augmentation_in_two_workers():
    return {"train_loader": DataLoader(Rows(), BATCH, shuffle=True, num_workers=2)}


@set_up()
def persistent_workers_and_accumulation():
    loader = DataLoader(Rows(), BATCH, shuffle=True, num_workers=2, persistent_workers=True)
    return {"train_loader": loader, "accumulate": 2}


@set_up()
def weighted_sampler_with_its_own_generator():
    generator = torch.Generator().manual_seed(1)
    sampler = data.WeightedRandomSampler(range(1, SAMPLES + 1), SAMPLES, generator=generator)
    return {"train_loader": DataLoader(Rows(), BATCH, sampler=sampler)}


@set_up()
def sampler_that_shuffles_its_own_list():
    class Sampler:
        def __init__(self):
            self.order = list(range(SAMPLES))

        def __iter__(self):
            random.shuffle(self.order)
            return iter(self.order)

    return {"train_loader": DataLoader(Rows(), BATCH, sampler=Sampler())}


@set_up("sklearn")
def batches_of_numpy_indices_from_scikit_learn():
    from sklearn.model_selection import StratifiedKFold

    class Folds:
        def __iter__(self):
            labels = np.arange(SAMPLES) % 3
            return (fold for _, fold in StratifiedKFold(9, shuffle=True).split(labels, labels))

    return {"train_loader": DataLoader(Rows(), batch_sampler=Folds())}


@set_up(cause="batch differs.*sampler", foretold=r"sampler makes a generator with .*default_rng")
def sampler_seeded_by_the_system():
    class Sampler:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(SAMPLES).tolist())

    return {"train_loader": DataLoader(Rows(), BATCH, sampler=Sampler())}


@set_up("torchdata.stateful_dataloader")
def torchdata_stateful_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return {"train_loader": StatefulDataLoader(Rows(), BATCH, shuffle=True, num_workers=1)}


@set_up("torchdata.nodes")
def torchdata_nodes():
    from torchdata import nodes

    sampler = nodes.SamplerWrapper(data.DistributedSampler(range(SAMPLES), 1, 0))
    return indices_from(nodes.Loader(nodes.Batcher(sampler, BATCH)))


@set_up("accelerate")
def loader_prepared_by_accelerate():
    from accelerate import Accelerator

    return {"train_loader": Accelerator(cpu=True).prepare(DataLoader(Rows(), BATCH, shuffle=True))}


@set_up("lightning.pytorch")
def combined_loader_of_lightning():
    from lightning.pytorch.utilities import CombinedLoader

    loaders = [DataLoader(range(size), BATCH, shuffle=True) for size in (SAMPLES, 16)]
    return {
        "train_loader": CombinedLoader(loaders, "max_size_cycle"),
        "loss": lambda model, batch: by_index(model, torch.cat(batch[0])),
    }


@set_up("timm")
def multi_epochs_loader_of_timm():
    loader = timm_without_torchvision().data.loader.MultiEpochsDataLoader
    return {"train_loader": loader(Rows(), BATCH, shuffle=True)}


@set_up("timm")
def repeated_augmentation_sampler_of_timm():
    kind = timm_without_torchvision().data.distributed_sampler.RepeatAugSampler
    sampler = kind(Rows(), num_replicas=1, rank=0, selected_round=0)
    return {"train_loader": DataLoader(Rows(), BATCH, sampler=sampler)}


# Streams


@set_up()
def stream_that_shuffles_its_own_list():
    class Stream(data.IterableDataset):
        def __init__(self):
            self.order = list(range(SAMPLES))

        def __iter__(self):
            random.shuffle(self.order)
            return map(row, self.order)

    return {"train_loader": DataLoader(Stream(), BATCH)}


@set_up()
def stream_that_counts_epochs_in_persistent_workers():
    class Stream(data.IterableDataset):
        epoch = 0

        def __iter__(self):
            self.epoch += 1
            order = random.Random(self.epoch).sample(range(SAMPLES), SAMPLES)
            return map(row, order[data.get_worker_info().id :: 2])

    return {"train_loader": DataLoader(Stream(), BATCH, num_workers=2, persistent_workers=True)}


@set_up()
def generator_that_can_be_read_once():
    return indices_from(torch.randint(SAMPLES, (BATCH,)) for _ in range(100))


@set_up()
def stream_whose_state_forgets_its_buffer():
    class Stream(data.IterableDataset):
        read = 0

        def __iter__(self):
            buffer = []
            while self.read < SAMPLES or buffer:
                while self.read < SAMPLES and len(buffer) < 8:
                    buffer.append(self.read)
                    self.read += 1
                yield row(buffer.pop(random.randrange(len(buffer))))
            self.read = 0

        def state_dict(self):
            return {"read": self.read}

        def load_state_dict(self, state):
            self.read = state["read"]

    return {"train_loader": DataLoader(Stream(), BATCH)}


@set_up(cause="batch differs.*(clock|time_ns)", foretold="dataset makes a generator with .*time_ns")
def stream_ordered_by_the_clock():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(random.Random(time.time_ns()).sample(range(SAMPLES), SAMPLES))

    return indices_from(DataLoader(Stream(), BATCH))


def _table():
    import datasets

    return datasets.Dataset.from_dict({"index": list(range(SAMPLES))})


def _of_rows(dataset, **options):
    def collate(rows):
        return torch.tensor([one["index"] for one in rows])

    return indices_from(DataLoader(dataset, BATCH, collate_fn=collate, **options))


@set_up("datasets")
def datasets_table_with_a_random_transform():
    def shifted(rows):
        return {"index": [index + random.randrange(3) for index in rows["index"]]}

    return _of_rows(_table().with_transform(shifted), shuffle=True)


@set_up("datasets")
def datasets_stream_with_a_shuffle_buffer():
    return _of_rows(_table().to_iterable_dataset(4).shuffle(seed=1, buffer_size=10))


@set_up("datasets")
def datasets_stream_in_two_workers():
    stream = _table().to_iterable_dataset(4).filter(lambda one: one["index"] % 7)
    return _of_rows(stream, num_workers=2)


@set_up("datasets")
def datasets_streams_interleaved_at_random():
    import datasets

    streams = [_table().to_iterable_dataset(2), _table().to_iterable_dataset(3).skip(5)]
    return _of_rows(datasets.interleave_datasets(streams, [0.6, 0.4], seed=1))


def _tar(shuffle):
    import webdataset

    with webdataset.TarWriter("samples.tar") as archive:
        for index in range(SAMPLES):
            archive.write({"__key__": str(index), "cls": index})
    stream = shuffle(webdataset, webdataset.WebDataset(["samples.tar"], shardshuffle=False))
    return _of_rows(stream.map(lambda one: {"index": int(one["__key__"])}))


@set_up("webdataset", cause="batch differs.*stream", foretold="shuffles without a seed")
def webdataset_with_its_unseeded_shuffle():
    return _tar(lambda _, stream: stream.shuffle(20))


@set_up("webdataset")
def webdataset_with_detshuffle():
    return _tar(lambda webdataset, stream: stream.compose(webdataset.detshuffle(20, 10, seed=1)))


def _chunks(name):
    import litdata

    if not os.path.exists(name):
        os.mkdir(name)
        cache = litdata.streaming.Cache(name, chunk_size=5)
        for index in range(SAMPLES // 2):
            cache[index] = index + len(name)
        cache.done()
        cache.merge()
    return litdata.StreamingDataset(name, shuffle=True)


@set_up("litdata")
def weighted_mix_of_litdata():
    import litdata

    parts = [_chunks("one"), _chunks("another")]
    mix = litdata.CombinedStreamingDataset(parts, weights=[0.6, 0.4], iterate_over_all=False)
    return indices_from(litdata.StreamingDataLoader(mix, batch_size=BATCH))


@set_up("litdata")
def dataset_of_litdata_in_a_plain_loader():
    return indices_from(DataLoader(_chunks("one"), BATCH))


# Optimizers


@set_up()
def lbfgs():
    return {"optimizer": lambda parameters: torch.optim.LBFGS(parameters, 0.1, max_iter=2)}


@set_up()
def muon_beside_adamw_with_a_scheduler():
    def step(context, batch):
        context.backward(cross_entropy(context.model, batch))
        context.update()

    model = network()
    matrices = torch.optim.Muon([one for one in model.parameters() if one.ndim == 2])
    biases = adamw([one for one in model.parameters() if one.ndim == 1])
    plan = loops.Simple(steps=30, schedule=loops.schedules.warmup_cosine(5))
    optimizers = {"matrices": matrices, "biases": biases}
    return {
        "model": model,
        "optimizer": lambda _: optimizers,
        "loss": None,
        "step": step,
        "plan": plan,
    }


@set_up()
def sparse_adam_on_an_embedding():
    return {
        "model": nn.Embedding(SAMPLES, 3, sparse=True),
        "optimizer": lambda parameters: torch.optim.SparseAdam(list(parameters)),
        "train_loader": DataLoader(range(SAMPLES), BATCH, shuffle=True),
        "loss": lambda model, batch: F.cross_entropy(model(batch), batch % 3),
    }


@set_up("transformers.optimization")
def adafactor_of_transformers():
    from transformers.optimization import Adafactor

    return {"optimizer": lambda all: Adafactor(all, lr=0.01, relative_step=False)}


@set_up("schedulefree")
def schedule_free_adamw_with_validation():
    from schedulefree import AdamWScheduleFree

    return {"optimizer": AdamWScheduleFree, "validation": DataLoader(Rows(), 12)}


@set_up("timm")
def lookahead_of_timm():
    return {"optimizer": lambda all: timm_without_torchvision().optim.Lookahead(adamw(all), k=4)}


@set_up("pytorch_optimizer")
def prodigy_of_pytorch_optimizer():
    from pytorch_optimizer import Prodigy

    return {"optimizer": Prodigy}


@set_up("pytorch_optimizer")
def soap_of_pytorch_optimizer():
    from pytorch_optimizer import SOAP

    return {"optimizer": lambda parameters: SOAP(parameters, precondition_frequency=3)}


@set_up("bitsandbytes")
def eight_bit_adamw_of_bitsandbytes():
    from bitsandbytes.optim import AdamW8bit

    return {"model": network(nn.Linear(64, 64)), "optimizer": AdamW8bit}


# Models


@set_up()
def teacher_updated_through_data():
    student = network()
    model = nn.ModuleDict({"student": student, "teacher": copy.deepcopy(student)})
    model.teacher.requires_grad_(False)

    def loss(model, batch):
        for old, new in zip(model.teacher.parameters(), student.parameters(), strict=True):
            old.data.lerp_(new.data, 0.1)
        return cross_entropy(student, batch) + F.mse_loss(
            student(batch[0]), model.teacher(batch[0])
        )

    return {"model": model, "loss": loss}


@set_up()
def layers_unfrozen_and_frozen_in_mid_run():
    model = network(nn.BatchNorm1d(64))
    model[0].requires_grad_(False)

    def switch(event):
        if isinstance(event, loops.events.StepEnded) and event.step == 3:
            model[0].requires_grad_(True)
            model[2].eval().requires_grad_(False)

    return {"model": model, "listeners": [switch]}


@set_up()
def quantization_aware_training():
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), network(), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
    return {"model": quantization.prepare_qat(model)}


@set_up()
def lstm_with_dropout_under_activation_checkpointing():
    from torch.utils.checkpoint import checkpoint

    def loss(model, batch):
        states, _ = checkpoint(model, batch[0][..., None], use_reentrant=False)
        return F.cross_entropy(states[:, -1], batch[1])

    return {"model": nn.LSTM(1, 3, 2, batch_first=True, dropout=0.3), "loss": loss}


@set_up()
def spectral_norm_in_bfloat16_with_swa():
    model = network(nn.utils.parametrizations.spectral_norm(nn.Linear(64, 64)), nn.BatchNorm1d(64))
    plan = loops.SimpleThenSWA(loops.Simple(1, ema=0.9), loops.SWA(3))
    return {"model": model, "precision": "bfloat16", "plan": plan}


@set_up("torchmetrics")
def loss_that_reads_a_torchmetrics_mean():
    from torchmetrics import MeanMetric

    mean = MeanMetric()

    def loss(model, batch):
        mean(value := cross_entropy(model, batch))
        return value / mean.compute().detach()

    return {"loss": loss, "extras": {"mean": mean}}


@set_up("timm")
def mixup_and_model_ema_of_timm():
    timm, model = timm_without_torchvision(), network()
    mixup, teacher = timm.data.Mixup(0.8, num_classes=3), timm.utils.ModelEmaV3(model, 0.9)

    def loss(model, batch):
        teacher.update(model)
        inputs, targets = mixup(*batch)
        return F.cross_entropy(model(inputs) - 0.1 * teacher(inputs).detach(), targets)

    return {"model": model, "loss": loss, "extras": {"teacher": teacher}}


def _language_model(seed=None):
    import tokenizers
    import transformers
    from transformers.trainer_pt_utils import LengthGroupedSampler

    words = tokenizers.models.WordLevel({str(n): n for n in range(50)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", mask_token="1"
    )
    texts = [{"input_ids": list(range(2 + n % 9, 20 + n % 13))} for n in range(SAMPLES)]
    collate = transformers.DataCollatorForLanguageModeling(
        tokenizer, mlm_probability=0.4, seed=seed
    )
    sampler = LengthGroupedSampler(BATCH, texts)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **shape)
    return {
        "model": transformers.BertForMaskedLM(config),
        "train_loader": DataLoader(texts, BATCH, sampler=sampler, collate_fn=collate),
        "loss": lambda model, batch: model(**batch).loss,
    }


BERT = "transformers.models.bert.modeling_bert"


@set_up(BERT)
def masked_language_model_grouped_by_length():
    return _language_model()


@set_up(BERT)
def masking_collator_with_its_own_seed():
    return _language_model(seed=1)


@set_up(BERT, "peft")
def lora_of_peft_without_its_frozen_base():
    import peft

    given, lora = _language_model(), peft.LoraConfig(target_modules=["query"], lora_dropout=0.1)
    model = peft.get_peft_model(given["model"], lora).train()
    return {**given, "model": model, "snapshots": {"skip_frozen": True}}


# State that the script does not name


@set_up(
    cause="loss differs at step {next}.*loss -> calls",
    foretold="no snapshot holds it: loss -> calls",
)
def counter_hidden_in_the_loss():
    calls = [0]

    def loss(model, batch):
        calls[0] += 1
        return cross_entropy(model, batch) * min(1, calls[0] / 100)

    return {"loss": loss}


@set_up()
def running_mean_hidden_in_a_hook():
    class Centre:
        mean = 0.0

        def __call__(self, module, inputs, output):
            self.mean = 0.9 * self.mean + 0.1 * output.mean().item()
            return output - self.mean

    model = network()
    model[0].register_forward_hook(Centre())
    return {"model": model}


@set_up()
def generator_hidden_in_the_dataset():
    class Jittered(Rows):
        def __init__(self):
            self.generator = np.random.default_rng(1)

        def __getitem__(self, index):
            return row(index + self.generator.integers(3))

    return {"train_loader": DataLoader(Jittered(), BATCH, shuffle=True)}


@set_up()
def curriculum_hidden_in_the_collator():
    class Curriculum:
        batches = 0

        def __call__(self, rows):
            self.batches += 1
            inputs, labels = data.default_collate(rows)
            return inputs * min(1, self.batches / 100), labels

    return {"train_loader": DataLoader(Rows(), BATCH, shuffle=True, collate_fn=Curriculum())}


@set_up()
def warm_up_hidden_in_the_optimizer():
    class WarmsUp(torch.optim.SGD):
        updates = 0

        def step(self):
            self.updates += 1
            for parameter in self.param_groups[0]["params"]:
                parameter.grad *= min(1, self.updates / 100)
            super().step()

    return {"optimizer": lambda parameters: WarmsUp(parameters, 0.1)}


@set_up()
def buffer_that_is_not_persistent():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(()), persistent=False)

        def forward(self, inputs):
            self.scale = 0.9 * self.scale + 0.1 * inputs.detach().std()
            return inputs / self.scale

    return {"model": network(Scale())}


@set_up()
def scheduler_that_a_listener_steps():
    model = network()
    optimizer = adamw(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))

    def advance(event):
        if isinstance(event, loops.events.StepEnded):
            scheduler.step()

    return {"model": model, "optimizer": optimizer, "listeners": [advance]}


@set_up(cause="no larger than rounding.*kernel")
def kernel_that_adds_in_any_order():
    class Unordered(nn.Linear):
        def forward(self, inputs):
            order = torch.from_numpy(np.random.default_rng(os.getpid()).permutation(64))
            return F.linear(inputs[:, order], self.weight[:, order], self.bias)

    return {"model": network(Unordered(64, 64))}
