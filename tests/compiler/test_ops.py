import pytest
import torch

from lazyops._codegen import ir
from lazyops._codegen.emit import text
from lazyops._codegen.emit.c import c_math
from lazyops._codegen.emit.triton import triton_ops
from lazyops._codegen.ir import elementwise
from lazyops._gradients.slopes import SLOPES
from lazyops._graph.elementwise import NO_FLOATS, OPS, TO_FLOAT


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
