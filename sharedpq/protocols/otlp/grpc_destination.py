"""The `otlp` destination with `protocol: grpc`: what each status means, and cutting an export that is too large."""

import re

import grpc
from yarl import URL

from sharedpq.base.bounded import remember
from sharedpq.base.errors import ConfigError
from sharedpq.base.threads import Runner
from sharedpq.base.tls_errors import DOUBT_WITH_TLS, DOUBT_WITHOUT_TLS, SPEAKS_PLAIN_TEXT
from sharedpq.base.units import MB, format_duration
from sharedpq.contracts.destination import Cause, Receiver, SendFailed, SendRefused
from sharedpq.payload.lines import BadInput
from sharedpq.protocols.otlp.destination import OtlpReceiver, Part, Settings
from sharedpq.protocols.otlp.grpc_channel import Channel, Failure
from sharedpq.protocols.otlp.grpc_tls import WatchedPem
from sharedpq.protocols.otlp.grpc_wire import SERVICES
from sharedpq.protocols.otlp.messages import parts_of, read_response, walk
from sharedpq.protocols.otlp.stored import Kind, work
from sharedpq.transport.http_client import ADVICE
from sharedpq.transport.net import Address

Code, State = grpc.StatusCode, grpc.ChannelConnectivity
Place = tuple[int, ...]  # Of a piece in an export: its number at each cut.
USUAL_LIMIT = 4 * MB  # Receivers take messages of this size, unless they are told otherwise.
PIECE_SIZE = 3 * MB  # It leaves room for the resource and scope that each piece repeats.
MAX_UNFINISHED = 1024
# OTLP forbids retrying after these.
REFUSALS = (Code.INVALID_ARGUMENT, Code.FAILED_PRECONDITION, Code.ALREADY_EXISTS, Code.INTERNAL, Code.UNKNOWN)
# It does after these too, but they say nothing of the events, which are kept until the settings are right.
SETTINGS_ADVICE = {
    Code.UNAUTHENTICATED: ADVICE[401],
    Code.PERMISSION_DENIED: ADVICE[403],
    Code.UNIMPLEMENTED: "check the URL's port, and that the receiver takes this signal and compression",
    Code.NOT_FOUND: "check the URL and the headers",
}
BUSY = (Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED, Code.DEADLINE_EXCEEDED)
_TOO_LARGE = re.compile(r"larger than|too (large|big)|exceeds maximum size", re.IGNORECASE)
# grpcio makes up a status when the stream breaks, or when what answers is not a gRPC server.
_NOT_FROM_RECEIVER = re.compile(
    r"RST_STREAM|Stream removed|Socket closed|http2 header with status|No status received|^CLIENT: |metadata size"
)
_PREAMBLE = re.compile(r"^failed to connect to all addresses; last error: \w+: (ipv\S+ )?")
_SPEAKS_HTTP = "it speaks HTTP/1, not gRPC; set protocol: http, or use its gRPC port, which is usually 4317"


def build(settings: Settings, cpu: Runner) -> list[Receiver]:
    uses_tls = any(url.scheme == "https" for url in settings.url)
    tls = WatchedPem(f"the destination at {settings.url[0].origin()}", settings.tls if uses_tls else None)
    return [GrpcReceiver(settings, url, cpu, tls) for url in settings.url]


