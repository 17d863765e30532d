"""Ids for pulled events. They come from an event's place at its origin, so one that is read twice has one id."""

import hashlib

import msgspec

_encode = msgspec.json.Encoder().encode


def place_prefix(kind: str, *place: str | int) -> str:
    """Return what stands before the number in an id. The parts are a JSON array, so no two places read alike."""
    return f"{kind}-{hashlib.blake2b(_encode(place), digest_size=16).hexdigest()}-"
