"""S3 and the servers that speak its protocol, through botocore. Nothing is cached."""

import base64
import errno
import hashlib
import io
import os
import re
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any
from urllib.parse import urlsplit

import botocore.session
import fsspec
from botocore import exceptions as boto
from botocore.config import Config

from ..errors import warn
from ..runtime.threads import Worker
from .protocols import OutputStream
from .remote import OWN_NAMES, Found, RemoteStore, replaced
from .retries import Causes, Fault, Retries, UploadLost
from .urls import Address

MAX_PARTS = 10_000
_FIRST_PART_BYTES = 8 << 20
_LARGEST_PART_BYTES = 5 << 30
_IN_FLIGHT_BYTES = 32 << 20
_MARK = "tsf-upload"
_CONFLICT = "ConditionalRequestConflict"
# An access point's name stands in the bucket's place, and has slashes of its own.
_BUCKET_AND_KEY = re.compile(
    r"s3a?://(arn:[^/]*?(?:outpost[/:][^/:]+[/:])?(?:accesspoint|bucket)[/:][^/]+|[^/]*)/?(.*)",
    re.DOTALL,
)
_AMAZON = (".amazonaws.com", ".amazonaws.com.cn", ".api.aws")
_R2, _ASSUMED_ON_R2 = ".r2.cloudflarestorage.com", 500 << 30
# S3 sends these with a status of 200, 400, 403 or 409, which would otherwise be final.
_PASSING_CODES = frozenset(
    {"BadDigest", _CONFLICT, "IncompleteBody", "InternalError"}
    | {"OperationAborted", "RequestTimeout", "RequestTimeTooSkewed", "ServiceUnavailable"}
    | {"SlowDown", "XAmzContentSHA256Mismatch"}
)
# The answer to a HEAD has no body, so its only code is its status.
_EXPIRED_CODES = ("ExpiredToken", "TokenRefreshRequired", "400")
_NETWORK_ERRORS = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError)
_CONFIG = {"max_pool_connections": 32, "connect_timeout": 5, "read_timeout": 15}


