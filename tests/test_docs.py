import doctest
import re

import pytest
import sympy
import torch

import lazyops
from lazyops import _fuse, _options, _tensor
from tests.processes import ROOT


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{x}.md" for x in ("operations", "running", "gradients", "fuse", "tensor-cores", "matmul")),
    ],
)
def test_the_examples_of_a_page_run_in_order(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


@pytest.mark.parametrize("module", [_fuse, _options, _tensor])
def test_the_examples_in_docstrings_give_what_they_show(module):
    results = doctest.testmod(module, extraglobs={"torch": torch, "lazyops": lazyops, "sympy": sympy})
    assert results.attempted and not results.failed
