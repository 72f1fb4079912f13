"""Single files on S3: what is sent and fetched, and what is left when the server fails."""

import itertools
import threading
import traceback
import tracemalloc
from pathlib import Path
from urllib.parse import quote

import fsspec
import numpy as np
import pytest
from s3fs import S3FileSystem

import tensorstore_fmt as tsf
from tensorstore_fmt import storage
from tensorstore_fmt.storage import s3, urls
from tools.drills.s3_server import SECRET, refusal

MIB = 1 << 20


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(256, size=size, dtype=np.uint8)


@pytest.mark.parametrize("size", [0, 100_000, 17 * MIB])
def test_an_object_has_the_bytes_of_a_local_file(bucket, size, monkeypatch):
    monkeypatch.setattr(s3, "_IN_FLIGHT_BYTES", 1)  # So that a buffer is used again.
    tree = {"w": noise(size), "step": 3}
    tsf.save(tree, url := bucket / "a dir/é+%20#.tsf")
    assert bucket.get("a dir/é+%20#.tsf") == tsf.dumps(tree)
    assert tsf.dumps(tsf.load(url)) == tsf.dumps(tree)
    assert bucket.uploads() == []


def test_parts_stay_within_the_limits_of_s3_up_to_its_largest_object():
    sizes = [s3.part_bytes(number) for number in range(1, 10_001)]
    assert min(sizes) >= 5 * MIB and max(sizes) <= 5 << 30 and sum(sizes) >= 5 << 40


@pytest.mark.parametrize("size", [1, 39 << 30, 80 << 30, 1 << 40, 5 << 40])
def test_the_parts_of_a_file_of_known_size_are_equal_as_r2_demands(size):
    (part,) = {s3.part_bytes(number, size) for number in range(1, 10_001)}
    assert 5 * MIB <= part <= 5 << 30 and part * 10_000 > 1.2 * size


def test_an_upload_holds_a_few_parts_however_large_the_file():
    lengths = {}

    def call(method, Body=None, PartNumber=0, **arguments):
        lengths[PartNumber] = Body and Body.getbuffer().nbytes
        return {"UploadId": "id", "ETag": "tag"}

    block, upload = bytes(MIB), s3.Upload("s3://b/k", call, exclusive=False)
    tracemalloc.start()
    try:
        for _ in range(400):
            upload.write(block)
        upload.commit()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [lengths[number] for number in range(1, 51)] == [8 * MIB] * 50 and len(lengths) == 51
    assert peak < 48 * MIB


def test_parts_go_up_and_ranges_come_down_side_by_side(bucket, server):
    def meet(is_wanted):
        both, turns = threading.Barrier(2, timeout=60), itertools.count()

        def meddle(request, serve):
            if is_wanted(request) and next(turns) < 2:
                both.wait()

        server.meddle = meddle
        return lambda: next(turns) >= 2 and not both.broken

    met = meet(lambda request: request.is_part)
    tsf.save(noise(9 * MIB), bucket / "a.tsf")
    assert met()
    with tsf.open(bucket / "a.tsf") as file:
        met = meet(lambda request: request.method == "GET")
        assert np.array_equal(file.load(), noise(9 * MIB))
    assert met()


def test_opening_fetches_the_header_and_the_tail_and_a_slice_its_chunk(bucket, server):
    bucket.put("a.tsf", tsf.dumps({"w": noise(6 * MIB)}))
    server.requests.clear()
    with tsf.open(bucket / "a.tsf") as file:
        assert [request.sent for request in server.requests] == [65536, 512]
        assert np.array_equal(file.slice("w")[MIB : MIB + 9], noise(6 * MIB)[MIB : MIB + 9])
    assert [request.sent for request in server.requests[2:]] == [MIB]


