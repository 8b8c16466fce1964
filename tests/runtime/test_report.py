"""`python -m lazyops`."""

import os
import platform
import re
import subprocess
import sys

import numpy as np
import pytest
import sympy
import torch

import lazyops
from lazyops import __main__ as command
from lazyops._codegen.runtime import plan
from lazyops._codegen.runtime.cuda import triton_toolchain
from lazyops._evaluation import plans
from tests.processes import ROOT


def lines_of(output):
    """By label. Of the devices' lines, those of the CPU."""
    return dict(reversed(re.findall(r"^  (\w+(?: \w+)?)  +(.*)", output, re.MULTILINE)))


@pytest.fixture
def report(capsys, empty_cache, monkeypatch):
    monkeypatch.setattr(plans, "_settings", {})

    def run():
        status, output = command._report(), capsys.readouterr().out
        return status, lines_of(output), output

    return run


def test_a_sound_setup(report, empty_cache, monkeypatch):
    monkeypatch.setenv("LAZYOPS_CACHE_MAX_BYTES", str(3 * 2**20))
    monkeypatch.setenv("TRITON_SOME_TOKEN", "not for the public")
    status, lines, output = report()
    assert status == 0 and "FAILED" not in output
    assert lines["lazyops"].startswith(lazyops.__version__)
    assert lines["Python"].startswith(platform.python_version())
    assert [lines["torch"], lines["NumPy"], lines["sympy"]] == [x.__version__ for x in (torch, np, sympy)]
    assert re.search(r"\d+\.\d+.*, at /", lines["C compiler"])
    assert [lines["folder"], lines["bound"], lines["usable"]] == [
        str(empty_cache / "kernels"),
        "3 MiB",
        "yes",
    ]
    assert lines["backend"] == "c, the default on this device"
    assert lines["check"].startswith("ok, a kernel compiled now")
    assert "LAZYOPS_CACHE_MAX_BYTES=3145728" in output and "not for the public" not in output

    _, lines, _ = report()
    assert lines["entries"].startswith(f"{len(list(empty_cache.rglob('*.kernel')))}, in ")
    assert "from the cache" in lines["check"]


@pytest.mark.gpu
def test_every_gpu_is_checked(report):
    status, _, output = report()
    sections = output.split("Device cuda:")[1:]
    assert status == 0 and len(sections) == torch.cuda.device_count()
    for index, section in enumerate(sections):
        assert torch.cuda.get_device_name(index) in section
        assert "triton, the default" in section and "ok, a kernel" in section


@pytest.mark.parametrize(
    ("variable", "value", "status", "label", "text"),
    [
        ("LAZYOPS_BACKEND", "torch", 0, "backend", "torch, as LAZYOPS_BACKEND asks"),
        ("LAZYOPS_BACKEND", "cuda", 1, "check", "FAILED: ValueError: LAZYOPS_BACKEND must be"),
        ("LAZYOPS_CACHE_MAX_BYTES", "lots", 1, "bound", "FAILED: ValueError: LAZYOPS_CACHE_MAX_BYTES must"),
        ("LAZYOPS_CACHE_MAX_BYTES", "0", 0, "usable", "no: LAZYOPS_CACHE_MAX_BYTES is 0"),
        ("LAZYOPS_CACHE_DIR", __file__, 0, "usable", "no: File exists"),
        (
            "CC",
            "absent-compiler",
            0,
            "backend",
            "torch, because no C compiler was found as 'absent-compiler'",
        ),
    ],
    ids=["a backend", "a bad backend", "a bad bound", "no disk", "a bad folder", "no compiler"],
)
def test_a_setting_is_explained(report, monkeypatch, variable, value, status, label, text):
    monkeypatch.setenv(variable, value)
    found, lines, output = report()
    assert found == status and lines[label].startswith(text) and f"{variable}={value}" in output
    assert lines["check"].startswith("FAILED" if status else "ok")


def test_a_wrong_answer_fails(report, monkeypatch):
    monkeypatch.setattr(plan.Plan, "_run", lambda *arguments: [torch.zeros(3)])
    status, lines, _ = report()
    assert status == 1 and "gave [0.0, 0.0, 0.0] where [10.0, 5.0, 13.0] is right" in lines["check"]


def test_a_broken_driver_fails_and_the_cpu_is_still_checked(report, monkeypatch):
    def broken(**options):
        raise RuntimeError("the driver is too old")

    monkeypatch.setattr(torch.accelerator, "current_accelerator", broken)
    status, lines, output = report()
    assert status == 1 and "the driver is too old" in output and lines["check"].startswith("ok")


def test_without_triton(report, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(triton_toolchain, "is_installed", lambda: False)
    monkeypatch.setattr(triton_toolchain, "obstacle", triton_toolchain.obstacle.__wrapped__)
    monkeypatch.setenv("LAZYOPS_BACKEND", "triton")
    status, lines, _ = report()
    assert status == 1 and lines["Triton"] == "not installed" and "Triton is not installed" in lines["check"]


def test_the_command_runs_to_its_end_when_all_is_broken(tmp_path):
    (tmp_path / "sympy.py").write_text("raise ImportError('half installed')")
    variables = {"CC": "false", "LAZYOPS_BACKEND": "tpu", "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-m", "lazyops"],
        env=os.environ | variables,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "not 'tpu'" in done.stderr
    assert re.search(r"half installed.*false failed.*usable +yes.*check +FAILED", done.stdout, re.DOTALL)
