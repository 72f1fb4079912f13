"""The demo: a small decoder-only transformer, its training, and what is printed along the way."""

import hashlib
import os
import shlex
import shutil
import sys
import sysconfig
import textwrap
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

import loops
import tensorstore_fmt as tsf
from loops import events, gradients, listeners, schedules
from loops.machine.state import LoopState, SimplePoint, SimpleThenSWALoopState, SWAPoint


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.attention_in = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width)
        )
        # A block that starts as the identity learns much sooner in so short a run.
        for name, parameter in self.named_parameters():
            if name.startswith(("attention_out.", "mlp.3.")):
                nn.init.zeros_(parameter)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.attention_in(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = parts.permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class Transformer(nn.Module):
    """A language model whose output layer is tied to its embedding."""

    def __init__(self, tokens: int, context: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.context = context
        self.embedding = nn.Embedding(tokens, width)
        self.position = nn.Parameter(0.02 * torch.randn(context, width))
        self.dropout = nn.Dropout(0.1)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, tokens, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.05)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.dropout(self.embedding(ids) + self.position[: ids.shape[1]])
        logits: torch.Tensor = self.head(self.norm(self.blocks(x)))
        return logits

    @torch.no_grad()
    def continuation(self, prompt: list[int], length: int, temperature: float = 0.7) -> list[int]:
        """The prompt and `length` more tokens, drawn from a fixed seed."""
        generator = torch.Generator().manual_seed(0)
        ids = list(prompt)
        self.eval()
        for _ in range(length):
            logits = self(torch.tensor([ids[-self.context :]], device=self.position.device))[0, -1]
            chances = (logits.cpu() / temperature).softmax(0)
            ids.append(int(torch.multinomial(chances, 1, generator=generator)))
        return ids


SHAPE = {"context": 48, "width": 96, "heads": 4, "layers": 2}
VOCABULARY_SIZE = 1024
BATCH_SIZE = 32
VALIDATION_WINDOWS = 256
MOST_BYTES = 16 << 20
"""More than a minute of training can read."""


@dataclass
class Preemption:
    """Ends a run's first start without warning, some steps after a snapshot."""

    step: int
    preempt: Callable[[], None] | None
    observer = True

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.RunStarted) and event.resumed_from:
            self.preempt = None
        if isinstance(event, events.StepEnded) and event.step == self.step and self.preempt:
            message = f"Preempted at step {self.step}: the process ends without saving."
            print(f"{message} The same command starts again.\n", file=sys.stderr, flush=True)
            time.sleep(0.5)  # With a short epoch, the writers in the background lag behind.
            self.preempt()


