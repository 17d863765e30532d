"""The `sqs` and `s3` sources, from LocalStack to disk to HTTP. LocalStack sets the pace, so CPU is measured."""

import gzip
from collections.abc import Callable
from functools import partial

from benchmarks.measure import Row, Sample, cpu_seconds, events, megabytes
from benchmarks.relay import start_node
from benchmarks.sink import Sink
from tests.support import s3
from tests.support.aws_queue import AwsQueue
from tests.support.processes import Processes


def _messages(queue: AwsQueue) -> int:
    queue.send(events(10_000))
    return 10_000


def _objects(count: int, thousands: int, pack: Callable[[bytes], bytes], queue: AwsQueue) -> int:
    data = pack(b"\n".join([*events(1000), b""]) * thousands)
    for number in range(count):
        queue.upload(f"{number}.log", data)
    return count * thousands * 1000


def _pull(kind: str, fill: Callable[[AwsQueue], int], processes: Processes) -> Sample:
    """One event goes first, so that loading botocore is not counted. The node is paused while the queue fills."""
    with Sink() as sink, s3.localstack_server() as endpoint:
        queue = AwsQueue(endpoint)
        if kind == "s3":
            queue.make_bucket()
            queue.upload("first", b"first")
        else:
            queue.send([b"first"])
        node = start_node(processes, sink, sources={"aws": queue.keys(kind)})
        sink.wait_for(1)
        node.pause()
        count, cpu = fill(queue), cpu_seconds(node.pid)
        node.resume()
        sink.wait_for(1 + count)
        cpu = cpu_seconds(node.pid) - cpu
        return Sample(count / cpu, cpu / count * 1e6, megabytes(node.peak_memory()))


def rows() -> list[Row]:
    fills = {
        "sqs": _messages,
        "s3, plain objects of 100,000 events": partial(_objects, 20, 100, bytes),
        "s3, gzip objects of 100,000 events": partial(_objects, 20, 100, gzip.compress),
        "s3, gzip objects of 1,000 events": partial(_objects, 300, 1, gzip.compress),
    }
    return [
        Row(name, "events a CPU-second", partial(_pull, name.partition(",")[0], fill), "fsync before the deletion")
        for name, fill in fills.items()
    ]
