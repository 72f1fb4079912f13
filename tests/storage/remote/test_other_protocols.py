"""File systems other than S3, through fsspec's common interface."""

import threading
import traceback
import uuid
import zipfile

import fsspec
import numpy as np
import pytest
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

import tensorstore_fmt as tsf
from tensorstore_fmt import storage

TREE = {"w": np.arange(100_000)}


@pytest.fixture(params=["memory", "local"])
def url(request, tmp_path):
    return f"memory://{uuid.uuid4().hex}" if request.param == "memory" else f"local://{tmp_path}"


def test_a_directory_has_retention_fall_back_and_clean_up(url):
    files, root = fsspec.url_to_fs(f"{url}/run")
    with tsf.Checkpoints(f"{url}/run", keep_last=2, incremental=True) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step, {**TREE, "step": step})
    files.pipe(f"{root}/00000003-step-3.tsf", b"damaged")
    files.pipe(f"{root}/.00000004-step-4.tsf.{'0' * 16}.tsf-partial", b"left over")
    with tsf.Checkpoints(f"{url}/run") as checkpoints, pytest.warns(match="Using step 2"):
        assert tsf.dumps(checkpoints.load()) == tsf.dumps({**TREE, "step": 2})
    names = sorted(name.rpartition("/")[2] for name in files.ls(root, detail=False))
    assert names == [".lock", "00000002-step-2.tsf", "00000003-step-3.tsf.damaged", "data"]


def test_a_failed_write_leaves_the_old_file_alone(url):
    tsf.save(TREE, f"{url}/a.tsf")
    with pytest.raises(KeyboardInterrupt), storage.create(f"{url}/a.tsf") as output:
        output.write(b"half")
        raise KeyboardInterrupt
    with pytest.raises(FileExistsError), storage.create(f"{url}/a.tsf", exclusive=True):
        pass
    files, root = fsspec.url_to_fs(url)
    assert [files.cat(name) for name in files.ls(root, detail=False)] == [tsf.dumps(TREE)]


def test_a_chained_url_reads_from_inside_an_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("in/a.tsf", tsf.dumps(TREE))
    assert tsf.dumps(tsf.load(f"zip://in/a.tsf::file://{tmp_path}/all.zip")) == tsf.dumps(TREE)
    with pytest.raises(ValueError, match="goes through a cache"):
        tsf.Checkpoints("simplecache::memory://cached")


@Request.application
def signed_files(request):
    if request.args.get("signature") != "hidden-and-right":
        return Response(status=403)
    data = tsf.dumps(TREE)
    if request.path == "/no-ranges.tsf":
        return Response(data)
    return Response(data).make_conditional(request, accept_ranges=True, complete_length=len(data))


def test_a_signed_web_address_is_read_by_ranges_and_its_signature_is_never_shown():
    server = make_server("127.0.0.1", 0, signed_files, threaded=True)
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    site, right = f"http://127.0.0.1:{server.server_port}", "?signature=hidden-and-right"
    wrong = right.replace("right", "wrong")
    try:
        with tsf.open(f"{site}/a.tsf{right}") as file:
            assert file.path == f"{site}/a.tsf" and tsf.dumps(file.load()) == tsf.dumps(TREE)
        with pytest.raises(PermissionError, match="status 403") as caught:
            tsf.load(f"{site}/a.tsf{wrong}")
        assert "hidden" not in "".join(traceback.format_exception(caught.value))
        with pytest.raises(OSError, match="cannot send a part"):
            tsf.load(f"{site}/no-ranges.tsf{right}")
        with pytest.raises(OSError, match="read, but not written"):
            tsf.save(TREE, f"{site}/a.tsf")
    finally:
        server.shutdown()
        thread.join()


@pytest.mark.parametrize("name", ["lr[0.1]/a.tsf", "a*.tsf"])
def test_a_name_is_not_taken_for_a_pattern(url, name):
    files, root = fsspec.url_to_fs(url)
    files.makedirs(f"{root}/lr[0.1]")
    tsf.save(1, f"{url}/a1.tsf")
    for value in (2, 3):
        tsf.save(value, f"{url}/{name}")
    assert (tsf.load(f"{url}/{name}"), tsf.load(f"{url}/a1.tsf")) == (3, 1)
    assert len(files.find(root)) == 2
