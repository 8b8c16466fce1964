"""`fuse` among the rest of Python and torch: results, modules, transforms, errors and inspection."""

import collections
import copy
import dataclasses
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lazyops import LazyTensor, fuse
from lazyops._errors import UnsupportedOperationError
from lazyops._frontends.fuse import stages

N = 160  # an N by N value is pairwise
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Record:
    first: torch.Tensor
    second: torch.Tensor


def points(n=N, **options):
    return torch.randn(n, 3, dtype=torch.float64, **options)


def pairs(x, y):
    return (x[:, None] - y[None]).square().sum(-1)


def soft_nearest(x, y):
    return (-pairs(x, y)).logsumexp(1)


@fuse
def decorated(x):
    return x.sum(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Dropout(0.5))
        self.centres = nn.Parameter(torch.randn(N, 3))
        self.register_buffer("seen", torch.zeros(3))

    def forward(self, x):
        shifted = x - self.seen
        self.seen += x.mean(0)
        self.last = soft_nearest(self.embed(shifted), self.centres)
        return self.last


class FusedModel(Model):
    @fuse
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize(
    "pack",
    [Pair, Record, lambda a, b: [a, (b, 3)], lambda a, b: collections.OrderedDict(a=a, b={"b": b})],
    ids=["named tuple", "dataclass", "list", "dict"],
)
def test_containers_hold_plain_tensors(pack):
    def function(x):
        return pack(x.sum(0), pairs(x, x))

    x = points(requires_grad=True)
    actual, expected = fuse(function)(x), function(x)
    assert type(actual) is type(expected)
    if pack is Record:
        actual, expected = vars(actual), vars(expected)
    assert_close(actual, expected)
    assert {type(leaf) for leaf in torch.utils._pytree.tree_leaves(actual)} <= {torch.Tensor, int}


def test_results_keep_their_identity():
    @fuse
    def log(x, history):
        y = x * 2
        history.append(y)
        history.append(y[0])
        return history, y, y, x, x.max(0)

    x, history = points(), []
    returned, first, second, same, pair = log(x, history)
    assert returned is history and first is second is history[0] and same is x
    assert type(pair) is torch.return_types.max
    first.zero_()
    assert not history[1].any()


def test_tensors_made_inside_collect_gradients():
    made = {}

    @fuse
    def function(x):
        made["leaf"], made["parameter"] = torch.ones(3).requires_grad_(), nn.Parameter(torch.ones(3))
        return (x * made["leaf"] * made["parameter"]).sum()

    x = torch.randn(5, 3)
    function(x).backward()
    assert_close([value.grad for value in made.values()], [x.sum(0)] * 2)
    assert isinstance(made["parameter"], nn.Parameter)


