"""One table of eight-byte words for the arguments of consecutive kernels, which a call fills once."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..emit.module import Call
from ..emit.writer import Argument
from ..ir import Buffer, Param, Size
from .stages import Place

# Words are little-endian, so a narrower integer is their first bytes.
_FORMATS = {torch.float32: "f4x", torch.float64: "d"}


class Table:
    def __init__(self, calls: Sequence[Call], places: Mapping[Buffer, Place]) -> None:
        arguments = dict.fromkeys(value for call in calls for value in call.arguments.values())
        buffers = [value for value in arguments if isinstance(value, Buffer)]
        numbers = [value for value in arguments if isinstance(value, Param)]
        entries: list[Argument] = [
            *buffers,
            *numbers,
            *(value for value in arguments if isinstance(value, Size)),
        ]
        self.positions = {value: position for position, value in enumerate(entries)}
        # The words before a call has filled in its own.
        self.fixed = [value.value if isinstance(value, Size) else 0 for value in entries]
        formats = "q" * len(buffers) + "".join(_FORMATS.get(value.dtype, "q") for value in numbers)
        self._pack = struct.Struct(f"<{formats}").pack_into
        self._memory = [tuple(places[buffer]) for buffer in buffers]
        self._slots = [value.slot for value in numbers]

    def fill(
        self, words: Any, offset: int, tensors: Sequence[torch.Tensor], scalars: Sequence[float]
    ) -> None:
        values: list[float] = [tensors[slot].data_ptr() + start for slot, start in self._memory]
        if self._slots:
            values += [scalars[slot] for slot in self._slots]
        self._pack(words, offset, *values)
