"""A kernel as plain data, which a file can hold and ranks can compare."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lazyops.kernels._kernel import Constant, Exponentiation, Kernel, Product, Sum
from lazyops.kernels._ready_made import Gaussian, Laplacian, Linear, Matern, Polynomial

# Saved models name their kernel by its class, so none may be renamed.
_BY_NAME: dict[str, type[Kernel]] = {
    kind.__name__: kind
    for kind in (Gaussian, Laplacian, Matern, Polynomial, Linear, Constant, Sum, Product, Exponentiation)
}


def described(kernel: Kernel, plain: Callable[[Any], Any]) -> dict[str, Any]:
    """Its name and its parameters, which `plain` converts. A custom kernel has neither."""
    if type(kernel) not in _BY_NAME.values():
        return {"name": None, "parameters": {}}
    parameters = {
        name: described(value, plain) if isinstance(value, Kernel) else plain(value)
        for name, value in kernel.get_params(deep=False).items()
    }
    return {"name": type(kernel).__name__, "parameters": parameters}


def rebuilt(description: dict[str, Any]) -> Kernel | None:
    """None if it is custom, or has a part that is."""
    if description["name"] is None:
        return None
    kind, parameters = _BY_NAME[description["name"]], description["parameters"]
    parts: dict[str, Any] = {name: rebuilt(x) for name, x in parameters.items() if isinstance(x, dict)}
    return None if None in parts.values() else kind(**parameters | parts)
