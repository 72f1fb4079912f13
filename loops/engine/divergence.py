"""Finding where a run's first value that is not finite arose, by taking steps again under hooks."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from loops.batches import AmbiguousBatchSize, batch_size
from loops.engine.batch_stream import MicroBatches
from loops.engine.state import TrainingState
from loops.errors import Diverged, Notice, say
from loops.runtime.signals import StopSignal
from loops.runtime.wrappers import bare_modules
from loops.state.finite import FiniteGuard
from tensorstore_fmt.internal import Stage, is_dtensor, some

# In the order in which one causes the next.
_PLACES = ("data", "output", "loss", "gradient", "update")


@dataclass(frozen=True)
class Finding:
    """Where the first such value arose."""

    step: int
    place: str
    module: str | None = None
    detail: str = ""
    batch: str = ""
    """Which batch and samples, in words."""
    samples: list[Any] | None = None

    def __str__(self) -> str:
        module = f"{self.module or 'the model'} ({self.detail})"
        where = {
            "data": "in the data itself",
            "output": f"in the output of {module}",
            "loss": "in the loss function, from outputs of the model that were finite",
            "gradient": f"in the backward pass of {module}",
            "update": f"in the optimizer's update of {self.detail}, from finite gradients",
        }[self.place]
        if self.place == "gradient" and self.module is None:
            where = "in the backward pass of the loss function"
        return f"The first value that is not finite arose at step {self.step}, {where}{self.batch}."


@dataclass(frozen=True)
class Replay:
    """Takes a run's steps again. Its trainer has turned the listeners and the self-check off."""

    state: TrainingState
    go_back: Callable[[], object]
    """Restores the last snapshot, if there is one."""
    take_turn: Callable[[], None]
    bad_parameters: Callable[[], list[str]]
    signals: StopSignal

    def explain(self, error: Diverged, rewind: Callable[[], None] | None) -> None:
        """If a step was under way, `rewind` puts its generators back."""
        state, watch, batches = self.state, _Watch(self.state), self.state.batches.latest
        # A custom step may have failed halfway, where the other ranks could not follow it.
        if not error._is_on_all_ranks or (state.ranks.size > 1 and state.arguments.step):
            return
        found: Finding | str | None = None
        try:
            with warnings.catch_warnings(action="ignore", category=Notice):
                # The quick way, where a step was stopped before its update of good weights.
                if rewind and (loss := state.arguments.loss) and not self._has_bad_weights():
                    rewind()
                    with watch.hooked():
                        is_finite = state.step.is_finite_again(loss, batches)
                    if not is_finite:
                        found = watch.finding(state.progress.step + 1, batches, False)
                found = found or self._from_the_snapshot(watch, error.step or 0)
        except Exception as failure:
            found = f"Replaying it to find the cause failed with {failure!r}."
        if isinstance(found, Finding):
            error.step, error.module, error.samples = found.step, found.module, found.samples
        error.args = (f"{error} {found}",)

    def _has_bad_weights(self) -> bool:
        return bool(self.state.ranks.max(len(self.bad_parameters()))[0])

    def _from_the_snapshot(self, watch: "_Watch", last: int) -> Finding | str:
        state = self.state
        if state.batches.one_shot or not self.go_back():
            return "The cause may lie in an earlier step, which could be replayed from a snapshot."
        state.optimizers.zero_grad()
        say(f"Replaying steps {state.progress.step + 1} to {last} to find where the run diverged.")
        with watch.hooked():
            while state.progress.step < last and state.progress.stage is not Stage.FINISHED:
                if state.ranks.max(self.signals.received or 0)[0]:
                    return "A signal stopped the search for the cause."
                watch.forget()
                step, loss_is_finite = state.progress.step + 1, True
                try:
                    self.take_turn()
                    state.step.check.read_flag()
                except Diverged:
                    loss_is_finite = False
                if not loss_is_finite or self._has_bad_weights():
                    return watch.finding(step, state.batches.latest, loss_is_finite)
        return "A replay from the last snapshot stayed finite, so the cause is not in its state."


class _Seen(NamedTuple):
    """One tensor of a step. Its flags stay on the device unless the step goes wrong."""

    place: str
    module: str | None
    micro_batch: int
    rows: torch.Tensor
    """For each index of its first dimension: 0 if finite, 1 for only -inf, and otherwise 2."""