@pytest.mark.parametrize("failing", ["part", "completion", "source"])
def test_a_failed_upload_leaves_the_old_object_and_no_parts(bucket, server, monkeypatch, failing):
    monkeypatch.setenv("TSF_RETRY_SECONDS", "0.2")
    tsf.save("old", url := bucket / "a.tsf")

    def meddle(request, serve):
        if {"part": "partNumber=2" in request.query, "completion": request.completes}.get(failing):
            request.environ["wsgi.input"].read(int(request.environ["CONTENT_LENGTH"]))
            return refusal(500, "InternalError")

    server.meddle = meddle
    failure = pytest.raises(OSError, match=r"InternalError.*gave up after|stop")
    with failure, storage.create(url) as output:
        output.write(bytes(9 * MIB))
        if failing == "source":
            raise OSError("stop")
    assert tsf.load(url) == "old" and bucket.uploads() == []


def test_every_request_is_tried_again_also_when_only_its_answer_was_lost(bucket, server):
    seen, faults = set(), itertools.cycle([(503, "SlowDown"), (500, "InternalError")])

    def meddle(request, serve):
        key = request.method, request.path, request.query, request.environ.get("HTTP_RANGE")
        if key not in seen:
            seen.add(key)
            response = serve()
            if request.method == "GET" and len(response.data) > MIB:
                response.automatically_set_content_length = False
                response.data = response.data[:1000]
                return response
            return refusal(*next(faults))

    server.meddle = meddle
    for size in (10, 9 * MIB):
        with storage.create(bucket / f"{size}.tsf", exclusive=True) as output:
            output.write(tsf.dumps(noise(size)))
        assert np.array_equal(tsf.load(bucket / f"{size}.tsf"), noise(size))


@pytest.mark.parametrize("answer", [(403, "AccessDenied"), (501, "NotImplemented")])
def test_a_save_needs_no_listing(bucket, server, answer):
    server.meddle = lambda request, serve: refusal(*answer) if request.method == "GET" else None
    tsf.save({"step": 3}, bucket / "a.tsf")
    server.meddle = lambda request, serve: None
    assert tsf.load(bucket / "a.tsf") == {"step": 3}


def test_a_refusal_is_not_tried_again(bucket, server):
    server.meddle = lambda request, serve: refusal(403, "AccessDenied")
    with pytest.raises(PermissionError, match=r"AccessDenied.*a\.tsf"):
        tsf.load(bucket / "a.tsf")
    assert len(server.requests) == 1


@pytest.mark.parametrize("size", [10, 9 * MIB])
def test_an_exclusive_write_loses_a_race_and_says_so(bucket, size):
    with pytest.raises(FileExistsError), storage.create(bucket / "a", exclusive=True) as output:
        output.write(bytes(size))
        bucket.put("a", b"first")
    assert bucket.get("a") == b"first" and bucket.uploads() == []


def test_a_server_without_conditional_writes_will_do(bucket, server):
    def meddle(request, serve):
        if "HTTP_IF_NONE_MATCH" in request.environ:
            return refusal(501, "NotImplemented")

    server.meddle = meddle
    with storage.create(bucket / "a", exclusive=True) as output:
        output.write(b"first")
    with pytest.raises(FileExistsError), storage.create(bucket / "a", exclusive=True):
        pass
    assert bucket.get("a") == b"first"


def test_nothing_is_served_from_a_cache_and_a_replaced_object_is_not_taken_for_damage(bucket):
    tsf.save(noise(MIB), url := bucket / "a.tsf")
    with tsf.open(url) as file:
        bucket.put("a.tsf", tsf.dumps(noise(MIB, seed=1)))
        with pytest.raises(OSError, match="replaced while it was being read"):
            file.load()
    assert np.array_equal(tsf.load(url), noise(MIB, seed=1))


