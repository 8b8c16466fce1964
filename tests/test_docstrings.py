"""Every public name has a docstring, and its examples give what they show."""

import doctest
import inspect

import pytest
import sympy
import torch

import lazyops


def public_objects(module):
    for name in getattr(module, "__all__", ()):
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        yield path, getattr(value, "func", value)  # a partial is described by its function
        if inspect.ismodule(value):
            yield from public_objects(value)
            continue
        cls = value if inspect.isclass(value) else type(value)
        for owner in (each for each in cls.__mro__ if each.__module__.startswith("lazyops")):
            for member in (each for each in vars(owner) if not each.startswith("_")):
                if inspect.isroutine(found := getattr(cls, member)) or isinstance(found, property):
                    yield f"{path}.{member}", found


DOCSTRINGS = {
    path: value.__doc__ for path, value in public_objects(lazyops) if value is not torch.linalg.solve
}
# tests/solvers/ranks.py runs those that need a process group.
EXAMPLES = {
    text: path for path, text in DOCSTRINGS.items() if ">>>" in (text or "") and ".distributed." not in path
}


def test_every_public_name_has_a_docstring():
    assert "lazyops.keops.numpy.LazyTensor.sum" in DOCSTRINGS
    assert [path for path, text in DOCSTRINGS.items() if not text] == []


@pytest.mark.parametrize("path", EXAMPLES.values())
def test_an_example_gives_what_it_shows(path, any_backend):
    names = {"torch": torch, "sympy": sympy, "lazyops": lazyops, "LazyTensor": lazyops.LazyTensor}
    example = doctest.DocTestParser().get_doctest(DOCSTRINGS[path], names, path, None, None)
    results = doctest.DocTestRunner().run(example)
    assert results.attempted and not results.failed
