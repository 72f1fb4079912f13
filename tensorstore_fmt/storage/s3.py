"""S3 and the servers that speak its protocol, through botocore. Nothing is cached."""

import errno
import io
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

import fsspec

from ..errors import warn
from ..runtime.threads import Worker
from .protocols import OutputStream
from .remote import OWN_NAMES, Found, RemoteStore, replaced
from .retries import Retries, UploadLost
from .s3_client import CONNECTIONS, connect, is_set, judge
from .urls import Address

MAX_PARTS = 10_000
_FIRST_PART_BYTES = 8 << 20
_LARGEST_PART_BYTES = 5 << 30
_IN_FLIGHT_BYTES = 32 << 20
_MARK = "tsf-upload"
# An access point's name stands in the bucket's place, and has slashes of its own.
_BUCKET_AND_KEY = re.compile(
    r"s3a?://(arn:[^/]*?(?:outpost[/:][^/:]+[/:])?(?:accesspoint|bucket)[/:][^/]+|[^/]*)/?(.*)",
    re.DOTALL,
)
_R2, _ASSUMED_ON_R2 = ".r2.cloudflarestorage.com", 500 << 30


class S3Store(RemoteStore):
    """The store for s3:// URLs. It takes the settings that fsspec has for s3fs."""

    requests = CONNECTIONS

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
        if is_set(given.get("requester_pays")):
            self._defaults["RequestPayer"] = "requester"
        secrets = [given.get(name) for name in ("key", "secret", "token", "username", "password")]

        def scrub(text: str) -> str:
            return address.scrub(text, *secrets)

        self._connection = Retries(judge, scrub)(address.path, partial(connect, key, secret))
        self._retry = Retries(judge, scrub, self._connection.has_answered)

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
        if not size and self._connection.host.endswith(_R2):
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
        return self._connection.send(method, self._defaults, arguments)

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
