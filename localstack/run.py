#!/usr/bin/env python3
"""Run LocalStack's S3 and SQS on loopback, without Docker or root. The bucket `sharedpq` exists; nothing is kept.

  localstack/run.py                   serve on port 4566 until interrupted
  localstack/run.py -- COMMAND...     run COMMAND with the AWS_* variables set, on a free port

LocalStack is installed on first use, into a virtual environment of its own under ~/.cache/sharedpq.
"""

import argparse
import contextlib
import fcntl
import hashlib
import http.client
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Iterator
from pathlib import Path

BUCKET = "sharedpq"
DEFAULT_PORT = 4566
START_SECONDS = 120
REQUIREMENTS = Path(__file__).resolve().with_name("requirements.txt")
CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def install() -> Path:
    """Return the interpreter that has LocalStack. Several launchers may get here at once."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "sharedpq/localstack"
    python, stamp = home / "bin/python", home / "ready"
    wanted = hashlib.sha256(REQUIREMENTS.read_bytes()).hexdigest()
    home.parent.mkdir(parents=True, exist_ok=True)
    with open(home.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if python.exists() and stamp.exists() and stamp.read_text() == wanted:
            return python
        print(f"Installing LocalStack into {home}", file=sys.stderr)
        if not (python.exists() and (home / "bin/pip").exists()):
            venv.create(home, clear=True, symlinks=True, with_pip=True)
        pip = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"]
        if subprocess.call([*pip, "-r", str(REQUIREMENTS)], stdout=sys.stderr):
            sys.exit("LocalStack could not be installed")
        stamp.write_text(wanted)
    return python


def free_port(port: int) -> int:
    """Return the port, or any free one for 0. Otherwise the bucket could be made on some other server."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except (OSError, OverflowError) as error:
            sys.exit(f"cannot listen on 127.0.0.1:{port}: {error}; choose another with --port")
        return int(probe.getsockname()[1])


def environment() -> dict[str, str]:
    """Return this environment without the user's own AWS account."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    return kept | CREDENTIALS | {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}


def make_bucket(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        try:
            connection.request("PUT", f"/{BUCKET}")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


@contextlib.contextmanager
def serving(python: Path, port: int) -> Iterator["subprocess.Popen[bytes]"]:
    with tempfile.TemporaryDirectory(prefix="sharedpq-localstack-") as work:
        settings = {
            "GATEWAY_SERVER": "hypercorn",  # The default one listens on every interface regardless.
            "GATEWAY_LISTEN": f"127.0.0.1:{port}",
            "LOCALSTACK_HOST": f"localhost:{port}",
            "SERVICES": "s3,sqs",  # Each is loaded by its first request.
            "SQS_ENDPOINT_STRATEGY": "off",  # Queues' URLs then need no name server.
            "SQS_DISABLE_CLOUDWATCH_METRICS": "1",
            "DISABLE_EVENTS": "1",
            "DNS_ADDRESS": "0",
            "SKIP_SSL_CERT_DOWNLOAD": "1",
            "SKIP_INFRA_DOWNLOADS": "1",
            "DOCKER_CMD": "false",
            "FILESYSTEM_ROOT": work,
            "XDG_CACHE_HOME": work,
        }
        log = Path(work, "log")
        with log.open("wb") as output:
            server = subprocess.Popen(
                [python, "-m", "localstack.runtime.main"],
                env=environment() | settings,
                cwd=work,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Out of reach of Ctrl-C, so that it outlasts the command.
            )
        try:
            deadline = time.monotonic() + START_SECONDS
            while not make_bucket(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{log.read_text(errors='replace')[-3000:]}\nLocalStack did not start")
                time.sleep(0.1)
            yield server
        finally:
            server.kill()
            server.wait()


def run_command(command: list[str], endpoint: str) -> int:
    try:
        child = subprocess.Popen(command, env=environment() | {"AWS_ENDPOINT_URL": endpoint})
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    # The command decides how to stop, and keeps its store until it has. Ctrl-C reaches it directly.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, _: child.send_signal(number))
    status = child.wait()
    return status if status >= 0 else 128 - status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--port", type=int, help="the port to listen on; 0 picks a free one")
    parser.add_argument("--install", action="store_true", help="install LocalStack and stop")
    parser.add_argument("command", nargs="*", help="a command to run against it, after --")
    arguments = parser.parse_args()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))

    python = install()
    if arguments.install:
        return 0
    default = 0 if arguments.command else DEFAULT_PORT
    port = free_port(default if arguments.port is None else arguments.port)
    endpoint = f"http://127.0.0.1:{port}"
    with serving(python, port) as server:
        if arguments.command:
            return run_command(arguments.command, endpoint)
        variables = CREDENTIALS | {"AWS_ENDPOINT_URL": endpoint}
        print(f"# LocalStack is ready. Use s3://{BUCKET}/PREFIX as the store, after:")
        print("export", *(f"{name}={value}" for name, value in variables.items()), flush=True)
        return server.wait()


if __name__ == "__main__":
    sys.exit(main())
