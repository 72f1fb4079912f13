"""Folders that torch.distributed.checkpoint wrote. The saved state and torch are the oracles."""

import dataclasses
import os
import pickle
import resource
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.utils.serialization
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_map

import tensorstore_fmt as tsf
from tensorstore_fmt.convert import convert
from tests.cli.conftest import cli  # noqa: F401
from tests.distributed.ranks import groups
from tools.benchmarks.dcp import save_as_many_ranks

from .trees import bits, random_tensor

pytestmark = pytest.mark.filterwarnings("ignore:::torch")
on = pytest.fixture(groups, scope="module", name="on")
DATA = Path("f/__0_0.distcp")


def comparable(tree):
    return tree_map(lambda leaf: bits(leaf) if torch.is_tensor(leaf) else leaf, tree)


def save(state, **options):
    dcp.save(state, storage_writer=dcp.FileSystemWriter("f", **options), no_dist=True)


def trained(shard=lambda model: model):
    torch.manual_seed(0)
    model = shard(torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 1)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(3, 5)).sum().backward()
    optimizer.step()
    return model, optimizer


def save_on_rank(rank, size, folder):
    line = init_device_mesh("cpu", (size,))
    plane = init_device_mesh("cpu", (2, 2) if size == 4 else (1, size))

    def spread(shape, *placements, dtype=torch.float32):
        mesh = line if len(placements) == 1 else plane
        return distribute_tensor(random_tensor(dtype, shape), mesh, placements, src_data_rank=None)

    model, optimizer = get_state_dict(*trained(lambda model: fully_shard(model, mesh=line)))
    state = {
        "model": model,
        "optimizer": optimizer,
        "rows": spread((700, 501), Shard(0)),
        "columns": spread((701, 1001), Shard(1)),
        "middle": spread((3, 5, 4), Shard(1), dtype=torch.bfloat16),
        "few": spread((1, 3), Shard(0), dtype=torch.int64),
        "empty": spread((0, 3), Shard(1)),
        "blocks": spread((5, 7), Shard(0), Shard(1)),
        "twice": spread((9, 2), Shard(0), Shard(0)),
        "replicas": spread((5, 7), Replicate(), Shard(1), dtype=torch.float16),
        "plain": [torch.tensor(2.5), {"a.b": torch.ones(2, 3, dtype=torch.bool).t()}, "text"],
        "values": {"step": 7, "none": None, "list": [1, [2.5]], "pair": (torch.ones(2), b"x")},
    }
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, thread_count=size))
    return comparable(tree_map(lambda v: v.full_tensor() if type(v) is DTensor else v, state))


@pytest.fixture(scope="module")
def saved(on, tmp_path_factory):
    """Gives the folder that so many ranks wrote, and their state."""
    done = {}

    def get(size):
        if size not in done:
            folder = tmp_path_factory.mktemp("dcp")
            done[size] = folder, on(size, save_on_rank, size, folder)[0]
        return done[size]

    return get


@pytest.fixture
def folder(saved):
    return shutil.copytree(saved(2)[0], Path("f"))


@pytest.mark.sampled
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_a_folder_loads_and_converts_to_the_state_that_was_saved(saved, size):
    folder, state = saved(size)
    found = comparable(tsf.load(folder))
    assert found == state
    assert list(found) == list(state)
    convert(folder, "a.tsf")
    assert comparable(tsf.load("a.tsf")) == state
    dcp_to_torch_save(folder, "stock.pt")
    assert comparable(torch.load("stock.pt")) == found


@pytest.mark.parametrize(
    "index", [(5,), (slice(200, 600, 7), slice(300, 480, 3)), (..., 400), (slice(0, 0),)]
)
@pytest.mark.parametrize(("name", "shape"), [("rows", (700, 501)), ("columns", (701, 1001))])
def test_a_slice_crosses_shards(saved, name, shape, index):
    with tsf.open(saved(3)[0]) as file:
        assert bits(file.slice(name)[index]) == bits(random_tensor(torch.float32, shape)[index])