class _Watch:
    """Notes which of the modules' outputs, and of the gradients that they give, are finite."""

    def __init__(self, state: TrainingState) -> None:
        self._state, self._seen = state, list[_Seen]()
        self._modules = dict(bare_modules(state.model))
        self._running: list[str] = []
        self._users: dict[int, tuple[torch.Tensor, list[str | None]]] = {}

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with ExitStack() as stack:
            # Compiled code would not call hooks that were added after it was compiled.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for name, module in self._modules.items():
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                stack.enter_context(module.register_forward_hook(partial(self._leave, name)))
            for name, parameter in self._state.weights.trained.items():
                if parameter.requires_grad and not is_dtensor(parameter):
                    note = partial(self._note_whole, name.rpartition(".")[0])
                    stack.enter_context(parameter.register_hook(note))
            yield

    def forget(self) -> None:
        """Call this before each step."""
        self._seen.clear()
        self._running.clear()

    def finding(self, step: int, batches: MicroBatches, loss_is_finite: bool) -> Finding:
        """After a step that went wrong. All ranks call this together, and get the same."""
        ranks = self._state.ranks
        found = ranks.gather(self._own(step, batches, loss_is_finite))
        rank, first = min(
            enumerate(found), key=lambda one: (_PLACES.index(one[1].place), not one[1].batch)
        )
        on_rank = f" on rank {rank}" * (ranks.size > 1 and bool(first.batch))
        return Finding(
            step, first.place, first.module, first.detail, first.batch + on_rank, first.samples
        )

    def _own(self, step: int, batches: MicroBatches, loss_is_finite: bool) -> Finding:
        data = [
            _Seen("data", None, number, _rows(tensor))
            for number, batch in enumerate(batches.batches)
            for tensor in _floats(batch)
        ]
        forward = [*data, *(one for one in self._seen if one.place == "output")]
        backward = [one for one in self._seen if one.place == "gradient"]
        # A mask has -inf on purpose, so that is to blame only if nothing else is.
        for level in (2, 1):
            for one in backward if loss_is_finite else forward:
                if rows := (one.rows >= level).nonzero().flatten().tolist():
                    kind = type(self._modules.get(one.module or "")).__name__
                    whole = self._samples(batches, one.micro_batch, rows, len(one.rows))
                    return Finding(step, one.place, one.module, kind, *whole)
        if loss_is_finite:
            name = next(
                iter(FiniteGuard().offenders(self._state.weights.trained_floats())), "a parameter"
            )
            return Finding(step, "update", name.rpartition(".")[0], name)
        return Finding(step, "loss", None, "", *self._samples(batches, None, [], 0))

    def _samples(
        self, batches: MicroBatches, number: int | None, rows: list[int], length: int
    ) -> tuple[str, list[Any] | None]:
        """Of one micro-batch, or of all. Its `rows` count if the tensor has one for each sample."""
        epoch, loader = batches.place[0], self._state.batches.loader
        numbers = batches.numbers if number is None else batches.numbers[number : number + 1]
        if not numbers:
            return "", None
        each = [loader._indices(epoch, one) for one in numbers]
        samples = [index for indices in each for index in indices or ()] or None
        text = f", in batch {some([str(one + 1) for one in numbers])} of epoch {epoch + 1}"
        if number is None or length != _size(batches.batches[number]):
            return text + (
                f", which has the samples {_listed(samples)}" if samples else ""
            ), samples
        if samples is None or len(samples) != length:
            return f"{text}, for its rows {_listed(rows)}", samples
        samples = [samples[row] for row in rows]
        return f"{text}, for the dataset's samples {_listed(samples)}", samples

    def _enter(self, name: str, module: nn.Module, inputs: Any) -> None:
        if not self._running:
            self._users.clear()
        self._running.append(name)

    def _leave(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        while self._running and self._running.pop() != name:
            pass
        caller = self._running[-1] if self._running else None
        # Its inputs' gradients are this module's work, and its outputs' are its caller's.
        for tensor in _floats(inputs):
            self._users_of(tensor).append(name)
        for tensor in _floats(output):
            self._note("output", name, tensor)
            users = self._users_of(tensor)
            users[:] = [*(user for user in users if user != name), caller]

    def _users_of(self, tensor: torch.Tensor) -> list[str | None]:
        """The modules that it goes to. The innermost is taken to give its gradient."""
        if tensor.is_leaf:
            return []
        if id(tensor) not in self._users:
            users: list[str | None] = []
            self._users[id(tensor)] = tensor, users
            tensor.register_hook(lambda found: self._note("gradient", _innermost(users), found))
        return self._users[id(tensor)][1]

    def _note_whole(self, module: str, gradient: torch.Tensor) -> None:
        if gradient.layout is torch.strided:
            self._note("gradient", module, gradient.sum(dtype=torch.float32).reshape(()))

    def _note(self, place: str, module: str | None, tensor: torch.Tensor | None) -> None:
        if tensor is not None and tensor.layout is torch.strided and not is_dtensor(tensor):
            self._seen.append(_Seen(place, module, self._state.step.micro_batch, _rows(tensor)))


def _innermost(names: list[str | None]) -> str | None:
    return max(names, key=lambda name: -1 if name is None else name.count(".") + bool(name))


def _floats(value: Any) -> list[torch.Tensor]:
    leaves = tree_leaves(dict(value) if isinstance(value, Mapping) else value)
    tensors = (one for one in leaves if isinstance(one, torch.Tensor) and not is_dtensor(one))
    return [one for one in tensors if one.is_floating_point() and one.layout is torch.strided]


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.numel():
        return torch.zeros(0)
    values = torch.atleast_1d(tensor.detach())
    values = values.reshape(len(values), -1)
    lowest, highest = values.amin(1), values.amax(1)
    return torch.where(highest < torch.inf, (lowest == -torch.inf).long(), 2)


def _size(batch: Any) -> int | None:
    try:
        return batch_size(batch)
    except AmbiguousBatchSize:
        return None


def _listed(items: list[Any]) -> str:
    return some(list(map(str, items)), 8)
