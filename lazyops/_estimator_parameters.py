"""scikit-learn's protocol for parameters, without scikit-learn."""

from __future__ import annotations

import copy
import inspect
from typing import Any, TypeVar

import numpy as np
import torch

P = TypeVar("P", bound="Parametrised")


class Parametrised:
    """Each argument of the constructor is kept, as it is, in the attribute of the same name."""

    @classmethod
    def _parameter_names(cls) -> list[str]:
        _, *parameters = inspect.signature(cls.__init__).parameters.values()
        return [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]

    def _in_effect(self, name: str, value: Any) -> Any:
        """What a parameter's value stands for. The default of one with parameters of its own is made anew."""
        return value

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters by name. With `deep`, also theirs, under names such as `kernel__sigma`."""
        parameters = {name: getattr(self, name) for name in self._parameter_names()}
        for name, given in list(parameters.items()):
            value = self._in_effect(name, given)
            if deep and hasattr(value, "get_params") and not isinstance(value, type):
                parameters |= {f"{name}__{inner}": each for inner, each in value.get_params().items()}
        return parameters

    def set_params(self: P, **parameters: Any) -> P:
        """Change parameters, by the names of `get_params`, and return this object.

        One with parameters of its own is copied first, since others may share it.
        """
        names, changes = self._parameter_names(), {}
        nested: dict[str, dict[str, Any]] = {}
        for key, value in parameters.items():
            name, _, inner = key.partition("__")
            if name not in names:
                raise ValueError(f"{type(self).__name__} has no parameter {name!r}; it has {names}")
            if inner:
                nested.setdefault(name, {})[inner] = value
            else:
                changes[name] = value
        for name, inner_changes in nested.items():
            owner = self._in_effect(name, changes.get(name, getattr(self, name)))
            if not hasattr(owner, "set_params"):
                raise ValueError(f"cannot set {list(inner_changes)} of {name}, which is {owner!r}")
            changes[name] = copy.copy(owner)
            changes[name].set_params(**inner_changes)
        for name, value in changes.items():
            setattr(self, name, value)
        return self

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self).__init__).parameters
        shown = [
            f"{name}={brief(value)}"
            for name in self._parameter_names()
            if not _is_unset(value := getattr(self, name, None), defaults[name].default)
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


def _is_unset(value: Any, default: Any) -> bool:
    return value is default and (value is None or value is False)


def brief(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 1:
        return f"<{type(value).__name__} of shape {tuple(value.shape)}>"
    return repr(value).removeprefix("Parameter containing:\n")
