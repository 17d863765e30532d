"""The `splunk_hec` destination. Splunk stops at the first bad event, and its 200 does not mean indexed."""

import asyncio
import uuid
from collections.abc import Sequence
from typing import Annotated, ClassVar, NamedTuple

import msgspec
from yarl import URL

from sharedpq.base.settings import Duration, Positive
from sharedpq.base.threads import Runner
from sharedpq.base.units import MB, format_duration
from sharedpq.contracts.destination import Cause, PartlySent, Receiver, SendFailed, SendRefused
from sharedpq.format.block import Block, count_of, split
from sharedpq.payload.rendering import Body, pieces
from sharedpq.protocols.splunk_hec import envelopes as hec
from sharedpq.routing.fields import Fields
from sharedpq.routing.templates import Template, TemplateText
from sharedpq.transport.http_client import HttpClient, HttpClientSettings, with_path
from sharedpq.transport.http_reply import Reply
from sharedpq.transport.tls_watch import WatchedTls

JSON = "application/json"
TAKEN = (0, 24, 25)  # HEC's codes for success. The last two also warn that a queue is nearly full.
EVENT_FAULTS = (hec.NO_DATA, hec.BAD_FORMAT, hec.BAD_INDEX, hec.NO_EVENT, hec.BLANK_EVENT, hec.BAD_FIELDS)
SETTINGS_FAULTS = (hec.NO_CHANNEL, hec.NO_ACKS)
FIRST_POLL, SLOWEST_POLL = 0.1, 5.0


class Settings(HttpClientSettings):
    takes_envelopes: ClassVar[bool] = True

    index: TemplateText | None = None
    sourcetype: TemplateText | None = None
    add_time: bool = True
    indexer_ack: bool = False
    ack_timeout: Annotated[Duration, Positive] = 300.0

    @property
    def templates(self) -> dict[str, str]:
        return {key: text for key in ("index", "sourcetype") if (text := getattr(self, key))}

    def authorization(self, url: URL) -> str | None:
        return f"Splunk {self.token.get_secret_value()}" if self.token else super().authorization(url)

    def build(self, cpu: Runner) -> list[Receiver]:
        tls = self.watch_tls()
        return [HecReceiver(self, url, cpu, tls) for url in self.url]


class Answer(msgspec.Struct):
    code: int | None = None
    text: str = ""
    invalid: int | None = msgspec.field(default=None, name="invalid-event-number")
    ack_id: int | None = msgspec.field(default=None, name="ackId")
    acks: dict[int, bool] | None = None

    @property
    def blames_events(self) -> bool:
        return self.code in EVENT_FAULTS or self.invalid is not None


class Posted(NamedTuple):
    reply: Reply
    answer: Answer
    route: dict[str, str]  # The headers that lead back to this request's channel and indexer.


