"""A slice of each sweep. It has a process of its own, since torch's test modules change torch's settings."""

import subprocess
import sys

import pytest

from tests.processes import ROOT


@pytest.mark.parametrize(("module", "share"), [("tests.op_db", 0.012), ("tests.op_db.pairwise", 0.04)])
def test_a_slice_of_torchs_samples_agrees_under_fuse(module, share):
    pytest.importorskip("expecttest")
    command = [sys.executable, "-m", module, "--share", str(share)]
    sweep = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert sweep.returncode == 0, sweep.stdout + sweep.stderr
