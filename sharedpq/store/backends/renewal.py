"""Replacing a cloud service's client when its credentials change. The libraries read most of theirs only once.

A client is replaced only by one that could be made and that leads to the same server. Calls that have the former one
finish with it.
"""

import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from sharedpq.base.errors import ConfigError
from sharedpq.base.file_content import CHECK_INTERVAL, Contents, new_flaws, read_contents

log = logging.getLogger("sharedpq")
CHECK_WAIT = 2.0  # The longest that a call waits for the files to be read. It then goes on with the client it has.


class Connected:
    """A library's client. Each call holds this object, and `close` runs when the last holder lets go of it."""

    def __init__(self, client: Any, server: object, close: Callable[[], object] | None = None) -> None:
        """`server` says where its requests go. `close` must not block."""
        self.client, self.server = client, server
        if close:
            weakref.finalize(self, close).atexit = False


class Recipe(NamedTuple):
    connect: Callable[[], Connected]
    files: list[Path]  # Those that `connect` may read.


class RenewedClient:
    """It has *no client* until the first `get` and after `discard`. Any thread may call it."""

    def __init__(self, url: str, recipe: Recipe) -> None:
        self._url, self._recipe = url, recipe
        self._connected: Connected | None = None
        self._server: object = None
        self._seen: Contents = {}
        self._check_at = self._tried_at = 0.0
        self._is_rejected = False
        self._changing = threading.Lock()

    def get(self) -> Connected:
        if self._connected and time.monotonic() >= self._check_at:
            self._start_check()
        return self._connected or self._connect_once()

    def note_rejection(self) -> None:
        """Look for other credentials soon, even if no file has changed: they may come from a program or a role."""
        self._is_rejected = True
        self._check_at = min(self._check_at, self._tried_at + CHECK_INTERVAL)

    def change(self, recipe: Recipe) -> None:
        """Use another recipe from now on, or raise ConfigError and keep the present one."""
        if not self._changing.acquire(timeout=5 * CHECK_WAIT):
            raise ConfigError("the files of the store's credentials cannot be read in time")
        try:
            found = read_contents(recipe.files)
            self._replace(recipe)
            self._recipe, self._seen = recipe, found
        finally:
            self._changing.release()

    def discard(self) -> None:
        self._connected = None

    def _connect_once(self) -> Connected:
        with self._changing:
            if connected := self._connected:
                return connected
            self._seen = read_contents(self._recipe.files)
            connected = self._connected = self._recipe.connect()
            self._server, self._tried_at = connected.server, time.monotonic()
            self._check_at = self._tried_at + CHECK_INTERVAL
            return connected

    def _start_check(self) -> None:
        """Use a thread of its own, so that a filesystem that hangs keeps only that one, and fails no call."""
        self._check_at = time.monotonic() + CHECK_INTERVAL
        if (self._recipe.files or self._is_rejected) and not self._changing.locked():
            thread = threading.Thread(target=self._check, name="sharedpq-credentials", daemon=True)
            with contextlib.suppress(RuntimeError):  # Python 3.12 starts none at exit.
                thread.start()
                thread.join(CHECK_WAIT)

    def _check(self) -> None:
        with self._changing:
            former, self._seen = self._seen, read_contents(self._recipe.files)
            changed = " and ".join(str(path) for path, content in self._seen.items() if content != former.get(path))
            was_rejected, self._is_rejected = self._is_rejected, False
            if not (changed or was_rejected):
                return
            self._tried_at = time.monotonic()
            try:
                if flaws := new_flaws(self._seen, former):
                    raise ConfigError(flaws)
                self._replace(self._recipe)
            except ConfigError as error:
                if changed:
                    message = "%s keeps the credentials that it had: %s"
                    log.warning(message, self._url, str(error), extra={"event": "credentials_not_renewed"})
            else:
                if changed:
                    log.info("%s now uses the new %s", self._url, changed, extra={"event": "credentials_renewed"})

    def _replace(self, recipe: Recipe) -> None:
        try:
            new = recipe.connect()
        except ConfigError:
            raise
        except Exception as error:  # Each library has errors of its own, and their text may quote a key.
            raise ConfigError(f"the new credentials cannot be loaded ({type(error).__name__})") from None
        # Events would otherwise be acknowledged in a store whose id was never checked.
        if self._server not in (None, new.server):
            raise ConfigError("the new settings lead to another server, which needs a restart")
        self._connected, self._server = new, new.server
