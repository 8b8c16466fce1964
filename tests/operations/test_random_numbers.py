import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lazyops
from lazyops import LazyTensor, fuse
from lazyops._frontends.fuse.trace import Trace

pytestmark = pytest.mark.usefixtures("any_backend")


def ones(*shape, dtype=torch.float32):
    return LazyTensor(torch.ones((), dtype=dtype).expand(shape))


def seeded(function, *args, **kwargs):
    torch.manual_seed(1)
    return function(*args, **kwargs)


def points(dtype=torch.float64):
    return [torch.randn(n, 2, dtype=dtype, requires_grad=True) for n in (150, 130, 130)]


def attention(q, k, v, p=0.3):
    return F.dropout((q @ k.T).softmax(-1), p) @ v


def kept(p=0.3):
    """What `attention` multiplies its weights by, if it is seeded alike."""
    return seeded(F.dropout, ones(150, 130, dtype=torch.float64), p).materialize()


def assert_standard(values):
    """Each would be a standard normal."""
    values = values.flatten()
    assert values.abs().max() < math.sqrt(2 * math.log(len(values))) + 2
    assert abs(values.square().mean() - 1) < 5 * math.sqrt(2 / len(values))


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_is_independent_along_every_axis_and_between_calls(p):
    masks = torch.stack([F.dropout(ones(4, 512, 512), p).materialize() for _ in range(4)])
    assert_close(masks.unique(), torch.tensor([0, 1 / (1 - p)]))
    z = (masks - 1) / math.sqrt(p / (1 - p))
    assert_standard(z.sum(-1) / 512**0.5)
    assert_standard(z.sum(-2) / 512**0.5)
    minors = z[..., ::2, ::2] * z[..., 1::2, ::2] * z[..., ::2, 1::2] * z[..., 1::2, 1::2]
    assert_standard(minors.sum((1, 3)) / 1024**0.5)
    for table in (z.reshape(16, -1), z[0].reshape(2048, 512), z[0].reshape(2048, 512).T):
        correlations = table @ table.T / table.shape[1] ** 0.5
        pairs = correlations[tuple(torch.triu_indices(len(table), len(table), 1))]
        assert pairs.abs().max() < 8 and abs(pairs.square().mean() - 1) < 5 * math.sqrt(3 / len(pairs))


DRAWS = {
    "rand_like": (torch.rand_like, lambda x: x),
    "randn_like": (torch.randn_like, torch.special.ndtr),
    "float64": (lambda s: torch.rand_like(s, dtype=torch.float64), lambda x: x),
    "normal": (lambda s: torch.normal(s * 0 + 1, 2.0), lambda x: torch.special.ndtr((x - 1) / 2)),
    "uniform_": (lambda s: torch.empty_like(s).uniform_(-1, 3), lambda x: (x + 1) / 4),
    "normal_": (lambda s: s.normal_(1, std=2), lambda x: torch.special.ndtr((x - 1) / 2)),
    "exponential_": (lambda s: s.exponential_(2), lambda x: 1 - (-2 * x).exp()),
}


@pytest.mark.parametrize(("draw", "cdf"), DRAWS.values(), ids=DRAWS)
def test_distributions(draw, cdf):
    found = fuse(lambda x: draw(x @ x.T))(torch.ones(400, 2))
    quantiles = cdf(found.double().flatten().sort().values)
    assert (quantiles - torch.linspace(0, 1, 400**2)).abs().max() < 2 / 400  # Kolmogorov and Smirnov's test


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_uniform_halves_stay_below_one(dtype):
    found = torch.rand_like(ones(300, 300, dtype=dtype)).materialize()
    assert found.dtype is dtype and found.min() == 0 and found.max() == 1 - torch.finfo(dtype).eps / 2


def test_bernoulli_follows_its_probabilities():
    p = torch.tensor([0, 0.01, 0.5, 1.0])
    assert_close(torch.bernoulli(ones(40_000, 4) * p).mean(0), p, rtol=0.15, atol=0)
    filled = fuse(lambda x, p: (x @ x.T).bernoulli_(p).mean())
    assert [round(filled(torch.ones(400, 2), p).item(), 2) for p in (0, 0.25, 1)] == [0, 0.25, 1]


def test_gumbel_softmax_samples_the_softmax():
    logits = torch.tensor([0.0, 1.0, 2.0], requires_grad=True)
    shares = F.gumbel_softmax(ones(40_000, 3) * logits, hard=True).mean(0)
    assert_close(shares, logits.softmax(0), rtol=0, atol=0.01)
    assert torch.autograd.grad(shares[0], logits)[0].sign().tolist() == [1, -1, -1]


def test_every_backend_draws_the_same_numbers_in_both_passes(target):
    inputs = points()
    with lazyops.options(backend="torch"):
        mask = kept()
    found, expected = (
        seeded(fuse(attention), *inputs),
        (inputs[0] @ inputs[1].T).softmax(-1) * mask @ inputs[2],
    )
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in (found, expected)))


