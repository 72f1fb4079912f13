"""What goes wrong only on a GPU: where state returns, which device is called, and the verdict."""

import itertools
import math
import os
import threading
from collections import Counter, deque
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import loops
import tensorstore_fmt as tsf
from loops.events import ResumeChecked, StepEnded
from loops.runtime import digests
from loops.state.finite import FiniteGuard
from loops.state.model import _fingerprints
from tensorstore_fmt.frameworks import devices, folding
from tools import emulated_cuda
from tools.starts import on_ranks

pytestmark = pytest.mark.gpu


class Crash(Exception):
    pass


def in_new_processes(count, work, *arguments):
    return on_ranks(count, work, *arguments, method="forkserver", as_torchrun=True)


# Where state comes back


class Assigning:
    """It takes whatever tensors it is given, and starts with none."""

    def __init__(self):
        self.state = {}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = dict(state)

    def fill(self):
        self.state = {
            "device": torch.arange(3.0, device="cuda"),
            "pinned": torch.arange(4.0).pin_memory(),
            "host": torch.arange(5.0),
        }
        return self

    def places(self):
        return {k: (v.device.type, v.is_pinned(), v.tolist()) for k, v in self.state.items()}


class WithExtraState(nn.Linear, Assigning):
    get_extra_state, set_extra_state = Assigning.state_dict, Assigning.load_state_dict


def test_a_restore_puts_each_tensor_where_it_was_and_a_load_on_the_host(path):
    saved, layer = Assigning().fill(), WithExtraState(2, 2, device="cuda").fill()
    tsf.save({"object": saved, "layer": layer, "queue": deque([torch.ones(2).cuda()])}, path)
    target = {"object": Assigning(), "layer": WithExtraState(2, 2, device="cuda"), "queue": deque()}
    target["layer"].state = {}
    tsf.load_into(target, path)
    assert target["object"].places() == target["layer"].places() == saved.places()
    assert target["queue"][0].is_cuda
    assert tsf.load(path)["object"]["device"].is_cpu


def test_beside_a_model_on_the_host_nothing_goes_to_the_gpu(path):
    tsf.save({"model": nn.Linear(2, 2).cuda(), "object": Assigning().fill()}, path)
    tsf.load_into(target := {"model": nn.Linear(2, 2), "object": Assigning()}, path)
    assert target["object"].state["device"].is_cpu


def resume_with_an_object(rank, host, directory):
    import lightning
    import transformers

    from tools.drills import trainer_jobs

    class ForLightning(Assigning, lightning.Callback):
        pass

    class ForTransformers(Assigning, transformers.TrainerCallback):
        pass

    def start(kept, job):
        if host == "accelerate":
            prepare = trainer_jobs.our_accelerate.Accelerator.prepare_optimizer

            def prepare_and_register(self, *arguments, **options):
                self._custom_objects[:] = [kept]
                return prepare(self, *arguments, **options)

            trainer_jobs.our_accelerate.Accelerator.prepare_optimizer = prepare_and_register
        options = {"fit": {"extras": {"kept": kept}}, "lightning": {"callbacks": [kept]}}
        job = replace(job, options=options.get(host, {}), callbacks=(kept,))
        try:
            trainer_jobs.HOSTS[host](job)
        finally:
            if host == "accelerate":
                trainer_jobs.our_accelerate.Accelerator.prepare_optimizer = prepare

    def fill_and_crash(model):
        saved.fill()
        if next(batches) == 9:
            raise Crash

    kind, batches = ForLightning if host == "lightning" else ForTransformers, itertools.count()
    job, saved, restored = trainer_jobs.Job(directory, device="cuda", samples=100), kind(), kind()
    with pytest.raises(Crash):
        start(saved, replace(job, epochs=1, in_forward=fill_and_crash))
    start(restored, replace(job, epochs=1))
    if host == "lightning":  # It gives a callback a copy of its state, which is never pinned.
        restored.state["pinned"] = restored.state["pinned"].pin_memory()
    assert restored.places() == saved.places(), restored.places()
    return restored.state["device"].device.index


@pytest.mark.parametrize("host", ["fit", "transformers", "lightning", "accelerate"])
@pytest.mark.gpu(devices=2)
def test_in_every_host_an_object_gets_its_tensors_on_its_rank_s_gpu(host, tmp_path):
    ranks = 1 if host == "lightning" else 2  # Its DDP races with itself.
    found = in_new_processes(ranks, resume_with_an_object, host, str(tmp_path / "run"))
    assert found == list(range(ranks))


