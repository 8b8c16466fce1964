"""`torch.exp(lazy)` and `tensor + lazy`: torch's functions and methods, with torch's meaning, on lazy values.

Most are answered by the method of the same name. Some others are spelled here, and torch decomposes the rest.
"""

from lazyops._frontends.torch_functions.calls import (
    ALWAYS_DECOMPOSED,
    SPELLINGS,
    call,
    decomposed,
    dispatch,
    evaluates,
    is_known,
    name_of,
    reduces,
    short_name,
)

__all__ = [
    "ALWAYS_DECOMPOSED",
    "SPELLINGS",
    "call",
    "decomposed",
    "dispatch",
    "evaluates",
    "is_known",
    "name_of",
    "reduces",
    "short_name",
]