class S3Store(RemoteStore):
    """The store for s3:// URLs. It takes the settings that fsspec has for s3fs."""

    requests = _CONFIG["max_pool_connections"]

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        key, secret = address.user_and_password
        if address.query or bool(key) != bool(secret):
            raise ValueError(
                f"{address.path} is given with a query or half a login. Write s3://bucket/key, "
                "and set AWS_ENDPOINT_URL, AWS_PROFILE and the like in the environment."
            )
        given = fsspec.config.conf.get("s3", {})
        self._defaults = dict(given.get("s3_additional_kwargs") or {})
        if _is_set(given.get("requester_pays")):
            self._defaults["RequestPayer"] = "requester"
        secrets = [given.get(name) for name in ("key", "secret", "token", "username", "password")]

        def scrub(text: str) -> str:
            return address.scrub(text, *secrets)

        connect = partial(_connect, key, secret, _settings())
        self._connection = Retries(_judge, scrub)(address.path, connect)
        self._retry = Retries(_judge, scrub, self._connection.has_answered)

    def find(self, path: str, tail: int) -> Found:
        try:
            answer, data = self._get(path, Range=f"bytes=-{tail}")
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise
            # An empty object has no last bytes, and some servers refuse a tail longer than it is.
            answer, data = self._get(path)
        total = answer.get("ContentRange", "").rpartition("/")[2]
        return Found(int(total) if total.isdecimal() else len(data), answer.get("ETag"), data)

    def read(self, path: str, version: str | None, offset: int, out: memoryview) -> None:
        request = {"Range": f"bytes={offset}-{offset + len(out) - 1}"}
        request |= {"IfMatch": version} if version else {}

        def fetch() -> None:
            answer = self._send("get_object", **_split(path), **request)
            with closing(answer["Body"]) as body:
                if version and answer.get("ETag", version) != version:
                    raise replaced(path)  # This server ignores the condition.
                if answer["ContentLength"] != len(out):
                    raise OSError(errno.EIO, "The server did not send the range that was asked for")
                filled = 0
                while piece := body.read(1 << 20):  # It raises if the answer is cut short.
                    out[filled : filled + len(piece)] = piece
                    filled += len(piece)

        try:
            self._retry(path, fetch)
        except OSError as error:
            raise (replaced(path) if error.errno == errno.ESTALE else error) from None

    @contextmanager
    def upload(
        self, path: str, exclusive: bool, replacing: str | None = None, size: int = 0
    ) -> Iterator[OutputStream]:
        if not _split(path)["Key"]:
            raise IsADirectoryError(errno.EISDIR, "Is a bucket. Name a file in it", path)
        if not size and _host(self._connection.client).endswith(_R2):
            size = _ASSUMED_ON_R2  # Parts cannot grow there.
        upload = Upload(path, partial(self._call, path), exclusive, replacing, size)
        try:
            yield upload
            upload.commit()
        except BaseException:
            upload.abort()
            raise

    def put(self, path: str, content: Callable[[], bytes]) -> None:
        self._retry(path, lambda: self._send("put_object", **_split(path), Body=content()))

    def is_directory(self, path: str) -> bool:
        try:
            page = self._list(path, "list_objects_v2", MaxKeys=1)
        except (FileNotFoundError, PermissionError):
            return False  # One may be allowed to read an object and not to list.
        return bool(page.get("Contents")) or not _split(path)["Key"]

    def names(self, directory: str) -> list[str]:
        names, start = [], len(_prefix(directory))
        more: dict[str, str] = {}
        while True:
            page = self._list(directory, "list_objects_v2", Delimiter="/", **more)
            names += [item["Key"][start:] for item in page.get("Contents", ())]
            names += [item["Prefix"][start:-1] for item in page.get("CommonPrefixes", ())]
            if not page.get("IsTruncated"):
                return list(dict.fromkeys(filter(None, names)))
            more = {"ContinuationToken": page["NextContinuationToken"]}

    def make_directory(self, directory: str) -> None:
        """A prefix needs no making, and a bucket is not ours to make."""

    def delete(self, path: str) -> None:
        self._call(path, "delete_object")

    def move(self, path: str, target: str) -> None:
        size, source = self._call(path, "head_object")["ContentLength"], _split(path)
        if size <= _LARGEST_PART_BYTES:
            self._call(target, "copy_object", CopySource=source)
        else:
            upload_id = self._call(target, "create_multipart_upload")["UploadId"]
            call, parts = partial(self._call, target, UploadId=upload_id), []
            for number, start in enumerate(range(0, size, _LARGEST_PART_BYTES), 1):
                span = f"bytes={start}-{min(start + _LARGEST_PART_BYTES, size) - 1}"
                answer = call(
                    "upload_part_copy", PartNumber=number, CopySource=source, CopySourceRange=span
                )
                parts.append({"PartNumber": number, "ETag": answer["CopyPartResult"]["ETag"]})
            try:
                call("complete_multipart_upload", MultipartUpload={"Parts": parts})
            except FileNotFoundError:  # The answer to a first attempt may have been lost.
                if self._call(target, "head_object")["ContentLength"] != size:
                    raise
        self.delete(path)

    def clean(self, directory: str) -> None:
        start = len(_prefix(directory))
        more: dict[str, str] = {}
        try:
            while True:
                page = self._list(directory, "list_multipart_uploads", **more)
                if uploads := page.get("Uploads", ()):
                    self._check_ownership()  # Otherwise they might be a later owner's.
                for upload in uploads:
                    if re.fullmatch(OWN_NAMES, name := upload["Key"][start:]):
                        with suppress(FileNotFoundError):
                            path = f"{directory}/{name}"
                            self._call(path, "abort_multipart_upload", UploadId=upload["UploadId"])
                if not page.get("IsTruncated"):
                    return
                more = {name: page[f"Next{name}"] for name in ("KeyMarker", "UploadIdMarker")}
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.ENOSYS):
                raise
            warn(
                f"Unfinished uploads to {directory} cannot be removed: {error.strerror}. Give the "
                "bucket a lifecycle rule that aborts them, or they keep their space."
            )

    def _send(self, method: str, **arguments: Any) -> Any:
        """One attempt, with those of the user's default arguments that this operation takes."""
        meta = (client := self._connection.client).meta
        operation = meta.service_model.operation_model(meta.method_to_api_mapping[method])
        defaults = {k: v for k, v in self._defaults.items() if k in operation.input_shape.members}
        if isinstance(body := arguments.get("Body"), io.BytesIO):
            body.seek(0)
        if body is not None and not _host(client).endswith(_AMAZON):
            arguments["ContentMD5"] = _md5(body)
        try:
            return getattr(client, method)(**defaults | arguments)
        except (boto.ClientError, boto.NoCredentialsError) as error:
            if isinstance(error, boto.NoCredentialsError) or _code(error) in _EXPIRED_CODES:
                self._connection.renew()
            raise

    def _call(self, path: str, method: str, *, once: bool = False, **arguments: Any) -> Any:
        request = partial(self._send, method, **_split(path), **arguments)
        return self._retry(path, request, once=once)

    def _list(self, directory: str, method: str, **arguments: Any) -> Any:
        where = {"Bucket": _split(directory)["Bucket"], "Prefix": _prefix(directory)}
        return self._retry(directory, partial(self._send, method, **where, **arguments))

    def _get(self, path: str, **arguments: str) -> tuple[Any, bytes]:
        if not _split(path)["Key"]:
            raise IsADirectoryError(errno.EISDIR, "Is a bucket", path)

        def fetch() -> tuple[Any, bytes]:
            answer = self._send("get_object", **_split(path), **arguments)
            with closing(answer["Body"]) as body:
                return answer, body.read()

        return self._retry(path, fetch)


