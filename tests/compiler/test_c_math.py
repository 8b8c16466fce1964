"""The C backend's math library, against torch in float64 and against libm in long double."""

import ctypes
import math
import re
import shutil
import subprocess
from pathlib import Path

import mpmath
import numpy as np
import pytest
import torch

from lazyops._codegen.emit.c import c_math

# The most ulps by which each function may miss, in float32 and in float64.
ULPS = {
    **dict.fromkeys(["exp", "exp2"], (1.5, 1.5)),
    **dict.fromkeys(["log", "log1p", "rsqrt", "cosh", "sinh", "expm1", "acos", "erf"], (2, 2)),
    **dict.fromkeys(["log2", "log10", "asin", "atan", "atan2", "tanh", "asinh", "acosh", "atanh"], (3, 3)),
    **dict.fromkeys(["sin", "cos", "pow", "hypot"], (1, 1)),
    "sqrt": (0.5, 0.5),
    "tan": (3, 1),
    "erfc": (1.5, 6),
    "erfinv": (4, 3),
    "lgamma": (1, 6),
    **dict.fromkeys(["fmod", "floor", "ceil", "round", "trunc", "copysign", "abs"], (0, 0)),
    **dict.fromkeys(["minimum", "maximum", "fmin"], (0, 0)),
}
BINARY = {"hypot", "atan2", "pow", "fmod", "copysign", "minimum", "maximum", "fmin"}
IN_LIBM = {"lgamma_f32", "fmod_f32"} | {
    f"{op}_f64" for op in ("sin", "cos", "tan", "erfinv", "lgamma", "pow", "fmod")
}
TYPES = {"f32": np.float32, "f64": np.float64}
C_TYPES = {np.float32: "float", np.float64: "double", np.longdouble: "long double", np.uint16: "uint16_t"}

# Each function's result type, argument type and number of arguments.
SIGNATURES = {
    **{f"{op}_{suffix}": (t, t, 1 + (op in BINARY)) for op in ULPS for suffix, t in TYPES.items()},
    **{f"fma_{suffix}": (t, t, 3) for suffix, t in TYPES.items()},
    "flushing_exp2_f32": (np.float32, np.float32, 1),
    **{f"{half}_to_f32": (np.float32, np.uint16, 1) for half in ("float16", "bfloat16")},
    **{f"f32_to_{half}": (np.uint16, np.float32, 1) for half in ("float16", "bfloat16")},
}
# NumPy has the other functions in long double.
LONG_SIGNATURES = {f"__builtin_{op}l": (np.longdouble, np.longdouble, 1) for op in ("erf", "erfc", "lgamma")}

FLAGS = "-std=c11 -O2 -fopenmp-simd -ffp-contract=off -fwrapv -fno-math-errno -fno-trapping-math -fPIC"
BLOCK = 4096  # a fixed length leaves no remainder loops to compile


class Library:
    """Compiled functions, applied over arrays."""

    def __init__(self, folder, signatures, flags, macros=""):
        self.signatures = signatures
        loops = macros
        for name, (result, argument, count) in signatures.items():
            parameters = "".join(f", const {C_TYPES[argument]} *{x}" for x in "abc"[:count])
            elements = ", ".join(f"{x}[i]" for x in "abc"[:count])
            loops += f"""
                void over_{name}({C_TYPES[result]} *out{parameters}) {{
                    #pragma omp simd
                    for (int i = 0; i < {BLOCK}; i++) out[i] = {name}({elements});
                }}"""
        source = ["#include <stdbool.h>", "#include <stdint.h>", *c_math.needed(loops), loops]
        (folder / "all.c").write_text("\n".join(source))
        command = f"cc {FLAGS} {flags} -Werror=implicit -save-temps=obj -shared all.c -o all.so -lm"
        subprocess.run(command.split(), cwd=folder, check=True)
        self.assembly = next(folder.glob("*.s")).read_text()
        self.functions = ctypes.CDLL(str(folder / "all.so"))

    def __call__(self, name, *arguments):
        result, argument, _ = self.signatures[name]
        arguments = np.broadcast_arrays(*arguments)
        size = arguments[0].size
        out = np.empty(size + -size % BLOCK, result)
        arrays = [out, *(np.resize(x.astype(argument), out.size) for x in arguments)]
        for start in range(0, size, BLOCK):
            self.functions[f"over_{name}"](*(ctypes.c_void_p(x[start:].ctypes.data) for x in arrays))
        return out[:size]

    def vectorises(self, name):
        if not re.search(r"vfmadd\w+[ps]s", self.assembly):
            pytest.skip("reads the assembly of x86 with fused multiply-add")
        body = re.search(rf"^_?over_{name}:.*?\bretq?$", self.assembly, re.MULTILINE | re.DOTALL)[0]
        return re.search("%[yz]mm", body) and "call" not in body


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    return lambda *arguments: Library(tmp_path_factory.mktemp("c_math"), *arguments)


