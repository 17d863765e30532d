"""The `kafka` destination and the options of both ends, on librdkafka's mock cluster."""

import asyncio
import io
import os

import pytest
from confluent_kafka import KafkaError, Producer

from sharedpq.base.errors import ConfigError
from sharedpq.base.threads import Inline
from sharedpq.contracts.destination import Cause, PartlySent, SendFailed, SendRefused, TargetFailed
from sharedpq.protocols.kafka import client as kafka_client
from sharedpq.protocols.kafka import producing
from sharedpq.relay.config.registry import DESTINATIONS, SOURCES
from tests.protocols.kafka_peers import LOGIN
from tests.support.kafka import PRODUCE, MockKafka
from tests.support.live import running_relay, until
from tests.support.sending import INTAKE, block_of, dead_letters, failure_of, receiver_for, send_once

SOURCE = {"type": "kafka", "brokers": "127.0.0.1:1", "topics": "t", "group_id": "g"}
DESTINATION = {"type": "kafka", "brokers": "127.0.0.1:1", "topic": "t"}


@pytest.fixture
def kafka():
    with MockKafka() as cluster:
        yield cluster


@pytest.fixture
def keys(kafka):
    return {"type": "kafka", "brokers": kafka.brokers, "topic": kafka.new_topic()}


def load(keys):
    if "topics" in keys:
        SOURCES.find("kafka").parse(keys).check()
    else:
        DESTINATIONS.find("kafka").parse(keys).build(Inline())


async def test_a_record_has_the_events_bytes_its_id_and_its_time(kafka, keys):
    events = [b'{"at":1600000000.5}', b"two\nlines \xff", b""]
    await send_once(keys | {"time_field": "at"}, *events)
    found = [(x.value(), x.key(), x.headers(), x.timestamp()[1]) for x in kafka.records(keys["topic"])]
    times = [1_600_000_000_500, INTAKE * 1000, INTAKE * 1000]
    assert found == [(events[n], None, [("sharedpq-id", b"id-%d" % n)], times[n]) for n in range(3)]


async def test_templates_choose_the_topic_and_the_key(kafka, keys):
    for name in "logs-web", "logs-a_b__", "logs-unknown":
        kafka.new_topic(name=name)
    events = [b'{"app":"web","user":7}', '{"app":"a/b é"}'.encode(), b"plain"]
    await send_once(keys | {"topic": "logs-{{ app }}", "key": "{{ user | }}"}, *events)
    found = [(x.value(), x.key()) for name in ("logs-web", "logs-a_b__", "logs-unknown") for x in kafka.records(name)]
    assert found == list(zip(events, [b"7", None, None], strict=True))


async def test_a_key_goes_to_the_partition_that_javas_clients_choose(kafka, keys):
    topic, names = kafka.new_topic(partitions=7), [b"user-%d" % number for number in range(20)]
    await send_once(keys | {"topic": topic, "key": "{{ message }}"}, *names)
    java = Producer({"bootstrap.servers": kafka.brokers, "partitioner": "murmur2"})
    for name in names:
        java.produce(topic, b"", name)
    assert java.flush(30) == 0
    java.close()
    assert len({(x.key(), x.partition()) for x in kafka.records(topic)}) == len(names)


async def test_a_producer_asks_for_every_replica_and_for_idempotence(kafka, keys, monkeypatch):
    configs, make = [], kafka_client._make
    monkeypatch.setattr(kafka_client, "_make", lambda *arguments: configs.append(arguments[2]) or make(*arguments))
    await send_once(keys | {"options": {"compression.codec": "zstd"}}, b"a")
    assert {"acks": "all", "enable.idempotence": True, "compression.type": "zstd"}.items() <= configs[-1].items()
    assert kafka.values(keys["topic"]) == [b"a"]


async def test_a_record_that_was_sent_and_never_acknowledged_is_not_delivered(kafka, keys):
    async with receiver_for(keys | {"timeout": 1.5}) as receiver:
        await receiver.send([block_of(b"first")])
        kafka.cut_off()
        with pytest.raises(SendFailed, match="did not acknowledge") as raised:
            await receiver.send([block_of(b"second")])
        assert raised.value.cause is Cause.BUSY
        kafka.resume()
        await receiver.send([block_of(b"third")])
    assert {b"first", b"third"} <= set(kafka.values(keys["topic"]))


async def test_too_few_replicas_are_waited_for(kafka, keys):
    kafka.fail_next(PRODUCE, KafkaError.NOT_ENOUGH_REPLICAS, KafkaError.NOT_LEADER_FOR_PARTITION)
    await send_once(keys, b"a", b"b")
    assert kafka.values(keys["topic"]) == [b"a", b"b"]