def train_and_report(
    path: Path | None, out: str, epoch_steps: int, preempt: Callable[[], None] | None
) -> None:
    text, name = read(path)
    vocabulary = tsf.ByteSegmentEncoding.train(text, size=VOCABULARY_SIZE)
    ids = torch.from_numpy(vocabulary.encode(text))
    training, validation = loaders(ids, epoch_steps, name)
    device = choose_device()
    loops.seed_everything(0)
    model = Transformer(len(vocabulary), **SHAPE).to(device)
    size = sum(parameter.numel() for parameter in model.parameters())
    print(f"Text: {name}, {len(text):,} bytes in {len(ids):,} tokens of {len(vocabulary):,} kinds")
    print(f"Model: a transformer of {size:,} parameters, on {device}")
    print(
        "Interrupt it or kill it whenever you like, then run the same command again.\n", flush=True
    )

    result = loops.fit(
        model,
        torch.optim.AdamW(model.parameters(), lr=6e-3, weight_decay=0.1),
        training,
        loss=next_token_loss,
        plan=loops.SimpleThenSWA(
            loops.Simple(epochs=8, schedule=schedules.warmup_cosine(epoch_steps // 2, floor=0.3)),
            loops.SWA(epochs=3, schedule=schedules.constant(0.3)),
        ),
        validation=validation,
        gradients=[gradients.ClipGlobalNorm(1.0)],
        seed=0,
        snapshots=loops.Snapshots(
            out, every_steps=max(1, epoch_steps // 2), check_after_signal=True
        ),
        config={**SHAPE, "text": hashlib.sha256(text).hexdigest()[:16], "epoch_steps": epoch_steps},
        extras={"vocabulary": vocabulary},
        listeners=[*listeners.default_listeners(), Preemption(epoch_steps * 17 // 10, preempt)],
    )

    prompt = ids[: SHAPE["context"] // 8].tolist()
    sample = vocabulary.decode(model.continuation(prompt, 120))
    print(f"\nLearning curve\n{curve(result.state)}")
    print(f"\nSample\n{quoted(sample)}")
    print(f"\nDigest of the weights: {digest(model.state_dict())}")
    if result.resume_verified:
        print("The resume was verified, so a run that never stopped has this digest too.")
    print(f"Look inside with: {tsf_command()} inspect {shlex.quote(out)}")


def read(path: Path | None) -> tuple[bytes, str]:
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values()).encode(), "Python's language reference"
    with path.open("rb") as file:
        text = file.read(MOST_BYTES)
        if not text:
            raise ValueError(f"{path} is empty.")
        return text, f"the start of {path}" if file.read(1) else str(path)


def loaders(
    ids: torch.Tensor, epoch_steps: int, name: str
) -> tuple[DataLoader[tuple[torch.Tensor, ...]], DataLoader[tuple[torch.Tensor, ...]]]:
    """Random windows from nine tenths of the text, and fixed ones from the rest."""
    window = SHAPE["context"] + 1
    if len(ids) < 10 * window:
        raise ValueError(
            f"{name} is too short to learn from: it has {len(ids)} tokens, and the demo needs "
            f"{10 * window}. Try a text of 20 kB or more."
        )
    held_out = len(ids) // 10
    training = TensorDataset(ids[:-held_out].unfold(0, window, 1))
    most = min(VALIDATION_WINDOWS, epoch_steps * BATCH_SIZE // 4)
    validation = TensorDataset(ids[-held_out:].unfold(0, window, window)[:most])
    sampler = RandomSampler(training, replacement=True, num_samples=epoch_steps * BATCH_SIZE)
    return DataLoader(training, BATCH_SIZE, sampler=sampler), DataLoader(validation, BATCH_SIZE)


def choose_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # The same bits need deterministic kernels, which on a GPU have to be asked for.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    return torch.device("cuda")


def next_token_loss(model: Transformer, batch: list[torch.Tensor]) -> torch.Tensor:
    (windows,) = batch
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


PLOT_ROWS = 12


def curve(state: LoopState) -> str:
    """The losses as a plot of text, whose axis spans just their range."""
    assert isinstance(state, SimpleThenSWALoopState) and state.swa is not None
    points: list[SimplePoint | SWAPoint] = [*state.simple.learning_curve, *state.swa.learning_curve]
    losses = [(point.training_loss, point.validation_loss or 0.0) for point in points]
    low, high = min(map(min, losses)), max(map(max, losses))
    height = (high - low) / (PLOT_ROWS - 1) or 1.0
    lines = []
    for row in range(PLOT_ROWS):
        marks = (
            "".join(
                mark if round((high - loss) / height) == row else " "
                for mark, loss in zip("*o", pair, strict=True)
            )
            for pair in losses
        )
        lines.append(f"  {high - row * height:5.2f} |  {'   '.join(marks)}".rstrip())
    epochs = "".join(f"{epoch:<5}" for epoch in range(1, len(points) + 1)).rstrip()
    first_of_swa = len(state.simple.learning_curve) + 1
    legend = f"* training loss   o validation loss   (SWA from epoch {first_of_swa})"
    return "\n".join(
        [*lines, f"        +{'-' * 5 * len(points)}", f"  epoch    {epochs}", f"  {legend}"]
    )


def quoted(sample: bytes) -> str:
    """A model can produce any bytes, and a terminal would act on some of them."""
    text = "".join(c for c in sample.decode(errors="replace") if c.isprintable() or c == "\n")
    lines = [part for line in text.splitlines() for part in textwrap.wrap(line, 76)]
    return textwrap.indent("\n".join(lines), "  ")


def digest(weights: Mapping[str, torch.Tensor]) -> str:
    sha = hashlib.sha256()
    for name, tensor in weights.items():
        sha.update(name.encode() + tensor.cpu().numpy().tobytes())
    return sha.hexdigest()[:32]


def tsf_command() -> str:
    """How to call `tsf` from here, also when its environment is not activated."""
    installed = shutil.which("tsf", path=sysconfig.get_path("scripts"))
    if installed is None or shutil.which("tsf"):
        return "tsf"
    return shlex.quote(installed.removeprefix(os.getcwd() + os.sep))