class GrpcReceiver(OtlpReceiver):
    """It groups events, chooses headers and masks secrets as over HTTP, and differs in how a request travels."""

    def __init__(self, settings: Settings, url: URL, cpu: Runner, tls: WatchedPem) -> None:
        super().__init__(settings, url, cpu, tls)
        address = str(Address(url.raw_host or "", url.port or 0))
        options = {"grpc.primary_user_agent": self._headers["user-agent"]}
        if proxy := self._proxy:
            if proxy.scheme != "http":
                raise ConfigError("gRPC cannot use an https:// proxy; give an http:// one")
            # With its documented option for a proxy, grpcio would still obey no_proxy and misread some passwords.
            options |= {"grpc.http_connect_server": address, "grpc.default_authority": address}
            for name, value in self._proxy_headers.items():
                options["grpc.http_connect_headers"] = f"{name}:{value}"
            address = str(Address(proxy.raw_host or "", proxy.port or 0))
        self._channel = Channel(address, options, tls if url.scheme == "https" else None)
        not_metadata = ("user-agent", "accept-encoding", "proxy-authorization")
        self._metadata = [(name, value) for name, value in self._headers.items() if name not in not_metadata]
        self._last_taken: dict[str, Place] = {}  # For each export that was cut and is not finished, by its event's id.

    async def close(self) -> None:
        await self._channel.close()
        await super().close()

    async def _send_part(self, part: Part, body: bytes) -> None:
        kind = part.kind._replace(otlp_encoding="protobuf")
        try:
            if kind != part.kind:
                body = await work(self._cpu, len(body), _to_protobuf, part.kind, body)
            if len(part.numbers) > 1:
                await self._export(kind, body)  # If this is too large, it is split between its events.
            else:
                await self._export_alone(kind, body, part.blocks[0].ids()[0] if part.blocks[0].origin else None)
        except BadInput as error:  # Only a dead letter that was replayed can be unsound.
            raise SendRefused(str(error)) from None

    async def _export_alone(self, kind: Kind, body: bytes, event_id: str | None) -> None:
        """Send one event, in pieces if need be. After a failure, the next attempt skips those that were taken."""
        taken = self._last_taken.pop(event_id, ()) if event_id else ()
        todo: list[tuple[Place, bytes]] = [((), body)]
        try:
            while todo:
                place, piece = todo.pop()
                if place == taken[: len(place)] != taken:  # It was cut before, and some of it has gone.
                    smaller = await work(self._cpu, len(piece), _cut, kind, piece)
                elif taken and place <= taken:
                    continue
                elif not (smaller := await self._export_or_cut(kind, piece)):
                    taken = place
                todo += reversed([((*place, number), each) for number, each in enumerate(smaller)])
        except SendFailed:
            if event_id and taken:
                remember(self._last_taken, event_id, taken, MAX_UNFINISHED)
            raise

    async def _export_or_cut(self, kind: Kind, body: bytes) -> list[bytes]:
        """Return nothing if the request was taken, or its pieces if it is too large."""
        try:
            await self._export(kind, body)
        except SendRefused as refusal:
            if refusal.too_large and len(pieces := await work(self._cpu, len(body), _cut, kind, body)) > 1:
                return pieces
            raise
        return []

    async def _export(self, kind: Kind, body: bytes) -> None:
        method, settings = f"/{SERVICES[kind.otlp_signal]}/Export", self._settings
        compresses = settings.compression == "gzip"
        reply = await self._channel.call(method, body, self._metadata, settings.timeout, compresses=compresses)
        if isinstance(reply, Failure):
            raise self._meaning_of(reply, len(body))
        if (response := read_response(kind.otlp_signal, reply)) is None:
            self.warn_once("foreign_reply", f"an OK from {self.label} with no OTLP response counts as a delivery")
            return
        rejected, message = response
        if rejected or message:
            await self._check_partial_success(kind, body, rejected, self._said(Code.OK, message))

    def _meaning_of(self, failure: Failure, size: int) -> SendFailed | SendRefused:
        code, text, retry_after, state = failure
        if state in (State.CONNECTING, State.TRANSIENT_FAILURE) and code in BUSY and retry_after is None:
            return self._unreached(failure)
        said = self._said(code, text)
        if code in SETTINGS_ADVICE:
            return SendFailed(f"{said} ({SETTINGS_ADVICE[code]})", retry_after=retry_after or 0, spares_attempt=True)
        if retry_after is not None:
            return SendFailed(said, Cause.BUSY, retry_after=retry_after)
        if code is not Code.DEADLINE_EXCEEDED and _NOT_FROM_RECEIVER.search(text):
            return SendFailed(said)
        if code is Code.RESOURCE_EXHAUSTED and (size > USUAL_LIMIT or _TOO_LARGE.search(text)):
            return SendRefused(said, too_large=True)
        if code in REFUSALS:
            return SendRefused(said)
        return SendFailed(said, Cause.BUSY if code in BUSY else Cause.UNCLEAR)

    def _unreached(self, failure: Failure) -> SendFailed:
        if failure.code is Code.DEADLINE_EXCEEDED:
            problem = f"no answer in {format_duration(self._settings.timeout)}"
        elif "http1.x server" in failure.text:
            problem = _SPEAKS_HTTP
        elif "WRONG_VERSION_NUMBER" in failure.text:
            problem = SPEAKS_PLAIN_TEXT
        else:
            problem = self._quote(_PREAMBLE.sub("", failure.text))
            if re.search(r"Socket closed|reset by peer|End of TCP stream", problem):
                problem += f" ({DOUBT_WITH_TLS if self.url.scheme == 'https' else DOUBT_WITHOUT_TLS})"
        route = f"{self.label} through the proxy {self._proxy}" if self._proxy else self.label
        return SendFailed(f"cannot connect to {route}: {problem}", Cause.UNREACHED, spares_attempt=bool(self._proxy))

    def _said(self, code: grpc.StatusCode, text: str) -> str:
        quote = self._quote(text)
        return f"{code.name} from {self.label}" + (f": {quote}" if quote else "")


def _to_protobuf(kind: Kind, body: bytes) -> bytes:
    return b"".join(request.SerializeToString() for request in walk(kind, body))


def _cut(kind: Kind, body: bytes) -> list[bytes]:
    return list(parts_of(kind, body, min(len(body) // 2, PIECE_SIZE)))
