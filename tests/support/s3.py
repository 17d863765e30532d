"""S3 servers for tests. Each listens on loopback only, and ends with the process that started it."""

import contextlib
import logging
import os
import subprocess
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

from tests.support.ports import free_port

BUCKET = "sharedpq"
LAUNCHER = Path(__file__).resolve().parents[2] / "localstack" / "run.py"
AWS_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
}
# The options by which each client asks for encryption.
ENCRYPTED = {"s3": {"sse": "AES256"}, "s3a": {"s3_additional_kwargs": {"ServerSideEncryption": "AES256"}}}
# Only aiobotocore has this setting, so it sends an `s3a://` store or an archive through s3fs.
THROUGH_S3FS = {"config_kwargs": {"connector_args": {"keepalive_timeout": 12}}}


def forget_aws_account() -> None:
    """Replace the developer's own AWS settings, for this process and its children."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_ENVIRONMENT)


def fresh_url(scheme: str = "s3") -> str:
    return f"{scheme}://{BUCKET}/{uuid.uuid4().hex}"


def s3_client(endpoint: str, service: str = "s3"):
    """Return a plain client, for looking at a store or a queue from outside."""
    import boto3

    return boto3.Session().client(service, endpoint_url=endpoint)


@contextlib.contextmanager
def moto_server() -> Iterator[str]:
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        s3_client(endpoint).create_bucket(Bucket=BUCKET)
        yield endpoint
    finally:
        server.stop()


@contextlib.contextmanager
def localstack_server() -> Iterator[str]:
    # The command waits for its input to close, which happens even if this process is killed.
    script = 'echo "$AWS_ENDPOINT_URL"; read -r _'
    command = [sys.executable, LAUNCHER, "--port", str(free_port()), "--", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            endpoint = launcher.stdout.readline().strip()
        except BaseException:
            launcher.terminate()
            raise
        if not endpoint:
            raise RuntimeError("LocalStack did not start; its output is in the captured stderr")
        yield endpoint
