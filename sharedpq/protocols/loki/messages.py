"""The protobuf form of a push, which travels as one block of snappy."""

from typing import Any

import cramjam
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from sharedpq.payload.lines import BadInput

CONTENT_TYPE = "application/x-protobuf"
PUSH_PATH = "/loki/api/v1/push"
MAX_SNAPPY_RATIO = 22  # At best, three bytes of snappy stand for 64.
_Field = descriptor_pb2.FieldDescriptorProto
_LABELS = {"one": _Field.LABEL_OPTIONAL, "required": _Field.LABEL_REQUIRED, "many": _Field.LABEL_REPEATED}


def _field(number: int, name: str, label: str, kind: str) -> descriptor_pb2.FieldDescriptorProto:
    if kind.istitle():
        return _Field(name=name, number=number, label=_LABELS[label], type=_Field.TYPE_MESSAGE, type_name=f".{kind}")
    return _Field(name=name, number=number, label=_LABELS[label], type=_Field.Type.Value(f"TYPE_{kind.upper()}"))


def _push_class(syntax: str, *, entries: str, parts: str) -> Any:
    """`entries` is the label of a stream's entries, and `parts` that of an entry's line, seconds and nanoseconds."""
    # Each message's fields, numbered from 1. Loki's strings are bytes here, which is the same on the wire: Go lets a
    # string hold what is not UTF-8, and this library would refuse it.
    stamp = "required" if parts == "required" else "one"
    schema = {
        "PushRequest": [("streams", "many", "Stream")],
        "Stream": [("labels", "one", "bytes"), ("entries", entries, "Entry")],
        "Entry": [("timestamp", stamp, "Timestamp"), ("line", parts, "bytes"), ("metadata", "many", "Pair")],
        "Timestamp": [("seconds", parts, "int64"), ("nanos", parts, "int32")],
        "Pair": [("name", "one", "bytes"), ("value", "one", "bytes")],
    }
    messages = [
        descriptor_pb2.DescriptorProto(name=name, field=[_field(n, *field) for n, field in enumerate(fields, 1)])
        for name, fields in schema.items()
    ]
    pool = descriptor_pool.DescriptorPool()
    pool.Add(descriptor_pb2.FileDescriptorProto(name="push.proto", syntax=syntax, message_type=messages))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("PushRequest"))


PushRequest = _push_class("proto3", entries="many", parts="one")
# The same bytes can be read in two more ways. This one reads the same values, and its `IsInitialized` also tells
# whether every entry has all its parts written out. Senders leave out a zero or an empty line.
CheckedPush = _push_class("proto2", entries="many", parts="required")
# Protobuf merges a message that comes again into the one before. So here each stream has a single entry, with lists of
# all the lines, seconds and nanoseconds, and no Python object is made for each entry.
MergedPush = _push_class("proto2", entries="one", parts="many")


def compress(message: bytes) -> bytes:
    return bytes(cramjam.snappy.compress_raw(message))


def decompressed_size(body: bytes) -> int:
    """Return the size that a body claims, without allocating it, or raise BadInput."""
    try:
        size: int = cramjam.snappy.decompress_raw_len(body)
    except cramjam.DecompressionError:
        raise _not_snappy() from None
    if size > MAX_SNAPPY_RATIO * len(body):
        raise _not_snappy()
    return size


def decompress(body: bytes) -> bytes:
    try:
        return bytes(cramjam.snappy.decompress_raw(body))
    except cramjam.DecompressionError:
        raise _not_snappy() from None


def _not_snappy() -> BadInput:
    return BadInput("the body is not a block of snappy; if it is JSON, send Content-Type: application/json")
