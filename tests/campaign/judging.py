"""Whether results agree with dense float64 torch.

A formula may be ill-conditioned, or jump where two values nearly tie. So the oracle also runs in the
formula's own dtypes, and several times with noise of the size of rounding errors. How far those runs stray
bounds the error of each element. A formula that never rounds must be matched exactly.
"""

import torch

from tests.campaign.cases import Dense
from tests.oracle import TOLERANCE, assert_same, widened

NOISE = {torch.float64: 1e-15, torch.float32: 4e-7}
SPREADS_ALLOWED = 8
# Inputs and weights are of the order of 1, and torch's slope of a saturated sigmoid or tanh is exactly 0.
NEGLIGIBLE_GRADIENT = 1e-3
# A rare jump may show in none of the first runs, so a difference gets a second look.
RUNS = (4, 60)


def with_gradients(case, function, tensors):
    """The results, and then the gradient to each float input."""
    if not case.gradient:
        return list(function(tensors))
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    results, wanted = list(function(leaves)), [x for x in leaves if x.requires_grad]
    values = [x for x in results if x.requires_grad]
    if not values:
        return results + [torch.zeros_like(x) for x in wanted]
    weights = [
        ((torch.arange(x.numel(), device=x.device) * 5 % 7 - 2) / 4).to(x.dtype).view(x.shape) for x in values
    ]
    gradients = torch.autograd.grad(values, wanted, weights, materialize_grads=True)
    return [x.detach() for x in (*results, *gradients)]


class _Reference(Dense):
    def scan(self, x, name, dim, reverse):
        """torch's `logcumsumexp` turns a NaN gradient into 0, so a term of 0 carries it."""
        result = super().scan(x, name, dim, reverse)
        if name == "logcumsumexp" and x.requires_grad:
            result = result + super().scan(0 * x.nan_to_num(0, 0, 0), "cumsum", dim, reverse)
        return result


class _Uses(dict):
    """Each use of a value rounds its own part of the gradient, so that those of x / x do not cancel."""

    def __init__(self, values, rounded):
        super().__init__(values)
        self.rounded = rounded

    def __getitem__(self, name):
        x = super().__getitem__(name)
        if x.requires_grad:
            x = x.view_as(x)
            x.register_hook(lambda gradient: None if gradient is None else self.rounded(gradient))
        return x


