"""What the notebooks are saved with. `./run.sh notebooks --check` runs them."""

import json
import re

import pytest

from tests.processes import ROOT

MAX_BYTES = 250_000


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_saved_from_one_clean_run_with_small_plots(path):
    cells = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))

    outputs = [output for cell in cells for output in cell["outputs"]]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert path.stat().st_size < MAX_BYTES
    for output in outputs:
        assert output["output_type"] != "error" and output.get("name") != "stderr"
        text = "".join(output.get("text") or output["data"]["text/plain"])
        assert not re.search(r"(?<!\w)/\w+/\w", text), "an output holds a path"