def reshard_on_rank(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    target = distribute_tensor(torch.zeros(701, 1001), mesh, [Shard(0)])
    with tsf.open(folder) as file:
        file.load_into(target, "columns")
    return bits(target.full_tensor())


def test_other_ranks_fill_their_own_shards(saved, on):
    folder, state = saved(3)
    assert on(2, reshard_on_rank, folder) == [state["columns"]] * 2


@pytest.mark.parametrize("by_name", [False, True])
def test_load_into_fills_a_model_and_its_optimizer(by_name):
    model, optimizer = trained()
    numbered = model.state_dict(), optimizer.state_dict()
    save(dict(zip("mo", get_state_dict(model, optimizer) if by_name else numbered, strict=True)))
    new = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 1))
    target = {"m": new, "o": torch.optim.AdamW(new.parameters(), lr=1)}
    tsf.load_into(target, "f")
    assert comparable((new.state_dict(), target["o"].state_dict())) == comparable(numbered)


@pytest.mark.parametrize("flatten", [False, True])
def test_keys_and_gaps_are_as_torch_gives_them(flatten):
    state = {"a": {3: 1, "none": {}}, "b": [{}, torch.ones(1)]}
    planner = dcp.DefaultSavePlanner(flatten_state_dict=flatten, flatten_sharded_tensors=flatten)
    dcp.save(state, checkpoint_id="f", planner=planner, no_dist=True)
    expected = {"a": {"3": 1}, "b": [None, torch.ones(1)]} if flatten else state
    assert comparable(tsf.load("f")) == comparable(expected)


def test_a_folder_can_have_more_files_than_may_be_open():
    state = {str(n): torch.tensor([n]) for n in range(200)}
    save(state, single_file_per_rank=False, sync_files=False)
    before, allowed = len(os.listdir("/proc/self/fd")), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (before + 100, allowed[1]))
    try:
        with tsf.open("f") as file:
            found, lazy = file.load(), file.lazy()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, allowed)
    assert comparable(found) == comparable(state)
    assert len(os.listdir("/proc/self/fd")) <= before
    with pytest.raises(ValueError, match="has been closed"):
        tsf.dumps(lazy)


def test_converting_holds_no_whole_tensor():
    save({"a": torch.ones(16 << 20)}, sync_files=False)
    tracemalloc.start()
    try:
        convert("f", "a.safetensors")
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_a_shard_costs_little_memory_even_while_the_metadata_is_read():
    def peak(tensors):
        save_as_many_ranks(folder := Path(str(tensors)), tensors, 64)
        tracemalloc.start()
        try:
            tsf.verify(folder)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # For the imports.
    assert peak(32) - peak(16) < 16 * 64 * 300


@pytest.mark.sampled
@pytest.mark.parametrize("protocol", [2, 5])
def test_many_shards_are_read_as_torch_reads_them(protocol):
    save_as_many_ranks(Path("f"), 1, 1001)  # A pickle has them in batches of 1,000.
    Path("f/.metadata").write_bytes(pickle.dumps(metadata(), protocol))
    dcp_to_torch_save("f", "stock.pt")
    assert comparable(tsf.load("f")) == comparable(torch.load("stock.pt"))


def test_shards_of_one_shape_can_differ_in_their_layout():
    plain = random_tensor(torch.complex64, (4, 4))
    state = dict(zip("abcde", [plain, plain.t(), plain + 1, plain.conj(), plain + 2], strict=True))
    save(state)
    expected = {name: tensor.resolve_conj() for name, tensor in state.items()}
    assert comparable(tsf.load("f")) == comparable(expected)
    tsf.verify("f")


@pytest.mark.parametrize("part", [b"_rebuild_tensor", b"little", b"PK\1\2", b"PK\5\6"])
def test_damage_around_the_elements_is_found_after_a_shard_of_the_same_shape(part):
    save({"a": torch.ones(3), "b": torch.zeros(3)})
    data = bytearray(DATA.read_bytes())
    data[data.rindex(part)] ^= 1
    DATA.write_bytes(data)
    with tsf.open("f") as file:
        file.load("a")
        with pytest.raises(tsf.CorruptFile, match=r"at 'b'.* damaged"):
            file.load("b")


