"""`make lint` checks this with `mypy --strict`, which also fails on an `ignore` that has nothing to ignore."""

import dataclasses
import logging
from typing import TypedDict

import pydantic

import sharedpq


class Row(TypedDict):
    number: int


@dataclasses.dataclass
class Order:
    number: int


class Customer(pydantic.BaseModel):
    name: str


def blocking(row: Row, orders: list[Order]) -> int:
    logging.getLogger().addHandler(sharedpq.LoggingHandler("pq", "logs", queue_options={"compression": "zstd"}))
    with sharedpq.open("pq", adopt=False, store_id="a", poll_interval="1s") as node:
        node.queue("q", when_full="nope")  # type: ignore[arg-type]
        queue = node.queue("q", when_full="drop_new", ordering="oldest_first", max_attempts=5, retry_backoff=1)
        queue.put(row)
        queue.put(Customer(name="a"))
        queue.put_many(orders)
        with queue.get() as batch:
            batch.reject("bad", events=[event for event in batch if event.json()["number"]])
            batch.nack(delay=30)
        reasons: list[str] = [letter.reason for letter in queue.dead_letters()]
        return queue.stats().events + len(reasons) + sharedpq.send("pq", "q", orders)


async def awaited(row: Row) -> list[str]:
    async with sharedpq.aio.open("pq") as node:
        node.queue("q", compression="nope")  # type: ignore[arg-type]
        await node.queue("q").put(row)
        return [letter.reason async for letter in node.queue("q").dead_letters()]
