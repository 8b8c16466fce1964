"""How templates and emitters lay out their functions."""

import textwrap
from collections.abc import Iterable
from typing import Protocol

LINE_WIDTH = 110


class Functions(Protocol):
    def add(self, wanted: str, parameters: Iterable[str], body: Iterable[str]) -> str:
        """Define a function in the module that is being written, and give its name."""


def wrapped(opening: str, items: list[str], closing: str) -> str:
    """A bracketed list on one line, or on several if it is long."""
    if len(line := opening + ", ".join(items) + closing) <= LINE_WIDTH:
        return line
    indent = " " * (len(opening) - len(opening.lstrip()))
    rows = [indent + "   "]
    for item in items:
        if len(rows[-1]) + len(item) + 2 > LINE_WIDTH:
            rows.append(indent + "   ")
        rows[-1] += f" {item},"
    return "\n".join([opening, *rows, indent + closing])


def docstring(summary: str) -> list[str]:
    return textwrap.wrap(f'"""{summary}"""', LINE_WIDTH, initial_indent="    ", subsequent_indent="    ")
