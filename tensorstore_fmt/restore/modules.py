"""Filling a module with the result that its `load_state_dict` would give.

A tensor that torch would only copy is filled in place, and needs no further memory. A submodule
with loading code of its own gets new tensors through `load_state_dict`, which also runs the hooks.
Where such code meets other names or shapes than the module has, only it can tell whether they fit.
Then the whole module is loaded that way before anything else, and put back if it refuses.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ..errors import warn
from ..format.tensors import LazyTensor
from ..format.tree import KeyPath, Object, show, unwrapped
from ..frameworks import CHECKPOINTED, POSSIBLE_WRAPPERS, is_dtensor, without_wrappers
from ..frameworks.torch import DTYPES, is_plain
from . import tensors
from .adapters import as_peft_reads
from .adapting import flattened
from .loading import ReadPlan
from .plan import Later, PartialModule, RestorePlan
from .transformers import as_transformers_reads

# The loading code in these parts of torch changes no value. Code that is not listed takes the
# slower way, which is right for any code.
_ONLY_COPIES = (
    "torch.nn.modules.module",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
    "torch.distributed.fsdp._fully_shard",
    "torch.distributed.algorithms._checkpoint",
)


def match(plan: RestorePlan, target: nn.Module | PartialModule, stored: Any, path: KeyPath) -> None:
    if not isinstance(stored := unwrapped(stored), dict):
        plan.mismatch(path, stored, "a module")
        return
    module, left_out = (
        (target, ()) if isinstance(target, nn.Module) else (target.module, target.left_out)
    )
    keeps_vars = _accepts(module.state_dict, "keep_vars")
    state = module.state_dict(keep_vars=True) if keeps_vars else module.state_dict()
    own = {id(tensor) for tensor in _tensors_in(module)}
    as_stored, problems = stored, len(plan.problems)
    if plan.adaptation.rename:
        stored = plan.renamed(path, flattened(stored, state))
    stored, of_the_base = as_peft_reads(module, state, stored)
    stored = as_transformers_reads(module, state, stored)
    pairs, missing, unexpected = plan.pair(path, state, stored)
    missing = [name for name in missing if name not in of_the_base]
    # A file that came from safetensors has only one name for each tied weight.
    covered = {id(state[name]) for name in pairs} & own | set(map(id, left_out))
    tied = {name for name in missing if id(state[name]) in covered}
    missing = [name for name in missing if id(state[name]) not in covered]
    plan.note_loaded(path, [name for name in state if name in pairs or name in tied])

    code = _LoadingCode(module)
    renamed = {name: key for name in unexpected if (key := code.key_for(name)) is not None}
    doubts = [name for name in missing if code.may_supply(name)]
    absent = set(missing)
    plan.unmatched(
        path,
        [name for name in missing if not code.may_supply(name)],
        [name for name in unexpected if name not in renamed],
    )
    reshaped = {
        name
        for name, stored_name in pairs.items()
        if (code.gets_values(name) or id(state[name]) not in own)
        and _differs_only_in_shape(state[name], stored[stored_name])
    }
    load = _Load(plan, module, state, absent, code.versions(stored), path)
    on_trial = bool(doubts or renamed or reshaped)
    reads = plan.new_reads() if on_trial else plan.reads
    for name, stored_name in pairs.items():
        live, found = state[name], plan.cast(stored[stored_name], state[name], (*path, name))
        if id(live) in own and not on_trial and code.only_copies_into(live, found):
            tensors.match(plan, live, found, (*path, name))
            continue
        is_checked = isinstance(live, torch.Tensor) and not name.endswith("_extra_state")
        if not is_checked or name in reshaped or tensors.fits(plan, live, found, (*path, name)):
            load.add(reads, name, found, live)
    for name, key in renamed.items():
        load.add(reads, key, stored[name], None)
    if len(plan.problems) > problems and plan.adaptation.advises:
        wanted = {name: value for name, value in state.items() if name not in tied}
        plan.advise(
            wanted, flattened(stored if pairs and not plan.adaptation.rename else as_stored, state)
        )

    if on_trial:
        plan.trials.append(_Trial(load, reads, can_refuse=plan.strict or bool(reshaped)))
    elif load.values or code.has_hooks:
        plan.actions.append(load.run)
    plan.actions.append(lambda: _report_empty(module))


class _LoadingCode:
    """Where a module has loading code that can do more than copy each tensor to its name."""

    def __init__(self, module: nn.Module) -> None:
        self._modules = dict(module.named_modules(remove_duplicate=False))
        overrides = not _only_copies(module.load_state_dict)
        self._loaders = {
            self._prefix(name): part
            for name, part in self._modules.items()
            if (overrides and part is module)
            or not _only_copies(part._load_from_state_dict)
            or not all(map(_only_copies, part._load_state_dict_pre_hooks.values()))
        }
        """Each gets the entries under its prefix first, and can change them for its children."""
        self._prefixes = tuple(self._loaders)
        self._handed = {id(t) for part in self._loaders.values() for t in _tensors_in(part)}
        parts = self._modules.values()
        after = [hook for part in parts for hook in part._load_state_dict_post_hooks.values()]
        self._can_excuse = not all(map(_only_copies, after))
        """A post-hook can strike any name from the missing and the unexpected ones."""
        before = any(part._load_state_dict_pre_hooks for part in parts)
        self.has_hooks = bool(self._loaders or after or before)

    @staticmethod
    def _prefix(path: str) -> str:
        """Activation checkpointing leaves its wrapper's name out of state dicts."""
        return without_wrappers(f"{path}." if path else "", [CHECKPOINTED])

    def gets_values(self, name: str) -> bool:
        return name.startswith(self._prefixes)

    def only_copies_into(self, tensor: torch.Tensor, stored: Any) -> bool:
        """A subclass that gets a plain tensor may convert it, as quantized weights do."""
        as_it_is = is_plain(tensor) or is_dtensor(tensor) or type(stored) is Object
        return as_it_is and id(tensor) not in self._handed

    def may_supply(self, name: str) -> bool:
        """Whether the load may do without this name. Old files lack batch norm's counter."""
        return self._can_excuse or self.gets_values(name) or name.endswith("num_batches_tracked")

    def key_for(self, name: Any) -> str | None:
        """The key for a stored name that the module lacks, if its code may have a use for it."""
        if not isinstance(name, str):
            return None
        for prefix, part in reversed(self._loaders.items()):
            wanted = [step for step in prefix.split(".")[:-1] if step not in POSSIBLE_WRAPPERS]
            rest = name.split(".")
            while len(rest) > 1 and (rest[0] in POSSIBLE_WRAPPERS or rest[:1] == wanted[:1]):
                if not wanted and rest[0] in part._modules:
                    break
                wanted, rest = wanted[rest[:1] == wanted[:1] :], rest[1:]
            if not wanted:
                return prefix + ".".join(rest)
        return name if self._can_excuse else None

    def versions(self, stored: Any) -> Any:
        """The stored `_metadata`, which has each submodule's version, by the module's paths."""
        saved = getattr(stored, "_metadata", None)
        if not isinstance(saved, dict) or saved.keys() == self._modules.keys():
            return saved

        def bare(path: object) -> str:
            return without_wrappers(f"{path}." if path else "", POSSIBLE_WRAPPERS)

        # A wrapper comes before what it wraps, so the wrapped module's entry is the one that stays.
        by_bare = {bare(path): entry for path, entry in saved.items()}
        return {path: by_bare[bare(path)] for path in self._modules if bare(path) in by_bare}


