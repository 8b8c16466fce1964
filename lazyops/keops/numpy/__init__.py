"""`pykeops.numpy`: KeOps's interface for NumPy arrays."""

from __future__ import annotations

import functools

from lazyops.keops import _arrays, _generic, _lazy_tensor, _terms
from lazyops.keops.numpy import cluster, utils


class LazyTensor(_lazy_tensor.GenericLazyTensor):
    __doc__ = _lazy_tensor.GenericLazyTensor.__doc__
    _arrays = _arrays.NUMPY


class ComplexLazyTensor(_lazy_tensor.ComplexGenericLazyTensor, LazyTensor):
    __doc__ = _lazy_tensor.ComplexGenericLazyTensor.__doc__


class Genred(_generic.Genred):
    __doc__ = _generic.Genred.__doc__
    _arrays = _arrays.NUMPY


class KernelSolve(_generic.KernelSolve):
    __doc__ = _generic.KernelSolve.__doc__
    _arrays = _arrays.NUMPY


LazyTensor._classes = (LazyTensor, ComplexLazyTensor)

Vi = functools.partial(_lazy_tensor.variable, LazyTensor, _terms.ROW)
Vj = functools.partial(_lazy_tensor.variable, LazyTensor, _terms.COLUMN)
Pm = functools.partial(_lazy_tensor.variable, LazyTensor, _terms.PARAMETER)

generic_sum = functools.partial(_generic.shortcut, Genred, "Sum")
generic_logsumexp = functools.partial(_generic.shortcut, Genred, "LogSumExp")
generic_argmin = functools.partial(_generic.shortcut, Genred, "ArgMin")
generic_argkmin = functools.partial(_generic.shortcut, Genred, "ArgKMin")

__all__ = [
    "ComplexLazyTensor",
    "Genred",
    "KernelSolve",
    "LazyTensor",
    "Pm",
    "Vi",
    "Vj",
    "cluster",
    "generic_argkmin",
    "generic_argmin",
    "generic_logsumexp",
    "generic_sum",
    "utils",
]