@pytest.fixture(scope="module")
def native(build):
    return build(SIGNATURES, "-march=native")


@pytest.fixture(scope="module", params=["native", "baseline"])
def library(request, build, native):
    """On x86, the baseline has no fused multiply-add."""
    return native if request.param == "native" else build(SIGNATURES, "")


@pytest.fixture(scope="module")
def long_double(build):
    if np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("needs a long double that is longer than a double")
    return build(LONG_SIGNATURES, "")


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def in_torch(op, *arguments):
    return getattr(torch, op)(
        *(torch.tensor(x, dtype=torch.float64, device="cpu") for x in arguments)
    ).numpy()


def in_long_double(long_double, op, *arguments):
    x, *others = (each.astype(np.longdouble) for each in arguments)
    if op == "erfinv":
        a, y = abs(x), abs(in_torch(op, *arguments)).astype(np.longdouble)
        for _ in range(2):  # Newton's method
            erf, erfc = long_double("__builtin_erfl", y), long_double("__builtin_erfcl", y)
            step = np.where(a < 0.5, erf - a, 1 - a - erfc) * np.exp(y * y) * math.sqrt(math.pi) / 2
            y = np.where(a < 1, y - step, y)
        return np.copysign(y, x)
    if op == "rsqrt":
        return 1 / np.sqrt(x)
    if f"__builtin_{op}l" in LONG_SIGNATURES:
        return long_double(f"__builtin_{op}l", x)
    return getattr(np, re.sub(r"^a(?=sin|cos|tan)", "arc", op).replace("pow", "power"))(x, *others)


def ulps(actual, exact):
    """Errors in units of the last place of the exact result. A wrong NaN or infinity is infinitely far."""
    info = np.finfo(actual.dtype)
    exponent = np.frexp(np.maximum(abs(exact), info.tiny))[1]
    error = np.ldexp(abs(actual - exact), info.nmant + 1 - exponent)
    rounded = exact.astype(actual.dtype)
    same = (actual == rounded) | (np.isnan(actual) & np.isnan(exact))
    return np.where(same, 0, np.where(np.isfinite(error), error, np.inf))


def assert_within(bound, actual, exact, *arguments):
    error = ulps(actual, exact)
    worst = error.argmax()
    assert error[worst] <= bound, ([x[worst] for x in arguments], actual[worst], exact[worst])


def special_values(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.tiny / 2, info.tiny, 0.5, 1, 1.5, 2, 2.5, 3, info.max, np.inf]
    sizes.append(2 / info.eps - 1)  # the largest odd number
    return np.array([*sizes, *np.negative(sizes), np.nan, -np.nan], dtype)


