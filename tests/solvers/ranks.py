"""What each rank checks in test_distributed.py. Run as a program, it starts three ranks on loopback."""

import datetime
import doctest
import json
import multiprocessing
import os
import re
import sys
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from sklearn.gaussian_process.kernels import RBF

import lazyops
from lazyops import LazyTensor
from lazyops.distributed import RankError, Sharded, _all_reduce, _sharded, all_reduce, replicated
from lazyops.kernels import Gaussian, Streamed
from lazyops.solvers import Falkon
from tests.processes import ROOT
from tests.solvers.ridge import ridge

RANKS = 3
# Of an axis of length 9, by the number of ranks.
SPLITS = {2: [(2, 7), (0, 9)], 3: [(2, 0, 7)]}


def own(tensor, sizes, group, dim=0):
    return tensor.split(list(sizes), dim)[dist.get_rank(group)]


def each_split(group):
    return SPLITS[dist.get_world_size(group)]


def stable_topk(x, k, largest):
    return tuple(each[:, :k] for each in x.sort(dim=1, descending=largest, stable=True))


# A method with its arguments, and its dense form if that is spelled differently.
REDUCTIONS = [
    *(
        (name, (1,), None)
        for name in ("sum", "mean", "prod", "logsumexp", "var", "std", "any", "all", "amax")
    ),
    ("argmax", (1, True), None),
    ("argmin", (1,), None),
    ("sum", ((0, 1), True), None),
    ("logsumexp", ((0, 1),), None),
    *(("norm", (p, 1), None) for p in (0, 2, np.inf)),
    ("min", (), None),
    ("min", (1,), lambda x: x.min(1).values),
    ("max_argmax", (1, True), lambda x: tuple(x.max(1, True))),
    ("topk", (4, 1), lambda x: stable_topk(x, 4, True)),
    ("topk", (9, 1, False), lambda x: stable_topk(x, 9, False)),
]


def reductions_match_dense_torch(group):
    whole = torch.randint(-1, 3, (7, 9)).double()
    whole[0], whole[1], whole[2, [1, 5]], whole[3, :2], whole[4, 8] = -np.inf, 2, np.nan, -np.inf, np.inf
    for sizes in each_split(group):
        shard = LazyTensor(own(whole, sizes, group, 1))
        for name, arguments, dense in REDUCTIONS:
            expected = dense(whole) if dense else getattr(whole, name)(*arguments)
            actual = all_reduce(getattr(shard, name)(*arguments, lazy=True), group)
            torch.testing.assert_close(
                actual, expected, equal_nan=True, msg=f"{name}{arguments}: {{}}".format
            )


def other_dtypes_and_forms_match_dense_torch(group):
    sizes, whole = each_split(group)[0], torch.randint(0, 200, (9, 4))
    for dtype in (torch.bool, torch.int16, torch.bfloat16):
        shard, dense = LazyTensor(own(whole, sizes, group)).to(dtype), whole.to(dtype)
        lazies = [shard.sum(0, lazy=True), shard.max(0, lazy=True), shard.topk(3, 0, lazy=True).indices]
        picks = dense.double().sort(dim=0, descending=True, stable=True).indices[:3]
        torch.testing.assert_close(all_reduce(lazies, group), [dense.sum(0), dense.amax(0), picks])
    shard, far = own(whole, sizes, group), whole.float() / 64 + 1e5
    assert all_reduce(LazyTensor(shard).argmax(lazy=True), group) == whole.argmax()
    assert torch.equal(all_reduce(LazyTensor(shard).T.matmul(shard, lazy=True), group), whole.T @ whole)
    variance = all_reduce(LazyTensor(own(far, sizes, group)).var(0, lazy=True), group)
    torch.testing.assert_close(variance, far.double().var(0).float())


def gradients_match_dense_torch(group):
    whole, sizes = torch.randint(0, 3, (3, 9)).double(), each_split(group)[0]
    whole[0, :3], scale = 2, torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    for name, arguments, dense in REDUCTIONS:
        if name in ("any", "all", "argmax", "argmin") or arguments == (0, 1):
            continue
        x, shard = whole.clone().requires_grad_(), own(whole, sizes, group, 1).clone().requires_grad_()
        terms = LazyTensor(shard) * replicated(scale, group)
        actual = all_reduce(getattr(terms, name)(*arguments, lazy=True), group)
        expected = dense(x * scale) if dense else getattr(x * scale, name)(*arguments)
        losses = [(each[0] if isinstance(each, tuple) else each).sin().sum() for each in (actual, expected)]
        to_x, to_scale = torch.autograd.grad(losses[1], (x, scale))
        gradients = torch.autograd.grad(losses[0], (shard, scale))
        torch.testing.assert_close(
            gradients, (own(to_x, sizes, group, 1), to_scale), msg=f"{name}: {{}}".format
        )
    masked = torch.tensor([-np.inf if dist.get_rank(group) else 0.0], requires_grad=True)
    all_reduce(LazyTensor(masked).logsumexp(0, lazy=True), group).backward()
    assert masked.grad == masked.exp()


