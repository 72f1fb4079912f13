"""What Lightning's own callbacks leave out of their checkpoints, and how a resume puts it back."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from itertools import product
from typing import Any, NamedTuple

import torch
from lightning.pytorch import callbacks
from lightning.pytorch.tuner.lr_finder import _determine_lr_attr_name, _LRFinder
from lightning.pytorch.utilities.parsing import lightning_getattr, lightning_setattr
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import prune

from loops.integrations.patching import replaced, wrapped
from loops.state.parts import by_class

_FINDERS = (callbacks.LearningRateFinder, callbacks.BatchSizeFinder)
State = dict[str, Any]


class _Addition(NamedTuple):
    """State of one kind of callback. Each function takes the callback and the trainer first."""

    kind: type
    get: Callable[[Any, Any], State]
    put: Callable[[Any, Any, State], None]
    is_early: bool = False
    """It is put back before the loaders are made, and otherwise after `on_train_start`."""


def _attributes(kind: type, *names: str) -> _Addition:
    return _Addition(
        kind,
        lambda one, trainer: {name: vars(one)[name] for name in names if name in vars(one)},
        lambda one, trainer, state: vars(one).update(state),
    )


# The finders


def _rate(finder: Any, trainer: Any) -> State:
    if (found := finder.optimal_lr) is None:
        return {}
    module, tuned = trainer.lightning_module, {}
    if finder._update_attr:
        name = _determine_lr_attr_name(module, finder._attr_name)
        tuned[name] = lightning_getattr(module, name)
    search = found.mode, found.lr_min, found.lr_max, found.num_training
    return {"search": search, "results": found.results, "tuned": tuned}


def _put_rate(finder: Any, trainer: Any, state: State) -> None:
    finder.optimal_lr = _LRFinder(*state["search"])
    finder.optimal_lr.results = state["results"]
    for name, value in state["tuned"].items():
        lightning_setattr(trainer.lightning_module, name, value)


def _batch_size(finder: Any, trainer: Any) -> State:
    size = lightning_getattr(trainer.lightning_module, finder._batch_arg_name)
    return {"found": finder.optimal_batch_size, "size": size}


def _put_batch_size(finder: Any, trainer: Any, state: State) -> None:
    finder.optimal_batch_size = state["found"]
    lightning_setattr(trainer.lightning_module, finder._batch_arg_name, state["size"])


# Stochastic weight averaging


def _swa(swa: Any, trainer: Any) -> State:
    if not swa._initialized:
        return {}
    names = {layer: name for name, layer in trainer.lightning_module.named_modules()}
    return {
        "momenta": {names[layer]: momentum for layer, momentum in swa.momenta.items()},
        "accumulate": vars(swa).get("_accumulate_grad_batches"),
        "skips_backward": trainer.fit_loop._skip_backward,
    }


def _put_swa(swa: Any, trainer: Any, state: State) -> None:
    """The callback makes its scheduler at an epoch's start, and that changes the rates."""
    loop, module = trainer.fit_loop, trainer.lightning_module
    groups = trainer.optimizers[0].param_groups
    before = [dict(group) for group in groups]
    swa._initialized, swa.n_averaged = False, None
    with replaced(loop.epoch_progress.current, completed=swa.swa_start):
        callbacks.StochasticWeightAveraging.on_train_epoch_start(swa, trainer, module)
    for group, values in zip(groups, before, strict=True):
        group.update(values)
    if not state["momenta"]:
        return
    # The extra epoch for batch norm has begun.
    swa.momenta = {module.get_submodule(name): one for name, one in state["momenta"].items()}
    if trainer.current_epoch <= swa.swa_end:  # The run has been made longer since.
        trainer.accumulate_grad_batches = state["accumulate"]
        swa.reset_momenta()
    else:
        swa._accumulate_grad_batches = state["accumulate"]
        loop._skip_backward = state["skips_backward"]
        loop.max_batches += 1


# Pruning


def _pruning(pruner: Any, trainer: Any) -> State:
    found: State = {}
    for number, (layer, name) in enumerate(pruner._parameters_to_prune):
        own = found[str(number)] = {}
        if hasattr(layer, f"{name}_mask"):
            # The next pruning goes by `product`, which is as old as the latest forward pass.
            tensors = (getattr(layer, name + end) for end in ("_orig", "_mask", ""))
            own["unpruned"], own["mask"], own["product"] = (one.detach() for one in tensors)
        if (ticket := _ticket(pruner, layer, name)) is not None:
            live = getattr(layer, f"{name}_orig", ticket.new_empty(0))
            own["ticket"] = None if live.data_ptr() == ticket.data_ptr() else ticket.detach()
    return found


