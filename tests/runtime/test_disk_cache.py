"""The cache's folder, with plain bytes for modules."""

import errno
import hashlib
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import lazyops
from lazyops._codegen.runtime.cache import disk_cache, folders
from lazyops._codegen.runtime.cache.kernels import KernelCache
from tests.processes import run_python

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sets owners and modes")

BLOCK = 4096


@pytest.fixture(autouse=True)
def folder(empty_cache):
    return empty_cache / "kernels"


def compiles(name, size=100):
    """Whether a new process would have to."""
    fresh, content = KernelCache(), str(name).encode().ljust(size)
    assert fresh.get(str(name), lambda: content, bytes) == content
    return bool(fresh.compiles)


def entries(folder):
    return set(folder.glob("*.kernel"))


def used_bytes(folder):
    return sum(path.stat().st_size + -path.stat().st_size % BLOCK for path in entries(folder))


def age(paths, seconds):
    for path in paths:
        then = path.stat().st_mtime - seconds
        os.utime(path, (then, then))


def only_warning(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    (warning,) = caught
    return str(warning.message)


def test_the_bound_holds_after_every_store(folder, monkeypatch):
    monkeypatch.setenv("LAZYOPS_CACHE_MAX_BYTES", "100000")
    for k in range(100):
        assert compiles(k, size=k * 397 % 15_000)
        assert used_bytes(folder) <= 100_000
    assert used_bytes(folder) > 60_000


def test_the_entries_that_were_used_longest_ago_go_first(folder, monkeypatch):
    monkeypatch.setenv("LAZYOPS_CACHE_MAX_BYTES", str(10 * BLOCK))
    for k in [*range(10), 0, 2, 10]:
        age(entries(folder), 10)
        compiles(k)
    assert len(entries(folder)) == 8
    assert not any(compiles(k) for k in (0, 2, 5, 6, 7, 8, 9, 10))


def test_a_module_beyond_the_bound_displaces_nothing_and_one_just_within_it_stays(monkeypatch):
    monkeypatch.setenv("LAZYOPS_CACHE_MAX_BYTES", str(10 * BLOCK))
    assert compiles("small") and compiles("huge", 10 * BLOCK) and compiles("huge", 10 * BLOCK)
    assert not compiles("small")
    age(entries(disk_cache.folder()), 10)
    assert compiles("large", 9 * BLOCK) and not compiles("large", 9 * BLOCK)


def test_a_lowered_bound_holds_from_the_next_store(folder, monkeypatch):
    assert all(compiles(k) for k in range(20))
    monkeypatch.setenv("LAZYOPS_CACHE_MAX_BYTES", str(5 * BLOCK))
    assert compiles(20) and len(entries(folder)) == 4


def test_a_bound_of_zero_leaves_the_disk_alone(folder, monkeypatch):
    compiles("old")
    monkeypatch.setenv("LAZYOPS_CACHE_MAX_BYTES", "0")
    assert compiles("old") and compiles("new") and len(entries(folder)) == 1


@pytest.mark.parametrize("value", ["1GB", "-1", "1e9", "0.5", "²"])
def test_a_bad_bound_is_named_and_the_next_call_works(monkeypatch, any_backend, value):
    x = lazyops.LazyTensor(torch.ones(5))
    monkeypatch.setenv("LAZYOPS_CACHE_MAX_BYTES", value)
    with pytest.raises(ValueError, match=f"LAZYOPS_CACHE_MAX_BYTES must be a whole number.*'{value}'"):
        x.sum()
    monkeypatch.delenv("LAZYOPS_CACHE_MAX_BYTES")
    assert x.sum() == 5


def replace_with_link(path):
    path.symlink_to(path.rename(path.parent.parent / "elsewhere"))


def replace_with_fifo(path):
    path.unlink()
    os.mkfifo(path, 0o600)


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "overwritten": lambda path: path.write_bytes(b"\xff" * 9),
    "removed": lambda path: path.unlink(),
    "link": replace_with_link,
    "fifo": replace_with_fifo,
    "open to the group": lambda path: path.chmod(0o620),
    "open to all": lambda path: path.chmod(0o602),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("damage", DAMAGE)
def test_an_entry_that_cannot_be_trusted_is_replaced(folder, damage):
    compiles("a")
    DAMAGE[damage](*entries(folder))
    assert compiles("a") and not compiles("a")


def test_an_entry_under_the_name_of_another_is_a_miss(folder):
    compiles("a")
    (first,) = entries(folder)
    compiles("b")
    (second,) = entries(folder) - {first}
    first.replace(second)
    assert compiles("b")


def test_an_intact_entry_that_does_not_load_is_built_again():
    KernelCache().get("a", lambda: b"no number", bytes)
    assert KernelCache().get("a", lambda: b"7", int) == 7
    assert KernelCache().get("a", pytest.fail, int) == 7


def test_what_another_process_has_stored_counts(folder, monkeypatch):
    monkeypatch.setenv("LAZYOPS_CACHE_MAX_BYTES", str(5 * BLOCK))
    compiles("a")
    run_python("""
        from lazyops._codegen.runtime import disk_cache
        for k in range(4):
            disk_cache.write(f"{k:064x}", b"")
    """)
    assert len(entries(folder)) == 5 and compiles("b") and len(entries(folder)) == 4


@pytest.mark.filterwarnings("error")
def test_stores_reads_trims_and_clears_may_overlap(folder, monkeypatch):
    """These functions take no lock, so threads race as processes do."""
    monkeypatch.setenv("LAZYOPS_CACHE_MAX_BYTES", str(20 * BLOCK))

    def work(worker):
        for step in range(60):
            key = f"{(7 * worker + step) % 50:064x}"
            assert disk_cache.read(key) in (None, key.encode())
            disk_cache.write(key, key.encode())
            if (worker, step) == (0, 10):
                disk_cache.clear()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert compiles("last") and 0 < len(entries(folder)) <= 20
    assert not list(folder.glob("*scratch*"))


@pytest.mark.parametrize(("level", "mode"), [(0, 0o777), (0, 0o1777), (0, 0o770), (1, 0o777), (1, 0o770)])
def test_a_folder_that_others_can_write_to_is_not_used(folder, monkeypatch, level, mode):
    monkeypatch.setattr(folders, "_is_our_own_group", lambda number: False)
    compiles("a")
    exposed = [folder, folder.parent][level]
    exposed.chmod(mode)
    found = []
    message = only_warning(lambda: found.extend([compiles("a"), compiles("b")]))
    assert found == [True, True] and len(entries(folder)) == 1
    assert f"another user can write to {exposed}." in message


def test_the_folder_of_another_user_is_neither_used_nor_cleared(folder, monkeypatch):
    compiles("a")
    someone_else = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: someone_else)
    with pytest.warns(UserWarning, match="another user can write to"):
        assert compiles("a")
    lazyops.cache_clear()
    assert len(entries(folder)) == 1


