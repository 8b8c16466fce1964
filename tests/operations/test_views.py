"""Reshapes, windows, triangles and joins. Basic indexing is in test_indexing.py."""

import itertools
import math
import re

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from tests.operations.test_elementwise import DTYPES
from tests.oracle import assert_same


def numbered(*shape):
    return torch.arange(1.0, math.prod(shape) + 1).reshape(shape)


def check_view(view, *tensors):
    result = view(*map(LazyTensor, tensors))
    assert type(result) is LazyTensor
    assert_same(result, view(*tensors))


VIEWS = {
    "reshape": lambda x: x.reshape(4, -1, 3),
    "reshape of strides": lambda x: x.permute(2, 0, 1)[1:, :, ::2].reshape(shape=(2, 1, 15)),
    "reshape of a broadcast": lambda x: x[:, :1].expand(3, 4, 6).reshape([9, 8]),
    "reshape twice": lambda x: x.reshape(8, 9).T.reshape(6, 12).flip(1).reshape_as(x),
    "view": lambda x: x.view(size=(2, 36)).view(-1).view_as(x),
    "flatten": lambda x: x.mT.flatten(start_dim=0, end_dim=-2),
    "unflatten": lambda x: x.unflatten(dim=-1, sizes=(-1, 1, 2)),
    "unfold": lambda x: x.unfold(dimension=2, size=3, step=2).unfold(0, 2, 1),
    "unfold of a reshape": lambda x: x.flatten().unfold(0, 17, 5),
    "diagonal": lambda x: x.diagonal(offset=-1, dim1=2, dim2=0),
    "narrow": lambda x: x.narrow(dim=-1, start=-4, length=3),
    "select": lambda x: x.select(dim=1, index=-1),
    "movedim": lambda x: x.movedim(source=(0, -1), destination=(1, 0)),
    "swapaxes": lambda x: x.swapaxes(axis0=0, axis1=2).swapdims(dim0=0, dim1=1),
    "squeeze": lambda x: x[:1, :, :1, None].squeeze(0, 2),
    "repeat": lambda x: x.repeat(2, 1, 3, 2),
    "repeat by name": lambda x: x.repeat(repeats=(1, 2, 1)),
    "tril": lambda x: x.tril(diagonal=1),
    "triu": lambda x: x.triu(-1),
    "cat": lambda x: torch.cat([x, x[:, :1], x[:, :0], x.flip(1), x[:, 2:]], dim=1),
    "stack": lambda x: torch.stack((x, -x, x * x), dim=-2),
}


