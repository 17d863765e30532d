"""A `plugin.Destination` as a receiver."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar

from sharedpq import plugin
from sharedpq._library.events import events_of
from sharedpq.base.settings import Duration, Positive
from sharedpq.base.threads import Runner
from sharedpq.base.units import format_duration
from sharedpq.contracts.destination import Cause, DestinationSettings, Receiver, SendFailed, SendRefused
from sharedpq.format.block import Block
from sharedpq.protocols.plugin.guard import Guard
from sharedpq.protocols.plugin.keys import Signature
from sharedpq.protocols.plugin.loading import Kind
from sharedpq.protocols.plugin.settings import PluginSettings


class Settings(PluginSettings, DestinationSettings):
    kind: ClassVar[Kind] = "destination"

    timeout: Annotated[Duration, Positive] = 30.0

    @classmethod
    def _common_keys(cls, signature: Signature) -> Mapping[str, str]:
        """Many plug-ins have a `timeout` of their own, and the limit on `send` then goes by another name."""
        keys = dict(super()._common_keys(signature))
        if "timeout" in signature.named:
            keys["send_timeout"] = keys.pop("timeout")
        return keys

    def build(self, cpu: Runner) -> list[Receiver]:
        return [PluginReceiver(self)]


class PluginReceiver:
    def __init__(self, settings: Settings) -> None:
        self.label = settings.type
        self._guard, self._timeout = Guard(settings), settings.timeout
        # A call that has timed out keeps its turn until it really ends, so such calls cannot pile up.
        self._turns = asyncio.Semaphore(settings.concurrency)

    async def send(self, blocks: Sequence[Block]) -> None:
        async def send(destination: plugin.Destination) -> None:
            async with self._turns:
                await destination.send(events_of(blocks))

        try:
            failure = await self._guard.call(send, self._timeout)
        except TimeoutError:
            raise SendFailed(f"{self.label} did not return in {format_duration(self._timeout)}", Cause.BUSY) from None
        if failure is None:
            return
        if not self._guard.has_instance:
            raise SendFailed(f"{self.label} cannot start: {failure.text}", Cause.UNREACHED, spares_attempt=True)
        if issubclass(failure.kind, plugin.Refused):
            raise SendRefused(failure.text)
        cause = Cause.UNREACHED if issubclass(failure.kind, ConnectionRefusedError) else Cause.UNCLEAR
        raise SendFailed(f"{self.label} raised {failure.text}", cause)

    async def close(self) -> None:
        await self._guard.close()