def mistakes_raise_on_every_rank(group):
    is_first, ones, nothing = (
        dist.get_rank(group) == 0,
        LazyTensor(torch.ones(2, 3)),
        LazyTensor(torch.ones(0)),
    )
    mistakes = [
        (
            ones.sum(0, lazy=True) if is_first else ones.max(0, lazy=True),
            r"rank 0 has \['sum.*rank 1 has \['max",
        ),
        (ones[:, is_first:].sum(0, lazy=True), r"\(\*, 2\).*\(\*, 3\)"),
        (ones.sum(0, lazy=is_first), "pass lazy=True"),
        (ones.sum(0, lazy=True) + 1, "not a reduction"),
        (ones.cumsum(0, lazy=True), "not a reduction"),
        (ones.topk(7, 0, lazy=True), "k = 7 is out of range for the [46] elements"),
        (nothing.argmin(0, lazy=True), "every rank is empty"),
    ]
    for node, message in mistakes:
        with pytest.raises((TypeError, ValueError), match=message):
            all_reduce(node, group)
    with pytest.raises(ValueError, match=r"is empty.*Only lazyops\.distributed\.all_reduce"):
        nothing.max(0, lazy=True).materialize()
    assert all_reduce(nothing.logsumexp(0, lazy=True), group) == -np.inf


def falkon_gives_the_result_of_one_process(group):
    x = torch.randn(45, 3, dtype=torch.float64)
    y, sizes = x[:, :2].sin(), [5 * size for size in each_split(group)[0]]
    expected = Falkon(Gaussian(1.5), 1e-3, 6, random_state=3).fit(x, y)
    for ops in (Sharded(group=group), Sharded(Streamed(devices="cpu"), group)):
        model = Falkon(Gaussian(1.5), 1e-3, 6, random_state=3, mmv_ops=ops)
        model.fit(own(x, sizes, group), own(y, sizes, group))
        assert torch.equal(model.centers_, expected.centers_)
        torch.testing.assert_close(model.predict(x), expected.predict(x))
    dense, v = (-torch.cdist(x, x[:4]).square() / 2).exp(), y[:4]
    product = ops.dmmv(Gaussian(), own(x, sizes, group), x[:4], v, own(y, sizes, group))
    torch.testing.assert_close(product, dense.T @ (dense @ v + y))


def falkon_weighs_the_rows_of_all_ranks_on_one_scale(group):
    x = torch.randn(90, 3, dtype=torch.float64)
    y, uneven = x[:, :2].sin() + 7, (2 * torch.randn(90, dtype=torch.float64)).exp()
    first_rank_is_light, first_rank_is_out = (
        1 + 9 * (torch.arange(90) >= 20),
        uneven * (torch.arange(90) >= 25),
    )
    for split in each_split(group):
        for weights in (None, first_rank_is_light, first_rank_is_out):
            whole = [x, y] if weights is None else [x, y, weights]
            shard = [own(each, [10 * size for size in split], group) for each in whole]
            model = Falkon(Gaussian(1.5), 1e-3, 6, fit_intercept=True, random_state=3, max_iter=2)
            early = model.fit(*whole).predict(x)  # which depends on the preconditioner
            torch.testing.assert_close(
                model.set_params(mmv_ops=Sharded(group=group)).fit(*shard).predict(x), early
            )
            model.set_params(max_iter=None, mmv_ops=Sharded(Streamed(devices="cpu"), group)).fit(*shard)
            predicted, _ = ridge(RBF(1.5), x, y, model.centers_, 1e-3, weights)
            np.testing.assert_allclose(model.predict(x), predicted, atol=1e-6)


class FailingLater:
    calls = 0

    def mmv(self, kernel, x1, x2, v):
        self.calls += 1
        if self.calls == 3:
            raise MemoryError("no room")
        return kernel.mmv(x1, x2, v)


