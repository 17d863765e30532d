"""Keeping a dict of things that are worth remembering from growing without end."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def remember(known: dict[K, V], key: K, value: V, limit: int) -> None:
    """Set a key. If that makes more than `limit`, forget the one that was added first."""
    known[key] = value
    if len(known) > limit:
        del known[next(iter(known))]
