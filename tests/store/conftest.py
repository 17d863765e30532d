import os
from datetime import UTC, datetime, timedelta

import pytest

from tests.store.fake_gcs import FakeGcs
from tests.store.scripted_s3 import ScriptedS3
from tests.support.s3 import BUCKET, THROUGH_S3FS


def from_rig(name: str) -> str:
    assert name in os.environ, f"{name} is not set; run `make test-stores`"
    return os.environ[name]


@pytest.fixture
def server():
    with ScriptedS3() as server:
        yield server
        server.shutdown()


@pytest.fixture(params=["s3", "s3a", "s3fs"])
def s3_kind(request):
    return request.param


@pytest.fixture
def scheme(s3_kind):
    return "s3" if s3_kind == "s3" else "s3a"


@pytest.fixture
def choice(s3_kind):
    """The options that choose between boto3 and s3fs."""
    return THROUGH_S3FS if s3_kind == "s3fs" else {}


@pytest.fixture
def garage_options(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", from_rig("GARAGE_KEY_ID"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", from_rig("GARAGE_SECRET_KEY"))
    return {"endpoint_url": from_rig("GARAGE_ENDPOINT")}


@pytest.fixture(scope="session")
def azure_options():
    """The options for a container on Azurite: with the account's `key`, and with a `sas` for that container alone."""
    endpoint, key = from_rig("AZURITE_ENDPOINT"), from_rig("AZURITE_KEY")
    from azure.storage.blob import ContainerClient, generate_container_sas

    with_key = f"DefaultEndpointsProtocol=http;AccountName=test;AccountKey={key};BlobEndpoint={endpoint}"
    with ContainerClient.from_connection_string(with_key, BUCKET) as container:
        if not container.exists():
            container.create_container()
    expiry = datetime.now(UTC) + timedelta(days=1)
    sas = generate_container_sas("test", BUCKET, account_key=key, permission="rwdl", expiry=expiry)
    with_sas = f"BlobEndpoint={endpoint};SharedAccessSignature={sas}"
    return {"key": {"connection_string": with_key}, "sas": {"connection_string": with_sas}}


@pytest.fixture
def gcs(monkeypatch):
    # Otherwise gcsfs asks for the bucket's type over gRPC, which the fake does not speak.
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    with FakeGcs() as server:
        yield server
        server.shutdown()
