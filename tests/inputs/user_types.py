"""The types that a user's mypy sees. `./run.sh lint` checks this file, and nothing runs it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import assert_type

import lazyops
from lazyops import LazyTensor


def formulas(x: Tensor, array: np.ndarray, flag: bool) -> None:
    lazy = LazyTensor(x)[:, None]
    assert_type(lazy, LazyTensor)
    assert_type((-((lazy - x) ** 2) / 2).exp().T.sqdist(array), LazyTensor)
    assert_type((2 * lazy > 1) & (lazy == 0), LazyTensor)
    assert_type(lazyops.cat([lazy, x], dim=1).softmax(0), LazyTensor)
    assert_type(lazy.sum(1), Tensor)
    assert_type(lazy.sum(axis=1, keepdims=True), Tensor)
    assert_type(lazy.max(dim=1, lazy=True), LazyTensor)
    assert_type(lazy.cumsum(0, lazy=flag), Tensor | LazyTensor)
    assert_type(lazy @ x, Tensor)
    assert_type(lazy.matmul(x, lazy=True), LazyTensor)
    assert_type(lazy.nonzero(), Tensor)
    assert_type(lazy.nonzero(as_tuple=True), tuple[Tensor, ...])
    assert_type((lazy.size(), lazy.size(0)), tuple[torch.Size, int])
    lazy.sum(dims=1)  # type: ignore[call-overload]


@lazyops.fuse
def scaled(x: Tensor, factor: float) -> Tensor:
    return x * factor


def functions(x: Tensor, array: np.ndarray) -> None:
    assert_type(scaled(x, 2.0), Tensor)
    scaled(x, "two")  # type: ignore[arg-type]
    assert_type(lazyops.associative_scan(torch.add, x, 0), Tensor)
    assert_type(lazyops.associative_scan(torch.add, x, 0, lazy=True), LazyTensor)
    assert_type(lazyops.linalg.matmul(x, array), Tensor)
    assert_type(lazyops.linalg.bmm(x, x, lazy=True), LazyTensor)
    assert_type(lazyops.linalg.matrix_exp(x), Tensor)
    assert_type(lazyops.distributed.all_reduce(LazyTensor(x).sum(0, lazy=True)), Tensor)
    kernel = lazyops.kernels.Gaussian(1.0)
    assert_type(kernel.mmv(x, x, x), Tensor)
    assert_type(lazyops.solvers.cg(kernel.lazy(x, x), x), tuple[Tensor, lazyops.solvers.CGInfo])
    model = lazyops.solvers.Falkon(kernel).fit(x, x)
    assert_type(model.predict(x), Tensor)
    assert_type(model.predict([[1.0]]), Any)


def modules(layer: torch.nn.Linear) -> None:
    assert_type(lazyops.fuse(layer), torch.nn.Linear)
