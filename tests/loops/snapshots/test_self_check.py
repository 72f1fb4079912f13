"""The verdict of a resume. tools/drills/set_ups.py has the many kinds of script."""

import itertools
import json
import os
import signal
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import loops
import tensorstore_fmt as tsf
from loops import Snapshots
from loops.events import ResumeChecked, StepEnded, StepStarted
from tensorstore_fmt.frameworks.folding import fold
from tensorstore_fmt.storage import local
from tests import processes
from tests.cli.conftest import cli  # noqa: F401
from tests.distributed.ranks import Group
from tests.loops.runs import bits, interrupt, job, on, outcome, regression

pytestmark = pytest.mark.filterwarnings("error::loops.Notice")


class Crash(Exception):
    pass


def crash(arguments, step):
    """End a start after this step without a last snapshot, as a kill does."""

    def listener(event):
        if isinstance(event, StepEnded) and event.step == step:
            raise Crash

    listener.observer = not dist.is_initialized()
    with pytest.raises(Crash):
        loops.fit(**arguments | {"listeners": [*arguments["listeners"], listener]})


def verdicts(arguments):
    found = []
    listener = on(ResumeChecked, found.append)
    listener.observer = not dist.is_initialized()
    result = loops.fit(**arguments | {"listeners": [*arguments["listeners"], listener]})
    assert result.resume_verified == (found[-1].verified if found else None)
    return found


def saving(directory, steps=40, every=10, *, options=(), **more):
    snapshots = Snapshots(directory, every_steps=every, **dict(options))
    return regression(loops.Simple(steps=steps), snapshots=snapshots, lr=0.01, **more)


def forgetful(effect):
    """A loss with a count of its calls that no snapshot holds."""
    calls = itertools.count(1)
    return lambda model, batch: F.mse_loss(model(batch[0]), batch[1]) * effect(next(calls))


def test_an_exact_resume_says_so_in_a_line_an_event_and_its_result(tmp_path, capsys, either_device):
    crash(saving(tmp_path, device=either_device), 13)
    (event,) = verdicts(saving(tmp_path, device=either_device))
    line = "The resume from step 10 is verified: steps 11 to 13 have the same bits as in the first"
    assert capsys.readouterr().err == f"{line} attempt.\n" == f"{event.message}\n"
    assert (event.step, event.resumed_at, event.first_difference) == (13, 10, None)


def test_a_first_start_and_a_finished_run_give_no_verdict(tmp_path):
    assert verdicts(saving(tmp_path)) == verdicts(saving(tmp_path)) == []


def test_a_difference_names_its_step_and_does_not_stop_the_run(tmp_path, either_device):
    def arguments():
        return saving(
            tmp_path, loss=forgetful(lambda calls: 1 + (calls > 12)), device=either_device
        )

    crash(arguments(), 16)
    with pytest.warns(loops.Notice, match="not exact: the loss differs at step 13"):
        (event,) = verdicts(arguments())
    assert (event.verified, event.first_difference, event.part) == (False, 13, "loss")
    assert not event.rounding and "belongs in extras=" in event.message
    assert tsf.load(tmp_path)["loop"]["step"] == 40


def test_a_difference_that_shows_late_overturns_the_verdict(tmp_path, cli):  # noqa: F811
    def arguments():
        return saving(tmp_path, 99, 40, loss=forgetful(lambda calls: 1 + (calls > 60)))

    crash(arguments(), 75)
    with pytest.warns(loops.Notice, match="differs at step 61"):
        assert [event.verified for event in verdicts(arguments())] == [True, False]
    shown = cli("inspect", tmp_path).out
    assert "1 not exact" in shown and "verified" not in shown


def test_a_second_resume_is_compared_with_the_first_attempt_too(tmp_path):
    def arguments():
        return saving(tmp_path, loss=forgetful(lambda calls: 1 + (calls > 10)))

    crash(arguments(), 15)
    for start in lambda: crash(arguments(), 15), lambda: verdicts(arguments()):
        with pytest.warns(loops.Notice, match="differs at step 11"):
            start()


def test_inspect_counts_the_resumes_and_shows_the_latest(tmp_path, cli):  # noqa: F811
    interrupt(saving(tmp_path), 5)
    crash(saving(tmp_path), 22)
    loops.fit(**saving(tmp_path))
    shown = " ".join(cli("inspect", tmp_path).out.split())
    assert "resumes 1 verified, 1 restored The resume from step 20 is verified" in shown
    resumes = json.loads(cli("inspect", "--json", tmp_path).out)["resumes"]
    assert [(one["resumed_at"], one["verified"]) for one in resumes] == [(5, None), (20, True)]


