"""Sending a compound event, record by record, to a destination that cannot take it whole.

Intake has usually expanded it already. It is still whole in an old backlog, a drain or a replay.
"""

import itertools
from collections import deque
from typing import NamedTuple

from sharedpq.base.bounded import remember
from sharedpq.base.units import MB
from sharedpq.contracts.destination import SendFailed, SendRefused
from sharedpq.contracts.expansion import Expander
from sharedpq.format.block import Block, Limits, Origin
from sharedpq.payload.lines import BadInput
from sharedpq.queue.context import Context
from sharedpq.relay.delivery.client import Client, Purpose
from sharedpq.relay.delivery.health import Health
from sharedpq.relay.delivery.judge import Judge
from sharedpq.relay.delivery.sizing import MAX_GROWTH, cut
from sharedpq.relay.delivery.verdicts import Reply, sort_out

MAX_REFUSED = 100  # Finding each one takes requests, and the receiver may be refusing everything.
MAX_REMEMBERED = 10_000
PIECE_LIMITS = Limits(10_000, 4 * MB)


class _Progress(NamedTuple):
    """How far a compound event had got when an attempt failed."""

    sent: int = 0  # The records before this number are delivered or refused.
    refused: int = 0
    first_reason: str = ""


class RecordSender:
    """Progress lasts as long as the process, so a restart or an adoption sends an event's first records again."""

    def __init__(self, expander: Expander, client: Client, judge: Judge, context: Context, health: Health) -> None:
        self._expander, self._client, self._judge, self._cpu = expander, client, judge, context.cpu
        self._health = health
        self._progress: dict[Origin | None, _Progress] = {}

    def is_compound(self, block: Block) -> bool:
        """Whether the block's events must be sent record by record."""
        return self._expander.is_compound(block) and not self._health.settings.takes_compound_events

    def separate(self, request: list[Block]) -> list[list[Block]]:
        """Cut a request so that each compound event is a request of its own."""
        requests: list[list[Block]] = []
        for is_compound, blocks in itertools.groupby(request, self.is_compound):
            alike = list(blocks)
            requests += [[event] for block in alike for event in block.singly()] if is_compound else [alike]
        return requests

    async def send(self, event: Block, purpose: Purpose) -> tuple[Reply, bool]:
        """Like `Client.request`, for the event as a whole. It is refused if any of its records is."""
        progress = self._progress.get(event.origin, _Progress())
        batch = self._health.settings.batch
        limits = Limits(min(batch.max_events, PIECE_LIMITS.events), min(batch.max_size, PIECE_LIMITS.size))
        try:
            pieces = await self._cpu.run(self._expander.expand, event, limits, progress.sent)
        except BadInput as error:
            return SendRefused(str(error)), False
        except SendFailed as failure:
            return self._client.fail(str(failure)), False
        requests: deque[list[Block]] = deque()
        while progress.refused < MAX_REFUSED:
            if not requests:
                try:
                    if (piece := await self._cpu.run(next, pieces, None)) is None:
                        break
                except BadInput as error:
                    self._progress.pop(event.origin, None)
                    return SendRefused(str(error)), False
                requests.append([piece])
            request, rest = cut(requests.popleft(), self._judge.limits, MAX_GROWTH * PIECE_LIMITS.size)
            reply, blamed = await self._client.request(request, purpose)
            verdict = sort_out(request, reply, MAX_REFUSED - progress.refused, blamed=blamed)
            requests.extendleft(reversed([*verdict.again, rest] if rest else verdict.again))
            unsent = request if verdict.suspect else requests[0] if requests else None
            progress = _Progress(
                unsent[0].first if unsent else request[-1].end,
                progress.refused + len(verdict.refused),
                progress.first_reason or next((block.reason for block in verdict.refused), ""),
            )
            remember(self._progress, event.origin, progress, MAX_REMEMBERED)
            if failed := verdict.failure or verdict.suspect:
                return failed, failed is verdict.suspect
        self._progress.pop(event.origin, None)
        return _refusal(progress), False

    def records_sent(self, event: Block) -> int:
        return self._progress.get(event.origin, _Progress()).sent


def _refusal(progress: _Progress) -> SendRefused | None:
    if not progress.refused:
        return None
    others = "the others were delivered" if progress.refused < MAX_REFUSED else "others may not have been sent"
    return SendRefused(
        f"the receiver refused {progress.refused} of this request's log records, and {others}: {progress.first_reason}"
    )
