"""Applies each of torch's operations to a pairwise value beyond a lowered workspace, and reduces the result.

The status is 1 if one is wrong or silently stores the pairs, or if under 90% of those with separate rows run.
"""

import argparse
import contextlib
import itertools
import random
import re
import sys
import textwrap
import traceback
import warnings
from collections import defaultdict
from unittest import mock

import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

import lazyops
from lazyops._errors import DTypeError
from lazyops._evaluation.strips import planning
from lazyops._frontends import in_strips
from lazyops._frontends.fuse import loops, values
from lazyops._selections import listings, selecting
from tests import stored, thresholds
from tests.op_db import judging
from tests.op_db.calls import Shown, seed_generators
from tests.op_db.running import is_dense, tensors_in

# A sample's rows are repeated so many times, each time with another factor.
COPIES = 64
SAMPLES, MIN_ELEMENTS, MAX_ELEMENTS = 3, 12, 4000
# From the best to the worst.
COMPILED, IN_STRIPS, REFUSED, WARNED, DENSE, WRONG = VERDICTS = (
    "compiled", "on strips", "refused", "stored with a warning", "silently dense", "wrong",
)  # fmt: skip


def _rows_are_separate(call, leaves, axes):
    """Found by trial: the results for two parts of the rows, side by side, are those for all."""
    first = leaves[next(iter(axes))].shape[next(iter(axes.values()))] // 2

    def on(part):
        own = [part(x, axes[k]) if k in axes else x for k, x in enumerate(leaves)]
        seed_generators()
        return tensors_in(call(own))

    try:
        whole = on(lambda x, axis: x)
        parts = [on(lambda x, axis, k=k: x.tensor_split([first], axis)[k]) for k in (0, 1)]
    except Exception:
        return False

    def joins(result, a, b, axis):
        with contextlib.suppress(RuntimeError, IndexError, AssertionError):
            torch.testing.assert_close(torch.cat([a, b], axis), result, equal_nan=True)
            return True

    return bool(whole) and all(
        any(joins(*each, axis) for axis in range(each[0].ndim)) for each in zip(whole, *parts, strict=False)
    )