class Labelled(dict):
    """As much of a data frame as Falkon reads."""

    def __init__(self, x, columns):
        super().__init__(zip(columns, x.T.numpy(), strict=True))
        self.columns = list(columns)


def a_failed_fit_raises_on_every_rank(group):
    x, is_last = torch.randn(9, 2), dist.get_rank(group) == dist.get_world_size(group) - 1
    mistakes = [
        ({}, x / (not is_last), "contains NaN"),
        ({}, x[:, is_last:], "agree on the number of features"),
        ({"kernel": Gaussian(1.0 + is_last)}, x, "agree on the kernel"),
        ({"kernel": 2.0 * Gaussian(torch.ones(2) + is_last)}, x, "agree on the kernel"),
        ({"fit_intercept": is_last}, x, "agree on the fit_intercept"),
        ({"centers": x + is_last}, x, "agree on the centres"),
        ({}, Labelled(x, "ba" if is_last else "ab"), "agree on the columns of X"),
        ({"kernel": lambda a, b: (a - b).abs().sum(-1)}, x, "not positive semidefinite"),
        ({"mmv_ops": Sharded(FailingLater() if is_last else None, group)}, x, "no room"),
    ]
    for parameters, points, message in mistakes:
        with pytest.raises((ValueError, MemoryError), match=message):
            Falkon(n_centers=4, mmv_ops=Sharded(group=group)).set_params(**parameters).fit(points, x[:, 0])
    for weights, message in [
        (1 - 2 * is_last, "negative"),
        (0, "zero"),
        (is_last or None, "use of sample_weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            Falkon(n_centers=4, mmv_ops=Sharded(group=group)).fit(x, x, weights)
    with pytest.raises(RankError, match="agree on the operation"):
        Falkon(mmv_ops=Sharded(group=group)).fit(x, x) if is_last else all_reduce(
            LazyTensor(x).sum(0, lazy=True), group
        )


def the_examples_in_the_docs_run(_):
    """Those that need ranks are marked `py`, which test_docs.py leaves out."""
    examples = re.findall(r"```py\n(.*?)```", (ROOT / "docs/scale.md").read_text(), re.DOTALL)
    assert examples
    with mock.patch.object(dist, "init_process_group"):
        exec("\n".join(examples), {})


def a_rank_that_dies_makes_the_others_raise(_):
    x = torch.randn(9, 2)

    class Dying:
        def mmv(self, kernel, x1, x2, v):
            if dist.get_rank() == RANKS - 1 and len(x1) == len(x):
                os._exit(0)
            return kernel.mmv(x1, x2, v)

    with pytest.raises(RankError, match="another rank has died"):
        Falkon(n_centers=4, mmv_ops=Sharded(Dying())).fit(x, x)
    with pytest.raises(RankError, match="another rank has died"):
        all_reduce(LazyTensor(x).sum(0, lazy=True))


def the_examples_in_docstrings_give_what_they_show(_):
    for module in (_all_reduce, _sharded):
        results = doctest.testmod(module, extraglobs={"torch": torch, "lazyops": lazyops})
        assert results.attempted and not results.failed


IN_GROUPS = [
    reductions_match_dense_torch,
    other_dtypes_and_forms_match_dense_torch,
    gradients_match_dense_torch,
    mistakes_raise_on_every_rank,
    falkon_gives_the_result_of_one_process,
    falkon_weighs_the_rows_of_all_ranks_on_one_scale,
    a_failed_fit_raises_on_every_rank,
]
# Each with the number of ranks that run it, in this order.
CHECKS = [
    *((check, size) for size in (2, RANKS) for check in IN_GROUPS),
    (the_examples_in_the_docs_run, RANKS),
    (a_rank_that_dies_makes_the_others_raise, RANKS),
    (the_examples_in_docstrings_give_what_they_show, 1),
]


def join(folder, rank, size):
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/store{size}", timeout, size, rank)


def run_rank(rank, folder):
    join(folder, rank, RANKS)
    groups, outcomes = {2: dist.new_group([0, 1])}, {}
    for check, size in CHECKS:
        if rank >= size:
            continue
        if size == 1:
            dist.destroy_process_group()
            join(folder, 0, 1)
        torch.manual_seed(0)
        try:
            check(groups.get(size))
            outcomes[f"{check.__name__}-{size}"] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[f"{check.__name__}-{size}"] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    torch.set_num_threads(1)
    # Forked, so that torch is imported once.
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=run_rank, args=(rank, Path(sys.argv[1]))) for rank in range(RANKS)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(200)
        process.kill()
