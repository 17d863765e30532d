"""Each way of handling a whole buffer at once agrees with the general way, which takes one event at a time."""

import random
from unittest import mock

import pytest
from msgspec.structs import replace

from sharedpq.format.block import Block, Origin
from sharedpq.payload import json_text
from sharedpq.payload.attributes import attributes
from sharedpq.payload.formats import json_objects, with_field
from sharedpq.payload.frames import FrameSplitter
from sharedpq.payload.lines import BadInput
from sharedpq.protocols.elasticsearch.writing import BulkWriter
from sharedpq.protocols.splunk_hec import envelopes as hec
from sharedpq.protocols.syslog.frames import SyslogFrames
from sharedpq.routing.fields import Fields
from sharedpq.routing.templates import Template

CASES = 800
USUAL_MEMBERS = (b'"time":1.5', b'"host":"h"', b'"index": "i" ', b'"fields":{"a":"b"}', b'"event":{"n": [1, null]}')
ODD_MEMBERS = (
    *(b'"event":""', b'"event": null', b'"host":""', b'"time":null', b'"\\u0065vent":""', b'"user":"u"'),
    *(b'"fields":1', b'"fields":[]', b'"fields":null', b'"fields":{"metric_name:cpu":1}', b'"\\ud83d":1'),
    *(b'"event":"}{"', b'"event":"\\ud83d"', b'"source":"\xe9"', b'"event":\n1', b'"event":\r1', b'"event":NaN'),
    b'"event":"%s"' % (b"x" * 150),
)


def mostly(rng, usual, odd):
    """Odd choices are rare, so that many cases have none or only one."""
    return rng.choice(odd if rng.random() < 0.07 else usual)


def hec_body(rng):
    body = b""
    for _ in range(rng.randint(1, 5)):
        members = [mostly(rng, USUAL_MEMBERS, ODD_MEMBERS) for _ in range(rng.randrange(4))]
        members.insert(rng.randint(0, len(members)), mostly(rng, [b'"event":"e"'], ODD_MEMBERS))
        body += mostly(rng, [b"{%s}" % b",".join(members)], [b"{}", b"null", b"[{}]", b"{", b"}"])
        body += mostly(rng, [b""], [b" ", b"\n", b"\r\n", b","])
    return body


def outcome(parse, body):
    try:
        blocks, code, invalid = parse(body, 150)
    except BadInput as error:
        return type(error), str(error)
    return code, [[(x, block.is_json, block.reason) for block in y for x in block.events()] for y in (blocks, invalid)]


@pytest.mark.parametrize("parse", [hec.parse_events, hec.sift_events])
def test_a_hec_body_is_read_and_checked_as_its_envelopes_are(parse, monkeypatch):
    monkeypatch.setattr(json_text, "MAX_VALUES", 4)
    monkeypatch.setattr(hec, "_WINDOW", 40)
    rng = random.Random(0)
    bodies = [hec_body(rng) for _ in range(CASES)]
    assert sum(any(map(hec._is_plainly_sound, hec._as_lines(body, 150) or ())) for body in bodies) > CASES // 5
    found = [outcome(parse, body) for body in bodies]
    with mock.patch.multiple(hec, _as_lines=lambda *_: None, _is_plainly_sound=lambda _: False):
        assert found == [outcome(parse, body) for body in bodies]


def test_a_bad_envelope_is_counted_from_the_start_of_its_body():
    blocks, code, _ = hec.parse_events(b'{"event":"%s"}' % (b"x" * 1000) * 600 + b'{"event":""}{"event":1}', 2000)
    assert (len(blocks) > 1, sum(block.count for block in blocks), code) == (True, 600, hec.BLANK_EVENT)


def test_a_block_of_envelopes_is_written_as_each_one_is():
    rng, described = random.Random(0), attributes("in", None, hec={"endpoint": "event", "host": "query"})
    defaults = {"index": Template("main"), "sourcetype": Template("{{ host }}")}
    for _ in range(CASES):
        for block in hec.sift_events(hec_body(rng), 150).blocks:
            block = replace(block, attributes=described, time=7.0)
            whole, singly = (hec.envelope_lines(Fields(x), defaults) for x in (block, replace(block, is_json=False)))
            assert whole == singly


class OneAtATime(SyslogFrames):
    _take_many = FrameSplitter._take_many


def steps(kind, pieces, options):
    """Return all that a connection could see of a parser, after each piece."""
    seen = []
    frames = kind(12, lambda *skipped: seen.append(skipped), **options)
    try:
        for number, piece in enumerate(pieces, 1):
            seen += frames.feed(piece, final=number == len(pieces))
            seen.append((frames.unfinished, frames.doubt))
    except BadInput as error:
        seen.append(str(error))
    return seen


@pytest.mark.parametrize(
    "options",
    [{}, {"nul_only": True}, {"framing": "delimited"}, {"framing": "octet_counting", "keeps_invalid": True}],
    ids=str,
)
def test_syslog_lines_are_cut_as_each_frame_is(options):
    rng, usual = random.Random(0), (b"<1>a\n", b"<2>b \r\n", b"<\n", b"<3>" + b"x" * 9 + b"\r\n")
    odd = (b"\n", b"\r", b"\0", b" \n", b"<1>a\0", b"<1>\r\r\n", b"4 <1>a", b"text\n", b"<3>" + b"x" * 10 + b"\n")
    for _ in range(CASES):
        stream = b"".join(mostly(rng, usual, odd) for _ in range(rng.randrange(20)))
        cuts = sorted(rng.randint(0, len(stream)) for _ in range(rng.randrange(5)))
        pieces = [stream[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert steps(SyslogFrames, pieces, options) == steps(OneAtATime, pieces, options)


def test_documents_get_their_id_and_timestamp_as_each_one_does():
    rng, usual = random.Random(0), (b'{"a":1}', b'{ "a":{}}', b'{"a":"{"}')
    odd = (b"{}", b"{ }", b'{"a":1\t}', b' {"a":1}', b'{"a":1} ', b"[{}]", b'"}"', b'{"@timestamp":null}')
    writer, time = BulkWriter("logs", None, adds_ids=True), b'"1970-01-01T00:00:00.000+00:00"'
    for _ in range(CASES):
        block = Block.of([mostly(rng, usual, odd) for _ in range(rng.randint(1, 8))], is_json=True)
        added = mostly(rng, [{}], [{"env": "prod"}, {"@timestamp": 1}])
        block = replace(block, origin=Origin("é%d-", 7), attributes=attributes("in", None, fields=added))
        assert writer.lines(block) == b"".join(
            b'{"create":{"_index":"logs","_id":"%s"}}\n%s\n' % (id.encode(), with_field(event, b'"@timestamp"', time))
            for id, event in zip(block.ids(), json_objects(block), strict=True)
        )
