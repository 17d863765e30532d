"""What only the boto3 backend does."""

import time
import uuid

import pytest

from sharedpq.base.errors import ConfigError, StoreUnavailable
from sharedpq.store.backends.s3 import S3Backend
from sharedpq.store.contract import PermanentFailure
from tests.store.scripted_s3 import Reply, error, listing
from tests.support.s3 import s3_client


@pytest.fixture
def backend(server):
    return S3Backend("s3://bucket/pq/", {"endpoint_url": server.endpoint})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regoin": "x"}, "regoin: unknown key; did you mean 'region'"),
        ({"region": "us east"}, "region: "),
        ({"sse": "yes"}, "sse: 'yes' is not a choice"),
        ({"sse": "AES256", "kms_key_id": "k"}, "kms_key_id: "),
        ({"endpoint_url": "127.0.0.1:9000"}, "endpoint_url: "),
        ({"endpoint_url": "http://key:hunter2@127.0.0.1"}, "endpoint_url: "),
        ({"profile": "absent"}, "profile: there is no AWS profile 'absent'"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ConfigError) as raised:
        S3Backend("s3://bucket", options)
    assert str(raised.value).startswith(f"store.options.{message}")
    assert "hunter2" not in str(raised.value)


def test_the_environment_gives_the_endpoint_and_the_region(server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    monkeypatch.setenv("AWS_REGION", "eu-west-3")
    S3Backend("s3://bucket", {}).put("one", [b"x"])
    assert server.requests[0].path == "/bucket/one"
    assert "/eu-west-3/" in server.requests[0].headers["Authorization"]


def test_options_choose_the_profile_the_region_and_the_encryption(server, tmp_path, monkeypatch):
    (tmp_path / "keys").write_text("[relay]\naws_access_key_id=RELAY\naws_secret_access_key=x\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    options = {"endpoint_url": server.endpoint, "profile": "relay", "region": "eu-west-1", "kms_key_id": "k"}
    S3Backend("s3://bucket", options).put("one", [b"x"])
    headers = server.requests[0].headers
    assert "Credential=RELAY/" in headers["Authorization"] and "/eu-west-1/" in headers["Authorization"]
    assert headers["x-amz-server-side-encryption"] == "aws:kms"
    assert headers["x-amz-server-side-encryption-aws-kms-key-id"] == "k"


def test_no_put_waits_for_permission_to_send(backend, server):
    backend.put("segment", [bytes(1_100_000)])
    backend.put("large", [bytes(3_000_000)])
    assert [request.headers["Expect"] for request in server.requests] == [None, None]


def test_a_web_page_is_not_taken_for_success(backend, server):
    server.always(Reply(body="<html></html>", headers=()))
    for call in (
        lambda: backend.put("one", [b"x"]),
        lambda: backend.read("one"),
        lambda: backend.page("", "", None, None),
    ):
        with pytest.raises(PermanentFailure, match="did not answer as S3 does"):
            call()


def test_deletes_go_a_thousand_at_a_time(backend, server):
    server.always(Reply(body="<DeleteResult/>"))
    backend.delete([str(number) for number in range(2001)])
    assert server.methods() == ["POST", "POST", "DELETE"]


def test_a_server_that_rejects_bulk_deletes_gets_single_ones_from_then_on(backend, server):
    server.answer = lambda request: error(400, "MissingContentMD5") if request.method == "POST" else Reply(204)
    backend.delete(["a", "b"])
    backend.delete(["c", "d"])
    assert server.methods() == ["POST"] + ["DELETE"] * 4
    assert {request.path for request in server.requests[1:]} == {f"/bucket/pq/{key}" for key in "abcd"}


def test_a_directory_bucket_is_listed_whole_and_sorted(server):
    session = (
        "<CreateSessionResult><Credentials><AccessKeyId>a</AccessKeyId><SecretAccessKey>b</SecretAccessKey>"
        "<SessionToken>c</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>"
        "</Credentials></CreateSessionResult>"
    )

    def answer(request):
        if "?session" in request.path:
            return Reply(body=session)
        if "continuation-token=next" in request.path:
            return listing("lane/b", "lane/a")
        return listing("lane/d", "lane/c", token="next")

    server.answer = answer
    backend = S3Backend("s3://pq--use1-az4--x-s3", {"endpoint_url": server.endpoint})
    assert backend.page("lane", "a", 2, None) == (["b", "c", "d"], None)
    assert not any("start-after" in request.path for request in server.requests)


@pytest.mark.parametrize("ahead", [-600, 0, 600])
def test_now_follows_the_server_and_reuses_a_recent_reply(backend, server, ahead):
    server.clock_ahead = ahead
    server.always(listing())
    for _ in range(3):
        assert backend.now() - time.time() == pytest.approx(ahead, abs=2)
    assert len(server.requests) == 1


def test_a_put_spares_now_its_request(backend, server):
    backend.put("one", [b"x"])
    backend.now()
    assert server.methods() == ["PUT"]


def test_versioning_is_warned_of_until_old_versions_expire(moto_endpoint):
    client, bucket = s3_client(moto_endpoint), uuid.uuid4().hex
    client.create_bucket(Bucket=bucket)
    backend = S3Backend(f"s3://{bucket}/pq", {"endpoint_url": moto_endpoint})
    assert backend.warnings() == []
    client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    assert "old version" in backend.warnings()[0]
    for prefix, warnings in (("other/", 1), ("pq/", 0)):
        expiry = {"NoncurrentVersionExpiration": {"NoncurrentDays": 1}}
        rule = {"ID": "old", "Status": "Enabled", "Filter": {"Prefix": prefix}, **expiry}
        client.put_bucket_lifecycle_configuration(Bucket=bucket, LifecycleConfiguration={"Rules": [rule]})
        assert len(backend.warnings()) == warnings


def test_expired_credentials_do_not_end_bulk_deletes(backend, server):
    server.answer = lambda request: error(400, "ExpiredToken") if request.method == "POST" else Reply(204)
    with pytest.raises(StoreUnavailable, match="expired"):
        backend.delete(["a", "b"])
    server.always(Reply(body="<DeleteResult/>"))
    backend.delete(["a", "b"])
    assert server.methods() == ["POST", "POST"]
