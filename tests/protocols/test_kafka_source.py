"""The `kafka` source, on librdkafka's mock cluster."""

import asyncio
import contextlib
import json
import socket
import struct

import google_crc32c
import pytest
from confluent_kafka import KafkaError

from sharedpq.base.tasks import monotonic
from sharedpq.node.shutdown import ShutdownPlan
from sharedpq.operations.peeking import Search
from sharedpq.protocols.kafka import member
from sharedpq.protocols.kafka.records import Reading, blocks_of
from sharedpq.relay.config.registry import SOURCES
from tests.support.kafka import OFFSET_COMMIT, MockKafka
from tests.support.live import running_relay, until
from tests.support.sending import dead_letters
from tests.support.sources import ListIntake

SHORT_POLL = {"max.poll.interval.ms": 2000}


@pytest.fixture
def kafka():
    with MockKafka() as cluster:
        yield cluster


class BlockIntake(ListIntake):
    def __init__(self):
        super().__init__()
        self.blocks = []

    async def accept(self, blocks, attributes=b"", timeout=None):
        await super().accept(blocks)
        self.blocks += blocks

    @property
    def ids(self):
        return [id for block in self.blocks for id in block.ids()]


@contextlib.asynccontextmanager
async def consuming(keys, *, is_blocked=False):
    """Yield the intake of a running source, which stops cleanly."""
    intake = BlockIntake()
    intake.is_open.clear() if is_blocked else None
    source = SOURCES.find("kafka").parse(keys).build(intake)
    await source.start()
    try:
        yield intake
    finally:
        await source.wind_down(plan := ShutdownPlan.starting(monotonic(), 4))
        await source.stop(plan.handed_off_by)
    assert not intake.tasks.crashed.done()
    assert intake.memory.used == 0


@pytest.fixture
def rebalances(monkeypatch):
    """Each assignment and revocation that is not empty, with its number of partitions."""
    seen = []
    for name in "_on_assign", "_on_revoke":

        def note(self, consumer, partitions, name=name, call=getattr(member.Member, name)):  # noqa: B008
            call(self, consumer, partitions)
            seen.extend([(name[4:], len(partitions))] if partitions else [])

        monkeypatch.setattr(member.Member, name, note)
    return seen


def numbered(first, end):
    return [b"event-%d" % number for number in range(first, end)]


async def test_a_block_that_outlasts_the_poll_interval_causes_no_rebalance_no_commit_and_no_repeat(kafka, rebalances):
    topic = kafka.new_topic()
    kafka.produce(topic, numbered(0, 10))
    async with consuming(kafka.source(topic, **SHORT_POLL), is_blocked=True) as intake:
        await until(lambda: intake.waiting)
        kafka.produce(topic, numbered(10, 20))
        await asyncio.sleep(4)  # librdkafka's own clock must pass the interval, and it looks once a second.
        assert (kafka.committed(topic), intake.waiting) == (0, 1)
        intake.is_open.set()
        await until(lambda: kafka.committed(topic) == 20)
        assert (intake.events, rebalances) == (numbered(0, 20), [("assign", 1)])


