"""s3fs's options, honoured with boto3. They serve `s3a://` stores, archives on S3 and the input of `put`.

s3fs itself is an extra, since it ties an application to a few releases of botocore.
"""

import functools
import importlib.util
from collections.abc import Mapping
from typing import Any, Self

import botocore.session
import fsspec.config
import pydantic
from botocore import UNSIGNED
from botocore.config import Config

from sharedpq.base.errors import ConfigError, missing_extra
from sharedpq.base.settings import BadKey, Settings
from sharedpq.base.text import printable
from sharedpq.store.backends.s3 import AwsOptions, check_endpoint, require_credentials

# These tune caches, transfers in parts and reads of old versions, and change nothing that is stored or read here.
_WITHOUT_EFFECT = {
    "cache_regions",
    "default_block_size",
    "default_cache_type",
    "default_fill_cache",
    "fixed_upload_size",
    "listings_expiry_time",
    "local_expiry_check",
    "max_concurrency",
    "max_paths",
    "skip_instance_cache",
    "use_listings_cache",
    "version_aware",
}


class ClientArguments(Settings):
    endpoint_url: str | None = None
    region_name: str | None = None
    api_version: str | None = None
    use_ssl: bool | None = None
    verify: bool | str | None = pydantic.Field(None, union_mode="left_to_right")  # "false" is not a file's name.
    aws_access_key_id: str | None = pydantic.Field(None, repr=False)
    aws_secret_access_key: str | None = pydantic.Field(None, repr=False)
    aws_session_token: str | None = pydantic.Field(None, repr=False)


class S3fsOptions(AwsOptions):
    key: str | None = pydantic.Field(None, repr=False)
    secret: str | None = pydantic.Field(None, repr=False)
    token: str | None = pydantic.Field(None, repr=False)
    username: str | None = pydantic.Field(None, repr=False)
    password: str | None = pydantic.Field(None, repr=False)
    anon: bool = False
    use_ssl: bool = True
    requester_pays: bool = False
    client_kwargs: ClientArguments = pydantic.Field(default_factory=ClientArguments)
    config_kwargs: dict[str, Any] = pydantic.Field(default_factory=dict, repr=False)
    s3_additional_kwargs: dict[str, Any] = pydantic.Field(default_factory=dict, repr=False)

    @classmethod
    def parse(cls, data: Any, *, typed: bool = False) -> Self:
        if name := _beyond_boto3(options := _in_effect(data)):
            raise ConfigError(f"{name}: only s3fs could take this option, and a change to s3fs needs a restart")
        return super().parse(options, typed=typed)

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        check_endpoint("client_kwargs.endpoint_url", self.client_kwargs.endpoint_url)
        if self.key and self.username:
            raise BadKey("username", "is another name for key; give only one")
        if self.secret and self.password:
            raise BadKey("password", "is another name for secret; give only one")
        key, secret = self._key_and_secret()
        if bool(key) != bool(secret) and not self.anon:
            raise BadKey("secret" if key else "key", "is missing; give both key and secret, or neither")
        try:
            self._config({"retries": None})
        except Exception as error:  # botocore checks these by using them, and may quote a proxy's password.
            raise BadKey("config_kwargs", f"botocore does not accept a value ({type(error).__name__})") from None
        return self

    def credentials(self) -> dict[str, str]:
        key, secret = self._key_and_secret()
        if self.anon or not (key and secret):
            return {}
        keys = {"aws_access_key_id": key, "aws_secret_access_key": secret}
        token = self.token or self.client_kwargs.aws_session_token
        return keys | {"aws_session_token": token} if token else keys

    def make_client(self, session: Any, service: str, settings: Mapping[str, Any]) -> Any:
        config, given = self._config(settings), self.client_kwargs
        if config.signature_version is not UNSIGNED:
            require_credentials(session)
        client = session.client(
            service,
            endpoint_url=self.endpoint_url or given.endpoint_url or None,
            region_name=given.region_name or None,
            api_version=given.api_version,
            use_ssl=self.use_ssl if given.use_ssl is None else given.use_ssl,
            verify=None if given.verify == "" else given.verify,  # botocore would take an empty name for False.
            config=config,
        )
        additional = self.s3_additional_kwargs | ({"RequestPayer": "requester"} if self.requester_pays else {})
        client.meta.events.register("provide-client-params.s3", functools.partial(_add_parameters, additional))
        return client

    def encryption(self) -> dict[str, str]:
        wanted = self.s3_additional_kwargs.get("ServerSideEncryption")
        return {"ServerSideEncryption": wanted} if wanted else {}

    def _key_and_secret(self) -> tuple[str | None, str | None]:
        return (
            self.key or self.username or self.client_kwargs.aws_access_key_id,
            self.secret or self.password or self.client_kwargs.aws_secret_access_key,
        )

    def _config(self, settings: Mapping[str, Any]) -> Any:
        unsigned = {"signature_version": UNSIGNED} if self.anon else {}
        # The caller does the retrying, within its own deadline.
        return Config(**{**settings, **self.config_kwargs, **unsigned, "retries": settings["retries"]})


def goes_to_s3fs(options: Mapping[str, Any]) -> bool:
    """Return whether an option needs s3fs itself. If it does and s3fs is not installed, raise ConfigError."""
    name = _beyond_boto3(_in_effect(options))
    if name and not importlib.util.find_spec("s3fs"):
        raise ConfigError(f"store.options.{name}: boto3 has no such option, and {missing_extra('s3fs', 's3fs')}")
    return bool(name)


def _in_effect(options: Mapping[str, Any]) -> dict[str, Any]:
    """s3fs takes defaults from fsspec's own configuration, such as the variable FSSPEC_S3_ENDPOINT_URL."""
    merged = {**fsspec.config.conf.get("s3", {}), **fsspec.config.conf.get("s3a", {}), **options}
    return {name: value for name, value in merged.items() if value is not None and name not in _WITHOUT_EFFECT}


def _beyond_boto3(options: Mapping[str, Any]) -> str | None:
    """Return the path of the first option that boto3 cannot honour."""
    for name, value in options.items():
        if name not in S3fsOptions.model_fields:
            return printable(str(name))
        for inner in value if isinstance(value, Mapping) else ():
            if not _is_known(name, inner):
                return printable(f"{name}.{inner}")
    return None


def _is_known(section: str, name: object) -> bool:
    if section == "client_kwargs":
        return name in ClientArguments.model_fields
    if section == "config_kwargs":
        return name in Config.OPTION_DEFAULTS
    return section != "s3_additional_kwargs" or name in _s3_parameters()


@functools.cache
def _s3_parameters() -> frozenset[str]:
    model = botocore.session.Session().get_component("data_loader").load_service_model("s3", "service-2")
    inputs = (operation["input"]["shape"] for operation in model["operations"].values() if "input" in operation)
    return frozenset(name for shape in inputs for name in model["shapes"][shape]["members"])


def _add_parameters(additional: Mapping[str, Any], params: dict[str, Any], model: Any, **_: Any) -> None:
    """Give an operation only those that it takes: a read would refuse the storage class that is meant for a put."""
    for name, value in additional.items():
        if value is not None and name in model.input_shape.members:
            params.setdefault(name, value)
