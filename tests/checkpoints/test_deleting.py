"""What a directory gives up, and what it never does."""

import errno
import os
import shutil
import time

import numpy as np
import pytest

import tensorstore_fmt as tsf
from tests.compare import flip

NOISE = np.random.default_rng(0).random(2000)


def fill(directory, steps, **options):
    with tsf.Checkpoints(directory, **options) as checkpoints:
        for step in steps:
            checkpoints.save(step, {"w": NOISE + step})
        return checkpoints.steps()


def contents(directory):
    return {p: p.read_bytes() for p in directory.rglob("*") if p.is_file() and p.name != ".lock"}


def steps_on_disk(directory):
    return [int(path.name.split("-")[2].split(".")[0]) for path in sorted(directory.glob("*.tsf"))]


@pytest.mark.parametrize("background", [False, True])
def test_a_lower_step_is_refused_until_a_rewind(tmp_path, background):
    fill(tmp_path, [100, 200])
    before = contents(tmp_path)
    with tsf.Checkpoints(tmp_path, keep_last=1) as checkpoints:
        for look in (checkpoints.steps, lambda: checkpoints.load(100), checkpoints.load):
            look()
            with pytest.raises(ValueError, match=r"step 1: .* step 200.*restore.*rewind"):
                checkpoints.save(1, {}, background)
        assert contents(tmp_path) == before
        checkpoints.rewind(np.int64(100))
        checkpoints.save(101, {}, background)
        with pytest.raises(ValueError, match="as far as step 101"):
            checkpoints.save(100, {}, background)
    assert steps_on_disk(tmp_path) == [101]


@pytest.mark.parametrize("step", [0, 100])
@pytest.mark.parametrize("way", ["restore", "load", "load(step)", "rewind"])
def test_the_newest_step_is_replaced_only_by_one_who_knows_it(tmp_path, step, way):
    fill(tmp_path, [step])
    before = contents(tmp_path)
    with tsf.Checkpoints(tmp_path, keep_last=1) as checkpoints:
        for background in (False, True):
            with pytest.raises(ValueError, match=f"as far as step {step}.*restore"):
                checkpoints.save(step, "new", background)
        assert contents(tmp_path) == before
        argument = {"restore": {"w": NOISE.copy()}, "load": None}.get(way, step)
        getattr(checkpoints, way.removesuffix("(step)"))(argument)
        checkpoints.save(step, "new")
    assert tsf.load(tmp_path) == "new"


def test_a_first_save_that_fails_after_its_commit_can_be_repeated(tmp_path, monkeypatch):
    fill(tmp_path, [1])
    with tsf.Checkpoints(tmp_path, keep_last=1) as checkpoints:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(checkpoints._directory, "prune", lambda *_, **__: 1 / 0)
            checkpoints.save(2, "first")
        checkpoints.save(2, "second")
    assert tsf.load(tmp_path) == "second"


def test_later_steps_that_no_rewind_gave_up_stay_until_the_run_has_passed_them(tmp_path):
    fill(run := tmp_path / "run", [100, 200, 300])
    tsf.save({}, run / "00000004-step-1.tsf")  # As release 1.1 saved it, or a copy put it there.
    assert fill(run, [2, 3, 4], keep_last=1) == [4] and steps_on_disk(run) == [100, 200, 300, 4]
    fill(run, [400, 401], keep_last=1)
    assert steps_on_disk(run) == [401]


def test_retention_counts_steps_and_saves_of_one_step_do_not_pile_up(tmp_path):
    assert fill(tmp_path, [1, 2, 3, *[4] * 9], keep_last=3) == [2, 3, 4]
    assert steps_on_disk(tmp_path) == [2, 3, 4, 4, 4]


@pytest.mark.parametrize("error", [86_400, -86_400, -1.8e9])
@pytest.mark.parametrize("wrong", [[0], [5], range(5, 99)], ids=["first", "once", "for good"])
def test_a_wrong_clock_leaves_no_gap_among_the_hourly(tmp_path, monkeypatch, error, wrong):
    with tsf.Checkpoints(tmp_path, keep_last=1, keep_every_hours=1) as checkpoints:
        for step in range(18):
            now = 1.8e9 + 1200 * step + error * (step in wrong)
            monkeypatch.setattr(time, "time", lambda now=now: now)
            checkpoints.save(step, {})
        assert {3, 6, 9, 12, 15} <= set(checkpoints.steps()) and len(checkpoints.steps()) <= 7