def fit_with_a_memory(directory, device, steps):
    """Gives each step's dropout mask, and what the run remembers."""
    loops.seed_everything(0)
    model, masks, extras = nn.Linear(32, 32), [], {"queue": [], "carry": None}

    def loss(model, batch):
        masks.append(((dropped := F.dropout(batch)) > 0).tolist())
        out = model(dropped) + (0 if extras["carry"] is None else extras["carry"])
        extras["queue"].append(carry := out.detach())
        extras["carry"] = carry
        return torch.cat([*extras["queue"], out]).square().mean()

    optimizer = torch.optim.SGD(model.parameters())
    options = {"device": device, "snapshots": directory, "extras": extras, "listeners": []}
    with torch.cuda.device(0):
        batches, plan = [torch.ones(1, 32)] * 8, loops.Simple(steps=steps)
        loops.fit(model, optimizer, batches, loss=loss, plan=plan, **options)
    return masks, torch.cat(extras["queue"]).tolist()


@pytest.mark.gpu(devices=2)
@pytest.mark.filterwarnings("error::loops.Notice", "ignore:.*steps was 3 and is 6")
@pytest.mark.parametrize(("first", "second"), [(0, 0), (1, 0), (0, 1)])
def test_state_and_generator_follow_a_run_to_another_gpu(tmp_path, first, second):
    masks, queue = fit_with_a_memory(None, "cuda:0", 6)
    fit_with_a_memory(tmp_path, f"cuda:{first}", 3)
    assert fit_with_a_memory(tmp_path, f"cuda:{second}", 6) == (masks[3:], queue)


@pytest.mark.filterwarnings("ignore:.*steps was 3 and is 6")
def test_state_follows_a_run_to_the_cpu(tmp_path):
    _, queue = fit_with_a_memory(tmp_path, "cuda", 3)
    with pytest.warns(loops.Notice, match="the device was"):
        assert fit_with_a_memory(tmp_path, "cpu", 6)[1][:3] == queue


# Host tensors beside NCCL


class Quantized(nn.Linear):
    """As bitsandbytes' layers do, it has a tensor on the host in its state."""

    def get_extra_state(self):
        return self.packed

    def set_extra_state(self, state):
        self.packed = state.clone()


def fit_on_nccl(rank, directory, kind):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    torch.cuda.set_device(rank)
    torch.distributed.init_process_group("nccl")

    def fit(name, epochs):
        torch.manual_seed(0)
        base = (nn.Linear if kind == "offload" else Quantized)(8, 8).requires_grad_(False)
        base.packed = torch.full((4,), rank * (kind == "DDP"), dtype=torch.uint8)
        model = nn.Sequential(base, nn.Linear(8, 8))
        if kind == "offload":
            mesh = torch.distributed.device_mesh.init_device_mesh("cuda", (2,))
            fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy())
        batches, where = [torch.ones(4, 8)] * 8, f"{directory}/{name}"
        result = loops.fit(
            model,
            torch.optim.AdamW(model[1].parameters()),
            batches,
            loss=lambda model, batch: model(batch).square().mean(),
            validation=batches,
            plan=loops.Simple(epochs),
            snapshots=loops.Snapshots(where, skip_frozen=True, keep_weights_every=2),
            global_accumulate=2 if kind == "global_accumulate" else None,
            device="cuda",
            listeners=[],
        )
        assert not base.packed.any() and base.packed.is_cpu
        return [row.validation_loss for row in result.history]

    fit("broken", 1)
    assert fit("broken", 2) == fit("unbroken", 2)


@pytest.mark.gpu(devices=2)
@pytest.mark.parametrize("kind", ["DDP", "global_accumulate", "offload"])
def test_state_on_the_host_is_shared_saved_and_kept_beside_nccl(tmp_path, kind):
    in_new_processes(2, fit_on_nccl, str(tmp_path), kind)
    assert loops.read_weights(f"{tmp_path}/broken@2")["1.weight"].shape == (8, 8)


def accumulate_with_fsdp2(rank, directory, syncs):
    from torch.distributed.fsdp import fully_shard

    from loops.integrations.accelerate import Accelerator

    def start(batches, *, saves=False, loads=False):
        accelerator = Accelerator()
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2))
        mesh = torch.distributed.device_mesh.init_device_mesh("cuda", (2,))
        fully_shard([model[0]], mesh=mesh), fully_shard(model, mesh=mesh)
        model = accelerator.prepare_model(model, evaluation_mode=True)
        optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), 0.1))
        if loads:
            accelerator.load_state(directory)
        for number in batches:
            model.set_requires_gradient_sync(syncs or number == 3)
            batch = torch.full((2, 4), number + rank / 2, device="cuda")
            accelerator.backward(model(batch).square().mean())
        if saves:
            accelerator.save_state(directory)
        optimizer.step()
        model.reshard()
        return [one.full_tensor().tolist() for one in model.parameters()]

    start([1, 2], saves=True)
    assert start([3], loads=True) == start([1, 2, 3]) != start([3])


