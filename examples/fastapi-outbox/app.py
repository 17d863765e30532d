"""An outbox: an order is accepted once it is in the store, and is sent to a webhook until that takes it.

pip install fastapi uvicorn
STORE=./pq WEBHOOK=http://127.0.0.1:9000/ uvicorn app:app
curl -H 'Content-Type: application/json' -d '{"item": "tea", "count": 2}' http://127.0.0.1:8000/orders
"""

import asyncio
import contextlib
import logging
import os
import urllib.error
import urllib.request
from collections.abc import AsyncIterator

import fastapi
import pydantic

import sharedpq

log = logging.getLogger("outbox")


class Order(pydantic.BaseModel):
    item: str
    count: int


def call_webhook(event: sharedpq.Event) -> None:
    """An order can be sent twice after a crash. Its id is the same each time, so the webhook can tell."""
    headers = {"Content-Type": "application/json", "Idempotency-Key": event.id}
    urllib.request.urlopen(urllib.request.Request(os.environ["WEBHOOK"], event.data, headers), timeout=10).close()


async def deliver(outbox: sharedpq.aio.Queue) -> None:
    while True:
        try:
            # An exception nacks the order, and it comes back after retry_backoff.
            async with await outbox.get(max_events=1) as batch:
                try:
                    await asyncio.to_thread(call_webhook, batch[0])
                except urllib.error.HTTPError as error:
                    if error.code != 400:
                        raise
                    await batch.reject("the webhook answered 400")
        except sharedpq.Closed:
            return
        except Exception as error:
            log.warning("an order is not delivered yet: %s", error)


@contextlib.asynccontextmanager
async def lifespan(app: fastapi.FastAPI) -> AsyncIterator[None]:
    async with sharedpq.aio.open(os.environ["STORE"]) as node:
        # There is no max_attempts, since an outage of the webhook must not make dead letters.
        app.state.outbox = node.queue("orders", retry_backoff="200ms")
        delivering = asyncio.create_task(deliver(app.state.outbox))
        yield
        delivering.cancel()


app = fastapi.FastAPI(lifespan=lifespan)


@app.post("/orders", status_code=202)
async def accept(order: Order) -> None:
    try:
        await app.state.outbox.put(order, timeout=5)
    except sharedpq.Error:
        raise fastapi.HTTPException(503, "the order cannot be stored now") from None
