"""Prints the page of each click, also of workers that have died. A click with no page becomes a dead letter.

STORE=./pq python consumer.py
"""

import logging
import os
import signal
import sys

import sharedpq

signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # So that the node closes, and hands its lanes on.

with sharedpq.open(os.environ["STORE"], node="consumer") as node:
    clicks = node.queue("clicks", max_attempts=3, retry_backoff="100ms")
    while True:
        batch = clicks.get()
        try:
            with batch:
                print(*[event.json()["page"] for event in batch], sep="\n", flush=True)
        except Exception as error:
            logging.warning("a batch of %d failed: %r", len(batch), error)
