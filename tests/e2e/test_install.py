"""Installing with plain pip, outside the checkout and without the pinned constraints."""

import gzip
import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support import s3
from tests.support.aws_queue import AwsQueue
from tests.support.processes import Fleet, Processes, wait_until

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]
CHECKOUT = Path(__file__).resolve().parents[2]
WHERE = """
import importlib.resources, sharedpq, sharedpq_scanner
assert (importlib.resources.files("sharedpq") / "py.typed").is_file()
print(sharedpq.__file__, sharedpq_scanner.__file__, sep="\\n")
"""
BOTO = """
import importlib.util, boto3
from sharedpq.protocols.file.archive import Archive
assert not importlib.util.find_spec("s3fs") and not importlib.util.find_spec("aiobotocore")
Archive("ftp://localhost/archive", {})  # This loads the backend for other protocols, and connects to nothing.
print(boto3.__version__)
"""


def run(processes: Processes, *command: object) -> str:
    process = processes.spawn(*command, env={"PYTHONPATH": ""})
    assert process.wait(900) == 0, process.stderr
    return process.stdout


def oldest_releases() -> list[str]:
    """Pin to their floors the packages that an application is likely to have pins of its own for."""
    names = ["boto3", "botocore", "filelock", "fsspec", "prometheus-client"]
    names += ["pydantic", "pyyaml"] if sys.version_info < (3, 13) else []  # These have no wheels for a later Python.
    floors = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [floor.replace(">=", "==") for floor in floors if floor.partition(">=")[0] in names]


@pytest.fixture
def source(tmp_path, processes) -> Path:
    """A repository with the checkout's files as they are now, committed or not."""
    copy = tmp_path / "source"
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=CHECKOUT, text=True).split("\0"):
        if (CHECKOUT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run(processes, *git, *step)
    return copy


@pytest.mark.parametrize(("origin", "boto3"), [("wheel", "1.36.0"), ("git", "newest")])
def test_it_works_once_installed_beside_boto3(origin, boto3, source, processes, tmp_path, localstack_endpoint):
    run(processes, sys.executable, "-m", "venv", venv := tmp_path / "venv")
    if origin == "wheel":
        run(processes, venv / "bin/pip", "wheel", "--no-deps", "--wheel-dir", tmp_path / "dist", source)
        [target] = (tmp_path / "dist").glob("sharedpq-*.whl")
    else:
        target = f"git+{source.as_uri()}"
    if boto3 == "newest":  # What an application that asks for boto3 alone would get.
        report = run(processes, venv / "bin/pip", "install", "--dry-run", "--no-deps", "--quiet", "--report=-", "boto3")
        boto3 = json.loads(report)["install"][0]["metadata"]["version"]
        pins = [f"boto3=={boto3}"]
    else:
        pins = oldest_releases()
    run(processes, venv / "bin/pip", "install", *pins, target)
    shutil.rmtree(source)

    run(processes, venv / "bin/pip", "check")
    assert all(Path(x).is_relative_to(venv) for x in run(processes, venv / "bin/python", "-c", WHERE).splitlines())
    assert "PASS: 30,000 of 30,000" in run(processes, venv / "bin/sharedpq", "demo")
    assert run(processes, venv / "bin/python", "-c", BOTO).strip() == boto3
    move_events(processes, (venv / "bin/python", "-I"), localstack_endpoint)


def move_events(processes, python, endpoint):
    """`put` reads objects into an s3:// store. A node on an s3a:// one takes them over, reads SQS, and archives all."""
    client, messages, bucket = s3.s3_client(endpoint), AwsQueue(endpoint), AwsQueue(endpoint)
    former, store, inputs, archive = s3.fresh_url(), s3.fresh_url("s3a"), s3.fresh_url(), s3.fresh_url()
    for name in "a", "deep/b":
        key = f"{inputs.rpartition('/')[2]}/{name}.gz"
        client.put_object(Bucket=s3.BUCKET, Key=key, Body=gzip.compress(name.encode()))
    messages.send([b"message"])
    bucket.make_bucket()
    bucket.upload("c.log", b"object")
    installed = {"python": python, "env": {"AWS_ENDPOINT_URL": endpoint}}
    sending = "import sys, sharedpq; sharedpq.send(sys.argv[1], 'large', [bytes(3_000_000)])"
    assert processes.python(sending, s3.fresh_url(), **installed).wait() == 0
    processes.run("put", "out", f"{inputs}/**", "--store", former, **installed)

    options = {"key": "test", "secret": "test", "client_kwargs": {"endpoint_url": endpoint}}
    options["s3_additional_kwargs"] = {"ServerSideEncryption": "AES256"}
    fleet = Fleet(processes, store, "")
    fleet.config["destinations"] = {
        "out": {"type": "file", "path": archive, "options": options, "flush_interval": "0s"}
    }
    fleet.configure(
        store={"options": options, "migrate_from": {"url": former, "options": {"endpoint_url": endpoint}}},
        sources={"messages": messages.keys("sqs"), "objects": bucket.keys("s3")},
    )
    node = fleet.start("a", python=python)

    def archived():
        files = client.list_objects_v2(Bucket=s3.BUCKET, Prefix=archive.rpartition("/")[2]).get("Contents", [])
        bodies = [client.get_object(Bucket=s3.BUCKET, Key=file["Key"])["Body"].read() for file in files]
        return {line for body in bodies for line in body.splitlines()}

    wait_until(lambda: archived() == {b"a", b"deep/b", b"message", b"object"}, "the archive", interval=0.2)
    wait_until(lambda: messages.is_empty() and bucket.is_empty(), "the messages to be deleted", interval=0.2)
    assert node.stop() == 0
