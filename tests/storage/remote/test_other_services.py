"""File systems that rename, copy, fail and change in other ways than a local disk."""

import errno
import io
import json
import socket
import threading
import uuid
import zipfile
from contextlib import contextmanager
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import safetensors.numpy
from fsspec.implementations.memory import MemoryFileSystem
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

import tensorstore_fmt as tsf
from tensorstore_fmt.storage import filesystems


@contextmanager
def serving(application):
    server = make_server("127.0.0.1", 0, Request.application(application), threaded=True)
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield f"127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        thread.join()


@pytest.fixture
def hdfs():
    """WebHDFS, whose plain RENAME answers false if the target exists or the source does not."""
    state = SimpleNamespace(files={}, knows_overwrite=True, drops=[], renames=0)

    def application(request):
        files, path, op = state.files, request.path.removeprefix("/webhdfs/v1"), request.args["op"]
        body, answer = request.get_data(), {"boolean": True}
        if op in ("CREATE", "APPEND"):
            files[path] = files[path] + body if op == "APPEND" else body
        elif op == "RENAME":
            target = request.args["destination"]
            overwrites = state.knows_overwrite and request.args.get("renameoptions") == "OVERWRITE"
            answer = {"boolean": path in files and (overwrites or target not in files)}
            if answer["boolean"]:
                files[target] = files.pop(path)
                state.renames += 1
        elif path not in files:
            error = {"exception": "FileNotFoundException", "message": path}
            return Response(json.dumps({"RemoteException": error}), 404)
        elif op == "GETFILESTATUS":
            answer = {"FileStatus": {"type": "FILE", "length": len(files[path])}}
        elif op == "DELETE":
            del files[path]
        if op in state.drops and (body or op != "APPEND"):
            state.drops.remove(op)
            request.environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        return Response(json.dumps(answer), headers={"Location": request.url})

    with serving(application) as host:
        state.url = f"webhdfs://{host}/a.tsf"
        yield state


@pytest.mark.parametrize("knows_overwrite", [True, False])
@pytest.mark.parametrize("dropped", ["", "APPEND", "RENAME", "GETFILESTATUS"])
def test_a_save_replaces_a_file_on_hdfs(hdfs, knows_overwrite, dropped):
    hdfs.knows_overwrite, hdfs.files["/a.tsf"] = knows_overwrite, tsf.dumps(1)
    hdfs.drops += [dropped] if dropped else []
    tsf.save(2, hdfs.url)
    assert hdfs.files == {"/a.tsf": tsf.dumps(2)} and not hdfs.drops
    assert hdfs.renames == (1 if knows_overwrite else 2)


def mounted(**methods):
    """A file system in memory with other methods: its URL, and its files."""
    protocol = f"test{uuid.uuid4().hex}"
    members = {"protocol": protocol, "store": {}, "pseudo_dirs": [""]}
    members["_strip_protocol"] = staticmethod(lambda path: f"/{path.split('://')[-1].strip('/')}")
    kind = type("Mounted", (MemoryFileSystem,), members | methods)
    fsspec.register_implementation(protocol, kind)
    return f"{protocol}://", kind()


@pytest.mark.parametrize("fails", [False, True])
def test_a_rename_that_refuses_to_replace_loses_neither_file(fails):
    def mv(self, path, target):  # As on SMB and DBFS.
        if target in self.store:
            raise FileExistsError(target)
        if fails and self.cat_file(path) == tsf.dumps(2):
            raise OSError(errno.EIO, "Broken")
        self.store[target] = self.store.pop(path)

    url, files = mounted(mv=mv)
    tsf.save(1, f"{url}a.tsf")
    if fails:
        with pytest.raises(OSError, match="Broken"):
            tsf.save(2, f"{url}a.tsf")
    else:
        tsf.save(2, f"{url}a.tsf")
        for step in 1, 2:  # The second start has to replace .lock.
            with tsf.Checkpoints(f"{url}run") as checkpoints:
                checkpoints.save(step, step)
        assert tsf.load(f"{url}run") == 2 and not files.glob("**/*replaced*")
    assert tsf.load(f"{url}a.tsf") == (1 if fails else 2)


@pytest.mark.parametrize("new_has_arrived", [False, True])
def test_a_kill_among_the_renames_of_a_save_leaves_a_file_to_load(new_has_arrived):
    moments = []

    def mv(self, path, target):
        if target in self.store:
            raise FileExistsError(target)
        self.store[target] = self.store.pop(path)
        moments.append(dict(self.store))

    url, files = mounted(mv=mv)
    tsf.save(1, path := f"{url}a.tsf")
    tsf.save(2, path)
    files.store.clear()
    files.store.update(moments[1 + new_has_arrived])
    if new_has_arrived:
        assert tsf.load(path) == 2
    else:
        with pytest.warns(match="has not finished"):
            assert tsf.load(path) == 1
    tsf.save(3, path)
    assert tsf.load(path) == 3 and not files.glob("**/*replaced*")
    files.rm_file("/a.tsf")
    with pytest.raises(FileNotFoundError):
        tsf.load(path)


