"""Neighbours of torch's samples, with one argument changed. Many are mistakes, which must stay errors."""

import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from lazyops._frontends import torch_functions
from lazyops._frontends.torch_functions.factories import FACTORIES

DTYPES = (
    torch.bool, torch.uint8, torch.int32, torch.int64, torch.bfloat16, torch.float32, torch.float64,
    torch.complex64,
)  # fmt: skip
NUMBERS = (0, 1, -1, 2, -3, 7, 300, 0.0, 0.5, -0.5, 1.5, 2.0, True, False, 1j, None)


def is_compiled(op):
    """The others only run in torch, which bad arguments may crash."""
    name = op.name.replace("nn.functional.", "nn.").replace("linalg.", "linalg_").removeprefix("special.")
    names = (name, name.removeprefix("nn."), name.replace("logsigmoid", "log_sigmoid"))
    return name in FACTORIES or any(map(torch_functions.is_known, names))


def _other_tensor(data, draw):
    choices = [
        *[lambda: data.to(draw.choice(DTYPES))] * 4,
        lambda: data[None],
        lambda: data[..., None],
        lambda: data[0],
        lambda: data[..., :1],
        lambda: data[..., :0],
        lambda: data[1:],
        lambda: data.flatten()[0],
        lambda: data.flatten()[0].to(draw.choice(DTYPES)),
    ]
    return draw.choice(choices if data.ndim and data.numel() else choices[:6])()


def _other(value, draw):
    if isinstance(value, torch.Tensor):
        return _other_tensor(value, draw) if draw.random() < 0.85 else draw.choice(NUMBERS)
    if isinstance(value, torch.dtype):
        return draw.choice(DTYPES)
    number = draw.choice(NUMBERS)
    return torch.tensor(number) if number is not None and draw.random() < 0.15 else number


def spoilt(arguments, draw):
    """Without gradients, as torch's backward formulas do not expect mixed dtypes."""
    values, structure = tree_flatten(tree_map_only(torch.Tensor, torch.detach, arguments))
    places = [k for k, value in enumerate(values) if not isinstance(value, str | torch.device)]
    if places:
        place = draw.choice(places)
        values[place] = _other(values[place], draw)
    return tree_unflatten(values, structure)
