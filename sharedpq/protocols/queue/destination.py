"""The `queue` destination. It has no receiver: a program that uses the library drains its queue."""

from typing import ClassVar, Self

import pydantic

from sharedpq.base.settings import BadKey
from sharedpq.base.threads import Runner
from sharedpq.contracts.destination import DestinationSettings, Receiver

KEYS_FOR_SENDING = ("batch", "concurrency", "retry", "time_field", "meta_field")
QUEUE_KEYS_OF_THE_PROGRAM = ("ordering", "strict_ordering", "drain_rate")


class Settings(DestinationSettings):
    only_stores: ClassVar[bool] = True

    @pydantic.model_validator(mode="after")
    def _refuse_keys_with_no_effect(self) -> Self:
        queue, is_set = self.queue, self.queue.model_fields_set
        unused = {key: getattr(self, key) != _default(key) for key in KEYS_FOR_SENDING} | {
            "on_backpressure": self.on_backpressure != "queue",
            "queue.mode": queue.mode != "always_on",
            "queue.backpressure_after": "backpressure_after" in is_set,
            "queue.when_store_fails": "when_store_fails" in is_set and queue.when_store_fails == "send",
        }
        if key := next(filter(unused.get, unused), None):
            raise BadKey(key, "does not apply to type queue, which stores every event and sends none; remove it")
        if key := next((key for key in QUEUE_KEYS_OF_THE_PROGRAM if key in is_set), None):
            raise BadKey(f"queue.{key}", "is for the program that drains this queue to choose; set it there")
        return self

    def build(self, cpu: Runner) -> list[Receiver]:
        return []


def _default(key: str) -> object:
    return Settings.model_fields[key].get_default(call_default_factory=True)
