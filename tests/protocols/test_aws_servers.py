"""The `sqs` and `s3` sources on LocalStack, and on moto for the notifications that SNS and EventBridge wrap."""

import asyncio
import gzip
import json

import pytest

from sharedpq.base.tasks import monotonic
from sharedpq.format.codecs import zstd
from sharedpq.transport.sqs import calls
from tests.protocols.aws_peers import logged, pulling
from tests.support.aws_queue import AwsQueue
from tests.support.live import until
from tests.support.processes import wait_until
from tests.support.s3 import s3_client

AWKWARD_KEY = "day=1/a b+c é.log"


@pytest.fixture(autouse=True)
def short_polls(monkeypatch):
    monkeypatch.setattr(calls, "POLL_SECONDS", 0)


async def eventually(condition):
    await asyncio.to_thread(wait_until, condition, "the queue's counts", 30, 0.1)


async def test_a_fifo_queue_keeps_its_order_across_a_blocked_stop(localstack_endpoint):
    queue = AwsQueue(localstack_endpoint, fifo=True, VisibilityTimeout="600")
    groups = {name: [b"%s %d" % (name.encode(), number) for number in range(25)] for name in "ab"}
    for name, bodies in groups.items():
        queue.send(bodies, MessageGroupId=name)
    async with pulling(queue.keys("sqs"), is_open=False) as blocked:
        await until(lambda: blocked.intake.waiting)
        await blocked.source.stop(monotonic() + 2)
    assert queue.counts() == (50, 0)
    async with pulling(queue.keys("sqs")) as lone:
        await eventually(queue.is_empty)
    assert {name: [x for x in lone.intake.events if x.startswith(name.encode())] for name in groups} == groups


async def test_a_queue_that_is_missing_is_reported_and_then_used(localstack_endpoint, caplog):
    queue = AwsQueue(localstack_endpoint)
    queue.sqs.delete_queue(QueueUrl=queue.url)
    async with pulling(queue.keys("sqs")) as lone:
        await until(lambda: "the queue does not exist" in caplog.text)
        queue.sqs.create_queue(QueueName=queue.name)
        queue.send([b"late"])
        await until(lambda: lone.intake.events == [b"late"])


@pytest.mark.parametrize("versioned", [False, True])
async def test_a_buckets_own_notifications(localstack_endpoint, caplog, versioned):
    queue = AwsQueue(localstack_endpoint)
    queue.make_bucket(versioned=versioned)
    queue.upload(AWKWARD_KEY, b"plain\n")
    queue.upload("a.gz", gzip.compress(b"gzip"), ContentEncoding="gzip")
    queue.upload("a.json.zst", zstd.compress(b'["zstd"]'))
    queue.upload("folder/", b"")
    queue.upload("twice", b"old")
    queue.upload("twice", b"new")
    version = queue.upload("gone", b"gone").get("VersionId")
    queue.s3.delete_object(Bucket=queue.name, Key="gone", **{"VersionId": version} if versioned else {})
    queue.upload("corrupt.gz", gzip.compress(b"corrupt")[:15])
    await eventually(lambda: queue.counts() == (10, 0))  # With the test event and the removal.
    async with pulling(queue.keys("s3")) as lone:
        await eventually(lambda: queue.counts() == (0, 1) and logged(caplog, "message_left"))
    first_of_two = b"old" if versioned else b"new"
    assert sorted(lone.intake.events) == sorted([b"plain", b"gzip", b'"zstd"', first_of_two, b"new"])
    assert len(set(lone.intake.ids)) == 4 + versioned
    assert AWKWARD_KEY in {json.loads(block.attributes)["key"] for block in lone.intake.blocks}
    assert ["/gone" in text for text in logged(caplog, "object_gone")] == [True]
    assert ["/corrupt.gz" in text for text in logged(caplog, "message_left")] == [True]


@pytest.mark.parametrize("path", ["sns", "sns, raw", "eventbridge", "eventbridge, sns"])
async def test_wrapped_notifications(moto_endpoint, path):
    queue = AwsQueue(moto_endpoint)
    first = AwsQueue(moto_endpoint) if path == "eventbridge, sns" else queue
    if "sns" in path:
        sns, raw = s3_client(moto_endpoint, "sns"), {"RawMessageDelivery": str("raw" in path).lower()}
        topic = sns.create_topic(Name=queue.name)["TopicArn"]
        sns.subscribe(TopicArn=topic, Protocol="sqs", Endpoint=queue.arn, Attributes=raw)
    if "eventbridge" in path:
        bridge = s3_client(moto_endpoint, "events")
        pattern = {"source": ["aws.s3"], "detail": {"bucket": {"name": [queue.name]}}}
        bridge.put_rule(Name=queue.name, EventPattern=json.dumps(pattern))
        bridge.put_targets(Rule=queue.name, Targets=[{"Id": "only", "Arn": first.arn}])
        queue.make_bucket({"EventBridgeConfiguration": {}})
    else:
        queue.make_bucket({"TopicConfigurations": [{"TopicArn": topic, "Events": ["s3:ObjectCreated:*"]}]})
    queue.upload(AWKWARD_KEY, gzip.compress(b"one\ntwo\n"))
    if first is not queue:  # moto's rules cannot lead to a topic, so the test carries the event there.
        sns.publish(TopicArn=topic, Message=first.sqs.receive_message(QueueUrl=first.url)["Messages"][0]["Body"])
    async with pulling(queue.keys("s3")) as lone:
        await eventually(queue.is_empty)
    assert lone.intake.events == [b"one", b"two"]
