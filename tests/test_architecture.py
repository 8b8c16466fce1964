import ast
import graphlib

import pytest
import torch

from codegen import elementwise, ir
from codegen.emit import c_math, text, triton_ops
from lazyops._gradients.slopes import SLOPES
from lazyops._graph.elementwise import NO_FLOATS, OPS, TO_FLOAT
from tests.processes import ROOT, run_python


def import_graph():
    paths = [path for package in ("lazyops", "codegen") for path in (ROOT / package).rglob("*.py")]
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in paths
    }
    graph = {}
    for module, path in modules.items():
        graph[module] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                submodules = {f"{node.module}.{alias.name}" for alias in node.names}
                graph[module] |= {name if name in modules else node.module for name in submodules}
    return graph


def test_the_compiler_never_imports_the_front():
    for module, imported in import_graph().items():
        assert not (module.startswith("codegen") and any(name.startswith("lazyops") for name in imported)), (
            module
        )


def test_there_is_no_import_cycle():
    graphlib.TopologicalSorter(import_graph()).prepare()


def test_importing_loads_neither_the_gpu_compiler_nor_sympy():
    run_python("""
        import sys, torch
        before = set(sys.modules)
        import lazyops
        assert not {"triton", "sympy"} & (sys.modules.keys() - before)
    """)


def test_every_op_of_the_graph_can_be_lowered():
    lowered = elementwise.PRIMITIVES | elementwise._EXPANSIONS.keys() | elementwise._SYNONYMS.keys()
    assert lowered == OPS | {"shift_left", "shift_right", "alias", "candidates"}


def test_every_op_on_floats_has_a_slope():
    assert SLOPES.keys() == OPS - NO_FLOATS - ir.COMPARISONS


@pytest.mark.parametrize("op", sorted(elementwise.PRIMITIVES - {"neg", "not", "quotient", "where"}))
def test_every_primitive_can_be_printed(op):
    assert op in text.OPERATORS or hasattr(torch, op.removeprefix("rounded_"))
    assert op in text.OPERATORS or op in triton_ops.FUNCTIONS or op in ("minimum", "maximum")


@pytest.mark.parametrize("op", sorted(TO_FLOAT & elementwise.PRIMITIVES - {"div", "rounded_sub"}))
def test_every_function_of_floats_exists_in_c(op):
    assert c_math.needed(f"{op}_f32") and c_math.needed(f"{op}_f64")


def test_constants_are_keyed_by_type_and_bits():
    constants = [(0.0, torch.float32), (-0.0, torch.float32), (0, torch.int32), (False, torch.bool)]
    assert len({ir.const(*each) for each in constants}) == len(constants)
    assert ir.const(float("nan"), torch.float32) is ir.const(float("nan"), torch.float32)