def test_after_a_signal_the_restore_gets_a_verdict(tmp_path):
    interrupt(saving(tmp_path), 13)
    (event,) = verdicts(saving(tmp_path))
    assert event.verified is None
    assert "is restored: its state and its data are as they were saved" in event.message


def test_changed_settings_are_not_compared(tmp_path):
    crash(saving(tmp_path), 13)
    with pytest.warns(loops.Notice, match="precision"):
        (event,) = verdicts(saving(tmp_path, precision="bfloat16"))
    assert event.verified is None and "settings" in event.message


def signalled(arguments, *steps):
    """SIGTERM comes from the loss, so that no listener might change the run."""
    calls = []

    def signalling(*_):
        calls.extend([None] * torch.is_grad_enabled())
        if len(calls) in steps and torch.is_grad_enabled():
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(loops.Interrupted), arguments["model"].register_forward_pre_hook(signalling):
        loops.fit(**arguments)
    return len(calls)


@pytest.mark.parametrize("step", [2, 4, 7, 8])
def test_check_after_signal_records_two_steps_and_puts_the_snapshot_back(step, tmp_path):
    def arguments(**more):
        snapshots = Snapshots(tmp_path, check_after_signal=True)
        return job("simple_then_swa", snapshots=snapshots, **more)

    heard = []
    listener = on(StepEnded, lambda event: heard.append(event.step))
    listener.observer = True
    stopped = arguments(listeners=[listener])
    assert signalled(stopped, step) == step + 2 and heard[-1] == step
    assert bits(dict(stopped["model"].state_dict())) == bits(loops.read_weights(tmp_path, "last"))
    resumed = arguments()
    assert [event.verified for event in verdicts(resumed)] == [True]
    assert outcome(arguments()) == outcome(job("simple_then_swa"))


def test_a_second_signal_cuts_those_steps_short(tmp_path):
    options = {"check_after_signal": True}
    assert signalled(saving(tmp_path, options=options), 5, 6) == 6
    assert "step 6 has the same bits" in verdicts(saving(tmp_path))[0].message


def test_steps_taken_without_a_listener_that_matters_raise_no_false_alarm(tmp_path):
    def arguments():
        made = saving(tmp_path, options={"check_after_signal": True})
        return made | {"listeners": [on(StepStarted, lambda _: made["model"].bias.data.mul_(0.9))]}

    signalled(arguments(), 5)
    (event,) = verdicts(arguments())
    assert event.verified is None and "without the listeners" in event.message


@pytest.mark.sampled
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"", None])
def test_a_damaged_or_missing_record_is_not_compared_and_still_resumes(damage, tmp_path):
    crash(saving(tmp_path), 13)
    (record,) = tmp_path.glob("checks/step-*")
    record.write_bytes(damage(record.read_bytes())) if damage else record.unlink()
    (tmp_path / "checks" / "resumes.tsf").write_bytes(b"torn")
    assert [event.verified for event in verdicts(saving(tmp_path))] == [None]
    assert outcome(saving(tmp_path)) == outcome(saving(tmp_path / "unbroken"))