@pytest.mark.parametrize("ending", ["return", "raise", "explain"])
def test_pairwise_value_left_behind_keeps_its_meaning(ending):
    left = []

    @fuse
    def function(x):
        left.append(pairs(x, x))
        return {"return": x, "explain": x}[ending]

    x = points()
    expected = pairs(x, x).sum(1)
    try:
        function.explain(x) if ending == "explain" else function(x)
    except KeyError:
        assert type(x + 1) is torch.Tensor
    x.zero_()
    assert_close(fuse(lambda: left[0].sum(1))(), expected)
    assert_close(left[0].sum(1), expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_module_with_state(clone):
    plain, fused = Model().double(), clone(FusedModel()).double()
    fused.load_state_dict(plain.state_dict())
    x = points()
    for seed in range(2):
        for model in (plain, fused):
            torch.manual_seed(seed)
            assert model(x) is model.last
            model.last.sum().backward()
        assert_close(fused.last, plain.last)
        assert_close(fused.state_dict(), plain.state_dict())
        assert_close([each.grad for each in fused.parameters()], [each.grad for each in plain.parameters()])


def test_pickling_finds_functions_by_name():
    for function in (decorated, FusedModel.forward):
        assert pickle.loads(pickle.dumps(function)) is function
    x = points()
    assert_close(pickle.loads(pickle.dumps(fuse(soft_nearest)))(x, x), soft_nearest(x, x))


def test_only_functions_bind_as_methods():
    class Owner:
        exp = fuse(torch.exp)
        double = fuse(staticmethod(lambda x: x * 2))

    assert Owner().exp(torch.zeros(())) + Owner().double(torch.ones(())) == 3


def test_copying_inside():
    @fuse
    def function(x):
        y = x * 2
        copies = copy.deepcopy(y), pickle.loads(pickle.dumps(y)), copy.deepcopy([y[0]])[0]
        y += 1
        return copies

    x = points()
    assert_close(function(x), (x * 2, x * 2, x[0] * 2))


TRANSFORMS = {
    "grad": lambda f, x, y: torch.func.grad(lambda x: f(x, y).sum())(x),
    "vjp": lambda f, x, y: torch.func.vjp(f, x, y)[1](x[:, 0]),
    "jvp": lambda f, x, y: torch.func.jvp(f, (x, y), (y, x)),
    "jacrev": lambda f, x, y: torch.func.jacrev(f)(x[:4], y),
    "vmap": lambda f, x, y: torch.func.vmap(f, (0, None))(torch.stack([x, y]), y),
    "compile": lambda f, x, y: torch.compile(lambda x: f(x + 1, y) * 2, backend="aot_eager")(x),
    "checkpoint": lambda f, x, y: torch.autograd.grad(
        checkpoint(f, x.requires_grad_(), y, use_reentrant=False).sum(), x
    ),
    "inference": lambda f, x, y: torch.inference_mode()(lambda: f(x + 1, y))(),
}


def with_steps_in_torch(x, y):
    z = x * 2
    before = z.sum(1)
    z[0] = 1
    return soft_nearest(z, y).sort().values + before + z[z[:, 0].argmax(0, keepdim=True), 1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("function", [soft_nearest, with_steps_in_torch])
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_around(transform, function):
    x, y = points(), points()
    assert_close(transform(fuse(function), x, y), transform(function, x, y))


def test_autocast_gives_the_same_dtypes():
    def function(x):
        early = x @ x.T
        with torch.autocast("cpu"):
            products = [x @ x.T, torch.inner(x, x), torch.inner(x[0], x[1]), torch.cdist(x.bfloat16(), x)]
            products += [torch.einsum(each, x, x) for each in ("ik,jk", "ik,ik->ik", "ik,ik->i", "ik,jl->ij")]
            return early.sum(1).sort().values, *products

    x = torch.randn(20, 3)
    actual, expected = fuse(function)(x), function(x)
    assert_close(actual, expected, rtol=0.05, atol=0.05)
    assert_close(actual[0], expected[0])


def test_operators_of_other_classes_get_their_turn():
    class Identity:
        __rmatmul__ = __radd__ = __rpow__ = lambda self, other: other

    x = points()
    assert_close(fuse(lambda x: ((x * 2) @ Identity() + Identity()) ** Identity())(x), x * 2)


def test_nested_functions_and_lazy_tensors():
    inner = fuse(pairs)

    @fuse
    def outer(x):
        doubled = x * 2
        return inner(doubled, x).amin(1), LazyTensor(doubled)[:, None].sqdist(LazyTensor(x)[None]).min(1) + 1

    x = points()
    expected = pairs(x * 2, x).amin(1)
    assert_close(outer(x), (expected, expected + 1))


def test_threads():
    fused, inputs = fuse(with_steps_in_torch), [points() for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(fused, inputs, inputs)), list(map(with_steps_in_torch, inputs, inputs)))


@pytest.mark.parametrize("function", [soft_nearest, with_steps_in_torch, lambda x, y: {0: [x * y]}[0][0]])
@pytest.mark.parametrize("container", [lambda result: result, lambda result: Record(result, result)])
def test_nothing_waits_for_the_garbage_collector(function, container):
    fused = fuse(lambda x: container(function(x, x)))
    fused(points())
    x = points()
    gc.disable()
    try:
        references = weakref.ref(x), weakref.ref(getattr(result := fused(x), "first", result))
        del x, result
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_closure_goes_with_its_fused_function():
    def reference_after_a_call():
        y = points()
        fuse(lambda x, distances: distances(x).sum(1))(points(), lambda x: pairs(x, y))
        return weakref.ref(y)

    assert reference_after_a_call()() is None


def test_unused_values_are_not_computed(monkeypatch):
    computed, evaluate = [], stages.evaluate
    monkeypatch.setattr(
        stages, "evaluate", lambda roots, **rest: computed.extend(roots) or evaluate(roots, **rest)
    )

    @fuse
    def function(x):
        _unused = pairs(x, x).sum(0)
        return pairs(x, x).max(1).values

    function(points())
    assert [(node.shape, node.dtype) for node in computed] == [((N,), torch.float64)]


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("linalg_inv", lambda k: torch.linalg.inv(k)),
        ("__bool__", lambda k: 1 if k else 0),
        ("numpy", lambda k: k.numpy()),
    ],
)
def test_missing_operation_on_pairs_names_itself_and_the_line(name, use):
    with pytest.raises(UnsupportedOperationError, match=name) as caught:
        fuse(lambda x: use(pairs(x, x)))(torch.randn(5000, 3))
    assert "apply the operation outside" in str(caught.value)
    assert f"{__file__}:{use.__code__.co_firstlineno}" in str(caught.value)
    assert_close(decorated(torch.ones(2)), torch.tensor(2.0))


def test_inspection():
    fused, x = fuse(soft_nearest), points()
    assert "triton.jit" in fused.source(x, y=x)
    assert fused.signature(x, x + 1) == fused.signature(x + 2, x)
    assert fused.signature(x, x) != decorated.signature(x)
    assert fuse(with_steps_in_torch).explain(x, x).startswith("ran in torch, on stored operands: __setitem__")
