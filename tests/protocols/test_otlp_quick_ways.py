"""The quick check of JSON agrees with protobuf's parser, and events are what a plain rendering of records gives."""

import json
import math
import random
import tracemalloc
from datetime import datetime, timedelta

import msgspec
import pytest

from sharedpq.base.units import KB, MB
from sharedpq.format.block import Limits
from sharedpq.payload.lines import BadInput
from sharedpq.protocols.otlp import checks
from sharedpq.protocols.otlp.checks import Check, QuickCheck
from sharedpq.protocols.otlp.expander import OtlpExpander
from sharedpq.protocols.otlp.messages import IDS, SCHEMAS, parse, parts_of
from sharedpq.protocols.otlp.parts import parsing_cost
from sharedpq.protocols.otlp.stored import SIGNALS, Kind
from sharedpq.protocols.otlp.usual_json import Unusual
from tests.protocols.test_otlp import JSON, SOURCE, stored
from tests.support.live import running_relay, until

LOGS = Kind("logs", "json")
EDGES = [sign * 2**bits + step for bits in (31, 32, 63, 64) for sign in (1, -1) for step in (-1, 0)]
# Values that some fields take and others refuse, as JSON text.
ODD = [
    *(form % number for number in (*EDGES, 0, -1, 10**19 - 1, 10**400) for form in (b"%d", b'"%d"')),
    *b"null true [] {} [null] [1] [[]] [{}] 1.0 1.5 -0 01 1e3 1e400 1.8e308 NaN".split(),
    *(b'"%s"' % text for text in b"x 1e3 1.5 +1 - nan NaN -Infinity A AA AAAAA AA== A=== = -_-_ abc".split()),
    *(b'"%s"' % text for text in (b"", b" 1", b"1\\n", b"\n", b"\\x", b"\\ud83d", b"\xff", b"\xed\xa0\x80")),
    *(b'"%s"' % text for text in (b"f" * 15, b"f" * 16, b"g" * 16, b"f" * 33, "\u0661".encode())),
]
TEXTS = ["", "a", "{", 'é"\n\\', "\U0001f600", "x" * 200]
TIMES = [0, 1, 10**9 - 1, 10**9, 1_700_000_000 * 10**9, 1_700_000_001 * 10**9 - 1, 1_700_000_001 * 10**9, 10**19 - 1]


def usual_scalars(field):
    if field.enum_type:
        return [0, 1, -1, 99, field.enum_type.values[1].name]
    if field.type == field.TYPE_BYTES:
        return ["", "0aF1" * 4, "0aF1" * 8] if field.name in IDS else ["", "AA==", "/+8=", "AAAA"]
    return {
        field.CPPTYPE_STRING: TEXTS,
        field.CPPTYPE_BOOL: [True, False],
        field.CPPTYPE_DOUBLE: [0, -0.0, 1.5, 1e300, "NaN", "-Infinity"],
        field.CPPTYPE_INT32: [0, -(2**31)],
        field.CPPTYPE_UINT32: [0, 1, 2**32 - 1],
        field.CPPTYPE_INT64: [0, "0", -1, str(-(2**62))],
        field.CPPTYPE_UINT64: [7, *map(str, TIMES)],
    }[field.cpp_type]


def is_repeated(field):
    return field.default_value == []


def message(rng, descriptor, oddness, depth=0):
    """Return JSON text in which each choice is one that exporters do not make with the chance `oddness`."""

    def value(field):
        if rng.random() < oddness:
            return rng.choice(ODD)
        if field.message_type:
            return message(rng, field.message_type, oddness, depth + 1)
        return json.dumps(rng.choice(usual_scalars(field)), ensure_ascii=rng.random() < 0.5).encode()

    members, chosen = [], set()
    for field in rng.sample(list(descriptor.fields), len(descriptor.fields)):
        is_left_out = rng.random() < (0.1 if depth < 3 else 0.5) or (depth > 8 and field.message_type)
        if is_left_out or (field.containing_oneof in chosen and rng.random() >= oddness):
            continue
        chosen |= {field.containing_oneof} - {None}
        for _ in range(1 + (rng.random() < oddness)):
            key = rng.choice([field.name, "future", "traceId", "[a]"]) if rng.random() < oddness else field.json_name
            many = is_repeated(field) and rng.random() >= oddness
            text = b"[%s]" % b",".join(value(field) for _ in range(rng.randrange(3))) if many else value(field)
            members.append(b'"%s": %s' % (key.encode(), text))
    return b"{%s}" % b",".join(members)


