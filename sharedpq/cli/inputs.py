"""Events from standard input, files, S3 and fsspec URLs."""

import contextlib
import errno
import glob
import io
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import IO, Any, NamedTuple

from sharedpq.base.errors import ConfigError, Error
from sharedpq.base.text import public_url
from sharedpq.format.block import Block
from sharedpq.payload.files import FileReader, InputFormat
from sharedpq.payload.lines import BadInput
from sharedpq.store.urls import scheme_of

_ADVICE = "--format json reads values instead, and --format lines ends this warning."


class Input(NamedTuple):
    name: str
    open: Callable[[], IO[bytes]]


def find_inputs(patterns: list[str], s3_options: Mapping[str, Any]) -> list[Input]:
    """Expand the patterns, and fail before anything is stored if one matches nothing."""
    return [found for pattern in patterns or ["-"] for found in _expand(pattern, s3_options)]


def read_blocks(source: Input, max_event: int, form: InputFormat, warn: Callable[[str], None]) -> Iterator[Block]:
    """Yield an input's events as they come. `warn` is told, once, if `auto` may have chosen wrongly."""
    try:
        with source.open() as raw:
            yield from FileReader(source.name, form, max_event, warn, _ADVICE).blocks(raw)
    except (OSError, BadInput) as error:
        raise Error(f"{source.name}: {getattr(error, 'strerror', None) or error}") from None


def _expand(pattern: str, s3_options: Mapping[str, Any]) -> list[Input]:
    if pattern == "-":
        return [Input("standard input", partial(io.FileIO, 0, closefd=False))]
    if scheme_of(pattern):
        return _expand_url(pattern, s3_options)
    paths = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
    if not (files := [path for path in paths if not os.path.isdir(path)]):
        hint = f"; for the files in it, give '{os.path.join(pattern, '**')}'" if os.path.isdir(pattern) else ""
        raise ConfigError(f"{pattern}: {os.strerror(errno.EISDIR if paths else errno.ENOENT)}{hint}")
    return [Input(path, partial(io.FileIO, path)) for path in files]


def _expand_url(url: str, s3_options: Mapping[str, Any]) -> list[Input]:
    import fsspec

    options = {}
    if scheme_of(url) in ("s3", "s3a"):
        from sharedpq.store.backends.s3fs_options import goes_to_s3fs

        options = {key: s3_options[key] for key in ("endpoint_url", "profile") if s3_options.get(key)}
        if not goes_to_s3fs(options):
            return _expand_on_s3(url, options)
    with _reading(url):
        fs, path = fsspec.core.url_to_fs(url, **options)
        paths = [path] if fs.isfile(path) else [x for x in sorted(fs.glob(path)) if fs.isfile(x)]
    if not paths:
        raise ConfigError(f"{public_url(url)}: no such file")
    return [Input(public_url(fs.unstrip_protocol(path)), partial(fs.open, path, "rb")) for path in paths]


def _expand_on_s3(url: str, options: Mapping[str, Any]) -> list[Input]:
    from sharedpq.cli.s3_inputs import find_objects

    with _reading(url):
        found = find_objects(url, options)
    if not found:
        raise ConfigError(f"{public_url(url)}: no such file")
    return [Input(public_url(one.url), one.open) for one in found]


@contextlib.contextmanager
def _reading(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each fsspec protocol has errors of its own.
        raise Error(f"cannot read {public_url(url)}: {str(error).replace(url, public_url(url))}") from None