class _Load:
    """One call of a module's `load_state_dict`."""

    def __init__(
        self,
        plan: RestorePlan,
        module: nn.Module,
        state: dict[str, Any],
        absent: set[str],
        versions: Any,
        path: KeyPath,
    ) -> None:
        self.module, self._plan, self._path = module, plan, path
        self._state, self._absent, self._versions = state, absent, versions
        self.values: dict[str, Later] = {}
        """The entries that are not filled in place."""
        self.undo_steps: list[Callable[[], object]] = []

    def add(self, reads: ReadPlan, name: str, stored: Any, live: Any) -> None:
        if is_dtensor(live) and getattr(stored, "dims", None) == live.shape:
            shard = tensors.new_like(reads, stored, live)
            self.values[name] = lambda: shard
        else:
            # Weights must not be on the device twice. Anything else may be taken by assignment.
            is_copied = isinstance(live, nn.Parameter) or name not in self._state
            self.values[name] = self._plan.load(stored, reads, on_host=is_copied)

    def run(self) -> None:
        plan, path, module = self._plan, self._path, self.module
        # What was filled in place is copied onto itself, which costs nothing.
        whole: Any = OrderedDict(
            item for item in self._state.items() if item[0] not in self._absent
        )
        whole.update({name: value() for name, value in self.values.items()})
        if self._versions is not None:
            whole._metadata = self._versions
        for live in (self._state.get(name) for name in self.values):
            if isinstance(live, torch.Tensor) and live.is_meta and not is_lazy(live):
                on_meta = tensors.swap_in(live, tensors.empty_like(live))
                self.undo_steps.append(partial(tensors.swap_in, live, on_meta))
        # An override gets the call that its user would make. torch's own reports more without it.
        load = module.load_state_dict
        lenient = _only_copies(load) or (not plan.strict and _accepts(load, "strict"))
        try:
            result = load(whole, strict=False) if lenient else load(whole)
        except RuntimeError as error:
            if not str(error).startswith("Error(s) in loading state_dict"):
                raise
            for line in filter(str.strip, str(error).splitlines()[1:]):
                plan.problem(path, line.strip())
            return
        missing = [_as_stored(name) for name in getattr(result, "missing_keys", ())]
        unexpected = [_as_stored(name) for name in getattr(result, "unexpected_keys", ())]
        reported = {*plan.problems, *plan.skipped}
        plan.unmatched(
            path,
            [n for n in missing if f"{show((*path, n))}: not in the checkpoint" not in reported],
            [name for name in unexpected if name not in self._state],
        )
        self._fill_ignored({name: whole[name] for name in unexpected if name in self._state})

    @torch.no_grad()
    def _fill_ignored(self, ignored: dict[str, Any]) -> None:
        """Some modules save entries that they do not load, as bitsandbytes does with its scales."""
        arrays = {name: value for name, value in ignored.items() if torch.is_tensor(value)}
        for name, value in arrays.items():
            if value.shape == self._state[name].shape:
                self._state[name].copy_(value)
        # bitsandbytes packs further numbers into one of the entries, and only it can unpack them.
        for name, weight in self.module.named_parameters() if arrays else ():
            scales = getattr(weight, "quant_state", None)
            own = {key: value for key, value in arrays.items() if key.startswith(f"{name}.")}
            if own and scales is not None:
                vars(scales).update(vars(scales.from_dict(own, weight.device)))
        now = self.module.state_dict() if arrays else {}
        self._plan.skipped += (
            f"{show((*self._path, name))}: the module saves it, and does not load it"
            for name, value in arrays.items()
            if not torch.equal(now[name].cpu(), value.cpu())
        )


