"""A result's error against float64, and the most that the accuracy promise allows."""

import torch

from benchmarks.workloads import expanded_distances

CHECKED_ROWS = 64
CHECKED_PAIRS = 2**29
REFERENCE_ELEMENTS = 2**27
PROMISED_ERRORS = {torch.float32: 1e-5, torch.float64: 1e-12}
# What rounding may do to a float32 sum of about a hundred squares.
DISTANCE_ROUNDING = 2e-6


def error_and_allowance(workload, inputs, cotangent, result):
    if workload.picks:
        return _wrong_picks(*inputs, result), 0.0
    if workload.backward:
        sampled = [_rows_of(gradient, _spaced(gradient)) for gradient in result]
    else:
        axis = workload.row_axis
        sampled = [_rows_of(result, _spaced(result, axis), axis) if workload.row_inputs else result]

    def dense(dtype):
        if workload.backward:
            return _sampled_gradients(workload, inputs, cotangent, dtype)
        return [_sampled_result(workload, inputs, dtype)]

    def error(candidates):
        errors = [
            (each.double() - truth).norm() / truth.norm()
            for each, truth in zip(candidates, exact, strict=True)
        ]
        return torch.stack(errors).max().item()

    exact = dense(torch.float64)
    own, promised = error(sampled), PROMISED_ERRORS[inputs[0].dtype]
    return own, promised if own <= promised else max(promised, 4 * error(dense(inputs[0].dtype)))


def _sampled_result(workload, inputs, dtype):
    by_row, whole = inputs[: workload.row_inputs], _cast(inputs[workload.row_inputs :], dtype)
    if not by_row:
        return workload.dense(*whole)
    axis = workload.row_axis
    elements = whole[0].numel() if whole else by_row[0][0].numel()
    parts = [
        workload.dense(*(_rows_of(each, rows, axis).to(dtype) for each in by_row), *whole)
        for rows in _in_chunks(_spaced(by_row[0], axis), elements)
    ]
    return torch.cat(parts, axis)


def _sampled_gradients(workload, inputs, cotangent, dtype):
    """A row of x takes part in one row of the pairs, and a row of the other tensors in one column."""
    x, *others = _cast([each for each in inputs if torch.is_tensor(each)], dtype)
    parameters, cotangent = inputs[1 + len(others) :], cotangent.to(dtype)

    def gradients(tensors, weights):
        tensors = [tensor.detach().requires_grad_() for tensor in tensors]
        return torch.autograd.grad(workload.dense(*tensors, *parameters), tensors, weights)

    by_row = [
        gradients([x[rows], *others], cotangent[rows])[0]
        for rows in _in_chunks(_spaced(x), others[0].numel())
    ]
    is_summed = cotangent.shape[1] == 1
    by_column = [
        gradients(
            [x, *(other[columns] for other in others)], cotangent if is_summed else cotangent[:, columns]
        )[1:]
        for columns in _in_chunks(_spaced(others[0]), x.numel())
    ]
    return [torch.cat(by_row), *map(torch.cat, zip(*by_column, strict=True))]


def _wrong_picks(x, y, picks):
    """The fraction that are repeated, or farther than the true one of their rank by more than rounding."""
    per_row = max(len(y), picks[0].numel() * y.shape[1])
    rows = _spaced(x, count=CHECKED_PAIRS // per_row)
    x, y, picks = x[rows].double(), y.double(), picks[rows].long().view(len(rows), -1)
    if picks.min() < 0 or picks.max() >= len(y):
        return 1.0

    def distances(indices):
        return ((x[:, None] - y[indices]) ** 2).sum(-1)

    # The expansion only chooses. The distances that are compared are direct.
    best = distances(expanded_distances(x, y).topk(picks.shape[1], largest=False).indices).sort().values
    farther = distances(picks) > best * (1 + DISTANCE_ROUNDING)
    repeated = picks.sort().values.diff() == 0
    return (farther.sum() + repeated.sum()).item() / picks.numel()


def _spaced(tensor, axis=0, count=CHECKED_ROWS):
    length = tensor.shape[axis]
    count = min(count, length)
    return torch.arange(count, device=tensor.device) * (length - 1) // max(count - 1, 1)


def _in_chunks(rows, elements_per_row):
    return rows.split(max(REFERENCE_ELEMENTS // elements_per_row, 1))


def _rows_of(tensor, rows, axis=0):
    return tensor[(slice(None),) * axis + (rows,)]


def _cast(values, dtype):
    return [value.to(dtype) if torch.is_tensor(value) else value for value in values]
