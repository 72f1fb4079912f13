"""A downloaded file is safe to open: invalid content under valid checksums is refused cheaply."""

import functools
import itertools
import json
import os
import resource
import signal
import struct
import sys
import types
import zipfile
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch

import loops
import tensorstore_fmt as tsf
from tensorstore_fmt.convert import convert
from tests import processes
from tools.conformance import forge, rejected
from tools.conformance.corpus import ROOT
from tools.fuzz.targets import command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps use /proc")

MIB = 1 << 20
SECONDS = 5
SEEN_ONLY_IN_THE_DATA = ("C5", "P", "F", "D3", "D4", "D5", "D6", "D7", "R2", "R3", "R4", "X2")
SEEN_ONLY_IN_THE_DATA += ("K4", "K5")


def under_caps(function, *args):
    child = processes.start(_capped, function, args)
    child.join()
    assert child.exitcode == 0


def _capped(function, args):
    size, resident = (int(n) * 4096 for n in Path("/proc/self/statm").read_text().split()[:2])
    resource.setrlimit(resource.RLIMIT_AS, (size + 2048 * MIB,) * 2)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64 * MIB,) * 2)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(200)
    function(*args)
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10
    assert peak - resident < 200 * MIB


def quickly(function, *args):
    """SIGPROF ends the process. It counts processor time, so a busy machine changes nothing."""
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        return function(*args)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def refuses(function, path, *args):
    try:
        quickly(function, path, *args)
    except tsf.Error as error:
        assert "no memory left" not in str(error), f"only the cap saved us from {path}"
    else:
        raise AssertionError(f"{function.__name__} accepts {path}")


class TakesAnything:
    def load_state_dict(self, state):
        raise AssertionError("a target was given invalid content")


def load_into(path):
    tsf.load_into(TakesAnything(), path)


def refused_everywhere(paths, target, when_opened):
    for path in paths:
        for function in (tsf.load, load_into, tsf.verify, *([tsf.open] * when_opened)):
            refuses(function, path)
        refuses(tsf.pack, path, target)
        assert not os.listdir(target.parent)
        # Only --stats reads data, and it does not interpret sparse indices.
        status, text = quickly(command, "inspect", path, *([] if when_opened else ["--stats"]))
        assert path.name.startswith("X2") or (status == 1 and ".tsf" in text), (path, text)


