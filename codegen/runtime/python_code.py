"""Generated source as live Python objects."""

from __future__ import annotations

import hashlib
import linecache
import marshal
from typing import Any


def build(source: str) -> bytes:
    return marshal.dumps(compile(source, _filename(source), "exec"))


def load(source: str, bytecode: bytes) -> dict[str, Any]:
    """Run the module and return its globals."""
    filename = _filename(source)
    # Triton reads a kernel's text back through `inspect`, and tracebacks show it.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": "lazyops_generated"}
    exec(marshal.loads(bytecode), namespace)
    return namespace


def _filename(source: str) -> str:
    return f"<lazyops-{hashlib.sha256(source.encode()).hexdigest()[:16]}>"