async def test_pausing_again_and_again_skips_and_repeats_nothing(kafka, monkeypatch):
    monkeypatch.setattr(member, "PAUSE_AFTER", 0)
    monkeypatch.setattr(member, "MAX_RECORDS", 300)
    topic = kafka.new_topic(partitions=3)
    for partition in range(3):
        kafka.produce(topic, numbered(1000 * partition, 1000 * partition + 1000), partition=partition)
    async with consuming(kafka.source(topic)) as intake:
        await until(lambda: kafka.committed(topic, partitions=3) == 3000)
    assert sorted(intake.events, key=lambda event: int(event[6:]) // 1000) == numbered(0, 3000)


async def test_a_stop_commits_what_is_safe_and_no_more(kafka):
    topic = kafka.new_topic()
    keys = kafka.source(topic, **{"auto.commit.interval.ms": 600_000})
    kafka.produce(topic, numbered(0, 5))
    async with consuming(keys) as intake:
        await until(lambda: len(intake.events) == 5)
        intake.is_open.clear()
        kafka.produce(topic, numbered(5, 9))
        await until(lambda: intake.waiting)
        assert kafka.committed(topic) == 0
    assert kafka.committed(topic) == 5


@pytest.mark.parametrize("protocol", ["classic", "consumer"])
async def test_a_rebalance_commits_what_is_safe_and_a_blocked_member_takes_part(kafka, rebalances, protocol):
    """Only under the newer protocol is the rebalance's commit the only one.

    Under the classic one the mock, unlike a broker, begins another rebalance if a member syncs after the leader.
    """
    keys = kafka.source(topic := kafka.new_topic(partitions=2))
    if protocol == "consumer":
        kafka.call("set_group_consumer_heartbeat_interval_ms", 100)
        keys["options"] = {"group.protocol": protocol, "auto.commit.interval.ms": 600_000, "fetch.wait.max.ms": 10}
    for partition in range(2):
        kafka.produce(topic, numbered(5 * partition, 5 * partition + 5), partition=partition)
    async with consuming(keys) as first:
        await until(lambda: len(first.events) == 10)
        first.is_open.clear()
        for partition in range(2):
            kafka.produce(topic, numbered(10 + partition, 11 + partition), partition=partition)
        await until(lambda: first.waiting)
        async with consuming(keys) as second:
            await until(lambda: second.events)
            assert rebalances == [("assign", 2), ("revoke", 1), ("assign", 1)]
            first.is_open.set()
            await until(lambda: {*first.events, *second.events} == set(numbered(0, 12)))
    assert len(second.events) == 1
    assert len({*first.ids, *second.ids}) == 12


async def test_a_failed_commit_is_made_again(kafka):
    topic = kafka.new_topic()
    kafka.produce(topic, numbered(0, 3))
    kafka.fail_next(OFFSET_COMMIT, KafkaError.COORDINATOR_LOAD_IN_PROGRESS, KafkaError.OFFSET_METADATA_TOO_LARGE)
    async with consuming(kafka.source(topic)) as intake:
        await until(lambda: kafka.committed(topic) == 3)
    assert intake.events == numbered(0, 3)


async def test_latest_skips_only_what_came_before_the_groups_first_start(kafka):
    topic = kafka.new_topic()
    keys = kafka.source(topic) | {"start": "latest"}
    kafka.produce(topic, numbered(0, 3))
    async with consuming(keys) as intake:
        await until(lambda: kafka.committed(topic) == 3)
    kafka.produce(topic, numbered(3, 5))
    async with consuming(keys) as again:
        await until(lambda: len(again.events) == 2)
    assert (intake.events, again.events) == ([], numbered(3, 5))


async def test_records_that_kafka_has_discarded_are_reported_and_the_rest_are_read(kafka, caplog):
    topic = kafka.new_topic()
    kafka.produce(topic, [b"first"])
    async with consuming(kafka.source(topic) | {"start": "earliest"}, is_blocked=True) as intake:
        await until(lambda: intake.waiting)
        await asyncio.sleep(member.PAUSE_AFTER + 0.2)  # Nothing outside shows that it has paused.
        for _ in range(8):
            kafka.produce(topic, [b"x" * 900_000])
        kafka.produce(topic, [b"last"])
        intake.is_open.set()
        await until(lambda: b"last" in intake.events and "may have missed records" in caplog.text)
    assert 2 < len(intake.events) < 10


async def test_an_id_depends_on_the_cluster_the_topic_the_partition_the_time_and_the_offset(kafka):
    async def ids(cluster, topic, partition=0, timestamp=1000, group=None):
        if not group:
            cluster.new_topic(2, topic)
            cluster.produce(topic, [b"a", b"a"], partition=partition, timestamp=timestamp)
        async with consuming(cluster.source(topic) | {"group_id": group or topic}) as intake:
            await until(lambda: len(intake.events) == 2)
        return intake.ids

    first = await ids(kafka, "a")
    assert first == await ids(kafka, "a", group="again")
    assert [id.rpartition("-")[2] for id in first] == ["0", "1"]
    with MockKafka() as other:
        others = [*await ids(other, "a"), *await ids(kafka, "b")]
    for changes in {"partition": 1}, {"timestamp": 1001}:
        kafka.call("topic_delete", "a")
        kafka.new_topic(2, "a")
        kafka.produce("a", [b"a", b"a"], **{"partition": 0, "timestamp": 1000} | changes)
        others += await ids(kafka, "a", group=str(changes))
    assert len({*first, *others}) == 10


async def test_an_event_keeps_its_key_headers_and_time_from_kafka_to_kafka(kafka, tmp_path):
    topic, copy = kafka.new_topic(name="in"), kafka.new_topic(name="in.copy")
    headers = [("trace", b"\xff\x00"), ("empty", None), ("trace", b"again")]
    kafka.produce(topic, [b"a\nb", None, b""], key=b"\xff\xfe", headers=headers, timestamp=1_600_000_000_123)
    kafka.produce(topic, [b"text"], key="é", headers=[("sharedpq-id", b"upstream")])
    kafka.produce(topic, [b"empty key"], key=b"")
    kafka.produce(topic, [b"no key"])
    out = {"type": "kafka", "brokers": kafka.brokers, "topic": "{{ $topic }}.copy"}
    async with running_relay(tmp_path, {"out": out}, {"in": kafka.source(topic)}) as relay:
        await until(lambda: relay.node.queues["out"].totals.delivered.events == 6)
    originals, copies = kafka.records(topic), kafka.records(copy)
    assert [(x.key(), x.value(), x.timestamp()) for x in copies] == [
        (x.key(), x.value(), x.timestamp()) for x in originals
    ]
    assert [x.headers()[:-1] for x in copies] == [headers] * 3 + [[]] * 3
    assert [x.headers()[-1][1].split(b"-")[::2] for x in copies] == [[b"kafka", b"%d" % n] for n in range(6)]


async def test_conditions_see_the_key_and_the_chosen_events_keep_their_ids(kafka, tmp_path, endpoint):
    topic = kafka.new_topic()
    for number in range(6):
        kafka.produce(topic, [b'{"n":%d}' % number], key="odd" if number % 2 else "even")
    out = {"type": "http", "url": endpoint.url, "id_field": "id", "meta_field": "meta", "when": {"$key": "odd"}}
    async with running_relay(tmp_path, {"out": out}, {"in": kafka.source(topic)}):
        await until(lambda: len(endpoint.lines) == 3 and kafka.committed(topic) == 6)
    events = list(map(json.loads, endpoint.lines))
    assert [(x["n"], x["id"].split("-")[2], x["meta"]["topic"]) for x in events] == [
        (n, str(n), topic) for n in (1, 3, 5)
    ]


async def test_a_pulled_event_can_be_found_by_its_id(kafka):
    kafka.produce(topic := kafka.new_topic(), numbered(0, 3))
    async with consuming(kafka.source(topic)) as intake:
        await until(lambda: len(intake.events) == 3)
    found = [part.events() for block in intake.blocks for part in Search(id=intake.ids[1]).select(block)]
    assert found == [[b"event-1"]]


async def test_a_record_that_cannot_be_an_event_is_a_dead_letter(kafka, tmp_path, endpoint):
    topic = kafka.new_topic()
    kafka.produce(topic, [b"before", b"x" * 2000])
    kafka.produce(topic, [b"long header"], headers=[("h", b"x" * 60_000)])
    produce_raw(kafka, topic, raw_record(b"odd header", header=b"\xff"))
    kafka.produce(topic, [b"after"])
    out = {"type": "http", "url": endpoint.url, "format": "lines"}
    async with running_relay(tmp_path, {"out": out}, {"in": kafka.source(topic) | {"max_event": 1000}}) as relay:
        await until(lambda: kafka.committed(topic) == 5 and len(endpoint.lines) == 2)
        letters = await dead_letters(relay)
    assert (endpoint.lines, len(letters)) == ([b"before", b"after"], 3)
    assert "max_event" in letters[b"x" * 2000]
    assert "[0] at offset 2 pass 48 KB" in letters[b"long header"]
    assert "not UTF-8" in letters[b"odd header"]


def test_a_header_name_that_is_not_utf8_is_noticed_after_many_ordinary_records(kafka):
    """Python optimises a call that it has made often, and then no longer looks for an error beside its result."""
    kafka.produce(topic := kafka.new_topic(), numbered(0, 200))
    produce_raw(kafka, topic, raw_record(b"odd header", header=b"\xff"))
    blocks = blocks_of(kafka.records(topic), Reading("in", "cluster", 1000))
    assert [event for block in blocks if block.reason for event in block.events()] == [b"odd header"]


async def test_a_batch_that_cannot_be_decoded_stops_its_partition_and_no_other(kafka, caplog):
    topic = kafka.new_topic(partitions=2)
    kafka.produce(topic, [b"before"], partition=0)
    produce_raw(kafka, topic, b"this is not gzip", codec=1)
    kafka.produce(topic, [b"behind"], partition=0)
    async with consuming(kafka.source(topic)) as intake:
        await until(lambda: f"has stopped reading {topic} [0]" in caplog.text)
        kafka.produce(topic, [b"other"], partition=1)
        await until(lambda: b"other" in intake.events)
    assert (intake.events, kafka.committed(topic)) == ([b"before", b"other"], 1)


async def test_brokers_that_are_down_at_the_start_are_reported_once_and_waited_for(kafka, caplog):
    kafka.produce(topic := kafka.new_topic(), [b"a"])
    kafka.call("broker_set_down", 1)
    async with consuming(kafka.source(topic)) as intake:
        await until(lambda: "ALL_BROKERS_DOWN" in caplog.text)
        kafka.call("broker_set_up", 1)
        await until(lambda: intake.events == [b"a"])
    assert caplog.text.count("is failing") == 2 and "Connection refused" in caplog.text


async def test_each_outage_of_an_idle_topic_and_its_end_are_logged(kafka, caplog, monkeypatch):
    monkeypatch.setattr(member, "PROBE_INTERVAL", 0.05)
    caplog.set_level("INFO", "sharedpq")
    options = {"session.timeout.ms": 45_000, "reconnect.backoff.ms": 10, "reconnect.backoff.max.ms": 50}
    async with consuming(kafka.source(kafka.new_topic(), **options)):
        await until(lambda: "consumes from" in caplog.text)
        for change, words in [("broker_set_down", "is failing"), ("broker_set_up", "consumes from")] * 2:
            caplog.clear()
            kafka.call(change, 1)
            await until(lambda words=words: words in caplog.text)


async def test_commits_that_are_refused_are_logged(kafka, caplog):
    kafka.produce(topic := kafka.new_topic(), [b"a"])
    kafka.fail_next(OFFSET_COMMIT, KafkaError.GROUP_AUTHORIZATION_FAILED)
    async with consuming(kafka.source(topic)):
        await until(lambda: kafka.committed(topic) == 1)
        await until(lambda: "could not commit" in caplog.text, 5)
    assert "Group authorization failed" in caplog.text


async def test_brokers_that_hang_are_reported_when_the_session_ends(kafka, caplog):
    kafka.produce(topic := kafka.new_topic(), [b"a"])
    async with consuming(kafka.source(topic, **{"session.timeout.ms": 1000})):
        await until(lambda: kafka.committed(topic) == 1)
        kafka.cut_off()
        await until(lambda: "is failing: Consumer group session timed out" in caplog.text, 10)
        kafka.resume()


def raw_record(value, header):
    """Lengths are small enough for one byte each, doubled as Kafka writes them."""
    body = bytes([0, 0, 0, 1, 2 * len(value)]) + value + bytes([2, 2 * len(header)]) + header + b"\0"
    return bytes([2 * len(body)]) + body


def produce_raw(kafka, topic, records, codec=0):
    """Append a batch of one record that no client would write to partition 0, with version 3 of Produce."""
    checked = struct.pack(">hiqqqhii", codec, 0, 1000, 1000, -1, -1, -1, 1) + records
    batch = struct.pack(">qiibI", 0, 9 + len(checked), 0, 2, google_crc32c.value(checked)) + checked
    request = struct.pack(">hhih hhi", 0, 3, 1, 0, -1, -1, 1000)
    request += struct.pack(f">ih{len(topic)}s iii", 1, len(topic), topic.encode(), 1, 0, len(batch)) + batch
    host, _, port = kafka.brokers.partition(":")
    with socket.create_connection((host, int(port)), 30) as connection:
        connection.sendall(struct.pack(">i", len(request)) + request)
        assert connection.recv(1000)
