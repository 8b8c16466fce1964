"""Whether another user could have changed a file, or could swap it. Code is loaded only where none can."""

from __future__ import annotations

import os
import stat
from pathlib import Path

_HAS_OWNERS = os.name == "posix"


def is_ours(status: os.stat_result) -> bool:
    return not _HAS_OWNERS or status.st_uid == os.geteuid()


def is_ours_alone(status: os.stat_result) -> bool:
    return not _HAS_OWNERS or (is_ours(status) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def guards_its_contents(folder: Path) -> bool:
    """Whether only we and the administrator can rename or remove what we put there."""
    if not _HAS_OWNERS:
        return True
    status = folder.stat()
    # In a user namespace the administrator is not user 0, but still owns the root.
    if status.st_uid not in (os.geteuid(), 0, os.stat("/").st_uid):
        return False
    if status.st_mode & stat.S_ISVTX:  # as on /tmp
        return True
    if status.st_mode & stat.S_IWOTH:
        return False
    return not status.st_mode & stat.S_IWGRP or _is_our_own_group(status.st_gid)


def _is_our_own_group(number: int) -> bool:
    """Many systems give each user a group of the same name, and then let it write to every new folder."""
    import grp
    import pwd

    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(number)
    except KeyError:
        return False
    return number == user.pw_gid and {group.gr_name, *group.gr_mem} == {user.pw_name}
