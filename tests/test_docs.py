import re

import pytest

from lazyops._codegen.runtime.cuda import triton_toolchain
from tests.processes import ROOT

BLOCK = re.compile(r"^(<!-- printed -->\n)?```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```python" in text])
def test_the_examples_of_a_page_run_in_order_and_print_what_it_shows(page, capsys):
    blocks = BLOCK.findall(PAGES[page])
    examples = "\n".join(
        code for is_output, language, code in blocks if language == "python" and not is_output
    )
    if 'backend="triton"' in examples and not triton_toolchain.is_installed():
        pytest.skip("needs Triton")
    assert examples
    exec(compile(examples, f"<the examples of {page}>", "exec"), {})
    printed = capsys.readouterr().out
    for is_output, _, text in blocks:
        assert not is_output or text in printed


@pytest.mark.parametrize("page", PAGES)
def test_no_example_escapes_by_its_fence(page):
    blocks = BLOCK.findall(PAGES[page])
    assert PAGES[page].count("```") == 2 * len(blocks)
    needs_ranks = {"py"} if page == "docs/scale.md" else set()  # tests/solvers/ranks.py runs those
    assert {language for _, language, _ in blocks} <= {"python", "sh", "text", *needs_ranks}
