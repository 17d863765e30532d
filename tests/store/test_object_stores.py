"""How the two S3 clients, boto3 and s3fs, fail."""

import socket
import traceback

import pytest

from sharedpq.base.errors import ConfigError, StoreUnavailable
from sharedpq.store.contract import Missing, NoSpace, PermanentFailure, Throttled
from sharedpq.store.urls import open_backend
from tests.store.scripted_s3 import Reply, error, listing
from tests.support.s3 import ENCRYPTED, fresh_url

CALLS = {
    "put": lambda backend: backend.put("lanes/a/one", [b"x"]),
    "read": lambda backend: backend.read("lanes/a/one"),
    "list": lambda backend: backend.page("lanes/a", "", None, None),
    "delete": lambda backend: backend.delete(["lanes/a/one"]),
}


@pytest.fixture
def backend(scheme, choice, server):
    return open_backend(f"{scheme}://bucket/pq", {"endpoint_url": server.endpoint} | choice)


@pytest.mark.parametrize(
    ("reply", "kind", "words"),
    [
        (error(403, "AccessDenied", "Access Denied"), PermanentFailure, "Access Denied"),
        (error(404, "NoSuchBucket"), PermanentFailure, "bucket does not exist"),
        (Reply(404, "not found"), PermanentFailure, "HTTP 404"),
        (error(403, "RequestTimeTooSkewed"), PermanentFailure, "clock"),
        (error(503, "SlowDown"), Throttled, "SlowDown"),
        (error(429, "TooManyRequests"), Throttled, "TooManyRequests"),
        (error(400, "RequestTimeout"), StoreUnavailable, "RequestTimeout"),
        (error(507, "XMinioStorageFull"), NoSpace, "no space left"),
    ],
)
@pytest.mark.parametrize("s3_kind", ["s3", "s3fs"])
def test_an_error_is_sorted_and_explained_after_one_attempt(backend, server, reply, kind, words):
    server.always(reply)
    for name, call in CALLS.items():
        server.requests.clear()
        with pytest.raises(StoreUnavailable, match=words) as raised:
            call(backend)
        assert (name, raised.type, len(server.requests)) == (name, kind, 1)
        assert backend.url in str(raised.value)


def test_a_real_missing_bucket_is_refused(scheme, choice, moto_endpoint):
    backend = open_backend(f"{scheme}://no-such-bucket/pq", {"endpoint_url": moto_endpoint} | choice)
    for call in CALLS.values():
        with pytest.raises(PermanentFailure, match="bucket does not exist"):
            call(backend)


def test_deleting_what_is_gone_is_no_error_even_where_the_server_says_so(backend, server):
    server.always(error(404, "NoSuchKey"))
    backend.delete(["one"])
    with pytest.raises(Missing):
        backend.read("one")


def test_one_key_that_cannot_be_deleted_fails_the_call(backend, server):
    failed = "<DeleteResult><Error><Key>pq/two</Key><Code>AccessDenied</Code></Error></DeleteResult>"

    def answer(request):
        if request.method == "POST":
            return Reply(body=failed)
        return error(403, "AccessDenied") if request.path.endswith("two") else Reply(204)

    server.answer = answer
    with pytest.raises(PermanentFailure, match=r"pq/two.*AccessDenied"):
        backend.delete(["one", "two", "three"])


def test_a_short_read_is_an_error_worth_retrying(backend, server):
    server.always(Reply(body="part", cut_short=True))
    with pytest.raises(StoreUnavailable) as raised:
        backend.read("one")
    assert raised.type is StoreUnavailable


def test_a_folder_marker_is_not_listed(backend, server):
    server.always(listing("pq/lanes/", "pq/lanes/one"))
    assert backend.page("lanes", "", None, None).names == ["one"]


def test_a_put_carries_the_checksum_that_object_lock_needs_and_no_other(backend, server):
    backend.put("one", [b"a", b"bc"])
    assert server.requests[0].headers["Content-MD5"] == "kAFQmDzST7DWlj99KOF/cg=="
    assert not [name for name in server.requests[0].headers if "checksum" in name.lower()]


@pytest.mark.parametrize(("confirmed", "flaws"), [("AES256", 0), ("aws:kms", 1), (None, 1)])
def test_encryption_that_the_server_does_not_confirm_is_a_flaw(scheme, choice, server, confirmed, flaws):
    server.always(Reply(headers=(("ETag", '"x"'), *[("x-amz-server-side-encryption", confirmed)] * bool(confirmed))))
    backend = open_backend(f"{scheme}://bucket", {"endpoint_url": server.endpoint} | choice | ENCRYPTED[scheme])
    backend.put("one", [b"x"])
    assert [flaw.is_certain for flaw in backend.flaws()] == [True] * flaws


def test_an_unreachable_endpoint_is_named(scheme, choice):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        backend = open_backend(f"{scheme}://bucket", {"endpoint_url": endpoint} | choice)
        with pytest.raises(StoreUnavailable, match=f"cannot connect to {endpoint}$"):
            backend.read("format")
        assert backend.now() is None


def test_credentials_that_come_late_are_used(scheme, choice, moto_endpoint, monkeypatch):
    with monkeypatch.context() as without:
        without.delenv("AWS_ACCESS_KEY_ID")
        without.delenv("AWS_SECRET_ACCESS_KEY")
        backend = open_backend(fresh_url(scheme), {"endpoint_url": moto_endpoint} | choice)
        with pytest.raises(PermanentFailure, match="no credentials"):
            backend.put("one", [b"x"])
    backend.put("one", [b"x"])


def test_a_malformed_token_is_not_repeated(backend, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hunter2\n")
    with pytest.raises(StoreUnavailable) as raised:
        backend.read("one")
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "rest",
    ["key:hunter2@bucket", "key:hunter2/x@bucket/pq", "hunter2@bucket", "bucket?key=hunter2", "", "b/.."],
)
def test_a_bad_url_is_refused_and_not_repeated(scheme, rest):
    with pytest.raises(ConfigError, match="bucket/prefix") as raised:
        open_backend(f"{scheme}://{rest}", {})
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("unfit", ["oci://bucket@namespace/pq", "OSS://bucket/pq"])
def test_oracle_and_alibaba_are_sent_to_their_s3_interfaces(unfit):
    with pytest.raises(ConfigError, match=r"cannot be a store; use s3://.*endpoint_url"):
        open_backend(unfit, {})