def test_a_restore_alone_prunes_nothing_and_the_next_save_makes_room_first(tmp_path, monkeypatch):
    fill(tmp_path, range(4), incremental=True)
    rename = os.replace

    def within_the_quota(source, target):
        if len(list(tmp_path.glob("data/*.tsf"))) > 2:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        rename(source, target)

    monkeypatch.setattr(os, "replace", within_the_quota)
    with tsf.Checkpoints(tmp_path, keep_last=1, incremental=True) as checkpoints:
        checkpoints.read(lambda file: file.keys())  # This shows nothing of the tensors.
        with pytest.raises(OSError, match="quota"):
            checkpoints.save(4, {"w": NOISE})
        assert checkpoints.restore({"w": NOISE.copy()}) == 3 and checkpoints.steps() == [0, 1, 2, 3]
        checkpoints.save(4, {"w": NOISE})
        assert checkpoints.steps() == [4]


def test_the_data_of_lost_checkpoints_stays_and_a_new_runs_is_freed(tmp_path):
    fill(run := tmp_path / "run", [1, 2], incremental=True)
    lost = [path.rename(tmp_path / path.name) for path in sorted(run.glob("*.tsf"))]
    before = contents(run)
    for steps in ([], [1], [2, 3]):
        fill(run, steps, keep_last=1, incremental=True)
    assert before.items() <= contents(run).items() and len(list(run.glob("data/*.tsf"))) == 3
    assert (tsf.load(shutil.copy(lost[1], run / "found.tsf"))["w"] == NOISE + 2).all()


def test_a_base_outlives_retention_and_rewinds_and_rejoins_no_history(tmp_path):
    with tsf.Checkpoints(run := tmp_path / "run", keep_last=2) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"w": NOISE})
        data = tsf.dumps({"w": NOISE}, base=run)
        checkpoints.rewind(1)
        for step in range(3, 9):
            checkpoints.save(step, {})
        assert 2 not in checkpoints.steps()
        assert (tsf.loads(data, base=f"{run}@2")["w"] == NOISE).all()
        shutil.rmtree(run / "00000002-step-2.tsf.in-use")
        checkpoints.save(9, {})
    assert steps_on_disk(run) == [8, 9]


def test_a_checkpoint_that_cannot_be_marked_is_no_base(tmp_path, monkeypatch):
    fill(run := tmp_path / "run", [1])
    tsf.save({"w": NOISE}, plain := tmp_path / "plain.tsf")

    def read_only(*arguments):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, "mkdir", read_only)
    with pytest.raises(tsf.UnsupportedValue, match=r"its run may remove it \(Read-only.*tsf pack"):
        tsf.save({"w": NOISE}, tmp_path / "tuned.tsf", base=run)
    tsf.save({"w": NOISE}, tmp_path / "tuned.tsf", base=plain)


def test_a_base_that_is_damaged_elsewhere_still_serves_once_it_is_set_aside(tmp_path):
    with tsf.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, {})
        checkpoints.save(2, {"other": np.ones(300_000), "w": np.tile(NOISE, 100)})
        tsf.save({"w": np.tile(NOISE, 100)}, tmp_path / "tuned.tsf", base=tmp_path)
        flip(checkpoints.path(), 100)
        with pytest.warns(match="Using step 1"):
            checkpoints.load()
    assert (tsf.load(tmp_path / "tuned.tsf")["w"][:2000] == NOISE).all()


@pytest.mark.parametrize("place", ["beside", "elsewhere", "through a link"])
def test_a_base_that_is_replaced_is_kept_as_private_as_it_was(tmp_path, place):
    (tmp_path / "other").mkdir()
    tsf.save({"w": NOISE}, base := tmp_path / "base.tsf")
    base.chmod(0o600)
    (link := tmp_path / "other/link.tsf").symlink_to(base)
    tuned = tmp_path / ("tuned.tsf" if place == "beside" else "other/tuned.tsf")
    given = {"beside": None, "elsewhere": base, "through a link": link}[place]
    tsf.save({"w": NOISE}, tuned, base=given or base)
    with pytest.warns(match="its old content is kept as") as warned:
        tsf.pack(base, given or base, compress=True)
        tsf.save("something else", base)
    assert (tsf.load(tuned, base=given)["w"] == NOISE).all() and len(warned) == 1
    assert [one.stat().st_mode & 0o777 for one in tmp_path.glob("*/*[0-9a-f]*[0-9]*.tsf")] == [
        0o600
    ]


