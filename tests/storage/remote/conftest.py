import os
import uuid
from dataclasses import dataclass
from typing import Any

import pytest


@pytest.fixture(scope="package")
def running():
    from tools.drills.s3_server import Server

    server = Server()
    yield server
    server.stop()


@pytest.fixture
def server(running, monkeypatch):
    import fsspec

    monkeypatch.delitem(fsspec.config.conf, "s3", raising=False)
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_", "TSF_"))]:
        monkeypatch.delenv(name)
    for name, value in running.environment.items():
        monkeypatch.setenv(name, value)
    running.meddle = None
    running.requests.clear()
    return running


@dataclass
class Bucket:
    """A view of the server through boto, which shares no code with the product."""

    client: Any
    name: str

    def __truediv__(self, key):
        return f"s3://{self.name}/{key}"

    def keys(self):
        found = self.client.list_objects_v2(Bucket=self.name).get("Contents", ())
        return [item["Key"] for item in found]

    def uploads(self):
        found = self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", ())
        return [item["Key"] for item in found]

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)


@pytest.fixture
def bucket(server):
    import boto3

    client = boto3.client("s3", endpoint_url=server.environment["AWS_ENDPOINT_URL"])
    client.create_bucket(Bucket=(name := f"bucket-{uuid.uuid4().hex}"))
    server.requests.clear()
    return Bucket(client, name)
