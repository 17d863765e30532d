"""The `otlp` source. Each export request is checked, and stored as one event, by whichever transport it came."""

import contextlib
from collections.abc import Mapping
from typing import Any, Self

import pydantic
from aiohttp import web

from sharedpq.base.settings import BadKey, normal_choice
from sharedpq.base.units import MB, format_size
from sharedpq.contracts.expansion import FIELDWISE_INLINE_SIZE
from sharedpq.contracts.source import Intake, Source
from sharedpq.payload.invalid import Sifted, dead_letter
from sharedpq.payload.lines import MARKS, BadInput, TooLarge, Unsupported, to_utf8
from sharedpq.protocols.otlp.checks import PART_SIZE, Check, Export, QuickCheck, SiftingCheck
from sharedpq.protocols.otlp.messages import parts_of, write_response, write_status
from sharedpq.protocols.otlp.parts import parsing_cost
from sharedpq.protocols.otlp.stored import CONTENT_TYPES, SIGNALS, Kind
from sharedpq.protocols.otlp.transports import Transport
from sharedpq.protocols.otlp.usual_json import Unusual
from sharedpq.queue.settings import MAX_EVENT
from sharedpq.transport.http_body import Arrivals
from sharedpq.transport.http_handler import HttpHandler
from sharedpq.transport.http_listener import HttpListenerSettings
from sharedpq.transport.net import Address, HostPort

PATHS = {f"/v1/{signal}": signal for signal in SIGNALS}
ENCODINGS = {content_type: encoding for encoding, content_type in CONTENT_TYPES.items()}
GRPC_LISTEN = "127.0.0.1:4317"
MAX_ITEMS = 2_000_000  # For each 32 MB of `max_body`. Only items that are all but empty can be more.


class Settings(HttpListenerSettings):
    listen: HostPort = Address("127.0.0.1", 4318)
    protocol: Transport = "http"

    @pydantic.model_validator(mode="before")
    @classmethod
    def _default_to_the_protocols_port(cls, data: Any) -> Any:
        is_grpc = isinstance(data, Mapping) and normal_choice(data.get("protocol")) == "grpc"
        return {"listen": GRPC_LISTEN, **data} if is_grpc else data

    @pydantic.model_validator(mode="after")
    def _check_grpc_keys(self) -> Self:
        if self.protocol == "grpc" and self.proxy_protocol:
            raise BadKey("proxy_protocol", "cannot be used with protocol: grpc; turn it off in the load balancer too")
        return self

    @property
    def fixed(self) -> object:
        if self.protocol == "http":
            return super().fixed
        # grpcio takes these only when its server is made.
        return super().fixed, self.max_body, self.max_connections, bool(self.tls and self.tls.client_ca)

    def build(self, intake: Intake) -> Source:
        if self.protocol == "http":
            return super().build(intake)
        from sharedpq.protocols.otlp.grpc_source import GrpcListener

        return GrpcListener(self, intake)

    def handler(self, intake: Intake, arrivals: Arrivals) -> HttpHandler:
        return OtlpSource(self, intake, arrivals)


class OtlpSource(HttpHandler):
    async def handle(self, request: web.BaseRequest) -> web.Response:
        self.check_token(request)
        if (signal := PATHS.get(request.path)) is None:
            return self.error_reply(request, 404, f"there is no such path; use {', '.join(PATHS)}")
        if request.method != "POST":
            return self.error_reply(request, 405, "send export requests with POST")
        if (encoding := _encoding(request)) is None:
            raise Unsupported(f"the Content-Type must be {' or '.join(ENCODINGS)}")
        return web.Response(
            body=await self.export(request, Kind(signal, encoding)), content_type=CONTENT_TYPES[encoding]
        )

    async def export(self, request: web.BaseRequest, kind: Kind) -> bytes:
        """Read, check and store a request, and return the response once it is safe."""
        if (signal := kind.otlp_signal) != "logs" and not self.intake.takes_compound_events:
            raise BadInput(f"{signal} need a destination of type otlp, and source {self.intake.name} has none")
        export = await self.read(request, lambda body: self._check(request, kind, body))
        (blocks, invalid), items = export or Export(Sifted([]), 0)
        receipt = await self.accept(request, blocks, **kind._asdict())
        await self.keep_invalid(request, invalid, **kind._asdict())
        rejected, warning = 0, "invalid input was kept as dead letters" if invalid or not export else ""
        if receipt.dropped and receipt.accepted:
            warning = "a destination's policy dropped some or all of this request; another has all of it"
        elif receipt.dropped:
            rejected, warning = items, "a queue's or destination's policy dropped some or all of this request"
        return write_response(kind, rejected, warning)

    def error_reply(self, request: web.BaseRequest, status: int, reason: str) -> web.Response:
        encoding = _encoding(request) or "json"
        headers = {401: {"WWW-Authenticate": "Bearer"}, 405: {"Allow": "POST"}}.get(status)
        return web.Response(
            status=503 if status == 408 else status,  # An exporter would not send it again after a 408.
            body=write_status(encoding, reason),
            content_type=CONTENT_TYPES[encoding],
            headers=headers,
        )

    async def _check(self, request: web.BaseRequest, kind: Kind, body: bytes) -> Export:
        """A sound request is stored as it came, but in UTF-8. Only one with invalid items is stored in parts."""
        if kind.otlp_encoding == "json" and body.startswith(MARKS):
            # The body as it came is held too, and UTF-16 can grow by half.
            await self.bodies.charge(request, len(body) * 5 // 2)
            body = await self.parse_text(body, lambda marked, _: to_utf8(marked))
        if len(body) > MAX_EVENT:
            raise TooLarge(f"the request is larger than {format_size(MAX_EVENT)}")
        limits = self.settings.max_event, max(MAX_ITEMS, MAX_ITEMS * self.settings.max_body // (32 * MB))
        if kind.otlp_encoding == "json":
            with contextlib.suppress(Unusual, BadInput):
                await self._walk(kind, body, quick := QuickCheck(kind, *limits))
                if not quick.excess:
                    return quick.as_it_came(body)
        check = Check(kind, *limits)
        try:
            await self._walk(kind, body, check)
        except BadInput:
            if not self.keeps_invalid:
                raise
            check = SiftingCheck(kind, *limits)
        if isinstance(check, SiftingCheck):
            await self.bodies.charge(request, 2 * len(body))
            await self._walk(kind, body, check)
            if not check.excess:
                await self.bodies.charge(request, check.size)
                return Export(check.finish(), check.items)
        if not check.excess:
            return check.as_it_came(body)
        if not self.keeps_invalid:
            raise TooLarge(check.excess)
        return Export(Sifted([], [dead_letter(body, check.excess)]), 0)

    async def _walk(self, kind: Kind, body: bytes, check: Check) -> None:
        """Give up the thread and the memory after each part, so that small requests pass a large one."""
        if len(body) <= FIELDWISE_INLINE_SIZE and not isinstance(check, SiftingCheck):
            check.add(body)
        elif len(body) <= check.max_whole:
            await self.bodies.in_thread(parsing_cost(body), check.add, body)
        else:
            parts = parts_of(kind, body, PART_SIZE)
            while not check.excess and (part := await self.intake.cpu.run(next, parts, b"")):
                await self.bodies.in_thread(parsing_cost(part), check.add, part)


def _encoding(request: web.BaseRequest) -> str | None:
    return ENCODINGS.get(request.headers.get("Content-Type", "").partition(";")[0].strip().lower())
