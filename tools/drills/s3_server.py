"""moto's S3 server on loopback, behind a layer that records requests and can fail them."""

import logging
import os
import threading
from dataclasses import dataclass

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


def refusal(status, code, message="Refused"):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return Response(body, status, mimetype="application/xml")


class Server:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = create_backend_app("s3")
        self._moto.config["PROPAGATE_EXCEPTIONS"] = True
        self._one_at_a_time = threading.Lock()  # moto's objects share one file position.
        self.requests = []
        self.meddle = None
        """Given a request and the function that serves it, gives another response or None."""
        self.port = 0
        self.start()

    def start(self):
        self._server = make_server("127.0.0.1", self.port, self._serve, threaded=True)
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
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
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
            with self._one_at_a_time:
                try:
                    return Response.from_app(self._moto, environ, buffered=True)
                except KeyError:
                    # moto crashes on an upload that is over. This is S3's documented answer.
                    if "uploadId" not in request.query:
                        raise
                    return refusal(404, "NoSuchUpload")

        response = self.meddle and self.meddle(request, serve)
        response = serve() if response is None else response
        request.sent = len(response.get_data())
        return response(environ, start_response)
