"""Any bytes as an OTLP request, as a reply, and as an event that becomes a log record."""

import contextlib
import itertools
import json

from msgspec.structs import replace

from sharedpq.format.block import Block, Limits, Origin
from sharedpq.payload.lines import BadInput
from sharedpq.protocols.otlp import messages, records
from sharedpq.protocols.otlp.checks import Check, QuickCheck, SiftingCheck
from sharedpq.protocols.otlp.stored import CONTENT_TYPES, SIGNALS, Kind
from sharedpq.protocols.otlp.usual_json import Unusual

_JSON = (
    b'{"resourceLogs":[{"resource":{"attributes":[{"key":"a","value":{"doubleValue":"NaN"}}]},"scopeLogs":[{"scope":'
    b'{"name":"s"},"logRecords":[{"timeUnixNano":"1","severityNumber":9,"spanId":"00ff00ff00ff00ff","body":'
    b'{"arrayValue":{"values":[{"bytesValue":"AA=="},{"intValue":"-1"}]}}},{"body":{"stringValue":"\\ud83d"}},{}]}]}]}'
)
EXAMPLES = (
    _JSON,
    messages.parse(Kind("logs", "json"), _JSON).SerializeToString(),
    b'{"resourceMetrics":[{"scopeMetrics":[{"metrics":[{"name":"m","sum":{"dataPoints":[{"asInt":"1"}]}}]}]}]}',
    b'{"partialSuccess":{"rejectedLogRecords":"1","errorMessage":"no"}}',
)


def _items(check, parts):
    try:
        for part in parts:
            check.add(part)
    except BadInput:
        return None
    return check.items


def otlp(data):
    """A request that is taken can be merged, and gives one JSON object with an id of its own for each record."""
    for kind in itertools.starmap(Kind, itertools.product(SIGNALS, CONTENT_TYPES)):
        messages.read_response(kind.otlp_signal, data)
        sifted = _items(SiftingCheck(kind, 1000, 1000), [data])
        in_parts = _items(Check(kind, 1000, 1000), messages.parts_of(kind, data, 0, may_grow=True))
        if kind.otlp_encoding == "json":
            with contextlib.suppress(Unusual):
                assert _items(QuickCheck(kind, 1000, 1000), [data]) == _items(Check(kind, 1000, 1000), [data])
        try:
            (check := Check(kind, 1000, 1000)).add(data)
        except BadInput as error:
            messages.write_status(kind.otlp_encoding, str(error))
            continue
        items = check.items
        assert sifted == items
        assert in_parts is None or in_parts >= items  # A key that is repeated counts each time only in parts.
        if (merged := messages.merge(kind, [data, data])) is not None:
            assert messages.count_items(kind.otlp_signal, messages.parse(kind, merged)) == 2 * items
        if kind.otlp_signal == "logs":
            blocks = list(records.expand(replace(Block.of([data]), origin=Origin("q-", 7)), kind, Limits(2, 200)))
            assert [id for block in blocks for id in block.ids()] == [f"q-7-{n}" for n in range(items)]
            assert all(isinstance(json.loads(event), dict) for block in blocks for event in block.events())
    messages.read_status(data)
    request = messages.parse(Kind("logs", "protobuf"), records.to_request(Block.of([data])))
    [record] = request.resource_logs[0].scope_logs[0].log_records
    assert (record.body.bytes_value or record.body.string_value.encode()) == data