class _Trial:
    """A load that keeps the module's tensors, to put them back if the restore is refused."""

    def __init__(self, load: _Load, reads: ReadPlan, *, can_refuse: bool) -> None:
        self._load, self._reads, self._can_refuse = load, reads, can_refuse

    def run(self) -> None:
        self._reads.run()
        steps, module = self._load.undo_steps, self._load.module
        if self._can_refuse:
            for part in module.modules():
                steps += (partial(t.update, dict(t)) for t in (part._parameters, part._buffers))
            kept = (t for t in _tensors_in(module) if not is_lazy(t) and not t.is_meta)
            steps += (partial(_put_back, t, t.detach().clone()) for t in kept)
        self._load.run()

    def undo(self) -> None:
        while self._load.undo_steps:
            self._load.undo_steps.pop()()


def _put_back(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if tensor.shape == value.shape:
        tensor.detach().copy_(value)
    else:
        tensor.data = value


def _only_copies(function: Any) -> bool:
    function = getattr(function, "hook", function)  # torch wraps a pre-hook in an object.
    return str(getattr(function, "__module__", None)).startswith(_ONLY_COPIES)


def _accepts(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _as_stored(name: str) -> str:
    return without_wrappers(name, [CHECKPOINTED])


def _tensors_in(module: nn.Module) -> Iterator[torch.Tensor]:
    yield from module.parameters()
    yield from module.buffers()


def _differs_only_in_shape(live: Any, stored: Any) -> bool:
    if not (isinstance(live, torch.Tensor) and isinstance(stored, LazyTensor)) or is_lazy(live):
        return False
    return live.dtype == DTYPES[stored.data_type] and tuple(live.shape) != stored.dims


def _report_empty(module: nn.Module) -> None:
    named = (*module.named_parameters(), *module.named_buffers())
    if empty := [name for name, tensor in named if tensor.is_meta]:
        warn(
            f"Not in the checkpoint, and so still on the meta device: {', '.join(empty)}. "
            "Give them values before you use the model."
        )
