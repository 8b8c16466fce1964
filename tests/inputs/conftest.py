import warnings

import pytest
import torch
import torch.distributed as dist

from tests.solvers.test_distributed import LOOPBACK


@pytest.fixture(autouse=True, scope="module")
def _one_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _warnings_fail(any_backend):
    """torch gives some warnings only once in a process, as for a read-only array."""
    before = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield
    torch.set_warn_always(before)
