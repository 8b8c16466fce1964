// Exponentials, logarithms, powers and hyperbolic functions. Polynomials are minimax fits, and the error
// given for one is the relative error that it causes in the function, before any rounding.

// Adding this rounds to an integer n, and leaves n plus twice the exponent's bias in the low bits.
#define ROUNDER_F32 (0x1.8p23f + 254)

#define ROUNDER_F64 (0x1.8p52 + 2046)

// x 2^n, given n + ROUNDER_F32. Two factors reach subnormals and infinity. At n = -254 they are zero,
// which spares the most negative arguments the slow path that some processors have for underflow.
INLINE float scale_f32(float x, float rounded) {
    uint32_t both = f32_to_bits(rounded) << 23, first = f32_to_bits(rounded) >> 1 << 23;
    return x * bits_to_f32(first) * bits_to_f32(both - first);
}

INLINE double scale_f64(double x, double rounded) {
    uint64_t both = f64_to_bits(rounded) << 52, first = f64_to_bits(rounded) >> 1 << 52;
    return x * bits_to_f64(first) * bits_to_f64(both - first);
}

// Zero below 2^-126. Rounding down lets a single factor reach the largest float.
INLINE float flushing_exp2_f32(float x) {
    x = clamp_f32(x, -127, 128);
    float n = floor_f32(x), r = x - n;
    // 2^r on [0, 1], to 1.2e-7.
    float p = fma_f32(fma_f32(0.001885465f, r, 0.008972953f), r, 0.055836305f);
    p = horner_f32(r, p, 0.24015267f, 0.6931525f, 1);
    return p * bits_to_f32(f32_to_bits(n + (0x1p23f + 127)) << 23);
}

INLINE float exp2_f32(float x) {
    x = clamp_f32(x, -254, 129);
    float rounded = x + ROUNDER_F32, r = x - (rounded - ROUNDER_F32);
    // 2^r on [-1/2, 1/2], to 3e-9.
    float p = horner_f32(r, 0.00015326471f, 0.0013390807f, 0.009618506f, 0.0555036f);
    p = horner_f32(r, p, 0.24022648f, 0.6931472f, 1);
    return scale_f32(p, rounded);
}

INLINE double exp2_f64(double x) {
    x = clamp_f64(x, -2046, 1025);
    double rounded = x + ROUNDER_F64, r = x - (rounded - ROUNDER_F64);
    // 2^r on [-1/2, 1/2], to 4.1e-18.
    double p = fma_f64(fma_f64(4.4388420358195046e-10, r, 7.073234201689886e-09), r, 1.0178160179133716e-07);
    p = horner_f64(r, p, 1.321543882928786e-06, 1.5252733633687643e-05, 0.00015403530449048492);
    p = horner_f64(r, p, 0.0013333558146546526, 0.009618129107601597, 0.05550410866482172);
    p = horner_f64(r, p, 0.24022650695910108, 0.6931471805599453, 1);
    return scale_f64(p, rounded);
}

// Just enough for a result that is then rounded to float32. x must be within 200 of 0.
INLINE double coarse_exp2_f64(double x) {
    double rounded = x + ROUNDER_F64, r = x - (rounded - ROUNDER_F64);
    // 2^r on [-1/2, 1/2], to 2e-9.
    double p = 0.0001535336559319435;
    p = horner_f64(r, p, 0.0013398876838611362, 0.009618437363327851, 0.05550332465268982);
    p = horner_f64(r, p, 0.2402264791343739, 0.6931472028576121, 1);
    return p * bits_to_f64((f64_to_bits(rounded) - 1023) << 52);
}

// x - n log(2). The first part of log(2) is short enough for its product to be exact.
INLINE float exp_remainder_f32(float x, float n) {
    return fma_f32(n, -1.4286068e-06f, fma_f32(n, -0x1.62e4p-1f, x));
}

INLINE double exp_remainder_f64(double x, double n) {
    return fma_f64(n, -1.9082149292705877e-10, fma_f64(n, -0x1.62e42feep-1, x));
}

// (exp(r) - 1 - r) / r^2 for |r| <= log(2) / 2, to 1.4e-8 in expm1.
INLINE float exp_tail_f32(float r) {
    float p = fma_f32(0.0013870653f, r, 0.00836626f);
    return horner_f32(r, p, 0.041667435f, 0.16666546f, 0.49999997f);
}

