"""Ports for servers that must be told theirs in advance, or that start on the same one again."""

import contextlib
import random
import socket
from pathlib import Path

LOWEST = 15_000
_claims: list[socket.socket] = []


def free_port() -> int:
    """Return a loopback port that no other test gets for as long as this process lives.

    It is below the range from which the kernel picks, since any other test's socket could be given one of those.
    """
    picked_from = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    for port in random.SystemRandom().sample(range(LOWEST, picked_from), 100):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as claim:
            claim.bind(f"\0sharedpq-tests-port-{port}")
            socket.create_server(("127.0.0.1", port)).close()
            _claims.append(claim.dup())
            return port
    raise AssertionError("found no free port")
