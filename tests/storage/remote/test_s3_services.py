"""What AWS and the other S3 services do by their own docs: TLS, credentials and their limits."""

import base64
import hashlib
import itertools

import numpy as np
import pytest
from werkzeug.wrappers import Response

import tensorstore_fmt as tsf
from tensorstore_fmt import storage
from tensorstore_fmt.checkpoints.run import RunDirectory
from tensorstore_fmt.storage import s3, s3_client
from tools.drills.s3_server import Server, certify, refusal

MIB = 1 << 20
DATA = np.random.default_rng(0).integers(256, size=MIB, dtype=np.uint8)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """In this file the server speaks TLS, as AWS does."""
    server = Server(certify(tmp_path_factory.mktemp("server")))
    yield server
    server.stop()


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(s3, "_FIRST_PART_BYTES", 600_000)
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 1)


def test_a_dropped_connection_fails_no_save_read_or_lease(bucket, server):
    dropped = set()

    def meddle(request, serve):
        if (key := (request.method, request.path, request.environ.get("HTTP_RANGE"))) in dropped:
            return None
        dropped.add(key)
        if request.method != "GET" or len((whole := serve()).data) < MIB // 2:
            request.drop()

        def half():
            yield whole.data[:1000]
            request.drop(b"\x17\x03\x03\x00\x20" + bytes(32))  # A record that cannot be decrypted.

        return Response(half(), whole.status, whole.headers)

    server.meddle = meddle
    with tsf.Checkpoints(bucket / "run") as checkpoints:
        checkpoints.save(1, large := np.tile(DATA, 7))
        assert np.array_equal(checkpoints.load(), large)
    assert {method for method, _, _ in dropped} == {"GET", "HEAD", "PUT", "DELETE"}


