"""The table of elementwise ops. Unless a comment says otherwise, each means what torch's function does.

The C backend calls `NAME_f32` or `NAME_f64` from `emit/c/c_math*.h`, and the torch backend `torch.NAME`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .dtypes import HALVES, SUPPORTED

ANY = frozenset(SUPPORTED)
FLOATS = frozenset(dtype for dtype in ANY if dtype.is_floating_point)
NUMBERS, BITS = ANY - {torch.bool}, ANY - FLOATS
INTEGERS = NUMBERS & BITS
LETTERS = {"b": {torch.bool}, "i": INTEGERS, "f": {torch.float32}, "h": set(HALVES)}


class Op(NamedTuple):
    # A letter for each operand. Those marked x share one dtype, and the others are in `LETTERS`.
    takes: str
    # What x may be. The graph converts integers to floats for an op that takes only floats.
    among: frozenset[torch.dtype]
    # The function that Triton calls, unless the op is an operator or `triton_ops.py` spells it out.
    triton: str = ""
    # If not set, the dtype of its last operand.
    gives: torch.dtype | None = None
    # Whether its last operand may come any number of times.
    repeats: bool = False
    # Whether an error in the last bit of a float can change its result by far more.
    jumps: bool = False
    # Whether a GPU inlines it with its branches: hundreds of instructions, and about 50 ms to compile.
    is_long: bool = False

    def result(self, given: Sequence[torch.dtype]) -> torch.dtype | None:
        """None if it does not take these."""
        takes = self.takes.ljust(len(given), self.takes[-1]) if self.repeats else self.takes
        pairs = list(zip(takes, given, strict=False))
        is_shared = len({dtype for letter, dtype in pairs if letter == "x"}) <= 1
        is_allowed = all(dtype in LETTERS.get(letter, self.among) for letter, dtype in pairs)
        return (self.gives or given[-1]) if len(given) == len(takes) and is_shared and is_allowed else None


COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
DIVISIONS = ("floor_divide", "remainder", "quotient", "fmod")

# Formulas have these, and every emitter prints them.
PRIMITIVES = {
    **dict.fromkeys(sorted(COMPARISONS), Op("xx", ANY, gives=torch.bool, jumps=True)),
    **dict.fromkeys(("add", "mul", "minimum", "maximum"), Op("xx", ANY)),
    **dict.fromkeys(("and", "or", "xor"), Op("xx", BITS)),
    "not": Op("x", BITS),
    "where": Op("bxx", ANY),
    "neg": Op("x", NUMBERS),
    "abs": Op("x", NUMBERS, "tl.abs"),
    "sub": Op("xx", NUMBERS),
    "rounded_sub": Op("xx", FLOATS, "libdevice.sub_rn"),  # no product is fused into it
    "div": Op("xx", FLOATS),
    "quotient": Op("xx", INTEGERS),  # rounds toward zero
    "fmod": Op("xx", NUMBERS, "libdevice.fmod", jumps=True),
    "pow": Op("xx", NUMBERS, "libdevice.pow", is_long=True),
    "floor": Op("x", FLOATS, "tl.floor", jumps=True),
    "ceil": Op("x", FLOATS, "tl.ceil", jumps=True),
    "round": Op("x", FLOATS, "libdevice.rint", jumps=True),
    "trunc": Op("x", FLOATS, "libdevice.trunc", jumps=True),
    **{op: Op("x", FLOATS, f"tl.{op}") for op in ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "erf")},
    **{op: Op("x", FLOATS, f"libdevice.{op}") for op in ("expm1", "log10", "log1p", "asin", "acos", "atan")},
    **{op: Op("x", FLOATS, f"libdevice.{op}") for op in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    **{op: Op("xx", FLOATS, f"libdevice.{op}") for op in ("atan2", "hypot", "copysign")},
    "sin": Op("x", FLOATS, "tl.sin", is_long=True),
    "cos": Op("x", FLOATS, "tl.cos", is_long=True),
    "tan": Op("x", FLOATS, "libdevice.tan", is_long=True),
    "erfc": Op("x", FLOATS, "libdevice.erfc"),
    "erfinv": Op("x", FLOATS, "libdevice.erfinv", is_long=True),
    "lgamma": Op("x", FLOATS, "libdevice.lgamma", is_long=True),
}

# Formulas have these too, and `elementwise.py` spells them in primitives.
SPELLED = {
    **dict.fromkeys(("floor_divide", "remainder"), Op("xx", NUMBERS, jumps=True)),
    **dict.fromkeys(("bitwise_left_shift", "bitwise_right_shift"), Op("xx", INTEGERS)),
    **dict.fromkeys(("xlogy", "logaddexp"), Op("xx", FLOATS)),
    **dict.fromkeys(("clamp_min", "clamp_max"), Op("xx", ANY)),
    "sigmoid": Op("x", FLOATS),
    "relu": Op("x", NUMBERS),
    "sign": Op("x", NUMBERS, jumps=True),
    "norm_root": Op("x", FLOATS),  # sqrt, with a slope of 0 at 0
    "log_scaled": Op("x", FLOATS),  # log, with a finite slope at 0
    "mix_bits": Op("xx", frozenset({torch.int32})),  # a hash, which is one to one in each operand
}
# The same bits in another dtype. Formulas and expressions have them.
BITCASTS = {
    "f32_to_bits": Op("x", frozenset({torch.float32}), gives=torch.int32, jumps=True),
    "f64_to_bits": Op("x", frozenset({torch.float64}), gives=torch.int64, jumps=True),
    "bits_to_f32": Op("x", frozenset({torch.int32}), gives=torch.float32),
    "bits_to_f64": Op("x", frozenset({torch.int64}), gives=torch.float64),
}
OF_FORMULAS = PRIMITIVES | SPELLED | BITCASTS
# A step with one of these gives its one operand its own dtype. Only a cast rounds.
CONVERSIONS = ("cast", "alias", "candidates")

# Expressions have the primitives, `cast`, and these, which passes make for the backends that print them.
OF_EXPRESSIONS = PRIMITIVES | {
    **BITCASTS,
    **dict.fromkeys(("shift_left", "shift_right"), Op("xx", INTEGERS)),  # by less than the width
    "larger": Op("xx", NUMBERS, "tl.maximum"),  # the maximum, where neither is NaN
    "smaller": Op("xx", NUMBERS, "tl.minimum"),
    "fmin": Op("xx", FLOATS, "tl.minimum"),
    "add_product": Op("xxx", FLOATS),  # a + b * c, rounded once
    "rounded_add": Op("xx", FLOATS, "libdevice.add_rn"),  # no product is fused into it
    "rounded_mul": Op("xx", FLOATS, "libdevice.mul_rn"),  # it is fused into no sum
    "fast_div": Op("ff", FLOATS),  # good to about 2 ulp
    "fast_sqrt": Op("f", FLOATS, "tl.sqrt"),  # likewise
    "fast_log1p": Op("f", FLOATS),  # likewise, from 0 to 1
    "within_float32": Op("x", FLOATS),  # the nearest normal float32, unless it is 0, infinite or NaN
    "power_of_two": Op("f", FLOATS),  # its size, rounded down to one
    "upper_half": Op("f", FLOATS),  # a float32 rounded toward zero to a bfloat16's bits
    "hashed": Op("fi", INTEGERS),  # a hash of a value's bits and its position
    # The place on the curve of a cell of so many bits an axis.
    "hilbert": Op("ii", INTEGERS, gives=torch.int64, repeats=True),
    "if_any": Op("bx", INTEGERS),  # the number if any flag in the tile is set, or else 0
    **dict.fromkeys(("tile_min", "tile_max"), Op("x", INTEGERS)),  # over all the lanes of a tile
    "tile_mean": Op("x", FLOATS),
    "tile_number": Op("x", INTEGERS),  # that of the program, along the axis of which this is the length
    "ranges": Op("xxix", INTEGERS),  # the stop of a loop over a block mask: see `ranges.marker`
    "stop_of_range": Op("xx", INTEGERS),  # where the range ends that a tile of rows by terms lies in
    **dict.fromkeys(("group_min", "group_max"), Op("ix", FLOATS)),  # over so many adjacent terms
    "of_whole_row": Op("x", FLOATS),  # marks a value whose folds cover a whole row, and not one part
    # On the tensor cores, where a row of floats is the sum of its pieces, which are rows of halves.
    "inner_product": Op("hh", FLOATS, gives=torch.float32, repeats=True),  # of two rows' pieces
    "outer_product": Op("ifh", FLOATS, gives=torch.float32, repeats=True),  # a weight in i pieces, by a row
    "scaled_product": Op("fh", FLOATS, gives=torch.float32, repeats=True),  # a weight in float16, by a row
    "scaled_pieces": Op("fh", FLOATS, gives=torch.float32, repeats=True),  # a scale times the sum of pieces
}
MATRIX_PRODUCTS = frozenset({"inner_product", "outer_product", "scaled_product"})
# Ops whose value is one for a whole tile, though their first operand has a value in each lane.
ACROSS_TILE = frozenset({"if_any", "tile_min", "tile_max"})