// (exp(r) - 1 - r) / r^2 for |r| <= log(2) / 2, to 2.8e-19 in expm1.
INLINE double exp_tail_f64(double r) {
    double p = fma_f64(2.0896290159804975e-09, r, 2.5108658649853537e-08);
    p = horner_f64(r, p, 2.7557321439407317e-07, 2.7557245215214945e-06, 2.480158728870241e-05);
    p = horner_f64(r, p, 0.00019841269885302872, 0.0013888888888888996, 0.0083333333333218);
    return horner_f64(r, p, 0.04166666666666669, 0.16666666666666677, 0.5);
}

// exp(x) / 2^halvings, which overflows only if the quotient does. Only a positive x may be halved.
INLINE float halved_exp_f32(float x, int halvings) {
    x = clamp_f32(x, -176, 90);
    float rounded = fma_f32(x, 1.442695f, ROUNDER_F32);
    float r = exp_remainder_f32(x, rounded - ROUNDER_F32);
    return scale_f32(fma_f32(fma_f32(exp_tail_f32(r), r, 1), r, 1), rounded - halvings);
}

INLINE double halved_exp_f64(double x, int halvings) {
    x = clamp_f64(x, -1418, 711);
    double rounded = fma_f64(x, 1.4426950408889634, ROUNDER_F64);
    double r = exp_remainder_f64(x, rounded - ROUNDER_F64);
    return scale_f64(fma_f64(fma_f64(exp_tail_f64(r), r, 1), r, 1), rounded - halvings);
}

INLINE float exp_f32(float x) { return halved_exp_f32(x, 0); }
INLINE double exp_f64(double x) { return halved_exp_f64(x, 0); }

// 2^n expm1(r) + (2^n - 1), computed at half the size since 2^n may overflow where the result does not.
INLINE float expm1_f32(float x) {
    float clamped = clamp_f32(x, -20, 89), rounded = fma_f32(clamped, 1.442695f, ROUNDER_F32);
    float r = exp_remainder_f32(clamped, rounded - ROUNDER_F32);
    float half = bits_to_f32((f32_to_bits(rounded) - 128) << 23);
    float y = 2 * fma_f32(half, fma_f32(r * r, exp_tail_f32(r), r), half - 0.5f);
    return select_f32(abs_f32(x) < 0x1p-25f, x, y);
}

INLINE double expm1_f64(double x) {
    double clamped = clamp_f64(x, -40, 710), rounded = fma_f64(clamped, 1.4426950408889634, ROUNDER_F64);
    double r = exp_remainder_f64(clamped, rounded - ROUNDER_F64);
    double half = bits_to_f64((f64_to_bits(rounded) - 1024) << 52);
    double y = 2 * fma_f64(half, fma_f64(r * r, exp_tail_f64(r), r), half - 0.5);
    return select_f64(abs_f64(x) < 0x1p-54, x, y);
}

// Logarithms write x as 2^e (1 + f), with 1 + f between sqrt(1/2) and sqrt(2). These bits have e in the
// exponent's field, plus 23 if x is subnormal, and the rest is how far 1 + f lies above sqrt(1/2).
INLINE uint32_t log_bits_f32(float x) {
    return f32_to_bits(x * select_f32(x < 0x1p-126f, 0x1p23f, 1)) + (f32_to_bits(1) - 0x3f3504f3);
}

INLINE uint64_t log_bits_f64(double x) {
    return f64_to_bits(x * select_f64(x < 0x1p-1022, 0x1p52, 1)) + (f64_to_bits(1) - 0x3fe6a09e667f3bcd);
}

INLINE float log_fraction_f32(float x) {
    return bits_to_f32((log_bits_f32(x) & 0x7fffff) + 0x3f3504f3) - 1;
}

INLINE double log_fraction_f64(double x) {
    return bits_to_f64((log_bits_f64(x) & 0xfffffffffffff) + 0x3fe6a09e667f3bcd) - 1;
}

