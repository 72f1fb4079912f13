"""An S3 server on loopback, behind a layer that speaks TLS, records requests and can fail them."""

import datetime
import ipaddress
import logging
import os
import socket
import threading
from dataclasses import dataclass

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from moto.server import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Response

KEY, SECRET = "DUMMYACCESSKEY", "dummy/secret+value"


@dataclass
class Request:
    method: str
    path: str
    query: str
    environ: dict
    sent: int = 0

    @property
    def is_part(self):
        return "partNumber" in self.query

    @property
    def completes(self):
        return self.method == "POST" and "uploadId" in self.query

    def drop(self, last_bytes=b""):
        """End the connection beneath TLS, as a failing network does."""
        with socket.socket(fileno=os.dup(self.environ["werkzeug.socket"].fileno())) as beneath:
            beneath.sendall(last_bytes)
            beneath.shutdown(socket.SHUT_RDWR)
        raise ConnectionAbortedError


def refusal(status, code, message="Refused"):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return Response(body, status, mimetype="application/xml")


def moto():
    """A function that answers a request, given as a WSGI environment."""
    app = create_backend_app("s3")
    app.config["PROPAGATE_EXCEPTIONS"] = True
    one_at_a_time = threading.Lock()  # Its objects share one file position.

    def answer(environ):
        with one_at_a_time:
            try:
                return Response.from_app(app, environ, buffered=True)
            except KeyError:
                # moto crashes on an upload that is over. This is S3's documented answer.
                if "uploadId" not in environ["QUERY_STRING"]:
                    raise
                return refusal(404, "NoSuchUpload")

    return answer


def certify(folder):
    """The paths of a new self-signed certificate for this machine, and of its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, month = x509.Name.from_rfc4514_string("CN=drills"), datetime.timedelta(30)
    hosts = [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("localhost")]
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - month, now + month)
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (folder / "server.crt").write_bytes(certificate.public_bytes(pem))
    (folder / "server.key").write_bytes(key.private_bytes(pem, pkcs8, serialization.NoEncryption()))
    return str(folder / "server.crt"), str(folder / "server.key")


class Server:
    def __init__(self, certificate=None, answer=None):
        """Without a certificate it speaks plain HTTP. `answer` is what it asks: moto by default."""
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._answer, self._certificate = answer or moto(), certificate
        self.requests = []
        self.meddle = None
        """Given a request and the function that serves it, gives another response or None."""
        self.port = 0
        self.start()

    def start(self):
        self._server = make_server(
            "127.0.0.1", self.port, self._serve, threaded=True, ssl_context=self._certificate
        )
        self._server.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = self._server.server_port
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.01,))
        self._thread.start()

    def stop(self):
        """Connections are refused from now on. The objects stay."""
        self._server.shutdown()
        self._thread.join()

    @property
    def environment(self):
        """Nothing of the user's own configuration, and no way to any other host."""
        return {
            "AWS_ENDPOINT_URL": f"http{'s' if self._certificate else ''}://127.0.0.1:{self.port}",
            **({"AWS_CA_BUNDLE": self._certificate[0]} if self._certificate else {}),
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1,localhost",
            "no_proxy": "127.0.0.1,localhost",
        }

    def _serve(self, environ, start_response):
        names = "REQUEST_METHOD", "PATH_INFO", "QUERY_STRING"
        self.requests.append(request := Request(*(environ[name] for name in names), environ))

        def serve():
            return self._answer(environ)

        response = self.meddle and self.meddle(request, serve)
        response = serve() if response is None else response
        request.sent = len(response.get_data()) if response.is_sequence else 0
        return response(environ, start_response)