def test_a_certificate_that_is_not_trusted_is_final(server, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", certify(tmp_path)[0])
    with pytest.raises(OSError, match="certificate is not trusted") as caught:
        tsf.save(1, "s3://bucket/a.tsf")
    assert "attempts" not in str(caught.value) and not server.requests


@pytest.fixture
def no_keys(bucket, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


ROLE = """<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>
<AccessKeyId>ROLEKEY</AccessKeyId><SecretAccessKey>role</SecretAccessKey>
<SessionToken>role</SessionToken><Expiration>{}-01-01T00:00:00Z</Expiration>
</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"""


@pytest.mark.parametrize("failure", ["refused", "expired", "no token file"])
def test_a_failed_refresh_of_credentials_is_tried_again(
    bucket, server, no_keys, tmp_path, monkeypatch, failure
):
    token, judge, failures = tmp_path / "token", s3.judge, []
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/training")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(token))
    if failure != "no token file":
        token.write_text("identity")

    def mend(causes):
        failures.append(token.write_text("identity"))
        return judge(causes)

    def as_sts(request, serve):
        if request.path != "/":
            return None
        if failure == "refused" and not failures:
            return Response("<r><Error><Code>InvalidIdentityToken</Code></Error></r>", 400)
        return Response(ROLE.format(2999 if failures else 2000))

    monkeypatch.setattr(s3, "judge", mend)
    server.meddle = as_sts
    tsf.save(1, bucket / "a.tsf")
    assert len(failures) == 1 and "ROLEKEY" in server.requests[-1].environ["HTTP_AUTHORIZATION"]
    assert tsf.loads(bucket.get("a.tsf")) == 1


@pytest.mark.parametrize("first", ["GET", "HEAD"])
def test_an_expired_token_is_replaced_from_its_file(
    bucket, server, no_keys, tmp_path, monkeypatch, first
):
    def issue(key):
        lines = f"aws_access_key_id={key}", "aws_secret_access_key=x", "aws_session_token=x"
        (tmp_path / "credentials").write_text("\n".join(["[default]", *lines]))

    def refuse_old(request, serve):
        if "OLDKEY" in request.environ["HTTP_AUTHORIZATION"]:
            return refusal(400, "ExpiredToken")

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    issue("OLDKEY")
    tsf.save(1, bucket / "a.tsf")
    issue("NEWKEY")
    server.meddle = refuse_old
    if first == "HEAD":
        with storage.create(bucket / "b.tsf", exclusive=True) as output:
            output.write(b"new")
    assert tsf.load(bucket / "a.tsf") == 1


def test_missing_credentials_are_named(bucket, no_keys, monkeypatch):
    monkeypatch.setenv("TSF_RETRY_SECONDS", "0")
    with pytest.raises(PermissionError, match="Set AWS_PROFILE"):
        tsf.load(bucket / "a.tsf")


def test_other_servers_get_an_md5_and_none_of_the_newer_checksums(bucket, server, small_parts):
    digests = []

    def meddle(request, serve):
        names = [name for name in request.environ if "CHECKSUM" in name or "TRAILER" in name]
        if names or "aws-chunked" in request.environ.get("HTTP_CONTENT_ENCODING", ""):
            return refusal(400, "InvalidArgument", f"Unsupported header: {names}")
        digests.append(request.environ.get("HTTP_CONTENT_MD5"))

    server.meddle = meddle
    for tree in 1, DATA:
        tsf.save(tree, bucket / "a.tsf")
        assert np.array_equal(tsf.load(bucket / "a.tsf"), tree)
    bodies = tsf.dumps(1), tsf.dumps(DATA)[:600_000], tsf.dumps(DATA)[600_000:]
    expected = {base64.b64encode(hashlib.md5(body).digest()).decode() for body in bodies}
    assert set(digests) == {None, *expected}


def test_amazon_keeps_its_own_checksums(server, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")  # The client is only made, and sends nothing.
    assert (
        s3_client._new_client("", "").meta.config.request_checksum_calculation == "when_supported"
    )


@pytest.mark.parametrize("writer", ["save", "of unknown size, on R2"])
def test_parts_are_made_for_the_files_size(bucket, server, monkeypatch, writer):
    sizes = set()
    monkeypatch.setattr(s3, "part_bytes", lambda number, size=0: sizes.add(size) or 8 * MIB)
    if writer == "save":
        tsf.save(DATA, bucket / "a.tsf")
    else:
        monkeypatch.setattr(s3, "_R2", "127.0.0.1")
        with storage.create(bucket / "a") as output:
            output.write(b"data")
    assert sizes == {MIB if writer == "save" else 500 << 30}


@pytest.mark.parametrize("conflicts", [1, 3])
def test_a_conflict_at_the_commit_leads_to_a_new_upload(bucket, server, small_parts, conflicts):
    doomed = set()

    def meddle(request, serve):
        if request.completes and len(doomed) < conflicts:
            doomed.add(request.query)
        if request.completes and request.query in doomed:
            return refusal(409, "ConditionalRequestConflict")

    server.meddle = meddle
    with tsf.Checkpoints(bucket / "run") as checkpoints:
        if conflicts == 3:
            with pytest.raises(OSError, match="ConditionalRequestConflict"):
                checkpoints.save(1, DATA)
        checkpoints.save(1, DATA, background=True)
    assert np.array_equal(tsf.load(bucket / "run"), DATA) and bucket.uploads() == []
    assert sum(request.completes for request in server.requests) == conflicts + 1


def test_pack_still_has_its_source_for_a_new_upload(bucket, server, small_parts, path):
    turns = itertools.count()
    tsf.save(DATA, path)
    server.meddle = lambda request, serve: (
        refusal(409, "ConditionalRequestConflict")
        if request.completes and not next(turns)
        else None
    )
    tsf.pack(path, bucket / "a.tsf")
    assert bucket.get("a.tsf") == path.read_bytes()


def test_a_rewind_is_uploaded_anew_after_a_conflict(bucket, server, small_parts):
    with tsf.Checkpoints(bucket / "run") as checkpoints:
        checkpoints.save(1, {"data": DATA})
        checkpoints.save(2, {"data": DATA[::-1]})
    turns = itertools.count()
    server.meddle = lambda request, serve: (
        refusal(409, "ConditionalRequestConflict")
        if request.completes and not next(turns)
        else None
    )
    with RunDirectory(bucket / "run") as run:
        assert run.rewind_for_good(1) == [2]
    assert np.array_equal(tsf.load(bucket / "run")["data"], DATA) and next(turns) == 2


def test_a_replaced_object_is_noticed_on_a_server_that_ignores_the_condition(bucket, server):
    def meddle(request, serve):
        request.environ.pop("HTTP_IF_MATCH", None)

    server.meddle = meddle
    tsf.save(DATA, bucket / "a.tsf")
    with tsf.open(bucket / "a.tsf") as file:
        tsf.save(DATA[::-1], bucket / "a.tsf")
        with pytest.raises(OSError, match="replaced while it was being read"):
            file.load()