@pytest.mark.gpu(devices=2)
@pytest.mark.parametrize("syncs", [False, True])
def test_a_save_in_mid_accumulation_holds_fsdp2_s_gradients(tmp_path, syncs):
    in_new_processes(2, accumulate_with_fsdp2, str(tmp_path / "run"), syncs)


def accumulate_by_hand(rank, directory):
    from tools.drills import trainer_jobs

    class ByHand(trainer_jobs.Module):
        def __init__(self, job):
            super().__init__(job)
            self.automatic_optimization = False

        def training_step(self, batch, index):
            if index % 2:  # So each snapshot comes after a batch that no update has used.
                self.optimizers().step(), self.optimizers().zero_grad()
            self.model.set_requires_gradient_sync(index % 4 < 2)
            self.manual_backward(self.model(**batch)["loss"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def start(name, crashes_at=None):
        def after_step(step):
            if step == crashes_at:
                raise Crash

        options = {"sharded": True, "accumulate": 1, "every": 1, "samples": 64, "epochs": 1}
        job = trainer_jobs.Job(f"{directory}/{name}", device="cuda", **options)
        job = replace(job, after_step=after_step, options={"limit_val_batches": 0})
        return trainer_jobs.with_lightning(job)["bits"]

    trainer_jobs.Module = ByHand
    for step in (2, 3):
        with pytest.raises(Crash):
            start("broken", step)
    assert start("broken") == start("unbroken")


@pytest.mark.gpu(devices=2)
def test_lightning_s_snapshot_holds_fsdp2_s_gradients_under_manual_optimization(tmp_path):
    in_new_processes(2, accumulate_by_hand, str(tmp_path))


# Calls from other threads and processes


def save_and_load(directory):
    state = [torch.ones(3 << 20, device="cuda"), torch.ones(30 << 20, device="cuda")]
    with tsf.Checkpoints(directory) as checkpoints:
        checkpoints.save(1, state)
        checkpoints.load(device="cuda")
        checkpoints.save(2, state, background=True, overlap=state[:1])
        checkpoints.wait()
        list(torch.utils.data.DataLoader(range(2), num_workers=1))
    return state


def calls_elsewhere(rank, directory):
    torch.cuda.set_device(1)
    save_and_load(directory)
    return emulated_cuda.calls_on(0), emulated_cuda.counts()["after_fork"]


@pytest.mark.gpu(devices=2, emulated=True)
def test_no_call_goes_to_another_gpu_or_comes_from_a_forked_worker(tmp_path):
    assert in_new_processes(1, calls_elsewhere, str(tmp_path)) == [(0, 0)]


@pytest.mark.gpu(emulated=True)
def test_other_threads_call_cuda_only_in_the_mode_that_spares_a_capture(tmp_path, monkeypatch):
    """The driver's modes are 0 for global, which is a thread's first, and 2 for relaxed."""
    modes, calls = Counter(), set()

    def exchange(mode):
        thread = threading.get_ident()
        modes[thread], mode.contents.value = mode.contents.value, modes[thread]
        return 0

    def spy(holder, name):
        def call(*arguments, **options):
            if threading.current_thread() is not threading.main_thread():
                calls.add((name, modes[threading.get_ident()]))
            return real(*arguments, **options)

        real = getattr(holder, name)
        monkeypatch.setattr(holder, name, call)

    monkeypatch.setattr(devices, "_capture_mode_exchange", lambda: exchange)
    spied = [(torch.cuda.Event, "synchronize"), (torch.Tensor, "cpu"), (torch.Tensor, "copy_")]
    spied += [(torch.cuda.cudart(), f"cudaHost{name}") for name in ("Register", "Unregister")]
    for holder, name in spied:
        spy(holder, name)
    save_and_load(tmp_path)
    assert calls == {(name, 2) for _, name in spied} and not any(modes.values())


# Digests


def of_every_layout():
    large = torch.randn(300, 301)
    image = torch.randn(40, 30, 3, 3).to(memory_format=torch.channels_last)
    odd = torch.randint(255, (50_001,), dtype=torch.uint8)
    return [large, -large, large.bfloat16(), image, odd, large[0], large[0, 0] > 0, large[:0]]


def views_of(tensors):
    large, *_, odd = tensors[:5]
    return [*tensors, large.t(), large[:, 1::2], large.view(-1)[1:], odd[3:]]


def test_stored_digests_are_the_same_on_the_host_and_on_a_device():
    tensors = of_every_layout()
    host, device = views_of(tensors), views_of([one.cuda() for one in tensors])
    found = digests.digests(host, digests.PORTABLE)
    assert digests.digests(device, digests.PORTABLE) == found and len(set(found)) == len(host)
    assert digests.digests(device, digests.SAMPLED) == digests.digests(host, digests.SAMPLED)
    assert digests.tensor_digests(device) == digests.tensor_digests(host)
    assert list(_fingerprints(device)) == list(_fingerprints(host))
    late = digests.LateDigests(device)
    for one in device:
        one.zero_()
    assert late.read() == found


def test_a_fold_is_the_sums_of_columns_and_rows_and_the_rest():
    words = torch.randint(-(1 << 62), 1 << 62, (3 * 1021 + 5,))
    rows = [words[at : at + 1021].tolist() for at in (0, 1021, 2042)]
    expected = [*map(sum, zip(*rows, strict=True)), *map(sum, rows), *words[-5:].tolist()]
    expected = b"".join((one % (1 << 64)).to_bytes(8, "little") for one in expected)
    assert folding.to_host(folding.fold([words.cuda(), words.cuda()])) == [expected] * 2
    assert folding.fold_on_host(words.numpy()) == expected


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.complex64])
def test_the_guard_names_what_has_become_infinite_or_nan_and_no_large_number(device, dtype):
    def named(**values):
        return [(k, torch.tensor(v, dtype=dtype, device=device)) for k, v in values.items()]

    large = [torch.finfo(dtype).max] * 3
    guard = FiniteGuard(named(mask=[-math.inf], spoiled=[-math.inf]))
    now = named(mask=[math.inf, -math.inf], spoiled=[math.inf, math.nan], large=large, empty=[])
    assert guard.offenders(now + named(new=[1, -math.inf])) == ["spoiled", "new"]


