"""Matrix products."""

from typing import Any


def matmul(a: Any, b: Any) -> Any:
    raise NotImplementedError


def bmm(a: Any, b: Any) -> Any:
    raise NotImplementedError
