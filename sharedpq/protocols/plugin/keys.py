"""A plug-in's own keys, which are the parameters of its `__init__`."""

import inspect
import re
from collections.abc import Iterator, Mapping
from types import GenericAlias
from typing import Any
from urllib.parse import unquote

import pydantic

from sharedpq.base.errors import ConfigError
from sharedpq.base.settings import BadKey
from sharedpq.base.text import printable

_SECRET_NAME = re.compile("secret|token|passw|passphrase|credential|auth|dsn|key$|connection_string", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:(\S+)@")
_URL_TOKEN = re.compile(r"https?://([^/:@\s]+):?@")  # A user's name with no password is the credential.
_URL_PARAMETER = re.compile(r"[?&]([^?&=\s]+)=([^&#\s]+)")
_CONFIG = pydantic.ConfigDict(coerce_numbers_to_str=True)


class Signature:
    def __init__(self, plugin: type[Any]) -> None:
        try:
            parameters = inspect.signature(plugin, eval_str=True).parameters.values()
        except Exception as error:
            raise ConfigError(f"cannot read the annotations of {plugin.__name__}.__init__: {error}") from None
        if any(x.kind is x.POSITIONAL_ONLY and x.default is x.empty for x in parameters):
            raise ConfigError(f"{plugin.__name__}.__init__ must take its parameters by name")
        self.named = {x.name: x for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}
        self.rest = next((x for x in parameters if x.kind is x.VAR_KEYWORD), None)

    def arguments(self, written: Mapping[str, Any]) -> dict[str, Any]:
        """Convert the keys, which YAML has left as text, or raise BadKey."""
        for name, parameter in self.named.items():
            if parameter.default is parameter.empty and name not in written:
                raise BadKey(name, "is required")
        return {name: self._convert(name, value) for name, value in written.items()}

    def _annotation(self, name: str) -> Any:
        parameter = self.named.get(name) or self.rest
        assert parameter
        if parameter.annotation is not parameter.empty:
            return parameter.annotation
        # Otherwise `verify: false` would reach `verify=True` as a text, which is true.
        return type(parameter.default) if isinstance(parameter.default, int | float) else Any

    def _convert(self, name: str, value: object) -> object:
        try:
            # The list lets the settings apply to any type. pydantic refuses them for a model by itself.
            in_a_list: Any = GenericAlias(list, self._annotation(name))
            return pydantic.TypeAdapter(in_a_list, config=_CONFIG).validate_python([value])[0]
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            key, problem = ".".join([name, *map(str, first["loc"][1:])]), first["msg"].removeprefix("Input ")
        except pydantic.PydanticUserError:
            key, problem = name, "has an annotation that pydantic cannot convert to"
        except (Exception, SystemExit) as error:
            key, problem = name, f"its validator raised {type(error).__name__}"
        raise BadKey(key, printable(masked(problem, secrets_in({name: value}))))


def secrets_in(*keys: Mapping[str, Any]) -> list[str]:
    """Return the values that an error must not show, longest first. The keys may be as written, or converted."""
    return sorted(set(filter(None, _secrets_in(keys, False))), key=len, reverse=True)


def masked(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "***")
    return text


def _secrets_in(value: object, is_secret: bool) -> Iterator[str]:
    if isinstance(value, pydantic.SecretStr):
        yield from _secrets_in(value.get_secret_value(), True)
    elif isinstance(value, Mapping | pydantic.BaseModel):
        for name, inner in value.items() if isinstance(value, Mapping) else value:
            yield from _secrets_in(inner, is_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple | set):
        for inner in value:
            yield from _secrets_in(inner, is_secret)
    elif isinstance(value, str):
        in_url = _URL_PASSWORD.findall(value) + _URL_TOKEN.findall(value)
        in_url += [given for name, given in _URL_PARAMETER.findall(value) if _SECRET_NAME.search(name)]
        yield from (*in_url, *map(unquote, in_url))
        if is_secret:
            yield from (value, repr(value)[1:-1])
