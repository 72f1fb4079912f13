"""The process's global generators: seeding them, saving them, and lending them out."""

import _random
import ctypes
import operator
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash
from torch.utils.data import get_worker_info

from loops.errors import Notice, notify

T = TypeVar("T")
Key = tuple[int | str, ...]
Seeds = tuple[int, int, int]

GLOBAL_GENERATORS = (torch.default_generator, np.random.mtrand._rand, random._inst)

# numpy documents these two, but its type stubs do not export them.
_get_numpy_bits = np.random.mtrand.get_bit_generator
_set_numpy_bits = np.random.mtrand.set_bit_generator


def seed_everything(seed: int) -> None:
    """Seed torch on every device, numpy and Python. Call it before building the model and data.

    Args:
        seed: The random seed.
    """
    seed = operator.index(seed)
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def seeds(key: Key) -> Seeds:
    """Seeds for torch, numpy and Python.

    All three use the Mersenne Twister, so one seed would give them the same stream.
    """
    digest = xxhash.xxh3_128_intdigest(repr(key).encode())
    return digest >> 65, digest & 0xFFFFFFFF, (digest >> 32) & 0xFFFFFFFF


def seed_from(*key: int | str) -> None:
    """Seed every global generator from a key such as `(seed, "training", rank)`."""
    for_torch, for_numpy, for_python = seeds(key)
    torch.manual_seed(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)


@cache
def _accelerator() -> tuple[str, Any]:
    """The kind of accelerator that torch was built for, and its module. Nothing is started."""
    found = torch.accelerator.current_accelerator()
    return ("cuda", None) if found is None else (found.type, torch.get_device_module(found))


def _accelerator_in_use() -> Any:
    """The accelerator's module, if this process has started it."""
    _, module = _accelerator()
    if module is None or hasattr(module, "is_initialized"):
        return module if module and module.is_initialized() else None
    # MPS does not say whether it has started, and a loader's worker must not start it.
    return module if get_worker_info() is None and module.is_available() else None


def _memory_of(generator: random.Random) -> memoryview | None:
    """The bytes of a Python generator's state, if this interpreter keeps them where CPython does.

    To copy those takes a fiftieth of the time of `getstate` and `setstate`, which go through 625
    integers, and would take as long as loading a small batch.
    """
    *words, index = generator.getstate()[1]
    expected, start = np.array([index, *words], np.uint32).tobytes(), object.__basicsize__
    if sys.implementation.name != "cpython" or _random.Random.__basicsize__ < start + len(expected):
        return None
    memory = memoryview((ctypes.c_char * len(expected)).from_address(id(generator) + start))
    return memory.cast("B") if memory.tobytes() == expected else None


_PYTHON: Any = random._inst
_PYTHONS_MEMORY = _memory_of(_PYTHON)


def _get_python_state() -> Any:
    if _PYTHONS_MEMORY is None:
        return _PYTHON.getstate()
    return _PYTHONS_MEMORY.tobytes(), _PYTHON.gauss_next


def _set_python_state(state: Any) -> None:
    if _PYTHONS_MEMORY is None:
        _PYTHON.setstate(state)
    else:
        _PYTHONS_MEMORY[:], _PYTHON.gauss_next = state


class ScopedRng:
    """Calls functions under generators seeded from a key, and puts the caller's back afterwards."""

    def __init__(self) -> None:
        self._numpy: Any = np.random.MT19937(0)

    def call(self, key: Key, function: Callable[..., T], *arguments: Any) -> T:
        return self.call_seeded(seeds(key), function, *arguments)

    def call_seeded(self, seeds: Seeds | None, function: Callable[..., T], *arguments: Any) -> T:
        """Without `seeds`, the function sets the generators itself."""
        cpu, cpu_state = torch.default_generator, torch.default_generator.get_state()
        accelerator = _accelerator_in_use()
        if accelerator is not None:
            index = torch.accelerator.current_device_index()
            accelerator_state = accelerator.get_rng_state(index)
        python_state = _get_python_state()
        # Swapping numpy's bit generator takes a hundredth of the time of copying its state.
        numpy_bits = _get_numpy_bits()
        try:
            _set_numpy_bits(self._numpy)
            if seeds is not None:
                for_torch, for_numpy, for_python = seeds
                # This is what `np.random.seed` and `random.seed` come to for an integer.
                self._numpy._legacy_seeding(for_numpy)
                _random.Random.seed(_PYTHON, for_python)
                _PYTHON.gauss_next = None
                cpu.manual_seed(for_torch)
                if accelerator is not None:
                    accelerator.manual_seed(for_torch)
            return function(*arguments)
        finally:
            _set_numpy_bits(numpy_bits)
            _set_python_state(python_state)
            cpu.set_state(cpu_state)
            if accelerator is not None:
                accelerator.set_rng_state(accelerator_state, index)


