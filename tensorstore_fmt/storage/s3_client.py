"""botocore's client for S3: making it from fsspec's settings, and what its errors mean."""

import base64
import errno
import hashlib
import io
import os
import threading
import traceback
from dataclasses import replace
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

import botocore.session
import fsspec
from botocore import exceptions as boto
from botocore.config import Config

from .retries import Causes, Fault

CONNECTIONS = 32
_AMAZON = (".amazonaws.com", ".amazonaws.com.cn", ".api.aws")
_CONFLICT = "ConditionalRequestConflict"
# S3 sends these with a status of 200, 400, 403 or 409, which would otherwise be final.
_PASSING_CODES = frozenset(
    {"BadDigest", _CONFLICT, "IncompleteBody", "InternalError"}
    | {"OperationAborted", "RequestTimeout", "RequestTimeTooSkewed", "ServiceUnavailable"}
    | {"SlowDown", "XAmzContentSHA256Mismatch"}
)
# The answer to a HEAD has no body, so its only code is its status.
_EXPIRED_CODES = ("ExpiredToken", "TokenRefreshRequired", "400")
_NETWORK_ERRORS = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError)
_CONFIG = {"max_pool_connections": CONNECTIONS, "connect_timeout": 5, "read_timeout": 15}


def is_set(flag: object) -> bool:
    """fsspec gives a setting from the environment as its text."""
    return str(flag).lower() not in ("none", "false", "0", "no", "")


def _settings() -> str:
    """All that a client is made from, apart from files and a URL's login."""
    environment = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return repr((os.getpid(), environment, fsspec.config.conf.get("s3", {})))


class Connection:
    """The client for one process and set of settings, and whether its server has answered."""

    def __init__(self, key: str, secret: str, settings: str) -> None:
        self._login, self._settings = (key, secret), settings
        self.client, self.has_answered = _new_client(key, secret), threading.Event()

    @property
    def host(self) -> str:
        return _host(self.client)

    def send(self, method: str, defaults: dict[str, Any], arguments: dict[str, Any]) -> Any:
        """Make one attempt, with those of the user's default arguments that the operation takes."""
        meta = (client := self.client).meta
        operation = meta.service_model.operation_model(meta.method_to_api_mapping[method])
        defaults = {k: v for k, v in defaults.items() if k in operation.input_shape.members}
        if isinstance(body := arguments.get("Body"), io.BytesIO):
            body.seek(0)
        if body is not None and not _host(client).endswith(_AMAZON):
            arguments = arguments | {"ContentMD5": _md5(body)}
        try:
            return getattr(client, method)(**defaults | arguments)
        except (boto.ClientError, boto.NoCredentialsError) as error:
            if isinstance(error, boto.NoCredentialsError) or _code(error) in _EXPIRED_CODES:
                self._renew()
            raise

    def _renew(self) -> None:
        """Look for credentials again. botocore reads their file only once, and keeps a "none"."""
        if _settings() == self._settings:  # Others might lead to another server.
            self.client = _new_client(*self._login)


_connection = lru_cache(maxsize=16)(Connection)


def connect(key: str, secret: str) -> Connection:
    """The connection for a URL's login, or for none, under the present settings."""
    return _connection(key, secret, _settings())


def _new_client(key: str, secret: str) -> Any:
    given = fsspec.config.conf.get("s3", {})
    arguments = {
        "endpoint_url": given.get("endpoint_url"),
        "use_ssl": is_set(given.get("use_ssl", True)),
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
    if is_set(given.get("anon")):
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


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code") or "")


def judge(causes: Causes) -> Fault:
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


def _md5(body: bytes | io.BytesIO) -> str:
    data = body.getbuffer() if isinstance(body, io.BytesIO) else body
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
