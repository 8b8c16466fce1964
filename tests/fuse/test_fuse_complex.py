"""Complex numbers under `fuse`, against the same function undecorated."""

import math

import pytest
import torch
from torch.testing import assert_close

from lazyops import fuse

pytestmark = pytest.mark.usefixtures("any_backend")
# So many points have pairs that are not stored.
N = 200


def real(*shape):
    return torch.randn(shape, dtype=torch.float64)


def randn(*shape):
    return torch.randn(shape, dtype=torch.complex128)


def outcome(function, tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    result = function(*leaves)
    generator = torch.Generator(result.device).manual_seed(0)
    weights = torch.randn(result.shape, dtype=result.dtype, generator=generator)
    return result, torch.autograd.grad(result, leaves, weights, allow_unused=True)


def check(function, *tensors, **options):
    fused, expected = fuse(function), outcome(function, tensors)
    for _ in range(2):  # the second call skips the body
        assert_close(outcome(fused, tensors), expected, rtol=1e-10, atol=1e-10, **options)


def fourier_transform(k, x, c):
    return torch.exp(-2j * math.pi * (k @ x.T)) @ c


def real_kernel_on_complex_weights(x, y, c):
    return ((-torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist")).exp() * c).sum(1)


def structure_factor(q, r, f):
    amplitude = (f[None, :] * torch.exp(1j * torch.einsum("qd,nd->qn", q, r))).sum(dim=-1)
    return (amplitude * amplitude.conj()).real / len(r) + amplitude.abs() ** 2


def adjoint_nufft(k, x, c):
    phase = torch.matmul(k, x.transpose(0, 1))
    matrix = torch.complex(torch.cos(phase), -torch.sin(phase))
    return matrix.conj().T @ (matrix @ c)


def helmholtz(x, y, c):
    r = torch.linalg.norm(x.unsqueeze(1) - y.unsqueeze(0), dim=-1)
    green = torch.exp((0.1 + 3j) * 1j * r) / (4 * math.pi * r)
    green.fill_diagonal_(0)
    return torch.mv(green * (1j * 3 - 1 / r), c)


def point_vortices(x, y, c):
    z = torch.view_as_complex(x[:, :2].contiguous())
    gaps = z[:, None] - z
    gaps.diagonal().fill_(math.inf)
    return (c / gaps).sum(1).conj() / (2j * math.pi)


def s4_kernels(x, y, c):
    w = -torch.exp(x[:, 0]) + 1j * x[:, 1]
    steps = torch.arange(len(y), device=y.device)
    vandermonde = (
        2 * torch.einsum("n,nl->l", c * (torch.exp(w) - 1.0) / w, torch.exp(w.unsqueeze(-1) * steps)).real
    )
    omega = torch.tensor(math.e ** (-1j / len(y)), dtype=c.dtype) ** steps
    z = 2 * (1 - omega) / (1 + omega)
    v, poles = torch.cat([c, c.conj()], dim=-1), torch.cat([w, w.conj()], dim=-1)
    cauchy = torch.sum(v.unsqueeze(-1) / (z.unsqueeze(-2) - poles.unsqueeze(-1)), dim=-2)
    return torch.fft.ifft(cauchy).real + vandermonde


def rotary_attention(x, y, c):
    angles = torch.outer(torch.arange(len(x), dtype=x.dtype), 1 / 100 ** torch.arange(3, dtype=x.dtype))
    turns = torch.polar(torch.ones_like(angles), angles)

    def rotated(t):
        return torch.view_as_real(torch.view_as_complex(t.reshape(len(t), -1, 2)) * turns).flatten(1)

    q, k = rotated(torch.cat([x, y], 1)), rotated(torch.cat([y, x], 1))
    return (q @ k.T).softmax(-1) @ torch.view_as_real(c)


PROJECTS = (
    structure_factor, adjoint_nufft, helmholtz, point_vortices, s4_kernels, rotary_attention,
    real_kernel_on_complex_weights,
)  # fmt: skip


@pytest.mark.parametrize("function", PROJECTS)
def test_formulas_as_projects_spell_them(function):
    check(function, real(N, 3), real(N, 3), randn(N))


def test_on_every_backend(target):
    check(fourier_transform, real(N, 3), real(N, 3), randn(N))


def _in_place(s, z):
    s *= 2j
    s += z
    s.div_(z[:, None]).exp_()


def _through_parts(s, z):
    s.real.mul_(2)
    s.imag[1:] += z.real


def _to_parts(s, z):
    s.imag = z.real
    s.real = s.real * 2


def _through_a_conjugate(s, z):
    s.mH[2:].mul_(z)


def _through_pairs(s, z):
    pairs = torch.view_as_real(s)
    pairs[..., 1] *= 3
    torch.view_as_complex(pairs).add_(1j)


def _to_copies(s, z):
    s.conj().resolve_conj().zero_()
    s.conj_physical().zero_()
    s.resolve_conj().mul_(z)


def _by_masks(s, z):
    s[z.real > 0] = 1j
    s.masked_fill_(z.imag > 0, 2)


@pytest.mark.parametrize(
    "write",
    [_in_place, _through_parts, _to_parts, _through_a_conjugate, _through_pairs, _to_copies, _by_masks],
)
@pytest.mark.parametrize("n", [3, N])
def test_writes_reach_every_view(write, n):
    def function(z):
        s = z[:, None].abs() / 8 - z / 8
        seen = s.imag
        write(s, z)
        return s.sum(1) + seen.sum(0)

    z = randn(n) + 3
    assert_close(fuse(function)(z), function(z))
    if write is not _in_place:  # whose backward pass torch refuses
        check(function, z)


def test_an_empty_tensor_is_filled_by_parts():
    def function(x):
        z = torch.empty(len(x), dtype=torch.complex128)
        z.real, z.imag = x.cos(), x * 2
        return z

    check(function, real(5))


def test_a_write_to_a_part_of_an_argument():
    def function(z):
        before = z * 2
        z.imag.zero_()
        return before + z.conj()

    z = randn(5)
    ours, theirs = z.clone(), z.clone()
    assert_close((fuse(function)(ours), ours), (function(theirs), theirs))


def test_results_that_are_views_share_their_memory():
    def function(z):
        s = z.exp()
        return s, s.real, s.conj(), torch.view_as_real(s)

    z = randn(3, 4).T
    ours, theirs = fuse(function)(z), function(z)
    for results in (ours, theirs):
        results[1].add_(1)
    assert_close(ours, theirs, check_stride=True)
    assert [x.is_conj() for x in ours] == [x.is_conj() for x in theirs]


@pytest.mark.parametrize(
    "function",
    [
        lambda z, x: z * x,
        lambda z, x: (z.exp() * x).mT,
        lambda z, x: (z * x).imag,
        lambda z, x: (z * x).conj(),
        lambda z, x: (z * x).mH,
        lambda z, x: torch.view_as_real(z * x),
        lambda z, x: (z.abs() * x).sum(1),
        lambda z, x: torch.polar(x.abs(), z.angle()),
    ],
)
def test_layouts(function):
    z, x = randn(3, 4, 5).permute(2, 0, 1), real(3, 4, 5).permute(2, 0, 1)
    check(function, z, x, check_stride=True)
    assert fuse(function)(z, x).is_conj() == function(z, x).is_conj()


def test_a_repeated_call_sees_a_conjugate_and_another_number():
    def function(z, factor):
        return (z * factor + z.conj()).sum()

    fused, z = fuse(function), randn(5)
    for arguments in ((z, 1j), (z, 1j), (z.conj(), 1j), (z, 2 + 1j)):
        assert_close(fused(*arguments), function(*arguments))


def test_an_input_may_change_before_the_backward_pass():
    def gradient(function):
        z, w = torch.full((4,), 1j, requires_grad=True), torch.full((4,), 2 + 1j)
        result = function(z, w)
        w.zero_()
        return torch.autograd.grad(result, z)

    def function(z, w):
        return (z + w).exp().abs().sum()

    assert_close(gradient(fuse(function)), gradient(function))


def test_a_loop_of_root_finding():
    def durand_kerner(roots, z):
        for _ in range(12):
            gaps = z[:, None] - z + torch.eye(len(z)) * 1e3
            z = z - 1e-3 * (1 / (z[:, None] - roots) - 1 / gaps).mean(1).sgn()
        return z

    check(durand_kerner, randn(N), 5 * randn(N))


def test_a_stencil_on_complex_pairs():
    def function(z):
        s = (1j * z[:, None].real * z).exp()
        for _ in range(5):
            s = s + 0.1j * (s.roll(1, 0) + s.roll(-1, 0) + s.roll(1, 1) + s.conj().roll(-1, 1))
        return s.sum(1)

    check(function, randn(N) / 4)


def test_transforms():
    k, x, c = real(2, N, 3), real(N, 3), randn(N)
    functions = fuse(fourier_transform), fourier_transform
    assert_close(*(torch.vmap(each, (0, None, None))(k, x, c) for each in functions))
    assert_close(*(torch.func.jvp(each, (k[0], x, c), (k[1], x, c * 1j)) for each in functions))
    losses = (lambda c, each=each: each(k[0], x, c).abs().sum() for each in functions)
    assert_close(*(torch.func.grad(loss)(c) for loss in losses))


def test_factories_and_what_torch_must_compute():
    def function(z):
        total = torch.zeros(len(z), len(z), dtype=z.dtype) + torch.full_like(z, 1j)
        total += torch.eye(len(z), dtype=z.dtype) * z.asin() + z.cumprod(0).sigmoid()
        return total.mean(0)

    check(function, randn(N))


def test_explain_shows_both_passes():
    text = fuse(fourier_transform).explain(real(N, 3), real(N, 3), randn(N), backward=True, target="c")
    forward, backward = text.split("backward pass:")
    assert "cos(" in forward and "exp" not in forward and "sin(" in backward