class OngoingRng:
    """A `ScopedRng` that is seeded once. Each call goes on where the one before it stopped."""

    def __init__(self, seeds: Seeds) -> None:
        self._scope, self._seeds = ScopedRng(), seeds
        self._left: tuple[Callable[[], None], Any, Any] | None = None

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        def go_on() -> T:
            if self._left is not None:
                rewind, python_state, numpy_state = self._left
                rewind()
                _set_python_state(python_state)
                if numpy_state["has_gauss"]:  # The scope's own bit generator has kept the rest.
                    np.random.set_state(numpy_state)
            result = function(*arguments)
            self._left = torch_rewinder(), _get_python_state(), np.random.get_state(legacy=False)
            return result

        return self._scope.call_seeded(None if self._left else self._seeds, go_on)


def draw_seed() -> int:
    """A seed that follows from the script's own, by one draw from torch's generator."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def next_seed() -> int:
    """What `draw_seed` would give, without moving the generator on."""
    before = torch.get_rng_state()
    seed = draw_seed()
    torch.set_rng_state(before)
    return seed


@dataclass
class Seed:
    """A run's seed. One that the script did not give is replaced by a snapshot's."""

    value: int


def torch_rewinder() -> Callable[[], None]:
    """A function that puts torch's generators back to where they are now. Making it is cheap."""
    cpu, accelerator = torch.default_generator.get_state(), _accelerator_in_use()
    state = accelerator and accelerator.get_rng_state()

    def rewind() -> None:
        torch.default_generator.set_state(cpu)
        if accelerator is not None:
            accelerator.set_rng_state(state)

    return rewind


@contextmanager
def preserved() -> Iterator[None]:
    """Put the global generators back after the block."""
    before = RandomState().state_dict()
    before.pop("device", None)  # The block may choose another one.
    try:
        yield
    finally:
        # If the block was the first to use a GPU, the caller has no state of it to miss.
        with warnings.catch_warnings(action="ignore", category=Notice):
            RandomState().load_state_dict(before)


def reseed(generator: Any, seed: int) -> None:
    """Seed one generator of torch's, numpy's or Python's."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


def drop_spare_normal() -> None:
    """Forget the second of the pair of normal deviates that numpy draws at a time.

    A `ScopedRng` does so as a side effect. Where one run enters such a scope and its twin does
    not, because it has workers or did not restart, this keeps the two alike.
    """
    _set_numpy_bits(_get_numpy_bits())


def in_use(state: Mapping[str, Any]) -> dict[str, Any]:
    """A `RandomState`'s state with the current GPU's alone, which is the same on another GPU."""
    found, kind = dict(state), _accelerator()[0]
    if (index := found.pop("device", None)) is not None:
        found[kind] = [found[kind][index]]
    return found


class RandomState:
    """The RNG state of torch, its GPUs, numpy and Python, as one entry of a checkpoint.

    It holds nothing itself: `state_dict` reads the global generators and `load_state_dict` sets
    them. The current GPU gets the state of the one that was current, whatever their indices. A
    state from a GPU loads without one, and the reverse, with a notice.
    """

    def state_dict(self) -> dict[str, Any]:
        version, words, spare_normal = random.getstate()
        devices = range(module.device_count()) if (module := _accelerator_in_use()) else ()
        return {
            "torch": torch.get_rng_state(),
            "cuda": [],
            _accelerator()[0]: [module.get_rng_state(device) for device in devices],
            **({"device": torch.accelerator.current_device_index()} if devices else {}),
            "numpy": np.random.get_state(legacy=False),
            "python": {
                "version": version,
                "words": np.array(words, dtype=np.uint32),
                "spare_normal": spare_normal,
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if missing := {"torch", "cuda", "numpy", "python"} - state.keys():
            raise ValueError(f"This is not the state of a RandomState: it lacks {sorted(missing)}.")
        python = state["python"]
        torch.set_rng_state(state["torch"].cpu())
        np.random.set_state(state["numpy"])
        random.setstate(
            (python["version"], tuple(python["words"].tolist()), python["spare_normal"])
        )
        self._load_accelerator(state)

    def _load_accelerator(self, state: Mapping[str, Any]) -> None:
        kind, module = _accelerator()
        kinds = state.keys() - {"torch", "numpy", "python", "device"}
        saved_on = [name for name in kinds if state[name]]
        if saved_on and (saved_on != [kind] or module is None or not module.is_available()):
            notify(
                f"The generators were saved on a GPU ({saved_on[0]}) and there is none of that "
                "kind here, so random draws differ from an unbroken run's."
            )
            return
        if not saved_on and _accelerator_in_use() is None:
            return
        # Before a device starts, torch queues these calls and runs any queued seeding after them.
        getattr(module, "init", lambda: None)()
        states = state.get(kind, [])
        # A device without a saved state must not repeat the draws of the run's first steps.
        fresh = xxhash.xxh3_64_intdigest(torch.get_rng_state().numpy().tobytes())
        current = torch.accelerator.current_device_index()
        for device, saved in zip(range(module.device_count()), states, strict=False):
            module.set_rng_state(saved.cpu(), device)
        if states and "device" in state:
            module.set_rng_state(states[state["device"]].cpu(), current)
        elif current >= len(states):
            module.manual_seed(seeds((fresh, current))[0])
            notify(
                "No generator was saved for this GPU, so random draws differ from an unbroken "
                "run's."
            )
