"""What the settings of plug-in sources and destinations share."""

from collections.abc import Generator, Mapping
from typing import Annotated, Any, ClassVar

import pydantic

from sharedpq.base.errors import ConfigError
from sharedpq.base.settings import BadKey, Settings, suggest
from sharedpq.protocols.plugin.keys import Signature
from sharedpq.protocols.plugin.loading import Kind, load


class PluginSettings(Settings):
    """One class serves every plug-in, and keeps its keys as they were written, so that it can be sent to workers."""

    kind: ClassVar[Kind]

    type: Annotated[str, pydantic.StringConstraints(strip_whitespace=True)]
    own_keys: Annotated[dict[str, Any], pydantic.Field(repr=False)] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        """Set the plug-in's own keys apart from those that every type has."""
        name = data["type"].strip()
        try:
            signature = Signature(load(cls.kind, name))
        except ConfigError as error:
            raise BadKey("type", str(error)) from None
        common = cls._common_keys(signature)
        if taken := sorted(common.keys() & signature.named.keys()):
            raise BadKey("type", f"{name} has a parameter {taken[0]}, which is a key of every {cls.kind}; rename it")
        own = {key: value for key, value in data.items() if key not in common}
        for key in own:
            if key not in signature.named and not signature.rest:
                raise BadKey(str(key), f"unknown key; {suggest(str(key), [*common, *signature.named])}")
        signature.arguments(own)
        return {common[key]: value for key, value in data.items() if key in common} | {"own_keys": own}

    @classmethod
    def _common_keys(cls, signature: Signature) -> Mapping[str, str]:
        """Return the field for each key that is not the plug-in's."""
        return {name: name for name in cls.model_fields if name != "own_keys"}

    def __iter__(self) -> Generator[tuple[str, Any], None, None]:
        """A reload names the keys that changed, as they stand in the file."""
        yield from (item for item in super().__iter__() if item[0] != "own_keys")
        yield from ((f"{key} (its own)" if key in self.__dict__ else key, x) for key, x in self.own_keys.items())