def test_what_is_not_a_checkpoint_is_named(bucket, monkeypatch):
    bucket.put("dir/empty", b"")
    tsf.save(noise(10), bucket / "a.tsf")
    for url, kind, message in [
        (bucket / "absent", FileNotFoundError, "NoSuchKey"),
        ("s3://no-such-bucket/a", FileNotFoundError, "NoSuchBucket"),
        (bucket / "dir", FileNotFoundError, "Holds no checkpoint"),
        (bucket / "dir/empty", tsf.CorruptFile, "empty"),
        (bucket / "a.tsf?region=x", ValueError, "AWS_ENDPOINT_URL"),
        ("nosuch://a", ValueError, "knows no protocol 'nosuch'"),
    ]:
        with pytest.raises(kind, match=message):
            tsf.load(url)
    with pytest.raises(tsf.UnsupportedValue, match="without mmap=True"):
        tsf.load(bucket / "a.tsf", mmap=True)
    monkeypatch.setenv("TSF_RETRY_SECONDS", "soon")
    with pytest.raises(ValueError, match="TSF_RETRY_SECONDS must be a number"):
        tsf.load(bucket / "a.tsf")


@pytest.mark.parametrize("secret", ["hidden/pass+word", quote("hidden/pass@word", safe="")])
def test_credentials_reach_the_server_and_no_message_or_file(bucket, server, secret):
    url = (bucket / "run").replace("://", f"://HIDDENKEY:{secret}@")
    said = []

    def fails(function, *arguments):
        with pytest.raises((tsf.Error, OSError, ValueError)) as caught:
            function(*arguments)
        said.extend([*traceback.format_exception(caught.value), repr(caught.value)])

    with tsf.Checkpoints(url, incremental=True) as checkpoints:
        checkpoints.save(1, {"w": noise(1000)})
        path = checkpoints.path()
        assert tsf.load(path)["w"].shape == (1000,)
        assert all("=HIDDENKEY/" in r.environ["HTTP_AUTHORIZATION"] for r in server.requests)
        said += [path, checkpoints.read(lambda file: file.path)]
        fails(tsf.Checkpoints, url)
        fails(checkpoints.rewind, f"{url}/other.tsf")
        fails(checkpoints.load, 7)
        fails(tsf.verify, url)
        fails(tsf.load, f"{url}?token={secret}")
        echo = f"HIDDENKEY {secret} {SECRET} http://127.0.0.1/?X-Amz-Signature=hidden"
        server.meddle = lambda request, serve: refusal(403, "SignatureDoesNotMatch", echo)
        checkpoints.save(2, {}, background=True)
        fails(checkpoints.wait)
        server.meddle = None
    said += [bucket.get(key).decode("latin-1") for key in bucket.keys()]  # noqa: SIM118
    text = "".join(said)
    assert "SignatureDoesNotMatch" in text and "hidden" not in text.lower() and SECRET not in text


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://user:p@ss@host:22/a", "sftp://host:22/a"),
        ("s3://key:12/34@bucket/a", "s3://bucket/a"),
        ("https://token@host/a?signature=x", "https://host/a"),
        ("https://host:8000/models@main/a", "https://host:8000/models@main/a"),
        ("s3://bucket/me@home/a::b", "s3://bucket/me@home/a::b"),
        ("s3://bucket/12:00/me@home", "s3://bucket/12:00/me@home"),
        ("abfs://container@account/a?sig=x", "abfs://container@account/a"),
        ("zip://a.tsf::ftp://user:pass@host/b.zip", "zip://a.tsf::ftp://host/b.zip"),
        ("simplecache::https://u:p@host/a", "simplecache::https://host/a"),
        ("s3a://key:12/34@bucket/a", "s3a://bucket/a"),
        ("sftp://user:two words@host/a", "sftp://host/a"),
        ("zip://a::https://host/Ann's file.zip?sig=x'y", "zip://a::https://host/Ann's file.zip"),
        ("zip://a::https://host/b?as=attachment; name=b&sig=x", "zip://a::https://host/b"),
    ],
)
def test_a_url_is_shown_whole_but_for_its_credentials(url, shown):
    found = urls.parse(url)
    assert found.public(found.path) == shown
    assert found.before + found.private(found.path) + found.after == url
    if not url.startswith("abfs"):  # In a text, a container cannot be told from a login.
        said = storage.without_credentials(f"Is '{url}' there? See {url} again.")
        assert said == f"Is '{shown}' there? See {shown} again."


