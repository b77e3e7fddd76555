"""The disk level: a file for each page, in the format that docs/cache.md gives.

The server that holds the folder's lock writes and evicts. Any other only reads, and takes over when the
lock is released. A disk error is logged, and is at worst a cache miss.
"""

import contextlib
import errno
import fcntl
import logging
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
_NAME_BYTES, _CHECKSUM_BYTES = 32, 16
_RETRY_SECONDS = 5  # after a write has failed
_MTIME_RESOLUTION_SECONDS = 2  # on the coarsest file systems
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}")

_log = logging.getLogger(__name__)


def entry_size(page_bytes: int, page_size: int) -> int:
    """The size of a file: its header, the KV and the checksum."""
    return len(_MAGIC) + _NAME_BYTES + 4 * page_size + page_bytes + _CHECKSUM_BYTES


def _header(name: str, tokens: bytes) -> bytes:
    return _MAGIC + bytes.fromhex(name) + tokens


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _checksum(header: bytes, data: memoryview) -> bytes:
    state = xxhash.xxh3_128(header)
    state.update(data)
    return state.digest()


class DiskLevel:
    name = "disk"

    def __init__(self, folder: Path, limit: int, entry_size: int) -> None:
        self._folder, self._limit, self._entry_size = folder / f"v{VERSION}", limit, entry_size
        self.size = 0
        self._back_off_limit, self._retry_at = limit, 0.0  # after a failed write, the limit until that time
        self._entries: OrderedDict[str, int] = OrderedDict()  # their sizes, least recently used first
        self._entries_lock = threading.Lock()
        self._folder_fd = -1  # until the folder is open
        self._folder_stat: os.stat_result | None = None  # of the open folder
        self._listed_mtime = 0.0  # the folder's, when `refresh` last listed it
        self._is_writer = False
        self._warned: set[str] = set()  # each cause is logged once
        try:
            self._open_folder()
            self._take_writer_lock()
        except OSError as error:
            self._back_off(error)

    @property
    def capacity(self) -> int:
        return self._current_limit // self._entry_size

    @property
    def _current_limit(self) -> int:
        return self._back_off_limit if time.monotonic() < self._retry_at else self._limit

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def get(self, name: str, tokens: bytes, page_bytes: int | None = None) -> memoryview | None:
        """`page_bytes` is for an entry of another layout."""
        if not self._folder_is_in_place():
            return None
        header, path = _header(name, tokens), self._folder / name
        expected = len(header) + page_bytes + _CHECKSUM_BYTES if page_bytes else self._entry_size
        buffer = memoryview(bytearray(expected + 1))  # the extra byte reveals a file that is too long
        try:
            with path.open("rb", buffering=0) as file:
                size = file.readinto(buffer)
            entry = buffer[:expected]
            data, checksum = entry[len(header) : -_CHECKSUM_BYTES], entry[-_CHECKSUM_BYTES:]
            if size == len(entry) and entry[: len(header)] == header and checksum == _checksum(header, data):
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
        header, temporary = _header(name, tokens), self._folder / "draft"
        try:
            self._open_folder()
            self._take_writer_lock()
            if (limit := self._current_limit) < self._entry_size:
                return
            self._shrink_to(limit - self._entry_size)
            with open(temporary, "wb", opener=_open_private) as file:
                file.writelines((header, data, _checksum(header, data)))
            temporary.replace(self._folder / name)
            with self._entries_lock:
                self.size += self._entry_size - self._entries.pop(name, 0)
                self._entries[name] = self._entry_size
        except OSError as error:
            self._back_off(error)
            if self._is_writer:
                with contextlib.suppress(OSError):
                    temporary.unlink(missing_ok=True)

    def touch(self, names: Sequence[str]) -> None:
        with self._entries_lock:
            present = list(filter(self._entries.__contains__, names))
            for name in present:
                self._entries.move_to_end(name)
        # The files' modification times carry the LRU order across restarts.
        for timestamp, name in enumerate(present, time.time_ns()):
            try:
                os.utime(self._folder / name, ns=(timestamp, timestamp))
            except FileNotFoundError:
                self._forget(name)
            except OSError:  # a read-only folder is still read
                pass

    def refresh(self) -> None:
        try:
            self._open_folder()
            if (mtime := self._folder.stat().st_mtime) != self._listed_mtime:
                # Until the timestamp has moved on, a further change would leave it the same.
                if time.time() - mtime > _MTIME_RESOLUTION_SECONDS:
                    self._listed_mtime = mtime
                with self._entries_lock:
                    known = set(self._entries)
                for name in known.difference(entry.name for entry in os.scandir(self._folder)):
                    self._forget(name)
        except OSError as error:
            self._back_off(error)

    def _folder_is_in_place(self) -> bool:
        """Whether the path still leads to the folder that was opened, and whose owner was checked."""
        opened = self._folder_stat
        try:
            return opened is not None and os.path.samestat(opened, self._folder.stat())
        except OSError:
            return False

    def _open_folder(self) -> None:
        """Make and open the folder, or raise. It is done again if the folder is deleted or replaced."""
        if self._folder_is_in_place():
            return
        if self._folder_stat:
            _log.warning("The cache's folder %s was deleted or replaced, so it starts anew.", self._folder)
            self._folder_stat, self._is_writer = None, False
            os.close(self._folder_fd)
            with self._entries_lock:
                self._entries, self.size = OrderedDict(), 0
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        if (opened := os.fstat(descriptor)).st_uid != os.geteuid():  # that user could plant false entries
            os.close(descriptor)
            raise PermissionError(errno.EPERM, "it belongs to another user")
        self._folder_fd, self._folder_stat = descriptor, opened
        self._scan()

    def _take_writer_lock(self) -> None:
        """Become the folder's writer, or raise."""
        if self._is_writer:
            return
        try:
            fcntl.flock(self._folder_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(errno.EBUSY, "another server is writing there") from None
        if (mode := os.fstat(self._folder_fd).st_mode) & 0o077:
            os.fchmod(self._folder_fd, mode & 0o700)
        self._is_writer = True
        self._scan()
        self._shrink_to(self._limit)

    def _back_off(self, error: OSError) -> None:
        """Stop writing for a while. If the disk is full, go on writing in place of older entries."""
        self._warn(error)
        self._back_off_limit = self.size if error.errno in (errno.ENOSPC, errno.EDQUOT) else 0
        self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _scan(self) -> None:
        found = []
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):
                if _ENTRY_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    found.append((entry.stat().st_mtime_ns, entry.name, entry.stat().st_size))
        with self._entries_lock:
            self._entries = OrderedDict((name, size) for _, name, size in sorted(found))
            self.size = sum(self._entries.values())

    def _shrink_to(self, size: int) -> None:
        while self.size > size:
            with self._entries_lock:
                oldest = next(iter(self._entries), "")
            self._drop(oldest)

    def _forget(self, name: str) -> bool:
        """Take an entry out of the index, and return whether it was there."""
        with self._entries_lock:
            size = self._entries.pop(name, None)
            self.size -= size or 0
        return size is not None

    def _drop(self, name: str) -> None:
        if self._forget(name) and self._is_writer:
            (self._folder / name).unlink(missing_ok=True)

    def _warn(self, error: OSError) -> None:
        if (cause := str(error.strerror)) not in self._warned:
            self._warned.add(cause)
            _log.warning("The cache cannot make full use of %s: %s. Requests go on.", self._folder, cause)