def _split(path: str) -> dict[str, str]:
    return dict(zip(("Bucket", "Key"), _BUCKET_AND_KEY.findall(path)[0], strict=True))


def _prefix(directory: str) -> str:
    key = _split(directory)["Key"]
    return f"{key}/" if key else ""


def _is_set(flag: object) -> bool:
    """fsspec gives a setting from the environment as its text."""
    return str(flag).lower() not in ("none", "false", "0", "no", "")


def _settings() -> str:
    """All that a client is made from, apart from files and a URL's login."""
    environment = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return repr((os.getpid(), environment, fsspec.config.conf.get("s3", {})))


class _Connection:
    """The client for one process and set of settings, and whether its server has answered."""

    def __init__(self, key: str, secret: str, settings: str) -> None:
        self._login, self._settings = (key, secret), settings
        self.client, self.has_answered = _new_client(key, secret), threading.Event()

    def renew(self) -> None:
        """Look for credentials again. botocore reads their file only once, and keeps a "none"."""
        if _settings() == self._settings:  # Others might lead to another server.
            self.client = _new_client(*self._login)


_connect = lru_cache(maxsize=16)(_Connection)


def _new_client(key: str, secret: str) -> Any:
    given = fsspec.config.conf.get("s3", {})
    arguments = {
        "endpoint_url": given.get("endpoint_url"),
        "use_ssl": _is_set(given.get("use_ssl", True)),
        "aws_access_key_id": given.get("key") or given.get("username"),
        "aws_secret_access_key": given.get("secret") or given.get("password"),
        "aws_session_token": given.get("token"),
        **(given.get("client_kwargs") or {}),
        **({"aws_access_key_id": key, "aws_secret_access_key": secret} if key else {}),
    }
    # Retries in two layers would multiply, and botocore's cannot resume a lost response.
    config = {**_CONFIG, **(given.get("config_kwargs") or {}), "retries": {"total_max_attempts": 1}}
    for name in ("connector_args", "http_session_cls"):  # These are for s3fs's own HTTP client.
        config.pop(name, None)
    if _is_set(given.get("anon")):
        config["signature_version"] = botocore.UNSIGNED
    session = botocore.session.Session(profile=given.get("profile"))
    client = session.create_client("s3", config=Config(**config), **arguments)
    if not _host(client).endswith(_AMAZON):
        # GCS, B2 and older MinIO refuse botocore's CRC32 headers. All servers take Content-MD5.
        client.meta.config.request_checksum_calculation = "when_required"
        client.meta.config.response_checksum_validation = "when_required"
    return client


def _host(client: Any) -> str:
    return urlsplit(client.meta.endpoint_url).hostname or ""


def _md5(body: bytes | io.BytesIO) -> str:
    data = body.getbuffer() if isinstance(body, io.BytesIO) else body
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code") or "")


