"""The protobuf form of a push, which travels as one block of snappy."""

from typing import Any

import cramjam
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from sharedpq.payload.lines import BadInput

CONTENT_TYPE = "application/x-protobuf"
PUSH_PATH = "/loki/api/v1/push"
MAX_SNAPPY_RATIO = 22  # At best, three bytes of snappy stand for 64.
_Field = descriptor_pb2.FieldDescriptorProto
_LABELS = {"": _Field.LABEL_OPTIONAL, "required": _Field.LABEL_REQUIRED, "repeated": _Field.LABEL_REPEATED}
# Each message's fields, numbered from 1. Loki's strings are bytes here, which is the same on the wire: Go lets a string
# hold what is not UTF-8, and this library would refuse it.
_MESSAGES = {
    "PushRequest": {"streams": "repeated Stream"},
    "Stream": {"labels": "bytes", "entries": "repeated Entry"},
    "Entry": {"timestamp": "Timestamp", "line": "bytes", "metadata": "repeated Pair"},
    "Timestamp": {"seconds": "int64", "nanos": "int32"},
    "Pair": {"name": "bytes", "value": "bytes"},
}


def _field(number: int, name: str, declared: str) -> descriptor_pb2.FieldDescriptorProto:
    label, _, kind = declared.rpartition(" ")
    if kind in _MESSAGES:
        return _Field(name=name, number=number, label=_LABELS[label], type=_Field.TYPE_MESSAGE, type_name=f".{kind}")
    return _Field(name=name, number=number, label=_LABELS[label], type=_Field.Type.Value(f"TYPE_{kind.upper()}"))


def _message_class(root: str, syntax: str, **changed: dict[str, str]) -> Any:
    messages = [
        descriptor_pb2.DescriptorProto(name=name, field=[_field(n, *item) for n, item in enumerate(fields.items(), 1)])
        for name, fields in (_MESSAGES | changed).items()
    ]
    pool = descriptor_pool.DescriptorPool()
    pool.Add(descriptor_pb2.FileDescriptorProto(name="push.proto", syntax=syntax, message_type=messages))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(root))


PushRequest = _message_class("PushRequest", "proto3")
# This reads the same values, and its `IsInitialized` also tells whether every entry has all its parts written out.
# Senders leave out a zero or an empty line.
CheckedPush = _message_class(
    "PushRequest",
    "proto2",
    Entry={"timestamp": "required Timestamp", "line": "required bytes", "metadata": "repeated Pair"},
    Timestamp={"seconds": "required int64", "nanos": "required int32"},
)
# Protobuf merges a message that comes again into the one before. So these two read a stream's entries, and then their
# timestamps, as one message with a list for each field. That spares Python several objects for each entry.
MergedPush = _message_class(
    "PushRequest",
    "proto2",
    Stream={"labels": "bytes", "entries": "Entry"},
    Entry={"timestamps": "repeated bytes", "lines": "repeated bytes", "metadata": "repeated bytes"},
)
MergedTimestamp = _message_class(
    "Timestamp", "proto2", Timestamp={"seconds": "repeated int64", "nanos": "repeated int32"}
)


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
