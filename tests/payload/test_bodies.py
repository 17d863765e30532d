"""From the bytes that a sender posts to the bytes that a destination gets."""

import base64
import codecs
import json
import tracemalloc

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from msgspec.structs import replace

from sharedpq.format.block import Block, Origin
from sharedpq.payload import json_text
from sharedpq.payload.body import parse_json, parse_lines
from sharedpq.payload.formats import render_body
from sharedpq.payload.json_objects import object_lines
from sharedpq.payload.lines import BadInput, LineSplitter, TooLarge, Utf8
from tests.support.properties import quick

CLEAN = '{"a":1.50,"b":"é"}\n{"z":[1,2],"a":{}}\n'
EVENTS = CLEAN.encode().splitlines()


def render(*args):
    return b"".join(render_body(*args))


def events_in(blocks):
    return [event for block in blocks for event in block.events()]


@pytest.mark.parametrize("parse", [parse_lines, parse_json])
@pytest.mark.parametrize(
    "body",
    [
        CLEAN.encode(),
        CLEAN.rstrip().encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        ("\n \n" + CLEAN.replace("\n", "\n\n\t \r\n")).encode(),
    ],
)
def test_text_as_people_save_it(parse, body):
    assert events_in(parse(body, 1000)) == EVENTS


@pytest.mark.parametrize(
    "body",
    [
        b"".join(EVENTS),
        b"[" + b", ".join(EVENTS) + b"]\n",
        '[\r\n  {\r\n    "a": 1.50,\r\n    "b": "é"\r\n  },\r\n  {\n "z": [1, 2], "a": {}}\r\n]'.encode("utf-16"),
    ],
)
def test_json_in_a_row_and_in_an_array(body):
    assert events_in(parse_json(body, 30)) == EVENTS


@pytest.mark.parametrize("body", [b"", b"\n", b" \r\n", codecs.BOM_UTF8])
def test_an_empty_body_has_no_events(body):
    assert parse_lines(body, 10) == parse_json(body, 10) == parse_json(b"[ ]", 10) == []


@pytest.mark.parametrize(
    ("parse", "body", "message"),
    [
        (parse_json, b'{"a":1}\n{"a":oops}\n', "line 2, byte 13"),
        (parse_json, b'[{"a":1},', "ends early at line 1, byte 9"),
        (parse_json, b"[" * 100_000, "nested too deeply"),
        (parse_json, b'[1,"%s"]' % (b"x" * 20), "event 2 is larger than max_event"),
        (parse_lines, b"a\n\n" + b"x" * 21 + b"\nb", "line 3 is longer than max_event"),
        (parse_lines, codecs.BOM_UTF16_LE + b"a", "UTF-16"),
        (parse_lines, codecs.BOM_UTF32_LE + b"a", "UTF-32"),
    ],
)
def test_a_bad_body_names_the_cause_and_the_place(parse, body, message):
    with pytest.raises(BadInput, match=message):
        parse(body, 20)


def split_in_pieces(pieces, limit):
    decoder, splitter, events = Utf8(), LineSplitter(limit), []
    try:
        for number, piece in enumerate([*pieces, b""]):
            for block in splitter.feed(decoder.feed(piece, final=number == len(pieces)), final=number == len(pieces)):
                assert block.count == len(block.events())
                events += block.events()
    except TooLarge as error:
        events.append(str(error))
    return events


@quick
@given(st.lists(st.text("ab \t\r\n", max_size=8).map(str.encode), max_size=10), st.integers(1, 12))
def test_lines_are_the_same_however_the_bytes_are_split(pieces, limit):
    whole, expected = b"".join(pieces), []
    for number, line in enumerate(whole.split(b"\n"), 1):
        line = line.removesuffix(b"\r")
        if len(line) > limit:
            expected.append(f"line {number} is longer than max_event ({limit} B)")
            break
        expected += [line] if line.strip(b" \t") else []
    assert split_in_pieces(pieces, limit) == split_in_pieces([whole], limit) == expected


def test_a_body_of_many_blocks_keeps_every_line():
    events = [b"%d" % number * (number % 90 + 1) for number in range(9000)] + [b"x" * 400_000]
    assert events_in(parse_lines(b"\r\n".join(events), 400_000)) == events


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@quick
@given(st.lists(values, min_size=1, max_size=6), st.sampled_from([None, 2]))
def test_json_events_pass_unchanged(events, indent):
    blocks = parse_json(json.dumps(events, indent=indent).encode(), 10**6)
    assert json.loads(render(blocks, "json")) == events
    assert [json.loads(line) for line in render(blocks, "ndjson").split(b"\n")[:-1]] == events


texts = st.binary(max_size=9) | st.text('\\n"{}[]:,1a \n\0é', max_size=9).map(str.encode)


