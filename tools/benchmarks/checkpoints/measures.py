"""The measurements. Each takes the settings and adds its figures to the samples."""

import io
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import tensorstore_fmt as tsf

from . import states
from .peers import OURS, OURS_COMPRESSED, OURS_SMALL, TOOLS, direct_io, zipnn_coder
from .states import Tensors
from .timing import Samples, disk_size, evict, extra_memory, interleaved, milliseconds, remove, warm

OVERLAPPED, COPY = "tsf, overlapped", "a plain copy"
NEW_MEMORY, _WAYS = "tsf, compressed, to new memory", ("encode", "decode")
ASYNC_SAVE, ASYNC_OVERLAPPED = "dcp.async_save", "dcp.async_save, overlapped"


@dataclass(frozen=True)
class Settings:
    directory: Path
    rounds: int
    device: str


def save_and_restore(
    settings: Settings, samples: Samples, label: str, state: Tensors, tools: Iterable[str] = TOOLS
) -> None:
    path = settings.directory / "checkpoint"
    target = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    names = [name for name in tools if settings.device != "cpu" or not TOOLS[name].needs_cuda]
    for name in interleaved(names, settings.rounds):
        tool = TOOLS[name]
        if tool.spoils_input:
            for key, tensor in target.items():
                tensor.copy_(state[key])
        samples.time(
            f"{label}: save", name, tool.save, target if tool.spoils_input else state, path
        )
        samples.add(f"{label}: size", name, disk_size(path) / states.size(state))
        evict(path)
        warm(path)  # A virtual machine's host has cached it for every tool now, or for none.
        evict(path)
        for measure in ("restore from disk", "restore again"):
            for tensor in target.values():
                tensor.zero_()
            samples.time(f"{label}: {measure}", name, tool.restore, target, path)
            if not all(torch.equal(target[key], state[key]) for key in state):
                raise AssertionError(f"{name} restored other values")
        remove(path)


def disk(settings: Settings, samples: Samples) -> None:
    path, size = settings.directory / "raw", 256 << 20
    for _ in range(settings.rounds):
        for what, write in (("write and sync", True), ("read", False)):
            samples.add("disk, GB/s", what, size / milliseconds(direct_io, path, size, write) / 1e6)
        remove(path)


def float32(settings: Settings, samples: Samples) -> None:
    save_and_restore(settings, samples, "float32", states.distilgpt2(settings.device).tensors())


def bfloat16(settings: Settings, samples: Samples) -> None:
    save_and_restore(settings, samples, "bfloat16", states.smollm2(settings.device))


def codec(settings: Settings, samples: Samples) -> None:
    """From tensors to bytes in memory and back, with as many threads as cores."""
    float32_weights = states.weights(states.distilgpt2("cpu").model)
    for label, state in (("bfloat16", states.smollm2("cpu")), ("float32", float32_weights)):
        buffer, given = io.BytesIO(), {key: tensor.clone() for key, tensor in state.items()}
        for name in interleaved(
            (OURS_COMPRESSED, NEW_MEMORY, OURS_SMALL, "ZipNN"), settings.rounds
        ):
            encode, decode = (partial(samples.time, f"{label}: {way}", name) for way in _WAYS)
            torch._foreach_copy_(list(given.values()), list(state.values()))
            if name == "ZipNN":  # It has no way to reuse memory.
                flat = (tensor.reshape(-1) for tensor in given.values())
                packed = encode(list, (zipnn_coder().compress(tensor) for tensor in flat))
                decode(list, (zipnn_coder().decompress(data) for data in packed))
                size = sum(map(len, packed))
            elif name == NEW_MEMORY:
                size = len(packed := encode(partial(tsf.dumps, compress=True), given))
                decode(tsf.loads, packed)
            else:
                buffer.seek(0)
                encode(partial(tsf.save, compress=name != OURS_SMALL or "small"), given, buffer)
                size = buffer.truncate()
                buffer.seek(0)
                decode(tsf.load_into, given, buffer)
            samples.add(f"{label} weights: size", name, size / states.size(state))


