"""A store under a prefix of an S3 bucket, on AWS or a compatible server.

Every object is one PUT, which S3 makes atomic and durable. Nothing relies on conditional writes or on what an
ETag means, and the bucket is never created.
"""

import base64
import contextlib
import email.utils
import hashlib
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

import boto3
import pydantic
from botocore import exceptions
from botocore.config import Config

from sharedpq.base.errors import ConfigError, StoreUnavailable
from sharedpq.base.settings import BadKey, Settings
from sharedpq.base.text import printable
from sharedpq.store.backends.buckets import delete_each, parse_location, visible
from sharedpq.store.backends.clock import StampClock
from sharedpq.store.backends.renewal import Connected, Recipe, RenewedClient
from sharedpq.store.backends.s3_errors import code_of, judge, judge_reply, status_of
from sharedpq.store.contract import Flaw, Missing, Page, PermanentFailure, Space, Stored

MAX_KEYS = 1000
CLOCK_FRESH_SECONDS = 60
STALE_CREDENTIALS = (
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "InvalidToken",
    "SignatureDoesNotMatch",
)


def client_settings() -> dict[str, Any]:
    """Return botocore's settings. Two attempts that time out still fit in `Store.deadline`."""
    return {
        "retries": {"mode": "standard", "total_max_attempts": 1},
        "connect_timeout": 4,
        "read_timeout": 10,
        "max_pool_connections": 40,
        # Some compatible servers reject the checksums that botocore would add. Segments carry their own.
        "request_checksum_calculation": "when_required",
        "response_checksum_validation": "when_required",
    }


def checksum_of(body: bytes, bucket: str) -> dict[str, str]:
    """Return a put's checksum. A bucket with Object Lock demands one, and a directory bucket does not take this."""
    if is_directory_bucket(bucket):
        return {}
    return {"ContentMD5": base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()}


def encryption_flaws(url: str, asked: Mapping[str, Any], reply: Mapping[str, Any]) -> list[Flaw]:
    """A server that encrypts an object says so in its reply to the put."""
    wanted, got = asked.get("ServerSideEncryption"), reply.get("ServerSideEncryption")
    if not wanted or got == wanted:
        return []
    outcome = f"it uses {printable(got, 30)}" if got else "it does not say that it encrypts what it stores"
    return [Flaw(f"{url} ignores the encryption in store.options (sse: {wanted}): {outcome}", is_certain=True)]


def check_endpoint(key: str, url: str | None) -> None:
    if url and not _is_endpoint(url):
        raise BadKey(key, "write it like https://host:9000, without credentials or a query")


class AwsOptions(Settings):
    """What the store and the sources that use AWS have in common."""

    endpoint_url: str | None = None
    region: str | None = None
    profile: str | None = None

    @pydantic.model_validator(mode="after")
    def _check_place(self) -> Self:
        check_endpoint("endpoint_url", self.endpoint_url)
        if self.region and not re.fullmatch(r"[A-Za-z0-9-]{1,63}", self.region):
            raise BadKey("region", "write it like us-east-1")
        return self

    def credentials(self) -> dict[str, str]:
        """Return a session's arguments for keys that the options give. Without any, botocore looks for some."""
        return {}

    def make_client(self, session: Any, service: str, settings: Mapping[str, Any]) -> Any:
        require_credentials(session)
        return session.client(service, endpoint_url=self.endpoint_url or None, config=Config(**settings))

    def encryption(self) -> dict[str, str]:
        """Return the arguments by which a put asks for encryption."""
        return {}


class S3Options(AwsOptions):
    sse: Literal["AES256", "aws:kms", "aws:kms:dsse"] | None = None
    kms_key_id: str | None = None  # On its own it implies `sse: aws:kms`.

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.kms_key_id and self.sse == "AES256":
            raise BadKey("kms_key_id", "needs sse to be aws:kms or aws:kms:dsse")
        return self

    def encryption(self) -> dict[str, str]:
        if self.kms_key_id:
            return {"ServerSideEncryption": self.sse or "aws:kms", "SSEKMSKeyId": self.kms_key_id}
        return {"ServerSideEncryption": self.sse} if self.sse else {}


