"""Plug-ins for the conformance suites. Each finds its peer, which is in the same process, by its `number`."""

import asyncio
from functools import partial

from sharedpq import plugin
from tests.protocols import peers
from tests.protocols.conformance import SECRET, numbers_in
from tests.support.live import until

PEERS = {}


class Sink(plugin.Destination):
    def __init__(self, number: int, password: str):
        self._peer, self._password = PEERS[number], password

    async def send(self, events):
        await self._peer.wait_while_hung()
        if self._peer.state == "down":
            raise OSError("try later")
        if self._peer.state == "echo":
            raise PermissionError(f"{self._password} is wrong")
        self._peer.received |= numbers_in(b"\n".join(event.data for event in events))


class Feed(plugin.Source):
    def __init__(self, number: int, password: str):
        self._peer, self._password = PEERS[number], password

    async def run(self, intake):
        self._peer.intake = intake
        await self._peer.fails.wait()
        raise PermissionError(f"{self._password} is wrong")


def join(peer):
    peer.monkeypatch.setitem(PEERS, id(peer), peer)
    peer.keys |= {"number": id(peer), "password": SECRET}


class PluginReceiver(peers.Receiver):
    async def open(self):
        join(self)


class PluginSender(peers.Sender):
    refusing = {"max_event": 1000}

    async def open(self):
        join(self)
        self.intake, self.fails = None, asyncio.Event()

    async def connect(self, relay):
        await until(lambda: self.intake)

    async def offer(self, event):
        put = asyncio.create_task(self.intake.put([event]))
        self.callback(put.cancel)
        done, _ = await asyncio.wait([put], timeout=peers.PUSHED_BACK)
        return bool(done) and put.result() is None

    async def be_refused(self, event):
        try:
            await self.intake.put([event])
        except plugin.Refused:
            return
        raise AssertionError("the event was taken")

    async def hang(self):
        """Its `run` is always waiting."""

    async def show_secret(self):
        self.fails.set()
        await asyncio.sleep(0)
        return ""


SINK, FEED = f"{__name__}:Sink", f"{__name__}:Feed"
RECEIVERS = {SINK: lambda: PluginReceiver}
SENDERS = {"plug-in": partial(PluginSender, type=FEED)}
