"""The generic classes and functions, tied to torch."""

import functools

from lazyops.keops import _arrays, _generic, _terms
from lazyops.keops._lazy_tensor import classes


class LazyTensor(classes.GenericLazyTensor):
    __doc__ = classes.GenericLazyTensor.__doc__
    _arrays = _arrays.TORCH


class ComplexLazyTensor(classes.ComplexGenericLazyTensor, LazyTensor):
    __doc__ = classes.ComplexGenericLazyTensor.__doc__


class Genred(_generic.Genred):
    __doc__ = _generic.Genred.__doc__
    _arrays = _arrays.TORCH


class KernelSolve(_generic.KernelSolve):
    __doc__ = _generic.KernelSolve.__doc__
    _arrays = _arrays.TORCH


LazyTensor._classes = (LazyTensor, ComplexLazyTensor)
LazyTensor._routines = (Genred, KernelSolve)
for _public in (LazyTensor, ComplexLazyTensor, Genred, KernelSolve):
    _public.__module__ = "lazyops.keops.torch"  # as pickles and errors name them

Vi = functools.partial(classes.variable, LazyTensor, _terms.ROW)
Vj = functools.partial(classes.variable, LazyTensor, _terms.COLUMN)
Pm = functools.partial(classes.variable, LazyTensor, _terms.PARAMETER)

generic_sum = functools.partial(_generic.shortcut, Genred, "Sum")
generic_logsumexp = functools.partial(_generic.shortcut, Genred, "LogSumExp")
generic_argmin = functools.partial(_generic.shortcut, Genred, "ArgMin")
generic_argkmin = functools.partial(_generic.shortcut, Genred, "ArgKMin")
