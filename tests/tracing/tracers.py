"""Each way to trace a function of two point sets, and the check of what it gives."""

import io

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

SIZES = [(20, 30), (25, 33), (70, 41)]


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def points(rows, terms):
    return tuple(torch.randn(count, 3, dtype=torch.float64, requires_grad=True) for count in (rows, terms))


def reloaded(exported):
    file = io.BytesIO()
    torch.export.save(exported, file)
    file.seek(0)
    return torch.export.load(file)


def exported(function, strict=False):
    lengths = ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC})
    args = tuple(x.detach() for x in points(10, 12))
    return torch.export.export(Calling(function), args, dynamic_shapes=(lengths,), strict=strict)


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(Calling(function), backend=backend, **{"fullgraph": True, **options})


def graph_of_compiled(function):
    """The forward graph that a backend gets, with the numbers of points left open."""
    graphs, inputs = [], points(10, 12)
    for each in inputs:
        torch._dynamo.maybe_mark_dynamic(each, 0)
    compiled(function, aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph.graph) or graph))(
        *inputs
    )
    return graphs[0]


TRACERS = {
    "compile": compiled,
    "export": lambda function: reloaded(exported(function)).module(),
}
OTHER_TRACERS = {
    "dynamo alone": lambda function: compiled(function, "eager"),
    "strict export": lambda function: reloaded(exported(function, strict=True)).module(),
    "decomposed": lambda function: reloaded(exported(function).run_decompositions()).module(),
    "make_fx": lambda function: make_fx(lambda x, y: function(x, y), tracing_mode="symbolic")(
        *points(10, 12)
    ),
}


def with_gradients(function, inputs, others=()):
    results = function(*inputs)
    results = list(results) if isinstance(results, tuple | list) else [results]
    torch.manual_seed(0)
    losses = [(x * torch.randn(x.shape, dtype=x.dtype)).real.sum() for x in results if x.requires_grad]
    found = torch.autograd.grad(losses, (*inputs, *others), allow_unused=True) if losses else ()
    return results, [
        torch.zeros_like(x) if g is None else g for x, g in zip((*inputs, *others), found, strict=False)
    ]


def assert_same(traced, plain, sizes=SIZES, others=()):
    for size in sizes:
        inputs = points(*size)
        assert_close(with_gradients(traced, inputs, others), with_gradients(plain, inputs, others))


def formulas_in(graph):
    return [node for node in graph.nodes if node.target is torch.ops.lazyops.formula.default]