def killed_in_a_record(directory, count):
    replace, records = os.replace, itertools.count(1)

    def kill(source, target, **options):
        if "checks/step-" in str(target) and next(records) == count:
            os.truncate(source, os.path.getsize(source) // 2)
            os.killpg(0, signal.SIGKILL)
        replace(source, target, **options)

    local.os.replace = kill
    loops.fit(**saving(directory, options={"background": False}))


@pytest.mark.parametrize(("count", "verified"), [(1, None), (3, True)])
def test_a_kill_while_a_record_is_written_still_resumes(count, verified, tmp_path):
    child = processes.start(killed_in_a_record, tmp_path, count)
    child.join()
    assert child.exitcode == -signal.SIGKILL and list(tmp_path.glob("checks/*partial"))
    tsf.Checkpoints(tmp_path).close()
    assert not list(tmp_path.glob("checks/*partial"))
    assert [event.verified for event in verdicts(saving(tmp_path))] == [verified]
    assert outcome(saving(tmp_path)) == outcome(saving(tmp_path / "unbroken"))


def test_a_record_that_cannot_be_written_gets_one_notice_and_the_run_goes_on(tmp_path):
    (tmp_path / "checks").touch()
    with pytest.warns(loops.Notice, match="could not be recorded") as caught:
        assert loops.fit(**saving(tmp_path)).finished
    assert len(caught) == 1


def test_records_go_with_their_snapshots(tmp_path):
    loops.fit(**saving(tmp_path, 39, 5, options={"keep_last": 2, "background": False}))
    assert {one.name.split("-")[1] for one in tmp_path.glob("checks/step-*")} == {"30", "35"}


@pytest.mark.parametrize("step", [12, 22])
def test_records_show_lost_snapshots_unless_the_first_may_not_have_been_committed(tmp_path, step):
    crash(saving(tmp_path), step)
    for path in tmp_path.glob("*.tsf"):
        path.unlink()
    with warnings.catch_warnings(record=True, action="always", category=loops.Notice) as told:
        loops.fit(**saving(tmp_path))
    assert ["It does hold checks/" in str(one.message) for one in told] == [True] * (step > 20)


def test_the_record_of_an_abandoned_snapshot_is_never_taken_for_a_new_one(tmp_path):
    crash(saving(tmp_path), 24)
    first, _ = sorted(tmp_path.glob("*.tsf"))
    changed = {"loss": forgetful(lambda calls: 2)}
    with pytest.warns(loops.Notice, match="not exact"), pytest.warns(loops.Notice, match="code"):
        crash(saving(tmp_path, options={"resume": first}, **changed), 22)
    assert [event.verified for event in verdicts(saving(tmp_path, **changed))] == [True]


@pytest.mark.gpu
def test_only_a_probe_reads_from_the_device(tmp_path):
    reads, marks = [], {}

    class CountReads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            reads.append(function is torch.ops.aten._local_scalar_dense.default)
            return function(*args, **kwargs or {})

    def mark(event):
        marks[event.step], reads[:] = sum(reads), []

    with CountReads():
        loops.fit(
            **saving(
                tmp_path, 79, 40, sizes=[2] * 80, listeners=[on(StepEnded, mark)], device="cuda"
            )
        )
    assert [step for step, count in marks.items() if count and step > 2] == [*range(41, 49), 72]


def test_an_empty_mask_makes_no_update_on_any_device(either_device):
    def loss(model, batch):
        mask = torch.full((len(batch[0]), 1), len(batch[0]) > 1, device=either_device)
        return loops.Output((model(batch[0]).square() * mask).sum() / mask.sum(), mask.sum())

    found = regression(loops.Simple(1), sizes=[2, 1, 3], loss=loss, device=either_device)
    expected = regression(loops.Simple(1), sizes=[2, 1, 3], loss=loss, device=either_device)
    del expected["train_loader"][1]
    assert bits(loops.fit(**found).state.model) == bits(loops.fit(**expected).state.model)


@pytest.mark.gpu
@pytest.mark.parametrize("stop", [3, 6])
def test_reading_leaves_numpy_s_spare_normal_as_a_restart_does(stop, tmp_path):
    def arguments(directory):
        np.random.seed(0)
        return saving(
            directory, 9, loss=forgetful(lambda calls: 1 + 0.1 * np.random.randn()), device="cuda"
        )

    interrupt(arguments(tmp_path), stop)
    assert outcome(arguments(tmp_path)) == outcome(arguments(tmp_path / "unbroken"))


def test_the_checksum_for_devices_sees_any_bit_and_any_swap():
    values = torch.randn(5000)
    seen = {fold([values])[0].numpy().tobytes()}
    for bit in range(0, 160_000, 1237):
        changed = values.clone()
        changed.view(torch.uint8)[bit // 8] ^= 1 << bit % 8
        seen.add(fold([changed])[0].numpy().tobytes())
    seen.add(fold([values.roll(2048)])[0].numpy().tobytes())
    signs = torch.ones(5000).index_fill(0, torch.tensor([1, 2049]), -1)
    seen.add(fold([values * signs])[0].numpy().tobytes())
    assert len(seen) == 133


def on_ranks(rank, directory, kind, stop):
    def arguments(where):
        made = saving(directory / where, 12, 4, sizes=[2] * 6)
        if kind == "forgetful":
            made["loss"] = forgetful(lambda calls: 1 + (rank == 1 and calls > 5))
        else:

            def drift(module, inputs):
                module.weight.data.add_(0.01 * rank)

            made["model"].register_forward_pre_hook(drift)
        return made

    with warnings.catch_warnings(record=True, action="always") as caught:
        crash(arguments("run"), stop)
        resumed, unbroken = arguments("run"), arguments("unbroken")
        (event,) = verdicts(resumed)
        loops.fit(**unbroken)
    same = torch.equal(resumed["model"].weight, unbroken["model"].weight)
    return same, event.message, " ".join(str(one.message) for one in caught)


def test_ranks_agree_on_a_verdict_and_replicas_that_differ_resume_exactly(tmp_path):
    with Group(2) as group:
        first, second = group.run(on_ranks, tmp_path / "a", "forgetful", 7)
        assert first[:2] == second[:2] and not first[0] and "differs at step 6" in first[1]
        for same, message, _ in (found := group.run(on_ranks, tmp_path / "b", "drifting", 7)):
            assert same and "is verified" in message, message
        assert "different values of trained parameters: weight" in found[0][2]
    assert tsf.load(tmp_path / "b" / "run")["model"]["weight"].shape == (1, 3)
