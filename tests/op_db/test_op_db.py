"""A slice of the sweep. It has a process of its own, since torch's test modules change torch's settings."""

import subprocess
import sys

import pytest

from tests.processes import ROOT


def test_a_slice_of_torchs_samples_agrees_under_fuse():
    pytest.importorskip("expecttest")
    command = [sys.executable, "-m", "tests.op_db", "--share", "0.012"]
    sweep = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert sweep.returncode == 0, sweep.stdout + sweep.stderr