@pytest.fixture
def target(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "packed.tsf"


@pytest.mark.parametrize("when_opened", [True, False], ids=["manifest", "data"])
def test_each_broken_rule_gets_a_quick_error_from_every_entry(when_opened, target):
    names = [n for n in rejected.CASES if n.startswith(SEEN_ONLY_IN_THE_DATA) != when_opened]
    paths = [ROOT / "reject" / f"{name}.tsf" for name in names]
    under_caps(refused_everywhere, paths, target, when_opened)


def zeros(mebibytes):
    size = mebibytes * MIB
    return forge.file(
        ["tensor", 0],
        features=["compression"],
        chunks=[forge.chunk(b"", 16 * MIB, 1)] * (mebibytes // 16),
        lists=[forge.tensor_list([[size], forge.UINT8, 0, size], byte_length=size)],
    )


def run_length_frames():
    stored = forge.planes(forge.frame(0, 16 * MIB))
    rows = [forge.chunk(stored, 16 * MIB, 2)] * 2000
    return forge.file(None, stored * 2000, features=["compression"], chunks=rows)


def colliding_keys():
    keys = (["int", (n * sys.hash_info.modulus).to_bytes(12, "little")] for n in range(20_000))
    return forge.file(["set", *keys])


def keys_on_one_probe_sequence():
    """Their hashes differ. CPython's dict still walks one long run of full slots for each."""
    mask, run, slot = (1 << 17) - 1, [], 0
    for _ in range(60_000):
        run.append(slot)
        slot = (5 * slot + 1) & mask
    taken, early, late = set(run), set(run[:20_000]), []
    for key in itertools.count(mask + 1):
        slot, rest = key & mask, key
        while rest and slot in taken:
            rest >>= 5
            slot = (5 * slot + rest + 1) & mask
        if slot in early and not rest:
            late.append(key)
        if len(late) == 20_000:
            return forge.file(["dict", *(item for key in run + late for item in (key, None))])


def many(node, count):
    """A list with a node so many times, without a list that long in this process."""
    manifest, _ = forge.unseal(forge.file("@"))
    items = b"\xdd" + struct.pack(">I", count + 1) + b"\xa4list" + msgpack.packb(node) * count
    return forge.seal(manifest.replace(msgpack.packb("@"), items))


def one_set_of_shards_in_every_order():
    size, cells = 512 * MIB, range(6)
    rows = [[[size], forge.UINT8, n * size, size] for n in cells]
    orders = itertools.permutations(cells)
    shards = ([[[at * size], n] for at, n in enumerate(order)] for order in orders)
    return forge.file(
        ["list", *(["sharded", [6 * size], forge.UINT8, each, {}] for each in shards)],
        features=["compression", "shards"],
        chunks=[forge.chunk(b"", 16 * MIB, 1)] * 6 * 32,
        lists=[forge.tensor_list(*rows, byte_length=6 * size)],
    )


BOMBS = {
    "64 GiB of zeros": lambda: zeros(1 << 16),
    "frames that inflate 30,000 times": run_length_frames,
    "nesting just past the limit": lambda: forge.nested(101),
    "nesting past the recursion limit": lambda: forge.nested(500, "tuple"),
    "nesting a million deep": lambda: forge.nested(1_000_000),
    "arrays that each declare a million items": lambda: forge.seal(
        b"\xdd\0\x0f\0\0" * 1000 + bytes(MIB)
    ),
    "keys with one hash": colliding_keys,
    "keys on one probe sequence": keys_on_one_probe_sequence,
    "millions of empty arrays": lambda: many([], 20_000_000),
    "millions of empty maps": lambda: many({}, 20_000_000),
    "millions of empty lists": lambda: many(["list"], 4_000_000),
    "millions of empty sets": lambda: many(["set"], 4_000_000),
    "100,000 dims": lambda: rejected.with_rows([[2**62] * 10**5, forge.UINT8, 0, 0]),
    "one set of shards in every order": one_set_of_shards_in_every_order,
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", BOMBS)
def test_a_small_file_that_would_take_much_is_refused_when_opened(name, tmp_path, target):
    (path := tmp_path / "bomb.tsf").write_bytes(BOMBS[name]())
    under_caps(refused_everywhere, [path], target, True)


def doubled(wrap, levels=40):
    tree = [0]
    for _ in range(levels):
        tree = wrap(tree)
    return tree


def refuse_to_save():
    model = torch.nn.Linear(1, 1)
    job = model, torch.optim.SGD(model.parameters()), []
    lists = doubled(lambda tree: [tree, tree])
    others = doubled(lambda tree: types.SimpleNamespace(a=tree, b=tree)), ["a" * MIB] * 100_000
    for tree in (lists, *others, [set() for _ in range(300_000)]):
        with pytest.raises(tsf.LimitExceeded, match=r"manifest_bytes|parsed_bytes"):
            quickly(tsf.dumps, tree)
    for name in ("config", "extras"):
        with pytest.raises(tsf.LimitExceeded, match="manifest_bytes"):
            quickly(
                functools.partial(
                    loops.fit, *job, loss=max, plan=loops.Simple(1), **{name: {"a": lists}}
                )
            )


def test_a_tree_that_repeats_without_bound_or_that_no_reader_would_take_is_not_saved():
    under_caps(refuse_to_save)


def test_repeats_within_the_limits_are_saved_and_count_towards_the_depth():
    tree = doubled(lambda tree: [tree, tree], 12)
    assert tsf.loads(tsf.dumps(tree)) == tree
    with pytest.raises(tsf.LimitExceeded, match="depth"):
        tsf.dumps([tree, functools.reduce(lambda inner, _: [inner], range(90), tree)])


def test_many_ordinary_keys_and_small_containers_pass():
    trees = dict.fromkeys(range(0, 1 << 50, 1 << 32)), [[n % 9, 1] for n in range(300_000)]
    assert tsf.loads(tsf.dumps(trees)) == trees


def test_a_huge_manifest_is_refused_before_it_is_read(tmp_path, target):
    with (path := tmp_path / "bomb.tsf").open("wb") as file:
        file.write(forge.header())
        file.seek(64 + 4096 * MIB)
        file.write(struct.pack("<QQQ", 64, 4096 * MIB, 0) + forge.MAGIC)
    under_caps(refused_everywhere, [path], target, True)
    path.unlink()


def test_thousands_of_references_to_the_same_zeros_are_refused(tmp_path, target):
    (tmp_path / "zeros.tsf").write_bytes(data := zeros(1024))
    fields = {"location": "zeros.tsf", "digest": forge.digest(data), "byte_length": 1024 * MIB}
    entry = forge.tensor_list([[1024 * MIB], forge.UINT8, 0, 1024 * MIB], **fields)
    tree = ["list", *(["tensor", number] for number in range(2000))]
    bomb = forge.file(tree, features=["references"], lists=[entry] * 2000)
    (path := tmp_path / "bomb.tsf").write_bytes(bomb)
    under_caps(refused_everywhere, [path], target, False)


def test_sparse_tensors_on_the_same_indices_are_verified_quickly(tmp_path):
    count = 500_000
    indices = [1, count], forge.INT64, np.arange(count).tobytes()
    node = ["coo", [count], [["tensor", 0], ["tensor", 1]], {"coalesced": True}]
    data = forge.with_tensors(
        ["list", *[node] * 5000], indices, ([count], forge.UINT8, bytes(count))
    )
    (path := tmp_path / "many.tsf").write_bytes(data)
    under_caps(quickly, tsf.verify, path)


@pytest.mark.parametrize(
    "make", [os.mkfifo, lambda path: path.symlink_to(path)], ids=["pipe", "loop"]
)
def test_a_location_that_would_block_or_circle_is_refused(make, tmp_path, target):
    make(tmp_path / "bomb.tsf.data")
    (path := tmp_path / "bomb.tsf").write_bytes(forge.reference("bomb.tsf.data", rejected.TARGET))
    under_caps(refused_everywhere, [path], target, False)


def conversions_refused(paths, target):
    for path in paths:
        refuses(convert, path, target)
        assert quickly(command, "inspect", path)[0] == 1
    assert not os.listdir(target.parent)


def test_another_formats_shard_name_cannot_leave_its_directory_or_circle(tmp_path, target):
    tsf.save({"a": torch.ones(2)}, tmp_path / "a.tsf")
    convert(tmp_path / "a.tsf", outside := tmp_path / "a.safetensors")
    (inside := tmp_path / "model").mkdir()
    (inside / "a.safetensors").write_bytes(outside.read_bytes())

    def files(stem, name):
        tensors = [{"dims": [2], "dataType": 6, "byteOffset": 0, "byteLength": 8}]
        lamp = {"tensors": tensors, "location": name, "byteOffset": 0, "byteLength": 8}
        (inside / f"{stem}.lamp").write_text(json.dumps(lamp))
        (inside / f"{stem}.json").write_text(json.dumps({"weight_map": {"a": name}}))
        return inside / f"{stem}.lamp", inside / f"{stem}.json"

    for harmless in files("harmless", "a.safetensors"):
        assert command("inspect", harmless)[0] == 0
    names = ["../a.safetensors", str(outside), f"file://{outside}", "memory://a.safetensors"]
    paths = [path for number, name in enumerate(names) for path in files(number, name)]
    under_caps(conversions_refused, [*paths, files("circle", "circle.json")[1]], target)


def test_a_zip_entry_without_a_name_is_refused(tmp_path, target):
    with zipfile.ZipFile(path := tmp_path / "a.npz", "w") as archive:
        archive.writestr("@a.npy", b"")
    path.write_bytes(path.read_bytes().replace(b"@a.npy", b"\0a.npy"))
    with pytest.raises(tsf.Error):
        convert(path, target)


def nested(depth):
    tree = None
    for _ in range(depth):
        tree = [tree]
    return tree


# For each limit: a tree, a value of the limit that refuses it, and one that admits it.
AT_THE_LIMIT = {
    "depth": (nested(120), 119, 120),
    "manifest_bytes": (b"\1" * 1000, 1000, 1100),
    "inflated_bytes": (torch.zeros(MIB), 4 * MIB - 1, 4 * MIB),
}


@pytest.mark.parametrize("name", AT_THE_LIMIT)
def test_the_writer_and_the_reader_have_the_same_limits_and_a_caller_can_move_them(name, tmp_path):
    tree, too_low, enough = AT_THE_LIMIT[name]
    with tsf.limits(**{name: enough}):
        tsf.save(tree, path := tmp_path / "a.tsf", compress=True)
        assert tsf.dumps(tsf.load(path), compress=True) == path.read_bytes()
    with tsf.limits(**{name: too_low}):
        with pytest.raises(tsf.LimitExceeded, match=f"{name}="):
            tsf.open(path)
        with pytest.raises(tsf.LimitExceeded, match=f"{name}="):
            tsf.save(tree, tmp_path / "b.tsf", compress=True)
    assert os.listdir(tmp_path) == ["a.tsf"]


def test_the_bytes_that_a_load_allocates_have_a_limit_that_the_environment_can_set(monkeypatch):
    data = tsf.dumps([torch.ones(100), torch.ones(100)])
    monkeypatch.setenv("TSF_LIMITS", "loaded_bytes=799")
    with pytest.raises(tsf.LimitExceeded, match="loaded_bytes=799"):
        tsf.loads(data)
    with tsf.limits(loaded_bytes=800):
        assert len(tsf.loads(data)) == 2


def coo(indices, **options):
    return torch.sparse_coo_tensor([indices], [1.0, 2.0], (3,), check_invariants=False, **options)


UNREADABLE = {
    "a NaN key": lambda: {float("nan"): 1},
    "keys with one hash": lambda: {n * sys.hash_info.modulus for n in range(300)},
    "a NaN scalar in a set": lambda: {np.float32("nan")},
    "65 dims": lambda: torch.ones([1] * 65),
    "dims that overflow": lambda: torch.empty(0, 2**61),
    "a sparse index out of range": lambda: coo([0, 3]),
    "a false claim to be coalesced": lambda: coo([1, 0], is_coalesced=True),
    "a lone surrogate": lambda: "\ud800",
    "deep nesting": lambda: nested(101),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_the_writer_refuses_what_the_reader_would(name, tmp_path):
    with pytest.raises((tsf.UnsupportedValue, tsf.LimitExceeded)):
        tsf.save({"value": UNREADABLE[name]()}, tmp_path / "a.tsf")
    assert not os.listdir(tmp_path)
