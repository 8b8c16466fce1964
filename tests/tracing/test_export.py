"""An exported program is stored data: it loads in later releases too, and its text is never code."""

import json
import zipfile
from pathlib import Path

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import lazyops
from lazyops._capture import functions, program
from tests.processes import run_python
from tests.tracing import model
from tests.tracing.test_functions import CALLS
from tests.tracing.tracers import Calling, assert_same, exported, formulas_in, points

pytestmark = pytest.mark.filterwarnings("ignore")
DATA = Path(__file__).parent.parent / "data"


def exported_model(fused, device="cpu"):
    lengths = {0: Dim("batch"), 1: Dim("tokens")}
    batch = (torch.randint(model.WORDS, (2, 8), device=device) for _ in range(2))
    return torch.export.export(fused, tuple(batch), dynamic_shapes=(lengths, lengths))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_model_loads_and_trains_in_a_fresh_process(device, tmp_path):
    fused, plain = (each.to(device) for each in model.pair())
    batch = torch.randint(model.WORDS, (2, 3, 300), device=device)
    torch.export.save(exported_model(fused, device), tmp_path / "model.pt2")
    torch.save(batch, tmp_path / "batch.pt")
    run_python(f"""
        import os, torch, lazyops
        os.chdir({str(tmp_path)!r})
        loaded = torch.export.load("model.pt2").module()
        (loss := loaded(*torch.load("batch.pt"))).backward()
        assert lazyops.cache_info().hits + lazyops.cache_info().compiles
        torch.save((loss, {{name: x.grad for name, x in loaded.named_parameters()}}), "step.pt")
    """)
    found = torch.load(tmp_path / "step.pt")
    assert_close(found, model.step(plain, batch), rtol=1e-4, atol=1e-6, check_dtype=False)


@pytest.mark.usefixtures("any_backend")
class TestStored:
    def test_the_file_of_format_1(self):
        loaded, plain = torch.export.load(DATA / "model-1.pt2").module(), model.Model(False).double()
        plain.load_state_dict(loaded.state_dict())
        batch = torch.randint(model.WORDS, (2, 3, 200))
        assert_close(model.step(loaded, batch), model.step(plain, batch), rtol=1e-4, atol=1e-6)

    @pytest.mark.parametrize(
        "case", json.loads((DATA / "formulas-1.json").read_text()), ids=lambda x: x["name"]
    )
    def test_the_texts_of_format_1(self, case):
        def stored(*inputs):
            return torch.ops.lazyops.formula(case["text"], [inputs[k] for k in case["inputs"]], [], [])[0]

        assert case["text"].startswith("lazyops 1 ")
        assert_same(stored, CALLS[case["name"]][1])

    def test_an_exported_program_compiles_and_has_second_gradients(self):
        ours, dense = CALLS["einsum"]
        loaded = exported(ours).module()
        assert_same(torch.compile(loaded, fullgraph=True, backend="aot_eager"), dense)
        assert torch.autograd.gradgradcheck(loaded, points(4, 5))

    def test_it_takes_transforms(self):
        (ours, dense), (x, y) = CALLS["einsum"], points(20, 30)

        def transformed(function):
            slope = torch.func.grad(lambda x: function(x, y).square().sum())
            return torch.func.vmap(slope)(torch.stack([x, -x])), torch.func.jvp(function, (x, y), (x, y))

        assert_close(transformed(exported(ours).module()), transformed(dense))

    def test_it_runs_in_inference_mode(self):
        (ours, dense), inputs = CALLS["a loss"], points(200, 300)
        loaded = exported(ours).run_decompositions().module()
        with torch.inference_mode():
            assert_close(loaded(*inputs), dense(*inputs))

    def test_other_dtypes_are_named(self):
        with pytest.raises(lazyops.DTypeError, match="traced for the dtypes"):
            exported(CALLS["einsum"][0]).module()(torch.randn(4, 3), torch.randn(5, 3))

    def test_a_value_that_is_left_behind_says_so(self):
        kept = []

        def function(x, y):
            lazyops.fuse(lambda: kept.append(x + 1))()
            return kept[0] * 2

        with pytest.raises(lazyops.UnsupportedOperationError, match="without returning it"):
            torch.export.export(Calling(function), points(4, 5))


def test_a_damaged_file_gets_a_clear_error(tmp_path):
    with zipfile.ZipFile(DATA / "model-1.pt2") as whole, zipfile.ZipFile(tmp_path / "bad.pt2", "w") as bad:
        for name in whole.namelist():
            bad.writestr(name, whole.read(name).replace(b"Tensor.triu", b"Tensor.tril"))
    with pytest.raises(ValueError, match="damaged: its checksum does not match"):
        torch.export.load(tmp_path / "bad.pt2").module()(*torch.zeros(2, 2, 9, dtype=torch.int64))


@pytest.fixture(scope="module")
def text():
    return formulas_in(exported(CALLS["einsum"][0]).graph)[0].args[0]


def run(text):
    return torch.ops.lazyops.formula(text, list(points(4, 5)), [], [])


def test_every_cut_and_change_of_a_text_is_found(text):
    for place in range(len(text)):
        for damaged in (text[:place], f"{text[:place]}~{text[place + 1 :]}"):
            with pytest.raises(ValueError, match="is damaged"):
                run(damaged)


def test_a_newer_format_asks_for_an_upgrade(text):
    with pytest.raises(ValueError, match=r"has format 2.*Upgrade lazyops"):
        run(text.replace("lazyops 1 ", "lazyops 2 "))


@pytest.mark.parametrize(
    "step",
    [
        *({"call": name, "args": [], "gives": []} for name in (
            "eval", "os.system", "torch.load", "torch.save", "torch.from_file", "torch.compile",
            "Tensor.apply_",
            "Tensor.__reduce_ex__", "Tensor.register_hook", "Tensor.__class__", "LazyTensor.__init__",
            "lazyops.from_sympy", "torch.manual_seed", "Tensor.set_", "functional.handle_torch_function",
        )),
        {"call": "torch.abs", "args": [{"getattr": [{"value": 0}, "__class__"]}], "gives": []},
        {"call": "torch.abs", "args": [{"constant": ["load"]}], "gives": []},
        {"call": "torch.abs", "args": [{"value": 99}], "gives": []},
        {"call": "torch.abs", "args": [{"length": 0}], "gives": []},
        {"call": "torch.abs", "gives": []},
    ],
    ids=str,
)  # fmt: skip
def test_a_text_with_a_right_checksum_calls_only_what_is_listed(text, step):
    description = json.loads(text.split(" ", 3)[3])
    description["steps"].insert(0, step)
    with pytest.raises(ValueError, match="is damaged"):
        run(program.text_of(description))


def test_each_spelling_of_a_formula_can_be_stored():
    from lazyops._frontends.torch_functions import SPELLINGS, name_of

    listed = {name_of(function) for function in functions._of_torch().values()}
    assert not {name for name in SPELLINGS if not name.startswith("_")} - listed
