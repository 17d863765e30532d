"""A store in a directory, on a local disk or on NFS.

An object gets its name only once its bytes are on disk, and a put returns only once that name is on disk too.
Nothing but `prepare` makes the root or a top-level folder, so a lost mount is an error and not a new store.
Anyone may remove an empty subfolder at any moment, and whoever next writes to it makes it again.
"""

import contextlib
import errno
import heapq
import os
import threading
from collections.abc import Sequence

from sharedpq.base.errors import StoreUnavailable
from sharedpq.base.text import printable
from sharedpq.store.backends import files
from sharedpq.store.backends.mounts import Pin, fuse_type, is_on_network
from sharedpq.store.contract import Flaw, Missing, Page, PermanentFailure, Space, Stored

_RACES = 5  # How often to start again when another node removes a file or a folder under us.
_LINKED_MAX = 4096


class FilesystemBackend:
    remote = False

    def __init__(self, path: str) -> None:
        self.url = self._root = os.path.abspath(path)
        self._linked: set[str] = set()  # Subfolders whose entry in their parent is known to be on disk.
        self._linking = threading.Lock()
        self._pin: Pin | None = None
        self.is_local = False  # `prepare` finds out.

    def prepare(self, folders: Sequence[str]) -> None:
        self._revalidate("")
        self.is_local = not is_on_network(self._root)
        try:
            files.make_tree(self._root)
            for folder in folders:
                files.make_directory(self._path(folder))
            # Sync even folders that existed, since the node that made them may not have synced them yet.
            files.sync_directory_at(self._root)
            with contextlib.suppress(PermissionError):
                files.sync_directory_at(os.path.dirname(self._root))
        except OSError as error:
            raise files.failure("create", error.filename or self._root, error) from error

    def put(self, key: str, parts: Sequence[bytes]) -> None:
        folder = key.rpartition("/")[0]
        try:
            for races_left in reversed(range(_RACES)):
                try:
                    self._publish(key, parts)
                    break
                except OSError as error:
                    if error.errno not in files.GONE or not races_left:
                        raise
                    self._restore(folder)
            if folder not in self._linked and "/" in folder:
                self._link(folder)
        except OSError as error:
            raise files.failure("write", self._path(key), error) from error

    def read(self, key: str) -> Stored:
        path = self._path(key)
        try:
            try:
                return files.read(path)
            except OSError as error:
                if error.errno not in files.GONE:
                    raise
            # NFS caches both a replaced file's handle and "no such file", so refresh its cache and try again.
            self._revalidate(key)
            return files.read(path)
        except OSError as error:
            if self._is_absence(error):
                if self._pin and not self._pin.is_evidence(key):
                    self._pin.check()
                raise Missing(f"{printable(path)} does not exist") from None
            raise files.failure("read", path, error) from error

    def page(self, folder: str, after: str, limit: int | None, token: str | None) -> Page:
        names = [name for name in self._entries(folder) if name > after and name[0] != "."]
        self.check_pin()
        return Page(sorted(names) if limit is None else heapq.nsmallest(limit, names))

    def delete(self, keys: Sequence[str]) -> None:
        path = self._root
        revalidated: set[str] = set()
        self.check_pin()
        try:
            for key in keys:
                path, folder = self._path(key), key.rpartition("/")[0]
                try:
                    os.unlink(path)
                except OSError as error:
                    if error.errno not in files.GONE:
                        raise
                    if error.errno == errno.ESTALE or folder not in revalidated:
                        revalidated.add(folder)
                        self._revalidate(key)
                        files.unlink(path)
            # Sync the deletions, or a power cut would bring finished segments back to be sent again.
            for folder in {key.rpartition("/")[0] for key in keys}:
                path = self._path(folder)
                files.sync_directory_if_present(path)
        except OSError as error:
            raise files.failure("delete", path, error) from error

    def tidy(self, folder: str, before: float, remove: bool) -> None:
        path = self._path(folder)
        self.check_pin()
        try:
            for name in filter(files.TEMPORARY.fullmatch, self._entries(folder)):
                files.unlink_if_older(f"{path}/{name}", before)
            if remove and "/" in folder:
                files.remove_if_empty(path)
        except OSError as error:
            raise files.failure("tidy", path, error) from error

    def now(self) -> float | None:
        temporary = self._path(files.temporary_name())
        try:
            self.check_pin()
            # Avoid O_EXCL. An NFS server may implement it by storing a token in the file's times, which we read.
            descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                return os.fstat(descriptor).st_mtime
            finally:
                with contextlib.suppress(OSError):
                    os.close(descriptor)
                with contextlib.suppress(OSError):
                    os.unlink(temporary)
        except (OSError, StoreUnavailable):
            return None

    def space(self) -> Space | None:
        try:
            volume = os.statvfs(self._root)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise files.failure("measure", self._root, error) from error
        if not volume.f_blocks:
            return None
        out_of_inodes = volume.f_files > 0 and volume.f_favail == 0
        free = 0 if out_of_inodes else volume.f_bavail * volume.f_frsize
        return Space(free, volume.f_blocks * volume.f_frsize)

    def close(self) -> None:
        pass

    def flaws(self) -> list[Flaw]:
        if not (kind := fuse_type(self._root)):
            return []
        text = (
            f"{self._root} is on a FUSE filesystem ({kind}), which may confirm a write before it is stored, as mounts "
            "of buckets do; a crash would then lose acknowledged events. For a bucket, give its URL as the store"
        )
        return [Flaw(printable(text), is_certain=False)]

    def pin(self, marker: str, witness: str | None) -> None:
        try:
            pin = Pin(self._root, marker, lambda key: self.read(key).body)
        except OSError as error:
            raise files.failure("read", self._path(marker), error) from error
        if witness:
            pin.set_witness(witness)
        self._pin = pin

    def check_pin(self) -> None:
        if self._pin:
            self._pin.check()

    def is_same_file(self, key: str, other: str) -> bool:
        paths = os.path.realpath(self._path(key)), os.path.realpath(self._path(other))
        try:
            return paths[0] == paths[1] or os.path.samefile(*paths)
        except OSError:
            return False

    def _publish(self, key: str, parts: Sequence[bytes]) -> None:
        folder, _, name = key.rpartition("/")
        directory = files.open_directory(self._path(folder))
        try:
            # Check after opening: from then on the write goes to this folder, whatever becomes of the path.
            if pin := self._pin:
                pin.check()
                pin.note_write(key, parts, is_done=False)
            files.publish(directory, name, parts)
            if pin:
                pin.note_write(key, parts, is_done=True)
        finally:
            os.close(directory)

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}" if key else self._root

    def _restore(self, folder: str) -> None:
        """Make a missing subfolder, or raise Refused if what should hold it is missing."""
        self._revalidate(folder)
        top, _, subfolder = folder.partition("/")
        try:
            os.stat(self._path(top))
        except FileNotFoundError:
            lost = self._path(top) if os.path.exists(self._root) else self._root
            raise PermanentFailure(f"cannot write to {lost}: it does not exist; is the store mounted?") from None
        if subfolder:
            self.check_pin()
            with self._linking:
                # Forget the folder before making it, so that no other thread assumes that the new one is synced.
                for level in _levels(folder):
                    self._linked.discard(level)
                    files.make_directory(self._path(level))

    def _link(self, folder: str) -> None:
        """Sync a subfolder's parent, whichever thread or node made the subfolder."""
        with self._linking:
            for level in _levels(folder):
                if level not in self._linked:
                    files.sync_directory_at(os.path.dirname(self._path(level)))
                    if len(self._linked) >= _LINKED_MAX:
                        self._linked.clear()
                    self._linked.add(level)

    def _entries(self, folder: str) -> list[str]:
        path = self._path(folder)
        try:
            try:
                return files.list_names(path)
            except OSError as error:
                if error.errno not in files.GONE:
                    raise
            self._revalidate(folder)
            return files.list_names(path)
        except OSError as error:
            if self._is_absence(error):
                return []
            raise files.failure("list", path, error) from error

    def _revalidate(self, key: str) -> None:
        """Open each folder above a key. If one has changed, NFS forgets the lookups that it cached there."""
        # Start at the top of the filesystem, since another node may have made even the root after we looked for it.
        steps = self._path(key).split("/")
        for depth in range(2, len(steps)):
            folder = "/".join(steps[:depth])
            with contextlib.suppress(OSError):
                descriptor = files.open_directory(folder)
                try:
                    if len(folder) >= len(self._root) and not os.path.lexists(f"{folder}/{steps[depth]}"):
                        files.refresh_lookups(descriptor)
                finally:
                    os.close(descriptor)

    def _is_absence(self, error: OSError) -> bool:
        # A stray file where a folder could be holds no objects. A root that is a file is a mistake.
        return error.errno == errno.ENOENT or (error.errno == errno.ENOTDIR and os.path.isdir(self._root))


def _levels(folder: str) -> list[str]:
    """Return a subfolder, after those above it that are subfolders too. Only an archive has any such."""
    names = folder.split("/")
    return ["/".join(names[:depth]) for depth in range(2, len(names) + 1)]
