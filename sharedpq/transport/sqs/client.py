"""A source's blocking calls to an AWS service. It finds and renews credentials as the S3 store does."""

import logging
from typing import Any

from sharedpq.base.errors import ConfigError, Error
from sharedpq.store.backends.renewal import RenewedClient
from sharedpq.store.backends.s3 import STALE_CREDENTIALS, AwsOptions, aws_recipe, client_settings
from sharedpq.store.backends.s3_errors import code_of, judge
from sharedpq.store.contract import Missing, PermanentFailure

# At lower levels botocore logs each signed request with its session token, and each reply with its messages.
logging.getLogger("botocore").setLevel(logging.ERROR)


class AwsFailure(Error):
    def __init__(self, cause: str, code: str = "", *, may_pass: bool = False) -> None:
        """`code` is the service's name for the error. One that `may_pass` is worth another attempt soon."""
        super().__init__(cause)
        self.code, self.may_pass = code, may_pass


class AwsClient:
    """Any thread may call it. Each call is one attempt, with botocore's time-outs."""

    def __init__(self, service: str, source: str, options: AwsOptions) -> None:
        self._service, self._owner = service, f"source {source}"
        self._options, self._client = options, self._new_client(options)

    def use(self, options: AwsOptions) -> None:
        """Calls in flight finish with the former options."""
        if options != self._options:
            self._options, self._client = options, self._new_client(options)

    def call(self, operation: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the reply, or raise AwsFailure."""
        try:
            connected = self._client.get()
            reply: dict[str, Any] = getattr(connected.client, operation)(**arguments)
        except ConfigError as error:
            raise AwsFailure(str(error)) from None
        except Exception as error:  # botocore lets errors from urllib3, ssl and its parsers through.
            if code_of(error) in STALE_CREDENTIALS:
                self._client.note_rejection()
            raise self.explain(error) from None
        return reply

    def explain(self, error: Exception) -> AwsFailure:
        """Put an error of botocore's into words that are safe to log."""
        kind, cause = judge(error, self._service.upper())
        return AwsFailure(cause, code_of(error), may_pass=kind not in (Missing, PermanentFailure))

    def close(self) -> None:
        self._client.discard()

    def _new_client(self, options: AwsOptions) -> RenewedClient:
        return RenewedClient(self._owner, aws_recipe(self._service, options, "options", client_settings()))
