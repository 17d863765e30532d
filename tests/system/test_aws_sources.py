"""Real nodes that pull from LocalStack, with their destination down, killed, and with an object of a gigabyte."""

import gzip
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sharedpq.base.units import KB, MB
from sharedpq.format.block import count_lines
from tests.support.aws_queue import AwsQueue
from tests.support.fake_aws import record
from tests.support.processes import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("aws")]


class Origins:
    """A queue of messages and a bucket, which one node reads at once. Neither queue hides messages by itself."""

    def __init__(self, endpoint, fleet, **destination):
        self.queues = messages, bucket = [AwsQueue(endpoint, VisibilityTimeout="0") for _ in range(2)]
        self.sent = {f"m{number}" for number in range(300)} | {f"o{number}" for number in range(4000)}
        messages.send([_event(f"m{number}") for number in range(300)])
        bucket.make_bucket()
        for start in range(0, 4000, 200):
            bucket.upload(f"{start}.log", b"\n".join(_event(f"o{number}") for number in range(start, start + 200)))
        wait_until(lambda: bucket.counts() == (21, 0), "the notifications")
        sources = {
            "messages": messages.keys("sqs", visibility_timeout="4s", max_messages=50),
            "objects": bucket.keys("s3", visibility_timeout="4s", concurrency=4),
        }
        fleet.configure(sources=sources, destinations={"out": {"format": "ndjson", "id_field": "id"} | destination})

    def counts(self):
        return [queue.counts() for queue in self.queues]

    def wait_until_delivered(self, receiver):
        """Return the name and id of each event that has arrived."""

        def arrived():
            return [(event["name"], event["id"]) for event in map(json.loads, receiver.lines)]

        wait_until(lambda: all(queue.is_empty() for queue in self.queues), "empty queues", interval=0.3)
        wait_until(lambda: {name for name, _ in arrived()} == self.sent, "every event", interval=0.3)
        return arrived()


def _event(name):
    return b'{"name":"%s","text":"%s"}' % (name.encode(), b"x" * 200)


# The messages alone overfill this queue, so both sources are blocked, whichever is quicker.
POLICIES = {"block": {"on_backpressure": "block"}, "queue": {"queue": {"max_size": "48KB"}}}


@pytest.mark.parametrize("policy", POLICIES)
def test_a_block_that_outlasts_the_visibility_timeout_repeats_nothing(
    localstack_endpoint, local_fleet, receiver, policy
):
    origins = Origins(localstack_endpoint, local_fleet, **POLICIES[policy])
    receiver.down()
    node = local_fleet.start("a")
    wait_until(lambda: receiver.requests and origins.counts()[1][1] == 4, "four notifications in hand")
    history = []

    def both_are_paused():
        history.append(([visible for visible, _ in origins.counts()], node.peak_memory()))
        return len(node.log("source", health="paused")) == 2

    # That is logged after a wait of 5 seconds. A message whose 4 had run out would be counted as visible again.
    wait_until(both_are_paused, "both sources to pause", interval=0.3)
    both_are_paused()
    for visible in zip(*(visible for visible, _ in history), strict=True):
        assert list(visible) == sorted(visible, reverse=True)
    assert history[-1][0][1] > 0 and origins.counts()[0][1] <= 50
    assert history[-1][1] < history[len(history) // 2][1] + 5 * MB
    receiver.up()
    arrived = origins.wait_until_delivered(receiver)
    assert len(arrived) == len({id for _, id in arrived}) == len(origins.sent)
    assert node.stop() == 0 and not node.log(containing="cannot keep")


@pytest.mark.parametrize("policy", POLICIES)
def test_a_killed_node_loses_nothing_and_a_repeat_has_the_same_id(localstack_endpoint, local_fleet, receiver, policy):
    origins = Origins(localstack_endpoint, local_fleet, **POLICIES[policy])
    receiver.down()  # It has read each request, though, so those are compared too.
    node = local_fleet.start("a")
    wait_until(lambda: receiver.requests and all(hidden for _, hidden in origins.counts()), "messages in hand")
    node.kill()
    receiver.up()
    local_fleet.start("b")
    origins.wait_until_delivered(receiver)
    seen = [(event["name"], event["id"]) for request in receiver.requests for event in map(json.loads, request.lines)]
    assert len(seen) > len(set(seen)) == len({id for _, id in seen}) == len(origins.sent)


PART, PARTS = (b"x" * (KB - 1) + b"\n") * 16 * KB, 64


class Gigabyte(BaseHTTPRequestHandler):
    """Stands for a bucket with one object, which it makes up as it sends it."""

    def do_GET(self):
        self.send_response(200)
        self.send_header("ETag", '"e"')
        self.send_header("Content-Length", str(PARTS * len(PART)))
        self.end_headers()
        for _ in range(PARTS):
            self.wfile.write(PART)


@pytest.fixture(params=["generated", "gzip", *["localstack"] * bool(os.environ.get("BIG_BACKLOG_ON_LOCALSTACK"))])
def gigabyte(request, localstack_endpoint):
    """Yield a queue that announces the object, and the bucket's endpoint. Only on request is it uploaded unpacked."""
    queue = AwsQueue(localstack_endpoint)
    if request.param == "generated":
        queue.send([json.dumps({"Records": [record("huge.log")]}).encode()])
        with ThreadingHTTPServer(("127.0.0.1", 0), Gigabyte) as server:
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            yield queue, f"http://127.0.0.1:{server.server_port}"
            server.shutdown()
        return
    queue.make_bucket()
    if request.param == "gzip":
        queue.upload("huge.log.gz", gzip.compress(PART) * PARTS)
        yield queue, localstack_endpoint
        return
    place = {"Bucket": queue.name, "Key": "huge.log"}
    upload = place | {"UploadId": queue.s3.create_multipart_upload(**place)["UploadId"]}
    parts = [
        {"PartNumber": number, "ETag": queue.s3.upload_part(**upload, PartNumber=number, Body=PART)["ETag"]}
        for number in range(1, PARTS + 1)
    ]
    queue.s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})
    yield queue, localstack_endpoint
    queue.s3.delete_object(**place)


@pytest.mark.timeout(600)
def test_an_object_of_a_gigabyte_passes_in_under_300_mb(gigabyte, local_fleet, receiver):
    (queue, bucket_endpoint), counts = gigabyte, []

    def count(request):
        counts.append(count_lines(request.body))
        request.body = b""
        return 200

    receiver.script(count)
    source = queue.keys("s3", options={"endpoint_url": queue.endpoint, "s3_endpoint_url": bucket_endpoint})
    node = local_fleet.start("a", sources={"in": source}, destinations={"out": {"on_backpressure": "block"}})
    wait_until(queue.is_empty, "the notification to be deleted", 400, 0.5)
    assert sum(counts) == PARTS * count_lines(PART) and node.peak_memory() < 300 * MB