class Oracle:
    def __init__(self, case):
        self.case, self.spelling, self.tensors = case, _Reference("cpu"), case.tensors("cpu")
        self.dtypes, self.flag_shapes, self.rounding_steps = {}, {}, set()
        self.numbers = torch.Generator("cpu").manual_seed(0)
        self.native = self._run(self.tensors, self._native_step)
        self.exact = self._in_float64(self._exact_step)
        self.others = [self.native]

    def check(self, actual):
        """Returns the share of elements that the oracle could decide."""
        actual = self._with_flags([x.cpu() for x in actual])
        assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in self.native]
        for runs in RUNS if self.rounding_steps or self.case.gradient else (0,):
            self.others += [self._in_float64(self._noisy_step) for _ in range(runs + 1 - len(self.others))]
            faults, decided = zip(*(self._compare(k, x) for k, x in enumerate(actual)), strict=True)
            if not any(faults):
                return sum(decided) / len(decided)
        raise AssertionError("; ".join(filter(None, faults)))

    def _compare(self, position, actual):
        exact, is_gradient = self.exact[position], position >= len(self.case.outputs)
        if actual.numel() == 0:
            return None, 1.0
        others = torch.stack([widened(run[position]) for run in self.others])
        finite = exact.to(actual.dtype).isfinite() & others.isfinite().all(0)
        agreed = _same(others, exact).all(0)
        if actual.is_floating_point() and (self.rounding_steps or is_gradient):
            # Where dense torch has no finite gradient, it is often 0 times infinity from a branch not taken.
            must_equal = agreed & ~finite & (not is_gradient)
            spread = (others - exact).abs().amax(0)
            excess = ((actual - exact).abs() - SPREADS_ALLOWED * spread - 1e-35).clamp(min=0).where(finite, 0)
            # torch rounds a gradient to the dtype of each value that it passes.
            dtypes = (
                x if is_gradient else torch.promote_types(x, torch.float32)
                for x in self.dtypes.values()
                if x.is_floating_point
            )
            tolerance = max(TOLERANCE[x] for x in (actual.dtype, *dtypes))
            allowed = tolerance * (_norm(exact[finite]) + is_gradient * NEGLIGIBLE_GRADIENT)
            wrong = (must_equal & ~_same(actual, exact)) | ~(excess <= allowed)
            if not _norm(excess) <= allowed:
                wrong |= excess == excess.max()
            decided = must_equal | (finite & (spread <= 0.01 * exact.abs() + allowed))
        else:
            wrong, decided = agreed & ~_same(actual, exact), agreed
        if not wrong.any():
            return None, decided.double().mean().item()
        at = tuple(wrong.nonzero()[0].tolist())
        what = f"{'gradient' if is_gradient else 'result'} {position}"
        return f"{what} has {wrong.sum()} wrong: {actual[at].item()} for {exact[at].item()} at {at}", 0.0

    def _run(self, tensors, evaluate):
        def outputs(leaves):
            return map(self.case.values(self.spelling, leaves, evaluate).get, self.case.outputs)

        with torch.device("cpu"):
            return self._with_flags(with_gradients(self.case, outputs, tensors))

    def _with_flags(self, results):
        """The length of a `nonzero` depends on rounding, so its positions are turned back into flags."""
        for position, name in enumerate(self.case.outputs):
            if name in self.flag_shapes:
                flags = torch.zeros(self.flag_shapes[name], dtype=torch.bool, device="cpu")
                flags[tuple(results[position].T)] = len(results[position]) > 0
                assert_same(results[position], flags.nonzero())
                results[position] = flags
        return results

    def _in_float64(self, evaluate):
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            return self._run(list(map(widened, self.tensors)), evaluate)
        finally:
            torch.set_default_dtype(default)

    def _native_step(self, name, step, values):
        result = self.spelling.evaluate(step, values)
        self.dtypes[name] = result.dtype
        if step.is_nonzero:
            self.flag_shapes[name] = values[step.operands[0]].shape
        return result

    def _exact_step(self, name, step, values):
        result, operands = widened(self.spelling.evaluate(step, values)), map(values.get, step.operands)
        may_round = step.rounding == "always" or (
            step.rounding == "off grid" and not _on_grid(result, *operands)
        )
        is_rounded = result.is_floating_point() and not _same(result.to(self.dtypes[name]), result).all()
        if result.is_floating_point() and (may_round or (is_rounded and self.dtypes[name].itemsize == 2)):
            self.rounding_steps.add(name)
        return result

    def _noisy_step(self, name, step, values):
        if name not in self.rounding_steps:
            return widened(self.spelling.evaluate(step, values))
        dtype = torch.promote_types(self.dtypes[name], torch.float32)
        operands = _Uses(
            {each: self._shaken(values[each], dtype) for each in step.operands},
            lambda gradient: self._shaken(gradient, dtype),
        )
        result = self._shaken(widened(self.spelling.evaluate(step, operands)), dtype)
        if "softmax" in step.text and (scores := values[step.operands[0]]).requires_grad:
            # Its gradient is a difference, which only in torch's order is exactly 0 for a sole winner.
            nothing = (scores - scores.detach()).nan_to_num()
            result = result + result.detach().nan_to_num(0, 0, 0) * (self._shaken(nothing, dtype) - nothing)
        limits, size = torch.finfo(dtype), result.detach().abs()
        return result * torch.where(size > limits.max, torch.inf, ~(size < limits.tiny) | (size == 0))

    def _shaken(self, x, dtype):
        if not x.is_floating_point():
            return x
        return x * (
            1 + NOISE[dtype] * torch.randn(x.shape, generator=self.numbers, dtype=torch.float32).double()
        )


def _same(a, b):
    return (a == b) | (a.isnan() & b.isnan())


def _norm(x):
    scale = x.abs().max().clamp(min=1e-300) if x.numel() else 1
    return (x / scale).norm() * scale


def _on_grid(*tensors):
    finite = (x.detach().double().nan_to_num(0, 0, 0) for x in tensors)
    return all((x * 256).frac().eq(0).all() and x.abs().lt(4096).all() for x in finite)