class S3Backend:
    remote = True

    def __init__(self, url: str, options: Mapping[str, Any], model: type[AwsOptions] = S3Options) -> None:
        """`model` says how the options are written."""
        location = parse_location(url)
        self.url, self._bucket, self._prefix = location.url, location.bucket, location.prefix
        self._model, self._options = model, parse_options(model, options)
        open_session(self._options, "store.options")  # This checks the profile.
        self._client = RenewedClient(self.url, _recipe(self._options))
        self._clock = StampClock(CLOCK_FRESH_SECONDS)
        self._is_directory_bucket = is_directory_bucket(self._bucket)
        self._deletes_in_bulk = True
        self._flaws: list[Flaw] = []

    def prepare(self, folders: Sequence[str]) -> None:
        pass

    def put(self, key: str, parts: Sequence[bytes]) -> None:
        body, encryption = b"".join(parts), self._options.encryption()
        with self._explaining("write", key):
            checksum = checksum_of(body, self._bucket)
            reply = self._request("put_object", Key=self._prefix + key, Body=body, **checksum, **encryption)
        if "ETag" not in reply:  # A web server at a mistaken address may answer 200 to anything.
            raise PermanentFailure(self._message("write", key, "the endpoint did not answer as S3 does"))
        self._flaws = encryption_flaws(self.url, encryption, reply)

    def read(self, key: str) -> Stored:
        with self._explaining("read", key):
            reply = self._request("get_object", Key=self._prefix + key)
            with contextlib.closing(reply["Body"]) as stream:
                body = stream.read()  # Raises if it is shorter than Content-Length.
        if "LastModified" not in reply:
            raise PermanentFailure(self._message("read", key, "the endpoint did not answer as S3 does"))
        return Stored(body, reply["LastModified"].timestamp())

    def page(self, folder: str, after: str, limit: int | None, token: str | None) -> Page:
        if not self._is_directory_bucket:
            names, token = self._list(folder, after, max(1, min(limit or MAX_KEYS, MAX_KEYS)), token)
            return Page(visible(names, after), token)
        # A directory bucket lists in no order and cannot start past a name, so it takes the whole folder.
        names, token = self._list(folder, "", MAX_KEYS, None)
        while token:
            more, token = self._list(folder, "", MAX_KEYS, token)
            names += more
        return Page(visible(names, after))

    def delete(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), MAX_KEYS):
            batch = keys[start : start + MAX_KEYS]
            if len(batch) == 1 or not self._deletes_in_bulk:
                delete_each(batch, self._delete_one)
            elif not self._delete_in_bulk(batch):
                delete_each(batch, self._delete_one)
                self._deletes_in_bulk = False  # Single deletes worked, so the server lacks bulk ones.

    def tidy(self, folder: str, before: float, remove: bool) -> None:
        pass

    def now(self) -> float | None:
        if not self._clock.is_fresh():
            with contextlib.suppress(StoreUnavailable):
                self._list("", "", 1, None)
        return self._clock.now() if self._clock.is_fresh() else None

    def space(self) -> Space | None:
        return None

    def flaws(self) -> list[Flaw]:
        return self._flaws

    def close(self) -> None:
        self._client.discard()

    def renew_options(self, options: Mapping[str, Any]) -> None:
        parsed = parse_options(self._model, options)
        self._client.change(_recipe(parsed))
        self._options = parsed

    def warnings(self) -> list[str]:
        """Return what an operator should change about the bucket. This asks the store."""
        if self._is_directory_bucket:
            return []  # A directory bucket has no versions.
        try:
            with self._explaining("read the versioning settings of", ""):
                if self._request("get_bucket_versioning").get("Status") != "Enabled":
                    return []
                if any(self._expires_old_versions(rule) for rule in self._lifecycle_rules()):
                    return []
        except StoreUnavailable as error:
            return [f"{error}; make sure that versioning is off or that old versions expire"]
        return [
            f"the bucket {self._bucket} keeps every heartbeat and delivered segment as an old version; "
            "suspend versioning, or add a lifecycle rule that expires noncurrent versions"
        ]

    def _lifecycle_rules(self) -> list[dict[str, Any]]:
        try:
            return list(self._request("get_bucket_lifecycle_configuration").get("Rules", []))
        except exceptions.ClientError as error:
            if code_of(error) != "NoSuchLifecycleConfiguration":
                raise
            return []

    def _expires_old_versions(self, rule: Mapping[str, Any]) -> bool:
        scope = rule.get("Filter") or {"Prefix": rule.get("Prefix", "")}
        covers_store = set(scope) == {"Prefix"} and self._prefix.startswith(scope["Prefix"])
        return covers_store and rule.get("Status") == "Enabled" and "NoncurrentVersionExpiration" in rule

    def _list(self, folder: str, after: str, count: int, token: str | None) -> Page:
        prefix = self._prefix + (f"{folder}/" if folder else "")
        start = {"ContinuationToken": token} if token else {"StartAfter": prefix + after} if after else {}
        with self._explaining("list", folder):
            reply = self._request("list_objects_v2", Prefix=prefix, Delimiter="/", MaxKeys=count, **start)
        token = reply.get("NextContinuationToken") if reply.get("IsTruncated") else None
        if "IsTruncated" not in reply or (reply["IsTruncated"] and not token):
            raise PermanentFailure(self._message("list", folder, "the endpoint did not answer as S3 does"))
        keys = [entry["Key"] for entry in reply.get("Contents", [])]
        keys += [entry["Prefix"] for entry in reply.get("CommonPrefixes", [])]
        return Page([key[len(prefix) :].removesuffix("/") for key in keys], token)

    def _delete_one(self, key: str) -> None:
        with contextlib.suppress(Missing), self._explaining("delete", key):
            self._request("delete_object", Key=self._prefix + key)

    def _delete_in_bulk(self, keys: Sequence[str]) -> bool:
        """Return False if the server rejects the request itself, as some do for its mandatory checksum."""
        objects = [{"Key": self._prefix + key} for key in keys]
        with self._explaining("delete", keys[0]):
            try:
                reply = self._request("delete_objects", Delete={"Objects": objects, "Quiet": True})
            except exceptions.ClientError as error:
                says_nothing = code_of(error) in ("RequestTimeout", *STALE_CREDENTIALS)
                if status_of(error) in (400, 405, 411, 501) and not says_nothing:
                    return False
                raise
        for failure in reply.get("Errors", []):  # Failures of single keys come in a reply with status 200.
            kind, cause = judge_reply(failure.get("Code", ""), 200, failure.get("Message", ""))
            if kind is not Missing:
                raise kind(self._message("delete", failure.get("Key", "").removeprefix(self._prefix), cause))
        return True

    def _request(self, operation: str, **arguments: Any) -> dict[str, Any]:
        connected = self._client.get()
        asked_at = time.monotonic()
        try:
            reply: dict[str, Any] = getattr(connected.client, operation)(Bucket=self._bucket, **arguments)
        except exceptions.ClientError as error:
            if code_of(error) in STALE_CREDENTIALS:
                self._client.note_rejection()
            raise
        if (stamp := _date_of(reply)) is not None:
            self._clock.observe(stamp, asked_at)
        return reply

    @contextlib.contextmanager
    def _explaining(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # botocore lets errors from urllib3, ssl and its XML parser through.
            kind, cause = judge(error)
            raise kind(self._message(action, key, cause)) from None

    def _message(self, action: str, key: str, cause: str) -> str:
        return f"cannot {action} {self.url}{printable(key and f'/{key}')}: {cause}"


def is_directory_bucket(bucket: str) -> bool:
    return bucket.endswith(("--x-s3", "--xa-s3"))


def _is_endpoint(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_address and parts.scheme in ("http", "https") and not re.search(r"[@?#\s]", url)


def parse_options(model: type[AwsOptions], options: Mapping[str, Any]) -> AwsOptions:
    try:
        return model.parse(options)
    except ConfigError as error:
        raise ConfigError("\n".join(f"store.options.{line}" for line in str(error).splitlines())) from None


def aws_files() -> list[Path]:
    """Return the files that botocore reads only once. It reads a role's token again whenever it renews the role."""
    defaults = {
        "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
        "AWS_CONFIG_FILE": "~/.aws/config",
        "AWS_CA_BUNDLE": "",
    }
    names = [os.environ.get(variable, default) for variable, default in defaults.items()]
    return [Path(os.path.expanduser(os.path.expandvars(name))) for name in names if name]


def _recipe(options: AwsOptions) -> Recipe:
    return aws_recipe("s3", options, "store.options", client_settings())


def aws_recipe(service: str, options: AwsOptions, path: str, settings: Mapping[str, Any]) -> Recipe:
    """`path` says where the options are in the configuration, and `settings` are botocore's."""

    def connect() -> Connected:
        client = options.make_client(open_session(options, path), service, settings)
        client.meta.events.register("before-sign.s3.PutObject", _send_body_at_once)
        return Connected(client, client.meta.endpoint_url, client.close)

    return Recipe(connect, aws_files())


def open_session(options: AwsOptions, path: str) -> Any:
    # Other AWS tools read AWS_REGION, and botocore reads only AWS_DEFAULT_REGION.
    region = options.region or os.environ.get("AWS_REGION") or None
    try:
        return boto3.Session(profile_name=options.profile or None, region_name=region, **options.credentials())
    except exceptions.ProfileNotFound as error:
        setting = f"{path}.profile" if options.profile else "AWS_PROFILE"
        raise ConfigError(f"{setting}: there is no AWS profile {error.kwargs['profile']!r}") from None
    except exceptions.BotoCoreError as error:
        raise ConfigError(f"the AWS configuration files cannot be read ({type(error).__name__})") from None


def require_credentials(session: Any) -> None:
    """A client made without credentials never looks again, though a role may only be slow to come."""
    if session.get_credentials() is None:
        raise exceptions.NoCredentialsError


def _date_of(reply: Mapping[str, Any]) -> float | None:
    # A header that was sent twice arrives joined by a comma.
    first, zone, _ = reply["ResponseMetadata"]["HTTPHeaders"].get("date", "").partition("GMT")
    parsed = email.utils.parsedate_tz(first + zone)
    return email.utils.mktime_tz(parsed) if parsed else None


def _send_body_at_once(request: Any, **_: Any) -> None:
    """Waiting for "100 Continue" would add a round trip to every acknowledgement.

    Older releases of botocore also misread that reply with a recent urllib3.
    """
    del request.headers["Expect"]
