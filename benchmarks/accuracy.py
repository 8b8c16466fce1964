"""A result's error against float64, and the most that the accuracy promise allows."""

import torch

from benchmarks.promises import HALVES, PROMISED_ERRORS, allowed_error, relative_error
from benchmarks.sampling import rows_of, sample, spaced

REFERENCE_ELEMENTS = 2**27


def error_and_allowance(workload, inputs, cotangent, result):
    if workload.mistakes:
        return workload.mistakes(*inputs, result), 0.0
    if workload.backward:
        sampled = [sample(gradient, workload.row_axis) for gradient in result]
    else:
        sampled = [sample(result, workload.row_axis) if workload.row_inputs else result]

    def dense(dtype):
        if not workload.backward:
            return [_sampled_result(workload, inputs, dtype)]
        if workload.row_inputs == len(inputs):
            return _gradients_of_independent_rows(workload, inputs, cotangent, dtype)
        return _pairwise_gradients(workload, inputs, cotangent, dtype)

    def error(candidates):
        errors = [
            (each.double() - truth).norm() / truth.norm()
            for each, truth in zip(candidates, exact, strict=True)
        ]
        return torch.stack(errors).max().item()

    exact, dtype = dense(torch.float64), inputs[0].dtype
    own = error(sampled)
    if dtype in HALVES:
        return own, torch.finfo(dtype).eps  # torch scans in halves, so its error would excuse too much
    promised = PROMISED_ERRORS[dtype]
    return own, promised if own <= promised else max(promised, 4 * error(dense(dtype)))


def beside_dense(workload, inputs, results):
    """The worst error of a fused workload's value and gradients, and the worst of dense torch's own."""
    if workload.mistakes:
        wrong = workload.mistakes(*inputs, *results)
        return {"error": wrong, "accurate": not wrong}
    exact, is_covered = workload.reference(inputs, results, torch.float64)

    def errors(value, *gradients):
        pairs = [(value[is_covered], exact[0][is_covered]), *zip(gradients, exact[1:], strict=True)]
        return [relative_error(*pair) for pair in pairs]

    own, dense = errors(*results), errors(*workload.reference(inputs, results)[0])
    is_accurate = all(
        error <= allowed_error(inputs[0].dtype, theirs, truth.numel())
        for error, theirs, truth in zip(own, dense, exact, strict=True)
    )
    return {"error": max(own), "dense_error": max(dense), "accurate": is_accurate}


def _sampled_result(workload, inputs, dtype):
    by_row, whole = inputs[: workload.row_inputs], _cast(inputs[workload.row_inputs :], dtype)
    if not by_row:
        return workload.dense(*whole)
    axis = workload.row_axis
    elements = whole[0].numel() if whole else by_row[0][0].numel()
    parts = [
        workload.dense(*(rows_of(each, rows, axis).to(dtype) for each in by_row), *whole)
        for rows in _in_chunks(spaced(by_row[0], axis), elements)
    ]
    return torch.cat(parts, axis)


def _gradients_of_independent_rows(workload, inputs, cotangent, dtype):
    leaves = [sample(each, workload.row_axis).to(dtype).requires_grad_() for each in inputs]
    weights = sample(cotangent, workload.row_axis).to(dtype)
    return torch.autograd.grad(workload.dense(*leaves), leaves, weights)


def _pairwise_gradients(workload, inputs, cotangent, dtype):
    """A row of x takes part in one row of the pairs, and a row of the other tensors in one column."""
    x, *others = _cast([each for each in inputs if torch.is_tensor(each)], dtype)
    parameters, cotangent = inputs[1 + len(others) :], cotangent.to(dtype)

    def gradients(tensors, weights):
        tensors = [tensor.detach().requires_grad_() for tensor in tensors]
        return torch.autograd.grad(workload.dense(*tensors, *parameters), tensors, weights)

    by_row = [
        gradients([x[rows], *others], cotangent[rows])[0] for rows in _in_chunks(spaced(x), others[0].numel())
    ]
    is_summed = cotangent.shape[1] == 1
    by_column = [
        gradients(
            [x, *(other[columns] for other in others)], cotangent if is_summed else cotangent[:, columns]
        )[1:]
        for columns in _in_chunks(spaced(others[0]), x.numel())
    ]
    return [torch.cat(by_row), *map(torch.cat, zip(*by_column, strict=True))]


def _in_chunks(rows, elements_per_row):
    return rows.split(max(REFERENCE_ELEMENTS // elements_per_row, 1))


def _cast(values, dtype):
    return [value.to(dtype) if torch.is_tensor(value) else value for value in values]
