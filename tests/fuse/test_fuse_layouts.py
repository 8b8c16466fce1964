"""Results and gradients have the strides that plain torch gives them, and values alias where torch's do."""

import itertools
import tempfile

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from lazyops import UnsupportedOperationError, fuse
from tests.conftest import without_interpreter
from tests.fuse.random_programs import layout
from tests.fuse.test_fuse import N, pairs, points
from tests.processes import output_of, start_python
from tests.solvers.test_distributed import LOOPBACK

pytestmark = pytest.mark.usefixtures("any_backend")

FORMULAS = {
    "contrastive": lambda a, b: (a @ b.T).logsumexp(1).mean(),
    "transposed": lambda a, b: (b @ a.T).T.softmax(0) @ b,
    "elementwise": lambda a, b: a.T * 2 + b[:N].T,
    "mixed": lambda a, b: a.T.contiguous() * b[:N].T,
    "distances": lambda a, b: torch.cdist(a, b).amin(1),
    "differences": lambda a, b: (a.T[:, None] - b.T[:, :, None]).square().sum(0).logsumexp(0),
    "einsum": lambda a, b: torch.einsum("id,jd,je->ei", a, b, b),
    "linear": lambda a, b: F.linear(a.sin(), b.cos()).amax(1),
    "sum": lambda a, b: a.sum() + b.sum(0),
    "heads": lambda a, b: (a.view(N, 2, 4).transpose(0, 1) * 2).exp(),
    "channels last": lambda a, b: a.view(2, 8, N // 16, 8).permute(0, 3, 1, 2).relu(),
    "format": lambda a, b: (a * 2).view(2, 8, -1, 8).contiguous(memory_format=torch.channels_last),
    "neighbours": lambda a, b: pairs(a, b).topk(4, largest=False).values[:, 1:],
    "order 2.5": lambda a, b: torch.cdist(a[:9], b[:9], 2.5, "use_mm_for_euclid_dist"),
    "order 1.5": lambda a, b: b.norm(1.5, 0) + b.norm(torch.inf, 1, keepdim=True),
    "diagonal": lambda a, b: (a @ b.T).diagonal(),
    "joined": lambda a, b: torch.cat([a * 2, b[:N]], 1),
    "attention": lambda a, b: F.scaled_dot_product_attention(*[a.view(2, -1, 2, 8).transpose(1, 2)] * 3),
    "whole heads": lambda a, b: F.scaled_dot_product_attention(*[a.view(2, 2, -1, 8)] * 3),
}


@pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)
@without_interpreter
def test_strides_of_results_and_gradients(target, formula):
    fused = fuse(formula)
    for is_transposed, records in itertools.product([False, True], repeat=2):
        a, b = torch.randn(N, 8), torch.randn(8, 400).T if is_transposed else torch.randn(400, 8)
        outcomes = []
        for function in (formula, fused, fused, fused):
            result = function(a.requires_grad_(records), b.requires_grad_(records))
            found = torch.autograd.grad(result, (a, b), result.detach(), allow_unused=True) if records else ()
            outcomes.append([each for each in (result, *found) if each is not None])
        for outcome in outcomes[1:]:
            assert_close(
                outcome, outcomes[0], rtol=1e-3, atol=1e-3 * max(x.abs().max().item() for x in outcome)
            )
            assert list(map(layout, outcome)) == list(map(layout, outcomes[0]))


@pytest.mark.parametrize(
    "reduce",
    [lambda y: y.kthvalue(2, 1)[:1], lambda y: [y.norm(2, 1, True)], lambda y: torch.var_mean(y, 0)],
)
def test_gradient_strides_of_a_reduction_of_another_result(reduce):
    def formula(x):
        y = x * 2
        return y, reduce(y)

    x, strides = torch.randn(5, 4, 3).permute(2, 1, 0).requires_grad_(), []
    for function in (formula, fuse(formula)):
        results = function(x)[1]
        strides.append(torch.autograd.grad(results, x, [torch.ones(y.shape) for y in results])[0].stride())
    assert strides[0] == strides[1]


@pytest.mark.parametrize(
    "copy",
    [
        lambda y: y.contiguous(),
        lambda y: y.T.contiguous(),
        lambda y: y.reshape(-1),
        lambda y: y.T.reshape(-1),
        lambda y: y.flatten(),
        lambda y: y.T.ravel(),
        lambda y: y.clone().T.view(-1),
    ],
)
def test_a_value_is_copied_where_its_strides_make_torch_copy_it(copy):
    def function(x):
        y = x.T * 2
        copy(y).relu_()
        return y, y.stride(), y.is_contiguous(), copy(y) is y

    x = torch.randn(5, 3)
    assert_close(fuse(function)(x), function(x))


def test_a_view_that_the_strides_forbid_is_refused():
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        fuse(lambda x: (x.T * 2).view(-1))(torch.randn(5, 3))


def test_slices_of_pairs_share_memory_where_they_overlap():
    def function(x):
        k = pairs(x, x)
        return k[0], k[:, 1], k.diagonal()

    x = points()
    outcomes = [function(x), fuse(function)(x)]
    for row, _, _ in outcomes:
        row.fill_(-1)
    assert_close(*outcomes)
    apart = fuse(lambda x: pairs(x, x)[:2].unbind())(large := points(3000))
    assert_close(apart, pairs(large[:2], large).unbind())
    with pytest.raises(UnsupportedOperationError, match=r"overlapping slices .* Return a clone"):
        fuse(function)(large)


def test_a_contrastive_loss_over_two_ranks():
    """The backward pass of `all_gather` takes the layout of its gradient for granted."""
    script = """
        import os, torch, torch.distributed as dist, torch.distributed.nn, lazyops
        from lazyops import LazyTensor
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", f"file://{os.environ['STORE']}", rank=rank, world_size=2)
        torch.manual_seed(rank)
        a = torch.randn(200, 8, dtype=torch.float64, requires_grad=True)

        def gathered(a):
            return torch.cat(dist.nn.all_gather(a))

        def loss(a, b):
            return (a @ b.T).logsumexp(1).mean()

        def reduced(a, through_group):
            total = a.detach().sum(0)
            before, other = total * 2, a.sum(0)
            for each in (total, other):
                dist.group.WORLD.allreduce([each]).wait() if through_group else dist.all_reduce(each)
            sent = a.detach().sort().values
            twice = sent * 2
            dist.broadcast(sent, 0)
            return before, total + 0, other + 0, twice, sent + 0

        def lazy(a, b):
            return LazyTensor(a).matmul(b.T, lazy=True).logsumexp(1).mean()

        expected = torch.autograd.grad(loss(a, gathered(a)), a)
        for each in (lazyops.fuse(loss), lazy):
            torch.testing.assert_close(torch.autograd.grad(each(a, gathered(a)), a), expected)
        inside = lazyops.fuse(lambda a: loss(a, gathered(a * 1)))
        torch.testing.assert_close(torch.autograd.grad(inside(a), a), expected)
        for through_group in (False, True):
            torch.testing.assert_close(lazyops.fuse(reduced)(a, through_group), reduced(a, through_group))
        dist.destroy_process_group()
    """
    with tempfile.TemporaryDirectory() as folder:
        variables = {"STORE": f"{folder}/store", "GLOO_SOCKET_IFNAME": LOOPBACK, "PYTHONWARNINGS": "ignore"}
        for process in [start_python(script, RANK=str(rank), **variables) for rank in range(2)]:
            output_of(process)