@pytest.mark.parametrize("name", VIEWS)
def test_of_a_tensor_and_of_pairs_that_are_reduced(target, name):
    view = VIEWS[name]
    check_view(view, numbered(3, 4, 6))
    a, b = numbered(3, 1, 6), numbered(4, 6) * 20
    assert_same(view(LazyTensor(a) - b).sum(-1), view(a - b).sum(-1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(target, dtype):
    x = torch.randint(0, 3, (4, 6)).to(dtype)
    check_view(lambda x: torch.cat([x.T.reshape(4, 6).tril(), x[:2, :3].repeat(1, 2).triu(1)]), x)


@pytest.mark.parametrize("length", [7, 8, 9, 15, 16, 17, 31, 32, 33, 255, 256, 257])
def test_lengths_around_the_tiles(target, length):
    check_view(lambda x: torch.cat([x.T.reshape(2, length), x[:, 1:]], 1), numbered(2, length))


def test_every_reshape_of_twelve_elements():
    shapes = [(12,), (3, 4), (4, 3), (2, 1, 6), (2, 3, 2), (1, 6, 2, 1)]
    for old, new in itertools.product(shapes, repeat=2):
        check_view(lambda x, new=new: x.flip(0).reshape(new), numbered(*old))


@pytest.mark.parametrize("offset", [-(2**40), -4, -3, -1, 0, 4, 5, 2**40])
def test_diagonals_to_the_corners_and_beyond(target, offset):
    x = numbered(3, 5)
    kept = torch.arange(5) - torch.arange(3)[:, None]
    assert_same(LazyTensor(x).diagonal(offset), x[kept == offset])
    assert_same(LazyTensor(x).tril(offset), x * (kept <= offset))
    assert_same(LazyTensor(x).triu(offset), x * (kept >= offset))


def test_what_is_left_out_does_not_leak(target):
    x = torch.tensor([[1, math.nan], [-math.inf, 2]])
    check_view(lambda x: torch.cat([x.tril(), x.triu(), x]), x)


def test_no_dimensions(target):
    for view in (
        lambda x: x.reshape(1, -1).reshape(()),
        lambda x: x.flatten(),
        lambda x: x.unfold(0, 1, 1),
        lambda x: x.unfold(-1, 0, 2),
        lambda x: x.movedim(0, -1).transpose(0, -1).t().flip(0).squeeze(0),
        lambda x: x.repeat(2, 3),
        lambda x: x.repeat(()),
        lambda x: torch.stack([x, x + 1], -1),
    ):
        check_view(view, torch.tensor(3.0))


def test_empty(target):
    for view in (
        lambda x: x.reshape(-1, 5),
        lambda x: x.reshape(4, 0, 2),
        lambda x: x.flatten(),
        lambda x: x.unflatten(0, (2, -1)),
        lambda x: x.unflatten(1, (-1, 1)),
        lambda x: x.unfold(0, 0, 1),
        lambda x: x.unfold(1, 2, 1),
        lambda x: x.diagonal(1),
        lambda x: x.narrow(1, 3, 0),
        lambda x: x.repeat(2, 2),
        lambda x: x.tril(1),
        lambda x: torch.cat([x, x], 1),
        lambda x: torch.cat([x.flatten(), torch.ones(2, 3), x]),
        lambda x: torch.stack([x, x], 1),
    ):
        check_view(view, torch.empty(0, 3))
    check_view(lambda x: x.repeat(0, 2), numbered(2, 3))


def test_joins_promote_and_take_any_operand(target):
    x, n = numbered(2, 3).half(), torch.arange(6).view(2, 3)
    assert_same(lazyops.cat([n > 2, LazyTensor(n), x], -1), torch.cat([n > 2, n, x], -1))
    assert_same(lazyops.stack([x, x.bfloat16()]), torch.stack([x, x.bfloat16()]))
    assert_same(lazyops.cat([x]), x)
    assert_same(lazyops.stack(list(numbered(20, 3)), 1), numbered(20, 3).T)


def test_a_huge_view_stores_nothing(target):
    index = lazyops.arange(2**17).to(target[1])
    pairs = index[:, None] * 2**17 + index
    assert_same(pairs.flatten()[-3:], torch.arange(2**34 - 3, 2**34))
    assert_same(pairs.tril().reshape(2**18, -1)[-3, -2:], torch.tensor([2**34 - 2**17 - 2, 0]))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x.reshape(4, 2),
        lambda x: x.reshape(-1, 4),
        lambda x: x.reshape(-1, -1),
        lambda x: x.reshape(-2, -3),
        lambda x: x.reshape(0, -1),
        lambda x: x.flatten(1, 0),
        lambda x: x.flatten(2),
        lambda x: x.unflatten(1, (2, 2)),
        lambda x: x.unflatten(1, ()),
        lambda x: x.unfold(1, 4, 1),
        lambda x: x.unfold(1, 2, 0),
        lambda x: x.diagonal(0, 1, -1),
        lambda x: x.narrow(1, 2, 2),
        lambda x: x.narrow(1, -4, 1),
        lambda x: x.narrow(1, 1, -1),
        lambda x: x.select(0, 2),
        lambda x: x.movedim((0, 1), (0,)),
        lambda x: x.movedim((0, 0), (0, 1)),
        lambda x: x.repeat(2),
        lambda x: x.repeat(1, -1),
        lambda x: torch.cat([x, x.T]),
        lambda x: torch.cat([x, x[0]]),
        lambda x: torch.cat([x, x], 2),
        lambda x: torch.stack([x, x[:1]]),
        lambda x: torch.stack([x, x], 3),
    ],
)
def test_a_mistake_raises_what_torch_does_and_shows_the_shape(mistake):
    with pytest.raises((RuntimeError, IndexError)) as torchs:
        mistake(torch.ones(2, 3))
    with pytest.raises(torchs.type, match=re.escape("(2, 3)")):
        mistake(LazyTensor(torch.ones(2, 3)))


def test_too_few_dimensions_or_pieces():
    single = LazyTensor(torch.tensor(1.0))
    for mistake in (
        single[None].tril,
        single[None].diagonal,
        single.unbind,
        lambda: single.select(0, 0),
        lambda: single.narrow(0, 0, 1),
        lambda: single.unflatten(0, (1, 1)),
        lambda: lazyops.cat([single, single]),
    ):
        with pytest.raises((RuntimeError, IndexError), match=r"shapes? \((1,)?\)"):
            mistake()
    for join in (lazyops.cat, lazyops.stack):
        with pytest.raises(ValueError, match="no tensors"):
            join([])


def test_bits_are_not_viewed_as_another_dtype():
    x = torch.ones(3)
    with pytest.raises(TypeError, match=r"use to\(\)"):
        LazyTensor(x).view(torch.int32)
    assert_same(lazyops.fuse(lambda x: (x + 1).view(torch.int32))(x), (x + 1).view(torch.int32))