def stall(settings: Settings, samples: Samples, training: states.Training | None = None) -> None:
    """How long the training thread is held up, and how much longer the next steps take in all."""
    training, on_gpu = training or states.distilgpt2(settings.device), settings.device != "cpu"
    state, path = training.tensors(), settings.directory / "stall"
    aside = [torch.zeros_like(one, device="cpu", pin_memory=on_gpu) for one in state.values()]
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    stagers = {
        name: DefaultStager(StagingOptions(on_gpu, False, name == ASYNC_OVERLAPPED, on_gpu))
        for name in (ASYNC_SAVE, ASYNC_OVERLAPPED)
    }

    def steps(name: str, checkpoints: tsf.Checkpoints) -> None:
        waits = [checkpoints.wait_for_copy, checkpoints.wait]

        def snapshot() -> None:
            if name in stagers:
                options = {"planner": planner, "async_stager": stagers[name]}
                begun = dcp.async_save(state, checkpoint_id=path, **options)
                waits[1] = getattr(begun, "upload_completion", begun).result
                if name == ASYNC_OVERLAPPED:
                    waits[0] = begun.staging_completion.result
            elif name == COPY:
                torch._foreach_copy_(aside, list(state.values()), non_blocking=True)
            elif name.startswith(OURS):
                checkpoints.save(0, state, True, overlap=state.values() if name != OURS else ())

        held = milliseconds(snapshot)
        for _ in range(3):
            training.backward()
            held += milliseconds(waits[0])
            training.update()
        waits[1]()
        samples.add("stall", name, held)

    with tsf.Checkpoints(settings.directory / "run", keep_last=1) as checkpoints:
        samples.time("first stall", OURS, checkpoints.save, 0, state, True)
        checkpoints.wait()
        for name in interleaved((OURS, OVERLAPPED, *stagers, COPY, "nothing"), settings.rounds):
            remove(path)
            samples.time("three steps and a snapshot", name, steps, name, checkpoints)
    for stager in stagers.values():
        stager.close()


def incremental(settings: Settings, samples: Samples) -> None:
    training = states.distilgpt2(settings.device)
    state, path = training.tensors(), settings.directory / "incremental"
    with tsf.Checkpoints(path, keep_last=0, incremental=True) as checkpoints:
        checkpoints.save(0, state)
        for step in range(1, min(settings.rounds, 3) + 1):
            before, size = {key: tensor.clone() for key, tensor in state.items()}, disk_size(path)
            training.backward()
            training.update()
            changed = {key: t for key, t in state.items() if not torch.equal(t, before[key])}
            samples.time("incremental: save", OURS, checkpoints.save, step, state)
            beyond = disk_size(path) - size - states.size(changed)
            samples.add("incremental: extra share", OURS, beyond / states.size(state))


def tiny(settings: Settings, samples: Samples) -> None:
    path = settings.directory / "tiny"
    loads = {OURS: tsf.load, "safetensors": safetensors.torch.load_file}
    for count in (10_000, 100_000):
        state = states.tiny(count)
        for name in interleaved(loads, settings.rounds):
            samples.time(f"{count:,} tensors: save", name, TOOLS[name].save, state, path)
            warm(path)
            samples.time(f"{count:,} tensors: load", name, loads[name], path)
            remove(path)


def scaling(settings: Settings, samples: Samples) -> None:
    path = settings.directory / "scaling"
    sized = {f"{10 * mb} MB": {n: torch.randn(mb * 250_000) for n in range(10)} for mb in (5, 50)}
    for name in interleaved(sized, settings.rounds):
        samples.time(f"{name}: save", OURS, tsf.save, sized[name], path)
        warm(path)
        samples.time(f"{name}: load", OURS, tsf.load_into, sized[name], path)
        remove(path)


def memory(settings: Settings, samples: Samples) -> None:
    state, path = dict(states.distilgpt2(settings.device).tensors()), settings.directory / "memory"
    # The embedding, transposed, takes the route of tensors that are not row-major.
    state["transformer.wte.weight"] = state["transformer.wte.weight"].t()
    for name in (OURS, OURS_COMPRESSED, OURS_SMALL):
        for action, then in (
            (TOOLS[name].save, warm),
            (tsf.load_into, evict),
            (tsf.load_into, remove),
        ):
            kind = "load_into" if action is tsf.load_into else "save"
            samples.add_highest(f"extra memory: {kind}", name, extra_memory(action, state, path))
            then(path)


def inspect(settings: Settings, samples: Samples) -> None:
    training, path = states.distilgpt2(settings.device), settings.directory / "inspected.tsf"
    tsf.save({"model": training.model, "optimizer": training.optimizer}, path)
    commands = {
        "tsf inspect": [str(Path(sys.executable).with_name("tsf")), "inspect", str(path)],
        "import torch": [sys.executable, "-c", "import torch"],
    }
    for name in interleaved(commands, settings.rounds):
        samples.time("start-up", name, subprocess.check_output, commands[name])


MEASURES = {
    measure.__name__: measure
    for measure in (
        disk,
        float32,
        bfloat16,
        codec,
        stall,
        incremental,
        tiny,
        scaling,
        memory,
        inspect,
    )
}