def test_shards_without_checksums_are_read():
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        save(state := {"a": torch.ones(3), "b": torch.zeros(3)})
    assert comparable(tsf.load("f")) == comparable(state)


def test_torch_is_not_imported(folder):
    code = (
        "import sys, tensorstore_fmt as tsf; file = tsf.open('f'); file.verify();"
        "print(file.load('columns', framework='numpy').shape, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b"(701, 1001) False\n"


def test_a_url_is_read(saved, tmp_path):
    (folder, state), memory = saved(3), fsspec.filesystem("memory")
    memory.put(str(folder), f"/{tmp_path.name}", recursive=True)
    try:
        assert comparable(tsf.load(f"memory://{tmp_path.name}")) == state
        tsf.verify(f"memory://{tmp_path.name}")
    finally:
        memory.rm(f"/{tmp_path.name}", recursive=True)


def test_the_command_inspects_verifies_and_converts(folder, cli):  # noqa: F811
    assert "format dcp" in (words := cli("inspect", "f").words)
    assert "701, 1001" in words
    assert cli("verify", "f").status == 0
    assert cli("convert", "f", "a.pt").status == 0
    assert cli("diff", "f", "a.pt").status == 0
    damage("rows")
    assert "bad CRC" in cli("verify", "f").out
    with pytest.raises(tsf.UnsupportedValue, match="only read"):
        convert("a.pt", "g", to="dcp")


def metadata():
    return pickle.loads(Path("f/.metadata").read_bytes())


def second(found, name="rows"):
    """The place of a tensor's second shard."""
    chunk = found.state_dict_metadata[name].chunks[1]
    return found.storage_data[MetadataIndex(name, chunk.offsets)]


def damage(name):
    place = second(metadata(), name)
    data = bytearray((path := Path("f", place.relative_path)).read_bytes())
    data[place.offset + place.length // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [("rows", slice(350), -1), ("columns", (..., slice(501)), (..., -1))],
)
def test_damage_is_found_by_whatever_reads_that_shard(folder, name, first, last):
    damage(name)
    with tsf.open("f") as file:
        file.slice(name)[first]
        for read in (file.load, file.verify, lambda: file.slice(name)[last]):
            with pytest.raises(tsf.CorruptFile, match=rf"distcp \(at '{name}'\[.*bad CRC"):
                read()
    with pytest.raises(tsf.CorruptFile, match="bad CRC"):
        convert("f", "a.tsf")
    with tsf.open("f", verify=False) as file:
        file.load()
        with pytest.raises(tsf.CorruptFile, match="bad CRC"):
            file.verify()


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (DATA.unlink, "'__0_0.distcp', which is missing"),
        (lambda: os.truncate(DATA, DATA.stat().st_size - 1), "__0_0.distcp is cut short"),
        (lambda: DATA.write_bytes(bytes(DATA.stat().st_size)), "__0_0.distcp .at '"),
        (lambda: os.truncate("f/.metadata", 900), "malformed or cut short"),
        (Path("f/.metadata").unlink, "no .metadata, the save did not finish"),
    ],
)
def test_an_incomplete_folder_is_an_error_that_names_the_cause(folder, harm, words):
    harm()
    with pytest.raises(tsf.CorruptFile, match=words):
        tsf.load("f")


def rows(found):
    return found.state_dict_metadata["rows"]


def chunk(offsets, sizes):
    return ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))


def move(offsets, sizes):
    return lambda found: rows(found).chunks.__setitem__(1, chunk(offsets, sizes))


def place(**fields):
    return lambda found: vars(second(found)).update(fields)


def keys(*path):
    return lambda found: found.planner_data.update(rows=path)


def enlarge(found):
    rows(found).size = torch.Size([1 << 40, 501])
    move([350, 0], [(1 << 40) - 350, 501])(found)


