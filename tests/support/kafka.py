"""librdkafka's mock cluster, in a process of its own so that a signal can cut it off, and plain clients of it.

The mock keeps only about 5 MB of a partition, takes records of any size, has no TLS or SASL, and stores a retry of an
idempotent producer twice. Run as a program, this file is the cluster: it takes calls on standard input.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Producer, TopicPartition

PRODUCE, FETCH, OFFSET_COMMIT, JOIN_GROUP = 0, 1, 8, 11  # Kafka's numbers for its requests.
# With these a group soon forms, and soon notices a death. The mock waits for about a session in each rebalance.
QUICK_GROUP = {"session.timeout.ms": 2000, "heartbeat.interval.ms": 100, "auto.commit.interval.ms": 20}
QUICK_GROUP |= {"fetch.wait.max.ms": 10}


def _serve(brokers):
    """Make each call `rd_kafka_mock_<name>(cluster, *arguments)`, until the input ends."""
    maps = Path("/proc/self/maps").read_text().split()
    library = ctypes.CDLL(next(path for path in maps if "/librdkafka" in path))
    for name in "new", "conf_new", "mock_cluster_new", "mock_get_requests":
        getattr(library, f"rd_kafka_{name}").restype = ctypes.c_void_p
    library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
    config, words = ctypes.c_void_p(library.rd_kafka_conf_new()), ctypes.create_string_buffer(512)
    library.rd_kafka_conf_set(config, b"log_level", b"0", words, ctypes.c_size_t(512))
    handle = ctypes.c_void_p(library.rd_kafka_new(0, config, words, ctypes.c_size_t(512)))
    cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(handle, brokers))
    library.rd_kafka_mock_group_initial_rebalance_delay_ms(cluster, 0)
    print(library.rd_kafka_mock_cluster_bootstraps(cluster).decode(), flush=True)
    for name, *arguments in map(json.loads, sys.stdin):
        arguments = [x.encode() if isinstance(x, str) else ctypes.c_long(x) for x in arguments]
        print(getattr(library, f"rd_kafka_mock_{name}")(cluster, *arguments), flush=True)


class MockKafka:
    def __init__(self, brokers=1):
        command = [sys.executable, "-P", __file__, str(brokers)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.brokers = self._process.stdout.readline().strip()
        assert self.brokers.startswith("127.0.0.1:")
        self._clients = {}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.resume()
        for client in self._clients.values():
            client.close()
        with self._process:
            self._process.kill()

    def call(self, name, *arguments):
        print(json.dumps([name, *arguments]), file=self._process.stdin, flush=True)
        self._process.stdout.readline()

    def cut_off(self):
        """Wait for the stop too: the brokers' thread goes on answering until the main thread has taken the signal."""
        self._process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def fail_next(self, request, *codes):
        self.call("push_request_errors", request, len(codes), *codes)

    def new_topic(self, partitions=1, name=None):
        self.call("topic_create", name := name or f"t-{uuid.uuid4().hex[:8]}", partitions, 1)
        return name

    def source(self, topic, **options):
        """Return the keys of a source, in a group that has the topic's name."""
        keys = {"type": "kafka", "brokers": self.brokers, "topics": topic, "group_id": topic}
        return keys | {"options": QUICK_GROUP | options}

    def produce(self, topic, values, each=None, **fields):
        """`each` has further fields for every record."""
        producer = self._client(Producer, **{"message.max.bytes": 5_000_000, "linger.ms": 1})
        errors = []
        for value, own in zip(values, each or [{}] * len(values), strict=True):
            producer.produce(topic, value, on_delivery=lambda error, _: errors.append(bool(error)), **fields, **own)
        assert producer.flush(30) == 0 and errors == [False] * len(values)

    def committed(self, group, topic=None, partitions=1):
        """Return the sum of the group's offsets, which is how many records it has finished."""
        asked = [TopicPartition(topic or group, number) for number in range(partitions)]
        return sum(max(0, x.offset) for x in self._client(Consumer, **{"group.id": group}).committed(asked, 30))

    def written(self, topic, partitions):
        """Return how many records a topic has had, including those that it no longer keeps."""
        consumer = self._client(Consumer, **{"group.id": topic})
        return sum(consumer.get_watermark_offsets(TopicPartition(topic, x), 30)[1] for x in range(partitions))

    def records(self, topic):
        """Return all that a topic holds, by partition."""
        keys = {"group.id": "reader", "enable.auto.commit": False, "enable.partition.eof": True}
        consumer, found = self._client(Consumer, **keys, **{"fetch.wait.max.ms": 5}), []
        partitions = consumer.list_topics(topic, 30).topics[topic].partitions
        consumer.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in partitions])
        for _ in partitions:
            while not (error := (message := consumer.poll(30)).error()):
                found.append(message)
            assert error.code() == KafkaError._PARTITION_EOF, error
        consumer.unassign()
        return sorted(found, key=lambda record: (record.partition(), record.offset()))

    def values(self, topic):
        return [record.value() for record in self.records(topic)]

    def _client(self, kind, **keys):
        if (name := (kind, keys.get("group.id"))) not in self._clients:
            self._clients[name] = kind({"bootstrap.servers": self.brokers, "log_level": 0, **keys})
        return self._clients[name]


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