# The verdict


class Lookup(torch.autograd.Function):
    """Its gradient is added up in another order each time, as by a GPU's atomic additions."""

    @staticmethod
    def forward(context, table, ids):
        context.ids, context.shape = ids, table.shape
        return table[ids]

    @staticmethod
    def backward(context, grad):
        chance = torch.Generator().manual_seed(int.from_bytes(os.urandom(4)))
        order = torch.randperm(len(grad), generator=chance).to(grad.device)
        return grad.new_zeros(context.shape).index_add_(0, context.ids[order], grad[order]), None


def verdict_after_a_crash(directory, *, device="cuda", loses_state=False, factor=1):
    def start(dies):
        loops.seed_everything(0)
        model = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 4))
        nn.init.zeros_(model[0].weight)  # Large weights would swallow an update's last bits.
        batches = [(torch.randint(8, (256,)), torch.randint(4, (256,))) for _ in range(20)]
        ramp, said = {"steps": 0}, []

        def loss(model, batch):
            ramp["steps"] += 1  # Its effect is far below rounding.
            logits = model[1](Lookup.apply(model[0].weight, batch[0]).tanh())
            return F.cross_entropy(logits, batch[1]) * (1 + 1e-12 * ramp["steps"]) * scale

        def listen(event):
            if isinstance(event, ResumeChecked):
                said.append(event)
            if dies and isinstance(event, StepEnded) and event.step == 19:
                raise Crash

        scale, optimizer = 1 if dies else factor, torch.optim.AdamW(model.parameters())
        options = {"device": device, "extras": {} if loses_state else {"ramp": ramp}}
        options |= {"snapshots": loops.Snapshots(directory, every_steps=10), "listeners": [listen]}
        result = loops.fit(model, optimizer, batches, loss=loss, plan=loops.Simple(1), **options)
        return result.resume_verified, [event.message for event in said]

    with pytest.raises(Crash):
        start(dies=True)
    return start(dies=False)


@pytest.mark.filterwarnings("error::loops.Notice")
def test_kernels_that_round_differently_get_one_calm_line(tmp_path, capsys):
    verified, (message,) = verdict_after_a_crash(tmp_path)
    assert verified is None and "is restored" in message and "agrees within rounding" in message
    assert capsys.readouterr().err.count("The resume from step 10") == 1


def test_lost_state_is_named_though_the_difference_is_no_larger_than_rounding(tmp_path):
    with pytest.warns(loops.Notice, match="not exact.*ramp"):
        assert verdict_after_a_crash(tmp_path, loses_state=True)[0] is False


@pytest.mark.parametrize("lacking", ["a close loss", "a device", "the flag off"])
def test_without_all_the_evidence_a_difference_is_not_excused(tmp_path, lacking, request):
    if lacking == "the flag off":
        torch.use_deterministic_algorithms(True, warn_only=True)
        request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    options = {"a close loss": {"factor": 1.01}, "a device": {"device": "cpu"}}.get(lacking, {})
    with pytest.warns(loops.Notice, match="not exact"):
        assert verdict_after_a_crash(tmp_path, **options)[0] is False
