"""Compiled modules, in memory and on disk. The disk is best effort: whatever goes wrong there is a miss."""

from __future__ import annotations

import hashlib
import os
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

MAX_LOADED_MODULES = 2048
_SUFFIX = ".kernel"
_DIGEST_BYTES = hashlib.sha256().digest_size

Loaded = TypeVar("Loaded")


def folder() -> Path:
    if chosen := os.environ.get("LAZYOPS_CACHE_DIR"):
        return Path(chosen).expanduser() / "kernels"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "lazyops" / "kernels"


class KernelCache:
    def __init__(self) -> None:
        self.hits = 0
        self.compiles = 0
        self._loaded: OrderedDict[str, Any] = OrderedDict()
        self._lock = threading.RLock()

    def get(self, description: str, build: Callable[[], bytes], load: Callable[[bytes], Loaded]) -> Loaded:
        """`description` must cover everything that `build` depends on."""
        key = hashlib.sha256(description.encode()).hexdigest()
        with self._lock:
            if key in self._loaded:
                self.hits += 1
                self._loaded.move_to_end(key)
            else:
                self._loaded[key] = load(self._built(key, build))
                if len(self._loaded) > MAX_LOADED_MODULES:
                    self._loaded.popitem(last=False)
            loaded: Loaded = self._loaded[key]
            return loaded

    def _built(self, key: str, build: Callable[[], bytes]) -> bytes:
        payload = _read(key)
        if payload is None:
            payload = build()
            self.compiles += 1
            _write(key, payload)
        else:
            self.hits += 1
        return payload

    def clear(self) -> None:
        with self._lock:
            self.hits = self.compiles = 0
            self._loaded.clear()
            with suppress(OSError):
                for entry in folder().glob(f"*{_SUFFIX}*"):
                    entry.unlink(missing_ok=True)


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _is_ours_alone(status: os.stat_result) -> bool:
    """Entries are code, so one that another user could have written is not loaded."""
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _read(key: str) -> bytes | None:
    with suppress(OSError), (folder() / (key + _SUFFIX)).open("rb") as entry:
        if _is_ours_alone(os.fstat(entry.fileno())) and _is_ours_alone(folder().stat()):
            checksum, payload = entry.read(_DIGEST_BYTES), entry.read()
            if checksum == _checksum(key, payload):
                return payload
    return None


def _write(key: str, payload: bytes) -> None:
    with suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(suffix=f"{_SUFFIX}.draft", dir=folder())
        try:
            with os.fdopen(descriptor, "wb") as entry:
                entry.write(_checksum(key, payload) + payload)
            os.replace(draft, folder() / (key + _SUFFIX))
        except OSError:
            os.unlink(draft)
