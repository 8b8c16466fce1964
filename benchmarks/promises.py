"""The promises on accuracy and memory, as limits for a measured call."""

import math

import torch

HALVES = (torch.float16, torch.bfloat16)
PROMISED_ERRORS = {torch.float32: 1e-5, torch.float64: 1e-12}
FEW_ELEMENTS = 32
MEMORY_FACTOR = 4
WORKSPACE_BYTES = {"cuda": 512 * 2**20, "cpu": 64 * 2**20}


def relative_error(result, truth, norm=None):
    if result.shape != truth.shape:
        return math.inf
    difference = (result.double() - truth).norm()
    error = (difference / (norm or truth.norm())).item() if difference else 0.0
    return math.inf if math.isnan(error) else error


def allowed_error(dtype, dense_error, elements):
    if dtype not in HALVES:
        return max(PROMISED_ERRORS[dtype], 4 * dense_error)
    # Over a few elements, dense torch's roundings may vanish by luck.
    rounding = torch.finfo(dtype).eps / 2 if elements < FEW_ELEMENTS else PROMISED_ERRORS[torch.float32]
    return max(rounding, 2 * dense_error)


def allowed_bytes(data_bytes, device):
    workspace = WORKSPACE_BYTES[device.type]
    if device.type == "cuda":
        workspace = min(workspace, torch.cuda.get_device_properties(device).total_memory // 16)
    return MEMORY_FACTOR * data_bytes + workspace
