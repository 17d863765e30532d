"""What Kafka costs in CPU, on librdkafka's mock cluster. That says nothing of a real broker's speed."""

import time
from functools import partial

from benchmarks.measure import Row, Sample, cpu_seconds, events, megabytes
from benchmarks.relay import SYNCED, end_to_end, start_node, wrk
from benchmarks.sink import Sink
from tests.support.kafka import MockKafka
from tests.support.processes import Processes, wait_until

PARTITIONS, EACH = 48, 12_000  # The mock keeps only about 5 MB of a partition.


def consume(per_millisecond: int, has_keys: bool, processes: Processes) -> Sample:
    """An id needs a digest for each record time, so the number of records that share one matters."""
    values = events(EACH)
    with MockKafka() as kafka, Sink() as sink:
        topic = kafka.new_topic(PARTITIONS)
        for partition in range(PARTITIONS):
            times = (1_700_000_000_000 + number // per_millisecond for number in range(EACH))
            more = (
                {"key": b"user-%d" % at, "headers": [("trace", b"%032d" % at)]} if has_keys else {}
                for at in range(EACH)
            )
            each = [{"timestamp": at, **rest} for at, rest in zip(times, more, strict=True)]
            kafka.produce(topic, values, each=each, partition=partition)
        kafka.cut_off()
        node = start_node(processes, sink, only_sources={"in": kafka.source(topic)})
        return end_to_end(node, sink, lambda: kafka.resume() or PARTITIONS * EACH)


def produce(processes: Processes) -> Sample:
    with MockKafka() as kafka, Sink() as sink:
        topic = kafka.new_topic(3)
        out = {"type": "kafka", "brokers": kafka.brokers, "topic": topic, "queue": {"max_size": "64MB"}}
        node = start_node(processes, sink, destinations={"out": out})
        cpu, started = cpu_seconds(node.pid), time.monotonic()
        count = 1000 * wrk(processes, node.url, 1000, 4).requests
        wait_until(lambda: kafka.written(topic, 3) >= count, "every record")
        count, seconds, cpu = kafka.written(topic, 3), time.monotonic() - started, cpu_seconds(node.pid) - cpu
        return Sample(count / seconds, cpu / count * 1e6, megabytes(node.peak_memory()))


def rows() -> list[Row]:
    commit = "fsync before the commit"
    return [
        Row("Kafka to HTTP, 100 records a millisecond", "events/s", partial(consume, 100, False), commit),
        Row("The same, each with its own time, key and header", "events/s", partial(consume, 1, True), commit),
        Row("HTTP to Kafka", "events/s", produce, SYNCED),
    ]
