import doctest
import re

import pytest
import sympy
import torch

import lazyops
from lazyops import _associative, _fuse, _options, _tensor
from lazyops._linalg import exponential
from tests.processes import ROOT

PAGES = [path.stem for path in sorted((ROOT / "docs").glob("*.md")) if "```python" in path.read_text()]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_the_examples_of_a_page_run_in_order(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


@pytest.mark.parametrize("module", [_associative, _fuse, _options, _tensor, exponential])
def test_the_examples_in_docstrings_give_what_they_show(module):
    results = doctest.testmod(module, extraglobs={"torch": torch, "lazyops": lazyops, "sympy": sympy})
    assert results.attempted and not results.failed
