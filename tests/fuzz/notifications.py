"""A bucket's notifications, and what their reader must do whatever the bytes."""

import json

from sharedpq.payload.lines import BadInput, to_utf8
from sharedpq.payload.places import place_prefix
from sharedpq.protocols.s3.notifications import read_notification


def from_sns(body):
    return json.dumps({"Type": "Notification", "Message": body.decode()}).encode()


PLACE = b'{"bucket":{"name":"logs"},"object":{"key":"a+%C3%A9.log","eTag":"e","versionId":"v"}}'
DIRECT = b'{"Records":[{"eventName":"ObjectCreated:Put","s3":%s},{"eventName":"ObjectRemoved:Delete","s3":{}}]}' % PLACE
BRIDGED = b'{"source":"aws.s3","detail-type":"Object Created","detail":%s}' % PLACE
EXAMPLES = (DIRECT, BRIDGED, from_sns(DIRECT), from_sns(BRIDGED), b'{"Event":"s3:TestEvent"}')


def check(data):
    """A message that is accepted gets deleted, so it must announce something. Its names must be fit to make ids of."""
    try:
        created, ignored = notification = read_notification(data)
    except BadInput:
        return
    assert created or ignored
    for new in created:
        assert len({place_prefix("s3", new.bucket, key) for key in new.keys}) == len(new.keys) > 0
    if b"Notification" not in (text := to_utf8(data)) and b"\\u" not in text and text.isascii():
        assert read_notification(from_sns(text)) == notification
