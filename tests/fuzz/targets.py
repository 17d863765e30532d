"""Fuzz targets. Each takes any bytes, and raises only if the product is at fault.

To add one, write a function with `@target(...)`. Its arguments are a few valid inputs for the fuzzer to start from.
"""

from collections.abc import Callable
from typing import NamedTuple

from sharedpq.protocols.syslog.frames import SyslogFrames
from sharedpq.protocols.tcp.source import TcpFrames
from tests.fuzz import amqp as broker
from tests.fuzz import bulk, forward, hec, notifications, proxy, segments, streams
from tests.fuzz import loki as pushes
from tests.fuzz import otlp as exports


class Target(NamedTuple):
    run: Callable[[bytes], None]
    examples: tuple[bytes, ...]


TARGETS: dict[str, Target] = {}


def target(*examples: bytes):
    def register(run):
        TARGETS[run.__name__] = Target(run, examples)
        return run

    return register


@target(*segments.EXAMPLES)
def segment(data):
    """Read the bytes as they are, and again with their checksums made right, which reaches the code behind those."""
    assert all(block in segments.BLOCKS for block in segments.read(data)), "a block was altered or invented"
    for sizes in (False, True):
        segments.use(segments.read(segments.resealed(data, sizes=sizes)))


@target(b"\x03one\r\n\n two\nthe third is longer than the limit\nlast", "\5\ufeffa\r\nb".encode("utf-16"))
def tcp(data):
    streams.check(lambda skip: TcpFrames(streams.LIMIT, None, skip), data)


@target(b'\x03{"a":1}\0two\nlines\n\0\0the third is longer than the limit\0last')
def tcp_nul(data):
    streams.check(lambda skip: TcpFrames(streams.LIMIT, None, skip, is_nul=True), data)


@target(b'\x07{"authToken":"k","fields":{"a":1}}\none\n{"a":2}\n', b'\x01{"authToken":"wrong"}\none\n')
def tcp_header(data):
    streams.check(lambda skip: TcpFrames(64, streams.TOKEN, skip), data, limit=64)


@target(b"\x025 <1>a\n<2>b\r\n<3>c\0<4>d\n5 e\0", b"\x0930 <1>longer than the limit, by far6 <2>ok\n")
def syslog(data):
    for nul_only in (False, True):
        streams.check(lambda skip, only=nul_only: SyslogFrames(streams.LIMIT, skip, only), data)


@target(b"\x025 hello4 <1>a\r\n<2>no count\n3 b\nc")
def syslog_framing(data):
    streams.check(lambda skip: SyslogFrames(streams.LIMIT, skip, framing="delimited"), data)
    streams.check(lambda skip: SyslogFrames(streams.LIMIT, skip, framing="octet_counting"), data)
    streams.check(lambda skip: SyslogFrames(streams.LIMIT, skip, framing="octet_counting", keeps_invalid=True), data)


@target(*proxy.EXAMPLES)
def proxy_header(data):
    proxy.check(data)


@target(*broker.EXAMPLES)
def amqp(data):
    broker.check(data)


@target(*hec.EXAMPLES)
def splunk_hec(data):
    hec.hec_body(data)


@target(*exports.EXAMPLES)
def otlp(data):
    exports.otlp(data)


@target(*bulk.EXAMPLES)
def elasticsearch(data):
    bulk.check(data)


@target(*pushes.EXAMPLES)
def loki(data):
    pushes.check(data)


@target(*forward.EXAMPLES)
def fluent(data):
    forward.check(data)


@target(*notifications.EXAMPLES)
def s3_notification(data):
    notifications.check(data)
