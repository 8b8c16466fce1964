"""Other values for the compiler's thresholds, with which tests give small data the paths of large data."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

Record = TypeVar("Record")


class Overrides(frozenset[Any]):
    """A pass declares its thresholds as a frozen dataclass, and looks here for an instance of it."""

    def of(self, kind: type[Record]) -> Record:
        return next((record for record in self if type(record) is kind), None) or kind()

    def changed(self, kind: type, **fields: Any) -> Overrides:
        old: Any = self.of(kind)
        return Overrides(self - {old} | {replace(old, **fields)})


NO_OVERRIDES = Overrides()
