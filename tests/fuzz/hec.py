"""The fuzz function for the body of Splunk HEC's event endpoint."""

import json

from msgspec.structs import replace

from sharedpq.format.block import count_of
from sharedpq.payload.attributes import attributes
from sharedpq.payload.lines import BadInput
from sharedpq.protocols.splunk_hec.envelopes import ENVELOPE_KEYS, envelope_lines, parse_events, sift_events
from sharedpq.routing.fields import Fields

MAX_EVENT = 200  # Too small for nesting that the standard library cannot read.
EXAMPLES = (
    b'{"time":1.5,"host":"h","event":{"n":1}}{"event":"two","fields":{"a":"b"}}',
    b'[{"event":"a","index":null},\n {"event":""},{"event":"c"}]',
    b'{"log":"bare"}\n{"event":"x","user":"u","time":"7"}\n',
    b'{"event":"half \\ud83d","source":"\xe9"} {"fields":{"metric_name:cpu":1}}',
)


def _load(text):
    return json.loads(text.decode("latin-1"), parse_int=str, parse_float=str)


def hec_body(data):
    """Whatever is accepted leaves as an envelope with known keys, a time, and its content unchanged."""
    try:
        sifted = sift_events(data, MAX_EVENT)
        assert all(block.is_well_framed for block in (*sifted.blocks, *sifted.invalid))
        blocks = parse_events(data, MAX_EVENT).blocks
    except BadInput:
        return
    assert count_of(sifted.blocks) >= count_of(blocks)
    assert all(block.count and block.is_well_framed for block in blocks)
    described = attributes("hec", None, hec={"endpoint": "event"})
    written = [x for y in blocks for x in envelope_lines(Fields(replace(y, attributes=described)), {}).split(b"\n")]
    assert len(written) == count_of(blocks)
    for event, text in zip((event for block in blocks for event in block.events()), written, strict=True):
        came, left = _load(event), _load(text)
        assert len(event) <= MAX_EVENT
        assert "time" in left and left.keys() <= ENVELOPE_KEYS
        assert left.get("event") == came or all(left[key] == came[key] for key in came if came[key] not in (None, ""))
