"""The peak memory of a real node, with its default budget, under requests that are large or that expand."""

import contextlib
import gzip
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from sharedpq.base.units import KB, MB
from tests.protocols.test_otlp import logs
from tests.support.processes import request, wait_until

LONG_WAIT = 240  # These requests take up to 15 seconds of CPU, which the tests beside them compete for.
pytestmark = [pytest.mark.system, pytest.mark.timeout(LONG_WAIT + 60)]
LIMIT = 500 * MB
JSON, PROTOBUF = {"Content-Type": "application/json"}, {"Content-Type": "application/x-protobuf"}
OTLP = {"web": {"type": "otlp"}}


def field(number, content):
    """Frame a protobuf field by hand, since the library needs a gigabyte to build millions of records."""
    size, length = len(content), bytearray()
    while size > 0x7F:
        length.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([number << 3 | 2, *length, size]) + content


def export(record, count):
    return field(1, field(2, field(2, record) * count))


def large_export(record_size):
    count = 32 * MB // (record_size + 12)
    return export(field(5, field(1, b"x" * record_size)), count), count


def post_all(url, bodies, headers):
    """Post the bodies at once, gzipped, and return the statuses."""

    def post(body):
        return request("POST", url, gzip.compress(body, 1), headers, wait=LONG_WAIT).status

    with ThreadPoolExecutor(len(bodies)) as threads:
        return list(threads.map(post, bodies))


@pytest.fixture
def counted(receiver):
    """The number of lines in each request that the receiver has taken. It keeps no bodies."""
    counts = []

    def count(request):
        counts.append(request.body.count(b"\n"))
        request.body = b""
        return 200

    receiver.script(count)
    return counts


def test_otlp_requests_of_millions_of_empty_messages_are_refused(local_fleet):
    node = local_fleet.start("a", sources=OTLP)
    records, attributes = export(b"", 6 * MB), field(1, field(1, field(1, b"") * 15 * MB))
    statuses = post_all(node.url + "/v1/logs", [records, records, attributes], PROTOBUF)
    in_one_record = b'{"resourceLogs":[{"scopeLogs":[{"logRecords":[{"attributes":[%s{}]}]}]}]}' % (b"{}," * 10 * MB)
    statuses += post_all(node.url + "/v1/logs", [in_one_record], JSON)
    assert statuses == [413] * 4
    assert node.peak_memory() < LIMIT


@pytest.mark.parametrize("headers", [PROTOBUF, JSON], ids=["protobuf", "json"])
def test_small_otlp_requests_pass_a_large_one(local_fleet, counted, headers):
    body, count = large_export(100)
    if headers is JSON:
        count, record = 32 * MB // 530, b'{"body":{"stringValue":"%s"}}' % (b"x" * 500)
        body = b'{"resourceLogs":[{"scopeLogs":[{"logRecords":[%s]}]}]}' % b",".join([record] * count)
    node = local_fleet.start("a", sources={"web": {"type": "otlp", "block_timeout": "3s"}})
    url, small = node.url + "/v1/logs", []
    with ThreadPoolExecutor(1) as thread:
        large = thread.submit(request, "POST", url, body, headers)

        def send_small():
            small.append(request("POST", url, logs("s" * 20 * KB), PROTOBUF).status)
            return large.done()

        wait_until(send_small, "the large request's answer")
    assert large.result().status == 200 and set(small) == {200} and len(small) > 3
    wait_until(lambda: sum(counted) == count + len(small), "every record")
    assert node.peak_memory() < LIMIT


def test_one_node_delivers_the_large_otlp_requests_of_eight_dead_ones(local_fleet, receiver, request):
    body, count = large_export(1000)
    receiver.script(lambda request: setattr(request, "body", b"") or 503)
    stuck = {"out": {"type": "otlp", "url": receiver.url, "retry": {"initial": "1m", "max_interval": "1m"}}}
    working, local_fleet.config["destinations"] = local_fleet.config["destinations"], stuck
    for node in local_fleet.start_all("abcdefgh", sources=OTLP, orphans={"enabled": False}):
        assert post_all(node.url + "/v1/logs", [body], PROTOBUF) == [200]
        node.kill()
    local_fleet.config["destinations"], counted = working, request.getfixturevalue("counted")
    adopter = local_fleet.start("z")
    wait_until(lambda: sum(counted) >= 8 * count, "every record")
    assert sum(counted) == 8 * count
    assert adopter.peak_memory() < LIMIT


def test_a_thousand_stalled_uploads_leave_room_for_a_small_request(local_fleet):
    node = local_fleet.start("a")
    address, upload = urlsplit(node.url), b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % MB
    with contextlib.ExitStack() as stack:
        senders = [stack.enter_context(socket.create_connection((address.hostname, address.port))) for _ in range(950)]
        node.send([b"before"])
        node.pause()  # All the bytes are then there at once, which is the worst case.
        for sender in senders:
            sender.setblocking(False)
            sender.send(upload + b"x" * 900 * KB)
        node.resume()
        node.send([b"after"])
        assert node.peak_memory() < LIMIT


@pytest.mark.parametrize(
    ("kind", "path", "bodies"),
    [
        ("http", "/", [b"\n" * 31 * MB, b"[%s0]" % (b"0," * 15 * MB), b"[" * 31 * MB, b"x\n" * 15 * MB]),
        ("splunk_hec", "/services/collector", [b"{}" * 15 * MB, b'{"event":' * 3 * MB, b'{"event":1}\n' * 100_000]),
    ],
    ids=["http", "splunk_hec"],
)
def test_millions_of_tiny_or_nested_values_are_sorted_in_bounded_memory(local_fleet, counted, kind, path, bodies):
    keys = {"type": kind, "on_invalid": "dead_letter", "block_timeout": f"{LONG_WAIT}s"}
    node = local_fleet.start("a", sources={"web": keys})
    assert post_all(node.url + path, bodies, JSON) == [200] * len(bodies)
    assert node.peak_memory() < LIMIT
