import sys

import pytest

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
