"""Unmodified libraries on the layer, against their own dense paths. They bind pykeops when imported.

`test_clients.py` runs this file in a process of its own: python -m tests.keops.clients DEVICE
"""

import importlib.util
import sys
import warnings
from contextlib import contextmanager
from unittest import mock

import torch

import lazyops.keops
from lazyops.keops import _calls
from tests.keops.comparing import assert_close, assert_same_with_gradients


@contextmanager
def using_the_layer(with_ranges=False):
    with mock.patch.object(_calls, "reduced", wraps=_calls.reduced) as reduced:
        yield
    assert reduced.called
    assert with_ranges == any(call.args[-1].mask is not None for call in reduced.call_args_list)


def rand(*shape):
    return torch.rand(shape, requires_grad=True)


def module_paths():
    import keopscore.config
    import pykeops
    from keopscore.config.config import use_cuda
    from pykeops.common.lazy_tensor import GenericLazyTensor
    from pykeops.numpy.cluster.matrix import from_matrix
    from pykeops.torch import LazyTensor
    from pykeops.torch.cluster import grid_cluster
    from pykeops.torch.generic.generic_red import Genred
    from pykeops.torch.operations import KernelSolve

    lazyops.keops.install()
    assert pykeops is lazyops.keops and pykeops.__version__ == keopscore.__version__ == "2.3"
    assert importlib.util.find_spec("pykeops") and importlib.util.find_spec("keopscore")
    assert (Genred, KernelSolve) == (pykeops.torch.Genred, pykeops.torch.operations.KernelSolve)
    assert pykeops.torch.lazytensor.LazyTensor.LazyTensor is LazyTensor
    assert issubclass(LazyTensor, GenericLazyTensor) and callable(grid_cluster) and callable(from_matrix)
    flags = {use_cuda, keopscore.config.get_cuda_config().get_use_cuda(), pykeops.config.gpu_available}
    assert flags == {torch.cuda.is_available()}
    assert pykeops.test_torch_bindings() and pykeops.test_numpy_bindings()


def geomloss_losses():
    from geomloss import SamplesLoss

    # The dense path clamps distances at 1e-4 from below, which shows for p=1 and the kernels of |x - y|.
    for name, p, tolerance in (
        ("sinkhorn", 2, 1e-9),
        ("sinkhorn", 1, 3e-4),
        ("gaussian", 2, 1e-9),
        ("laplacian", 2, 3e-4),
        ("energy", 2, 3e-4),
    ):
        for batch in [(), (2,)] if (name, p) in (("sinkhorn", 2), ("gaussian", 2)) else [()]:
            x, y = rand(*batch, 30, 2), rand(*batch, 40, 2)
            online, dense = (
                SamplesLoss(name, p, blur=0.1, backend=each) for each in ("online", "tensorized")
            )
            with using_the_layer():
                assert_same_with_gradients(online(x, y), dense(x, y), (x, y), tolerance)


def geomloss_multiscale():
    from geomloss import SamplesLoss

    x, y = rand(60, 2), rand(70, 2)
    # Two schedules of annealing agree only as far as they have converged.
    for name, p, tolerance in (("sinkhorn", 2, 3e-4), ("sinkhorn", 1, 3e-4), ("gaussian", 2, 1e-6)):
        settings = {"blur": 0.05, "scaling": 0.9, "cluster_scale": 0.15}
        sparse, dense = (
            SamplesLoss(name, p, backend=each, **settings) for each in ("multiscale", "tensorized")
        )
        with using_the_layer(with_ranges=True):
            assert_same_with_gradients(sparse(x, y), dense(x, y), (x, y), tolerance)


def geomloss_transport_plans():
    from geomloss import ot

    x, y = torch.rand(20, 2), torch.rand(30, 2)
    with mock.patch("geomloss._backends.keops_available", False):
        dense = ot.solve_sample(x, y, reg=0.5, max_iter=20)
    with using_the_layer():
        lazy = ot.solve_sample(x, y, reg=0.5, max_iter=20)
        assert_close(lazy.lazy_plan @ y, dense.plan @ y)


def gpytorch_kernels():
    import gpytorch
    from gpytorch import kernels

    x, y, v = rand(2, 20, 3), rand(2, 25, 3), rand(25, 2)
    for name, settings in (
        ("RBFKernel", {"ard_num_dims": 3}),
        ("MaternKernel", {"nu": 1.5}),
        ("PeriodicKernel", {}),
    ):
        lazy, dense = (getattr(module, name)(**settings) for module in (kernels.keops, kernels))
        for key, parameter in lazy.named_parameters():
            setattr(dense, key, parameter)
        with gpytorch.settings.max_cholesky_size(2), using_the_layer():
            assert_same_with_gradients(lazy(x, y) @ v, dense(x, y) @ v, (x, y, v, *lazy.parameters()), 1e-8)


CHECKS = [module_paths, geomloss_losses, geomloss_multiscale, geomloss_transport_plans]
if hasattr(torch.jit, "script"):  # without it, as in torch 2.16, GPyTorch 1.15 cannot be imported
    CHECKS.append(gpytorch_kernels)

if __name__ == "__main__":
    assert "pykeops" not in sys.modules and "keopscore" not in sys.modules
    lazyops.keops.install()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("ignore")
    for check in CHECKS:
        torch.manual_seed(0)
        with torch.device(sys.argv[1]):
            check()
        print("passed", check.__name__)
