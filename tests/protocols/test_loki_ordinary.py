"""Reading and sorting Loki's entries a column at a time gives just what an entry at a time does."""

import random

import pytest
from msgspec.structs import replace

from sharedpq.format.block import Block, Origin
from sharedpq.payload.known import EVENT_TIME, annotate
from sharedpq.payload.lines import BadInput
from sharedpq.protocols.loki import parsing
from sharedpq.protocols.loki.entries import Entries
from sharedpq.protocols.loki.messages import PushRequest
from sharedpq.protocols.loki.streams import Addresser

SECOND, MAX_EVENT = 1_798_222_603, 20


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, value):
    if isinstance(value, bytes):
        return bytes([number << 3 | 2]) + varint(len(value)) + value
    return bytes([number << 3]) + varint(value % 2**64)


def random_push(rng):
    """A field may be missing, repeated, of another type or unknown. A repeated one may make up for a missing one."""

    def fields(number, usual, odd):
        if rng.random() > oddness * (8 if number == weakest else 1):
            return field(number, usual)
        twice = field(number, rng.choice(odd)) + field(number, usual)
        return rng.choice([b"", b"", twice, twice, field(number, rng.choice(odd)), field(9, 1) + field(number, usual)])

    def entry():
        seconds = fields(1, rng.choice([SECOND, 3]), [0, -1, 5, 2**40, b"", b"\x01", b"\x80"])
        stamp = seconds + fields(2, rng.randrange(10**9), [0, -1, 7, 2**31, b"\x01"])
        line = fields(2, b'{"n":%d}' % rng.randrange(99), [b"", b"a\nb", b"\xff", b"x" * (MAX_EVENT + 1), 3])
        metadata = rng.choice([field(3, b""), field(3, field(1, b"k") + field(2, b"v")), field(3, 1)])
        return field(2, fields(1, stamp, [b"", field(2, 1), 1]) + line + metadata * (rng.random() < oddness))

    def stream():
        labels = rng.choice([b'{a="1"}', b'{a="2"}'] * 9 + [b"bad"])
        return field(1, field(1, labels) + b"".join(entry() for _ in range(rng.randrange(7, 13))))

    oddness, weakest = rng.choice([0, 0.002, 0.01, 0.02]), rng.choice([1, 2])
    body = bytearray(b"".join(stream() for _ in range(rng.randrange(1, 4))))
    if rng.random() < 0.1:
        body[rng.randrange(len(body))] = rng.randrange(256)
    return bytes(body)


def outcome(body, keeps_invalid):
    try:
        parsing.read_protobuf(body, entries := Entries(MAX_EVENT, keeps_invalid=keeps_invalid))
    except BadInput as error:
        return repr(error)
    return entries.blocks("in", None, None)


@pytest.mark.parametrize("keeps_invalid", [False, True])
def test_each_way_of_reading_gives_the_same_blocks_and_refusals(keeps_invalid, monkeypatch):
    rng = random.Random(keeps_invalid)
    bodies = [random_push(rng) for _ in range(500)]
    taken, add = [], parsing._add_if_ordinary
    monkeypatch.setattr(parsing, "_add_if_ordinary", lambda *args: taken.append(add(*args)) or taken[-1])
    quick = [outcome(body, keeps_invalid) for body in bodies]
    assert taken.count(True) > 100 and taken.count(False) > 100
    monkeypatch.setattr(parsing, "_add_if_ordinary", lambda *_: False)
    monkeypatch.setattr(parsing, "CheckedPush", PushRequest)
    for body, expected in zip(bodies, quick, strict=True):
        assert outcome(body, keeps_invalid) == expected, body


def test_a_timestamp_that_is_padded_with_numbers_is_not_read_as_lists(monkeypatch):
    """Each byte of a packed list would take eight, which the request is not charged for."""
    monkeypatch.delattr(parsing, "MergedTimestamp")
    stamp = field(1, SECOND) + field(2, 1) + field(1, b"\x01" * 100)
    body = field(1, field(1, b'{a="1"}') + field(2, field(1, stamp) + field(2, b"line")) * 20)
    assert outcome(body, False).blocks[0].events() == [b"line"] * 20


def test_a_block_is_sorted_as_its_events_are_singly():
    rng, addresser = random.Random(0), Addresser({"app": "{{ app }}"}, None, None)

    def column(*values):
        return rng.choices(values[: rng.choice([1, 1, len(values)])], k=6)

    for _ in range(100):
        each = {EVENT_TIME: column(5, 10**6, None), "labels": column({"a": "1"}, {}), "tenant": column("x", "y", None)}
        [block] = annotate([Block.of(column(b'{"app":"a"}', b'{"app":"b"}', b"text"))], "in", None, each=each)
        block = replace(block, time=1.0, origin=Origin("id-", 0))
        assert addresser.sort([block]) == addresser.sort(list(block.singly()))
