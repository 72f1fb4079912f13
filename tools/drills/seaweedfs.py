"""SeaweedFS on loopback: a second S3 server, which also checks signatures and digests."""

import http.client
import json
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from werkzeug.wrappers import Request, Response

from .s3_server import KEY, SECRET

_OTHER_KEYS = ("CHECKER", "FIRST", "SECOND", "THIRD")
_PARTS = ("master", "volume", "filer", "s3")
_START_SECONDS = 120


def program():
    if (found := shutil.which("weed")) is None:
        raise SystemExit(
            "This needs SeaweedFS's program `weed` on PATH. Install the package seaweedfs from "
            "conda-forge, as in: micromamba create -p DIR -c conda-forge seaweedfs. Then add "
            "DIR/bin to PATH."
        )
    return found


@contextmanager
def seaweedfs(folder):
    """Run it with its data in `folder`. Gives a function that answers a request, as `moto` does."""
    logins = [(KEY, SECRET), *((key, "secret") for key in _OTHER_KEYS)]
    credentials = [{"accessKey": key, "secretKey": secret} for key, secret in logins]
    identity = {"name": "drills", "credentials": credentials, "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = _free_ports(f"{part}.{kind}" for part in _PARTS for kind in ("port", "port.grpc"))
    options = ports | {
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "dir": folder,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 1000,
        "volume.max": 1000,  # Each bucket takes several.
        "filer.localSocket": folder / "filer.sock",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.localSocket": folder / "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = [program(), "-logtostderr", "server", *(f"-{k}={v}" for k, v in options.items())]
    with (
        open(folder / "log", "wb") as log,
        subprocess.Popen(command, cwd=folder, env={}, stdout=log, stderr=log) as server,
    ):
        try:
            _wait_for(ports["s3.port"], server, folder / "log")
            yield lambda environ: _forward(environ, ports["s3.port"])
        finally:
            server.kill()
            for part in _PARTS:  # No option moves these.
                Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock").unlink(True)


def _free_ports(names):
    with ExitStack() as held:
        taken = {name: held.enter_context(socket.create_server(("127.0.0.1", 0))) for name in names}
        return {name: one.getsockname()[1] for name, one in taken.items()}


def _wait_for(port, server, log):
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    raise ChildProcessError(f"SeaweedFS did not start. Its log ends:\n{log.read_text()[-2000:]}")


def _forward(environ, port):
    """The request goes on as it was signed, with its own Host."""
    request = Request(environ)
    headers = {name: value for name, value in request.headers if value and name != "Expect"}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        target, body, chunked = (
            environ["RAW_URI"],
            request.get_data(),
            "Transfer-Encoding" in headers,
        )
        connection.request(request.method, target, body, headers, encode_chunked=chunked)
        answer = connection.getresponse()
        kept = [header for header in answer.getheaders() if header[0] != "Transfer-Encoding"]
        return Response([answer.read()], answer.status, kept)
