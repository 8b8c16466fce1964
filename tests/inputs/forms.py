"""The forms in which users hold the same values. Each function takes a plain tensor."""

import tempfile

import numpy as np
import torch


def _flipped(array):
    return np.flip(array) if array.ndim else array


def big_endian(x):
    return x.numpy().astype(x.numpy().dtype.newbyteorder(">"))


def backwards(x):
    return _flipped(_flipped(x.numpy()).copy())


def unaligned(x):
    memory = np.zeros(x.nbytes + 1, np.uint8)
    array = memory[1:].view(x.numpy().dtype).reshape(x.shape)
    array[...] = x.numpy()
    return array


def record_field(x):
    records = np.zeros(x.shape, [("value", x.numpy().dtype), ("flag", np.uint8)])
    records["value"] = x.numpy()
    return records["value"]


def read_only(x):
    array = x.numpy().copy()
    array.flags.writeable = False
    return array


def memory_map(x):
    """A write to it would end the process."""
    with tempfile.TemporaryFile() as file:
        x.numpy().tofile(file)
        return np.memmap(file, x.numpy().dtype, "r", shape=tuple(x.shape))


def with_gaps(x):
    return torch.stack([x, torch.zeros_like(x)], -1)[..., 0]


def negative_bit(x):
    return torch.complex(x, -x).conj().imag if x.is_floating_point() else x


def from_inference_mode(x):
    with torch.inference_mode():
        return x.clone()


def unsigned(dtype):
    return lambda x: x.numpy().astype(dtype) if x.dtype is torch.int64 else x.numpy()


ARRAYS = {
    "read-only": read_only,
    "memory map": memory_map,
    "Fortran order": lambda x: x.numpy().copy(order="F"),
    "array with gaps": lambda x: with_gaps(x).numpy(),
    "backwards": backwards,
    "big-endian": big_endian,
    "big-endian backwards": lambda x: _flipped(big_endian(x.flip(list(range(x.ndim))))),
    "unaligned": unaligned,
    "record field": record_field,
    "uint16": unsigned(np.uint16),
    "uint64": unsigned(np.uint64),
}
TENSORS = {
    "tensor with gaps": with_gaps,
    "parameter": lambda x: torch.nn.Parameter(x.clone(), x.is_floating_point()),
    "negative bit": negative_bit,
    "inference": from_inference_mode,
}
