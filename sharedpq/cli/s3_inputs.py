"""The objects that an `s3://` or `s3a://` URL names, and their bytes. Patterns mean what they do in fsspec."""

import errno
import io
import random
import re
import time
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

from fsspec.utils import glob_translate

from sharedpq.base.tasks import backoff
from sharedpq.protocols.s3.download import MAX_FAILURES, RETRY_INITIAL, RETRY_LIMIT, Download
from sharedpq.store.backends.s3 import is_directory_bucket
from sharedpq.store.backends.s3fs_options import S3fsOptions
from sharedpq.transport.sqs.client import AwsClient, AwsFailure

# An access point's ARN stands for a bucket, and has slashes of its own.
_PLACE = re.compile(r"(arn:[^/]*:(?:outpost/[^/]+/)?(?:accesspoint|bucket)/[^/]+|[^/]*)/?(.*)", re.DOTALL)
_WILDCARD = re.compile(r"[*?\[]")


class S3Object(NamedTuple):
    client: AwsClient
    bucket: str
    key: str
    version: str | None = None

    @property
    def url(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_Reader(Download(*self)))


class _Reader(io.RawIOBase):
    def __init__(self, download: Download) -> None:
        self._download = download

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._download.read(len(buffer))
        except AwsFailure as failure:
            raise OSError(errno.EIO, str(failure)) from None
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._download.close()
        super().close()


def find_objects(url: str, options: Mapping[str, Any]) -> list[S3Object]:
    """Return the object of exactly that name, which takes no right to list, or else those that match, in order."""
    client = AwsClient("s3", "put", S3fsOptions.parse(options))
    [(bucket, path), *_] = _PLACE.findall(url.partition("://")[2].strip("/"))
    key, _, version = path.partition("?versionId=")
    is_pattern = bool(_WILDCARD.search(key)) and not version
    if not key:
        return []
    try:
        _call(client, "head_object", {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {}))
    except AwsFailure as failure:
        # S3 may answer 403 for a missing key, so a pattern is tried after any refusal.
        if failure.may_pass or not (is_pattern or failure.code in ("404", "NoSuchKey")):
            raise
        return [S3Object(client, bucket, name) for name in sorted(_matches(client, bucket, key))] if is_pattern else []
    return [S3Object(client, bucket, key, version or None)]


def _matches(client: AwsClient, bucket: str, pattern: str) -> Iterator[str]:
    wanted, prefix = re.compile(glob_translate(pattern)), _WILDCARD.split(pattern)[0]
    is_one_folder = "**" not in pattern and "/" not in pattern[len(prefix) :]
    if is_directory_bucket(bucket):  # It lists only whole folders.
        prefix = prefix[: prefix.rfind("/") + 1]
    request = {"Bucket": bucket, "Prefix": prefix} | ({"Delimiter": "/"} if is_one_folder else {})
    while True:
        reply = _call(client, "list_objects_v2", request)
        keys = (entry["Key"] for entry in reply.get("Contents", ()))
        yield from (key for key in keys if wanted.match(key) and not key.endswith("/"))  # That marks a folder.
        if reply.get("IsTruncated") is False:
            return
        if not reply.get("NextContinuationToken"):
            raise AwsFailure("the endpoint did not answer as S3 does")
        request["ContinuationToken"] = reply["NextContinuationToken"]


def _call(client: AwsClient, operation: str, arguments: dict[str, Any]) -> dict[str, Any]:
    for failures in range(1, MAX_FAILURES):
        try:
            return client.call(operation, arguments)
        except AwsFailure as failure:
            if not failure.may_pass:
                raise
            time.sleep(backoff(failures, RETRY_INITIAL, RETRY_LIMIT, random.Random()))
    return client.call(operation, arguments)
