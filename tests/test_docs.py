import doctest
import re

import pytest
import torch

import lazyops
from lazyops import _options, _tensor
from tests.processes import ROOT


@pytest.mark.parametrize("page", ["README.md", "docs/operations.md", "docs/running.md"])
def test_the_examples_of_a_page_run_in_order(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


@pytest.mark.parametrize("module", [_options, _tensor])
def test_the_examples_in_docstrings_give_what_they_show(module):
    results = doctest.testmod(module, extraglobs={"torch": torch, "lazyops": lazyops})
    assert results.attempted and not results.failed
