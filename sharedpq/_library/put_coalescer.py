"""Single puts from many threads, stored in one write.

A durable file costs about the same for one event as for a hundred. Threads that put in a loop come back soon
after each write, so the next write waits a moment for as many puts as the last one had. A lone thread never waits.

There is no lock, since a signal handler may close the node between any two steps of a put.
"""

import asyncio
import copy
from collections import deque
from collections.abc import Awaitable, Callable
from queue import SimpleQueue
from typing import NamedTuple

from sharedpq._library.own_logs import wait_for_answer
from sharedpq._library.portal import Portal
from sharedpq.base.errors import Closed
from sharedpq.base.tasks import Signal, monotonic
from sharedpq.format.block import Block

LINGER = 0.003


class _Put(NamedTuple):
    block: Block
    answer: SimpleQueue[bool | Exception]


class PutCoalescer:
    """Make it on the portal's loop. `store` makes all of the blocks durable, or returns False and stores none."""

    def __init__(self, portal: Portal, store: Callable[[list[Block]], Awaitable[bool]]) -> None:
        self._portal, self._store = portal, store
        self._waiting: deque[_Put] = deque()  # One at most for each thread.
        self._writing: list[_Put] = []
        self._expected = 1
        self._arrived = Signal()
        portal.keep(asyncio.create_task(self._serve())).add_done_callback(self._ended)

    def put(self, block: Block) -> bool:
        """Return True once the block is durable, or False if the caller must put it alone."""
        self._portal.check()
        self._waiting.append(put := _Put(block, SimpleQueue()))
        self._portal.check()  # If it is still open, `_ended` is yet to come and will find this put.
        if len(self._waiting) >= self._expected:
            self._portal.send(self._arrived.notify)
        if isinstance(answer := wait_for_answer(put.answer), Exception):
            raise copy.copy(answer) from answer.__cause__  # Each thread gets a traceback of its own.
        return answer

    async def _serve(self) -> None:
        while True:
            if self._expected > 1:
                await self._arrived.until(lambda: len(self._waiting) >= self._expected, monotonic() + LINGER)
            if not self._waiting:
                self._expected = 1
                await self._arrived.until(lambda: self._waiting)
            self._take()
            answer: bool | Exception
            try:
                answer = await self._store([put.block for put in self._writing])
            except Exception as error:
                answer = error
            self._expected = len(self._waiting) + (len(self._writing) if answer is True else 1)
            self._answer(answer)

    def _ended(self, _: object) -> None:
        self._take()
        self._answer(Closed("the node is closed"))

    def _take(self) -> None:
        self._writing += [self._waiting.popleft() for _ in range(len(self._waiting))]

    def _answer(self, answer: bool | Exception) -> None:
        for put in self._writing:
            put.answer.put(answer)
        self._writing = []