@quick
@given(st.lists(texts | st.sampled_from([b'{"a":1}', b" {} ", b'{"a":[{}', b"{}]}", b"{}{}", b"{\n}"]), min_size=1))
def test_an_object_passes_and_any_other_event_becomes_a_message(events):
    def expected(event):
        try:
            text = event.decode()
        except UnicodeDecodeError:
            return {"message": event.decode(errors="replace"), "message_base64": base64.b64encode(event).decode()}
        try:
            return value if isinstance(value := json.loads(text), dict) else {"message": text}
        except ValueError:
            return {"message": text}

    assert json.loads(render([Block.of(events)], "json")) == [expected(event) for event in events]
    assert render([Block.of(events)], "lines") == b"".join(event + b"\n" for event in events)


def test_half_a_surrogate_pair_is_still_json():
    body = b'{"a":"\\ud83d"}\n'
    assert render(parse_json(body, 99), "ndjson") == render(parse_lines(body, 99), "ndjson") == body


def test_id_field_adds_the_id_and_keeps_one_that_is_there():
    block = replace(Block.of([b'{"n":1.0}', b"{ }", b"text", b'{"id":7}', b'{"k":"id"}']), origin=Origin("q-", 5))
    assert render([block], "ndjson", "id").splitlines() == [
        b'{"n":1.0,"id":"q-5"}',
        b'{"id":"q-6"}',
        b'{"message":"text","id":"q-7"}',
        b'{"id":7}',
        b'{"k":"id","id":"q-9"}',
    ]


def test_half_a_surrogate_pair_is_still_json_in_an_array():
    events = [b'["\\ud83d"]', b'"\\u083d"', b'{"a":"\\uDE00\\\\ud"}']
    assert events_in(parse_json(b"[%s]" % b", ".join(events), 99)) == events
    assert events_in(parse_json(b" ".join(events), 99)) == events


@pytest.mark.parametrize(("frame", "between"), [(b" [%s ]\n", b" , "), (b"%s\n", b" "), (b"%s", b"")])
@pytest.mark.parametrize("value", [b'"a,b"', b"[1,[2]]", b'{"a":1,"b":"]"}', b'"\\ud83d"'])
def test_the_limit_on_json_values_counts_events_and_not_what_is_in_them(monkeypatch, frame, between, value):
    monkeypatch.setattr(json_text, "MAX_VALUES", 5)
    assert events_in(parse_json(frame % between.join([value] * 5), 99)) == [value] * 5
    with pytest.raises(TooLarge, match="more than 5 JSON values"):
        parse_json(frame % between.join([value] * 6), 99)
    assert len(events_in(parse_json(b'{"a":1}\n' * 6, 99))) == 6


@pytest.mark.parametrize(("frame", "value"), [(b"[%s0]", b"0,"), (b"[0]%s", b" 0"), (b"%s", b"{}")])
def test_millions_of_tiny_values_are_refused_in_little_memory(monkeypatch, frame, value):
    monkeypatch.setattr(json_text, "MAX_VALUES", 5000)  # Tracing makes counting slow.
    body = frame % (value * 2_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge, match="JSON values"):
            parse_json(body, 1000)
        assert tracemalloc.get_traced_memory()[1] < 4 * len(body)
    finally:
        tracemalloc.stop()


def test_one_value_that_is_not_utf8_does_not_give_each_neighbour_a_block():
    blocks = parse_json(b'[1,2,"\xff",3,4]', 99)
    assert [(block.count, block.is_json) for block in blocks] == [(2, True), (1, False), (2, True)]


def test_tiny_values_that_are_utf8_by_turns_do_not_each_get_a_block():
    events = [b"{}", b'"\xff"'] * 500
    [block] = parse_json(b"[%s]" % b",".join(events), 99)
    assert block.events() == events and render([block], "ndjson").startswith(b'{}\n{"message":')


PIECES = [b"{}", b"{", b"}", b'"a":', b'"', b"null", b"null null", b",", b" ", b"\n", b"\n", b"[", b"]", b"1"]


@quick
@given(st.lists(st.sampled_from(PIECES), max_size=9))
@example([b"{}\n\n{} null null {}"])
@example([b'{"a":\n1}{}'])
@example([b"{}\nnull\n{}"])
def test_lines_pass_for_objects_only_if_each_is_one(pieces):
    def is_one(line):
        try:
            return isinstance(json.loads(line), dict)
        except ValueError:
            return False

    for text in (b"".join(pieces), b"{}\n" + b"".join(pieces) + b"{}"):
        lines = text.split(b"\n")
        expected = text.startswith(b"{") and text.endswith(b"}") and all(map(is_one, lines))
        assert object_lines(text + b"\n") == (len(lines) if expected else 0)
