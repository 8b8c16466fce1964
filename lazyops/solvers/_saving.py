"""The file of a fitted Falkon. The docstring of `Falkon.save` has the format.

Every release reads all earlier versions. A change that an earlier release would misread takes a new version,
a reader that keeps the old ones, and a file of that version beside the others in tests/data.
"""

from __future__ import annotations

import numbers
import os
import secrets
import shutil
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from lazyops.kernels._descriptions import described, rebuilt
from lazyops.kernels._kernel import as_kernel
from lazyops.solvers._fitting import Fit

FORMAT = "lazyops.Falkon"
VERSION = 2
_SETTINGS = ("penalty", "n_centers", "fit_intercept", "max_iter", "tol", "random_state")


class ModelFileError(ValueError, RuntimeError):
    """A file is not a saved model, is damaged, or is from a later release."""


def contents_of(model: Any) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "kernel": described(model.kernel_, _plain),
        "settings": {key: _plain(getattr(model, key)) for key in _SETTINGS},
        "centers_were_given": model.centers is not None,
        "centers": _plain(model.centers_),
        "coefficients": _plain(model.coef_),
        "intercept": _plain(model.intercept_),
        "feature_names": model._fitted_labels(),
        "target_names": model._target_labels,
        "iterations": model.n_iter_,
        "residual": model.residual_,
    }


def _plain(value: Any) -> Any:
    """What `weights_only=True` takes. A view is copied, or the file would hold all of its base."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, str | np.random.RandomState | np.random.Generator | torch.Generator | None):
        return None
    return torch.from_numpy(np.array(value, dtype=np.float64))


def write(contents: dict[str, Any], path: str | os.PathLike[str]) -> None:
    target = Path(path).resolve()  # a link goes on pointing at the model
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: there is no folder {target.parent}")
    partial = target.with_name(f".{target.name[:64]}.{secrets.token_hex(6)}.partial")
    has_checksums = torch.serialization.get_crc32_options()
    try:
        torch.serialization.set_crc32_options(True)
        with partial.open("xb") as file:
            if target.is_file():
                shutil.copymode(target, partial)
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        torch.serialization.set_crc32_options(has_checksums)
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike[str], kernel: Any) -> tuple[dict[str, Any], Fit]:
    """The model's parameters, and its fit. `kernel` takes the place of the file's."""
    with open(path, "rb") as file:
        contents = _unpickled(file, path)
    if not isinstance(contents, dict) or str(contents.get("format")) != FORMAT:
        raise ModelFileError(f"{path} is a torch file, but not one that Falkon.save wrote")
    version = contents.get("version")
    if type(version) is int and version > VERSION:
        raise ModelFileError(
            f"{path} has format version {version}, and this lazyops reads up to version {VERSION}. "
            "Upgrade it."
        )
    try:
        if version not in (1, VERSION):
            raise ValueError(f"its format version is {version!r}")
        parameters, fit = _model(_from_version_1(contents) if version == 1 else contents)
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ModelFileError(f"{path} is damaged ({type(error).__name__}: {error})") from error
    kernel = fit.kernel if kernel is None else kernel
    if kernel is None:
        raise ValueError(
            f"{path} was fitted with a custom kernel, and a file holds no code. Pass the whole kernel "
            "again: Falkon.load(path, kernel=...)"
        )
    return parameters | {"kernel": kernel}, fit._replace(kernel=as_kernel(kernel)._frozen())


def _unpickled(file: BinaryIO, path: object) -> Any:
    try:
        with zipfile.ZipFile(file) as archive:
            if (member := archive.testzip()) is not None:  # torch writes checksums, but does not check them
                raise ValueError(f"the checksum of {member} is wrong")
        file.seek(0)
        return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except MemoryError:
        raise
    except Exception as error:  # damage has many forms, and so have the errors for it
        # Torch's own message for a pickled object advises loading it unsafely.
        reason = "it holds Python objects" if "weights_only" in str(error) else str(error)
        raise ModelFileError(
            f"{path} is damaged, or is not a file that Falkon.save wrote ({reason})"
        ) from None


def _from_version_1(contents: dict[str, Any]) -> dict[str, Any]:
    coefficients, settings = contents["coefficients"], contents["settings"] | {"fit_intercept": False}
    return contents | {"intercept": coefficients.new_zeros(coefficients.shape[1:]), "settings": settings}


def _model(contents: dict[str, Any]) -> tuple[dict[str, Any], Fit]:
    centers, coefficients, intercept = contents["centers"], contents["coefficients"], contents["intercept"]
    if centers.ndim != 2 or coefficients.ndim not in (1, 2) or len(centers) != len(coefficients):
        raise ValueError(f"centres {tuple(centers.shape)} have coefficients {tuple(coefficients.shape)}")
    if intercept.shape != coefficients.shape[1:]:
        raise ValueError(
            f"coefficients {tuple(coefficients.shape)} have an intercept {tuple(intercept.shape)}"
        )
    kernel: Any = rebuilt(contents["kernel"])
    parameters = {key: contents["settings"][key] for key in _SETTINGS}
    parameters["centers"] = centers if contents["centers_were_given"] else None
    labels = (x if x is None else list(x) for x in (contents["feature_names"], contents.get("target_names")))
    fit = Fit(kernel, centers, coefficients, intercept, contents["iterations"], contents["residual"], *labels)
    return parameters, fit
