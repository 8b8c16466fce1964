"""Each error is also a RuntimeError, which is what torch raises for the same mistake."""


class ShapeError(ValueError, RuntimeError):
    """The operands' shapes do not suit the operation."""


class DTypeError(TypeError, RuntimeError):
    """An operand's dtype does not suit the operation."""


class DeviceError(ValueError, RuntimeError):
    """The operands are on different devices, or on one that the backend cannot use."""


class LargeResultWarning(UserWarning):
    """A reduction was stored although it is far larger than its inputs, and was probably meant to be lazy."""
