"""Compiled modules on disk, one file each. Whatever goes wrong here costs only compiling again.

Processes share the folder without a lock, so one that is killed or stopped holds up no other.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
import warnings
from contextlib import suppress
from pathlib import Path

from ...ir.sizes import round_up
from . import folders

DEFAULT_MAX_BYTES = 2**30
# Files count in whole blocks, as they do on most disks.
BLOCK_BYTES = 4096
# Trimming goes below the bound, so that many stores pass before the next.
TRIMMED_SHARE = 0.8

_ENTRY = re.compile(r"[0-9a-f]{64}\.kernel")
_DIGEST_BYTES = hashlib.sha256().digest_size
# A link is not followed, and a FIFO is not waited for.
_WARY = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)

_warned_of: set[Path] = set()

folder = folders.of_cache


def max_bytes() -> int:
    chosen = os.environ.get("LAZYOPS_CACHE_MAX_BYTES", "").strip()
    if chosen and not chosen.isdecimal():
        raise ValueError(
            f"LAZYOPS_CACHE_MAX_BYTES must be a whole number of bytes, such as {DEFAULT_MAX_BYTES}, "
            f"or 0 to keep nothing on disk, not {chosen!r}"
        )
    return int(chosen or DEFAULT_MAX_BYTES)


def read(key: str) -> bytes | None:
    bound = max_bytes()
    with suppress(OSError):
        path = folders.private(folder(), creates=False) / f"{key}.kernel"
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | _WARY)) as entry:
            status = os.fstat(entry.fileno())  # of the open file, as its name may be another's by now
            if not (stat.S_ISREG(status.st_mode) and folders.is_ours_alone(status)) or status.st_size > bound:
                return None
            checksum, payload = entry.read(_DIGEST_BYTES), entry.read()
        if checksum == _checksum(key, payload):
            with suppress(OSError):
                os.utime(path)  # trimming goes by this time
            return payload
    return None


def write(key: str, payload: bytes) -> None:
    home, bound, size = folder(), max_bytes(), round_up(_DIGEST_BYTES + len(payload), BLOCK_BYTES)
    if size > bound:
        return
    try:
        folders.private(home)
        with folders.temporary(home) as drafts:
            draft = Path(drafts, "draft")
            draft.write_bytes(_checksum(key, payload) + payload)
            draft.chmod(0o600)
            draft.replace(home / f"{key}.kernel")
        # A large folder is slow to list, so the key picks one store in about each hundredth of the bound. It
        # trims early by ten such stretches, which are all but sure to hold another listing.
        stretch = bound / 100
        if int(key[:8], 16) / 16**8 * stretch < size:
            _trim(bound - 10 * max(stretch - size, 0), TRIMMED_SHARE * bound)
    except OSError as error:
        if home not in _warned_of:
            _warned_of.add(home)
            warnings.warn(
                f"lazyops cannot keep kernels in {home}, so each process compiles them again: "
                f"{error.strerror or error}. LAZYOPS_CACHE_DIR names another folder.",
                stacklevel=1,
            )


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def entries() -> dict[str, int]:
    """Their paths and bytes, from the one that was used longest ago. The folder may hold other files too."""
    found = []
    with suppress(OSError), os.scandir(folder()) as files:
        for file in files:
            with suppress(OSError):  # another process may be removing it
                status = file.stat(follow_symlinks=False)
                if (
                    _ENTRY.fullmatch(file.name)
                    and folders.is_ours(status)
                    and not stat.S_ISDIR(status.st_mode)
                ):
                    found.append((status.st_mtime_ns, file.path, round_up(status.st_size, BLOCK_BYTES)))
    return {path: size for _, path, size in sorted(found)}


def _trim(limit: float, goal: float) -> None:
    sizes = entries()
    total = sum(sizes.values())
    for path in list(sizes)[:-1] if total > limit else ():  # the newest stays
        Path(path).unlink(missing_ok=True)
        total -= sizes[path]
        if total <= goal:
            break


def clear() -> None:
    for path in entries():
        with suppress(OSError):
            os.unlink(path)


def obstacle() -> str | None:
    """Why nothing can be stored, found by trying."""
    try:
        with folders.temporary(folders.private(folder())) as drafts:
            Path(drafts, "draft").write_bytes(bytes(BLOCK_BYTES))
    except OSError as error:
        return error.strerror or str(error)
    return None
