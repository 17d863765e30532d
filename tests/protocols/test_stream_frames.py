import codecs
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sharedpq.format.block import Block
from sharedpq.payload.attributes import attributes
from sharedpq.protocols.splunk_hec.envelopes import envelope_lines
from sharedpq.protocols.syslog.frames import SyslogFrames
from sharedpq.protocols.tcp.source import TcpFrames
from sharedpq.routing.fields import Fields
from tests.fuzz.streams import LIMIT, TOKEN, parse
from tests.support.properties import quick

LONG = b"x" * 30
PARSERS = {
    "tcp": lambda skip: TcpFrames(LIMIT, None, skip),
    "syslog": lambda skip: SyslogFrames(LIMIT, skip),
    "syslog with nul": lambda skip: SyslogFrames(LIMIT, skip, nul_only=True),
    "tcp with nul": lambda skip: TcpFrames(LIMIT, None, skip, is_nul=True),
    "counted": lambda skip: SyslogFrames(LIMIT, skip, framing="octet_counting"),
    "counted with dead letters": lambda skip: SyslogFrames(LIMIT, skip, framing="octet_counting", keeps_invalid=True),
    "delimited": lambda skip: SyslogFrames(LIMIT, skip, framing="delimited"),
}


@pytest.mark.parametrize(
    ("parser", "stream", "events", "skipped"),
    [
        ("tcp", codecs.BOM_UTF8 + b"a\r\n\r\n \nb", [b"a", b"b"], 0),
        ("tcp", "a\r\né".encode("utf-16"), [b"a", "é".encode()], 0),
        ("tcp", b"a\n" + LONG + b"\n" + LONG + b"\r\nb\n" + LONG, [b"a", b"b"], 3),
        ("tcp", b"y" * LIMIT + b"\r\n", [b"y" * LIMIT], 0),
        ("tcp", b'{"authToken":""}\na\n{"fields":{}}\n', [b"a", b'{"fields":{}}'], 0),
        ("tcp", b'{"fields":{},"n":1}\n', [b'{"fields":{},"n":1}'], 0),
        ("syslog", b"<1>a\n<2>b\r\n\n<3>c", [b"<1>a", b"<2>b", b"<3>c"], 0),
        ("syslog", b"5 <1>a\n6 <2>b\nc<3>d\n4 <4>e", [b"<1>a", b"<2>b\nc", b"<3>d", b"<4>e"], 0),
        ("syslog", b"<1>a\0<2>b\n3 c\0<3>d\n\0", [b"<1>a", b"<2>b\n3 c", b"<3>d"], 0),
        ("syslog", b"<1>a\n12 apples\n<2>b\n", [b"<1>a", b"12 apples", b"<2>b"], 0),
        ("syslog", b"1700000000 up\n<2>b\n", [b"1700000000 up", b"<2>b"], 0),
        ("syslog", b"33 <1>" + LONG + b"4 <2>b<3>" + LONG + b"\n<4>d\n", [b"<2>b", b"<4>d"], 2),
        ("syslog", b"<1>\xef\xbb\xbf\xff \n", [b"<1>\xef\xbb\xbf\xff "], 0),
        ("syslog with nul", b"<1>a\nb\0", [b"<1>a\nb"], 0),
        ("syslog", b"12 node-1 is up\n7 <b>old\n3 <\n", [b"12 node-1 is up", b"7 <b>old", b"3 <"], 0),
        ("syslog", b"4 <1>a2 up\n4 <2>b", [b"<1>a", b"2 up", b"<2>b"], 0),
        ("counted", b"5 hello4 <1>a\r\n3 b\nc\0", [b"hello", b"<1>a", b"b\nc"], 0),
        ("counted", b"1 a<1>b\n1 c", [b"a"], 0),
        ("counted with dead letters", b"1 a<1>b\n1 c", [b"a", b"c"], 0),
        ("delimited", b"4 <1>ab\n<2>c\0", [b"4 <1>ab", b"<2>c"], 0),
        ("tcp with nul", b'{"a":1}\0{"a":\n2}\n\0\0' + LONG + b"\0b", [b'{"a":1}', b'{"a":\n2}', b"b"], 1),
        ("tcp with nul", codecs.BOM_UTF8 + b'{\n"fields":{}}\0a\r\n\0', [b"a"], 0),
        ("tcp with nul", b'{\n"authToken":""}\0a\0', [b"a"], 0),
    ],
)
def test_a_stream_gives_its_events_wherever_it_is_split(parser, stream, events, skipped):
    splits = [[stream[:at], stream[at:]] for at in range(len(stream))] + [[bytes([x]) for x in stream]]
    assert {(tuple(x.events), x.skipped) for x in (parse(PARSERS[parser], y) for y in splits)} == {
        (tuple(events), skipped)
    }


WORDS = [
    b"\n",
    b"\r",
    b"\0",
    b" ",
    b"<",
    b"<1>",
    b"1",
    b"7 ",
    b"25 ",
    b"a",
    b"x" * 9,
    b"y" * 18,
    b"\xff\xfe",
    codecs.BOM_UTF8,
]


@pytest.mark.parametrize("parser", PARSERS)
@quick
@given(pieces=st.lists(st.lists(st.sampled_from(WORDS), max_size=4).map(b"".join), max_size=20))
def test_splitting_never_changes_the_result(parser, pieces):
    assert parse(PARSERS[parser], pieces) == parse(PARSERS[parser], [b"".join(pieces)])


@pytest.mark.parametrize(("parser", "head"), [("tcp", b""), ("syslog", b"<1>"), ("syslog", b"65536003 <1>")])
def test_an_oversized_frame_is_not_buffered(parser, head):
    pieces = [head, *[b"x" * 65536] * 1000, b"\n<2>next\n"]
    tracemalloc.start()
    try:
        parsed = parse(PARSERS[parser], pieces)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
    assert (parsed.events, parsed.skipped) == ([b"<2>next"], 1)


@pytest.mark.parametrize("first", [b"event", b'{"authToken":"no"}', b'{"authToken":1}', b'{"fields":{}}', b"[" * 60])
def test_with_a_token_nothing_passes_without_it(first):
    parsed = parse(lambda skip: TcpFrames(64, TOKEN, skip), [first + b'\n{"authToken":"k"}\nevent\n'], 64)
    assert (parsed.events, "token is missing or wrong" in parsed.error) == ([], True)


def test_a_headers_fields_reach_hec_envelopes():
    block = Block(b'{"n":1}\ntext\n', 2, attributes=attributes("in", None, fields={"env": "prod"}))
    events = [json.loads(envelope)["event"] for envelope in envelope_lines(Fields(block), {}).split(b"\n")]
    assert events == [{"n": 1, "env": "prod"}, {"message": "text", "env": "prod"}]


@pytest.mark.parametrize(("size", "events"), [(100, [b"a"]), (101, [])])
def test_a_header_whose_fields_are_too_many_or_too_deep_is_refused(size, events):
    for fields in (json.dumps(dict.fromkeys(range(size), 0)).encode(), b'{"a":%s}' % (b"[" * size + b"]" * size)):
        parsed = parse(lambda skip: TcpFrames(9999, None, skip), [b'{"fields":%s}\na\n' % fields], 9999)
        assert (parsed.events, "more than 100 values" in (parsed.error or "")) == (events, not events)
