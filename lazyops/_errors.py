"""Each error is also a RuntimeError, which is what torch raises for the same mistake."""

import inspect


class ShapeError(ValueError, RuntimeError):
    """The operands' shapes do not suit the operation."""


class DTypeError(TypeError, RuntimeError):
    """An operand's dtype does not suit the operation."""


class DeviceError(ValueError, RuntimeError):
    """The operands are on different devices, or on one that the backend cannot use."""


class Unsupported(Exception):
    """The compiler has no such operation, or not with these arguments. Callers decide what follows."""


class LargeResultWarning(UserWarning):
    """A reduction was stored although it is far larger than its inputs, and was probably meant to be lazy."""


def users_stack_level() -> int:
    """The `stacklevel` that makes the caller's warning point at the first line outside lazyops."""
    level, frame = 0, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("lazyops._"):
        level, frame = level + 1, frame.f_back
    return level
