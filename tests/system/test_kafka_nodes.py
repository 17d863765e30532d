"""Real nodes at either end of librdkafka's mock cluster, with kcat at the other."""

import json
import random
import subprocess

import pytest

from sharedpq.base.units import MB
from tests.support.kafka import MockKafka
from tests.support.processes import wait_until

pytestmark = pytest.mark.system
PARTITIONS = 48  # The mock keeps only about 5 MB of each.


@pytest.fixture
def kafka():
    with MockKafka(brokers=3) as cluster:
        yield cluster


def kcat(kafka, *arguments, lines=()):
    command = ["kcat", "-b", kafka.brokers, "-q", *arguments]
    return subprocess.run(command, input=b"\n".join(lines), capture_output=True, check=True, timeout=60).stdout


@pytest.mark.parametrize("policy", ["block", "queue"])
def test_an_outage_and_a_killed_consumer_lose_nothing_and_memory_is_flat(kafka, local_fleet, receiver, policy):
    """Kafka has about 170 MB. The queue, if there is one, has room for a fifth of that."""
    topic, padding = kafka.new_topic(PARTITIONS), random.Random(0).randbytes(2000).hex().encode()
    count = PARTITIONS * 900
    kcat(kafka, "-P", "-t", topic, "-K:", lines=(b'%d:{"n":%d,"pad":"%s"}' % (n, n, padding) for n in range(count)))
    local_fleet.config["sources"] = {"in": kafka.source(topic)}
    out = {"format": "ndjson", "id_field": "id", "on_backpressure": policy, "queue": {"max_size": "32MB"}}
    local_fleet.configure(destinations={"out": out})
    ids, state = {}, {"status": 503}

    def answer(request):
        events, request.body = list(map(json.loads, request.lines)), b""
        status = state["status"] if len(ids) < state.get("until", count) else 503
        for event in events if status == 200 else ():
            ids.setdefault(event["n"], set()).add(event["id"])
        return status

    receiver.script(answer)
    first = local_fleet.start("a")
    first.wait_for("source", health="paused")
    assert (kafka.committed(topic, partitions=PARTITIONS) > 0) == (policy == "queue")
    state.update(status=200, until=count // 3)
    wait_until(lambda: len(ids) >= count // 3, "a third of the events")
    assert first.peak_memory() < 180 * MB
    first.kill()
    state.update(until=count + 1)
    second = local_fleet.start("b")
    wait_until(lambda: len(ids) == count, "every event")
    wait_until(lambda: kafka.committed(topic, partitions=PARTITIONS) == count, "every offset to be committed")
    assert second.peak_memory() < 180 * MB
    assert {len(own) for own in ids.values()} == {1} and len(set.union(*ids.values())) == count
    assert second.stop() == 0


@pytest.mark.parametrize("policy", ["block", "queue"])
def test_brokers_that_are_cut_off_and_a_killed_producer_lose_nothing(kafka, local_fleet, policy):
    topic = kafka.new_topic(3)
    out = {"type": "kafka", "brokers": kafka.brokers, "topic": topic, "timeout": "2s", "on_backpressure": policy}
    local_fleet.config["destinations"] = {"out": out | {"retry": {"initial": "100ms", "max_interval": "400ms"}}}
    local_fleet.configure(sources={"web": {"block_timeout": "1s"}})
    first, second = local_fleet.start_all("ab")
    acknowledged = first.send([b"early-%d" % number for number in range(3000)])
    wait_until(lambda: len(kafka.values(topic)) == 3000, "the first events")
    kafka.cut_off()
    late = [b"late-%d" % number for number in range(3000)]
    if policy == "queue":
        acknowledged += first.send(late)
    else:
        assert first.post(b"\n".join(late)).status == 503
    first.wait_for(containing="did not acknowledge")
    first.kill()
    kafka.resume()
    acknowledged += second.send([b"last"])
    local_fleet.wait_until_drained()
    rows = [line.split() for line in kcat(kafka, "-C", "-e", "-t", topic, "-f", "%s %h\n").splitlines()]
    assert {value for value, _ in rows} >= set(acknowledged)
    assert len({header for _, header in rows}) == len({value for value, _ in rows})
    assert all(header.startswith(b"sharedpq-id=out-") for _, header in rows)
    kafka.cut_off()
    assert second.stop() == 0
