"""Private folders for the C compiler and the loader. The usual place may be full, read-only or noexec."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from . import disk_cache, permissions

# The second is in memory, and so has room when the disk has none.
SPARE_PLACES = ("/var/tmp", "/dev/shm")
# No compile takes this long.
ABANDONED_AFTER_SECONDS = 24 * 3600
_PREFIX = "lazyops-scratch-"

Result = TypeVar("Result")

_swept: set[Path] = set()


def run(job: Callable[[Path], Result]) -> Result:
    """Gives the job an empty folder, in one place after another for as long as it raises an OSError."""
    places: dict[str, str] = {}
    for place in _places():
        try:
            return _run_in(place, job)
        except OSError as error:
            places.setdefault(error.strerror or str(error), str(place))
    raise OSError("; ".join(f"{problem} (in {place})" for problem, place in places.items()))


def _places() -> list[Path]:
    usual = []
    with suppress(OSError):  # if Python finds none that it can write to
        usual.append(tempfile.gettempdir())
    return list(dict.fromkeys([*map(Path, usual), disk_cache.folder(), *map(Path, SPARE_PLACES)]))


def _run_in(place: Path, job: Callable[[Path], Result]) -> Result:
    if place == disk_cache.folder():
        disk_cache.make(place)
    # The compiler and the loader go by names, so no folder on the way may be open to a swap.
    place = Path(os.path.realpath(place))
    for folder in (place, *place.parents):
        if not permissions.guards_its_contents(folder):
            raise PermissionError(f"another user can write to {folder}")
    _sweep_once(place)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=place, ignore_cleanup_errors=True) as name:
        return job(Path(name))


def _sweep_once(place: Path) -> None:
    """Removes what killed processes have left."""
    if place in _swept:
        return
    _swept.add(place)
    for folder in place.glob(_PREFIX + "?" * 8):
        with suppress(OSError):
            status = folder.lstat()
            if permissions.is_ours(status) and time.time() - status.st_mtime > ABANDONED_AFTER_SECONDS:
                shutil.rmtree(folder)
