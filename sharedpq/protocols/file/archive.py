"""The place that the `file` destination writes to, through the store's backends."""

from collections.abc import Mapping
from typing import Any

from sharedpq.base.errors import ConfigError
from sharedpq.store.backends.filesystem import FilesystemBackend
from sharedpq.store.contract import Backend
from sharedpq.store.urls import FSSPEC_SCHEMES, local_path, open_with_s3fs_options, scheme_of

_UNFIT = {
    "memory": "it ends with the process",
    "local": "write a path or file:///path",
    "http": "use the destination type http",
    "https": "use the destination type http",
}


class Archive:
    def __init__(self, path: str, options: Mapping[str, Any]) -> None:
        """Check the path and the options. This touches no storage."""
        try:
            self._backend = _open(path, options)
        except ConfigError as error:
            raise ConfigError(in_own_words(error)) from None
        self.url = self._backend.url
        self._is_prepared = False

    def put(self, folder: str, name: str, data: bytes) -> None:
        """Block until the file is whole and durable. The root is made only once, so a lost mount is an error."""
        if not self._is_prepared:
            self._backend.prepare([])
            self._is_prepared = True
        # A directory's backend creates a missing subfolder, but not a top-level one. "./" makes this a subfolder.
        self._backend.put(f"{folder}/{name}" if self._backend.remote else f"./{folder}/{name}", [data])

    def close(self) -> None:
        self._backend.close()


def in_own_words(error: Exception) -> str:
    """Reword a backend's message, which speaks of the queue's store, so that it speaks of the archive."""
    text = str(error).replace("store.options", "options").replace("the store's", "the archive's")
    return text.replace("the store ", "the archive ").replace("/./", "/").replace("/.:", ":")


def _open(path: str, options: Mapping[str, Any]) -> Backend:
    if (directory := local_path(path)) is not None:
        if options:
            raise ConfigError(f"options are for URLs, and {directory} is a directory")
        return FilesystemBackend(directory)
    if (scheme := scheme_of(path)) in _UNFIT:
        raise ConfigError(f"{scheme}:// cannot hold an archive; {_UNFIT[scheme]}")
    url = scheme + path[len(scheme) :]
    if scheme in ("s3", "s3a"):
        return open_with_s3fs_options(url, options)
    from sharedpq.store.backends.fsspec import FsspecBackend, RenamingBackend

    kind = FsspecBackend if scheme in ("oci", "oss", *FSSPEC_SCHEMES) else RenamingBackend
    return kind(url, options)
