"""What the sources that speak HTTP do with a request: the health check, tokens, and keeping invalid input."""

import base64
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, ClassVar, TypeVar

from aiohttp import web

from sharedpq.base.errors import Error
from sharedpq.base.settings import Duration, Positive, Size
from sharedpq.base.tasks import Cooldown
from sharedpq.base.text import printable
from sharedpq.base.units import MB, plural
from sharedpq.contracts.source import Intake, Receipt, SourceSettings, for_senders
from sharedpq.format.block import Block, count_of
from sharedpq.payload.attributes import attributes
from sharedpq.payload.invalid import dead_letter
from sharedpq.payload.lines import MARKS, BadInput, Unsupported
from sharedpq.transport.http_body import INLINE_SIZE, Arrivals, BodyReader, BodyTooLarge
from sharedpq.transport.net import Secret, is_secret

T = TypeVar("T")
_WIDE_CHARSET = re.compile(
    r';\s*charset="?((?:utf[-_]?(?:16|32)|ucs[-_]?[24])(?:[-_]?[lb]e)?|unicode(?:fffe)?)(?![\w-])', re.IGNORECASE
)
log = logging.getLogger("sharedpq")
PARSING_COST = 4  # The bytes that cutting text into events may need for each byte of it.
RETRY_SOON = {"Retry-After": "1"}


class Unauthorized(BadInput):
    status = 401


class HttpHandlerSettings(SourceSettings):
    senders_wait: ClassVar[bool] = True

    token: Secret | None = None
    max_body: Annotated[Size, Positive] = 32 * MB
    block_timeout: Duration = 10.0
    read_timeout: Annotated[Duration, Positive] = 30.0


class HttpHandler(ABC):
    """The base of the HTTP sources' protocols. Its settings never change, so neither do a request's."""

    def __init__(self, settings: HttpHandlerSettings, intake: Intake, arrivals: Arrivals) -> None:
        self.settings, self.intake = settings, intake
        self.keeps_invalid = settings.on_invalid == "dead_letter"
        self.bodies = BodyReader(
            intake,
            arrivals,
            max_body=settings.max_body,
            block_timeout=settings.block_timeout,
            read_timeout=settings.read_timeout,
        )
        self._invalid_warning = Cooldown()

    @abstractmethod
    async def handle(self, request: web.BaseRequest) -> web.StreamResponse: ...

    @abstractmethod
    def error_reply(self, request: web.BaseRequest, status: int, reason: str) -> web.Response:
        """Put an error into the protocol's own words."""

    def check_token(self, request: web.BaseRequest) -> None:
        if token := self.settings.token:
            given = given_token(request, "bearer")
            if not (given and is_secret(given, token)):
                raise Unauthorized("the token is missing or wrong; send the header Authorization: Bearer <token>")

    async def read(self, request: web.BaseRequest, parse: Callable[[bytes], Awaitable[T]]) -> T | None:
        """Read a body of events, decompress it and parse it.

        Under `on_invalid: dead_letter`, one that cannot be read at all is stored as a dead letter, and gives None.
        """
        body, encoding = await self.bodies.receive(request)
        try:
            if encoding:
                body = await self.bodies.decompress(request, body, encoding)
            _check_charset(request, body)
            return await parse(body)
        except BadInput as error:
            if isinstance(error, BodyTooLarge | Unsupported) or not self.keeps_invalid:
                raise
            reason = str(error)
        await self.keep_invalid(request, [dead_letter(body, reason)])
        return None

    async def parse_text(
        self, body: bytes, parse: Callable[[bytes, int], T], sift: Callable[[bytes, int], T] | None = None
    ) -> T:
        """Call `parse` with the body and `max_event`. If it refuses the body and invalid input is kept, call `sift`."""
        cost, max_event = PARSING_COST * len(body), self.settings.max_event
        try:
            if len(body) <= INLINE_SIZE:
                return parse(body, max_event)
            return await self.bodies.in_thread(cost, parse, body, max_event)
        except BadInput:
            if not (sift and self.keeps_invalid):
                raise
        return await self.bodies.in_thread(cost, sift, body, max_event)

    def accept(self, request: web.BaseRequest, blocks: Sequence[Block], **fields: object) -> Awaitable[Receipt]:
        described = attributes(self.intake.name, request.remote, **fields)
        return self.intake.accept(blocks, described, self.settings.block_timeout)

    async def keep_invalid(self, request: web.BaseRequest, letters: Sequence[Block], **fields: object) -> None:
        """Store dead letters. Call this after `accept`, or a blocked sender would add copies with each attempt."""
        if not letters:
            return
        await self.intake.dead_letter(letters, attributes(self.intake.name, request.remote, **fields))
        if self._invalid_warning.allows():
            what, reason = plural(count_of(letters), "dead letter"), printable(letters[0].reason, 300)
            message = "source %s kept invalid input from %s as %s: %s"
            log.warning(message, self.intake.name, request.remote, what, reason, extra={"event": "invalid_input"})

    async def serve(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.method in ("GET", "HEAD") and request.path == "/healthz":
            return self._health()
        try:
            return await self.handle(request)
        except Error as error:
            reply = self.error_reply(request, error.status if isinstance(error, BadInput) else 503, for_senders(error))
            if reply.status == 503:
                reply.headers.update(RETRY_SOON)
            if not request.content.is_eof():
                reply.force_close()
            return reply
        finally:
            self.bodies.release(request)

    def _health(self) -> web.Response:
        if problem := self.intake.not_ready():
            # Anyone may ask, so the store's own error, which names its paths, is left to the admin port.
            return web.Response(status=503, text=problem.partition(":")[0] + "\n")
        return web.Response(text="ok\n")


def _check_charset(request: web.BaseRequest, body: bytes) -> None:
    """Refuse text that would be misread as UTF-8. Senders disagree on the byte order that a bare `utf-16` means."""
    declared = _WIDE_CHARSET.search(request.headers.get("Content-Type", ""))
    if declared and body and not body.startswith(MARKS):
        raise Unsupported(f"charset {declared[1]} is not supported without a byte order mark; add one, or send UTF-8")


def given_token(request: web.BaseRequest, scheme: str) -> str | None:
    """Return the token under the protocol's own scheme or as Basic's password, or None if the header is neither."""
    used, _, given = request.headers.get("Authorization", "").strip().partition(" ")
    if used.lower() != "basic":
        return given.strip() if used.lower() in (scheme, "") else None
    try:
        return base64.b64decode(given).decode().partition(":")[2].strip()
    except ValueError:
        return None
