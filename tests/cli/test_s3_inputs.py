"""Which objects `put` reads from S3, and how."""

import uuid

import fsspec
import pytest

from sharedpq.base.errors import ConfigError, Error
from sharedpq.base.units import KB
from sharedpq.cli import s3_inputs
from sharedpq.cli.inputs import find_inputs, read_blocks
from sharedpq.payload.files import InputFormat
from tests.store.scripted_s3 import Reply, ScriptedS3, error, listing
from tests.support.s3 import s3_client

KEYS = ["a.log", "b.txt", ".hidden", "odd[1] +%#.log", "day/", "day/c.log", "day/deep/d.log", "days/e.log"]


@pytest.fixture(scope="module")
def bucket(moto_endpoint):
    client, name = s3_client(moto_endpoint), uuid.uuid4().hex
    client.create_bucket(Bucket=name)
    client.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    for key in KEYS:
        client.put_object(Bucket=name, Key=key, Body=b"" if key.endswith("/") else key.encode())
    return name


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(s3_inputs, "RETRY_INITIAL", 0.001)
    with ScriptedS3() as server:
        yield server
        server.shutdown()


def read(url, endpoint):
    inputs = find_inputs([url], {"endpoint_url": endpoint})
    blocks = [block for one in inputs for block in read_blocks(one, KB, InputFormat.LINES, print)]
    return [event.decode() for block in blocks for event in block.events()]


@pytest.mark.parametrize(
    "pattern", ["a.log", "odd[1] +%#.log", "*", "**", "**/*.log", "day/*", "day*/*.log", "[ab].???", "day/**"]
)
def test_a_pattern_finds_what_s3fs_would(pattern, bucket, moto_endpoint):
    fs, path = fsspec.filesystem("s3", endpoint_url=moto_endpoint, skip_instance_cache=True), f"{bucket}/{pattern}"
    paths = [path] if fs.isfile(path) else [x for x in sorted(fs.glob(path)) if fs.isfile(x)]
    wanted = [path.partition("/")[2] for path in paths if not path.endswith("/")]
    assert wanted and read(f"s3a://{path}", moto_endpoint) == wanted


@pytest.mark.parametrize("pattern", ["", "day", "absent", "*.gz"])
def test_no_match_is_an_error(pattern, bucket, moto_endpoint):
    with pytest.raises(ConfigError, match="no such file"):
        read(f"s3://{bucket}/{pattern}", moto_endpoint)


def test_an_old_version_can_be_named(bucket, moto_endpoint):
    client = s3_client(moto_endpoint)
    version = client.put_object(Bucket=bucket, Key="b.txt", Body=b"old")["VersionId"]
    client.put_object(Bucket=bucket, Key="b.txt", Body=b"b.txt")
    assert read(f"s3://{bucket}/b.txt?versionId={version}", moto_endpoint) == ["old"]


def test_a_listing_goes_on_after_a_refused_head_a_page_and_a_failure(server):
    replies = [Reply(403), listing("a1", token="next"), error(503, "SlowDown"), listing("a2")]
    server.answer = lambda _: replies.pop(0)
    found = find_inputs(["s3://bucket/a*"], {"endpoint_url": server.endpoint})
    assert [one.name for one in found] == ["s3://bucket/a1", "s3://bucket/a2"]
    assert "continuation-token=next" in server.requests[-1].path


def test_a_refusal_is_not_taken_for_absence(server):
    server.always(Reply(403))
    with pytest.raises(Error, match=r"cannot read s3://bucket/a: .*403"):
        read("s3://bucket/a", server.endpoint)


def test_an_object_that_breaks_off_and_is_replaced_is_an_error(server):
    replies = [Reply(), Reply(body="one\ntw", cut_short=True), error(412, "PreconditionFailed")]
    server.answer = lambda _: replies.pop(0)
    with pytest.raises(Error, match=r"s3://bucket/a: .*PreconditionFailed"):
        read("s3://bucket/a", server.endpoint)
