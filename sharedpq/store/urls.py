"""From a URL to a store. A backend's libraries are imported only when it is used."""

import os
import random
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from sharedpq.base.errors import ConfigError
from sharedpq.base.text import public_url
from sharedpq.base.threads import Inline, Threads
from sharedpq.store.backends.filesystem import FilesystemBackend
from sharedpq.store.backends.memory import MemoryBackend
from sharedpq.store.client import Store
from sharedpq.store.contract import Backend

DEFAULT_URL = "./sharedpq-data"
# Other fsspec protocols, such as FTP and SFTP, do not publish a file atomically and durably.
FSSPEC_SCHEMES = ("abfs", "abfss", "az", "gcs", "gs")
_S3_COMPATIBLE = {"oci": "Oracle", "oss": "Alibaba"}

_in_memory: dict[str, MemoryBackend] = {}


def scheme_of(url: str) -> str:
    match = re.match(r"([A-Za-z][A-Za-z0-9+.-]*)://", url)
    return match[1].lower() if match else ""


def local_path(url: str) -> str | None:
    """Return the absolute path that a URL names, or None if it is not on a filesystem."""
    if scheme_of(url) == "file":
        parts = urlsplit(url)
        if parts.netloc not in ("", "localhost"):
            raise ConfigError(f"{public_url(url)} names a host; write file:///path, with three slashes")
        return os.path.abspath(unquote(parts.path))
    return None if scheme_of(url) else os.path.abspath(os.path.expanduser(url))


def open_backend(url: str, options: Mapping[str, Any]) -> Backend:
    """Check the URL and the options. This may block on imports, but touches no storage."""
    scheme = scheme_of(url)
    if not url.strip():
        raise ConfigError("the store's URL is empty")
    if (path := local_path(url)) is not None:
        if options:
            raise ConfigError(f"store.options are for object stores, and {path} is a directory")
        return FilesystemBackend(path)
    url = scheme + url[len(scheme) :]
    if scheme == "memory":
        return _in_memory.setdefault(url, MemoryBackend(url))
    if scheme == "s3":
        from sharedpq.store.backends.s3 import S3Backend

        return S3Backend(url, options)
    if scheme == "s3a":
        return open_with_s3fs_options(url, options)
    if scheme in FSSPEC_SCHEMES:
        from sharedpq.store.backends.fsspec import FsspecBackend

        return FsspecBackend(url, options)
    if maker := _S3_COMPATIBLE.get(scheme):
        raise ConfigError(
            f"{scheme}:// cannot be a store; use s3://, with {maker}'s S3-compatible address in "
            "store.options.endpoint_url"
        )
    hint = "mount it and give the path" if scheme == "nfs" else "use a path, s3:// or "
    others = "" if scheme == "nfs" else ", ".join(f"{name}://" for name in (*FSSPEC_SCHEMES, "s3a"))
    raise ConfigError(f"{scheme}:// cannot be a store; {hint}{others}")


def open_with_s3fs_options(url: str, options: Mapping[str, Any]) -> Backend:
    """Open a place on S3 with boto3, unless an option needs s3fs itself."""
    from sharedpq.store.backends.fsspec import FsspecBackend
    from sharedpq.store.backends.s3 import S3Backend
    from sharedpq.store.backends.s3fs_options import S3fsOptions, goes_to_s3fs

    return FsspecBackend(url, options) if goes_to_s3fs(options) else S3Backend(url, options, S3fsOptions)


async def open_store(url: str, options: Mapping[str, Any] | None = None) -> Store:
    threads = Threads(32)
    try:
        backend = await threads.run(open_backend, url, options or {})
    except BaseException:
        threads.close()
        raise
    if isinstance(backend, MemoryBackend):
        threads.close()
        return Store(backend, Inline(), Inline(), random.SystemRandom())
    return Store(backend, threads, Threads(8), random.Random())  # Seeded by the system.