// Where the logarithm is infinite or NaN, so is e, while f is always finite.
INLINE float log_exponent_f32(float x) {
    float e = bits_to_f32(log_bits_f32(x) >> 23 | f32_to_bits(0x1p23f)) - (0x1p23f + 127);
    e -= select_f32(x < 0x1p-126f, 23, 0);
    e = select_f32(x == 0, -__builtin_inff(), e);
    return nan_where_f32(x < 0, select_f32(x < __builtin_inff(), e, x));
}

INLINE double log_exponent_f64(double x) {
    double e = bits_to_f64(log_bits_f64(x) >> 52 | f64_to_bits(0x1p52)) - (0x1p52 + 1023);
    e -= select_f64(x < 0x1p-1022, 52, 0);
    e = select_f64(x == 0, -__builtin_inf(), e);
    return nan_where_f64(x < 0, select_f64(x < __builtin_inf(), e, x));
}

INLINE float log1p_near_zero_f32(float f) {
    // (log1p(f) - f) / f^2 for 1 + f in [sqrt(1/2), sqrt(2)], to 4.2e-9.
    float p = fma_f32(fma_f32(-0.0762317f, f, 0.12914729f), f, -0.132475f);
    p = horner_f32(f, p, 0.14180596f, -0.1660843f, 0.20002013f);
    p = horner_f32(f, p, -0.2500161f, 0.33333325f, -0.49999988f);
    return fma_f32(f * f, p, f);
}

// log1p(f) = 2 atanh(s), and 2 s = f - s f keeps the rounding of s out of the leading term.
INLINE double log1p_near_zero_f64(double f) {
    double s = f / (2 + f), z = s * s;
    // (2 atanh(s) - 2 s) / s^3 for 1 + f in [sqrt(1/2), sqrt(2)], to 1.2e-18.
    double p = 0.1479573863316005;
    p = horner_f64(z, p, 0.15314075474025143, 0.18183563167547362, 0.22222198600054935);
    p = horner_f64(z, p, 0.2857142874206451, 0.39999999999416547, 0.6666666666666734);
    return fma_f64(s, fma_f64(z, p, -f), f);
}

INLINE float log_f32(float x) {
    return fma_f32(log_exponent_f32(x), 0.6931472f, log1p_near_zero_f32(log_fraction_f32(x)));
}

INLINE double log_f64(double x) {
    return fma_f64(log_exponent_f64(x), 0.6931471805599453, log1p_near_zero_f64(log_fraction_f64(x)));
}

INLINE float log2_f32(float x) {
    return fma_f32(log1p_near_zero_f32(log_fraction_f32(x)), 1.442695f, log_exponent_f32(x));
}

INLINE double log2_f64(double x) {
    return fma_f64(log1p_near_zero_f64(log_fraction_f64(x)), 1.4426950408889634, log_exponent_f64(x));
}

// log10(2) comes in two parts, so that powers of ten give integers.
INLINE float log10_f32(float x) {
    float e = log_exponent_f32(x), rest = log1p_near_zero_f32(log_fraction_f32(x)) * 0.4342945f;
    return fma_f32(e, 0x1.344p-2f, fma_f32(e, 4.605039e-06f, rest));
}

INLINE double log10_f64(double x) {
    double e = log_exponent_f64(x), rest = log1p_near_zero_f64(log_fraction_f64(x)) * 0.4342944819032518;
    return fma_f64(e, 0x1.34413509f7p-2, fma_f64(e, 1.42050232272661e-13, rest));
}

// The correction restores what rounding 1 + x lost. It is NaN where the logarithm is infinite.
INLINE float log1p_f32(float x) {
    float sum = 1 + x, correction = (x - (sum - 1)) / sum;
    float y = log_f32(sum) + select_f32(correction == correction, correction, 0);
    return select_f32(sum == 1, x, y);
}

INLINE double log1p_f64(double x) {
    double sum = 1 + x, correction = (x - (sum - 1)) / sum;
    double y = log_f64(sum) + select_f64(correction == correction, correction, 0);
    return select_f64(sum == 1, x, y);
}

