"""s3fs's options mean the same with boto3."""

import ssl
import sys
import traceback

import fsspec.config
import pytest

from sharedpq.base.errors import ConfigError, StoreUnavailable
from sharedpq.protocols.file.archive import Archive
from sharedpq.store.backends.fsspec import FsspecBackend
from sharedpq.store.backends.s3 import S3Backend
from sharedpq.store.urls import open_backend
from tests.store.scripted_s3 import Reply, listing
from tests.support.s3 import THROUGH_S3FS

URL = "s3a://bucket/pq"
KEYS = {"aws_access_key_id": "AK", "aws_secret_access_key": "hunter2", "aws_session_token": "T"}


@pytest.fixture(autouse=True)
def stays_on_loopback(server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)


def requests_of(backend, server):
    """Return the headers of a put, a read, a listing and a delete, without those that differ each time."""
    server.requests.clear()
    server.answer = lambda request: listing("pq/a/one") if "list-type" in request.path else Reply()
    backend.put("one", [])
    backend.read("one")
    backend.page("a", "", None, None)
    backend.delete(["one"])
    return [
        {name.lower(): value for name, value in request.headers.items() if name.lower().startswith("x-amz-")}
        | {"x-amz-date": "", "signer": request.headers.get("Authorization", "").partition(",")[0].split("/")[::2]}
        for request in server.requests
        if request.method != "HEAD"
    ]


@pytest.mark.parametrize(
    ("options", "shows"),
    [
        ({"key": "AK", "secret": "hunter2", "token": "T"}, "=AK"),
        ({"username": "AK", "password": "hunter2", "default_block_size": 1, "version_aware": False}, "=AK"),
        ({"client_kwargs": KEYS | {"region_name": "eu-west-3"}, "profile": None}, "eu-west-3"),
        ({"anon": True, "key": "AK", "secret": "hunter2"}, "'signer': ['']"),
        ({"requester_pays": True, "config_kwargs": {"region_name": "eu-west-3"}}, "requester"),
        ({"s3_additional_kwargs": {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "K", "ACL": "private"}}, "kms"),
        ({"s3_additional_kwargs": {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}}, "customer-key-md5"),
        ({"s3_additional_kwargs": {"StorageClass": "STANDARD_IA", "ExpectedBucketOwner": "1"}}, "STANDARD_IA"),
    ],
)
def test_boto3_sends_what_s3fs_would(options, shows, server):
    backend = open_backend(URL, options)
    assert isinstance(backend, S3Backend)
    sent = requests_of(backend, server)
    assert len(sent) == 4 and shows in str(sent[0])
    assert sent == requests_of(FsspecBackend(URL, options), server)


def test_anon_needs_no_credentials(server, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    open_backend(URL, {"anon": True}).put("one", [b"x"])
    assert "Authorization" not in server.requests[0].headers


def test_a_proxy_an_addressing_style_and_a_signature_version(server):
    config = {"proxies": {"http": server.endpoint}, "s3": {"addressing_style": "virtual"}, "signature_version": "s3"}
    open_backend(URL, {"client_kwargs": {"endpoint_url": "http://localhost:1"}, "config_kwargs": config}).delete(["a"])
    [request] = server.requests
    assert request.path == "http://bucket.localhost:1/pq/a" and request.headers["Authorization"].startswith("AWS test:")


def test_verify_names_an_authority_and_a_put_may_have_a_trailing_checksum(server, certificates):
    context = certificates.context(server=True)
    context.verify_mode = ssl.CERT_NONE
    accept = server.get_request
    server.get_request = lambda: (context.wrap_socket((found := accept())[0], server_side=True), found[1])
    options = {"endpoint_url": server.endpoint.replace("http", "https")}
    with pytest.raises(StoreUnavailable, match="authority is unknown"):
        open_backend(URL, options | {"client_kwargs": {"verify": ""}}).put("one", [b"x"])
    options |= {"client_kwargs": {"verify": certificates.ca}, "s3_additional_kwargs": {"ChecksumAlgorithm": "SHA256"}}
    answer_put = server.RequestHandlerClass.do_PUT

    class ReadsChunks(server.RequestHandlerClass):
        def do_PUT(self):
            while b"x-amz-checksum-sha256" not in self.rfile.readline():
                pass
            while self.rfile.readline() != b"0\r\n":
                pass
            self.rfile.readline()
            answer_put(self)

    server.RequestHandlerClass = ReadsChunks
    open_backend(URL, options).put("one", [b"x"])
    assert server.requests[0].headers["X-Amz-Trailer"] == "x-amz-checksum-sha256"


def test_the_configuration_of_fsspec_gives_defaults(server, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": "THEIRS", "secret": "x", "token": "T"})
    Archive("s3://bucket", {"key": "OURS"}).put("day", "one", b"x")
    [request] = server.requests
    assert "=OURS/" in request.headers["Authorization"] and request.headers["X-Amz-Security-Token"] == "T"


@pytest.mark.parametrize(
    ("options", "name"),
    [
        (THROUGH_S3FS, "config_kwargs.connector_args"),
        ({"session": "hunter2"}, "session"),
        ({"client_kwargs": {"colour": "hunter2"}}, "client_kwargs.colour"),
        ({"s3_additional_kwargs": {"ServerSideEncription": "hunter2"}}, "s3_additional_kwargs.ServerSideEncription"),
    ],
)
def test_an_option_beyond_boto3_needs_the_extra(options, name, monkeypatch):
    assert isinstance(open_backend(URL, options), FsspecBackend)
    with pytest.raises(ConfigError, match=f"{name}: .*needs a restart"):
        open_backend(URL, {}).renew_options(options)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(ConfigError, match=rf"^store\.options\.{name}: .*\.\[s3fs\]"):
        open_backend(URL, options)
    with pytest.raises(ConfigError, match=rf"^options\.{name}: .*\.\[s3fs\]"):
        Archive("s3://bucket", options)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"secret": "hunter2"}, "key"),
        ({"key": "a", "secret": "hunter2", "password": "hunter2"}, "password"),
        ({"key": "a", "secret": ["hunter2"]}, "secret"),
        ({"client_kwargs": "hunter2"}, "client_kwargs"),
        ({"client_kwargs": {"endpoint_url": "http://a:hunter2@127.0.0.1:1"}}, "client_kwargs.endpoint_url"),
        ({"config_kwargs": {"s3": {"addressing_style": "hunter2"}}}, "config_kwargs"),
    ],
)
def test_a_bad_option_is_named_and_its_value_is_not(options, name):
    with pytest.raises(ConfigError, match=rf"^store\.options\.{name}: ") as raised:
        open_backend(URL, options)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))
