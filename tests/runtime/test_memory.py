import ast
import math
import re
import sys

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from tests.processes import run_python


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
def test_a_gaussian_sum_over_400_million_pairs_stays_small_on_the_cpu():
    script = """
        import re, torch, lazyops

        def kibibytes(field):
            return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

        x, y, v = torch.randn(20_000, 1, 3), torch.randn(20_000, 3), torch.rand(20_000)
        before = kibibytes("VmRSS")
        result = (-lazyops.LazyTensor(x).sqdist(y)).exp() @ v
        print(kibibytes("VmHWM") - before)
        exact = (-((x[-20:].double() - y) ** 2).sum(-1)).exp() @ v.double()
        torch.testing.assert_close(result[-20:], exact.float(), rtol=1e-5, atol=0)
    """
    assert int(run_python(script, OMP_NUM_THREADS="1")) < 300 * 1024


def planned_temporaries(expression):
    """The shapes that `explain()` lists, none of which is allocated here."""
    listed = expression.explain().split("temporaries:")[1]
    return [ast.literal_eval(shape) for shape in re.findall(r"\(.*\)", listed)]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.float16])
def test_a_scan_of_an_input_is_stored_even_if_it_is_wider(dtype):
    x = LazyTensor(torch.empty(10**7, dtype=dtype))
    for scan in (x.cumsum(0, lazy=True)[1:], x.cumsum(0, reverse=True, lazy=True)):
        assert "slow" not in scan.max(lazy=True).explain()
    assert "slow" not in lazyops.arange(10**7).cumsum(0, lazy=True)[1:].max(lazy=True).explain()


def test_temporaries_that_are_only_quicker_share_one_allowance():
    x = LazyTensor(torch.empty(2**23))
    total = sum((x**k).cumsum(0, lazy=True) for k in range(1, 21)).max(lazy=True)
    assert "slow" not in total.explain()
    assert 0 < sum(math.prod(shape) >= 2**23 for shape in planned_temporaries(total)) <= 3


@pytest.mark.parametrize("backend", ["torch", "triton", "c"])
def test_no_temporary_is_pairwise(backend):
    x, v = LazyTensor(torch.empty(100_000, 64)), torch.empty(100_000, 20)
    weights = (-x[:, None].sqdist(x)).exp()
    normalised = weights / weights.sum(1, keepdim=True, lazy=True)
    for result in (normalised.matmul(v, lazy=True), weights.cumsum(1, lazy=True).argmax(1, lazy=True)):
        with lazyops.options(backend=backend):
            assert all(math.prod(shape) < 2 * 10**7 for shape in planned_temporaries(result))
