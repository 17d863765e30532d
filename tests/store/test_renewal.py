"""Credentials that change while a store is open."""

import asyncio
import contextlib
import json
import re
import ssl
import threading
from http.server import BaseHTTPRequestHandler

import pytest
import trustme

from sharedpq.base.errors import ConfigError, StoreUnavailable
from sharedpq.store.backends import renewal
from sharedpq.store.urls import open_backend, open_store
from tests.store.scripted_s3 import Reply, error
from tests.support.live import until
from tests.support.s3 import BUCKET


@pytest.fixture(autouse=True)
def checks_at_every_call(monkeypatch):
    monkeypatch.setattr(renewal, "CHECK_INTERVAL", 0)
    monkeypatch.setattr(renewal, "CHECK_WAIT", 30)


def profile(key, name="default"):
    return f"[{name}]\naws_access_key_id={key}\naws_secret_access_key=hunter2\n"


@pytest.fixture
def keys_file(tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path := tmp_path / "keys"))
    path.write_text(profile("OLD"))
    return path


def last_key(server):
    return re.search(r"Credential=(\w+)", server.requests[-1].headers["Authorization"])[1]


def key_in_use(backend, server):
    backend.put("one", [b"x"])
    return last_key(server)


def test_a_new_credentials_file_is_used_and_a_faulty_one_is_not(scheme, choice, server, keys_file, caplog):
    backend = open_backend(f"{scheme}://bucket", {"endpoint_url": server.endpoint} | choice)
    assert key_in_use(backend, server) == "OLD"
    for faulty in "", "hunter2 [", "[default]\naws_access_key_id=HALF\n", profile("OTHER", "other"):
        caplog.clear()
        keys_file.write_text(faulty)
        assert key_in_use(backend, server) == key_in_use(backend, server) == "OLD"
        assert caplog.text.count("keeps the credentials that it had") == 1 and "hunter2" not in caplog.text
    keys_file.write_text(profile("NEW"))
    assert key_in_use(backend, server) == "NEW"


def test_rejected_credentials_are_looked_for_again(scheme, choice, server, monkeypatch):
    backend = open_backend(f"{scheme}://bucket", {"endpoint_url": server.endpoint} | choice)
    former = key_in_use(backend, server)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "NEW")  # This stands for any source that is not a file.
    assert key_in_use(backend, server) == former
    server.always(error(400, "ExpiredToken"))
    with pytest.raises(StoreUnavailable, match="expired"):
        backend.put("one", [b"x"])
    server.always(Reply())
    assert key_in_use(backend, server) == "NEW"


def test_a_file_that_hangs_fails_no_call_and_keeps_one_thread(server, monkeypatch):
    backend = open_backend("s3://bucket", {"endpoint_url": server.endpoint})
    backend.put("one", [b"x"])
    reads, is_back = [], threading.Event()
    monkeypatch.setattr(renewal, "CHECK_WAIT", 0.01)
    monkeypatch.setattr(renewal, "read_contents", lambda paths: reads.append(paths) or (is_back.wait(30) and {}))
    for _ in range(5):
        backend.put("one", [b"x"])
    is_back.set()
    assert len(reads) == 1


async def test_new_options_serve_later_calls_while_one_in_flight_finishes(scheme, choice, server, keys_file):
    keys_file.write_text(profile("OLD") + profile("NEW", "new"))
    options, may_end = {"endpoint_url": server.endpoint} | choice, threading.Event()
    server.answer = lambda request: (request.path.endswith("slow") and may_end.wait(30), Reply())[1]
    with contextlib.closing(await open_store(f"{scheme}://bucket", options)) as store:
        view = store.urgent(30)
        slow = asyncio.create_task(store.put("slow", b"x"))
        await until(lambda: server.requests)
        await store.renew_options(options | ({"profile": "new"} if scheme == "s3" else {"key": "NEW", "secret": "x"}))
        await view.put("one", b"x")
        assert last_key(server) == "NEW"
        may_end.set()
        await slow
        assert len(server.requests) == 2
        for faulty in {"endpoint_url": "http://127.0.0.1:1"}, {"profile": "absent"}:
            with pytest.raises(ConfigError):
                await store.renew_options(options | faulty)
        await store.put("one", b"x")
        assert last_key(server) == "NEW"


async def test_a_directory_has_no_options_to_renew(tmp_path):
    with contextlib.closing(await open_store(str(tmp_path))) as store:
        await store.renew_options({})
        with pytest.raises(ConfigError, match="object stores"):
            await store.renew_options({"key": "a"})


def test_an_unknown_authority_is_named_and_a_new_bundle_is_used(
    scheme, choice, server, certificates, tmp_path, monkeypatch
):
    context = certificates.context(server=True)
    context.verify_mode = ssl.CERT_NONE
    accept = server.get_request
    server.get_request = lambda: (context.wrap_socket((found := accept())[0], server_side=True), found[1])
    trustme.CA().cert_pem.write_to_path(bundle := tmp_path / "bundle.pem")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(bundle))
    backend = open_backend(f"{scheme}://bucket", {"endpoint_url": server.endpoint.replace("http", "https")} | choice)
    with pytest.raises(StoreUnavailable, match=r"TLS failed: .* authority is unknown"):
        backend.put("one", [b"x"])
    bundle.write_bytes((tmp_path / "ca.pem").read_bytes())
    backend.put("one", [b"x"])


def test_closing_ends_the_idle_connections(scheme, choice, server):
    has_ended = threading.Event()

    class KeepsAlive(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_DELETE(self):
            self.send_response_only(204)
            self.end_headers()

        def finish(self):
            has_ended.set()

    server.RequestHandlerClass = KeepsAlive
    backend = open_backend(f"{scheme}://bucket", {"endpoint_url": server.endpoint} | choice)
    backend.delete(["one"])
    assert not has_ended.is_set()
    backend.close()
    assert has_ended.wait(5)


@pytest.mark.gcs
@pytest.mark.parametrize("named_in", ["options", "environment"])
def test_a_new_google_key_file_is_used_and_a_faulty_one_is_not(gcs, named_in, tmp_path, monkeypatch):
    path, key = tmp_path / "key.json", trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes().decode()

    def write_key(account):
        fields = {"client_email": account, "private_key": key, "token_uri": gcs.options["endpoint_url"]}
        path.write_text(json.dumps({"type": "service_account", "project_id": "test", **fields}))

    def account_in_use():
        return backend._client.get().client.credentials.credentials.service_account_email

    write_key("old")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path) if named_in == "environment" else "")
    backend = open_backend(f"gs://{BUCKET}", gcs.options | {"token": str(path) if named_in == "options" else None})
    assert account_in_use() == "old"
    for faulty in "", '{"type": "serv', "{}":
        path.write_text(faulty)
        assert account_in_use() == "old"
    write_key("new")
    assert account_in_use() == "new"


@pytest.mark.azurite
def test_a_new_azure_secret_must_be_for_the_same_account():
    def options(account, signature):
        return {"connection_string": f"BlobEndpoint=http://127.0.0.1:1/{account};SharedAccessSignature=sig={signature}"}

    backend = open_backend("az://container/pq", options("one", "old"))
    backend._client.get()
    backend.renew_options(options("one", "new"))
    with pytest.raises(ConfigError, match="another server"):
        backend.renew_options(options("two", "other"))
    assert backend._client.get().client.service_client.url.endswith("sig=new")
