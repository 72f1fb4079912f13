"""What a written file inherits from its name: permissions, a format, and the home directory."""

import contextlib
import errno
import os
import stat
import struct

import pytest
import safetensors
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import tensorstore_fmt as tsf
from tensorstore_fmt.convert import convert, read_vocabulary, write_tokens, write_vocabulary
from tensorstore_fmt.distributed import StorageReader, StorageWriter

from .test_changing_files import command
from .test_local import Halting, failing

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
TREE, VOCABULARY = {"w": torch.ones(2)}, tsf.ByteSegmentEncoding([(b"a", 0)], 1)
ACL = "system.posix_acl_access"


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tsf.save(TREE, "source.tsf")


def access(path):
    status = os.stat(path)
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid


WRITERS = {
    "save": lambda name: tsf.save(TREE, name),
    "pack": lambda name: tsf.pack("source.tsf", name),
    "convert": lambda name: convert("source.tsf", name, to="npz", overwrite=True),
    "tokens": lambda name: write_tokens(VOCABULARY, ["a"], name, overwrite=True),
    "vocabulary": lambda name: write_vocabulary(VOCABULARY, name, to="tsf", overwrite=True),
}


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o440])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_replaced_file_keeps_its_mode_owner_and_group(writer, mode):
    WRITERS[writer]("file")
    os.chmod("file", mode)
    with contextlib.suppress(PermissionError):
        os.chown("file", 1234, 5678)
    before = access("file")
    WRITERS[writer]("file")
    assert access("file") == before


def test_a_private_file_is_private_while_it_is_written(tmp_path):
    os.chmod("source.tsf", 0o600)
    modes = set()
    tsf.save(Halting(lambda: modes.update(access(p)[0] for p in tmp_path.iterdir())), "source.tsf")
    assert modes == {0o600}


@pytest.mark.skipif(os.getuid() != 0, reason="gives a file to another group")
def test_a_group_that_cannot_be_kept_passes_its_rights_to_no_other(monkeypatch):
    os.chown("source.tsf", -1, 5678)
    os.chmod("source.tsf", 0o660)
    monkeypatch.setattr(os, "fchown", failing(errno.EPERM))
    tsf.save(TREE, "source.tsf")
    assert access("source.tsf")[0] == 0o600


def test_a_replaced_file_keeps_its_acl():
    # The owner and user 1234 may read and write, and the group and all others nothing.
    entries = (1, 6, -1), (2, 6, 1234), (4, 0, -1), (16, 6, -1), (32, 0, -1)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr("source.tsf", ACL, acl)
    except OSError:
        pytest.skip("This file system has no ACLs.")
    tsf.save(TREE, "source.tsf")
    assert os.getxattr("source.tsf", ACL) == acl


@pytest.mark.parametrize(
    "name", ["a.pt", "a.PTH", "a.pth.tar", "a.ckpt", "a.npz", "a.json", "link"]
)
@pytest.mark.parametrize("writer", ["save", "pack", "vocabulary"])
def test_a_name_of_another_format_is_refused_and_its_file_stays(tmp_path, writer, name):
    os.symlink("a.pt", "link")
    (tmp_path / name).write_text("good")
    with pytest.raises(ValueError, match=r"its suffix says .*End the name in \.tsf"):
        WRITERS[writer](name)
    assert (tmp_path / name).read_text() == "good"


def test_a_suffix_that_no_converter_has_gets_our_format_and_pth_tar_gets_torchs():
    tsf.save({"w": torch.ones(2)}, "a.pkl")
    tsf.verify("a.pkl")
    convert("a.pkl", "a.pth.tar")
    assert torch.load("a.pth.tar")["w"].tolist() == [1, 1]


@pytest.mark.parametrize("writer", ["pack", "convert", "tokens"])
def test_no_other_format_is_written_as_safetensors(writer):
    with pytest.raises(ValueError, match="safetensors"):
        WRITERS[writer]("a.safetensors")
    assert not os.path.exists("a.safetensors")


def test_save_writes_safetensors_under_that_suffix_or_refuses():
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3))
    model.to(memory_format=torch.channels_last)
    tsf.save(model, "a.safetensors", metadata={"note": "first"})
    for tree in ({"model": model}, {"step": 1}, {0: torch.ones(1)}, torch.ones(1)):
        with pytest.raises(tsf.UnsupportedValue, match=r"End the name in \.tsf"):
            tsf.save(tree, "a.safetensors")
    for option, value in {"compress": True, "base": "source.tsf"}.items():
        with pytest.raises(ValueError, match=f"Leave out {option}="):
            tsf.save(model, "a.safetensors", **{option: value})
    with open("b.safetensors", "wb") as file:
        tsf.save(model, file)
    for name in ("a.safetensors", "b.safetensors"):
        torch.testing.assert_close(safetensors.torch.load_file(name), dict(model.state_dict()))
    with safetensors.safe_open("a.safetensors", "pt") as file:
        assert file.metadata()["note"] == "first"


def test_a_tilde_is_the_home_directory_in_every_call_and_command(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    tsf.save(TREE, "~/base.tsf")
    tsf.save(TREE, "~/a.tsf", base="~/base.tsf")
    tsf.verify("~/a.tsf", base="~/base.tsf")
    with tsf.Checkpoints("~/run") as run:
        run.save(1, TREE)
        run.save(2, TREE)
        run.rewind("~/run@1")
    tsf.pack("~/run@2", "~/packed.tsf")
    dcp.save(TREE, storage_writer=StorageWriter("~/dcp"))
    dcp.load(target := {"w": torch.zeros(2)}, storage_reader=StorageReader("~/dcp"))
    write_vocabulary(VOCABULARY, "~/v.tsf")
    write_tokens(read_vocabulary("~/v.tsf"), ["a"], "~/ids.npy")
    (home / "text").symlink_to(os.devnull)
    command("vocab", "encode", "~/v.tsf", "~/text")
    command("vocab", "decode", "~/v.tsf", "~/ids.npy")
    command("convert", "~/run", "~/model/")
    command("convert", "~/model", "~/lamp.json", "--to", "lamp")
    command("average", "~/run", "--last", "2", "--output=~/mean.tsf")
    command("pack", "~/mean.tsf", "~/small.tsf", "--base=~/base.tsf")
    command("diff", "~/lamp.json", "~/lamp.json")
    command("verify", "~/run", "~/small.tsf")
    command("inspect", "~/run")
    assert target["w"].all() and tsf.load("~/small.tsf")["w"].all()
    assert sorted(os.listdir()) == ["home", "source.tsf"]