def _put_pruning(pruner: Any, trainer: Any, state: State) -> None:
    for (layer, name), own in zip(pruner._parameters_to_prune, state.values(), strict=True):
        if "mask" in own:
            live = getattr(layer, f"{name}_orig", getattr(layer, name))
            live.detach().copy_(own["unpruned"])
            prune.custom_from_mask(layer, name, own["mask"].to(live.device))
            setattr(layer, name, own["product"].to(live.device))
        if "ticket" in own and (ticket := _ticket(pruner, layer, name)) is not None:
            # On a CPU, Lightning's reset makes the parameter share its first values' memory.
            shared = own["ticket"] is None
            ticket.data = getattr(layer, f"{name}_orig").data if shared else own["ticket"]


def _ticket(pruner: Any, layer: torch.nn.Module, name: str) -> Any:
    """The first value of a parameter, which the lottery ticket hypothesis goes back to."""
    copies = pruner._original_layers or {}
    return getattr(copies[id(layer)]["data"], name) if id(layer) in copies else None


# Monitors


def _spikes(detector: Any, trainer: Any) -> State:
    mean = detector.running_mean
    return {
        "mean": dict(mean.metric_state),
        "seen": mean._num_vals_seen,
        "last": detector.last_val,
        "bad_batches": detector.bad_batches,
    }


def _put_spikes(detector: Any, trainer: Any, state: State) -> None:
    vars(detector.running_mean).update(state["mean"], _num_vals_seen=state["seen"])
    detector.running_mean.to(trainer.strategy.root_device)
    detector.last_val, detector.bad_batches = state["last"], state["bad_batches"]


def _throughput(monitor: Any, trainer: Any) -> State:
    counts = {name: vars(monitor).get(name, {}) for name in ("_samples", "_batches", "_lengths")}
    return {name: one["train"] for name, one in counts.items() if "train" in one}


def _put_throughput(monitor: Any, trainer: Any, state: State) -> None:
    for name, count in state.items():
        vars(monitor)[name]["train"] = count


_ADDITIONS = (
    _attributes(
        callbacks.ModelCheckpoint,
        *("current_score", "_last_global_step_saved", "_last_checkpoint_saved"),
        "_defer_save_until_validation",
    ),
    _attributes(callbacks.WeightAveraging, "_latest_update_epoch"),
    _attributes(
        callbacks.LearningRateMonitor, "lrs", "last_momentum_values", "last_weight_decay_values"
    ),
    _Addition(callbacks.LearningRateFinder, _rate, _put_rate, is_early=True),
    _Addition(callbacks.BatchSizeFinder, _batch_size, _put_batch_size, is_early=True),
    _Addition(callbacks.StochasticWeightAveraging, _swa, _put_swa),
    _Addition(callbacks.ModelPruning, _pruning, _put_pruning, is_early=True),
    _Addition(callbacks.SpikeDetection, _spikes, _put_spikes),
    _Addition(callbacks.ThroughputMonitor, _throughput, _put_throughput),
)


