"""A real MinIO server on loopback."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from tests.support import s3
from tests.support.ports import free_port
from tests.support.processes import Process, Processes, request, wait_until
from tests.support.programs import find_program

PACKAGE = "minio-server=2025.01.20.14.49.07"
# MinIO checks signatures, and wants a longer secret than the other servers get.
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test-secret"}
SETTINGS = {
    "MINIO_ROOT_USER": CREDENTIALS["AWS_ACCESS_KEY_ID"],
    "MINIO_ROOT_PASSWORD": CREDENTIALS["AWS_SECRET_ACCESS_KEY"],
    "MINIO_UPDATE": "off",
    "MINIO_BROWSER": "off",
}


@contextlib.contextmanager
def minio_server() -> Iterator[str]:
    """Yield the URL of a server that has the bucket `s3.BUCKET`. Clients need `CREDENTIALS` in their environment."""
    program = find_program("minio", PACKAGE)
    with tempfile.TemporaryDirectory(prefix="sharedpq-minio-") as folder:
        address = f"127.0.0.1:{free_port()}"
        command = [program, "server", "--quiet", "--address", address, "--certs-dir", "certs", "data"]
        server = Processes(Path(folder)).spawn(*command, env=SETTINGS)
        try:
            endpoint = f"http://{address}"
            wait_until(lambda: _is_ready(server, endpoint), "MinIO to start", interval=0.1)
            with mock.patch.dict(os.environ, s3.AWS_ENVIRONMENT | CREDENTIALS):
                s3.s3_client(endpoint).create_bucket(Bucket=s3.BUCKET)
            yield endpoint
        finally:
            server.kill()


def _is_ready(server: Process, endpoint: str) -> bool:
    assert server.code is None, f"MinIO exited with {server.code}:\n{server.stdout}{server.stderr}"
    try:
        return request("GET", f"{endpoint}/minio/health/cluster").status == 200
    except OSError:
        return False
