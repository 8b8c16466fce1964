"""Fused modules under DDP and FSDP, and CLIP's loss. The checks are in fused_ranks.py."""

import json
import os
import subprocess
import sys

from tests.processes import ROOT

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def test_two_ranks_train_as_they_do_unfused(tmp_path):
    command = [sys.executable, "-m", "tests.fuse.fused_ranks", tmp_path]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK}
    ranks = [subprocess.Popen([*command, str(rank)], env=variables, cwd=ROOT) for rank in range(2)]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in range(2):
        failures = json.loads((tmp_path / f"{rank}.json").read_text())
        assert not failures, "\n".join(f"{name}, on rank {rank}:\n{text}" for name, text in failures.items())
