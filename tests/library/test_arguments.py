"""What a user is told about a mistake, and which names are public."""

import json
import subprocess
import sys
from importlib.resources import files

import pytest

import sharedpq
from sharedpq._library.options import LibraryQueueSettings, QueueOptions

SHARED_NAMES = {"Batch", "Node", "Queue", "open", "send", "status"}


@pytest.mark.parametrize("open_", [sharedpq.open, sharedpq.aio.open])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"treshold": "2m"}, "treshold: unknown argument; did you mean 'threshold'"),
        ({"compression": "zstd"}, r"give it to node.queue\(\)"),
        ({"threshold": "soon"}, "threshold: 'soon' is not a duration"),
        ({"threshold": 5}, "at least three heartbeats"),
        ({"node": "a/b"}, "not a valid name"),
        ({"adopt": False, "enabled": True}, "adopt: contradicts enabled"),
        ({"poll_interval": 0}, "poll_interval: must be more than 0"),
        ({"on_shutdown": "kep"}, "did you mean 'keep'"),
    ],
)
def test_open_names_a_bad_argument_and_makes_no_store(path, open_, options, message):
    with pytest.raises(sharedpq.ConfigError, match=message):
        open_(path, **options)
    assert not path.exists()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("q", {"compresion": "zstd"}, "did you mean 'compression'"),
        ("q", {"compression": "zst"}, "did you mean 'zstd'"),
        ("q", {"threshold": "2m"}, r"give it to open\(\)"),
        ("q", {"max_size": "lots"}, "max_size: 'lots' is not a size"),
        ("q", {"ack_timeout": 0}, "ack_timeout: must be more than 0"),
        ("q", {"max_attempts": 0}, "max_attempts: should be greater than 0"),
        ("q", {"retry_backoff": "soon"}, "retry_backoff: 'soon' is not a duration"),
        ("q", {"drain_rate": 10}, "newest_first"),
        ("a/b", {}, "not a valid name"),
        ("source.web", {}, "reserved"),
        (7, {}, "a name is a str"),
    ],
)
def test_queue_names_a_bad_argument(node, name, options, message):
    with pytest.raises(sharedpq.ConfigError, match=message):
        node.queue(name, **options)


def test_a_queues_options_are_fixed_by_the_first_call(node):
    node.queue("q", compression="zstd").put(b"a")
    node.queue("q", compression="zstd").put(b"b")
    assert len(node.queue("q").get(timeout=20)) == 2
    with pytest.raises(sharedpq.ConfigError, match="other options"):
        node.queue("q", compression="gzip")


@pytest.mark.parametrize("arguments", [{"timeout": -1}, {"timeout": "5"}, {"max_events": 0}, {"max_events": 1.5}])
def test_get_names_a_bad_argument(queue, arguments):
    with pytest.raises(sharedpq.ConfigError, match=next(iter(arguments))):
        queue.get(**arguments)


def test_a_place_that_cannot_be_a_store_is_named(path):
    with pytest.raises(sharedpq.ConfigError, match="mount it"):
        sharedpq.open("nfs://server/export")
    with pytest.raises(sharedpq.StoreUnavailable, match="no sharedpq store"):
        sharedpq.open(path, id="0" * 32)
    path.write_text("a file")
    with pytest.raises(sharedpq.StoreUnavailable, match="not a directory"):
        sharedpq.open(path)


def test_the_newer_names_of_options_work_as_the_older_ones(node, path):
    store_id = sharedpq.status(path)["store"]["id"]
    with sharedpq.open(path, node="other", store_id=store_id, id=store_id, adopt=False):
        leases = [json.loads(file.read_bytes()) for file in (path / "nodes").glob("other*")]
        assert [lease["adopts"] for lease in leases] == [False]
    with pytest.raises(sharedpq.ConfigError, match="has the id"):
        sharedpq.open(path, store_id="0" * 32)


def test_every_queue_setting_is_an_argument():
    assert set(QueueOptions.__annotations__) == set(LibraryQueueSettings.model_fields)


def test_the_public_names():
    errors = {"Closed", "ConfigError", "Error", "QueueFull", "StoreUnavailable"}
    assert set(sharedpq.__all__) == errors | SHARED_NAMES | {"DeadLetter", "Event", "LoggingHandler", "Stats", "aio"}
    assert all(issubclass(getattr(sharedpq, name), sharedpq.Error) for name in errors)
    assert files("sharedpq").joinpath("py.typed").is_file()


def test_the_public_members(node, queue):
    def members(thing):
        return {name for name in dir(thing) if not name.startswith("_")}

    queue.put(b"one")
    batch = queue.get()
    assert set(sharedpq.aio.__all__) == SHARED_NAMES
    assert members(node) == {"id", "queue", "close"}
    assert members(queue) == {"name", "put", "put_many", "flush", "get", "stats", "dead_letters", "replay_dead_letters"}
    assert members(batch) == {"ack", "nack", "reject", "extend"}
    assert members(batch[0]) == {"data", "id", "time", "json"}


@pytest.mark.parametrize("name", ["Batch", "Node", "Queue"])
def test_both_libraries_have_the_same_methods(name):
    def methods(module):
        return {method for method in dir(getattr(module, name)) if not method.startswith("_")}

    assert methods(sharedpq) == methods(sharedpq.aio) != set()


def test_importing_loads_no_network_library():
    code = "import sys, sharedpq; print(*{'boto3', 'botocore', 'aiohttp', 'fsspec'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