def test_a_base_that_has_moved_without_its_mark_is_kept_for_its_neighbour(tmp_path):
    (new := tmp_path / "new").mkdir()
    tsf.save({"w": NOISE}, tmp_path / "base.tsf")
    tsf.save({"w": -NOISE}, tmp_path / "tuned.tsf", base=tmp_path / "base.tsf")
    (new / "damaged.tsf").write_text("text")
    (new / "dangling.tsf").symlink_to("nothing")
    os.mkfifo(new / "pipe.tsf")
    for name in ("tuned.tsf", "other.tsf", "other.tsf"):  # The neighbour is seen before it changes.
        tsf.save({}, new / name)
    for name in ("base.tsf", "tuned.tsf"):
        shutil.copy(tmp_path / name, new)
    tsf.save("no base", new / "other.tsf")
    with pytest.warns(match="its old content is kept as"):
        tsf.save("something else", new / "base.tsf")
    assert (tsf.load(new / "tuned.tsf")["w"] == -NOISE).all()
    assert [one.name for one in new.glob("*.in-use")] == ["base.tsf.in-use"]


def test_a_file_that_a_run_refers_to_is_not_replaced(tmp_path):
    fill(tmp_path, [1], incremental=True)
    with pytest.raises(FileExistsError, match="another name"):
        tsf.pack(data := tmp_path / "data/00000001-step-1.tsf", data, compress=True)
    tsf.verify(tmp_path / "00000001-step-1.tsf")


@pytest.mark.parametrize("name", ["12:30.tsf", "2026-03-01T12:30/base.tsf", "a\\b.tsf"])
def test_a_base_is_found_under_a_name_that_not_every_system_allows(tmp_path, name):
    (base := tmp_path / "a" / name).parent.mkdir(parents=True)
    tsf.save({"w": NOISE}, base)
    tsf.save({"w": NOISE}, tmp_path / "a/tuned.tsf", base=base)
    assert (tsf.load((tmp_path / "a").rename(tmp_path / "b") / "tuned.tsf")["w"] == NOISE).all()


def crowded(directory, kind):
    fill(directory, [0])
    for number in range(2, 1001):
        name = f"{number:08d}-step-0.tsf" if kind == "checkpoints" else f"{number}.png"
        os.link(directory / "00000001-step-0.tsf", directory / name)
    return directory


@pytest.mark.parametrize(("kind", "keep_last"), [("checkpoints", 1000), ("others", 2)])
def test_a_large_directory_is_seldom_listed_and_still_pruned(
    tmp_path, monkeypatch, kind, keep_last
):
    listed, listdir = [], os.listdir
    with tsf.Checkpoints(crowded(tmp_path, kind), keep_last) as checkpoints:
        checkpoints.save(1, {})
        monkeypatch.setattr(os, "listdir", lambda name: listed.append(name) or listdir(name))
        for step in range(2, 80):
            checkpoints.save(step, {})
            assert len(list(tmp_path.glob("*.tsf"))) <= 1.04 * keep_last
        assert 2 <= listed.count(str(tmp_path)) <= 6
    assert len(steps_on_disk(tmp_path)) == keep_last


def test_changes_by_hand_count_in_a_large_directory_too(tmp_path, monkeypatch):
    with tsf.Checkpoints(crowded(tmp_path, "others"), keep_last=2) as checkpoints:
        checkpoints.save(1, {})
        time.sleep(0.02)  # A file system's clock may tick only every few milliseconds.
        shutil.copy(checkpoints.path(), tmp_path / "00000050-step-1.tsf")
        checkpoints.save(2, {})
        newest = checkpoints.path()
        assert newest.name == "00000051-step-2.tsf"
        rename = os.replace
        monkeypatch.setattr(os, "replace", lambda *names: newest.unlink() or rename(*names))
        checkpoints.save(3, {})
        assert checkpoints.steps() == [1, 3]
