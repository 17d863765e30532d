"""How `put` cuts its input into events."""

import bz2
import gzip
import io
import json
import lzma
import tracemalloc

import pytest

from sharedpq.base.errors import Error
from sharedpq.base.units import KB, MB
from sharedpq.cli.inputs import Input, read_blocks
from sharedpq.format.codecs import zstd
from sharedpq.payload import json_values
from sharedpq.payload.body import parse_json
from sharedpq.payload.files import InputFormat
from sharedpq.payload.json_values import read_values
from sharedpq.payload.lines import BadInput

TWO = [b'{"a":1}', b'{"a":2}']
PACKINGS = {
    "plain": lambda data: data,
    "gzip": gzip.compress,
    "zstd": zstd.compress,
    "gzip of gzip": lambda data: gzip.compress(gzip.compress(data)),
    "pzstd": lambda data: b"\x50\x2a\x4d\x18\4\0\0\0size" + zstd.compress(data),
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "utf-32": lambda data: data.decode().encode("utf-32"),
}


def events_of(blocks):
    return [event for block in blocks for event in block.events()]


def read(data, form="auto", name="export.txt", max_event=KB):
    """Return the events and the warnings."""
    warnings = []
    blocks = read_blocks(Input(name, lambda: io.BytesIO(data)), max_event, InputFormat(form), warnings.append)
    return events_of(blocks), warnings


def in_pieces(data, size):
    return (data[at : at + size] for at in range(0, len(data), size))


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize(("form", "name"), [("json", "export.txt"), ("auto", "export.JSON"), ("auto", "a.json.gz")])
@pytest.mark.parametrize("text", [b'{"a":1}{"a":2}', b'\r\n[{"a":1},\r\n\t{"a":2}]\r\n', b'\n{"a":1}\r\n\r\n{"a":2}'])
def test_json_gives_its_values_however_it_is_saved(text, form, name, packing):
    assert read(PACKINGS[packing](text), form, name) == (TWO, [])


@pytest.mark.parametrize(("form", "name"), [("json", "export.txt"), ("auto", "export.json")])
def test_values_that_share_a_later_line_are_cut_too(form, name):
    assert read(b'{"a":0}\n{"a":1} {"a":2}\n[1,2]\n', form, name) == ([b'{"a":0}', *TWO, b"[1,2]"], [])


def test_lines_are_lines_whatever_the_name():
    assert read(b'[\n{"a":1}{"a":2}\n]', "lines", "export.json") == ([b"[", b'{"a":1}{"a":2}', b"]"], [])


@pytest.mark.parametrize(
    ("name", "text", "is_doubtful"),
    [
        ("a.txt", b'{"a":1}{"a":2}', True),
        ("a.txt", b'[{"a":1},{"a":2}]', True),
        ("a.txt", b'{\r\n"a":1\r\n}', True),
        ("a.json", b'{"a":1}\n{"a":NaN}\noops\n', True),
        ("a.txt", b'{"a":[{"b":1},{"b":2}]}\n{"a":2}', False),
        ("a.txt", b"[2030-01-31] started\n{main} stopped", False),
        ("a.json", b"", False),
    ],
)
def test_auto_keeps_the_lines_and_warns_once_if_it_is_in_doubt(name, text, is_doubtful):
    events, warnings = read(text, name=name)
    assert events == text.splitlines()
    assert ["--format json" in warning for warning in warnings] == [True] * is_doubtful


def test_lines_that_end_in_a_bare_carriage_return_get_a_warning():
    events, [warning] = read(b"one\rtwo")
    assert events == [b"one\rtwo"] and "carriage returns" in warning


@pytest.mark.parametrize(("pack", "kind"), [(bz2.compress, "bzip2"), (lzma.compress, "xz")])
def test_other_compression_is_refused_and_not_stored_as_lines(pack, kind):
    with pytest.raises(Error, match=f"export.txt: it is compressed with {kind}"):
        read(pack(b"one\ntwo\n"))


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"PAR1\x15\x04\n", "Parquet"), (gzip.compress(zstd.compress(gzip.compress(b"one"))), "more than 2 times")],
    ids=lambda value: value if isinstance(value, str) else "data",
)
def test_other_binary_files_are_refused(data, cause):
    with pytest.raises(Error, match=cause):
        read(data)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 1000])
@pytest.mark.parametrize("shape", [b"[ %s ]\n", b"%s"])
def test_the_values_are_those_of_an_http_body_wherever_a_read_ends(monkeypatch, size, shape):
    monkeypatch.setattr(json_values, "WHOLE", 0)
    values = [
        b"-12.50e+3",
        b"1" * 30,
        rb'"a\"]\ud83d\ude00\\"',
        b"true",
        b"null",
        b'{\n"\xc3\xa9":[{},"}"]}',
        b"[]",
        b"7",
    ]
    text = shape % (b" ,\n" if b"[" in shape else b" \n").join(values)
    events = events_of(read_values(in_pieces(text, size), 32))
    assert events == events_of(parse_json(text, 32)) and len(events) == len(values)


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'[\n{"a":1},\n]', "a comma after the last item at line 3"),
        (b'// export\n{"a":1}', "a comment at line 1"),
        (b'[\n{"a":1}\n{"a":2}]', "expecting ',' or ']' at line 3"),
        (b'[{"a":1}', "it ends early at line 1"),
        (b'{"a":1}\n{"a":"', "it ends early at line 2"),
        (b'{"a":1}\n{"a":NaN}', "NaN is not allowed in the value that starts at line 2"),
        (b'{"a":1}\nplain text', "expecting value at line 2"),
        (b'1 "%s"' % (b"x" * 100), "event 2 is larger than max_event"),
    ],
)
def test_bad_json_is_refused_with_its_line(text, message, size):
    with pytest.raises(BadInput, match=message):
        list(read_values(in_pieces(text, size), 50))


def test_a_short_document_with_an_error_gives_nothing_and_a_stream_gives_all_before_it():
    text = b'{\n"a":1}\n{"a":2} oops'
    with pytest.raises(BadInput):
        next(read_values(iter([text]), KB, read_ahead=True))
    blocks = read_values(iter([text]), KB)
    assert next(blocks).count == 2
    with pytest.raises(BadInput):
        next(blocks)


def test_a_value_from_a_pipe_does_not_wait_for_the_next():
    pipe = iter([b'{"a":1}\n', b'{"a":2}\n'])
    assert next(read_values(pipe, KB)).events() == TWO[:1]
    assert list(pipe) == [b'{"a":2}\n']


def test_a_value_with_no_end_is_refused_before_it_fills_the_memory():
    pipe = iter([b'{"a":"', *[b"x" * MB] * 100])
    with pytest.raises(BadInput, match="the value at line 1 is larger than max_event"):
        next(read_values(pipe, KB))
    assert len(list(pipe)) > 85


def test_a_long_array_is_read_in_bounded_memory():
    piece = (json.dumps({"text": "x" * 10_000}) + ",\n").encode() * 100
    tracemalloc.start()
    try:
        count = sum(block.count for block in read_values(iter([b"[", *[piece] * 60, b"1]"]), MB))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 6001 and peak < 20 * MB
