"""The matrix exponential."""

from typing import Any


def matrix_exp(a: Any) -> Any:
    raise NotImplementedError
