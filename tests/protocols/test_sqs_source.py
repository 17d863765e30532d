"""The `sqs` source, and the consumer that it shares with `s3`, against a fake that can fail."""

import asyncio
import re

import pytest
from aiohttp import web

from sharedpq.base.errors import ConfigError
from sharedpq.base.memory import MemoryBudget
from sharedpq.base.tasks import monotonic
from sharedpq.base.units import KB, MB
from sharedpq.payload.known import EVENT_TIME, known
from sharedpq.protocols.sqs import source as sqs
from sharedpq.transport.sqs import consumer
from tests.protocols.aws_peers import logged, pulling
from tests.support.fake_aws import fake_aws, sqs_error
from tests.support.live import running_relay, until
from tests.support.sources import settings_of

URL = "https://sqs.eu-west-1.amazonaws.com/123456789012/logs"


@pytest.fixture
async def aws(monkeypatch):
    monkeypatch.setattr(consumer, "RETRY_LIMIT", 0.05)
    monkeypatch.setattr(sqs, "BLOCKED_AFTER", 60)
    async with fake_aws() as server:
        yield server


@pytest.mark.parametrize(
    ("host", "region"),
    [
        ("sqs.eu-west-1.amazonaws.com", "eu-west-1"),
        ("SQS.cn-north-1.amazonaws.com.cn", "cn-north-1"),
        ("sqs-fips.us-gov-west-1.amazonaws.com", "us-gov-west-1"),
        ("vpce-0a1b-c2.sqs.ap-southeast-2.vpce.amazonaws.com", "ap-southeast-2"),
        ("eu-north-1.queue.amazonaws.com", "eu-north-1"),
        ("sqs.example.com:9324", None),
    ],
)
def test_the_region_is_that_of_the_queues_url_unless_one_is_given(host, region):
    keys = {"type": "sqs", "queue_url": f"https://{host}/123456789012/logs/"}
    assert settings_of(keys).queue_options.region == region
    assert settings_of(keys | {"options": {"region": "us-west-2"}}).queue_options.region == "us-west-2"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"queue_url": "arn:aws:sqs:eu-west-1:123456789012:logs"}, "queue_url: is not a queue's URL"),
        ({"queue_url": "https://id:s3cret@host/1/logs"}, "queue_url: is not a queue's URL"),
        ({"visibility_timeout": "1s"}, "visibility_timeout: must be whole seconds"),
        ({"options": {"access_key_id": "id"}}, "options.secret_access_key: is required"),
        ({"options": {"secret_access_key": "s3cret"}}, "options.access_key_id: is required"),
        ({"options": {"endpoint_url": "host:4566"}}, "options.endpoint_url: write it like"),
        ({"options": {"profile": "absent"}}, "options.profile: there is no AWS profile 'absent'"),
    ],
)
def test_a_wrong_setting_is_named(keys, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)) as raised:
        settings_of({"type": "sqs", "queue_url": URL} | keys).check()
    assert "s3cret" not in str(raised.value)


async def test_a_message_keeps_its_bytes_its_time_and_its_id(aws):
    bodies = [b'{\r\n "a": 1\n}\n', "é".encode(), b"same", b"same"]
    messages = [aws.send(body) for body in bodies]
    aws.entry_error = lambda operation, message: ("ReceiptHandleIsInvalid", True)
    async with pulling(aws.keys("sqs")) as lone:
        await until(lambda: aws.calls["DeleteMessageBatch"])
        aws.entry_error = lambda operation, message: None
        await until(lambda: not lone.source._held)
        aws.show(messages[2])
        await until(lambda: messages[2].is_deleted)
    assert lone.intake.events == [*bodies, b"same"]
    assert len(set(ids := lone.intake.ids)) == 4 and ids[4] == ids[2] and re.fullmatch(r"sqs-\w{32}-0", ids[0])
    assert known(lone.intake.blocks[0], EVENT_TIME, int) == [1_700_000_000_123_000_000] * 4


async def test_one_write_takes_all_that_came_during_the_last(aws):
    bodies = [aws.send(b"%d" % number).body.encode() for number in range(300)]
    async with pulling(aws.keys("sqs", max_messages=200), is_open=False) as lone:
        await until(lambda: len(lone.source._held) == 200)
        assert len(list(aws.visible())) == 100 and not aws.calls["DeleteMessageBatch"]
        lone.intake.is_open.set()
        await until(lambda: not aws.messages)
    assert sorted(lone.intake.events) == sorted(bodies)
    assert sum(block.count for block in lone.intake.writes[1]) == 190


async def test_a_blocked_source_stops_receiving(aws, monkeypatch):
    monkeypatch.setattr(sqs, "BLOCKED_AFTER", 0.01)
    aws.send(b"first")
    async with pulling(aws.keys("sqs", visibility_timeout=2), is_open=False) as lone:
        await until(lambda: aws.calls["ChangeMessageVisibilityBatch"])
        assert aws.calls["ReceiveMessage"] <= 2
        aws.send(b"second")
        lone.intake.is_open.set()
        await until(lambda: not aws.messages)
    assert lone.intake.events == [b"first", b"second"]


async def test_large_messages_are_held_to_the_memory_budget(aws):
    for _ in range(100):
        aws.send(b"x" * 100 * KB)
    async with pulling(aws.keys("sqs", visibility_timeout=2), is_open=False, memory=MemoryBudget(16 * MB)) as lone:
        await until(lambda: aws.calls["ChangeMessageVisibilityBatch"])
        held = 100 - len(list(aws.visible()))
        assert held * 100 * KB <= lone.intake.memory.receiving.used <= 4 * MB
        lone.intake.is_open.set()
        await until(lambda: not aws.messages)
    assert len(lone.intake.events) == 100


