"""The `loki` source: pushes in JSON and in snappy protobuf. Each line is an event."""

from aiohttp import web

from sharedpq.base.threads import run_if_large
from sharedpq.base.units import format_size
from sharedpq.contracts.source import Intake
from sharedpq.payload.invalid import Sifted
from sharedpq.payload.lines import MARKS, BadInput, TooLarge, to_utf8
from sharedpq.protocols.loki import messages
from sharedpq.protocols.loki.entries import Entries
from sharedpq.protocols.loki.labels import MAX_TENANT, TENANT_HEADER
from sharedpq.protocols.loki.parsing import parsing_cost, read_json, read_protobuf
from sharedpq.transport.http_body import INLINE_SIZE, Arrivals
from sharedpq.transport.http_handler import HttpHandler
from sharedpq.transport.http_listener import HttpListenerSettings
from sharedpq.transport.net import Address, HostPort

PATHS = (messages.PUSH_PATH, "/api/prom/push")
INLINE_COST = 4 * INLINE_SIZE  # Of memory, which is several times the size of the body. Costlier work goes to a thread.


class Settings(HttpListenerSettings):
    listen: HostPort = Address("127.0.0.1", 3100)

    def handler(self, intake: Intake, arrivals: Arrivals) -> HttpHandler:
        return LokiSource(self, intake, arrivals)


class LokiSource(HttpHandler):
    def __init__(self, settings: Settings, intake: Intake, arrivals: Arrivals) -> None:
        super().__init__(settings, intake, arrivals)
        self.bodies.pass_through("snappy")  # Protobuf is in snappy whether or not the sender says so.

    async def handle(self, request: web.BaseRequest) -> web.Response:
        path = "/" + request.path.strip("/")  # Senders add the path to a host that may end in a slash.
        if path == "/ready" and request.method in ("GET", "HEAD"):
            return self._health() if self.intake.not_ready() else web.Response(text="ready\n")
        self.check_token(request)
        if path not in PATHS:
            return self.error_reply(request, 404, f"there is no such path; push to {messages.PUSH_PATH}")
        if request.method != "POST":
            return self.error_reply(request, 405, "push with POST")
        if events := await self.read(request, lambda body: self._parse(request, body)):
            await self.accept(request, events.blocks)
            await self.keep_invalid(request, events.invalid)
        return web.Response(status=204)

    def error_reply(self, request: web.BaseRequest, status: int, reason: str) -> web.Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 405: {"Allow": "POST"}}.get(status)
        # Promtail and Alloy send again only after 429 and 5xx.
        return web.Response(status=503 if status == 408 else status, text=reason + "\n", headers=headers)

    async def _parse(self, request: web.BaseRequest, body: bytes) -> Sifted:
        """The request is charged before each step for what that step will allocate."""
        tenant, sent, cpu = _tenant(request), len(body), self.intake.cpu
        is_json = "json" in request.headers.get("Content-Type", "").lower()
        if not is_json:
            self.bodies.check_size(size := messages.decompressed_size(body))
            await self.bodies.charge(request, sent + 2 * size)
            body = await run_if_large(cpu, size, INLINE_SIZE, messages.decompress, body)
        elif body.startswith(MARKS):
            await self.bodies.charge(request, 3 * sent)
            body = await run_if_large(cpu, sent, INLINE_SIZE, to_utf8, body)

        cost = sent + parsing_cost(body, is_json=is_json)
        await self.bodies.charge(request, cost)
        entries = Entries(self.settings.max_event, keeps_invalid=self.keeps_invalid)
        await run_if_large(cpu, cost, INLINE_COST, read_json if is_json else read_protobuf, body, entries)

        columns = await run_if_large(cpu, cost, INLINE_COST, entries.column_size)
        if columns > self.settings.max_body:
            limit = format_size(self.settings.max_body)
            raise TooLarge(f"with each entry's labels beside it, the push is larger than max_body ({limit})")
        await self.bodies.charge(request, cost := cost + 2 * columns)
        events = await run_if_large(cpu, cost, INLINE_COST, entries.blocks, self.intake.name, request.remote, tenant)

        kept = sum(len(block.data) + block.header_bytes for block in (*events.blocks, *events.invalid))
        await self.bodies.charge(request, min(cost, sent + kept))
        return events


def _tenant(request: web.BaseRequest) -> str | None:
    tenant = request.headers.get(TENANT_HEADER, "").strip()
    if len(tenant) > MAX_TENANT or not (tenant.isascii() and tenant.isprintable()):
        raise BadInput(f"{TENANT_HEADER} must be ASCII, and at most {MAX_TENANT} characters")
    return tenant or None
