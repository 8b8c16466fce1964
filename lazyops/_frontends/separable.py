"""Which rows each of torch's operators treats separately. It follows from the operator's definition."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from lazyops._graph import Shape
from lazyops._graph.opaque import Rows

# From the arguments by name, and the shapes of the tensors among them and of the results.
Rule = Callable[[Mapping[str, Any], Mapping[str, Shape], Sequence[Shape]], list[Rows]]


def _listed(dims: Any) -> Sequence[int]:
    return dims if isinstance(dims, Sequence) else [dims]


def _shared(
    axes: Sequence[int | None], shapes: Collection[Shape], results: Sequence[int | None]
) -> list[Rows]:
    """The rows at these axes of the operands, which broadcast, unless their lengths disagree."""
    sizes = [1 if axis is None else shape[axis] for axis, shape in zip(axes, shapes, strict=True)]
    if len(set(sizes) - {1}) != 1:
        return []
    return [
        Rows(
            tuple(axis if size > 1 else None for axis, size in zip(axes, sizes, strict=True)), tuple(results)
        )
    ]


def _along(dims: Callable[[Mapping[str, Any]], Any], whole: Collection[str] = (), leading: str = "") -> Rule:
    """It works along some axes, which its results keep or drop.

    The `whole` operands serve every row. The axes of the `leading` one come first in the results.
    """

    def rule(
        arguments: Mapping[str, Any], shapes: Mapping[str, Shape], results: Sequence[Shape]
    ) -> list[Rows]:
        first, given = next(iter(shapes.values())), dims(arguments)
        if given is None or not first:
            return []
        worked = {dim % len(first) for dim in _listed(given)}
        added, found = len(shapes.get(leading, ())), []
        cut = [name for name, shape in shapes.items() if shape and name not in (*whole, leading)]
        for place, axis in enumerate(axis for axis in range(len(first)) if axis not in worked):
            if all(len(shapes[name]) == len(first) and shapes[name][axis] == first[axis] for name in cut):
                own = [added + (axis if len(shape) - added == len(first) else place) for shape in results]
                found += _shared([axis if name in cut else None for name in shapes], shapes.values(), own)
        return found

    return rule


def _batched(*cores: int) -> Rule:
    """Its operands have so many last axes of their own, and by default none. The others broadcast."""

    def rule(
        arguments: Mapping[str, Any], shapes: Mapping[str, Shape], results: Sequence[Shape]
    ) -> list[Rows]:
        every = (*cores, *[0] * len(shapes))
        ranks = [max(len(shape) - core, 0) for shape, core in zip(shapes.values(), every, strict=False)]
        rank, found = max(ranks), []
        for axis in range(rank):
            axes = [own if (own := axis - rank + each) >= 0 else None for each in ranks]
            for rows in _shared(axes, shapes.values(), [axis] * len(results)):
                length = max(
                    shape[k] for shape, k in zip(shapes.values(), rows.operands, strict=True) if k is not None
                )
                # A result may be empty, if it was not asked for. Any other must have the rows.
                places = tuple(axis if shape[axis : axis + 1] == (length,) else None for shape in results)
                if all(place is not None or 0 in shape for place, shape in zip(places, results, strict=True)):
                    found.append(rows._replace(results=places))
        return found

    return rule


pointwise = _batched()
# Beside those that torch marks so.
POINTWISE = {"special_ndtri", "special_spherical_bessel_j0", "special_erfcx"}


def _solving(
    arguments: Mapping[str, Any], shapes: Mapping[str, Shape], results: Sequence[Shape]
) -> list[Rows]:
    """The right side is a vector if its shape says so, and strips must not change that."""
    matrices, sides = shapes.values()
    if len(sides) == 1 or sides == matrices[:-1]:
        return _batched(2, 1)(arguments, shapes, results)
    found = _batched(2, 2)(arguments, shapes, results) if len(sides) + 1 != len(matrices) else []
    return found + _right_sides(1)(arguments, shapes, results) * (len(sides) + 1 != len(matrices))


def _right_sides(position: int) -> Rule:
    """Each column of this operand is a system of its own, or each row if the unknown is on the left."""

    def rule(
        arguments: Mapping[str, Any], shapes: Mapping[str, Shape], results: Sequence[Shape]
    ) -> list[Rows]:
        back = 1 if arguments.get("left", True) else 2
        axes = [len(shape) - back if k == position else None for k, shape in enumerate(shapes.values())]
        return _shared(axes, shapes.values(), [len(results[0]) - back])

    return rule


def _either(*rules: Rule) -> Rule:
    return lambda *call: [rows for rule in rules for rows in rule(*call)]


def _samples(*names: str) -> Rule:
    """The first axis of these operands is a batch. The others are parameters."""

    def rule(
        arguments: Mapping[str, Any], shapes: Mapping[str, Shape], results: Sequence[Shape]
    ) -> list[Rows]:
        return _shared([0 if name in names else None for name in shapes], shapes.values(), [0] * len(results))

    return rule


def _is_plain(arguments: Mapping[str, Any], axis: int, width: int) -> bool:
    """Whether each window along a spatial axis is one element, and each element has one."""

    def setting(name: str, default: int) -> Any:
        values = arguments.get(name) or [default]
        return values[axis % len(values)] if isinstance(values, list | tuple) else values

    padding = setting("padding", 0)
    return bool(
        width == 1 == setting("stride", 1)
        and padding in (0, "same", "valid")
        and not setting("output_padding", 0)
    )


def _convolution(
    arguments: Mapping[str, Any], shapes: Mapping[str, Shape], results: Sequence[Shape]
) -> list[Rows]:
    signal, weight, *_ = shapes.values()
    start = len(signal) - len(weight) + 2
    axes = [0] * (start == 2) + [
        start + k for k, width in enumerate(weight[2:]) if _is_plain(arguments, k, width)
    ]
    return [
        rows
        for axis in axes
        for rows in _shared([axis, *[None] * (len(shapes) - 1)], shapes.values(), [axis])
    ]


def _planes(spatial: int) -> Rule:
    """Pooling and resampling take each sample and channel on its own."""

    def rule(
        arguments: Mapping[str, Any], shapes: Mapping[str, Shape], results: Sequence[Shape]
    ) -> list[Rows]:
        found, shape = (
            _batched(*[spatial] * len(shapes))(arguments, shapes, results),
            next(iter(shapes.values())),
        )
        # Indices count within a whole plane.
        if len(results) == len(shapes) == 1 and (kernel := arguments.get("kernel_size")):
            plain = (k for k in range(spatial) if _is_plain(arguments, k, kernel[k % len(kernel)]))
            found += [
                rows
                for k in plain
                for axis in [len(shape) - spatial + k]
                for rows in _shared([axis], [shape], [axis])
            ]
        return found

    return rule


def _transformed(arguments: Mapping[str, Any]) -> Any:
    if arguments["dim"] is None and arguments.get("s") is not None:
        return range(-len(arguments["s"]), 0)
    return arguments["dim"]


def _dim(arguments: Mapping[str, Any]) -> Any:
    return arguments.get("dim")


_KINDS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
_MATRIX_FUNCTIONS = (
    "cholesky", "cholesky_ex", "det", "eig", "eigh", "eigvals", "eigvalsh", "inv", "inv_ex", "ldl_factor",
    "ldl_factor_ex", "lu", "lu_factor", "lu_factor_ex", "matrix_exp", "matrix_rank", "pinv", "qr", "slogdet",
    "svd", "svdvals", "cond",
)  # fmt: skip
_POOLS = (
    "avg_pool{}d", "max_pool{}d", "max_pool{}d_with_indices", "adaptive_avg_pool{}d", "adaptive_max_pool{}d",
    "upsample_nearest{}d", "_upsample_nearest_exact{}d",
)  # fmt: skip
_RESAMPLINGS = {
    "upsample_linear1d": 1, "upsample_bilinear2d": 2, "upsample_bicubic2d": 2, "_upsample_bilinear2d_aa": 2,
    "_upsample_bicubic2d_aa": 2, "upsample_trilinear3d": 3, "max_unpool2d": 2, "max_unpool3d": 3,
}  # fmt: skip

# By the operator's name. An operator that is here takes strips before any decomposition.
RULES: dict[str, Rule] = {
    **dict.fromkeys(("median", "nanmedian", "mode", "kthvalue", "topk"), _along(_dim)),
    # The compiler has these for real numbers alone.
    **dict.fromkeys(("prod", "cumprod", "logcumsumexp"), _along(_dim)),
    **dict.fromkeys(("quantile", "nanquantile"), _along(_dim, leading="q")),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), _along(_dim)),
    **dict.fromkeys(("index_add", "index_copy", "index_fill", "index_reduce"), _along(_dim, whole=["index"])),
    **{f"fft_{kind}{count}": _along(_transformed) for kind in _KINDS for count in ("", "2", "n")},
    "stft": _along(lambda arguments: -1, whole=["window"]),
    **{f"linalg_{name}": _batched(2) for name in _MATRIX_FUNCTIONS},
    **dict.fromkeys(("cholesky", "cholesky_inverse", "logdet"), _batched(2)),
    "linalg_solve": _solving,
    "linalg_solve_triangular": _either(_batched(2, 2), _right_sides(1)),
    "linalg_lu_solve": _either(_batched(2, 1, 2), _right_sides(2)),
    "linalg_ldl_solve": _either(_batched(2, 1, 2), _right_sides(2)),
    "cholesky_solve": _either(_batched(2, 2), _right_sides(0)),
    "triangular_solve": _batched(2, 2),
    "linalg_householder_product": _batched(2, 1),
    "ormqr": _batched(2, 1, 2),
    "lu_unpack": _batched(2, 1),
    **dict.fromkeys(
        ("convolution", *(f"conv{kind}{k}d" for kind in ("", "_transpose") for k in "123")), _convolution
    ),
    **{name.format(spatial): _planes(spatial) for name in _POOLS for spatial in (1, 2, 3)},
    **{name: _planes(spatial) for name, spatial in _RESAMPLINGS.items()},
    "group_norm": _samples("input"),
    "grid_sampler": _samples("input", "grid"),
}
