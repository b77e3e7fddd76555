"""The disk level: a file for each page, in the format that docs/cache.md gives.

Whoever holds the folder's lock writes and evicts. Any other server only reads, and takes over
when the lock comes free. A fault of the disk is logged, and is at worst a miss.
"""

import contextlib
import errno
import fcntl
import logging
import math
import os
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

import xxhash

VERSION = 1
_MAGIC = b"longreach-kv".ljust(28, b"\0") + VERSION.to_bytes(4, "little")
_RETRY_SECONDS = 5  # after a write has failed
_ENTRY = re.compile(r"[0-9a-f]{64}")

_log = logging.getLogger(__name__)


def entry_size(page_bytes: int, page_size: int) -> int:
    """With the name, the tokens and the checksum."""
    return len(_MAGIC) + 32 + 4 * page_size + page_bytes + 16


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _checksum(head: bytes, data: memoryview) -> bytes:
    state = xxhash.xxh3_128(head)
    state.update(data)
    return state.digest()


class DiskLevel:
    name = "disk"

    def __init__(self, folder: Path, limit: int, entry_size: int) -> None:
        self._folder, self._limit, self._entry_size = folder / f"v{VERSION}", limit, entry_size
        self.size, self._room, self._retry_at = 0, limit, 0.0  # `_room` is the limit until then
        self._entries: OrderedDict[str, int] = OrderedDict()  # their sizes, least recently used first
        self._guard = threading.Lock()  # for changes to those
        self._handle = -1  # of the folder, if it could be opened
        self._writing, self._said = False, set[str]()
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            if self._folder.stat().st_uid != os.geteuid():  # whose entries could say anything
                raise PermissionError(errno.EPERM, "it belongs to another user")
            self._handle = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
            self._scan()
            self._claim()
        except OSError as error:
            self._back_off(error)

    @property
    def capacity(self) -> int:
        return self._bound // self._entry_size

    @property
    def _bound(self) -> int:
        return self._room if time.monotonic() < self._retry_at else self._limit

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def get(self, name: str, tokens: bytes) -> memoryview | None:
        head, path = _MAGIC + bytes.fromhex(name) + tokens, self._folder / name
        content = memoryview(bytearray(self._entry_size + 1))
        try:
            with path.open("rb", buffering=0) as file:
                size = file.readinto(content)
            data, checksum = content[len(head) : -17], content[-17:-1]
            if (
                size == self._entry_size
                and content[: len(head)] == head
                and checksum == _checksum(head, data)
            ):
                return data
            _log.warning("The cache entry %s is damaged, so its tokens are computed again.", path)
        except FileNotFoundError:  # evicted, or deleted by hand
            pass
        except OSError as error:
            self._warn(error)
        with contextlib.suppress(OSError):
            self._drop(name)
        return None

    def put(self, name: str, tokens: bytes, data: memoryview) -> None:
        head, draft = _MAGIC + bytes.fromhex(name) + tokens, self._folder / "draft"
        try:
            self._claim()
            if (bound := self._bound) < self._entry_size:
                return
            self._shrink_to(bound - self._entry_size)
            with open(draft, "wb", opener=_private) as file:
                file.writelines((head, data, _checksum(head, data)))
            draft.replace(self._folder / name)
            with self._guard:
                self.size += self._entry_size - self._entries.pop(name, 0)
                self._entries[name] = self._entry_size
        except OSError as error:
            self._back_off(error)
            if self._writing:
                with contextlib.suppress(OSError):
                    draft.unlink(missing_ok=True)

    def touch(self, names: Sequence[str]) -> None:
        with self._guard:
            here = list(filter(self._entries.__contains__, names))
            for name in here:
                self._entries.move_to_end(name)
        for moment, name in enumerate(here, time.time_ns()):  # the order outlives the process in these times
            with contextlib.suppress(OSError):
                os.utime(self._folder / name, ns=(moment, moment))

    def _claim(self) -> None:
        """Become the folder's writer, or raise."""
        if self._writing:
            return
        try:
            fcntl.flock(self._handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(errno.EBUSY, "another server is writing there") from None
        if (mode := os.fstat(self._handle).st_mode) & 0o077:
            os.fchmod(self._handle, mode & 0o700)
        self._writing = True
        self._scan()
        self._shrink_to(self._limit)

    def _back_off(self, error: OSError) -> None:
        """For a while, write nothing; or on a full disk, only in place of older entries."""
        self._warn(error)
        self._room = self.size if error.errno in (errno.ENOSPC, errno.EDQUOT) else 0
        self._retry_at = math.inf if self._handle < 0 else time.monotonic() + _RETRY_SECONDS

    def _scan(self) -> None:
        found = []
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):
                if _ENTRY.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    found.append((entry.stat().st_mtime_ns, entry.name, entry.stat().st_size))
        with self._guard:
            self._entries = OrderedDict((name, size) for _, name, size in sorted(found))
            self.size = sum(self._entries.values())

    def _shrink_to(self, size: int) -> None:
        while self.size > size:
            with self._guard:
                oldest = next(iter(self._entries), "")
            self._drop(oldest)

    def _drop(self, name: str) -> None:
        with self._guard:
            size = self._entries.pop(name, None)
            self.size -= size or 0
        if size is not None and self._writing:
            (self._folder / name).unlink(missing_ok=True)

    def _warn(self, error: OSError) -> None:
        if (cause := str(error.strerror)) not in self._said:
            self._said.add(cause)
            _log.warning("The cache cannot make full use of %s: %s. Requests go on.", self._folder, cause)
