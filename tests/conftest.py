"""Fixtures for every test. Under pytest-xdist each worker starts the servers that it needs."""

import contextlib
import gc
import signal
import ssl
from collections.abc import Iterator
from types import SimpleNamespace

import aiohttp
import pytest
import trustme

pytest.register_assert_rewrite("tests.support")

from tests.support import s3  # noqa: E402
from tests.support.live import http_endpoint  # noqa: E402
from tests.support.processes import Fleet, Processes  # noqa: E402
from tests.support.receiver import Receiver  # noqa: E402


def pytest_configure() -> None:
    s3.forget_aws_account()
    # Under nohup every node would inherit the ignored signal. A handler that does nothing is not inherited.
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_collection_finish() -> None:
    """The modules and the thousands of collected tests stay for good, and each full collection would walk them all."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)  # As in a running node.


@pytest.fixture(scope="session")
def moto_endpoint() -> Iterator[str]:
    """The URL of a moto server that has the bucket `s3.BUCKET`."""
    with s3.moto_server() as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def localstack_endpoint() -> Iterator[str]:
    """The URL of a LocalStack server that has the bucket `s3.BUCKET`."""
    with s3.localstack_server() as endpoint:
        yield endpoint


@pytest.fixture(params=["directory", "localstack"])
def store_url(request, tmp_path, monkeypatch) -> str:
    """A store that does not exist yet. Subprocesses inherit what they need to reach it."""
    if request.param == "directory":
        return str(tmp_path / "store")
    monkeypatch.setenv("AWS_ENDPOINT_URL", request.getfixturevalue("localstack_endpoint"))
    return s3.fresh_url()


@pytest.fixture
def processes(tmp_path) -> Iterator[Processes]:
    with contextlib.closing(Processes(tmp_path / "processes")) as started:
        yield started


@pytest.fixture
def receiver() -> Iterator[Receiver]:
    with Receiver() as server:
        yield server


@pytest.fixture
def fleet(store_url, receiver, processes) -> Fleet:
    """Runs the test on each kind of store. The processes end before the receiver and the store do."""
    return Fleet(processes, store_url, receiver.url)


@pytest.fixture
def local_fleet(tmp_path, receiver, processes) -> Fleet:
    """For a test to which the kind of store makes no difference, or that needs a directory."""
    return Fleet(processes, str(tmp_path / "store"), receiver.url)


@pytest.fixture
async def endpoint():
    async with http_endpoint() as endpoint:
        yield endpoint


@pytest.fixture
async def client():
    async with aiohttp.ClientSession() as session:
        yield session


@pytest.fixture
def certificates(tmp_path):
    """An authority, and a certificate for loopback that serves for either end."""
    authority = trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    files = {name: str(tmp_path / f"{name}.pem") for name in ("ca", "cert", "key")}
    authority.cert_pem.write_to_path(files["ca"])
    leaf.cert_chain_pems[0].write_to_path(files["cert"])
    leaf.private_key_pem.write_to_path(files["key"])

    def context(*, server, identified=True):
        made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        made.verify_mode = ssl.CERT_REQUIRED
        authority.configure_trust(made)
        if identified:
            leaf.configure_cert(made)
        return made

    return SimpleNamespace(**files, context=context)
