"""The checks are in ranks.py. All run in one start of three gloo processes."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from lazyops import LazyTensor, ShapeError
from lazyops.distributed import Sharded, all_reduce
from lazyops.kernels import Gaussian
from lazyops.solvers import Falkon
from tests.processes import ROOT
from tests.solvers import ranks

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def test_two_and_three_ranks_pass_every_check(tmp_path):
    variables = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "LAZYOPS_BACKEND": "torch"}
    subprocess.run(
        [sys.executable, "-m", "tests.solvers.ranks", tmp_path], env=variables, cwd=ROOT, check=True
    )
    for rank in range(ranks.RANKS):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        for check, size in ranks.CHECKS:
            has_died = check is ranks.a_rank_that_dies_makes_the_others_raise and rank == ranks.RANKS - 1
            if rank < size and not has_died:
                outcome = outcomes.get(f"{check.__name__}-{size}")
                assert outcome == "passed", f"{check.__name__} on rank {rank} of {size}:\n{outcome}"


def test_without_a_process_group_the_error_says_how_to_get_one():
    with pytest.raises(RuntimeError, match="needs a process group: start the program with torchrun"):
        all_reduce(LazyTensor(torch.ones(3)).sum(0, lazy=True))
    with pytest.raises(ShapeError, match="is empty"):
        LazyTensor(torch.ones(0)).max(0, lazy=True)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_one_rank_reduces_and_fits_tensors_on_a_gpu(backend, monkeypatch):
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, LOOPBACK)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        for x in (torch.randn(50, 3, device="cuda"), torch.randn(50, 3)):
            lazy = LazyTensor(x)
            results = all_reduce([lazy.sum(0, lazy=True), *lazy.topk(2, 0, lazy=True)])
            torch.testing.assert_close(results, [x.sum(0), *x.topk(2, 0)])
            fits = [Falkon(Gaussian(), 1e-2, 9, random_state=0, mmv_ops=ops) for ops in (None, Sharded())]
            torch.testing.assert_close(*(model.fit(x, x).predict(x) for model in fits))
            fits = [model.set_params(fit_intercept=True).fit(x, x, x[:, 0].abs()) for model in fits]
            torch.testing.assert_close(*(model.predict(x) for model in fits))
    finally:
        dist.destroy_process_group()
