"""The keys of a source that consumes an SQS queue."""

import re
from typing import Annotated, Self

import pydantic

from sharedpq.base.settings import BadKey, Duration
from sharedpq.contracts.source import SourceSettings
from sharedpq.store.backends.s3 import AwsOptions, open_session

_QUEUE_URL = re.compile(r"https?://[\w.:\[\]-]+(/[\w.-]+){2,}", re.ASCII)
# The first is also the form for FIPS, China and VPC endpoints. The second is an older one.
_REGION_IN_HOST = re.compile(r"[/.]sqs(?:-fips)?\.([a-z]+(?:-[a-z]+)+-\d+)\.|//([a-z0-9-]+)\.queue\.amazonaws\.com")


def _check_queue_url(url: str) -> str:
    if not _QUEUE_URL.fullmatch(url := url.strip().removesuffix("/")):
        raise ValueError("is not a queue's URL; write it like https://sqs.eu-west-1.amazonaws.com/123456789012/logs")
    return url


def _check_visibility(seconds: float) -> float:
    if not 2 <= seconds <= 3600 or seconds % 1:
        raise ValueError("must be whole seconds, from 2s to 1h")
    return seconds


class Options(AwsOptions):
    access_key_id: str | None = None
    secret_access_key: pydantic.SecretStr | None = None
    session_token: pydantic.SecretStr | None = None

    @pydantic.model_validator(mode="after")
    def _check_credentials(self) -> Self:
        if self.access_key_id and not self.secret_access_key:
            raise BadKey("secret_access_key", "is required with access_key_id")
        if (self.secret_access_key or self.session_token) and not self.access_key_id:
            raise BadKey("access_key_id", "is required with secret_access_key or session_token")
        return self

    def credentials(self) -> dict[str, str]:
        secrets = {"aws_secret_access_key": self.secret_access_key, "aws_session_token": self.session_token}
        given = {name: secret.get_secret_value() for name, secret in secrets.items() if secret}
        return given | {"aws_access_key_id": self.access_key_id} if self.access_key_id else {}


class ConsumerSettings(SourceSettings):
    queue_url: Annotated[str, pydantic.AfterValidator(_check_queue_url)]
    visibility_timeout: Annotated[Duration, pydantic.AfterValidator(_check_visibility)] = 60.0
    options: Options = pydantic.Field(default_factory=Options)

    @property
    def queue_options(self) -> Options:
        """The options, with the region that the queue's URL names if they have none."""
        found = _REGION_IN_HOST.search(self.queue_url.lower())
        return self.options.model_copy(update={"region": self.options.region or (found and (found[1] or found[2]))})

    @property
    def fixed(self) -> object:
        """The queue that the receipts in hand belong to."""
        return self.queue_url, self.options.endpoint_url, self.options.region

    def check(self) -> None:
        open_session(self.options, "options")
