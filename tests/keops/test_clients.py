import importlib.util
import os
import subprocess
import sys
from types import ModuleType

import pytest

import lazyops.keops
from tests.keops.clients import CHECKS
from tests.processes import ROOT


@pytest.mark.parametrize(
    ("backend", "device"), [("torch", "cpu"), pytest.param("triton", "cuda", marks=pytest.mark.gpu)]
)
def test_unmodified_libraries_match_their_dense_paths(backend, device):
    if not all(map(importlib.util.find_spec, ("geomloss", "gpytorch"))):
        pytest.skip("needs GeomLoss and GPyTorch")
    command, variables = [sys.executable, "-m", "tests.keops.clients", device], {"LAZYOPS_BACKEND": backend}
    done = subprocess.run(
        command, env=os.environ | variables, cwd=ROOT, capture_output=True, text=True, timeout=600
    )
    assert done.stdout.count("passed") == len(CHECKS), done.stderr


@pytest.mark.parametrize("name", ["pykeops", "keopscore"])
def test_install_refuses_to_replace_the_real_package(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, ModuleType(name))
    with pytest.raises(RuntimeError, match=f"the real {name} is already imported.* before importing"):
        lazyops.keops.install()
    assert "pykeops.torch" not in sys.modules


def test_the_build_folder_is_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("LAZYOPS_CACHE_DIR", "restored afterwards")
    lazyops.keops.set_build_folder(tmp_path)
    assert lazyops.keops.get_build_folder() == str(tmp_path / "kernels")