def edges(dtype):
    """The neighbours of arguments where results overflow, underflow or vanish, or the formula changes."""
    info = np.finfo(dtype)
    limits = np.array([info.max, info.tiny, info.smallest_subnormal], np.float64)
    logs = np.concatenate([np.log(limits) + shift * np.log(2) for shift in (-1, 0, 1)])
    centres = [*limits, *logs, *logs / np.log(2), *np.sqrt(abs(logs)), *np.arange(1, 9) * np.pi / 2]
    centres += [0.5, 0.5**0.5, 1, 2**0.5, 2, 4, info.eps / 4, info.eps / 2, 2.0**30, 2.0**60]
    bits = np.array(centres, dtype).view(f"i{info.bits // 8}")
    near = (bits[:, None] + np.arange(-8, 9, dtype=bits.dtype)).view(dtype).ravel()
    return np.concatenate([near, -near, special_values(dtype)])


def samples(dtype, random, count):
    info = np.finfo(dtype)
    sizes = [
        np.frombuffer(random.bytes(count * info.bits // 8), dtype),
        random.uniform(0, 1.2, count),
        2 ** random.uniform(-3, 5, count),
        2 ** random.uniform(-60, 60, count),
        random.uniform(0, 1.2 * info.maxexp, count),
        1 + random.uniform(-1, 1, count) * 2 ** random.uniform(-info.nmant, 0, count),
    ]
    signed = [x.astype(dtype) * random.choice([-1, 1], count).astype(dtype) for x in sizes]
    return np.concatenate([*signed, edges(dtype)])


def arguments_for(op, dtype, seed=0, count=2000):
    random = np.random.default_rng(seed)
    x = samples(dtype, random, count)
    if op not in BINARY:
        return (x,)
    y = random.permutation(samples(dtype, random, count))
    if op == "pow":  # also exponents that spread the powers over the whole range, and whole ones
        spread = (random.uniform(-1.2, 1.2, x.size) * np.finfo(dtype).maxexp / np.log2(abs(x))).astype(dtype)
        return np.tile(x, 3), np.concatenate([y, spread, np.round(spread)])
    return x, y


@pytest.mark.parametrize("op", ULPS)
def test_float32_accuracy(library, op):
    arguments = arguments_for(op, np.float32)
    assert_within(ULPS[op][0], library(f"{op}_f32", *arguments), in_torch(op, *arguments), *arguments)


@pytest.mark.parametrize("op", ULPS)
def test_float64_accuracy(library, long_double, op):
    arguments = arguments_for(op, np.float64)
    exact = in_long_double(long_double, op, *arguments)
    assert_within(ULPS[op][1], library(f"{op}_f64", *arguments), exact, *arguments)


@pytest.mark.parametrize("suffix", TYPES)
def test_special_values_are_those_of_torch(library, suffix):
    values = special_values(TYPES[suffix])
    for op in ULPS:
        arguments = [x.ravel() for x in np.meshgrid(*[values] * (1 + (op in BINARY)))]
        actual = library(f"{op}_{suffix}", *arguments)
        # Torch's fmod gives NaN where the quotient overflows.
        expected = np.fmod(*arguments) if op == "fmod" else in_torch(op, *arguments).astype(actual.dtype)
        special = (expected == 0) | ~np.isfinite(expected)
        np.testing.assert_array_equal(actual[special], expected[special], err_msg=op)
        if op not in ("minimum", "maximum", "fmin"):  # torch returns either of two zeros
            assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all(), op


@pytest.mark.parametrize("suffix", TYPES)
def test_exact_cases(library, suffix):
    def check(op, expected, *arguments):
        np.testing.assert_array_equal(library(f"{op}_{suffix}", *arguments), expected, err_msg=op)

    info = np.finfo(TYPES[suffix])
    for op in ("exp", "exp2", "cos", "cosh", "erfc"):
        check(op, 1, 0)
    for op in ("log", "log2", "log10", "acos", "acosh"):
        check(op, 0, 1)
    for op in ("tanh", "erf"):
        check(op, [-1, -1, 1, 1], [-np.inf, -30, 30, np.inf])
    check("expm1", -1, [-np.inf, -50])
    check("erfc", 2, [-np.inf, -30])
    n = np.arange(info.minexp - info.nmant, info.maxexp)
    check("exp2", np.ldexp(1.0, n), n)
    check("pow", np.ldexp(1.0, n), 2, n)
    check("log2", n, np.ldexp(1.0, n))
    n = np.arange(math.ceil(math.log10(info.tiny)), math.ceil(math.log10(info.max)))
    check("log10", n, [float(f"1e{each}") for each in n])
    (x,) = arguments_for("abs", TYPES[suffix])
    check("pow", x, x, 1)
    n = np.arange(-255, 256)
    check("pow", n**3, n, 3)
    check("pow", abs(n), n**2, 0.5)
    check("fma", n * 3 + 5, n, 3, 5)


@pytest.mark.parametrize("op", ["sin", "cos", "tan"])
def test_floats_nearest_to_multiples_of_half_pi(library, op):
    # A float m 2^e is nearest where m is a denominator in the continued fraction of 2^e / (pi / 2).
    x = []
    for e in range(-23, 105):
        with mpmath.workprec(300):
            rest, before, m = mpmath.frac(mpmath.ldexp(2 / mpmath.pi, e)), 0, 1
            while m < 2**24:
                x.append(math.ldexp(m, e))
                before, m, rest = m, int(1 / rest) * m + before, mpmath.frac(1 / rest)
    assert_within(ULPS[op][0], library(f"{op}_f32", x), in_torch(op, x), x)


def test_flushing_exp2(library):
    (x,) = arguments_for("exp2", np.float32)
    exact = np.where(x < -126, 0, in_torch("exp2", x))
    assert_within(2.5, library("flushing_exp2_f32", x), exact, x)
    n = np.arange(-126, 128)
    np.testing.assert_array_equal(library("flushing_exp2_f32", n), np.ldexp(1.0, n))


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_half_conversions(library, half):
    def widened(bits):
        return torch.from_numpy(bits).view(getattr(torch, half)).float().numpy()

    def assert_same(actual, expected):
        np.testing.assert_array_equal(actual, expected)
        assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()

    halves = np.arange(2**16).astype(np.uint16)
    assert_same(library(f"{half}_to_f32", halves), widened(halves))
    # Every half, every tie between two halves, the tie with overflow, and the floats next to all those.
    values = widened(halves)
    ties = np.append(values[:-1] + np.diff(values) / 2, np.float32([65520, -65520]))
    near = np.concatenate([values, ties]).view(np.int32)[:, None] + np.int32([-1, 0, 1])
    x = np.concatenate([near.view(np.float32).ravel(), *arguments_for("abs", np.float32)])
    expected = torch.from_numpy(x).to(getattr(torch, half)).float().numpy()
    assert_same(widened(library(f"f32_to_{half}", x)), expected)


def test_loops_vectorise(native):
    assert [name for name in SIGNATURES.keys() - IN_LIBM if not native.vectorises(name)] == []


def test_nested_calls_vectorise(build):
    # With ?: in place of select_f32, gcc 12 vectorises each of these functions alone but not together.
    macros = "#define nested(x) pow_f32(log1p_f32(x), log_f32(x))"
    assert build({"nested": (np.float32, np.float32, 1)}, "-march=native", macros).vectorises("nested")


def test_needed_gives_what_is_used_and_no_more():
    assert c_math.needed("y = my_exp_f32(x);  // not exp_f32") == []
    macro, root, reciprocal = c_math.needed("rsqrt_f32(x) + rsqrt_f32(y)")
    assert macro.startswith("#define INLINE") and " sqrt_f32(" in root and " rsqrt_f32(" in reciprocal


def test_every_line_of_the_headers_is_needed_by_some_function():
    def code(text):
        return [line for line in text.splitlines() if line and not line.startswith("//")]

    headers = "".join(Path(c_math.__file__).with_name(header).read_text() for header in c_math.HEADERS)
    named_by_the_emitter = ["INFINITY", "NAN", "i64_to_f64", "where_f32", "where_f64"]
    named_by_the_emitter += [f"{name}_fmod_{suffix}" for name in ("near", "is_near") for suffix in TYPES]
    used = " ".join([*SIGNATURES, *named_by_the_emitter])
    assert code("\n".join(c_math.needed(used))) == code(headers)