async def test_a_fatal_error_is_a_failed_attempt_and_the_next_has_a_new_producer(kafka, keys):
    kafka.fail_next(PRODUCE, KafkaError.OUT_OF_ORDER_SEQUENCE_NUMBER)
    async with receiver_for(keys) as receiver:
        with pytest.raises(SendFailed, match="OUT_OF_ORDER"):
            await receiver.send([block_of(b"a")])
        await receiver.send([block_of(b"a")])
    assert kafka.values(keys["topic"]) == [b"a"]


async def test_a_record_over_the_clients_limit_is_a_dead_letter_and_the_rest_keep_their_order(
    kafka, keys, tmp_path, client
):
    events = [b"before", b"x" * 1_100_000, b"after"]
    async with running_relay(tmp_path, {"out": keys}, {"in": {"type": "http", "max_event": "2MB"}}) as relay:
        async with client.post(relay.addresses["in"], data=io.BytesIO(b"\n".join(events))):
            pass
        await until(lambda: relay.node.queues["out"].totals.dead.events)
        [(letter, reason)] = (await dead_letters(relay)).items()
    assert (letter, kafka.values(keys["topic"])) == (events[1], [b"before", b"after"])
    assert "too large" in reason and "message.max.bytes" in reason


async def test_a_batch_that_the_broker_finds_too_large_makes_a_dead_letter_only_when_alone(
    kafka, keys, tmp_path, client
):
    kafka.fail_next(PRODUCE, *[KafkaError.MSG_SIZE_TOO_LARGE] * 3)  # Four records, then two, then the first alone.
    async with running_relay(tmp_path, {"out": keys | {"options": {"linger.ms": 1000}}}) as relay:
        async with client.post(relay.addresses["web"], data=b"a\nb\nc\nd"):
            pass
        totals = relay.node.queues["out"].totals
        await until(lambda: totals.dead.events + totals.delivered.events == 4)
        assert list(await dead_letters(relay)) == [b"a"]
    assert kafka.values(keys["topic"]) == [b"b", b"c", b"d"]


async def test_when_one_topic_refuses_a_batch_the_others_records_are_not_sent_again(kafka, keys):
    good, bad = kafka.new_topic(name="good"), kafka.new_topic(name="bad")
    kafka.call("partition_push_request_errors", bad, 0, PRODUCE, 3, *[KafkaError.INVALID_RECORD] * 3)
    events = [b'{"to":"%s","n":%d}' % (b"bad" if number % 2 else b"good", number) for number in range(4)]
    with pytest.raises(PartlySent) as raised:
        await send_once(keys | {"topic": "{{ to }}", "options": {"linger.ms": 1000}}, *events)
    assert (list(raised.value.refused), list(raised.value.unsent)) == ([1], [])
    assert (kafka.values(good), kafka.values(bad)) == (events[::2], events[3:])


async def test_a_lone_invalid_record_is_refused(kafka, keys):
    kafka.fail_next(PRODUCE, KafkaError.INVALID_RECORD)
    with pytest.raises(SendRefused, match="INVALID_RECORD"):
        await send_once(keys, b"a")


@pytest.mark.parametrize("code", ["UNKNOWN_TOPIC_OR_PART", "TOPIC_AUTHORIZATION_FAILED"])
async def test_a_topic_that_cannot_be_used_is_named_and_spares_the_attempt(kafka, keys, code):
    kafka.call("topic_set_error", keys["topic"], getattr(KafkaError, code))
    failure = await failure_of(keys)
    assert keys["topic"] in str(failure) and code in str(failure)
    assert (failure.cause, failure.spares_attempt) == (Cause.UNREACHED, True)


async def test_a_missing_topic_that_events_chose_holds_up_no_other(kafka, keys):
    kafka.new_topic(name="there")
    kafka.call("topic_set_error", "missing", KafkaError.UNKNOWN_TOPIC_OR_PART)
    with pytest.raises(PartlySent) as raised:
        await send_once(keys | {"topic": "{{ message }}"}, b"missing", b"there", b"missing")
    assert (raised.value.unsent, type(raised.value.failure)) == ([0, 2], TargetFailed)
    assert kafka.values("there") == [b"there"]


@pytest.mark.parametrize("trouble", ["brokers", "topic", "login"])
async def test_trouble_engages_the_queue_in_error_mode_and_nothing_is_lost(kafka, keys, tmp_path, client, trouble):
    keys |= {"queue": {"mode": "error"}, "retry": {"initial": "10ms", "max_interval": "50ms"}}
    kafka.call("broker_set_down", 1) if trouble == "brokers" else None
    kafka.call("topic_set_error", keys["topic"], KafkaError.UNKNOWN_TOPIC_OR_PART * (trouble == "topic"))
    async with running_relay(tmp_path, {"out": keys | {"options": LOGIN if trouble == "login" else {}}}) as relay:
        async with client.post(relay.addresses["web"], data=b"a\nb") as reply:
            assert reply.status == 200
        totals = relay.node.queues["out"].totals
        assert (totals.queued.events, totals.delivered.events) == (2, 0)
        kafka.call("broker_set_up", 1)
        kafka.call("topic_set_error", keys["topic"], 0)
        mended = {"out": DESTINATIONS.find("kafka").parse(keys)}
        await relay.reload(relay.config.model_copy(update={"destinations": mended}))
        await until(lambda: totals.delivered.events == 2)
    assert kafka.values(keys["topic"]) == [b"a", b"b"]


