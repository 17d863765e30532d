"""What a store may do to one process's requests. None of it breaks the store contract's promises about puts."""

import asyncio
import contextlib

from sharedpq.base.errors import StoreUnavailable
from sharedpq.base.tasks import monotonic
from sharedpq.store.contract import Page, Stored

STORE_FAULTS = (
    "error",
    "lost reply",
    "late write",
    "repeated write",
    "slow",
    "stale listing",
    "partial listing",
    "short read",
)


class Faults:
    """An intercept. `kinds` happen at `rate`; `crash_in` counts down to a crash just before or after a call."""

    def __init__(self, world, process, kinds, rate):
        self.world, self.process, self.kinds, self.rate = world, process, kinds, rate
        self.crash_in, self.crash_on = None, ""
        self._listings = {}
        self._strikes = False

    def passes(self, call):
        """Whether the call goes straight through, which saves most calls a task."""
        self._strikes = bool(self.kinds) and self.world.rng.random() < self.rate
        remembers = call.operation == "page" and "stale listing" in self.kinds
        return not (self._strikes or remembers or self.crash_in is not None)

    def __call__(self, call):
        return self._meddle(call, self.world.rng.choice(self.kinds) if self._strikes else None)

    async def _meddle(self, call, kind):
        rng = self.world.rng
        if self.crash_in is not None and self.crash_on in call.operation:
            self.crash_in -= 1
            if self.crash_in == -1:
                self.process.kill()
                if rng.random() < 0.5:
                    raise StoreUnavailable("the request never left")
        writes = call.operation in ("put", "delete")
        if kind == "slow":
            delay = rng.choice([0.3, 3, 40])
            self.world.slow_until = max(self.world.slow_until, monotonic() + delay)
            await asyncio.sleep(delay)
        elif kind == "error":
            if call.operation == "delete":  # A delete of many keys may stop anywhere.
                call.perform.func([key for key in call.args[0] if rng.random() < 0.5])
            raise StoreUnavailable("an injected error")
        elif kind in ("late write", "repeated write") and writes:
            self.world.outside(self._later(call, rng.choice([0.1, 2, 15, 35])))
            if kind == "late write":
                raise StoreUnavailable("timed out")
        result = call.perform()
        if kind == "lost reply":
            raise StoreUnavailable("the reply was lost")
        if call.operation == "page":
            result = self._listing(call, result, kind)
        if kind == "short read" and call.operation == "read" and call.key.endswith(".seg"):
            # Each is cut elsewhere: two identical bad reads are, by definition, damage.
            self.world.short_reads += 1
            return Stored(
                result.body[: rng.randrange(len(result.body))] + b"%d" % self.world.short_reads, result.written_at
            )
        if kind == "short read" and call.operation == "read_several":
            return [body[:-1] if rng.random() < 0.5 else body for body in result]
        return result

    def _listing(self, call, page, kind):
        key = call.perform.func.__self__.url, call.args
        earlier, self._listings[key] = self._listings.get(key), page
        if kind == "stale listing" and earlier:
            return earlier
        if kind == "partial listing":
            return Page([name for name in page.names if self.world.rng.random() < 0.6], page.token)
        return page

    async def _later(self, call, delay):
        self.world.last_write_at = max(self.world.last_write_at, monotonic() + delay)
        await asyncio.sleep(delay)
        self.world.late_keys.add(call.key)
        with contextlib.suppress(StoreUnavailable):
            call.perform()
