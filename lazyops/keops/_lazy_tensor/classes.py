"""The real and the complex class, which both libraries derive theirs from, and their reductions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ClassVar

from lazyops._errors import ShapeError
from lazyops.keops import _calls, _reductions, _settings, _terms
from lazyops.keops._calls import Job
from lazyops.keops._generic import Genred, KernelSolve
from lazyops.keops._lazy_tensor.base import Base, Lazy
from lazyops.keops._lazy_tensor.mathematics import Mathematics, unary_method
from lazyops.keops._operations import term
from lazyops.keops._terms import COLUMN, PARAMETER, ROW, Source, Variable

# An array or a pair of them, or a LazyTensor to be called.
Result = Any


def _over_pairs(name: str, meaning: str) -> Callable[..., Result]:
    def method(self: Lazy, axis: int | None = None, dim: int | None = None, **kwargs: Any) -> Result:
        return self.reduction(name, axis=axis, dim=dim, **kwargs)

    method.__doc__ = f"{meaning} over i or j."
    return method


def _over_any_axis(name: str, meaning: str) -> Callable[..., Result]:
    def method(self: Lazy, axis: int = -1, dim: int | None = None, **kwargs: Any) -> Result:
        if (axis if dim is None else dim) in (-1, self.nbatchdims + 2):
            return self._apply(name, self)
        return self.reduction(name, axis=axis, dim=dim, **kwargs)

    method.__doc__ = f"{meaning} over i or j, as an array, or along the vector, as a LazyTensor."
    return method


def _of_smallest(name: str, meaning: str) -> Callable[..., Result]:
    def method(self: Lazy, K: int, axis: int | None = None, dim: int | None = None, **kwargs: Any) -> Result:
        return self.reduction(name, opt_arg=K, axis=axis, dim=dim, **kwargs)

    method.__doc__ = f"{meaning} over i or j, in ascending order."
    return method


def _with_arguments(run: Callable[..., Result], job: Job, /, *arguments: Any, **keywords: Any) -> Result:
    if len(arguments) != (count := _terms.argument_count(job.variables)):
        raise ValueError(f"the symbolic variables take {count} arguments, but got {len(arguments)}")
    labels = [f"argument {each.origin}" for each in job.variables]
    return run(_calls.with_arguments(job, arguments, labels), **keywords)


class GenericLazyTensor(Mathematics):
    """A symbolic array with the axes (batch..., i, j, vector).

    >>> from lazyops.keops.torch import LazyTensor
    >>> x = torch.tensor([[0.0], [1.0], [3.0]])
    >>> ((LazyTensor(x[:, None, :]) - LazyTensor(x[None, :, :])) ** 2).sum(-1).sum(dim=1).tolist()
    [[10.0], [5.0], [13.0]]

    A reduction over i or j gives an array of the kind that went in, and one along the vector stays lazy.
    `x` is one of these:

    - an array of shape (..., M, 1, D) or (..., 1, N, D), or of shape (M, D) with `axis` 0 for i or 1 for j;
    - a parameter: a number, a list, or an array of shape (D,) or (..., 1, 1, D);
    - (index, dimension, category): a symbolic variable, whose data come when a reduction is called.
    """

    # The library's own.
    _routines: ClassVar[tuple[type[Genred], type[KernelSolve]]]

    def reduction(
        self,
        reduction_op: str,
        other: Any = None,
        opt_arg: int | None = None,
        axis: int | None = None,
        dim: int | None = None,
        call: bool = True,
        is_complex: bool | None = None,
        **kwargs: Any,
    ) -> Result:
        """A reduction by its name in `Genred`, with its settings and those of its call.

        With symbolic variables or `call=False` it gives a LazyTensor that runs when it is called.
        """
        operands = [self] if other is None else [self, self._lazy(other)]
        whole = self._derived(self._term, self.is_complex, *operands[1:])
        if reduction_op != "Sum" and any(each.is_complex for each in operands):
            raise TypeError(f"{reduction_op} is not defined for complex LazyTensors")
        axis = self._axis_of_pairs(reduction_op, axis if dim is None else dim)
        reduction = _reductions.checked(reduction_op, axis, opt_arg, [each.ndim for each in operands], kwargs)
        formula, variables = _terms.flatten([each._term for each in operands])
        run = functools.partial(_calls.evaluate, is_complex=self.is_complex)
        return whole._run(run, Job(formula, reduction, variables, self._arrays), call, kwargs)

    def _axis_of_pairs(self, operation: str, axis: int | None) -> int:
        first = self.nbatchdims
        if axis not in (first, first + 1, -3, -2):
            raise ShapeError(
                f"{operation} takes axis {first} (i) or {first + 1} (j) of shape {self._shape}, not {axis}"
            )
        return int(axis - first if axis >= 0 else axis + 3)

    def _run(self, run: Callable[..., Result], job: Job, call: bool, settings: dict[str, Any]) -> Result:
        """Now, or when this new LazyTensor is called."""
        settings = {name: value for name, value in settings.items() if name not in _settings.COMPILATION}
        if call and all(isinstance(each.origin, Source) for each in job.variables):
            return run(job, **self._with_defaults(settings))
        self._pending = functools.partial(_with_arguments, run, job, **settings)
        self._pending_axis = job.reduction.axis
        return self

    def _with_defaults(self, settings: dict[str, Any]) -> dict[str, Any]:
        for name in ("ranges", "backend"):
            if settings.get(name) is None and getattr(self, name) is not None:
                settings[name] = getattr(self, name)
        return settings

    def __call__(self, *args: Any, **kwargs: Any) -> Result:
        """Run a reduction that was put off, with an array for each symbolic variable."""
        if self._pending is None:
            raise ValueError(f"only a reduction can be called, not a formula of shape {self._shape}")
        return self._pending(*args, **self._with_defaults(self._pending.keywords | kwargs))

    @property
    def callfun(self) -> Genred | KernelSolve:
        """The `Genred` or `KernelSolve` of a reduction or a solve that was put off.

        `f(*args)` is `f.callfun(*args, *f.variables, **f.kwargs)`. A right-hand side that is not symbolic
        goes after `args`, and complex numbers are pairs of real ones.
        """
        job, unknown = self._put_off("callfun")
        (formula, variables), reduction = self._flattened(), job.reduction
        names, (genred, kernel_solve) = _terms.variable_names(variables), self._routines
        text, *weights = (_terms.spelled(formula, names, output) for output in range(len(formula.outputs)))
        settings: dict[str, Any] = {"axis": reduction.axis, "use_double_acc": reduction.sums_in_float64}
        if unknown is not None:
            return kernel_solve(text, [], names[unknown], **settings)
        assert reduction.name is not None
        return genred(
            text, [], reduction.name, opt_arg=reduction.k, formula2=next(iter(weights), None), **settings
        )

    @property
    def kwargs(self) -> dict[str, Any]:
        """The settings that a reduction which was put off passes to `callfun`."""
        self._put_off("kwargs")
        return self._with_defaults(dict(getattr(self._pending, "keywords", {})))

    def _put_off(self, name: str) -> tuple[Job, int | None]:
        """Its job, and the slot of a solve's unknown."""
        if self._pending is None:
            raise AttributeError(f"only a reduction with call=False or symbolic variables has {name}")
        run, job = self._pending.args
        return job, run.keywords.get("unknown")

    def _flattened(self) -> tuple[_terms.FlatTerms, list[Variable]]:
        """A reduction's has its weights too. A solve's unknown is the argument that brings the right side."""
        if self._pending is None:
            return super()._flattened()
        job, unknown = self._put_off("variables")
        variables = list(job.variables)
        if unknown is not None and isinstance(variables[unknown].origin, Source):
            variables[unknown] = variables[unknown]._replace(origin=_terms.argument_count(variables))
        return job.formula, variables

    sum, sum_reduction = _over_any_axis("Sum", "The sum"), _over_pairs("Sum", "The sum")
    min, min_reduction = _over_any_axis("Min", "The minimum"), _over_pairs("Min", "The minimum")
    max, max_reduction = _over_any_axis("Max", "The maximum"), _over_pairs("Max", "The maximum")
    __min__, __max__ = min, max
    argmin = _over_any_axis("ArgMin", "The first position of the minimum")
    argmax = _over_any_axis("ArgMax", "The first position of the maximum")
    argmin_reduction = _over_pairs("ArgMin", "The first position of the minimum")
    argmax_reduction = _over_pairs("ArgMax", "The first position of the maximum")
    min_argmin = min_argmin_reduction = _over_pairs("Min_ArgMin", "The minimum and its position")
    max_argmax = max_argmax_reduction = _over_pairs("Max_ArgMax", "The maximum and its position")
    Kmin = Kmin_reduction = _of_smallest("KMin", "The K smallest values")
    argKmin = argKmin_reduction = _of_smallest("ArgKMin", "The positions of the K smallest values")
    Kmin_argKmin = Kmin_argKmin_reduction = _of_smallest(
        "KMin_ArgKMin", "The K smallest values and their positions"
    )

    def logsumexp(
        self, axis: int | None = None, dim: int | None = None, weight: Any = None, **kwargs: Any
    ) -> Result:
        """log(sum(weight * exp(self))) over i or j, with no overflow."""
        if weight is not None:
            kwargs["other"] = weight
        return self.reduction("LogSumExp", axis=axis, dim=dim, **kwargs)

    def sumsoftmaxweight(
        self, weight: Any, axis: int | None = None, dim: int | None = None, **kwargs: Any
    ) -> Result:
        """sum(weight * softmax(self)) over i or j."""
        return self.reduction("SumSoftMaxWeight", weight, axis=axis, dim=dim, **kwargs)

    logsumexp_reduction, sumsoftmaxweight_reduction = logsumexp, sumsoftmaxweight

    def __matmul__(self, v: Any, **kwargs: Any) -> Result:
        """This matrix of scalars times an array of shape (N,) or (..., N, E)."""
        self._arrays.require(v, "the right operand of @")
        length = v.shape[-2:][0] if v.ndim else None
        if self.ndim != 1 + self.is_complex or length is None or self.nj not in (None, length):
            raise ShapeError(
                f"@ takes a LazyTensor of shape (..., M, N) and an array of shape (N,) or (..., N, E), "
                f"but got {self.shape} and {tuple(v.shape)}"
            )
        columns = v[:, None] if v.ndim == 1 else v
        product = self * (self._classes[False](columns, COLUMN) if v.ndim <= 2 else v[..., None, :, :])
        out = kwargs.get("out")
        if v.ndim == 1 and out is not None and out.ndim == 1:
            kwargs["out"] = out[:, None]
        result = product.sum(product.nbatchdims + 1, **kwargs)
        return result.reshape(-1) if v.ndim == 1 and not isinstance(result, Base) else result

    def matvec(self, v: Any) -> Result:
        """`self @ v`. With `rmatvec`, `shape` and `dtype`, it is what SciPy's `aslinearoperator` needs."""
        return self @ v

    def rmatvec(self, v: Any) -> Result:
        """The adjoint times v."""
        transposed = self.t()
        return (transposed.conj() if self.is_complex else transposed) @ v

    def solve(self, other: Any, var: Lazy = None, call: bool = True, **kwargs: Any) -> Result:
        """The x with `alpha x + sum(self * x) = other`, for a symmetric positive definite matrix.

        With a symbolic variable `var`, in which this formula is linear, `alpha x + sum(self) = other`.
        It takes the settings of `KernelSolve` and those of its call.
        """
        is_matrix = not isinstance(other, Base) and getattr(other, "ndim", None) == 2
        other = self._classes[False](other, ROW) if is_matrix else self._lazy(other)
        if self.is_complex or other.is_complex:
            raise TypeError("solve is not defined for complex LazyTensors")
        if other._term.name != "Var" or other.axis == PARAMETER:
            raise ValueError(
                f"the right-hand side must be an array (M, D), a Vi or a Vj, but has shape {other._shape}"
            )
        if var is None:
            # Its data are only a name for it.
            unknown = _terms.variable(Source(None), other.ndim, 1 - other.axis)
            formula_term = term("Mult", self._term, unknown)
        elif isinstance(var, Base) and var._term.name == "Var" and var.axis != PARAMETER:
            unknown, formula_term = var._term, self._term
        else:
            raise ValueError("var must be a variable, Vi or Vj")
        formula, variables = _terms.flatten([formula_term])
        if unknown.parameters not in variables or not formula_term.dim == unknown.dim == other.ndim:
            raise ShapeError(
                f"the formula must use the unknown, and both must have the right-hand side's dimension, "
                f"but the three have dimensions {formula_term.dim}, {unknown.dim} and {other.ndim}"
            )
        slot, axis = variables.index(unknown.parameters), unknown.parameters.category
        variables[slot] = other._term.parameters._replace(category=axis)
        reduction = _reductions.checked("Sum", axis, None, [other.ndim], kwargs)
        job = Job(formula, reduction, variables, self._arrays)
        run = functools.partial(_calls.solve, unknown=slot)
        return self._derived(formula_term, False, other)._run(run, job, call, kwargs)


class ComplexGenericLazyTensor(GenericLazyTensor):
    """A LazyTensor of complex numbers. `ndim` and `_shape` count their real and imaginary parts."""

    is_complex = True

    real = property(unary_method("ComplexReal", "The real part."))
    imag = property(unary_method("ComplexImag", "The imaginary part."))
    angle = unary_method("ComplexAngle", "The argument.")
    conj = unary_method("Conj", "The conjugate.")


def variable(
    lazy_tensor: type[GenericLazyTensor], category: int, x_or_ind: Any, dim: int | None = None
) -> Lazy:
    """A LazyTensor that is indexed by i (`Vi`), by j (`Vj`) or by neither (`Pm`).

    `Vi(x)` and `Vj(x)` wrap an array of shape (M, D), and `Pm(x)` a number or a vector. With an index and a
    dimension, as in `Vi(0, 3)`, the variable is symbolic.
    """
    return lazy_tensor(x_or_ind, category) if dim is None else lazy_tensor((x_or_ind, dim, category))
