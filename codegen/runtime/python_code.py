"""Generated source as live Python objects."""

from __future__ import annotations

import hashlib
import linecache
import marshal
import weakref
from typing import Any


class _Listing:
    """Triton reads a kernel's text back through `inspect`, and tracebacks show it, while this lives."""

    def __init__(self, filename: str, source: str) -> None:
        self.entry = len(source), None, source.splitlines(keepends=True), filename
        weakref.finalize(self, _unlist, filename, self.entry).atexit = False


def _unlist(filename: str, entry: object) -> None:
    if linecache.cache.get(filename) is entry:
        linecache.cache.pop(filename, None)


_listings: weakref.WeakValueDictionary[str, _Listing] = weakref.WeakValueDictionary()


def build(source: str) -> bytes:
    return marshal.dumps(compile(source, _filename(source), "exec"))


def load(source: str, bytecode: bytes) -> dict[str, Any]:
    """Run the module and return its globals."""
    filename = _filename(source)
    listing = _listings.setdefault(filename, _Listing(filename, source))
    linecache.cache[filename] = listing.entry
    namespace: dict[str, Any] = {"__name__": "lazyops_generated", "__listing__": listing}
    exec(marshal.loads(bytecode), namespace)
    return namespace


def _filename(source: str) -> str:
    return f"<lazyops-{hashlib.sha256(source.encode()).hexdigest()[:16]}>"
