"""Reading OTLP JSON as exporters usually write it, many times faster than protobuf's parser does.

The types here are made from protobuf's descriptors, and take only what that parser is sure to take. A request that
they do not take may still be sound, as with an unknown field or a number such as "1e3", so the parser decides then.
"""

import functools
import operator
from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
from google.protobuf.descriptor import FieldDescriptor
from msgspec import Meta

from sharedpq.protocols.otlp.messages import IDS, SCHEMAS

MAX_DEPTH = 15  # Of messages, each up to two levels of JSON. Neither the parser nor the cutter refuses so few.


class Unusual(Exception):
    """Only protobuf's parser can say whether the request is sound."""


def _text(pattern: str) -> Any:
    return Annotated[str, Meta(pattern=rf"\A(?:{pattern})\Z")]


def _number(least: int, most: int) -> Any:
    return Annotated[int, Meta(ge=least, le=most)]


_ID = _text("[0-9a-fA-F]{32}|[0-9a-fA-F]{16}|")
_BASE64 = _text("(?>[A-Za-z0-9+/]{4})*+(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?")
_SCALARS = {
    FieldDescriptor.CPPTYPE_STRING: str,
    FieldDescriptor.CPPTYPE_BOOL: bool,
    FieldDescriptor.CPPTYPE_DOUBLE: float | Literal["NaN", "Infinity", "-Infinity"],
    FieldDescriptor.CPPTYPE_INT32: _number(-(2**31), 2**31 - 1),
    FieldDescriptor.CPPTYPE_UINT32: _number(0, 2**32 - 1),
    FieldDescriptor.CPPTYPE_INT64: _number(-(2**63), 2**63 - 1) | _text("-?[1-8]?[0-9]{1,18}"),
    FieldDescriptor.CPPTYPE_UINT64: _number(0, 2**63 - 1) | _text("[0-9]{1,19}"),
}


def read_usual(signal: str, body: bytes) -> Any:
    """Return a request whose fields have protobuf's names, or raise Unusual. An absent field is None or empty."""
    try:
        request = _DECODERS[signal].decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise Unusual from None
    # A key that is repeated hides its earlier messages here, but not from the cutter. They show as missing braces,
    # unless a brace that was escaped makes up for them.
    if _braces(msgspec.json.encode(request)) != _braces(body) or (b"\\" in body and b"\\u007" in body):
        raise Unusual
    return request


def size_bound(message: Any) -> int:
    """Return no less than the size in protobuf of a log record, a resource or a scope, where keys are numbers."""
    return len(msgspec.json.encode(message))


def _braces(text: bytes) -> int:
    return text.count(b"{")


@functools.cache
def _struct(descriptor: Any, depth: int) -> Any:
    """Values can hold values, so each depth has types of its own, and the deepest have no fields for messages."""
    fields = [field for field in descriptor.fields if depth < MAX_DEPTH or not field.message_type]
    choices = [field.name for field in fields if field.containing_oneof and len(field.containing_oneof.fields) > 1]
    return msgspec.defstruct(
        descriptor.name,
        [_declaration(field, depth) for field in fields],
        namespace=_oneof_methods(choices) if choices else None,
        rename={field.name: field.json_name for field in fields},
        forbid_unknown_fields=True,
        omit_defaults=True,
        gc=False,
    )


def _declaration(field: Any, depth: int) -> tuple[str, Any, Any]:
    """Return a field's name, type and default."""
    if field.message_type:
        one = _struct(field.message_type, depth + 1)
    elif field.enum_type:
        one = _SCALARS[field.CPPTYPE_INT32] | Literal[tuple(field.enum_type.values_by_name)]
    elif field.type == field.TYPE_BYTES:
        one = _ID if field.name in IDS else _BASE64
    else:
        one = _SCALARS[field.cpp_type]
    if field.default_value == []:  # It is repeated. Old releases of protobuf lack `is_repeated`, and new ones `label`.
        return field.name, list[one], ()  # type: ignore[valid-type]
    return field.name, one | None, None


def _oneof_methods(choices: list[str]) -> dict[str, Callable[..., object]]:
    """Return the methods of a message that may have only one of these fields."""
    values, least_absent = operator.attrgetter(*choices), len(choices) - 1

    def check(message: Any) -> None:
        if values(message).count(None) < least_absent:
            raise Unusual

    def which(message: Any, _: str) -> str | None:
        return next((name for name in choices if getattr(message, name) is not None), None)

    return {"__post_init__": check, "WhichOneof": which}


# They are made now, so that no two threads prepare the same types at once.
_DECODERS = {signal: msgspec.json.Decoder(_struct(schema.request.DESCRIPTOR, 1)) for signal, schema in SCHEMAS.items()}
