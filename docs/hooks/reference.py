"""An MkDocs hook that writes a page of reference for each public module, from its docstrings.

It reads the live objects. Many methods are made by functions, and `matmul` and `Vi` are instances, so tools
that read the source, or that find an object by its qualified name, lose them.
"""

from __future__ import annotations

import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

sys.path.insert(0, str(Path(__file__).parents[2]))  # this checkout, even if another is installed

import lazyops

# It has too many methods to share a page.
_OWN_PAGES = {"lazyops.LazyTensor": lazyops.LazyTensor}
_ARGUMENT = re.compile(r"^(\w+(?:, \w+)*): ", re.MULTILINE)
_LINE_LENGTH = 90


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {module.__name__: _module_page(module) for module in _public_modules(lazyops)}
    pages |= {name: _entry([name], value, level=1) for name, value in _OWN_PAGES.items()}
    for name, paragraphs in pages.items():
        files.append(File.generated(config, f"reference/{name}.md", content="\n\n".join(paragraphs)))
    return files


def _exports(module: ModuleType) -> dict[str, Any]:
    names = getattr(module, "__all__", None)
    if names is None:
        names = [
            name for name, value in inspect.getmembers(module, inspect.isfunction) if not name.startswith("_")
        ]
    return {name: getattr(module, name) for name in names}


def _public_modules(module: ModuleType) -> Iterator[ModuleType]:
    yield module
    for value in _exports(module).values():
        if inspect.ismodule(value):
            yield from _public_modules(value)


def _module_page(module: ModuleType) -> Iterator[str]:
    yield f"# `{module.__name__}`"
    yield from _as_markdown(module.__doc__)
    pages = {name: _own_page(module, name, value) for name, value in _exports(module).items()}
    if links := [f"[`{page}`]({page}.md)" for page in pages.values() if page]:
        yield f"On their own pages: {', '.join(links)}."
    for name, value in _exports(module).items():
        if not pages[name]:
            yield from _entry([name], value, level=2)


def _own_page(module: ModuleType, name: str, value: Any) -> str | None:
    """The page of a name that is not described on its module's."""
    path = f"{module.__name__}.{name}"
    return value.__name__ if inspect.ismodule(value) else path if path in _OWN_PAGES else None


def _entry(names: list[str], value: Any, level: int) -> Iterator[str]:
    name, *synonyms = names
    yield f"{'#' * level} `{name}`"
    if callable(value) and not _is_ours(getattr(value, "func", value)):
        library = value.__module__.partition(".")[0]
        yield f"The same as {library}'s `{value.__name__}`."
        return
    if signature := _signature(name, value):
        yield f"```python\n{signature}\n```"
    if inspect.isclass(value) and (bases := _public_bases(value)):
        yield f"A subclass of {' and '.join(f'`{base}`' for base in bases)}."
    yield from _as_markdown(_docstring(value))
    if synonyms:
        yield f"Also spelled {', '.join(f'`{each}`' for each in synonyms)}."
    if inspect.isclass(value) and (attributes := _attributes(value)):
        yield f"Attributes: {', '.join(f'`{each}`' for each in attributes)}."
    for member_names, member in _members(value):
        yield from _entry(member_names, member, level + 1)


def _is_ours(value: Any) -> bool:
    return value.__module__.partition(".")[0] == "lazyops"


def _is_exported(cls: type) -> bool:
    return any(cls is each for module in _public_modules(lazyops) for each in _exports(module).values())


def _public_bases(cls: type) -> list[str]:
    return [
        base.__name__
        for base in cls.__bases__
        if base is not object and (_is_exported(base) or not _is_ours(base))
    ]


def _owners(cls: type) -> list[type]:
    """The class and its internal bases. What it has from a public base is described under that base."""
    described = {each for base in cls.__mro__[1:] if _is_exported(base) for each in base.__mro__}
    return [owner for owner in cls.__mro__ if _is_ours(owner) and owner not in described]


def _is_method(member: Any) -> bool:
    return inspect.isfunction(member) or isinstance(member, property | classmethod | staticmethod)


def _attributes(cls: type) -> list[str]:
    names = {name for owner in _owners(cls) for name in (*vars(owner), *inspect.get_annotations(owner))}
    public = (name for name in names if not name.startswith("_"))
    return sorted(name for name in public if not _is_method(inspect.getattr_static(cls, name, None)))


def _members(value: Any) -> list[tuple[list[str], Any]]:
    """The public methods and properties, each with its synonyms."""
    cls = value if inspect.isclass(value) else type(value)
    found: dict[int, tuple[list[str], Any]] = {}
    for owner in _owners(cls):
        for name, member in vars(owner).items():
            is_public = not name.startswith("_") or (name == "__call__" and cls is value)
            if is_public and _is_method(member) and inspect.getattr_static(cls, name) is member:
                found.setdefault(id(member), ([], getattr(cls, name)))[0].append(name)
    return sorted(found.values(), key=lambda entry: entry[0][0].lower())


def _signature(name: str, value: Any) -> str | None:
    """As a user calls it. The annotations are left out, as most name internal types."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, BaseException)):
        return None
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(value).parameters.values()
        if each.name != "self"
    ]
    arguments = str(inspect.Signature(parameters))
    if len(name + arguments) > _LINE_LENGTH:
        lines = textwrap.fill(arguments[1:-1], _LINE_LENGTH, break_on_hyphens=False)
        arguments = f"(\n{textwrap.indent(lines, '    ')},\n)"
    return name.rpartition(".")[2] + arguments


def _docstring(value: Any) -> str | None:
    # A partial's class describes itself, and not the function that it binds.
    if hasattr(value, "func") and "__doc__" not in vars(value):
        return _docstring(value.func)
    return inspect.getdoc(value)


def _as_markdown(docstring: str | None) -> Iterator[str]:
    """Examples become code, and lines of the form `argument: meaning` a list."""
    for paragraph in inspect.cleandoc(docstring or "").split("\n\n"):
        if paragraph.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
        else:
            text = _escaped(paragraph)
            yield _ARGUMENT.sub(r"- `\1`: ", text) if _ARGUMENT.match(text) else text


def _escaped(text: str) -> str:
    """Outside backticks, a star is a product and brackets are an index."""
    return re.sub(r"(`[^`]*`)|([*\[])", lambda match: match[1] or f"\\{match[2]}", text)