def test_a_repeated_call_skips_the_body_and_draws_anew(monkeypatch):
    fused, inputs = fuse(attention), points()
    first = [seeded(fused, *inputs), fused(*inputs), fused(*inputs)]
    monkeypatch.delattr(Trace, "record")
    assert_close([seeded(fused, *inputs), fused(*inputs), fused(*inputs)], first, rtol=0, atol=0)
    assert not torch.equal(first[0], first[1]) and not torch.equal(first[1], first[2])


def test_another_seed_or_probability_compiles_nothing():
    F.dropout(ones(30, 40), 0.1).sum(1)
    before = lazyops.cache_info().compiles
    assert F.dropout(ones(30, 40), 0.6).sum(1).any() and not F.dropout(ones(30, 40), 1.0).sum(1).any()
    assert lazyops.cache_info().compiles == before


def test_a_generator_takes_the_place_of_the_default_one():
    fused = fuse(lambda x, generator: torch.bernoulli((x @ x.T).sigmoid(), generator=generator).sum(1))
    x = torch.randn(200, 2)
    state = torch.get_rng_state()
    a, b, c = (fused(x, torch.Generator().manual_seed(seed)) for seed in (1, 1, 2))
    assert torch.equal(a, b) and not torch.equal(a, c) and torch.equal(state, torch.get_rng_state())


SPELLINGS = {
    "module": torch.nn.Dropout(0.3),
    "in place": lambda w: (F.dropout(w, 0.3, inplace=True), w)[1],
    "torch.dropout": lambda w: torch.dropout(w, 0.3, train=True),
    "torch.dropout_": lambda w: torch.dropout_(w, 0.3, True),
    "by hand": lambda w: w * torch.empty_like(w).bernoulli_(0.7) / 0.7,
}


@pytest.mark.parametrize("drop", SPELLINGS.values(), ids=SPELLINGS)
def test_spellings_of_dropout(drop):
    q, k, v = points()
    assert_close(seeded(fuse(lambda: drop(q @ k.T) @ v)), (q @ k.T) * kept() @ v)


def test_a_dropped_nan_stays():
    assert F.dropout(ones(9, 9) * math.nan).materialize().isnan().all()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_draws_the_same_numbers_again(use_reentrant):
    inputs = points()
    expected = torch.autograd.grad(seeded(fuse(attention), *inputs).square().sum(), inputs)
    seeded(checkpoint, fuse(attention), *inputs, use_reentrant=use_reentrant).square().sum().backward()
    assert_close([each.grad for each in inputs], list(expected))


def test_vmap_decides_whether_a_batch_shares_its_numbers():
    q, k, v = points()

    def batched(randomness):
        return torch.vmap(fuse(attention), (0, None, None), randomness=randomness)(q.expand(2, -1, -1), k, v)

    assert torch.equal(*batched("same")) and not torch.equal(*batched("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        batched("error")


def test_values_that_are_not_pairwise_keep_torchs_numbers():
    def function(x):
        samples = torch.randn(1_500_000, 3).mean(0) + torch.rand(len(x), len(x)).mean()
        return F.dropout(x * 2) + torch.randn_like(x.exp()) + torch.empty_like(x).uniform_() + samples

    x = torch.randn(200, 3)
    assert_close(seeded(fuse(function), x), seeded(function, x))


@pytest.mark.parametrize(
    "draw",
    [
        lambda s: torch.rand(s.shape),
        lambda s: torch.randn(*s.shape, dtype=s.dtype),
        lambda s: s.new_empty(s.shape).uniform_(),
        lambda s: torch.bernoulli(torch.full(s.shape, 0.5)),
    ],
)
def test_a_pairwise_size_is_lazy(programs, draw):
    x = torch.ones(300_000, 2)
    fuse(lambda x: ((s := x @ x.T) * draw(s)).sum(1))(x)
    assert len(programs) == 1


def test_rows_beyond_32_bits_differ():
    rows = torch.rand_like(ones(2, 2**32, 50))[:, 7].materialize()
    assert not torch.equal(*rows)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s: torch.dropout(s, 1.5, True), "between 0 and 1"),
        (lambda s: s.bernoulli_(-1), "between 0 and 1"),
        (lambda s: s.uniform_(2, 1), "to must be"),
        (lambda s: s.normal_(0, -1), "std must be"),
        (lambda s: torch.rand_like(s > 0), "needs floats"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(RuntimeError, match=message):
        fuse(lambda x: mistake(x @ x.T).sum())(torch.ones(200, 2))


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_anew():
    inputs, fused, graph = (
        [x.detach().cuda() for x in points(torch.float32)],
        fuse(attention),
        torch.cuda.CUDAGraph(),
    )
    fused(*inputs)
    with torch.cuda.graph(graph):
        result = fused(*inputs)
    graph.replay()
    first = result.clone()
    graph.replay()
    assert not torch.equal(first, result)