async def test_a_failed_login_spares_the_attempt(kafka, keys):
    failure = await failure_of(keys | {"options": LOGIN})
    assert "SASL" in str(failure) and failure.spares_attempt


async def test_requests_in_flight_have_producers_of_their_own_which_are_used_again(kafka, keys, monkeypatch):
    made, init = [], producing.Producing.__init__
    monkeypatch.setattr(producing.Producing, "__init__", lambda *arguments: made.append(1) or init(*arguments))
    async with receiver_for(keys) as receiver:
        for _ in range(3):
            await asyncio.gather(*(receiver.send([block_of(b"a")]) for _ in range(2)))
    assert (len(made), len(kafka.values(keys["topic"]))) == (2, 6)


def test_a_client_is_renewed_for_a_new_certificate_but_not_for_a_broken_one(certificates, monkeypatch, caplog):
    monkeypatch.setattr(kafka_client, "CHECK_INTERVAL", 0)
    options = {"security.protocol": "ssl", "ssl": {"ca": {"location": certificates.ca}}}
    settings = DESTINATIONS.find("kafka").parse(DESTINATION | {"options": options})
    made = kafka_client.Client(Producer, settings, {}, lambda error: None)
    assert not made.has_new_files()
    os.truncate(certificates.ca, 100)
    assert not made.has_new_files() and "keeps the certificates" in caplog.text
    os.replace(certificates.cert, certificates.ca)
    assert made.has_new_files()
    made.kafka.close()


@pytest.mark.parametrize(
    ("keys", "option", "value"),
    [
        (DESTINATION, "acks", 1),
        (DESTINATION, "request.required.acks", "0"),
        (DESTINATION, "topic.request.required.acks", 1),
        (DESTINATION, "default.topic.config", {"acks": 1}),
        (DESTINATION, " ACKS", 1),
        (DESTINATION, "enable.idempotence", False),
        (DESTINATION, "transactional.id", "a"),
        (DESTINATION, "queue.buffering.max.kbytes", 10**6),
        (DESTINATION, "metadata.broker.list", "127.0.0.1:2"),
        (DESTINATION, "test.mock.num.brokers", 1),
        (SOURCE, "enable.auto.commit", True),
        (SOURCE, "auto.commit.enable", True),
        (SOURCE, "enable.auto.offset.store", True),
        (SOURCE, "auto.offset.reset", "latest"),
        (SOURCE, "partition.assignment.strategy", "range"),
        (SOURCE, "queued.max.messages.kbytes", 10**6),
    ],
)
def test_an_option_that_would_weaken_the_promise_is_refused(keys, option, value):
    with pytest.raises(ConfigError, match=rf"options\.{option}.*cannot be changed"):
        load(keys | {"options": {option: value}})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (DESTINATION | {"options": {"lingr.ms": 1}}, 'No such configuration property: "lingr.ms"'),
        (SOURCE | {"options": {"on_commit": "x"}}, "on_commit"),
        (DESTINATION | {"options": {"sasl.password": "x"}}, "no effect unless security.protocol is sasl_ssl"),
        (SOURCE | {"options": {"security.protocol": "ssl", "ssl.ca.location": "/absent"}}, "ssl.ca.location failed"),
        (DESTINATION | {"brokers": "ssl://a:1"}, "write host:port alone"),
        (DESTINATION | {"brokers": []}, "brokers"),
        (DESTINATION | {"topic": "a b"}, "not a topic's name"),
        (SOURCE | {"topics": "a,b"}, "give a list"),
        (SOURCE | {"topics": ["t", "^(?!_).*"]}, r"topics: .*\(\?!_\).* is not a pattern"),
        (SOURCE | {"topics": r"^logs-\d+"}, r"write \[0-9\]"),
    ],
)
def test_a_mistake_in_the_settings_is_named(keys, message):
    with pytest.raises(ConfigError, match=message):
        load(keys)


def test_settings_as_people_write_them_are_taken():
    keys = {"brokers": "a, b:9093,[::1]", "options": {"acks": "ALL", "enable.idempotence": True}}
    settings = DESTINATIONS.find("kafka").parse(DESTINATION | keys)
    assert settings.brokers == ["a:9092", "b:9093", "[::1]:9092"]
    load(DESTINATION | {"options": keys["options"]})
    load(SOURCE | {"options": {"group.protocol": "consumer", "message.max.bytes": 5_000_000}})
