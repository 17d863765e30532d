"""What is mounted at a store's path: whether it is still the same store, and what type it has."""

import os
from collections import deque
from collections.abc import Callable, Sequence

from sharedpq.base.text import printable
from sharedpq.store.backends.files import GONE, failure
from sharedpq.store.contract import Missing, StoreChanged

MOUNT_TABLE = "/proc/self/mountinfo"
NETWORK_TYPES = ("nfs", "cifs", "smb", "ceph", "lustre", "gpfs", "beegfs", "fuse")


class Pin:
    """Tells a store from whatever else appears at its path, with one `stat` of a file that is never rewritten.

    If that `marker` is another file, the place is still the same store only if its `witness` holds what this process
    last wrote there. Neither another store nor an older copy of this one does.
    """

    def __init__(self, root: str, marker: str, read: Callable[[str], bytes]) -> None:
        self._root, self._marker, self._read = root, marker, read
        self._known = deque([os.stat(f"{root}/{marker}")], maxlen=4)
        self._witness: str | None = None
        self._stored: bytes | None = None
        self._attempted: bytes | None = None  # A write that failed may have landed all the same.

    def set_witness(self, key: str) -> None:
        self._witness, self._stored = key, self._read(key)

    def is_evidence(self, key: str) -> bool:
        return key in (self._marker, self._witness)

    def note_write(self, key: str, parts: Sequence[bytes], *, is_done: bool) -> None:
        if key == self._witness:
            self._attempted = b"".join(parts)
            self._stored = self._attempted if is_done else self._stored

    def check(self) -> None:
        path = f"{self._root}/{self._marker}"
        try:
            found = os.stat(path)
        except OSError as error:
            if error.errno not in GONE:
                raise failure("read", path, error) from error
            found = None
        if found and any(_is_same_file(found, known) for known in tuple(self._known)):
            return
        if not self._has_witness():
            change = "is now a different store, or an older copy" if found else "is gone"
            raise StoreChanged(f"{printable(self._root)} {change}; is it still mounted?")
        if found:
            self._known.appendleft(found)

    def _has_witness(self) -> bool:
        before = self._stored  # The witness may be rewritten while it is read.
        try:
            return self._witness is not None and self._read(self._witness) in (before, self._stored, self._attempted)
        except Missing:
            return False


def _is_same_file(one: os.stat_result, other: os.stat_result) -> bool:
    # A remount may change the device, and on some filesystems the inode. `chown` changes the ctime. A copy changes both
    # the inode and the ctime.
    return one.st_mtime_ns == other.st_mtime_ns and (one.st_ino == other.st_ino or one.st_ctime_ns == other.st_ctime_ns)


def fuse_type(path: str) -> str | None:
    return next((kind for kind in _types_at(path) if kind.startswith("fuse")), None)


def is_on_network(path: str) -> bool:
    return any(kind.startswith(NETWORK_TYPES) for kind in _types_at(path))


def _types_at(path: str) -> list[str]:
    """Return the type of each mount of the filesystem that holds a path, or would hold it. Only Linux tells."""
    while not os.path.exists(path):
        path = os.path.dirname(path)
    try:
        device = os.stat(path).st_dev
        with open(MOUNT_TABLE, errors="replace") as table:
            mounts = [line for line in table if line.split()[2] == f"{os.major(device)}:{os.minor(device)}"]
    except OSError:
        return []
    return [line.partition(" - ")[2].partition(" ")[0] for line in mounts]
