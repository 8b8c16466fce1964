"""Each error is also a RuntimeError, which is what torch raises for the same mistake."""

import inspect
import linecache
from types import FrameType

_INTERNAL = (
    "lazyops._",
    "lazyops.keops.",
    "lazyops.kernels._",
    "lazyops.linalg._",
    "lazyops.solvers._",
    "lazyops.distributed._",
    "torch.",
)


class ShapeError(ValueError, RuntimeError):
    """The operands' shapes do not suit the operation."""


class DTypeError(TypeError, NotImplementedError):
    """An operand's dtype does not suit the operation."""


class DeviceError(ValueError, RuntimeError):
    """The operands are on different devices, or on one that the backend cannot use."""


class SettingError(ValueError, RuntimeError):
    """A setting has none of the values that it may have."""


# These say that the arguments are wrong, and not that the compiler lacks something.
MISTAKES = (ShapeError, SettingError, DTypeError, DeviceError, IndexError)


class Unsupported(Exception):
    """The compiler has no such operation, or not with these arguments. Callers decide what follows."""


class UnsupportedOperationError(NotImplementedError):
    """Inside a fused function, an operation needed all of a pairwise value that is beyond the workspace."""


class LargeResultWarning(UserWarning):
    """A reduction or a selection was stored although it is far larger than its inputs."""


def is_internal(frame: FrameType) -> bool:
    """Whether it is of lazyops or torch."""
    return bool(frame.f_globals.get("__name__", "").startswith(_INTERNAL))


def _users_frame() -> tuple[int, FrameType | None]:
    """The first frame outside lazyops and torch, and how far it is from the caller."""
    level, frame = -1, inspect.currentframe()
    while frame is not None and is_internal(frame):
        level, frame = level + 1, frame.f_back
    return level, frame


def users_stack_level() -> int:
    """The `stacklevel` that makes the caller's warning point at the user's line."""
    return _users_frame()[0]


def users_line() -> tuple[str, int]:
    """The file and the number of the line, for a warning that comes later."""
    frame = _users_frame()[1]
    return ("<unknown>", 0) if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def unsupported(reason: str) -> UnsupportedOperationError:
    frame = _users_frame()[1]
    if frame is None:
        return UnsupportedOperationError(f"{reason}.")
    path, line = frame.f_code.co_filename, frame.f_lineno
    code = linecache.getline(path, line, frame.f_globals).strip()
    return UnsupportedOperationError(f"{reason}.\n  {path}:{line}: {code}")
