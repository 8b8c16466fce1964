"""The matrix exponential in Triton's language."""

from __future__ import annotations

from codegen.emit.triton_tiles import TileWriter


class ExponentialWriter(TileWriter):
    def body(self) -> None:
        raise NotImplementedError