def _judge(causes: Causes) -> Fault:
    error = causes[0]
    if isinstance(error, boto.NoCredentialsError | boto.PartialCredentialsError):
        advice = "Set AWS_PROFILE or AWS_ACCESS_KEY_ID, or FSSPEC_S3_ANON=true for a public bucket"
        # "None" is also what botocore makes of a metadata service that is slow to answer.
        return Fault(errno.EACCES, f"{error}. {advice}", isinstance(error, boto.NoCredentialsError))
    if _is_from_credentials(error) and not isinstance(error, boto.SSLError | boto.ProfileNotFound):
        return Fault(errno.EACCES, f"Credentials could not be got: {error}", passing=True)
    if isinstance(error, boto.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code, message = _code(error) or status, error.response.get("Error", {}).get("Message")
        status = 501 if code == "NotImplemented" else status
        fault = Fault.of_status(status, f"{message or 'Failed'} ({code})")
        if (code, error.operation_name) == (_CONFLICT, "CompleteMultipartUpload"):
            return replace(fault, code=errno.EBUSY)  # Only a new upload can succeed.
        return replace(fault, passing=fault.passing or code in {*_PASSING_CODES, *_EXPIRED_CODES})
    if isinstance(error, _NETWORK_ERRORS) and not isinstance(error, boto.SSLError):
        return Fault(errno.EIO, str(error) or type(error).__name__, passing=True)
    return Fault.of(causes)


def _is_from_credentials(error: BaseException) -> bool:
    """No class tells: a lost token file is a FileNotFoundError, and STS gives a ClientError."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == "botocore.credentials" for frame, _ in frames)


def part_bytes(number: int, size: int = 0) -> int:
    """The size of a part, counted from 1. S3 takes 10,000 parts of 5 MiB to 5 GiB.

    R2 wants them equal, so they are made for the file's `size` and a quarter more. Only if that
    is unknown do they grow: after 39 GiB they double every 500.
    """
    doublings = 0 if size else max(0, (number - 4501) // 500)
    return min(max(_FIRST_PART_BYTES << doublings, size // 8000), _LARGEST_PART_BYTES)


class Upload:
    """An object that is sent part by part while it is written, and appears only when whole."""

    def __init__(
        self,
        path: str,
        call: Callable[..., Any],
        exclusive: bool,
        replacing: str | None = None,
        size: int = 0,
    ) -> None:
        self._path, self._call, self._exclusive, self._size = path, call, exclusive, size
        self._condition = {"IfMatch": replacing} if replacing else {}
        self._condition |= {"IfNoneMatch": "*"} if exclusive else {}
        self._mark = {_MARK: os.urandom(16).hex()}
        self._filling = io.BytesIO()
        self._id: str | None = None
        self._sending: deque[tuple[Worker[None], io.BytesIO]] = deque()
        self._tags: dict[int, str] = {}
        self._count = 0
        # Before the work rather than after it, and for servers that ignore the condition.
        if exclusive and self._mark_there() is not None:
            raise self._exists()

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data).cast("B") if len(data) else memoryview(b"")
        while rest:
            room = part_bytes(self._count + 1, self._size) - self._filling.tell()
            if not room:
                self._send()
            self._filling.write(rest[:room])
            rest = rest[room:]

    def commit(self) -> None:
        if self._id is None:
            self._publish("put_object", Body=self._filling.getvalue(), Metadata=self._mark)
            return
        self._send()
        self._wait_for_parts(0)
        parts = {"Parts": [{"PartNumber": n, "ETag": tag} for n, tag in sorted(self._tags.items())]}
        self._publish("complete_multipart_upload", UploadId=self._id, MultipartUpload=parts)

    def abort(self) -> None:
        """One attempt only. What it misses is invisible, and a directory's next writer drops it."""
        # A part that arrives after the abort would keep its space.
        for part, _ in self._sending:
            part.cancel()
        if self._id is not None:
            with suppress(OSError):
                self._call("abort_multipart_upload", UploadId=self._id, once=True)

    def _send(self) -> None:
        if self._count == MAX_PARTS:
            raise OSError(errno.EFBIG, "The file is too large for S3", self._path)
        if self._id is None:
            self._id = self._call("create_multipart_upload", Metadata=self._mark)["UploadId"]
        self._count += 1
        # Parts that are made for the size are a tiny share of it, so as many go at once as ever.
        each = _FIRST_PART_BYTES if self._size else part_bytes(self._count)
        free = self._wait_for_parts(max(0, _IN_FLIGHT_BYTES // each - 1))
        self._filling.truncate()
        # As a file, because the HTTP client would make a copy of bytes.
        part = Worker(partial(self._send_part, self._count, self._filling))
        self._sending.append((part, self._filling))
        part.start()
        self._filling = free or io.BytesIO()
        self._filling.seek(0)

    def _send_part(self, number: int, body: io.BytesIO) -> None:
        answer = self._call("upload_part", UploadId=self._id, PartNumber=number, Body=body)
        self._tags[number] = answer["ETag"]

    def _wait_for_parts(self, left: int) -> io.BytesIO | None:
        """Wait until only so many parts are under way. Gives a buffer that can be used again."""
        free = None
        while len(self._sending) > left:
            self._sending[0][0].result()
            free = self._sending.popleft()[1]
        return free

    def _publish(self, method: str, **arguments: Any) -> None:
        try:
            try:
                self._call(method, **arguments, **self._condition)
            except OSError as error:
                if error.errno != errno.ENOSYS or not self._condition:
                    raise
                # This server has no conditional writes.
                if self._exclusive and self._mark_there() is not None:
                    raise self._exists() from None
                self._call(method, **arguments)
        except OSError as error:
            if error.errno not in (errno.ESTALE, errno.ENOENT, errno.EBUSY):
                raise
            # If the answer to a first attempt was lost, the second one has met our own object.
            if (mark := self._mark_there()) == self._mark[_MARK]:
                return
            if error.errno == errno.EBUSY and not (self._exclusive and mark is not None):
                raise UploadLost(error.errno, error.strerror, self._path) from None
            raise (error if error.errno == errno.ENOENT else self._exists()) from None

    def _mark_there(self) -> str | None:
        """None if there is no such object, or if we may not know."""
        try:
            found = self._call("head_object").get("Metadata", {})
        except (FileNotFoundError, PermissionError):
            return None
        return str({name.lower(): value for name, value in found.items()}.get(_MARK, ""))

    def _exists(self) -> FileExistsError:
        return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), self._path)
