"""In-place operations, views and gradient modes mean in a fused function what they mean in a plain one."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import lazyops

pytestmark = pytest.mark.usefixtures("any_backend")

N = 160  # an N by N value is pairwise
CASES = []


def case(function):
    CASES.append(function)
    return function


def pairs(x, y):
    return (x[:, None] - y[None]).square().sum(-1)


def observe(function, needs_gradient):
    """The results and arguments, which of them share memory, and the gradients."""
    torch.manual_seed(0)
    leaves = [torch.randn(N, 3, dtype=torch.float64, requires_grad=needs_gradient) for _ in range(2)]
    arguments = [leaf.clone() for leaf in leaves]
    results = function(*arguments)
    tensors = [*(results if isinstance(results, tuple) else [results]), *arguments]
    assert {type(tensor) for tensor in tensors} == {torch.Tensor}
    memory = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    shared = [a == b for a, b in itertools.combinations(memory, 2)]
    if needs_gradient:
        sum(tensor.sin().sum() for tensor in tensors if tensor.requires_grad).backward()
    return tensors, shared, [tensor.requires_grad for tensor in tensors], [leaf.grad for leaf in leaves]


@case
def argument_written_between_reads(x, y):
    before, row = x + y, x[1] + 1
    x[:2] += 5
    x.mul_(2)
    return before, row, x + 1, x


@case
def intermediate_written_under_its_views(x, y):
    z = x + y
    row, before = z[0], z.sum(0)
    z += 1
    row.mul_(3)
    z.T[1] = 7
    return z, row, before


@case
def views_among_the_results(x, y):
    z = x * y
    return z, z[1:], z.T, z.view(-1), z.clone(), z.detach()


@case
def repeating_views_among_the_results(x, y):
    z = x.sum(1)
    return z[:, None].expand(N, N), z, y[:, :1].expand(N, N)


@case
def copies_among_the_results(x, y):
    z = x * y
    return z, torch.zeros_like(z).copy_(z), torch.cat([z]), z.to(z.dtype, copy=True), z.double(), x.clone()


@case
def reshapes_that_copy(x, y):
    z = x + y
    copies = z.T.reshape(-1), z.T.flatten(), z.T.contiguous(), z[:, :2].ravel()
    views = z[1:].reshape(-1), z[1:].contiguous()
    z += 1
    return *copies, *views, torch.tensor([z.T.is_contiguous(), *z[:, 0].stride()])


@case
def view_that_needs_torchs_strides(x, y):
    return (x.T * 2).T.view(-1).sort().values


@case
def views_by_other_names(x, y):
    z = x + y
    return z, +z, *torch.broadcast_tensors(z, y[0]), *torch.meshgrid(z[0], y[0], indexing="ij"), z.mH, z.real


@case
def einsum_that_is_a_view(x, y):
    z = x[:3] + y[:3]
    torch.einsum("ii->i", z).fill_(2)
    return z, torch.einsum("ij->ji", x)


@case
def shape_changed_in_place(x, y):
    z = x + y
    row, column = z[0], z[:, 1]
    row.unsqueeze_(0)
    z.t_()
    return z * 2, row * 2, column * 2


@case
def out_arguments(x, y):
    x, y = x.detach(), y.detach()
    z, before = torch.zeros_like(x), x * 2
    row = z[0]
    torch.add(x, y, out=z)
    torch.mul(z, 2, out=x)
    return z, row + 1, before


@case
def pairwise_writes(x, y):
    k = pairs(x, y)
    before = k.sum(1)
    k += 1
    k.masked_fill_(k > 9, 0).fill_diagonal_(3)
    k[k < 2] = 0.5
    return before, k.sum(1)


@case
def pairwise_writes_through_views(x, y):
    k = pairs(x, y)
    row = k[2]
    k.diagonal().fill_(2)
    k[:] *= 2
    k[:, 0] = y[:, 0]
    k.T[5:9].zero_()
    k[torch.arange(N), x.argmax(1)] = -4.0
    return k.sum(1), row + 0


@case
def pairwise_zeros_written_through_views(x, y):
    k = torch.zeros(N, N, dtype=x.dtype)
    k[1:, 2:] = 1
    k[3] = y[:, 0]
    return k @ x


@case
def pairwise_view_as_the_target(x, y):
    k = pairs(x, y).clone()
    k[0].fill_(1)
    j = k.view(N // 2, 2 * N)
    j[1] = 5
    return k.sum(1)


@case
def pairwise_slice_read_by_torch_then_written(x, y):
    k = pairs(x, y)
    diagonal = k.diagonal()
    middle = diagonal.detach().median()
    diagonal.fill_(7)
    k *= 2
    return middle, k.sum(1), diagonal + 0


@case
def pairwise_values_written_by_index(x, y):
    k = pairs(x, y)
    k[torch.arange(N), x.argmax(1)] = y[:, 0]
    k[torch.arange(N), y.argmax(1)] -= 1
    k[x[:, 0] > 1] = 0
    k[:, y[:, 0] > 1] = y[0, 0]
    k[..., torch.tensor([3, -1, 3])] = 2
    k[x[:, 0].argmax()] = 1
    return k.sum(1)


@case
def pairwise_values_scattered(x, y):
    k = pairs(x, y)
    nearest = torch.zeros_like(k).scatter_(1, k.topk(3, largest=False).indices, 1.0)
    k.scatter_(0, y.argmax(1)[None], -2.0).index_fill_(-1, torch.tensor([5, 9]), 3.0)
    return (k * nearest).sum(1), k.sum(0)


@case
def conversions_of_pairs(x, y):
    k = pairs(x, y)
    same = torch.as_tensor(k).cpu().type(torch.float64)
    return (same * k.data).sum(1), k.new_tensor([1, 2]), k.new_empty(2).fill_(1)


@case
def table_filled_row_by_row(x, y):
    table = torch.zeros(6, N, dtype=x.dtype)
    table[0] = x[:, 0]
    for i in range(1, 6):
        table[i] = (table[i - 1][:, None] - pairs(x, y)).logsumexp(0)
    return table


@case
def stored_result_written_before_backward(x, y):
    z = pairs(x, y).logsumexp(1) + 0
    z[0] = 1
    return z


@case
def running_statistics_after_a_read(x, y):
    mean, variance = torch.randn(3, dtype=x.dtype), torch.rand(3, dtype=x.dtype)
    before = y - mean
    return F.batch_norm(x, mean, variance, training=True), before, y - mean


@case
def array_written_after_a_read(x, y):
    array, order = np.ones(3), np.array([2, 0])
    before, picked = x + torch.from_numpy(array), (y.detach() * 2)[order]
    array += 1
    order[0] = 1
    return before, picked, x * torch.from_numpy(array)


@case
def arrays_as_operands(x, y):
    z = x.detach().float() * 2
    return z + np.arange(3.0), z * np.float64(2), torch.as_tensor(np.asarray(z) + 1)


@case
def modes_inside(x, y):
    z = x * y
    with torch.no_grad():
        constant = z.sum(0)
        z.mul_(2)
        with torch.enable_grad():
            live = (x * 3).sum(0)
    return constant, constant * z, live, z.detach() * y


@case
def branch_in_inference_mode(x, y):
    z = x * y
    with torch.inference_mode():
        sign = 1 if z.median() > 0 else -1
    return z * sign


@case
def gradient_of_a_detached_value(x, y):
    z = (x * 2).detach().requires_grad_()
    return torch.autograd.grad(pairs(z, y).logsumexp(1).sum(), z, create_graph=True)[0]


@case
def gradient_of_an_intermediate(x, y):
    z = x.detach().requires_grad_() * 2
    energy = z.sin().sum()
    return torch.autograd.grad(energy if energy > 0 else -energy, z)[0]


@case
def gradient_of_an_intermediate_view(x, y):
    z = (x.detach().requires_grad_() * 2).view(-1)
    return torch.autograd.grad(z.sin().sum(), z)[0]


@case
def hook_after_a_use(x, y):
    z = x * y
    total = z.sum(0)
    if z.requires_grad:
        z.register_hook(lambda gradient: gradient * 5)
    return total


@case
def gradients_accumulated_after_a_read(x, y):
    w = torch.ones(3, dtype=x.dtype, requires_grad=True)
    (w * x.detach()).sum().backward()
    first = w.grad * 2
    (w * y.detach()).sum().backward()
    return first, w.grad + 0


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 7


@case
def custom_function_that_writes(x, y):
    before = x + 1
    return DoubleInPlace.apply(x) + DoubleInPlace.apply(x + y), before


@case
def checkpoints(x, y):
    def block(z):
        return (-pairs(z.sin(), y)).logsumexp(1).sort().values.exp()

    reentrant = checkpoint(torch.sin, x * 3, use_reentrant=x.requires_grad)
    return checkpoint(block, x * 2, use_reentrant=False), reentrant


@case
def tensors_as_sizes(x, y):
    k = (x[0, 0] * 0 + 2).long()
    return pairs(x, y).topk(k, dim=1).values, (x * y).sum(k - 1), x[:k] * 2, torch.ones(k), y[k] * 2


@case
def argument_viewed_by_a_value(x, y):
    k = (x[0, 0] * 0 + 2).long()
    x[k].add_(1)
    x[:k].mul_(2)
    z = y * 2
    z[k].zero_()
    z[k + 1 :].add_(1)
    return x.view_as(x + y), x.narrow(0, k, 2), z


@pytest.mark.filterwarnings("ignore:__array_wrap__")
@pytest.mark.parametrize("needs_gradient", [False, True], ids=["values", "gradients"])
@pytest.mark.parametrize("function", CASES)
def test_means_what_the_plain_function_means(function, needs_gradient):
    tensors, shared, flags, gradients = observe(function, needs_gradient)
    fused = lazyops.fuse(function)
    for _ in range(2):  # the second call may be a replay
        actual = observe(fused, needs_gradient)
        torch.testing.assert_close(actual[0], tensors)
        assert actual[1:3] == (shared, flags)
        torch.testing.assert_close(actual[3], gradients)


def test_gradient_passes_through_a_result_that_feeds_another():
    @lazyops.fuse
    def both(x):
        y = x * 2
        return y, y.square().sum()

    for _ in range(2):
        y, total = both(torch.ones(3, requires_grad=True))
        assert torch.autograd.grad(total, y)[0].tolist() == [4, 4, 4]