// The error before the last rounding is far under half an ulp, so a power that is a float is exact.
INLINE float pow_f32(float x, float y) {
    float a = abs_f32(x);
    double f = log_fraction_f32(a), s = f / (2 + f), z = s * s;
    // log2(1 + f) / s for 1 + f in [sqrt(1/2), sqrt(2)], to 4.2e-12.
    double p = fma_f64(0.3407299629648239, z, 0.4116727303384031);
    p = horner_f64(z, p, 0.5770835846744148, 0.961796673344517, 2.8853900817900793);
    float size = coarse_exp2_f64(clamp_f64(y * fma_f64(s, p, log_exponent_f32(a)), -200, 200));
    size = select_f32((y == 0) | (a == 1), 1, size);
    bool odd = abs_f32(y - 2 * trunc_f32(y / 2)) == 1;
    float power = select_f32(odd, copysign_f32(size, x), size);
    return nan_where_f32((x < 0) & (a < __builtin_inff()) & (floor_f32(y) != y), power);
}

INLINE double pow_f64(double x, double y) { return __builtin_pow(x, y); }

INLINE float sinh_f32(float x) {
    float half = halved_exp_f32(abs_f32(x), 1), z = x * x;
    // (sinh(x) - x) / x^3 on [-1, 1], to 3e-10.
    float p = horner_f32(z, 2.7822132e-06f, 0.00019842896f, 0.0083333105f, 0.16666667f);
    return select_f32(z < 1, fma_f32(x * z, p, x), copysign_f32(half - 0.25f / half, x));
}

INLINE double sinh_f64(double x) {
    double half = halved_exp_f64(abs_f64(x), 1), z = x * x;
    // (sinh(x) - x) / x^3 on [-1, 1], to 2.5e-19.
    double p = 7.776853305757961e-13;
    p = horner_f64(z, p, 1.6056652835971943e-10, 2.5052131055109668e-08, 2.7557319106547383e-06);
    p = horner_f64(z, p, 0.0001984126984159368, 0.008333333333332912, 0.16666666666666669);
    return select_f64(z < 1, fma_f64(x * z, p, x), copysign_f64(half - 0.25 / half, x));
}

INLINE float cosh_f32(float x) {
    float half = halved_exp_f32(abs_f32(x), 1);
    return half + 0.25f / half;
}

INLINE double cosh_f64(double x) {
    double half = halved_exp_f64(abs_f64(x), 1);
    return half + 0.25 / half;
}

INLINE float tanh_f32(float x) {
    float e = expm1_f32(clamp_f32(2 * abs_f32(x), 0, 20));
    return copysign_f32(e / (e + 2), x);
}

INLINE double tanh_f64(double x) {
    double e = expm1_f64(clamp_f64(2 * abs_f64(x), 0, 40));
    return copysign_f64(e / (e + 2), x);
}

// Well before the square overflows, the result is log(2 |x|) to the last bit.
INLINE float asinh_f32(float x) {
    float a = abs_f32(x), excess = a + a * a / (1 + sqrt_f32(fma_f32(a, a, 1)));
    bool large = a > 0x1p30f;
    float y = log1p_f32(select_f32(large, a, excess)) + select_f32(large, 0.6931472f, 0);
    return copysign_f32(y, x);
}

INLINE double asinh_f64(double x) {
    double a = abs_f64(x), excess = a + a * a / (1 + sqrt_f64(fma_f64(a, a, 1)));
    bool large = a > 0x1p60;
    double y = log1p_f64(select_f64(large, a, excess)) + select_f64(large, 0.6931471805599453, 0);
    return copysign_f64(y, x);
}

INLINE float acosh_f32(float x) {
    float d = x - 1, excess = d + sqrt_f32(fma_f32(d, d, 2 * d));
    bool large = x > 0x1p30f;
    float y = log1p_f32(select_f32(large, x, excess)) + select_f32(large, 0.6931472f, 0);
    return nan_where_f32(x < 1, y);
}

INLINE double acosh_f64(double x) {
    double d = x - 1, excess = d + sqrt_f64(fma_f64(d, d, 2 * d));
    bool large = x > 0x1p60;
    double y = log1p_f64(select_f64(large, x, excess)) + select_f64(large, 0.6931471805599453, 0);
    return nan_where_f64(x < 1, y);
}

INLINE float atanh_f32(float x) {
    float a = abs_f32(x);
    return copysign_f32(log1p_f32(2 * a / (1 - a)) / 2, x);
}

INLINE double atanh_f64(double x) {
    double a = abs_f64(x);
    return copysign_f64(log1p_f64(2 * a / (1 - a)) / 2, x);
}
