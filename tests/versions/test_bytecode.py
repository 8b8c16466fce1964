"""Which functions count as pure must not depend on the version of Python."""

import dis

import pytest
import torch

from lazyops._frontends.fuse.purity import Description, Opaque

PURE = {
    "operators": "x += -x @ +x.T // 2 % 3 ** 2; return ~(x > 0) & (x != 1) | (0 < SCALE <= 2 and not x.ndim)",
    "subscripts": "x[1:, None] = x[..., ::2][0]; x[:2] = 1; return x[1:]",
    "calls": "return torch.cat([*x, x], **{'dim': 0}).sum(*(0,), keepdim=True), (*x,)",
    "unpacking": "a, *b = x; a, b = b, a; del b; return a",
    "comprehensions": "return [y * SCALE for y in x if y is not None], {k: x for k in 'ab'}, {k for k in x}",
    "generator": "return sum(y * x for y in x), any(y in (1, 2) for y in x)",
    "closure": "def g(y: int = 1, *, z=2):\n  return x * y * SCALE\n return g() if x is None else g(2)",
    "loops": "for i in range(3):\n  while i:\n   i -= 1\n   if i: continue\n   break\n return x",
    "assertion": "assert x.ndim == 2, f'{x.shape!r:>9} {x.ndim}'; return x",
    "blocks": "try:\n  with x.device:\n   return x\n finally:\n  x = None",
    "match": "match x.shape:\n  case (1, *rest): return rest\n  case _: return x",
}
IMPURE = {
    "global": "global SCALE; SCALE = 3",
    "attribute": "x.note = 1",
    "import": "import random",
    "class": "class A: pass",
    "private": "return x._version",
    "private in a pattern": "match x:\n  case int(_version=version): return version",
    "in a comprehension": "return [y._version for y in x]",
    "mutable": "return [y * SETTINGS[0] for y in x]",
}


def function_of(body):
    namespace = {"torch": torch, "SCALE": 2.0, "SETTINGS": bytearray(1)}
    exec(f"def f(x):\n {body}", namespace)
    return namespace["f"]


@pytest.mark.parametrize("body", PURE.values(), ids=PURE)
def test_pure(body):
    function = function_of(body)
    before = Description().key([function])
    assert Description().key([function]) == before
    function.__globals__["SCALE"] = 3.0
    assert (Description().key([function]) != before) == ("SCALE" in body)


@pytest.mark.parametrize("body", IMPURE.values(), ids=IMPURE)
def test_impure(body):
    with pytest.raises(Opaque):
        Description().key([function_of(body)])


@pytest.mark.parametrize("opname", ["LOAD_GLOBAL_BORROW", "STORE_FAST_STORE_GLOBAL", "<255>"])
def test_an_unknown_instruction_is_impure(monkeypatch, opname):
    function = function_of("return x")
    first, *rest = dis.get_instructions(function)
    monkeypatch.setattr(dis, "get_instructions", lambda code: [first._replace(opname=opname), *rest])
    with pytest.raises(Opaque):
        Description().key([function])
