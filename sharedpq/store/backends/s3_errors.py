"""From botocore's errors to the contract's.

Only the code NoSuchKey means absence. S3 answers 403 for a missing key when listing is denied, and a bare
404 may come from anything in between. An exception's own text is never shown: it can quote a signed header.
"""

from botocore import exceptions

from sharedpq.base.errors import StoreUnavailable
from sharedpq.base.text import printable, public_url
from sharedpq.base.tls_errors import describe_tls_error, find_tls_error
from sharedpq.store.contract import Missing, NoSpace, PermanentFailure, Throttled

Verdict = tuple[type[StoreUnavailable], str]

_FULL = {"XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded", "InsufficientStorage"}
# These come with a 4xx status or inside a 200, yet another attempt may succeed.
_PASSING = {
    "BadDigest",
    "ExpiredToken",
    "IncompleteBody",
    "InternalError",
    "KMS.ThrottlingException",
    "OperationAborted",
    "RequestTimeout",
    "ServiceUnavailable",
    "ThrottlingException",
    "XAmzContentSHA256Mismatch",
}
_CAUSES = {
    "AWS.SimpleQueueService.NonExistentQueue": "the queue does not exist in this region, or access to it is denied",
    "AuthorizationHeaderMalformed": "the region or the access key is wrong",
    "ExpiredToken": "the credentials have expired",
    "InvalidAccessKeyId": "the access key is unknown",
    "InvalidClientTokenId": "the access key or its session token is unknown",
    "InvalidObjectState": "the object is archived, and must be restored first",
    "NoSuchBucket": "the bucket does not exist",
    "NoSuchKey": "there is no such object",
    "NoSuchVersion": "there is no such version of the object",
    "PermanentRedirect": "the bucket is in another region",
    "RequestTimeTooSkewed": "this host's clock is too far from {server}'s",
    "SignatureDoesNotMatch": "the secret key is wrong",
    "SlowDown": "{server} asks for fewer requests",
}
_SELF_EXPLAINING = ("AccessDenied", "InvalidArgument", "InvalidRequest", "KMS.", "NotImplemented")


def code_of(error: BaseException | None) -> str:
    if not isinstance(error, exceptions.ClientError):
        return ""
    return str(error.response.get("Error", {}).get("Code") or "")


def status_of(error: BaseException) -> int:
    if not isinstance(error, exceptions.ClientError):
        return 0
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode") or 0)


def judge_reply(code: str, status: int, message: str, server: str = "the store") -> Verdict:
    label = printable(code, 60) if code and not code.isdigit() else f"HTTP {status}"
    if code in _FULL or status == 507:
        return NoSpace, f"no space left ({label})"
    if code in _CAUSES:
        cause = f"{_CAUSES[code].format(server=server)} ({label})"
    elif message and code.startswith(_SELF_EXPLAINING):
        cause = f"{printable(message, 300)} ({label})"
    else:
        cause = f"{server} answered {label}"
    if code == "NoSuchKey":
        return Missing, cause
    if code == "SlowDown" or status == 429:
        return Throttled, cause
    passing = code in _PASSING or status == 408 or (status >= 500 and status != 501)
    return StoreUnavailable if passing else PermanentFailure, cause


def judge(error: BaseException, server: str = "the store") -> Verdict:
    if isinstance(error, exceptions.ClientError):
        message = error.response.get("Error", {}).get("Message") or ""
        return judge_reply(code_of(error), status_of(error), message, server)
    if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
        return PermanentFailure, "no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, a profile or a role"
    if isinstance(error, exceptions.NoRegionError):
        return PermanentFailure, "no region; set the option region, or AWS_REGION"
    if cause := find_tls_error(error):
        where = _endpoint(error) if isinstance(error, exceptions.BotoCoreError) else "the endpoint"
        return StoreUnavailable, f"{describe_tls_error(cause)}; check the scheme of {where}, and AWS_CA_BUNDLE"
    if isinstance(error, exceptions.SSLError):
        return StoreUnavailable, f"TLS failed with {_endpoint(error)}; check its scheme and AWS_CA_BUNDLE"
    if isinstance(error, exceptions.EndpointConnectionError | exceptions.ConnectTimeoutError):
        return StoreUnavailable, f"cannot connect to {_endpoint(error)}"
    if isinstance(error, exceptions.ReadTimeoutError):
        return StoreUnavailable, f"{server} stopped answering"
    if isinstance(
        error,
        exceptions.ConnectionClosedError | exceptions.IncompleteReadError | exceptions.ResponseStreamingError,
    ):
        return StoreUnavailable, "the connection closed before the reply was complete"
    if isinstance(error, exceptions.ParamValidationError | ValueError):
        return PermanentFailure, f"the bucket, the endpoint or the region is not valid ({type(error).__name__})"
    return StoreUnavailable, f"the request failed ({type(error).__name__})"


def _endpoint(error: exceptions.BotoCoreError) -> str:
    url = public_url(str(error.kwargs.get("endpoint_url") or "the endpoint"))
    return printable("/".join(url.split("/")[:3]))
