"""A small SQS queue and S3 bucket in the test's own event loop, for faults and for what LocalStack is too slow for.

As on AWS, only a message's newest receipt deletes it, and an older one succeeds and does nothing.
"""

import asyncio
import contextlib
import functools
import hashlib
import itertools
import json
import math
import time
from collections import Counter
from dataclasses import dataclass
from unittest import mock
from urllib.parse import quote_plus, unquote

from aiohttp import web
from botocore.loaders import JSONFileLoader

from sharedpq.base.tasks import Signal

BUCKET = "logs"
# Each new session would read botocore's descriptions of AWS again, which is much of a short test's time.
_load_once = staticmethod(functools.cache(JSONFileLoader().load_file))


@dataclass
class Queued:
    id: str
    body: str
    group: str | None
    receive_count: int = 0
    visible_at: float = 0.0
    hidden_for: int | None = None  # What the last change of its visibility asked for.
    is_deleted: bool = False

    @property
    def receipt(self):
        return f"{self.id}/{self.receive_count}"


def etag_of(data):
    return hashlib.md5(data).hexdigest()


def record(key, data=None, *, name="ObjectCreated:Put", bucket=BUCKET, **fields):
    named = {"key": quote_plus(key, "/"), **({} if data is None else {"eTag": etag_of(data)}), **fields}
    return {"eventVersion": "2.1", "eventName": name, "s3": {"bucket": {"name": bucket}, "object": named}}


def s3_error(status, code, more="", **headers):
    return web.Response(status=status, text=f"<Error><Code>{code}</Code>{more}</Error>", headers=headers)


def sqs_error(status, code, message="no"):
    return web.json_response({"__type": code, "message": message}, status=status)


class FakeAws:
    """`on_call(operation, request, body)` and `on_get(key, request)` may wait, and may return a reply of their own."""

    def __init__(self):
        self.url = ""
        self.messages = {}
        self.objects = {}  # By key, or by key and version.
        self.calls, self.polls = Counter(), 0
        self.changed = Signal()
        self.cut_after = lambda key, start: None  # The bytes after which a download's connection is closed.
        self.entry_error = lambda operation, message: None  # The code, and whether the sender is at fault.
        self.on_call = self.on_get = None
        self.poll_seconds = 0.1
        self._numbers = itertools.count()

    def keys(self, type, queue="q", **keys):
        queue_url = f"https://sqs.eu-west-1.example/123456789012/{queue}"
        return {"type": type, "queue_url": queue_url, "options": {"endpoint_url": self.url}} | keys

    def send(self, body, group=None):
        message = Queued(f"m{next(self._numbers)}", body.decode() if isinstance(body, bytes) else body, group)
        self.messages[message.id] = message
        self.changed.notify()
        return message

    def announce(self, *records, group=None):
        return self.send(json.dumps({"Records": records}), group)

    def upload(self, key, data, group=None):
        self.objects[key] = data
        return self.announce(record(key, data), group=group)

    def show(self, message):
        """Act as if its visibility time-out had passed."""
        message.visible_at, message.hidden_for = 0, None
        self.changed.notify()

    def visible(self):
        now, busy = time.monotonic(), set()
        for message in self.messages.values():
            if message.visible_at > now:
                busy.add(message.group or message.id)
            elif message.group not in busy:
                yield message

    async def handle(self, request):
        if request.method == "GET":
            return await self._get(request)
        operation, body = request.headers["X-Amz-Target"].partition(".")[2], json.loads(await request.content.read())
        self.calls[operation] += 1
        if self.on_call and (reply := await self.on_call(operation, request, body)) is not None:
            return reply
        data = json.dumps(self._each(operation, body) if "Entries" in body else await self._receive(body)).encode()
        # aiohttp keeps a connection's last reply, and one with a body would look like a leak.
        reply = web.StreamResponse(headers={"Content-Length": str(len(data))})
        with contextlib.suppress(ConnectionError):
            await reply.prepare(request)
            await reply.write(data)
        return reply

    async def _receive(self, body):
        assert 1 <= body["MaxNumberOfMessages"] <= 10
        self.polls += 1
        try:
            await self.changed.until(lambda: any(self.visible()), asyncio.get_running_loop().time() + self.poll_seconds)
        finally:
            self.polls -= 1
        found = []
        for message in list(itertools.islice(self.visible(), body["MaxNumberOfMessages"])):
            message.receive_count += 1
            message.visible_at = time.monotonic() + body.get("VisibilityTimeout", 0)
            known = {"ApproximateReceiveCount": str(message.receive_count), "SentTimestamp": "1700000000123"}
            known |= {"MessageGroupId": message.group} if message.group else {}
            fields = {"MessageId": message.id, "ReceiptHandle": message.receipt, "Body": message.body}
            found.append(fields | {"Attributes": known})
        return {"Messages": found}

    def _each(self, operation, body):
        assert 1 <= len(body["Entries"]) <= 10
        reply = {"Successful": [], "Failed": []}
        for entry in body["Entries"]:
            message = self.messages.get(entry["ReceiptHandle"].partition("/")[0])
            if error := self.entry_error(operation, message):
                reply["Failed"].append({"Id": entry["Id"], "Code": error[0], "SenderFault": error[1]})
                continue
            reply["Successful"].append({"Id": entry["Id"]})
            if not message or message.receipt != entry["ReceiptHandle"]:
                continue
            if operation == "DeleteMessageBatch":
                message.is_deleted, message.visible_at = True, math.inf
                del self.messages[message.id]
            else:
                message.hidden_for = entry["VisibilityTimeout"]
                message.visible_at = time.monotonic() + message.hidden_for
        self.changed.notify()
        return reply

    async def _get(self, request):
        key, version = unquote(request.raw_path.partition("?")[0].split("/", 2)[2]), request.query.get("versionId")
        self.calls["GetObject"] += 1
        if self.on_get and (reply := await self.on_get(key, request)) is not None:
            return reply
        if (data := self.objects.get((key, version) if version else key)) is None:
            return s3_error(404, "NoSuchVersion" if version else "NoSuchKey")
        headers = {"ETag": f'"{etag_of(data)}"'} | ({"x-amz-version-id": version} if version else {})
        if request.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
            return s3_error(412, "PreconditionFailed")
        if (start := request.http_range.start) is not None:
            if start >= len(data):
                return s3_error(416, "InvalidRange")
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        status, rest = 200 if start is None else 206, data[start:]
        if (cut := self.cut_after(key, start or 0)) is None or cut >= len(rest):
            return web.Response(status=status, body=rest, headers=headers)
        reply = web.StreamResponse(status=status, headers=headers | {"Content-Length": str(len(rest))})
        await reply.prepare(request)
        await reply.write(rest[:cut])
        request.transport.close()
        return reply


@contextlib.asynccontextmanager
async def fake_aws():
    aws = FakeAws()
    runner = web.ServerRunner(web.Server(aws.handle, access_log=None), shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    aws.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    try:
        with mock.patch.object(JSONFileLoader, "load_file", _load_once):
            yield aws
    finally:
        await runner.cleanup()
