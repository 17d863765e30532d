"""What a producer and a consumer have in common: how one is made, what it reports, and when it is out of date."""

import logging
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, Self, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer

from sharedpq.base.errors import ConfigError
from sharedpq.base.file_content import CHECK_INTERVAL, read_contents
from sharedpq.protocols.kafka.settings import KafkaSettings

log = logging.getLogger("sharedpq")
C = TypeVar("C", Producer, Consumer)
OnWarning = Callable[[str, str], None]  # It takes librdkafka's subject and text.
FIRST_WAIT, LONGEST_WAIT = 0.05, 4.0  # For metadata. Errors are reported only between two waits.
_TIMING = re.compile(r" \(after \d+ms in state .*\)$")  # It would make one problem read as many.


class Problem(NamedTuple):
    """A KafkaError as a plain value. Comparing one of those with None raises SystemError."""

    code: int
    text: str  # It may quote a secret.

    @classmethod
    def of(cls, error: KafkaError) -> Self:
        return cls(error.code(), f"{_TIMING.sub('', error.str())} ({error.name().lstrip('_')})")


def check_options(kind: type[C], settings: KafkaSettings, defaults: Mapping[str, object]) -> None:
    """Have librdkafka judge the options and load the files, in a client that knows no broker. Raise ConfigError."""
    unconnected(kind, settings, defaults).close()


def unconnected(kind: type[C], settings: KafkaSettings, defaults: Mapping[str, object]) -> C:
    return _make(kind, settings, {**defaults, **settings.own_options, "logger": _Log(settings, None)})


def _make(kind: type[C], settings: KafkaSettings, config: dict[str, Any]) -> C:
    try:
        return kind(config)
    except KafkaException as error:
        raise ConfigError(f"options: {settings.without_secrets(error.args[0].str())}") from None
    except (TypeError, ValueError) as error:  # An option that only a program can give, such as a callback.
        raise ConfigError(f"options: {settings.without_secrets(str(error))}") from None


class _Log:
    """Takes librdkafka's log, which would otherwise go straight to standard error."""

    def __init__(self, settings: KafkaSettings, on_warning: OnWarning | None) -> None:
        self._settings, self._on_warning = settings, on_warning

    def log(self, level: int, _format: str, subject: str, _client: str, text: str) -> None:
        text = self._settings.without_secrets(text)
        if self._on_warning and level >= logging.WARNING:
            self._on_warning(subject, text.removeprefix("[thrd:main]: "))
        log.log(logging.INFO if "debug" in self._settings.own_options else logging.DEBUG, "librdkafka: %s", text)


class Client(Generic[C]):
    """One thread at a time may use it. The callbacks run in that thread, whenever it polls."""

    def __init__(
        self,
        kind: type[C],
        settings: KafkaSettings,
        defaults: Mapping[str, object],
        on_error: Callable[[KafkaError], None],
        on_warning: OnWarning | None = None,
    ) -> None:
        """librdkafka tells of some problems only in its log, and `on_warning` gets those. This raises ConfigError."""
        self._kind: type[C] = kind
        self._settings, self._defaults = settings, defaults
        self._files, self._checked_at = read_contents(settings.files), time.monotonic()
        logger = _Log(settings, on_warning)
        own = {"bootstrap.servers": ",".join(settings.brokers), "error_cb": on_error, "logger": logger}
        config = {"client.id": "sharedpq", "socket.keepalive.enable": True, **defaults, **settings.own_options, **own}
        self.kafka: C = _make(kind, settings, config)

    def has_new_files(self) -> bool:
        """Whether a certificate or a key has changed, and a new client could load it."""
        if not self._files or time.monotonic() < self._checked_at + CHECK_INTERVAL:
            return False
        former, self._files, self._checked_at = self._files, read_contents(self._files), time.monotonic()
        if former == self._files:
            return False
        try:
            check_options(self._kind, self._settings, self._defaults)
        except ConfigError as error:
            log.warning("the client of %s keeps the certificates that it had: %s", self._settings.label, str(error))
            return False
        return True

    def metadata(self, topic: str | None, gives_up: Callable[[], bool]) -> Any:
        """Ask until a broker answers. Return its ClusterMetadata, or None once the caller gives up."""
        wait = FIRST_WAIT
        while not gives_up():
            try:
                return self.kafka.list_topics(topic, wait)
            except KafkaException:
                self.kafka.poll(FIRST_WAIT)
                wait = min(2 * wait, LONGEST_WAIT)
        return None
