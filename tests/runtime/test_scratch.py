"""C is built and loaded although the temporary folder is of no use."""

import ctypes
import os
import shutil
import tempfile

import pytest
import torch

import lazyops
from lazyops._codegen.runtime.cache import folders
from lazyops._codegen.runtime.cpu import c_compiler


@pytest.fixture(autouse=True)
def usual(tmp_path, monkeypatch, empty_cache):
    (folder := tmp_path / "usual").mkdir(mode=0o700)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(folders, "SPARE_PLACES", (str(tmp_path / "spare"),))
    return folder


def built(number):
    return c_compiler.find().build(f"int answer(void) {{ return {number}; }}")


def refuse_to_load_under(folder, monkeypatch):
    load = ctypes.CDLL

    def noexec(path):
        if path.startswith(str(folder)):
            raise OSError(f"{path}: failed to map segment from shared object")
        return load(path)

    monkeypatch.setattr(ctypes, "CDLL", noexec)


def test_a_folder_that_cannot_be_written(usual, empty_cache):
    usual.rmdir()
    assert lazyops.LazyTensor(torch.ones(50)).sum() == 50
    assert not list(empty_cache.rglob("*scratch*"))


def test_a_folder_that_fills_up_under_the_compiler(usual, monkeypatch, tmp_path):
    wrapper = tmp_path / "cc"
    wrapper.write_text(
        f'#!/bin/sh\ncase "$TMPDIR" in "{usual}"*) echo No space left on device >&2; exit 1;; esac\n'
        f'exec {shutil.which("cc")} "$@"\n'
    )
    wrapper.chmod(0o700)
    monkeypatch.setenv("CC", str(wrapper))
    monkeypatch.setenv("TMPDIR", str(usual))
    assert c_compiler.Library(built(7)).symbols.answer() == 7
    assert not list(usual.iterdir())


def test_a_folder_that_forbids_running(usual, monkeypatch):
    refuse_to_load_under(usual, monkeypatch)
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert c_compiler.Library(built(7)).symbols.answer() == 7


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")
def test_libraries_that_are_loaded_from_memory_stay_apart_and_hold_no_descriptor(monkeypatch, tmp_path):
    refuse_to_load_under(tmp_path, monkeypatch)
    codes, descriptors = [built(0), built(1)], len(os.listdir("/proc/self/fd"))
    libraries = [c_compiler.Library(codes[k % 3 % 2]) for k in range(20)]
    assert [each.symbols.answer() for each in libraries] == [k % 3 % 2 for k in range(20)]
    assert len(os.listdir("/proc/self/fd")) <= descriptors


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_folder_that_others_can_write_to_is_passed_over(usual, monkeypatch, empty_cache, is_nested):
    if is_nested:
        monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp())
    usual.chmod(0o777)
    assert empty_cache in folders.in_scratch(lambda folder: folder).parents
    usual.chmod(0o1777)
    assert usual in folders.in_scratch(lambda folder: folder).parents


def test_with_no_folder_at_all_the_error_says_why_and_a_later_call_works(usual, empty_cache, tmp_path):
    usual.chmod(0o777)
    empty_cache.write_text("a file is in the way")
    x = lazyops.LazyTensor(torch.ones(50))
    with pytest.raises(RuntimeError, match=r"another user can write to .*usual.*No such file.*spare"):
        x.sum()
    (tmp_path / "spare").mkdir(mode=0o700)
    with pytest.warns(UserWarning, match="cannot keep kernels"):
        assert x.sum() == 50


def test_what_a_killed_compile_left_goes_once_it_is_old(usual):
    old, young, other = (
        usual / name for name in ("lazyops-scratch-aaaaaaaa", "lazyops-scratch-bbbbbbbb", "a")
    )
    for folder in (old, young, other):
        folder.mkdir()
        (folder / "kernels.so").touch()
    for folder in (old, other):
        os.utime(folder, (0, 0))
    folders.in_scratch(str)
    assert set(usual.iterdir()) == {young, other}
