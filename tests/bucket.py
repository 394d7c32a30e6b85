"""An S3 server on loopback, and settings under which a client talks to nothing else."""

import contextlib
import os
from dataclasses import dataclass, field
from threading import Thread

import boto3
import fsspec.config
import pytest
import s3fs
from moto.server import create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server


@dataclass
class Bucket:
    url: str = "s3://team-logs"
    requests: list = field(default_factory=list)
    """The method, path and Range header of each."""
    refusing: bool = False
    client: object = None

    def sizes(self, prefix):
        listed = self.client.list_objects_v2(Bucket="team-logs", Prefix=prefix)
        return {item["Key"]: item["Size"] for item in listed.get("Contents", [])}


class _Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


@contextlib.contextmanager
def serve_bucket():
    """Subprocesses started meanwhile inherit the settings."""
    bucket, s3 = Bucket(), create_backend_app("s3")

    def watched(environ, start_response):
        request = (environ["REQUEST_METHOD"], environ["PATH_INFO"], environ.get("HTTP_RANGE"))
        bucket.requests.append(request)
        if not bucket.refusing:
            return s3(environ, start_response)
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        start_response("403 Forbidden", [("Content-Type", "application/xml")])
        return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]

    server = make_server("127.0.0.1", 0, watched, threaded=True, request_handler=_Quiet)
    endpoint = f"http://127.0.0.1:{server.port}"
    settings = {
        "AWS_ENDPOINT_URL": endpoint,
        "FSSPEC_S3_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    thread = Thread(target=server.serve_forever)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        s3fs.S3FileSystem.clear_instance_cache()
        thread.start()
        try:
            bucket.client = boto3.Session().client("s3", endpoint_url=endpoint)
            bucket.client.create_bucket(Bucket="team-logs")
            yield bucket
        finally:
            s3fs.S3FileSystem.clear_instance_cache()
            server.shutdown()
            thread.join()