class Program:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda found: rows(found).chunks.pop(), "'rows' hold only 175,350 of its 350,700"),
        (move([349, 0], [350, 501]), "shards of 'rows' overlap"),
        (move([0, 0], [350, 501]), "shards of 'rows' overlap"),
        (move([351, 0], [350, 501]), "reach past its shape"),
        (move([-1, 0], [350, 501]), "not a size"),
        (move([350], [350]), "wrong dimensions"),
        (enlarge, "needs more than 2,203,"),
        (lambda found: found.storage_data.clear(), "names no file for 'model.0.weight'"),
        (lambda found: setattr(rows(found).properties, "dtype", torch.int32), "not the int32"),
        (lambda found: setattr(rows(found), "chunks", [Program()]), "a shard is not what torch"),
        (lambda found: setattr(found, "storage_data", Program()), "files is not what torch"),
        (place(relative_path="../f/__1_0.distcp"), "not a file inside its directory"),
        (place(relative_path="/f/__1_0.distcp"), "not a file inside its directory"),
        (place(relative_path="memory://f/a"), "not a file inside its directory"),
        (place(length=1 << 60), "cut short"),
        (place(offset=-1), "offset or length is malformed"),
        (place(offset=1), "shares its bytes"),
        (keys("model"), "clash"),
        (keys("model", 0), "clash"),
        (keys("columns", "a"), "clash"),
        (keys(), "malformed"),
        (keys("a", 1 << 50), "far longer than what they hold"),
        (keys(*"a" * 5000), "over the limit depth"),
    ],
)
def test_false_metadata_is_an_error_that_names_the_cause(folder, edit, words):
    edit(found := metadata())
    Path("f/.metadata").write_bytes(pickle.dumps(found))
    with pytest.raises((tsf.CorruptFile, tsf.LimitExceeded), match=words):
        tsf.load("f")
    assert not Path("ran").exists()


def test_shards_need_not_form_a_grid():
    whole = random_tensor(torch.float32, (3, 3))
    pinwheel = [(0, 0, 1, 2), (0, 2, 2, 1), (2, 1, 1, 2), (1, 0, 2, 1), (1, 1, 1, 1)]
    save({f"{y}{x}": whole[y : y + h, x : x + w].clone() for y, x, h, w in pinwheel})
    found, chunks = metadata(), [chunk(part[:2], part[2:]) for part in pinwheel]
    entry = dataclasses.replace(found.state_dict_metadata["00"], size=whole.shape, chunks=chunks)
    places = {MetadataIndex("a", [*map(int, i.fqn)]): at for i, at in found.storage_data.items()}
    Path("f/.metadata").write_bytes(pickle.dumps(dcp.Metadata({"a": entry}, None, places)))
    assert bits(tsf.load("f")["a"]) == bits(whole)


def test_an_object_in_an_item_is_named_and_never_made():
    save({"object": Program(), "a": torch.ones(1)})
    with pytest.raises(tsf.UnsupportedValue, match=r"at object .*mkdir"):
        tsf.load("f")
    with tsf.open("f") as file:
        assert file.load("a") == 1
    assert not Path("ran").exists()


def test_the_items_share_one_allowance_for_repeated_values():
    save({str(n): [[0] * 200] * 200 for n in range(10)})
    with pytest.raises(tsf.LimitExceeded, match="repeats its values"):
        tsf.open("f")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"_extensions": [ZStandard()]}, "stream transform 'stream.zstd/1'"),
        ({"serialization_format": SerializationFormat.SAFETENSORS}, "safetensors serialization"),
    ],
)
def test_other_encodings_are_refused_by_name(options, words):
    save({"a": torch.ones(3), "b": torch.ones(3), "step": 1}, **options)
    with pytest.raises(tsf.UnsupportedValue, match=words):
        tsf.open("f")


def save_alone_on_rank(rank, folder):
    sharded = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
    state = {"own": torch.tensor(rank), "sharded": sharded}
    dcp.save(state, checkpoint_id=folder, use_collectives=False)


def test_a_ranks_own_metadata_gives_what_that_rank_holds_whole(on, tmp_path):
    on(2, save_alone_on_rank, tmp_path)
    with pytest.raises(IsADirectoryError, match=r"2 files such as __0\.metadata\. Name one"):
        tsf.load(tmp_path)
    with tsf.open(tmp_path / "__1.metadata") as file:
        assert file.load("own") == 1
        with pytest.raises(tsf.UnsupportedValue, match="use_collectives=False"):
            file.load("sharded")
