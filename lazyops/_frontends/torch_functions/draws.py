"""torch's functions that draw random numbers. Their distributions are torch's, and their numbers are not."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from lazyops._compat.torch_internals import without_torch_functions
from lazyops._errors import DTypeError, SettingError, ShapeError, Unsupported
from lazyops._frontends.methods.binning import read
from lazyops._frontends.torch_functions.general import Lazy
from lazyops._graph import Node, leaves, sampling
from lazyops._graph.elementwise import apply, cast, widened
from lazyops._graph.expression import Expression, number_of
from lazyops._graph.shapes import axis_of

Sampler = Callable[[sampling.Source, torch.dtype], Node]

# Up to so many, a fraction of 53 bits gives each its share to a millionth.
MAX_INTEGERS = 2**32


def _source(like: Lazy, generator: torch.Generator | None) -> sampling.Source:
    return sampling.Source(like._node.shape, like.device, generator)


def _floats(name: str, dtype: torch.dtype) -> torch.dtype:
    if not dtype.is_floating_point:
        raise DTypeError(f"{name} needs floats, but got {dtype}")
    return dtype


def _number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if not isinstance(number := number_of(value), int | float):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not low <= number <= high:
        raise SettingError(f"{name} must be between {low} and {high}, not {number}")
    return number


def drawn(
    sampler: Sampler,
    shape: Any,
    dtype: Any = None,
    device: Any = None,
    generator: torch.Generator | None = None,
    **options: Any,
) -> Node:
    """With the keywords of `torch.rand`."""
    if any(value not in (None, False, torch.strided, torch.preserve_format) for value in options.values()):
        raise Unsupported("it needs memory of its own")
    dtype = _floats("a random tensor", leaves.supported(dtype or torch.get_default_dtype(), shape))
    return sampler(sampling.Source(tuple(shape), torch.device(device or "cpu"), generator), dtype)


def _like(sampler: Sampler) -> Callable[..., Lazy]:
    def like(x: Lazy, *, dtype: Any = None, device: Any = None, **options: Any) -> Lazy:
        device = x.device if device is None else device
        return x._wrap(drawn(sampler, x.shape, dtype or x.dtype, device, **options))

    return like


def _randint_like(x: Lazy, *bounds: int, dtype: Any = None, **options: Any) -> Lazy:
    given = [0, *bounds, *(options.pop(name) for name in ("low", "high") if name in options)]
    (low, high), dtype = map(operator.index, given[-2:]), dtype or x.dtype
    with without_torch_functions():  # torch checks the bounds, with a generator that nobody shares
        torch.randint(low, high, [1], dtype=dtype, device="cpu", generator=torch.Generator())
    if high - low > MAX_INTEGERS:
        raise Unsupported(f"it is lazy for at most {MAX_INTEGERS} integers")
    unit = _like(sampling.uniform)(x, dtype=torch.float64, **options)
    return ((unit * (high - low)).long() + low).to(dtype)


def _flat_in(parameter: Lazy, sample: Lazy) -> Lazy:
    """As in torch, a sample gives its parameters a gradient of zero."""
    return sample.where(True, parameter)


def dropout(x: Lazy, p: float = 0.5, training: bool = True) -> Lazy:
    if not isinstance(training, bool):
        raise Unsupported("it needs a bool for training")
    if not (p := _number("dropout: p", p, 0, 1)) or not training:
        return x
    if p < 1:
        _floats("dropout", x.dtype)
    return x._wrap(sampling.dropout(x._node, p))


def _bernoulli(x: Lazy, p: Any = None, *, generator: torch.Generator | None = None) -> Lazy:
    """Without `p`, the probabilities are `x`."""
    if p is None:
        return _flat_in(x, _bernoulli(x, x, generator=generator))
    if isinstance(p, Expression):
        _floats("bernoulli", p.dtype)
        p = p.expand(x.shape)._node  # type: ignore[attr-defined]
    else:
        p = _number("bernoulli: p", p, 0, 1)
    return x._wrap(cast(sampling.bernoulli(_source(x, generator), p), x.dtype))


def _normal(mean: Any, std: Any = 1.0, *, generator: torch.Generator | None = None) -> Lazy:
    if not isinstance(std, Expression):
        std = _number("normal: std", std, 0)
    _floats("normal", (mean if isinstance(mean, Expression) else std).dtype)
    both = mean + std
    noise = both._wrap(sampling.normal(_source(both, generator), both.dtype))
    return _flat_in(both, (mean + std * noise).detach())


def _gumbel_softmax(x: Lazy, tau: Any = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Lazy:
    noise = apply("log", sampling.exponential(_source(x, None), _floats("gumbel_softmax", x.dtype)))
    scores = (x - x._wrap(cast(noise, x.dtype))) / tau
    soft = scores.softmax(dim)
    if not hard:
        return soft
    axis = axis_of("gumbel_softmax", dim, x.shape)
    is_chosen = scores.argmax(axis, True, lazy=True) == x._wrap(leaves.positions(x.shape[axis], axis, x.ndim))
    return is_chosen.to(x.dtype) + (soft - soft.detach())


def _multinomial(
    x: Lazy, num_samples: int, replacement: bool = False, *, generator: torch.Generator | None = None
) -> Lazy:
    """The winners of a race with exponential times. With replacement each sample has a race of its own."""
    _floats("multinomial", x.dtype)
    if x.ndim not in (1, 2) or not x.shape[-1]:
        raise ShapeError(f"multinomial: it needs a vector or a matrix with classes, not {tuple(x.shape)}")
    _number("multinomial: num_samples", num_samples, 1, math.inf if replacement else x.shape[-1])
    rates = x._wrap(widened(x.detach()._node))
    is_sound = (rates.isfinite() & (rates >= 0)).all(-1, lazy=True) & (rates > 0).any(-1, lazy=True)
    if not read(is_sound.all(lazy=True)._node)[0]:
        raise SettingError(
            "multinomial: probabilities must be finite and not negative, and not all 0 in a row"
        )
    if replacement:
        rates = rates[..., None, :].expand(*x.shape[:-1], num_samples, -1)
    times = x._wrap(sampling.exponential(_source(rates, generator), rates.dtype))
    scores = (rates / times).where(rates > 0, -1)
    return scores.argmax(-1, lazy=True) if replacement else scores.topk(num_samples, lazy=True).indices


def _fill_uniform(x: Lazy, low: float = 0, to: float = 1, *, generator: Any = None, **named: float) -> Lazy:
    low = _number("uniform_: from", named.pop("from", low))
    to = _number("uniform_: to", to, low)
    if named:
        raise TypeError(f"uniform_ takes no {', '.join(named)}")
    unit = x._wrap(sampling.uniform(_source(x, generator), _floats("uniform_", x.dtype)))
    if (low, to) == (0, 1):
        return unit
    value = unit * (to - low) + low
    return value.where(value < to, low)  # rounding may reach the end that is excluded


def _fill_normal(x: Lazy, mean: float = 0, std: float = 1, *, generator: Any = None) -> Lazy:
    mean, std = _number("normal_: mean", mean), _number("normal_: std", std, 0)
    return x._wrap(sampling.normal(_source(x, generator), _floats("normal_", x.dtype))) * std + mean


def _fill_exponential(x: Lazy, lambd: float = 1, *, generator: Any = None) -> Lazy:
    rate = _number("exponential_: lambd", lambd, math.ulp(0))
    return x._wrap(sampling.exponential(_source(x, generator), _floats("exponential_", x.dtype))) / rate


LAZY: dict[str, Callable[..., Any]] = {
    "nn.dropout": dropout,
    "dropout": lambda x, p, train: dropout(x, p, train),
    "rand_like": _like(sampling.uniform),
    "randn_like": _like(sampling.normal),
    "randint_like": _randint_like,
    "bernoulli": _bernoulli,
    "normal": _normal,
    "nn.gumbel_softmax": _gumbel_softmax,
}
REDUCING: dict[str, Callable[..., Any]] = {"multinomial": _multinomial}
NAMES = {*LAZY, *REDUCING}
# The new contents of a value that is written to.
FILLS: dict[str, Callable[..., Lazy]] = {
    "bernoulli_": lambda x, p=0.5, **options: _bernoulli(x, p, **options),
    "uniform_": _fill_uniform,
    "normal_": _fill_normal,
    "exponential_": _fill_exponential,
}
