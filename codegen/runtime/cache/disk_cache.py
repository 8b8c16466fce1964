"""Compiled modules on disk, one file each. Whatever goes wrong here costs only compiling again.

Processes share the folder without a lock, so one that is killed or stopped holds up no other.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
import struct
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ...ir.sizes import ceil_div
from . import permissions

DEFAULT_MAX_BYTES = 2**30
# Files count in whole blocks, as they do on most disks.
BLOCK_BYTES = 4096
# Trimming goes below the bound, so that many stores pass before the next walk of the folder.
TRIMMED_SHARE = 0.8
# A walk also mends the tally after a crash, and removes the drafts of killed processes.
WALK_EVERY_SECONDS = 24 * 3600
ABANDONED_AFTER_SECONDS = 3600

# The time of the last walk, and then one byte for each block in use. Appending needs no lock.
_TALLY = "lazyops.tally"
_WALKED_AT = struct.Struct("<d")
_ENTRY = re.compile(r"[0-9a-f]{64}\.kernel")
_DRAFT = re.compile(r"tmp\w{8}\.kernel\.draft")
_DIGEST_BYTES = hashlib.sha256().digest_size
# A link is not followed, and a FIFO is not waited for.
_WARY = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)

_warned_of: set[Path] = set()


def folder() -> Path:
    if chosen := os.environ.get("LAZYOPS_CACHE_DIR"):
        return Path(os.path.expanduser(chosen), "kernels")
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "lazyops", "kernels")


def max_bytes() -> int:
    chosen = os.environ.get("LAZYOPS_CACHE_MAX_BYTES", "").strip()
    if chosen and not chosen.isdecimal():
        raise ValueError(
            f"LAZYOPS_CACHE_MAX_BYTES must be a whole number of bytes, such as {DEFAULT_MAX_BYTES}, "
            f"or 0 to keep nothing on disk, not {chosen!r}"
        )
    return int(chosen or DEFAULT_MAX_BYTES)


def read(key: str) -> bytes | None:
    path, bound = folder() / f"{key}.kernel", max_bytes()
    with suppress(OSError):
        _require_private(path.parent)
        with _opened(path) as entry:
            if os.fstat(entry.fileno()).st_size > bound:
                return None
            checksum, payload = entry.read(_DIGEST_BYTES), entry.read()
        if checksum == _checksum(key, payload):
            with suppress(OSError):
                os.utime(path)  # trimming goes by this time
            return payload
    return None


def write(key: str, payload: bytes) -> None:
    home, bound = folder(), max_bytes()
    if not bound:
        return
    blocks = ceil_div(_DIGEST_BYTES + len(payload), BLOCK_BYTES)
    try:
        make(home)
        if fits := blocks * BLOCK_BYTES <= bound:
            _publish(home / f"{key}.kernel", _checksum(key, payload) + payload)
        tallied = _tally(home, blocks if fits else 0)
        if tallied is None or tallied > bound:
            _walk(home, bound)
    except OSError as error:
        if home not in _warned_of:
            _warned_of.add(home)
            warnings.warn(
                f"lazyops cannot keep kernels in {home}, so each process compiles them again: "
                f"{error.strerror or error}. LAZYOPS_CACHE_DIR names another folder.",
                stacklevel=1,
            )


def clear() -> None:
    for path, _ in _our_files(folder()):
        with suppress(OSError):
            path.unlink()


def entry_sizes() -> list[int]:
    return [_bytes_of(status) for path, status in _our_files(folder()) if _ENTRY.fullmatch(path.name)]


def obstacle() -> str | None:
    """Why nothing can be stored, found by trying."""
    try:
        make(folder())
        with _draft(folder(), bytes(BLOCK_BYTES)):
            return None
    except OSError as error:
        return error.strerror or str(error)


def make(home: Path) -> None:
    if str(home).startswith("~"):
        raise OSError("the home folder is unknown")
    # Whatever the umask, or the folders would fail their own check.
    home.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    _require_guarding(home.parent)
    home.mkdir(mode=0o700, exist_ok=True)
    _require_private(home)


def _require_guarding(parent: Path) -> None:
    if not permissions.guards_its_contents(parent):
        raise PermissionError(f"another user can write to {parent}")


def _require_private(home: Path) -> None:
    """Folders further up may be shared: a file that is swapped in through them has another owner."""
    _require_guarding(home.parent)
    if not (permissions.is_ours(home.lstat()) and permissions.is_ours_alone(home.stat())):
        raise PermissionError(f"another user can write to {home}")


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


@contextmanager
def _opened(path: Path, mode: str = "rb") -> Iterator[IO[bytes]]:
    """An existing plain file that only we can have written. The open file is checked, not its name."""
    with open(path, mode, opener=lambda name, flags: os.open(name, flags & ~os.O_CREAT | _WARY)) as file:
        status = os.fstat(file.fileno())
        if not (stat.S_ISREG(status.st_mode) and permissions.is_ours_alone(status)):
            raise PermissionError(f"{path} is not a private file")
        yield file


@contextmanager
def _draft(home: Path, content: bytes) -> Iterator[str]:
    descriptor, draft = tempfile.mkstemp(prefix="tmp", suffix=".kernel.draft", dir=home)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        yield draft
    finally:
        with suppress(OSError):
            os.unlink(draft)


def _publish(path: Path, content: bytes) -> None:
    # The draft is gone if another process has just cleared the cache.
    with _draft(path.parent, content) as draft, suppress(FileNotFoundError):
        os.replace(draft, path)


def _tally(home: Path, blocks: int) -> int | None:
    """Adds blocks that are in place already, and returns the bytes in use, unless a walk is due."""
    with suppress(OSError, struct.error), _opened(home / _TALLY, "a+b") as tally:
        tally.write(bytes(blocks))
        tally.seek(0)
        (walked_at,) = _WALKED_AT.unpack(tally.read(_WALKED_AT.size))
        if abs(time.time() - walked_at) < WALK_EVERY_SECONDS:
            return (os.fstat(tally.fileno()).st_size - _WALKED_AT.size) * BLOCK_BYTES
    return None


def _walk(home: Path, bound: int) -> None:
    """Removes abandoned drafts and, beyond the bound, the entries that were used longest ago."""
    # The tally starts again first, so that what others store meanwhile counts twice rather than never.
    now, entries = time.time(), []
    _publish(home / _TALLY, _WALKED_AT.pack(now))
    for path, status in _our_files(home):
        if _ENTRY.fullmatch(path.name):
            entries.append((status.st_mtime_ns, path, _bytes_of(status)))
        elif _DRAFT.fullmatch(path.name) and now - status.st_mtime > ABANDONED_AFTER_SECONDS:
            path.unlink(missing_ok=True)
    total = sum(size for _, _, size in entries)
    try:
        # The newest stays if it fits at all.
        for _, path, size in sorted(entries) if total > bound else ():
            if total <= TRIMMED_SHARE * bound or total == size <= bound:
                break
            path.unlink(missing_ok=True)
            total -= size
    finally:
        _tally(home, total // BLOCK_BYTES)


def _our_files(home: Path) -> list[tuple[Path, os.stat_result]]:
    """The folder may hold its user's files too, and others may be removing ours."""
    found = []
    with suppress(OSError):
        for name in os.listdir(home):
            if name == _TALLY or _ENTRY.fullmatch(name) or _DRAFT.fullmatch(name):
                with suppress(OSError):
                    status = (home / name).lstat()
                    if permissions.is_ours(status) and not stat.S_ISDIR(status.st_mode):
                        found.append((home / name, status))
    return found


def _bytes_of(status: os.stat_result) -> int:
    return ceil_div(status.st_size, BLOCK_BYTES) * BLOCK_BYTES
