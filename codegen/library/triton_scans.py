"""How the blocks of a scan pass on their totals for a look-back, and how flags are counted in bytes."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..ir import Expr, dtypes
from ..ir.tasks import words_in
from .source import Definitions, indented

_SEND = """\
    \"\"\"A word holds 32 bits of the value above a 1, which tells a reader without a fence.\"\"\"
    bits = value.to({integer}, bitcast=True).to(tl.int64)
    tl.atomic_xchg(slot, (bits << 32) | 1, wanted, sem="relaxed")"""
_SEND_HIGH_HALF = (
    '    tl.atomic_xchg(slot + tl.num_programs(0), (bits >> 32 << 32) | 1, wanted, sem="relaxed")'
)
RUNNING_COUNT = """\
    \"\"\"A thread's eight flags share one integer, so that one scan across the lanes serves all.\"\"\"
    shift = 8 * tl.arange(0, 8)[:, None]
    packed = tl.sum(tl.reshape(flags, (8, 128)).to(tl.int64) << shift, 0)
    within = (tl.cumsum(packed, 0)[None, :] >> shift).to(tl.int32) & 255
    totals = tl.broadcast_to((tl.sum(packed) >> shift).to(tl.int32) & 255, (8, 128))
    return tl.reshape(within + tl.cumsum(totals, 0) - totals, (1024,))"""
MIRRORED = """\
    \"\"\"Reverses every four adjacent lanes, which lie in one thread.\"\"\"
    even, odd = tl.split(tl.reshape(x, (x.numel // 4, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return tl.reshape(tl.join(tl.join(fourth, second), tl.join(third, first)), x.shape)"""
LAST = """\
    \"\"\"Along the first axis. A sum of integers costs nothing where a thread has them all.\"\"\"
    bits = x.to(tl.int64 if x.dtype.primitive_bitwidth == 64 else tl.int32, bitcast=True)
    is_last = tl.reshape(tl.arange(0, x.numel), x.shape) >= x.numel - x.numel // x.shape[0]
    return tl.sum(tl.where(is_last, bits, 0), 0).to(x.dtype, bitcast=True)"""
SHIFTED = """\
    \"\"\"Moves x by one place along the first axis, to make room for `first`.\"\"\"
    place = tl.reshape(tl.arange(0, x.numel), x.shape) // (x.numel // x.shape[0])
    return tl.where(place == 0, first, tl.gather(x, tl.maximum(place - 1, 0), 0))"""


def word(slot: str, position: int) -> str:
    """The relay has a row for each word of a state, and a column for each program."""
    return slot + ("" if not position else f" + {f'{position} * ' * (position > 1)}tl.num_programs(0)")


def sender(definitions: Definitions, dtype: torch.dtype) -> str:
    is_wide = dtype.itemsize == 8
    body = [_SEND.format(integer="tl.int64" if is_wide else "tl.int32"), *[_SEND_HIGH_HALF] * is_wide]
    return definitions.add("send", ["slot", "value", "wanted"], *body)


def receiver(definitions: Definitions, state: Sequence[Expr]) -> str:
    words = [f"word_{offset}" for offset in range(words_in(state))]

    def loads(mask: str, others: Sequence[object]) -> list[str]:
        return [
            f"{name} = tl.load({word('slots', k)}, {mask}, other={other}, volatile=True)"
            for k, (name, other) in enumerate(zip(words, others, strict=True))
        ]

    values, unread = [], iter(words)
    for value in state:
        bits = f"({next(unread)} >> 32)"
        if value.dtype.itemsize == 8:
            bits = f"(({bits} & 0xFFFFFFFF) | ({next(unread)} ^ 1))"
        else:
            bits += ".to(tl.int32)"
        values.append(f"{bits}.to(tl.{dtypes.name_of(value.dtype)}, bitcast=True)")
    has_all = f"({' & '.join(words)}).to(tl.int32)"
    body = [
        '"""Wait until all have been sent. Reading those that have again would only slow the senders."""',
        *loads("wanted", [1] * len(words)),
        # To read all the totals again took up to 60% longer.
        f"while tl.min({has_all}) == 0:",
        f"    missing = {has_all} == 0",
        *indented(loads("missing", words)),
        f"return {', '.join(values)}",
    ]
    return definitions.add("receive", ["slots", "wanted"], *indented(body))