def each_field(descriptor, seen, around=b"%s"):
    """Yield a request for each field of each type of message, with a `%s` in place of its value."""
    seen.add(descriptor)
    for field in descriptor.fields:
        form = around % (b'{"%s":%s}' % (field.json_name.encode(), b"[%s]" if is_repeated(field) else b"%s"))
        yield form
        if field.message_type and field.message_type not in seen:
            yield from each_field(field.message_type, seen, form)


def passes_quickly(kind, body, max_event=MB, may_cut=True):
    """If it does, the parser must find the same, both whole and in parts."""
    try:
        (quick := QuickCheck(kind, max_event, 1000)).add(body)
    except Unusual:
        return False
    for parts in ([body], parts_of(kind, body, len(body) // 3)) if may_cut else [[body]]:
        check = Check(kind, max_event, 1000)
        for part in parts:
            check.add(part)
        assert (check.items, check.is_empty) == (quick.items, quick.is_empty), body
        assert check._repeated <= quick._repeated, body
    return True


def in_records(*records):
    return b'{"resourceLogs":[{"scopeLogs":[{"logRecords":[%s]}]}]}' % b",".join(records)


@pytest.mark.parametrize("signal", SIGNALS)
def test_no_field_takes_a_value_that_the_parser_refuses(signal):
    forms = list(each_field(SCHEMAS[signal].request.DESCRIPTOR, set()))
    passed = [passes_quickly(Kind(signal, "json"), form % value, may_cut=False) for form in forms for value in ODD]
    assert len(forms) < sum(passed) < len(passed) / 2


@pytest.mark.parametrize("signal", SIGNALS)
def test_usual_requests_pass_quickly_and_others_only_if_the_parser_agrees(signal):
    rng, kind, descriptor = random.Random(1), Kind(signal, "json"), SCHEMAS[signal].request.DESCRIPTOR
    assert all(passes_quickly(kind, message(rng, descriptor, 0)) for _ in range(30))
    passed = [passes_quickly(kind, message(rng, descriptor, 0.02), rng.choice([MB, 300])) for _ in range(200)]
    assert 20 < sum(passed) < 180


@pytest.mark.parametrize(
    "body",
    [
        in_records(b'{"body":{"stringValue":"","intValue":0}}'),
        in_records(b'{"body":%s{}%s}' % (b'{"arrayValue":{"values":[' * 50, b"]}}" * 50)),
        b'{"resourceLogs":[{}],"resourceLogs":[]}',
        b'{"resourceLogs":[{}],"resourceLogs":[{"schemaUrl":"\\u007B"}]}',
        b'{"resourceSpans":[{}]}',
        in_records(b"{}") + b"{}",
    ],
    ids=["two kinds", "too deep", "a repeated key", "a repeated key and an escaped brace", "traces", "two requests"],
)
def test_what_is_left_to_the_parser(body):
    assert not passes_quickly(LOGS, body)


def test_a_record_over_max_event_is_left_to_the_parser():
    record = b'{"body":{"stringValue":"%s"}}' % (b"x" * 100)
    assert passes_quickly(LOGS, in_records(record, record), max_event=len(record))
    assert not passes_quickly(LOGS, in_records(record), max_event=100)
    with pytest.raises(BadInput, match="max_event"):
        Check(LOGS, 100, 1).add(in_records(record))


def test_the_quick_check_needs_no_more_memory_than_is_charged():
    body = b'{"resourceSpans":[{"scopeSpans":[{"spans":[%s{}]}]}]}' % (b"{}," * 20 * KB)
    check = QuickCheck(Kind("traces", "json"), MB, MB)
    tracemalloc.start()
    try:
        check.add(body)
        assert tracemalloc.get_traced_memory()[1] < parsing_cost(body)
    finally:
        tracemalloc.stop()


async def test_the_source_asks_the_parser_only_when_in_doubt(tmp_path, client, endpoint, monkeypatch):
    parsed = []
    monkeypatch.setattr(checks, "parse", lambda kind, body: parsed.append(body) or parse(kind, body))
    monkeypatch.setattr(checks, "MAX_REPEATED", 1000)
    large = in_records(*[b'{"body":{"stringValue":"%s"}}' % (b"x" * 100 * KB)] * 12)
    # In protobuf the scope has 3 bytes, so 333 records are within the limit. The quick check overrates it.
    within, over = (in_records(*[b"{}"] * x).replace(b'"logR', b'"scope":{"name":"s"},"logR') for x in (333, 334))
    async with running_relay(tmp_path, {"out": {"type": "otlp", "url": endpoint.url}}, SOURCE) as relay:
        for number, (body, status) in enumerate([(over, 413), (within, 200), (large, 200)]):
            url = f"{relay.addresses['in']}/v1/logs"
            async with client.post(url, data=memoryview(body), headers={"Content-Type": JSON}) as reply:
                assert reply.status == status
            await until(lambda number=number: len(endpoint.requests) == number)
    assert [request.body for request in endpoint.requests] == [within, large]
    assert parsed == [over, within]


def plain_events(request):
    def present(**fields):
        return {key: value for key, value in fields.items() if value}

    def pairs(found):
        return {pair.key: value(pair.value) for pair in found}

    def value(holder):
        found = (which := holder.WhichOneof("value")) and getattr(holder, which)
        if which == "array_value":
            return list(map(value, found.values))
        if which == "kvlist_value":
            return pairs(found.values)
        return json.dumps(found) if which == "double_value" and not math.isfinite(found) else found

    def time(nanos):
        moment = datetime(1970, 1, 1) + timedelta(seconds=nanos // 10**9)
        return nanos and f"{moment.isoformat()}.{nanos % 10**9:09}Z"

    for logs in request.resource_logs:
        for each in logs.scope_logs:
            scope = present(name=each.scope.name, version=each.scope.version, attributes=pairs(each.scope.attributes))
            scope |= present(schema_url=each.schema_url)
            shared = present(resource=pairs(logs.resource.attributes), resource_schema_url=logs.schema_url, scope=scope)
            for record in each.log_records:
                fields = present(
                    timestamp=time(record.time_unix_nano or record.observed_time_unix_nano),
                    observed_timestamp=time(record.observed_time_unix_nano),
                    severity_text=record.severity_text,
                    severity_number=record.severity_number,
                    event_name=getattr(record, "event_name", ""),
                    trace_id=record.trace_id.hex(),
                    span_id=record.span_id.hex(),
                    flags=record.flags,
                    attributes=pairs(record.attributes),
                    dropped_attributes_count=record.dropped_attributes_count,
                )
                if (body := value(record.body)) is not None:
                    fields["message" if isinstance(body, str) else "body"] = body
                yield msgspec.json.encode(fields | shared)


def test_events_are_byte_for_byte_those_of_the_plain_rendering():
    rng, descriptor = random.Random(2), SCHEMAS["logs"].request.DESCRIPTOR
    body = b"".join(parse(LOGS, message(rng, descriptor, 0)).SerializeToString() for _ in range(400))
    expected = list(plain_events(parse(Kind("logs", "protobuf"), body)))
    blocks = OtlpExpander().expand(stored("logs", body), Limits(100, MB))
    assert [event for block in blocks for event in block.events()] == expected
    assert len(expected) > 200