@pytest.mark.parametrize(
    "url",
    [
        "zip://a.tsf::s3://HIDDENKEY:hidden/secret@bucket/all.zip",
        "simplecache::s3://HIDDENKEY:hidden/secret@bucket/a.tsf",
        "memory://user:hidden@run/a.tsf",
        "memory://run/a.tsf?sig=hidden",
        Path("s3://HIDDENKEY:hidden/secret@bucket/a.tsf"),
    ],
)
def test_a_credential_that_cannot_be_used_is_neither_shown_nor_made_a_name(
    url, server, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    for use in tsf.load, tsf.Checkpoints, lambda url: tsf.save(1, url):
        with pytest.raises((OSError, ValueError)) as caught:
            use(url)
        assert "hidden" not in "".join(traceback.format_exception(caught.value)).lower()
    memory = fsspec.filesystem("memory")
    assert "hidden" not in str([*memory.store, *memory.pseudo_dirs, *tmp_path.iterdir()])


def test_the_login_of_a_base_is_not_stored(bucket):
    root = (bucket / "").replace("://", "://HIDDENKEY:hidden/secret@")
    tree = {"w": noise(400_000).view(np.float32)}
    tsf.save(tree, f"{root}base.tsf")
    tsf.save(tree, f"{root}next.tsf", base=f"{root}base.tsf")
    stored = bucket.get("next.tsf")
    assert b"base.tsf" in stored and b"hidden" not in stored.lower()


def test_fsspecs_settings_for_s3_apply(bucket, server, monkeypatch):
    endpoint = server.environment["AWS_ENDPOINT_URL"]
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"{endpoint}/not-this-one")
    variables = {
        "FSSPEC_S3_ENDPOINT_URL": endpoint,
        "FSSPEC_S3_KEY": "OTHERKEY",
        "FSSPEC_S3_SECRET": "other-secret",
        "FSSPEC_S3_ANON": "false",
        "FSSPEC_S3": '{"requester_pays": true, "s3_additional_kwargs": {"ACL": "public-read"}}',
    }
    fsspec.config.set_conf_env(settings := {}, variables)
    monkeypatch.setitem(fsspec.config.conf, "s3", settings["s3"])
    tsf.save(1, bucket / "a.tsf")
    assert tsf.load(bucket / "a.tsf") == 1
    sent = {request.method: request.environ for request in server.requests}
    assert all("OTHERKEY" in headers["HTTP_AUTHORIZATION"] for headers in sent.values())
    assert sent["GET"]["HTTP_X_AMZ_REQUEST_PAYER"] == "requester"
    assert sent["PUT"]["HTTP_X_AMZ_ACL"] == "public-read" and "HTTP_X_AMZ_ACL" not in sent["GET"]
    settings["s3"]["anon"] = "true"
    assert tsf.load(bucket / "a.tsf") == 1
    assert "HTTP_AUTHORIZATION" not in server.requests[-1].environ


def test_an_object_too_large_for_one_copy_is_renamed_in_parts(bucket, server, monkeypatch):
    monkeypatch.setattr(s3, "_LARGEST_PART_BYTES", 5 << 20)
    bucket.put("a", data := np.random.default_rng(0).bytes(11 << 20))
    store, path = storage.locate(bucket / "a")
    store.rename(path, f"{path}.damaged")
    assert sum(request.is_part for request in server.requests) == 3
    assert bucket.keys() == ["a.damaged"] and bucket.get("a.damaged") == data


@pytest.mark.parametrize(
    "place",
    [
        "bucket",
        "arn:aws:s3:us-west-2:123456789012:accesspoint/point",
        "arn:aws:s3-outposts:us-west-2:123456789012:outpost/op-1/accesspoint/point",
        "arn:aws:s3-object-lambda:us-west-2:123456789012:accesspoint:point",
    ],
)
def test_a_url_is_split_as_s3fs_splits_it(place):
    url = f"s3://{place}/runs/bucket/a.tsf"
    assert tuple(s3._split(url).values()) == S3FileSystem(anon=True).split_path(url)[:2]
