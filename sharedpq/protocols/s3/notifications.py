"""Which objects a message announces. It comes from S3 itself or from EventBridge, perhaps through SNS."""

from typing import NamedTuple
from urllib.parse import unquote_plus

import msgspec

from sharedpq.payload.json_objects import MALFORMED
from sharedpq.payload.lines import BadInput, to_utf8


class NewObject(NamedTuple):
    bucket: str
    keys: tuple[str, ...]  # What its key may be. There are two where it is not known whether that is encoded.
    version: str | None
    etag: str | None


class Notification(NamedTuple):
    created: list[NewObject]
    ignored: list[str]  # The names of its other events.


class _Bucket(msgspec.Struct):
    name: str


class _Object(msgspec.Struct):
    """S3 and EventBridge spell the same things differently."""

    key: str
    version: str | None = msgspec.field(name="versionId", default=None)
    etag: str | None = msgspec.field(name="eTag", default=None)
    bridge_version: str | None = msgspec.field(name="version-id", default=None)
    bridge_etag: str | None = msgspec.field(name="etag", default=None)


class _Place(msgspec.Struct):
    bucket: _Bucket
    object: _Object


class _Record(msgspec.Struct):
    name: str = msgspec.field(name="eventName")
    s3: msgspec.Raw


class _Message(msgspec.Struct):
    records: list[_Record] | None = msgspec.field(name="Records", default=None)
    test: str = msgspec.field(name="Event", default="")
    sns_type: str = msgspec.field(name="Type", default="")
    sns_message: str = msgspec.field(name="Message", default="")
    source: str = ""
    detail_type: str = msgspec.field(name="detail-type", default="")
    detail: msgspec.Raw = msgspec.Raw(b"null")


_MESSAGE, _PLACE = msgspec.json.Decoder(_Message), msgspec.json.Decoder(_Place)


def read_notification(body: bytes) -> Notification:
    """Raise BadInput for anything that is not known to be one, since it may stand for events that would be lost."""
    try:
        message = _MESSAGE.decode(to_utf8(body))
        if message.sns_type == "Notification":
            message = _MESSAGE.decode(message.sns_message)
        return _read(message)
    except MALFORMED as error:
        raise BadInput(f"it is not a bucket's notification: {error}") from None


def _read(message: _Message) -> Notification:
    if message.records:
        created, ignored = [], []
        for record in message.records:
            if record.name.removeprefix("s3:").startswith("ObjectCreated:"):
                created.append(_new_object(record.s3, is_encoded=True))
            else:
                ignored.append(record.name)
        return Notification(created, ignored)
    if message.test == "s3:TestEvent":
        return Notification([], [message.test])
    if message.source == "aws.s3" and message.detail_type == "Object Created":
        return Notification([_new_object(message.detail, is_encoded=False)], [])
    if message.source == "aws.s3" and message.detail_type.startswith("Object "):
        return Notification([], [message.detail_type])
    if message.sns_type == "SubscriptionConfirmation":
        raise BadInput("it asks to confirm a subscription to an SNS topic")
    raise BadInput("it is not a bucket's notification")


def _new_object(raw: msgspec.Raw, *, is_encoded: bool) -> NewObject:
    """Unless the key `is_encoded` for certain, it may also be meant as it stands."""
    place = _PLACE.decode(raw)
    named, decoded = place.object, unquote_plus(place.object.key)
    keys = (decoded,) if is_encoded or decoded == named.key else (decoded, named.key)
    return NewObject(place.bucket.name, keys, named.version or named.bridge_version, named.etag or named.bridge_etag)
