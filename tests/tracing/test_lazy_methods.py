"""Each method of LazyTensor gives under a tracer what it gives eagerly, with the same shape and dtype."""

import inspect

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import lazyops
from lazyops import LazyTensor
from lazyops._capture import functions
from lazyops._graph.expression import Expression

pytestmark = [pytest.mark.usefixtures("any_backend"), pytest.mark.filterwarnings("ignore")]

REDUCTIONS = "sum mean prod var std logsumexp any all max min amax amin"
ALONG_ONE = "argmax argmin max_argmax min_argmin median nanmedian"
SCANS = "cumsum cumprod cummax cummin logcumsumexp"
# In terms of a LazyTensor t and a tensor x of shape (5, 6), and indices i of that shape below 5.
CALLS = [
    *(
        f"t.{name}({given})"
        for name in REDUCTIONS.split()
        for given in ("", "(0, 1), keepdim=True", "axis=1")
    ),
    *(
        f"t.{name}({given})"
        for name in ALONG_ONE.split()
        for given in ("", "0, keepdim=True", "1, lazy=True")
    ),
    *(f"t.{name}({given})" for name in SCANS.split() for given in ("0", "1, reverse=True, lazy=True")),
    *"""
    t.norm(1, 0); t.norm(); t.var(False); t.topk(2, 0, lazy=True); t.sort(0, True); t.argsort()
    t.kthvalue(2); t.quantile(0.3, 1); t.nanquantile(0.5); t.histc(4, -1, 1); t.histogram(4)
    t.flatten().bincount(); t.nonzero(); t.argwhere(); t.nonzero(as_tuple=True); t.sqdist(x); t.dist(x, 1)
    t.dot(x); t @ x.T; t.__rmatmul__(x.T); t.matmul(x[0], lazy=True); t.softmax(0); t.log_softmax(1)
    t.materialize(); t.T; t.mT; t.H; t.mH; t.adjoint(); t.t(); t.permute(1, 0); t.transpose(0, 1)
    t.swapaxes(0, 1); t.swapdims(0, 1); t.movedim(0, 1); t.moveaxis(0, 1); t.unsqueeze(1).squeeze()
    t.expand(2, -1, -1); t.broadcast_to((2, 5, 6)); t[0].expand_as(x); t.flip(0, 1); t.narrow(1, 1, 2)
    t.select(0, 1); t.unbind(1); t.unfold(1, 2, 2); t.diagonal(1); t.reshape(-1, 2); t.T.view(30)
    t.T.view_as(x); t.T.reshape_as(x); t.unflatten(1, (2, 3)); t.repeat(2, 1); t.tril(); t.triu(1)
    t.gather(1, i); t.take_along_dim(i, 0); t.index_select(0, i[0]); t[i[0]]; t[0][LazyTensor(i)]
    t[1:, None, ::2]; t[..., 0]; t[i > 2]; t[LazyTensor(i) > 2]; t.masked_select(i > 2)
    t.scatter(1, i[:, :1], 1); t.index_fill(0, i[0], 1); t.index_put((i[0, :1],), x[0])
    t.index_put((i[0],), x[0], accumulate=True); t.masked_scatter(i > 2, x); t.index_add(0, i[:, 0], x)
    t.index_reduce(0, i[:, 0], x, 'amax'); t.scatter_add(1, i, x); t.scatter_reduce(1, i, x, 'amin')
    t.where(i > 2, 1); t.masked_fill(i > 2, 1); t.clamp(0, x); t.clip(max=1); t.clamp_min(0); t.clamp_max(x)
    t.to(torch.float16); t.type_as(i); t.add(x, alpha=2); t.real; t.cfloat().imag
    t.div(2, rounding_mode='floor'); lazyops.stack([t, x], dim=1); lazyops.where(i > 2, 1.0, 0); list(t)
    """.replace("\n", ";").split(";"),
]
for name, method in vars(Expression).items():
    if inspect.isfunction(method) and f"LazyTensor.{name}" in functions.OURS:
        required = [x for x in inspect.signature(method).parameters.values() if x.default is x.empty]
        CALLS += {1: [f"t.{name}()"], 2: [f"t.{name}(x)", f"t.{name}(2)"]}.get(len(required), [])
CALLS = [call.strip() for call in CALLS if call.strip()]


def stored(result):
    if isinstance(result, tuple | list):
        return list(map(stored, result))
    return result.materialize() if isinstance(result, LazyTensor) else result


def test_every_method_is_called():
    names = {name.partition(".")[2] for name in functions.OURS if name.startswith("LazyTensor.")}
    missing = {name for name in names if not any(f".{name}" in call for call in CALLS)}
    assert missing == {"__getitem__", "__matmul__"}  # which are spelled as operators


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.bool], ids=str)
@pytest.mark.parametrize("start", range(4))
def test_traced_as_eager(start, dtype):
    compared, x, i = 0, (torch.rand(5, 6) * 3).to(dtype), torch.randint(5, (5, 6))
    for call in CALLS[start::4]:

        def function(x, i, call=call):
            return stored(
                eval(
                    call,
                    {
                        "torch": torch,
                        "lazyops": lazyops,
                        "LazyTensor": LazyTensor,
                        "t": LazyTensor(x),
                        "x": x,
                        "i": i,
                    },
                )
            )

        try:
            expected = function(x, i)
        except (TypeError, ValueError, RuntimeError, AttributeError):  # not with this dtype or operand
            continue
        print(call)
        assert_close(make_fx(lambda x, i: function(x, i))(x, i)(x, i), expected, equal_nan=True)
        compared += 1
    assert compared > len(CALLS) / 10
