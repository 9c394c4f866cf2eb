"""Real servers on loopback, for the tests of every package."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from unittest import mock


@contextmanager
def s3():
    """moto's S3 server with the bucket "runs", and an environment in which clients ask nobody else."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {
        "AWS_ENDPOINT_URL": (endpoint := f"http://127.0.0.1:{port}"),
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with mock.patch.dict(os.environ, settings), subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with (
                    suppress(OSError),
                    urllib.request.urlopen(urllib.request.Request(f"{endpoint}/runs", method="PUT")),
                ):
                    break
                time.sleep(0.1)
            assert server.poll() is None
            yield endpoint
        finally:
            server.kill()