def test_a_rename_that_deletes_its_target_first_is_never_given_one(monkeypatch):
    def mv(self, path, target):  # As pyarrow's on HDFS, with a failure in the middle.
        self.store.pop(target, None)
        if self.cat_file(path) == tsf.dumps(2):
            raise OSError(errno.EIO, "Broken")
        self.store[target] = self.store.pop(path)

    url, files = mounted(mv=mv)
    monkeypatch.setattr(filesystems, "_ARROW_HDFS", [files.protocol])
    tsf.save(1, f"{url}a.tsf")
    with pytest.raises(OSError, match="Broken"):
        tsf.save(2, f"{url}a.tsf")
    assert tsf.load(f"{url}a.tsf") == 1


@pytest.mark.parametrize("ends", [True, False])
def test_the_source_of_a_copy_stays_until_the_copy_has_ended(monkeypatch, ends):
    pending = []

    def cp_file(self, path, target):  # As in adlfs.
        self.pipe_file(target, b"")
        pending[:] = [(path, target), None, None]

    def info(self, path):
        if ends and pending and (copy := pending.pop()):
            MemoryFileSystem.cp_file(self, *copy)
        return MemoryFileSystem.info(self, path)

    url, files = mounted(cp_file=cp_file, info=info)
    if ends:
        tsf.save(1, kept := f"{url}a.tsf")
        assert list(files.store) == ["/a.tsf"]
    else:
        monkeypatch.setenv("TSF_RETRY_SECONDS", "0.1")
        with pytest.raises(OSError, match="not finished copying") as caught:
            tsf.save(1, f"{url}/a.tsf")
        kept = caught.value.__notes__[0].split()[-1].removesuffix(".")
    assert tsf.load(kept) == 1


@pytest.mark.parametrize(
    "attributes",
    [
        lambda status: {"code": status},  # gcsfs
        lambda status: {"status_code": status},  # Azure
        lambda status: {"response": SimpleNamespace(status_code=status)},  # requests and httpx
    ],
)
def test_each_librarys_status_is_understood(attributes):
    statuses = []

    def info(self, path):
        if statuses:
            raise type("HttpError", (Exception,), attributes(statuses.pop()))
        return MemoryFileSystem.info(self, path)

    url, _ = mounted(info=info)
    tsf.save(1, f"{url}a.tsf")
    statuses += [429, 503]
    assert tsf.load(f"{url}a.tsf") == 1
    statuses += [401]
    with pytest.raises(PermissionError, match="status 401"):
        tsf.load(f"{url}a.tsf")


def test_an_error_that_the_caller_is_handling_is_not_taken_for_the_cause():
    try:
        raise ConnectionResetError
    except ConnectionResetError:
        with pytest.raises(FileNotFoundError):
            tsf.load("memory://absent.tsf")


@pytest.mark.parametrize("suffix", ["safetensors", "tsf"])
@pytest.mark.parametrize("place", ["memory", "local", "web", "web without tags", "zip on the web"])
def test_a_file_that_is_replaced_while_it_is_open_raises(place, suffix, tmp_path):
    name, held = f"{uuid.uuid4().hex}.{suffix}", {}

    def publish(value):
        # The end stays the same, where the server has any other way to tell.
        last = value if place == "web without tags" else 0
        tree = {"a": np.full(50_000, value), "b": np.full(50_000, last)}
        held["data"] = data = (tsf.dumps if suffix == "tsf" else safetensors.numpy.save)(tree)
        if place == "zip on the web":
            with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
                archive.writestr(name, data)
            held["data"] = buffer.getvalue()
        if place in ("memory", "local"):
            fsspec.filesystem(place).pipe_file(f"{tmp_path}/new", data)
            fsspec.filesystem(place).mv(f"{tmp_path}/new", f"{tmp_path}/{name}")

    def application(request):
        response = Response(held["data"])
        if place != "web without tags":
            response.add_etag()
        return response.make_conditional(request, True, len(held["data"]))

    with serving(application) as host:
        url = f"http://{host}/{name}" if "web" in place else f"{place}://{tmp_path}/{name}"
        url = f"zip://{name}::{url}" if "zip" in place else url
        publish(1)
        with tsf.open(url) as file:
            assert set(file.load("a").tolist()) == {1}
            publish(2)
            with pytest.raises(OSError, match="replaced while it was being read"):
                file.load("a")
        assert set(tsf.load(url)["a"].tolist()) == {2}