async def test_a_message_that_comes_again_while_it_waits_is_stored_once_and_deleted_by_its_new_receipt(aws):
    message = aws.send(b"one")
    async with pulling(aws.keys("sqs"), is_open=False) as lone:
        await until(lambda: lone.intake.waiting)
        aws.show(message)
        aws.send(b"two")
        await until(lambda: len(lone.source._held) == 2)
        lone.intake.is_open.set()
        await until(lambda: not aws.messages)
    assert (lone.intake.events, message.receive_count) == ([b"one", b"two"], 2)


async def test_an_entry_that_fails_inside_a_200_is_tried_again(aws, caplog):
    messages = [aws.send(body) for body in (b"a", b"b", b"c")]
    failures = iter([("InternalError", False)] * 2)
    aws.entry_error = lambda operation, message: next(failures, None) if message is messages[1] else None
    async with pulling(aws.keys("sqs")) as lone:
        await until(lambda: not aws.messages, 10)
    assert lone.intake.events == [b"a", b"b", b"c"]
    assert "InternalError" in logged(caplog, "cannot_delete")[0]


async def test_a_message_that_is_too_large_is_left_for_longer_each_time_with_the_rest_of_its_group(aws, caplog):
    sent = [(b"a1", "a"), (b"x" * 101, "a"), (b"b1", "b"), (b"a3", "a")]
    _, large, _, behind = [aws.send(body, group) for body, group in sent]
    async with pulling(aws.keys("sqs", "q.fifo", max_event=100)) as lone:
        for delay in 60, 120:
            await until(lambda: large.hidden_for and len(aws.messages) == 2 and not lone.source._held)
            assert (large.hidden_for, behind.hidden_for, lone.intake.events) == (delay, delay, [b"a1", b"b1"])
            if delay == 120:
                await lone.update(max_event=101)
            aws.show(large)
            aws.show(behind)
        await until(lambda: not aws.messages)
    assert lone.intake.events[2:] == [b"x" * 101, b"a3"]
    assert [large.id in text and "max_event" in text for text in logged(caplog, "message_left")] == [True, True]


async def test_a_message_that_is_too_large_can_become_a_dead_letter(aws):
    for body in b"a", b"x" * 101, b"b":
        aws.send(body)
    async with pulling(aws.keys("sqs", max_event=100, on_invalid="dead_letter")) as lone:
        await until(lambda: not aws.messages)
    assert (lone.intake.events, lone.intake.letters) == ([b"a", b"b"], [b"x" * 101])


async def test_a_stop_gives_back_what_is_not_safe_and_what_a_poll_in_flight_brings(aws):
    aws.poll_seconds, waiting = 30, aws.send(b"waits")
    async with pulling(aws.keys("sqs"), is_open=False) as lone:
        await until(lambda: lone.intake.waiting and aws.polls)
        stop = asyncio.create_task(lone.source.stop(monotonic() + 2))
        await until(lambda: waiting.hidden_for == 0)  # The poll takes this one again.
        await stop
    assert (waiting.receive_count, list(aws.visible()), lone.intake.events) == (2, [waiting], [])


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (lambda: sqs_error(400, "AWS.SimpleQueueService.NonExistentQueue"), "the queue does not exist"),
        (lambda: sqs_error(403, "AccessDenied", "no sqs:ReceiveMessage\n"), "no sqs:ReceiveMessage\\n"),
        (lambda: web.Response(status=502, text="<html>"), "SQS answered HTTP 502"),
        (lambda: web.json_response({"Messages": [{"Body": "x"}]}), "did not answer as SQS does"),
    ],
)
async def test_a_failure_is_logged_once_and_outlived(aws, caplog, reply, cause):
    async def fail(operation, request, body):
        return reply() if aws.calls[operation] <= 3 and operation == "ReceiveMessage" else None

    aws.on_call, message = fail, aws.send(b"a")
    async with pulling(aws.keys("sqs")):
        await until(lambda: message.is_deleted)
    assert [cause in text for text in logged(caplog, "source") if "is failing" in text] == [True]


async def test_credentials_may_come_late_and_change_in_place(aws, caplog, monkeypatch):
    signers = []

    async def note(operation, request, body):
        signers.append(re.search(r"Credential=(\w+)/\d+/([\w-]+)/", request.headers["Authorization"]).groups())

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    aws.on_call = note
    async with pulling(keys := aws.keys("sqs")) as lone:
        await until(lambda: "no credentials" in caplog.text)
        for name in "first", "second":
            await lone.update(options=keys["options"] | {"access_key_id": name, "secret_access_key": "x"})
            await until(lambda name=name: (name, "eu-west-1") in signers)


async def test_a_server_that_does_not_wait_is_not_asked_in_a_tight_loop(aws):
    aws.poll_seconds, started = 0, monotonic()
    async with pulling(aws.keys("sqs")):
        await until(lambda: aws.calls["ReceiveMessage"] >= 6)
    assert monotonic() - started >= 4 * consumer.SHORTEST_EMPTY_POLL


@pytest.mark.parametrize("kind", ["sqs", "s3"])
async def test_a_node_that_stops_while_it_is_blocked_gives_its_messages_back(aws, tmp_path, endpoint, kind):
    endpoint.answer = lambda request, body: web.Response(status=503)
    message = aws.send(b"a") if kind == "sqs" else aws.upload("a", b"a")
    out = {"type": "http", "url": endpoint.url, "on_backpressure": "block"}
    async with running_relay(tmp_path, {"out": out}, {"in": aws.keys(kind)}, node={"shutdown_timeout": "6s"}):
        await until(lambda: endpoint.requests)
    assert list(aws.visible()) == [message]
