"""How templates and emitters name and lay out their functions."""

import textwrap
from collections.abc import Callable, Iterable

LINE_WIDTH = 110


class Names:
    """Hands out each name once, numbering the repeats."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._repeats: dict[str, int] = {}

    def new(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._repeats[wanted] = self._repeats.get(wanted, 0) + 1
            name = f"{wanted}_{self._repeats[wanted]}"
        self._taken.add(name)
        return name


class Definitions:
    """The functions of a module. Equal ones are written once."""

    def __init__(self, decorator: str = "") -> None:
        self._decorator = decorator
        self._names = Names()
        self._written: dict[tuple[str, str], str] = {}
        self.blocks: list[str] = []

    def _define(self, wanted: str, source: Callable[[str], str]) -> str:
        key = wanted, source(wanted)
        if key not in self._written:
            name = self._written[key] = self._names.new(wanted)
            self.blocks.append(source(name))
        return self._written[key]

    def add(self, wanted: str, parameters: Iterable[str], *body: str, plain: bool = False) -> str:
        """Define a Python function, and give its name."""
        decorator, listed, code = "" if plain else self._decorator, list(parameters), "\n".join(body)
        return self._define(
            wanted, lambda name: f"{decorator}{wrapped(f'def {name}(', listed, '):')}\n{code}"
        )

    def add_source(self, wanted: str, source: str) -> str:
        """The same for a whole definition, which has $ for its name."""
        return self._define(wanted, lambda name: source.replace("$", name))

    def source(self, imports: str) -> str:
        return "\n\n\n".join([imports, *self.blocks]) + "\n"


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


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
