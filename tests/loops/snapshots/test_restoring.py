"""`fit` restores as `load_into` does, and leaves nothing behind."""

import dataclasses
import gc
import os
import random
import tempfile
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import loops
import tensorstore_fmt as tsf
from tensorstore_fmt.convert import convert
from tests.loops.runs import bits, interrupt, job, outcome, regression
from tests.restore import test_against_torch as oracle
from tools.starts import on_ranks

pytestmark = pytest.mark.filterwarnings(
    "error::loops.Notice", "ignore::DeprecationWarning", "ignore:Please use quant_min"
)


def assert_resumes(make, directory):
    interrupt(make(snapshots=directory), 4)
    assert outcome(make(snapshots=directory)) == outcome(make())


@pytest.mark.parametrize("name", ["quantization-aware", "queue", "parameter subclass", "pruned"])
def test_a_model_with_loading_code_of_its_own_resumes(name, tmp_path):
    def make(**options):
        torch.manual_seed(0)
        model, batches = oracle.MODULES[name](), [(torch.randn(3, 4), torch.randn(3, 4))] * 3
        given = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.05)}
        return regression(loops.Simple(3), **given, train_loader=batches, **options)

    assert_resumes(make, tmp_path)


@pytest.mark.parametrize("name", ["wrapper", "own form", "global state", "NAdam", "tensor rate"])
def test_any_optimizer_resumes(name, tmp_path):
    def make(**options):
        arguments = regression(loops.Simple(3, loops.schedules.decrement(1, 0.5)), **options)
        return arguments | {"optimizer": oracle.OPTIMIZERS[name](arguments["model"].parameters())}

    assert_resumes(make, tmp_path)


def test_an_optimizers_load_hooks_see_its_state_once(tmp_path):
    interrupt(regression(loops.Simple(3), snapshots=tmp_path), 4)
    arguments, seen = regression(loops.Simple(3), snapshots=tmp_path), []
    optimizer = arguments["optimizer"]
    optimizer.register_load_state_dict_pre_hook(lambda _, state: seen.append(len(state["state"])))
    optimizer.register_load_state_dict_post_hook(lambda _: seen.append(len(optimizer.state)))
    loops.fit(**arguments)
    assert seen == [2, 2]


@pytest.mark.parametrize("other", [torch.zeros(4), torch.zeros(3).long(), np.zeros(3)])
def test_a_tensor_in_extras_must_have_its_shape_and_dtype(tmp_path, other):
    loops.fit(**regression(loops.Simple(1), snapshots=tmp_path, extras={"t": torch.ones(3)}))
    with pytest.raises(tsf.Mismatch, match=r"extras/t: the checkpoint has float32\[3\]"):
        loops.fit(**regression(loops.Simple(1), snapshots=tmp_path, extras={"t": other}))
    assert not other.any()


def test_containers_in_extras_take_the_snapshots_contents_and_cast_nothing(tmp_path):
    saved = {"same": torch.ones(2), "grown": torch.ones(3), "wide": torch.tensor(0.5), "new": {1}}
    saved |= {"list": [torch.ones(1), torch.full((1,), 2.0), (random.Random(1),)]}
    loops.fit(**regression(loops.Simple(1), snapshots=tmp_path, extras={"state": saved}))
    same, generator = torch.zeros(2), random.Random(2)
    state = {"gone": 1, "same": same, "grown": torch.zeros(0), "wide": torch.tensor(0)}
    state["list"] = held = [*[torch.zeros(1)] * 2, (generator,), None]
    loops.fit(**regression(loops.Simple(1), snapshots=tmp_path, extras={"state": state}))
    assert state["same"] is same and state["list"] is held and held.pop() == (generator,)
    assert generator.random() == saved["list"].pop()[0].random()
    assert bits(state) == bits(saved) and list(state) == list(saved)


@pytest.mark.filterwarnings("ignore::tensorstore_fmt.convert.ConversionWarning")
@pytest.mark.parametrize("which", ["final", "best", "average", "ema", "last"])
def test_read_weights_and_convert_give_the_same_plain_tensors(tmp_path, which):
    loops.fit(**job(loops.Simple(2, ema=0.5), snapshots=tmp_path / "run"))
    weights = loops.read_weights(tmp_path / "run", which)
    convert(tmp_path / "run", tmp_path / "weights.pt", weights=which)
    converted = torch.load(tmp_path / "weights.pt")
    assert bits(converted) == bits(weights)
    found = {(type(t), t.requires_grad) for t in (*weights.values(), *converted.values())}
    assert found == {(torch.Tensor, False)}


@pytest.mark.parametrize("how", ["without snapshots", "saving", "resuming", "stepping"])
def test_the_model_is_freed_on_return_without_the_cycle_collector(tmp_path, how):
    def train():
        arguments = job(
            "simple_then_swa", snapshots=None if how == "without snapshots" else tmp_path
        )
        arguments["listeners"] = None
        if how == "stepping":
            with loops.Run(**arguments) as run:
                assert list(run)
        else:
            loops.fit(**arguments)
        return [weakref.ref(x) for x in (arguments["model"][0].weight, arguments["optimizer"])]

    loops.fit(**job())  # A first run imports modules, whose frames are in cycles.
    if how == "resuming":
        interrupt(job("simple_then_swa", snapshots=tmp_path), 3)
    gc.disable()
    try:
        assert [reference() for reference in train()] == [None, None]
    finally:
        gc.enable()


def test_an_option_that_an_older_snapshot_lacks_means_its_default(tmp_path):
    interrupt(job(loops.Simple(3), snapshots=tmp_path), 4)
    (path,) = tmp_path.glob("*.tsf")
    tree = tsf.load(path)
    del tree["resume"]["settings"]["phase 0"]["Simple smoothing"]
    del tree["resume"]["ranks"][0]["listeners"], tree["loop"]["calm_steps"]
    tsf.save(tree, path)
    with loops.Run(**job(loops.Simple(3), snapshots=tmp_path)):
        pass
    changed = job(dataclasses.replace(loops.Simple(3), smoothing=0.5), snapshots=tmp_path)
    with pytest.warns(loops.Notice, match="smoothing was 1.0 and is 0.5"), loops.Run(**changed):
        pass


def as_a_reader(rank, directory, epochs):
    arguments = job(loops.Simple(epochs), snapshots=directory)
    if (user := os.geteuid()) == 0:
        os.seteuid(65534)
    try:
        return outcome(arguments)
    except PermissionError as error:
        return error.filename
    finally:
        os.seteuid(user)


def test_a_finished_run_is_read_from_a_folder_that_cannot_be_written_to():
    with tempfile.TemporaryDirectory() as directory:
        for _ in range(2):  # The second imports what a restore needs, while that is allowed.
            expected = outcome(job(loops.Simple(1), snapshots=directory))
        for path in (*Path(directory).iterdir(), Path(directory)):
            path.chmod(0o555)
        assert on_ranks(1, as_a_reader, directory, 1) == [expected]
        assert on_ranks(1, as_a_reader, directory, 2) == [f"{directory}/.lock"]
