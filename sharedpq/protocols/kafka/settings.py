"""The keys that the source and the destination share, and the check of librdkafka's options."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, ClassVar, NamedTuple, Self

import pydantic

from sharedpq.base.settings import BadKey, OneOrMore, Settings
from sharedpq.base.text import printable
from sharedpq.transport.net import parse_address

DEFAULT_PORT = 9092
MAX_TOPIC = 249
NOT_IN_TOPIC = re.compile(r"[^A-Za-z0-9._-]")
_SECRET_OPTION = re.compile(r"password|passphrase|secret|key\.pem|oauthbearer\.config")
_FILE_OPTIONS = ("ssl.ca.location", "ssl.certificate.location", "ssl.key.location", "ssl.keystore.location")
# Two names for one option. With both in a configuration, their order would decide.
_ALIASES = {
    "auto.commit.enable": "enable.auto.commit",
    "compression.codec": "compression.type",
    "delivery.timeout.ms": "message.timeout.ms",
    "fetch.message.max.bytes": "max.partition.fetch.bytes",
    "metadata.broker.list": "bootstrap.servers",
    "request.required.acks": "acks",
}


class Reserved(NamedTuple):
    """An option that users may not change."""

    why: str
    harmless: tuple[str, ...] = ()  # The values that change nothing.


def is_topic(name: str) -> bool:
    return 0 < len(name) <= MAX_TOPIC and name not in (".", "..") and not NOT_IN_TOPIC.search(name)


def _split_brokers(value: object) -> object:
    """Kafka's own tools take one text with commas."""
    items = value if isinstance(value, list) else [value]
    return [part.strip() for item in items for part in str(item or "").split(",") if part.strip()]


def _check_broker(text: str) -> str:
    if "://" in text or "@" in text:
        raise ValueError("write host:port alone; TLS and a login go in options, with security.protocol")
    return str(parse_address(text if re.search(r"(^|:)\d+$", text) else f"{text}:{DEFAULT_PORT}"))


def _flatten(options: object) -> object:
    """Make texts of the values, and take `ssl: {ca: {location: x}}` for `ssl.ca.location: x`."""
    if not isinstance(options, Mapping):
        return {} if options is None else options
    flat: dict[str, object] = {}
    for key, value in options.items():
        if isinstance(inner := value and _flatten(value), dict):
            flat |= {f"{key}.{name}": each for name, each in inner.items()}
        else:
            flat[str(key)] = str(value).lower() if isinstance(value, bool) else value
    return flat


def _usual_name(option: str) -> str:
    """librdkafka also takes a topic's options with `topic.` before them."""
    name = option.strip().lower().removeprefix("default.topic.config.")
    if not name.startswith(("topic.metadata.", "topic.blacklist")):
        name = name.removeprefix("topic.")
    return _ALIASES.get(name, name)


class KafkaSettings(Settings):
    reserved: ClassVar[Mapping[str, Reserved]] = {
        "bootstrap.servers": Reserved("set brokers instead"),
        "test.mock.num.brokers": Reserved("it would replace the brokers with ones that keep nothing"),
    }

    brokers: Annotated[
        list[Annotated[str, pydantic.AfterValidator(_check_broker)]],
        OneOrMore,
        pydantic.Field(min_length=1),
        pydantic.BeforeValidator(_split_brokers),
    ]
    options: Annotated[dict[str, str], pydantic.BeforeValidator(_flatten), pydantic.Field(repr=False)] = {}

    @pydantic.model_validator(mode="after")
    def _check_options(self) -> Self:
        for option, value in self.options.items():
            if (rule := self.reserved.get(_usual_name(option))) and value.strip().lower() not in rule.harmless:
                raise BadKey(f"options.{option}", f"cannot be changed: {rule.why}")
        protocol = self.own_options.get("security.protocol", "").lower()
        for option in self.own_options:
            # librdkafka would only warn, and then send the events unencrypted, or without logging in.
            if (layer := option.partition(".")[0]) in ("ssl", "sasl") and layer not in protocol:
                needed = "ssl or sasl_ssl" if layer == "ssl" else "sasl_ssl or sasl_plaintext"
                raise BadKey(f"options.{option}", f"has no effect unless security.protocol is {needed}")
        return self

    @property
    def label(self) -> str:
        return f"kafka://{','.join(self.brokers)}"

    @property
    def own_options(self) -> dict[str, str]:
        return {_usual_name(option): value for option, value in self.options.items()}

    @property
    def files(self) -> list[Path]:
        """The certificates and keys, which librdkafka reads only when a client is made."""
        paths = (Path(value) for option, value in self.own_options.items() if option in _FILE_OPTIONS)
        return [path for path in paths if str(path) != "probe" and not path.is_dir()]

    def without_secrets(self, text: str) -> str:
        """Make librdkafka's words, which may quote an option or a broker, safe to log."""
        for option, value in self.own_options.items():
            text = text.replace(value, "***") if value and _SECRET_OPTION.search(option) else text
        return printable(text, 500)
