"""The bytes of one version of an object, over as many connections as that takes."""

import random
import threading
from typing import Any

from sharedpq.base.errors import Closed
from sharedpq.base.tasks import backoff
from sharedpq.base.units import KB
from sharedpq.transport.sqs.client import AwsClient, AwsFailure

PIECE = 64 * KB  # A connection that breaks loses at most this much of what it has brought.
MAX_FAILURES = 5  # In a row, with no byte in between.
RETRY_INITIAL, RETRY_LIMIT = 0.25, 4.0
GONE = ("NoSuchKey", "NoSuchVersion")  # A 403 or a bare 404 does not show that.
REPLACED = "PreconditionFailed"


class Download:
    """`open` and `read` block, and raise AwsFailure. `close` never blocks, and another thread may call it."""

    def __init__(self, client: AwsClient, bucket: str, key: str, version: str | None) -> None:
        self.bucket, self.key = bucket, key
        self.size = 0
        self.etag = self.encoding = ""
        self.version = ""  # What tells this content from any other that the key has had: a version id, or the ETag.
        self._client = client
        self._request = {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})
        self._body: Any = None
        self._position = self._failures = 0
        self._in_use, self._is_closed = threading.Lock(), threading.Event()

    @property
    def url(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    def open(self) -> None:
        self.read(0)

    def read(self, size: int) -> bytes:
        """Return fewer bytes only at the end of the object, so that where a connection broke changes nothing."""
        try:
            with self._in_use:
                return self._read(size)
        finally:
            if self._is_closed.is_set():
                self.close()

    def close(self) -> None:
        self._is_closed.set()
        if self._in_use.acquire(blocking=False):  # Otherwise the thread that is reading comes here afterwards.
            self._disconnect()
            self._in_use.release()

    def _read(self, size: int) -> bytes:
        pieces, end = [], self._position + size
        while not self.version or self._position < min(end, self.size):
            if self._is_closed.is_set():
                raise Closed("the download was given up")
            try:
                if self._body is None:
                    self._connect()
                else:
                    pieces.append(self._next_piece(min(PIECE, end - self._position)))
            except AwsFailure as failure:
                self._disconnect()
                self._failures += 1
                if not failure.may_pass or self._failures == MAX_FAILURES:
                    raise
                if self._failures > 1:  # The first is usual: a server closes a connection that backpressure left idle.
                    self._is_closed.wait(backoff(self._failures - 1, RETRY_INITIAL, RETRY_LIMIT, random.Random()))
        return b"".join(pieces)

    def _next_piece(self, size: int) -> bytes:
        try:
            piece: bytes = self._body.read(size)
        except Exception as error:  # These come from botocore, urllib3 and ssl.
            raise AwsFailure(str(self._client.explain(error)), may_pass=True) from None
        if not piece:
            raise AwsFailure("the reply ended before the object did", may_pass=True)
        self._position, self._failures = self._position + len(piece), 0
        return piece

    def _connect(self) -> None:
        rest = {"Range": f"bytes={self._position}-", "IfMatch": self.etag} if self.version else {}
        reply = self._client.call("get_object", self._request | rest)
        self._body = reply["Body"]
        if not reply.get("ETag") or "ContentLength" not in reply:
            raise AwsFailure("the endpoint did not answer as S3 does")
        # The version "null" is that of any content which was written while versioning was off.
        version = reply["ETag"] if reply.get("VersionId") in (None, "", "null") else reply["VersionId"]
        if not self.version:
            self.version, self.etag, self.size = version, reply["ETag"], reply["ContentLength"]
            self.encoding = reply.get("ContentEncoding", "")
        elif (version, reply["ETag"]) != (self.version, self.etag):
            raise AwsFailure("the object was replaced", REPLACED)
        elif self._position and not reply.get("ContentRange", "").startswith(f"bytes {self._position}-"):
            raise AwsFailure("the endpoint cannot go on with a download, since it ignores Range")

    def _disconnect(self) -> None:
        if self._body is not None:
            self._body.close()
            self._body = None
