"""The inline math library of the C backend, handed out one definition at a time."""

from __future__ import annotations

import functools
import re
from pathlib import Path

# A definition uses only those before it, in its own header or an earlier one.
HEADERS = ("c_math.h", "c_math_exp.h", "c_math_special.h")

_DEFINITION = re.compile(
    r"""
    ^(?://.*\n)*  # the comment right above
    (?: \#define\ (\w+).*
      | __attribute__.*\ (\w+);$  # a constant
      | INLINE\ \w+\ (\w+)\( (?: .*\}$ | (?:.*\n)+?\}$ )  # a function, on one line or down to its brace
    )
    """,
    re.MULTILINE | re.VERBOSE,
)
_COMMENT = re.compile(r"//.*")
_WORD = re.compile(r"\w+")


@functools.cache
def _library() -> dict[str, tuple[str, frozenset[str]]]:
    """Each name's text and all the names that it needs, itself among them, in dependency order."""
    library: dict[str, tuple[str, frozenset[str]]] = {}
    for header in HEADERS:
        for match in _DEFINITION.finditer(Path(__file__).with_name(header).read_text()):
            name, text = match[1] or match[2] or match[3], match[0]
            needs = [library[used][1] for used in _words(text) & library.keys()]
            library[name] = text, frozenset({name}).union(*needs)
    return library


def _words(code: str) -> set[str]:
    return set(_WORD.findall(_COMMENT.sub("", code)))


def needed(code: str) -> list[str]:
    """The definitions that `code` uses, directly or not, each after those that it uses."""
    library = _library()
    names = {name for used in _words(code) & library.keys() for name in library[used][1]}
    return [text for name, (text, _) in library.items() if name in names]
