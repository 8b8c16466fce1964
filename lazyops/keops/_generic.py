"""Reductions and linear systems from formula strings: `Genred`, `KernelSolve` and `generic_*`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from lazyops._errors import ShapeError
from lazyops.keops import _calls, _parsing, _reductions, _terms
from lazyops.keops._arrays import Arrays
from lazyops.keops._terms import CATEGORY_NAMES, PARAMETER


class _Routine:
    _arrays: ClassVar[Arrays]

    def __init__(
        self,
        formula: str,
        aliases: Sequence[str],
        reduction_op: str = "Sum",
        axis: int = 0,
        dtype: Any = None,
        opt_arg: int | None = None,
        formula2: str | None = None,
        cuda_type: Any = None,
        dtype_acc: str = "auto",
        use_double_acc: bool = False,
        sum_scheme: str = "auto",
        enable_chunks: bool = True,
        rec_multVar_highdim: Any = False,
        use_fast_math: bool = True,
    ) -> None:
        formulas = [formula] if formula2 is None else [formula, formula2]
        settings = {"dtype_acc": dtype_acc, "use_double_acc": use_double_acc, "sum_scheme": sum_scheme}
        self._parsed = parsed = _parsing.parse(formulas, aliases)
        reduction = _reductions.checked(reduction_op, axis, opt_arg, parsed.dims, settings)
        self._job = _calls.Job(parsed.formula, reduction, parsed.variables, self._arrays)
        named = {each: f" ({name})" for name, each in parsed.names.items()}
        self._labels = [f"argument {each.origin}{named.get(each, '')}" for each in parsed.variables]
        self.formula, self.aliases = formula, list(aliases)
        self.reduction_op, self.axis, self.opt_arg = reduction_op, axis, opt_arg
        self.nargs = _terms.argument_count(parsed.variables)

    def _bound(self, arguments: Sequence[Any]) -> _calls.Job:
        if len(arguments) != self.nargs:
            raise ValueError(f"the formula takes {self.nargs} arguments, but got {len(arguments)}")
        return _calls.with_arguments(self._job, arguments, self._labels)


class Genred(_Routine):
    """A reduction of a formula string, to be called with one array for each alias.

    >>> from lazyops.keops.torch import Genred
    >>> x = torch.tensor([[0.0], [1.0], [3.0]])
    >>> Genred("SqDist(x, y)", ["x = Vi(1)", "y = Vj(1)"], axis=1)(x, x).tolist()
    [[10.0], [5.0], [13.0]]

    `axis=1` reduces over j and `axis=0` over i. `opt_arg` is the K of "KMin" and its like, and `formula2`
    the weights of "LogSumExp" and "SumSoftMaxWeight". Sums run in float64 with `dtype_acc="float64"`,
    `use_double_acc` or `sum_scheme="kahan_scheme"`. The other settings have no effect.
    """

    def __call__(
        self, *args: Any, backend: str = "auto", device_id: int = -1, ranges: Any = None, out: Any = None
    ) -> Any:
        """The reduction, as an array, or as a pair for values with indices.

        A Vi has shape (..., M, D), a Vj (..., N, D) and a Pm (..., D). Leading axes broadcast.

        With `backend="auto"` host arrays run on the GPU if there is one, unless `config.gpu_available` is set
        to false or a lazyops backend is chosen. "CPU", "GPU" and its like, and `device_id`, name the device.
        The result is on the device of the data.
        """
        job = self._bound(args)
        return _calls.evaluate(job, backend=backend, device_id=device_id, ranges=ranges, out=out)


class KernelSolve(_Routine):
    """Solves `alpha a + sum(formula) = b` for the variable a that is named `varinvalias`.

    The formula must be linear in it, symmetric and positive definite. A call passes b in its place.
    """

    def __init__(
        self,
        formula: str,
        aliases: Sequence[str],
        varinvalias: str,
        axis: int = 0,
        dtype_acc: str = "auto",
        use_double_acc: bool = False,
        sum_scheme: str = "auto",
        enable_chunks: bool = True,
        rec_multVar_highdim: Any = None,
        dtype: Any = None,
        cuda_type: Any = None,
        use_fast_math: bool = True,
        opt_arg: int | None = None,
    ) -> None:
        accumulator: dict[str, Any] = {"dtype_acc": dtype_acc, "use_double_acc": use_double_acc}
        super().__init__(formula, aliases, "Sum", axis, opt_arg=opt_arg, sum_scheme=sum_scheme, **accumulator)
        parsed, self.varinvalias = self._parsed, varinvalias
        unknown = _parsing.alias(varinvalias, 0)[1] if "(" in varinvalias else parsed.names.get(varinvalias)
        if unknown is None or unknown not in parsed.variables:
            raise ValueError(f"varinvalias is {varinvalias!r}, which is not among the aliases {self.aliases}")
        if unknown.category == PARAMETER or unknown.dim != parsed.dims[0]:
            raise ShapeError(
                f"the unknown must be a Vi or a Vj of the formula's dimension, {parsed.dims[0]}, "
                f"but {varinvalias} is a {CATEGORY_NAMES[unknown.category]}({unknown.dim})"
            )
        self._unknown = parsed.variables.index(unknown)

    def __call__(
        self,
        *args: Any,
        backend: str = "auto",
        device_id: int = -1,
        alpha: float = 1e-10,
        eps: float = 1e-6,
        ranges: Any = None,
    ) -> Any:
        """The solution, by conjugate gradients until the residual's root mean square is below `eps`."""
        job = self._bound(args)
        return _calls.solve(
            job, self._unknown, backend=backend, device_id=device_id, alpha=alpha, eps=eps, ranges=ranges
        )


def shortcut(
    genred: type[Genred], reduction_op: str, formula: str, output: str, *aliases: str, **settings: Any
) -> Genred:
    """A `Genred` with the reduction that this function's name says.

    `output` is an alias for the result: "a = Vi(K)" reduces over j, and keeps K terms in an ArgKMin.
    """
    _, result = _parsing.alias(output, 0)
    if result.category == PARAMETER:
        raise ValueError(f"the output must be a Vi or a Vj, not {output!r}")
    if reduction_op == "ArgKMin":
        settings["opt_arg"] = result.dim
    return genred(formula, aliases, reduction_op, axis=1 - result.category, **settings)