class BuiltIns:
    """The built-in callbacks of one call of `fit`, and what they change outside themselves."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._accumulate, self._norms = trainer.accumulate_grad_batches, self._norms_now()

    def _each(self) -> Iterator[tuple[str, Any, _Addition]]:
        for name, one in by_class(self._trainer.callbacks).items():
            yield from ((name, one, own) for own in _ADDITIONS if isinstance(one, own.kind))

    def _of(self, kind: Any) -> list[Any]:
        return [one for one in self._trainer.callbacks if isinstance(one, kind)]

    def _norms_now(self) -> dict[str, State]:
        return {
            name: {"momentum": one.momentum, "track_running_stats": one.track_running_stats}
            for name, one in self._trainer.lightning_module.named_modules()
            if isinstance(one, _BatchNorm)
        }

    @property
    def has_finder(self) -> bool:
        return bool(self._of(_FINDERS))

    @property
    def has_stopped_early(self) -> bool:
        return any(one.stopping_reason.value for one in self._of(callbacks.EarlyStopping))

    @property
    def is_out_of_time(self) -> bool:
        left = (one.time_remaining() for one in self._of(callbacks.Timer))
        return any(seconds is not None and seconds <= 0 for seconds in left)

    def state_dict(self) -> State:
        trainer, norms = self._trainer, self._norms_now().items()
        accumulate = trainer.accumulate_grad_batches
        return {
            "callbacks": {name: own.get(one, trainer) for name, one, own in self._each()},
            "accumulate": None if accumulate == self._accumulate else accumulate,
            "norms": {name: now for name, now in norms if now != self._norms.get(name)},
        }

    def prepare(self, saved: State, checkpoint: State, start: ExitStack) -> None:
        """Fit a snapshot's checkpoint to a new model, and hold the finders until `start` closes."""
        states = checkpoint["callbacks"]
        for key in (one.state_key for one in self._trainer.callbacks):
            if str(key) in states:
                states[key] = states.pop(str(key))
        for one in self._of(callbacks.SpikeDetection):
            states.pop(one.state_key, None)  # Its load_state_dict raises.
        if self._of(callbacks.ModelPruning):
            self._of(callbacks.ModelPruning)[0].make_pruning_permanent(
                self._trainer.lightning_module
            )
            _without_masks(checkpoint.get("state_dict", {}))
        # A search would start from trained weights, and end by dropping the loaded checkpoint.
        for name, one, _ in self._each():
            is_found = name in saved.get("callbacks", {})  # Release 1.1 kept no batch size.
            if isinstance(one, callbacks.LearningRateFinder):
                start.enter_context(wrapped(one, "lr_find", lambda *_: None))
            elif isinstance(one, callbacks.BatchSizeFinder) and is_found:
                start.enter_context(wrapped(one, "scale_batch_size", lambda *_: None))

    def load_state_dict(self, saved: State, *, early: bool) -> None:
        trainer = self._trainer
        if not early:
            trainer.accumulate_grad_batches = saved["accumulate"] or trainer.accumulate_grad_batches
            for name, values in saved.get("norms", {}).items():
                vars(trainer.lightning_module.get_submodule(name)).update(values)
        for name, one, own in self._each():
            if own.is_early == early and (state := saved.get("callbacks", {}).get(name)):
                own.put(one, trainer, state)

    def has_averaged_after(self, epoch: int) -> bool:
        """Whether the average, which validations see, has moved since this epoch's last one."""
        return any(one._latest_update_epoch == epoch for one in self._of(callbacks.WeightAveraging))

    def averages(self, checkpoint: State, model: Mapping[str, Any]) -> dict[str, State]:
        """The snapshot's `ema` or `average`, and as `final` what `on_train_end` makes of it."""
        if "state_dict" in checkpoint:
            average = {name: one for name, one in checkpoint["state_dict"].items() if name in model}
            is_moving = self._of(callbacks.EMAWeightAveraging)
            return {"ema" if is_moving else "average": average, "final": average}
        for swa in self._of(callbacks.StochasticWeightAveraging):
            if swa._initialized:
                named = swa._average_model.named_parameters(remove_duplicate=False)
                average = {name: one.detach() for name, one in named if name in model}
                is_due = swa._max_epochs == -1 or self._trainer.current_epoch - 1 == swa.swa_end
                return {"average": average, "final": average if is_due else {}}
        return {}


def _without_masks(state: State) -> None:
    for name in [key.removesuffix("_mask") for key in state if key.endswith("_mask")]:
        if f"{name}_orig" in state:
            state[name] = state.pop(f"{name}_orig")
            del state[f"{name}_mask"]


def is_tuning(trainer: Any) -> bool:
    """Whether this `fit` is only the `Tuner`'s way of running a finder."""
    return any(isinstance(one, _FINDERS) and one._early_exit for one in trainer.callbacks)


def with_keys_as_text(states: dict[Any, Any]) -> State:
    """An older callback has its class as its `state_key`, and code is never stored."""
    return {str(key): state for key, state in states.items()}


def has_save_hooks(trainer: Any) -> bool:
    """Whether making a checkpoint calls code of the script's own."""
    holders = (*trainer.callbacks, trainer.datamodule, trainer.precision_plugin)
    hooks = [*product(holders, ("state_dict", "on_save_checkpoint"))]
    return any(map(_is_scripts, [*hooks, (trainer.lightning_module, "on_save_checkpoint")]))


def _is_scripts(hook: tuple[Any, str]) -> bool:
    holder, name = hook
    if (method := getattr(holder, name, None)) is None:
        return False
    home = str(getattr(method, "__module__", ""))
    return name in vars(holder) or not home.startswith("lightning.")