def _cuts(leaves, has_pivots):
    """An axis of the first tensor, and those of the others that may go with it, by their places."""
    (place, first), *others = [(k, x) for k, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
    for axis, size in enumerate(first.shape):
        if has_pivots:  # torch trusts them, and would crash
            if axis < first.ndim - 2 and all(
                x.shape[: first.ndim - 2] == first.shape[:-2] for _, x in others
            ):
                yield {place: axis} | {k: axis for k, _ in others}
        elif size > 1:
            for own in (
                lambda x, axis=axis: axis - first.ndim + x.ndim,
                lambda x, axis=axis: axis,
                lambda x: -1,
            ):
                yield {place: axis} | {
                    k: own(x) for k, x in others if 0 <= own(x) < x.ndim and x.shape[own(x)] == size
                }


def _formula(call, axes):
    def formula(leaves, factors):
        def repeated(x, axis):
            scale = factors if x.is_floating_point() or x.is_complex() else (factors > 0).to(x.dtype)
            return (x.unsqueeze(axis) * scale[(..., *[None] * (x.ndim - axis))].to(x.dtype)).flatten(
                axis, axis + 1
            )

        totals = []
        for result in tensors_in(
            call([repeated(x, axes[k]) if k in axes else x for k, x in enumerate(leaves)])
        ):
            result = result.real + 2 * result.imag if result.is_complex() else result.double()
            for axis, size in enumerate(result.shape):  # so that an element's place matters
                result = (
                    result
                    * (2 + (torch.arange(size) + axis).double().cos())[
                        (..., *[None] * (result.ndim - 1 - axis))
                    ]
                )
            totals.append(result.nan_to_num(3, 5, 7).sum())
        return totals

    return formula


def _with_gradients(formula, leaves, factors):
    seed_generators()
    totals = formula(leaves, factors)
    wanted = [x for x in tensors_in(leaves) if x.requires_grad]
    if not wanted or not (roots := [x for x in totals if x.requires_grad]):
        return totals, list(map(torch.zeros_like, wanted))
    gradients = torch.autograd.grad(sum(roots), wanted, materialize_grads=True)
    return totals, gradients


@contextlib.contextmanager
def _watched(elements, workspace):
    """With thresholds at which the copies of a sample of so many elements are pairwise."""
    with (
        thresholds.restored(),
        mock.patch.multiple(values, SIZE_FLOOR=1, SIZE_RATIO=min(elements, COPIES) / 2),
        mock.patch.object(in_strips, "MAX_ROW_RATIO", min(elements, COPIES) / 2),
        mock.patch.multiple(selecting, PAIRWISE_RATIO=min(elements, COPIES) / 2),
        mock.patch.object(loops.Loops, "after_formula", lambda *call: None),  # to which all samples are small
        stored.watched() as sizes,
    ):
        thresholds.force(planning.Limits, workspace=workspace)
        thresholds.force(listings.Limits, small_mask=0, neighbours=0)
        yield sizes


def verdict(call, leaves, axes, copies=COPIES):
    """With a reason, or None if torch itself does not take the larger operands."""
    formula, factors = _formula(call, axes), 1 - torch.rand(copies, dtype=torch.float64) / 100
    try:
        expected = _with_gradients(formula, leaves, factors)
    except Exception:
        return None
    first, floats = leaves[next(iter(axes))], [x for x in tensors_in(call(leaves)) if x.is_floating_point()]
    # torch rounds to a narrow result, and its gradient too, where the kernels need not.
    error = max([1e-6, *(8 * torch.finfo(x.dtype).eps for x in floats)])
    pairs = first.numel() * copies
    with (
        _watched(first.numel(), pairs * first.itemsize // 2) as sizes,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", lazyops.LargeResultWarning)
        try:
            actual = _with_gradients(lazyops.fuse(formula), leaves, factors)
            torch.testing.assert_close(actual[0], expected[0], rtol=error, atol=error)
            for ours, torchs in zip(actual[1], expected[1], strict=True):
                # Where torch's own is not finite, the weights of the reduction are beyond the op's domain.
                is_known = torchs.isfinite()
                scale = 1 + (float(torchs[is_known].abs().max()) if is_known.any() else 0)
                torch.testing.assert_close(
                    ours[is_known], torchs[is_known], rtol=error, atol=error / 10 * scale
                )
        except (lazyops.UnsupportedOperationError, DTypeError) as refusal:
            return REFUSED, str(refusal).partition(". To run")[0]
        except Exception:
            return WRONG, traceback.format_exc(-2)
    if max([0, *sizes.whole, *sizes.strips]) >= pairs:
        return WARNED if any(x.category is lazyops.LargeResultWarning for x in caught) else DENSE, ""
    return IN_STRIPS if sizes.strips else COMPILED, ""


def verdicts(op, draw, dtypes):
    """For some of its samples: whether the rows are separate, the verdict and its reason."""
    dtype = next((x for x in dtypes if op.supports_dtype(x, "cpu")), None)
    has_gradient = op.supports_autograd and dtype is not torch.int64
    seed_generators()
    samples = list(op.sample_inputs_func(op, "cpu", dtype, has_gradient)) if dtype else []
    draw.shuffle(samples)
    # The pairs must outnumber the counters that select a quantile.
    found, copies = {True: [], False: []}, COPIES * (512 if "quantile" in op.name else 1)
    for sample in samples:
        leaves, tree = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        tensors = tensors_in(leaves)
        if (
            sample.kwargs.get("dropout_p")
            or not tensors
            or not all(map(is_dense, tensors))
            or not MIN_ELEMENTS <= tensors[0].numel() <= MAX_ELEMENTS
        ):
            continue

        def call(leaves, tree=tree):
            args, kwargs = tree_unflatten(leaves, tree)
            return op.op(*args, **kwargs)

        cuts = list(_cuts(leaves, re.search("lu_|ldl_", op.name)))
        separate = [axes for axes in cuts if _rows_are_separate(call, leaves, axes)]
        own = found[bool(separate)]
        tried = (
            (verdict(call, leaves, axes, copies) for axes in separate or cuts) if len(own) < SAMPLES else ()
        )
        own += itertools.islice(
            ((*x, f"{tree_map_only(torch.Tensor, Shown, tree_unflatten(leaves, tree))}") for x in tried if x),
            1,
        )
        if len(found[True]) == SAMPLES:
            break
    return found


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.op_db.pairwise", description=__doc__)
    parser.add_argument("--ops", default="", help="a pattern for their names")
    parser.add_argument("--backend", default="torch")
    parser.add_argument("--share", type=float, default=1.0, help="of the ops, drawn from the seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--dtypes", nargs="+", default=["float64", "int64", "complex128"], help="by preference"
    )
    parser.add_argument("--table", action="store_true", help="print the manual's table")
    options = parser.parse_args()
    # It takes seconds, and changes torch's settings, so no test process imports it.
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    draw, by_name = random.Random(options.seed), defaultdict(lambda: {True: [], False: []})
    ops = [op for op in op_db if re.search(options.ops, op.full_name) and draw.random() < options.share]
    for op in ops:
        # Some are not torch's interface, some give other numbers on pairs, and some give unwritten memory.
        if (
            re.match(r"_[^_]|native_|jiterator|masked\.|sparse|torch\.ops", op.name)
            or op.name in judging.RANDOM | judging.UNINITIALISED
        ):
            continue
        with lazyops.options(backend=options.backend):
            found = verdicts(op, random.Random(options.seed), [getattr(torch, x) for x in options.dtypes])
        for is_separate, each in found.items():
            by_name[op.name][is_separate] += [x[0] for x in each]
            for kind, reason, sample in {x[0]: x for x in each}.values():
                if kind in (DENSE, WRONG) or (is_separate and kind not in (COMPILED, IN_STRIPS)):
                    print(f"{kind}: {op.full_name} {reason[:400]!r} {sample[:120]}", flush=True)
    names, has_fault = defaultdict(list), False
    for name, found in sorted(by_name.items()):
        has_fault |= any(x in (DENSE, WRONG) for each in found.values() for x in each)
        if own := found[True] or found[False]:
            names[bool(found[True]), max(own, key=VERDICTS.index)].append(name)
    for (is_separate, kind), own in sorted(
        names.items(), key=lambda x: (not x[0][0], VERDICTS.index(x[0][1]))
    ):
        print(f"{'separate rows' if is_separate else 'other'}, {kind}: {len(own)}")
        if options.table:
            print(textwrap.fill(" ".join(x.replace("nn.functional.", "F.") for x in own), 120))
    run, total = (sum(len(names[True, x]) for x in kinds) for kinds in ((COMPILED, IN_STRIPS), VERDICTS))
    print(f"torch {torch.__version__}: {run} of {total} with separate rows are right and store no pairs")
    sys.exit(has_fault or not total or run < 0.9 * total)


if __name__ == "__main__":
    main()
