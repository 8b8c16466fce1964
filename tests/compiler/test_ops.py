import math

import pytest
import torch

from lazyops import LazyTensor
from lazyops._codegen import ir
from lazyops._codegen.emit import text
from lazyops._codegen.emit.c import c_math
from lazyops._codegen.emit.triton.triton_ops import TritonWriter
from lazyops._codegen.ir import elementwise, ops
from lazyops._codegen.library.source import Definitions
from lazyops._gradients.slopes import SLOPES
from lazyops._graph.complexes.arithmetic import WITH_KNOWN_VALUE
from lazyops._graph.elementwise import FLOAT_TO_FLOAT

_OPERATORS = {*text.OPERATORS, "neg", "not", "quotient", "where", "rounded_sub"}
FUNCTIONS = sorted(ops.PRIMITIVES.keys() - _OPERATORS)


def operands_of(op):
    dtype = torch.float32 if torch.float32 in op.among else torch.int32
    return [ir.symbol(f"a{k}", torch.bool if letter == "b" else dtype) for k, letter in enumerate(op.takes)]


@pytest.mark.parametrize("name", ops.OF_FORMULAS)
def test_every_op_of_a_formula_can_be_lowered_and_printed_for_triton(name):
    operands = operands_of(op := ops.OF_FORMULAS[name])
    value = elementwise.lower_map(name, operands, dtype := op.gives or operands[-1].dtype)
    assert value.dtype == dtype
    (writer := TritonWriter(Definitions(""))).compute([value])
    assert "a0" in "".join([*writer.lines, writer.text(value).code])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_function_exists_in_c_and_in_torch(name):
    assert c_math.needed(f"{name}_f32") and c_math.needed(f"{name}_f64")
    assert hasattr(torch, name)


def test_tanh_is_within_a_few_ulp(triton_target):
    sizes = torch.cat([torch.logspace(-37, 38, 2000), torch.linspace(0, 10, 20_000)])
    x = torch.cat([sizes, -sizes, torch.tensor([math.inf, -math.inf, math.nan])])
    found, exact = LazyTensor(x).tanh().materialize(), x.double().tanh()
    torch.testing.assert_close(found.double(), exact, rtol=3 * 2**-23, atol=0, equal_nan=True)
    assert torch.equal(found[:-1].signbit(), x[:-1].signbit())


def test_every_op_on_floats_has_a_slope():
    assert SLOPES.keys() == FLOAT_TO_FLOAT | WITH_KNOWN_VALUE | {"detach_unless"}


@pytest.mark.parametrize("name", ["mull", "mul", "sigmoid", "cast"])
def test_an_unknown_op_or_number_of_operands_is_refused(name):
    with pytest.raises(TypeError, match=f"no op '{name}' of 3 operands"):
        ir.apply(name, *(ir.const(1, dtype) for dtype in (torch.float32, torch.int64, torch.bool)))


def test_constants_are_keyed_by_type_and_bits():
    constants = [(0.0, torch.float32), (-0.0, torch.float32), (0, torch.int32), (False, torch.bool)]
    assert len({ir.const(*each) for each in constants}) == len(constants)
    assert ir.const(float("nan"), torch.float32) is ir.const(float("nan"), torch.float32)
