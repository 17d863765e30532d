"""The quick ways of reading forward's entries give just what the careful way does."""

import random
import struct

import pytest
from msgpack import ExtType, Timestamp, packb

from sharedpq.protocols.fluent import batch
from sharedpq.protocols.fluent.batch import Batch, Limits
from tests.fuzz.forward import parse

SECOND = 1_798_222_603
SCALARS = ["", "text", "Zoë\n😀", 0, -(2**63), 2**64 - 1, 0.1, -0.0, 1e308, True, False, None]
ODD_VALUES = [
    *(b"bin", "not UTF-8: \udcff", "x" * 400, float("nan"), float("inf"), -float("inf")),
    *(Timestamp(SECOND, 1), ExtType(0, bytes(range(8))), ExtType(5, b""), {1: 2}, {b"k": 1}, {(1,): 2}, {"\udcff": 1}),
    [[[[[[[[1]]]]]]]],
]


def event_time(seconds, nanos, code=0):
    return ExtType(code, struct.pack(">II", seconds, nanos))


ODD_TIMES = [
    *(0, -1, -2, -5, 2**32 - 1, 2**64 - 1, SECOND, SECOND + 0.5, float("nan"), True, None, "today", b"", [], [1, {}]),
    *(event_time(0, 0), event_time(0, 1), event_time(2**32 - 1, 0), event_time(2**32 - 2, 0), event_time(1, 1, 7)),
    *(event_time(2**32 - 3, 2**32 - 1), ExtType(0, b"four"), Timestamp(SECOND, 5), Timestamp(SECOND)),
]


def random_message(rng):
    """Most entries are ordinary, so that a single odd one is often all that sets a message apart."""

    def rarely(odd, usual):
        return rng.choice(odd) if rng.random() < 0.02 else usual

    def record(depth):
        return {rng.choice(["a", "b", "é"]): value(depth) for _ in range(rng.randrange(3))}

    def value(depth):
        if depth and rng.random() < 0.3:
            return rng.choice([record(depth - 1), [value(depth - 1)]])
        return rarely(ODD_VALUES, rng.choice(SCALARS))

    def entry():
        stamp = rarely(ODD_TIMES, event_time(SECOND, rng.randrange(10**9)) if has_nanos else SECOND)
        if rarely([not has_metadata], has_metadata):
            stamp = [stamp, rarely([{"m": 1}, {"m": None}, None, [], 1], {})]
        return rarely([[stamp], [stamp, {}, {}], [stamp, [1]], {}, "ab"], [stamp, record(3)])

    has_nanos, has_metadata = rng.random() < 0.7, rng.random() < 0.5
    message = ["tag", [entry() for _ in range(rng.randrange(2, 8))], rng.choice([{}, {"chunk": "c"}])]
    data = bytearray(packb(message, unicode_errors="surrogateescape"))
    if rng.random() < 0.2:
        data[rng.randrange(6, len(data))] = rng.randrange(256)
    return bytes(data)


@pytest.mark.parametrize("largest_letter", [0, 10_000])
def test_each_way_gives_the_same_events_letters_and_refusals(largest_letter, monkeypatch):
    rng, limits = random.Random(largest_letter), Limits(300, 10_000, largest_letter)
    messages = [random_message(rng) for _ in range(800)]
    plain, unpack_plain = [], batch.unpack_plain
    monkeypatch.setattr(batch, "unpack_plain", lambda data: plain.append(unpack_plain(data)) or plain[-1])
    quick = [parse([message], limits) for message in messages]
    assert 200 < sum(map(bool, plain)) < 700
    monkeypatch.setattr(Batch, "_add_if_ordinary", lambda *_: False)
    for message, parsed in zip(messages, quick, strict=True):
        assert parse([message], limits) == parsed, message