@pytest.mark.parametrize(
    ("name", "members", "is_used"), [("me", [], True), ("me", ["you"], False), ("lab", [], False)]
)
@pytest.mark.filterwarnings("ignore:lazyops cannot keep")
def test_only_a_personal_group_may_write_to_the_outer_folder(folder, monkeypatch, name, members, is_used):
    import grp
    import pwd

    compiles("a")
    folder.parent.chmod(0o775)
    group = folder.parent.stat().st_gid
    monkeypatch.setattr(pwd, "getpwuid", lambda user: pwd.struct_passwd(("me", "", user, group, "", "", "")))
    monkeypatch.setattr(grp, "getgrgid", lambda number: grp.struct_group((name, "", number, members)))
    assert compiles("a") != is_used


@pytest.mark.filterwarnings("error")
def test_any_umask_a_sticky_outer_folder_and_a_link_of_our_own_are_fine(folder, tmp_path):
    before = os.umask(0)
    try:
        assert compiles("a") and not compiles("a")
    finally:
        os.umask(before)
    folder.parent.chmod(0o1777)
    folder.symlink_to(folder.rename(tmp_path / "moved"))
    assert not compiles("a")


@pytest.mark.parametrize(
    ("call", "code"),
    [
        ("tempfile.mkdtemp", errno.EROFS),
        ("tempfile.mkdtemp", errno.EDQUOT),
        ("pathlib.Path.replace", errno.ENOSPC),
    ],
)
def test_a_folder_that_takes_no_more_is_still_read_and_warns_once(folder, monkeypatch, call, code):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    compiles("a")
    before, found = set(folder.iterdir()), []
    monkeypatch.setattr(call, refuse)
    message = only_warning(lambda: found.extend(map(compiles, "abcb")))
    assert found == [False, True, True, True] and set(folder.iterdir()) == before
    assert str(folder) in message and os.strerror(code) in message


def test_an_unknown_home_makes_no_folder_called_tilde(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAZYOPS_CACHE_DIR", "~no-such-user/cache")
    assert "home folder is unknown" in only_warning(lambda: compiles("a"))
    assert not list(tmp_path.iterdir())


def test_clearing_and_trimming_leave_the_users_files(folder, monkeypatch, tmp_path):
    monkeypatch.setenv("LAZYOPS_CACHE_MAX_BYTES", str(2 * BLOCK))
    compiles("a")
    theirs = {folder / name for name in ("blur.kernel", "blur.kernel.draft", "a.kernels.py", "notes")}
    for path in [*theirs, tmp_path / "linked"]:
        path.write_text("mine")
    age(theirs, 10**6)
    (folder / f"{0:064x}.kernel").symlink_to(tmp_path / "linked")
    (inner := folder / f"{1:064x}.kernel").mkdir()
    assert all(compiles(k) for k in range(5))
    lazyops.cache_clear()
    assert set(folder.iterdir()) == theirs | {inner} and (tmp_path / "linked").read_text() == "mine"


def test_a_large_bound_holds_though_few_stores_list_the_folder(monkeypatch):
    monkeypatch.setenv("LAZYOPS_CACHE_MAX_BYTES", str(1000 * BLOCK))
    monkeypatch.setattr(disk_cache, "entries", listings := mock.Mock(wraps=disk_cache.entries))
    for number in range(2500):
        disk_cache.write(hashlib.sha256(b"%d" % number).hexdigest(), b"kernel")
        assert len(os.listdir(disk_cache.folder())) <= 1000
    assert len(os.listdir(disk_cache.folder())) > 750 and listings.call_count < 350
