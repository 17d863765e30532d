"""The asyncio library. A node and its queues belong to the event loop that opened them."""

from sharedpq._library.asynchronous import Batch, Node, Queue, open, send, status

__all__ = ["Batch", "Node", "Queue", "open", "send", "status"]