class HecReceiver(HttpClient):
    """Once a reply has lacked the `ackId` that `indexer_ack` needs, no events are sent until the token gives them."""

    def __init__(self, settings: Settings, url: URL, cpu: Runner, tls: WatchedTls) -> None:
        super().__init__(settings, url, cpu, tls)
        base = self.url.raw_path.partition(hec.COLLECTOR)[0].rstrip("/") + hec.COLLECTOR
        self.url, self._ack_url = with_path(self.url, f"{base}/event"), with_path(self.url, f"{base}/ack")
        self._defaults = {key: Template(text) for key, text in settings.templates.items()}
        self._wants_acks, self._ack_timeout = settings.indexer_ack, settings.ack_timeout
        self._add_time = settings.add_time
        self._lacks_acks = False

    async def send(self, blocks: Sequence[Block]) -> None:
        if self._lacks_acks:  # Check with an empty poll, since each retry with events would index them again.
            reply, answer, _ = await self._post(b'{"acks":[0]}', self._ack_url)
            if answer.code == hec.NO_ACKS or reply.status == 404 or (reply.is_success and answer.acks is None):
                raise self._no_acks()
            self._lacks_acks = False
        posted, size = await self._post_events(blocks)
        answer, count = posted.answer, count_of(blocks)
        if posted.reply.status != 400 or not answer.blames_events:
            return await self._confirm(posted)
        reason = self._explain(posted)
        bad = -1 if answer.invalid is None else answer.invalid - (answer.code == hec.BAD_INDEX)  # That points past it.
        if not 0 <= bad < count or (bad == 0 and answer.code == hec.BAD_FORMAT):
            # No event is clearly named: Splunk Cloud also blames the first for a body that is too large.
            raise SendRefused(reason, too_large=answer.code == hec.BAD_FORMAT and size > MB)
        if bad and self._wants_acks and answer.ack_id is not None:
            await self._await_ack(posted)
        elif bad:
            # Splunk keeps the events before the bad one. The OpenTelemetry Collector gives the same reply and keeps
            # none. They go again by themselves, or else each further bad event would repeat them once more.
            await self._confirm((await self._post_events(split(blocks, bad)[0]))[0])
        raise PartlySent({bad: reason}, range(bad + 1, count))

    async def _post_events(self, blocks: Sequence[Block]) -> tuple[Posted, int]:
        """Return the reply, and the size of the request."""
        body = await self._cpu.run(lambda: Body(pieces(blocks), self._envelopes, between=b"\n"))
        return await self._post(body), body.size

    def _envelopes(self, block: Block) -> bytes:
        fields = Fields(block, self._settings.time_field)
        return hec.envelope_lines(fields, self._defaults, add_time=self._add_time)

    async def _post(self, body: bytes | Body, url: URL | None = None, route: dict[str, str] | None = None) -> Posted:
        # Each indexer numbers a channel's requests from 0, so behind a balancer two requests on one channel could
        # get the same id. A new channel for each request prevents that.
        route = route or ({hec.CHANNEL: str(uuid.uuid4())} if self._wants_acks else {})
        reply = await self.request(body, JSON, url=url, headers=route)
        cookies = {"cookie": reply.cookies} if reply.cookies else {}
        return Posted(reply, reply.read(Answer) or Answer(), route | cookies)

    async def _confirm(self, posted: Posted) -> None:
        """Return only if the reply, and the indexer if it is asked, say that every event was taken."""
        reply, answer, _ = posted
        if reply.status == 400 and answer.code is not None and not answer.blames_events:
            advice = "; set indexer_ack: true" if answer.code == hec.NO_CHANNEL and not self._wants_acks else ""
            cause = Cause.UNREACHED if answer.code in SETTINGS_FAULTS else Cause.UNCLEAR
            raise SendFailed(self._explain(posted) + advice, cause, spares_attempt=True)
        self.check(reply)
        if answer.code not in TAKEN:
            self.check_foreign(reply, "HEC's Success", is_taken=answer.code in (None, 200) and reply.says_taken)
        if self._wants_acks:
            await self._await_ack(posted)

    async def _await_ack(self, posted: Posted) -> None:
        if (ack_id := posted.answer.ack_id) is None:
            self._lacks_acks = True
            raise self._no_acks()
        pause, problem = FIRST_POLL, ""
        try:
            async with asyncio.timeout(self._ack_timeout):
                while True:
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, SLOWEST_POLL)
                    try:  # A poll that fails, or that reaches another indexer, says nothing about the events.
                        polled = await self._post(b'{"acks":[%d]}' % ack_id, self._ack_url, posted.route)
                    except SendFailed as error:
                        problem = f" ({error})"
                        continue
                    if polled.reply.status == 200 and (polled.answer.acks or {}).get(ack_id):
                        return
                    problem = "" if polled.reply.status == 200 else f" ({self._explain(polled)})"
        except TimeoutError:
            waited = format_duration(self._ack_timeout)
            raise SendFailed(f"no indexer acknowledgement from {self.label} in {waited}{problem}", Cause.BUSY) from None

    def _explain(self, posted: Posted) -> str:
        reply, answer, _ = posted
        return self.explain(reply.status, reply.text if answer.code is None else f"{answer.text} (code {answer.code})")

    def _no_acks(self) -> SendFailed:
        advice = "enable indexer acknowledgement for the token, or set indexer_ack: false"
        return SendFailed(f"{self.label} gives no acknowledgements; {advice}", Cause.UNREACHED, spares_attempt=True)
