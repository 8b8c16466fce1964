"""Folders in which no other user can change or swap a file. Code is loaded from no others."""

from __future__ import annotations

import functools
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

# The second is in memory, and so has room when the disk has none.
SPARE_PLACES = ("/var/tmp", "/dev/shm")
# No compile takes this long.
ABANDONED_AFTER_SECONDS = 24 * 3600
_PREFIX = "lazyops-scratch-"
_HAS_OWNERS = os.name == "posix"

Result = TypeVar("Result")


def is_ours(status: os.stat_result) -> bool:
    return not _HAS_OWNERS or status.st_uid == os.geteuid()


def is_ours_alone(status: os.stat_result) -> bool:
    return not _HAS_OWNERS or (is_ours(status) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _require_guarded(folder: Path) -> None:
    """Only we and the administrator may be able to rename or remove what we put there."""
    if not _HAS_OWNERS:
        return
    status = folder.stat()
    # In a user namespace the administrator is not user 0, but still owns the root.
    is_trusted = status.st_uid in (os.geteuid(), 0, os.stat("/").st_uid)
    is_shared = status.st_mode & stat.S_IWOTH or (
        status.st_mode & stat.S_IWGRP and not _is_our_own_group(status.st_gid)
    )
    if not is_trusted or (is_shared and not status.st_mode & stat.S_ISVTX):  # /tmp is shared, but sticky
        raise PermissionError(f"another user can write to {folder}")


def _is_our_own_group(number: int) -> bool:
    """Many systems give each user a group of the same name, and then let it write to every new folder."""
    import grp
    import pwd

    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(number)
    except KeyError:
        return False
    return number == user.pw_gid and {group.gr_name, *group.gr_mem} == {user.pw_name}


def of_cache() -> Path:
    if chosen := os.environ.get("LAZYOPS_CACHE_DIR"):
        return Path(os.path.expanduser(chosen), "kernels")
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "lazyops", "kernels")


def private(folder: Path, creates: bool = True) -> Path:
    """Folders above its parent may be shared: a file that is swapped in through them has another owner."""
    if str(folder).startswith("~"):
        raise OSError("the home folder is unknown")
    if creates:  # with a mode, or under some umasks they would fail their own check
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    _require_guarded(folder.parent)
    if creates:
        folder.mkdir(mode=0o700, exist_ok=True)
    if not (is_ours(folder.lstat()) and is_ours_alone(folder.stat())):
        raise PermissionError(f"another user can write to {folder}")
    return folder


def temporary(place: Path) -> tempfile.TemporaryDirectory[str]:
    _sweep_once(place)
    return tempfile.TemporaryDirectory(prefix=_PREFIX, dir=place, ignore_cleanup_errors=True)


@functools.cache
def _sweep_once(place: Path) -> None:
    """Removes what killed processes have left."""
    for folder in place.glob(_PREFIX + "?" * 8):
        with suppress(OSError):
            if is_ours(status := folder.lstat()) and time.time() - status.st_mtime > ABANDONED_AFTER_SECONDS:
                shutil.rmtree(folder)


def in_scratch(job: Callable[[Path], Result]) -> Result:
    """Gives the job an empty folder, in one place after another for as long as it raises an OSError.

    The usual place may be full, read-only or noexec.
    """
    problems: dict[str, str] = {}
    for find in (tempfile.gettempdir, lambda: private(of_cache()), *SPARE_PLACES):
        place = None
        try:
            place = Path(find() if callable(find) else find).resolve()
            # The compiler and the loader go by names, so no folder on the way may be open to a swap.
            for folder in (place, *place.parents):
                _require_guarded(folder)
            with temporary(place) as name:
                return job(Path(name))
        except OSError as error:
            problems.setdefault(error.strerror or str(error), f" (in {place})" if place else "")
    raise OSError("; ".join(problem + place for problem, place in problems.items()))
