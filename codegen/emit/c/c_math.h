// The C backend's math library: bits, arithmetic and half precision. Exponentials are in c_math_exp.h,
// and the remaining functions in c_math_special.h.
//
// Functions are scalar and select where they might branch, so that gcc and clang vectorise the loops
// around them for any processor. c_math.py copies definitions out one by one, each with the comment right
// above it, so a definition comes after all that it uses.
//
// They are within 2.5 ulp (erfinv 3, float64 erfc about 4), and right at NaN, infinity and underflow. lgamma,
// and in float64 tan and pow, call the system's library an element at a time. So do float64 sin and cos from
// 2^32 on, and fmod for a quotient beyond 2^21, or 2^50 in float64.

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

#define INLINE static inline __attribute__((always_inline))

#define HAS_FMA (__FMA__ || __ARM_FEATURE_FMA || __FP_FAST_FMA)

INLINE uint32_t f32_to_bits(float x) { return (union { float f; uint32_t u; }){x}.u; }
INLINE uint64_t f64_to_bits(double x) { return (union { double f; uint64_t u; }){x}.u; }
INLINE float bits_to_f32(uint32_t x) { return (union { uint32_t u; float f; }){x}.f; }
INLINE double bits_to_f64(uint64_t x) { return (union { uint64_t u; double f; }){x}.f; }

// AVX2 has no such instruction. Each half of x is put in the last bits of a double, and the sum rounds once.
INLINE double i64_to_f64(int64_t x) {
    double high = bits_to_f64(((uint64_t)x >> 32) ^ 0x4530000080000000) - (0x1p84 + 0x1p63 + 0x1p52);
    return high + bits_to_f64(((uint64_t)x & 0xFFFFFFFF) | 0x4330000000000000);
}

// c ? a : b, as data. Given ?:, gcc specialises the code that follows to each side, and after a few such
// steps can no longer flatten the branches to vectorise the loop.
INLINE uint32_t select_u32(bool c, uint32_t a, uint32_t b) { return b ^ ((a ^ b) & -(uint32_t)c); }
INLINE uint64_t select_u64(bool c, uint64_t a, uint64_t b) { return b ^ ((a ^ b) & -(uint64_t)c); }

INLINE float select_f32(bool c, float a, float b) {
    return bits_to_f32(select_u32(c, f32_to_bits(a), f32_to_bits(b)));
}

INLINE double select_f64(bool c, double a, double b) {
    return bits_to_f64(select_u64(c, f64_to_bits(a), f64_to_bits(b)));
}

// The same for a flag with all bits or none set.
INLINE float where_f32(int32_t flag, float a, float b) {
    return bits_to_f32(f32_to_bits(b) ^ ((f32_to_bits(a) ^ f32_to_bits(b)) & flag));
}

INLINE double where_f64(int64_t flag, double a, double b) {
    return bits_to_f64(f64_to_bits(b) ^ ((f64_to_bits(a) ^ f64_to_bits(b)) & flag));
}

// Setting every bit makes a NaN, and is cheaper than selecting one.
INLINE float nan_where_f32(bool c, float x) { return bits_to_f32(f32_to_bits(x) | -(uint32_t)c); }
INLINE double nan_where_f64(bool c, double x) { return bits_to_f64(f64_to_bits(x) | -(uint64_t)c); }

INLINE float abs_f32(float x) { return __builtin_fabsf(x); }
INLINE float copysign_f32(float x, float y) { return __builtin_copysignf(x, y); }
INLINE float floor_f32(float x) { return __builtin_floorf(x); }
INLINE float ceil_f32(float x) { return __builtin_ceilf(x); }
INLINE float round_f32(float x) { return __builtin_rintf(x); }
INLINE float trunc_f32(float x) { return __builtin_truncf(x); }
INLINE float fmod_f32(float x, float y) { return __builtin_fmodf(x, y); }
INLINE float sqrt_f32(float x) { return __builtin_sqrtf(x); }
INLINE float rsqrt_f32(float x) { return 1 / sqrt_f32(x); }

INLINE double abs_f64(double x) { return __builtin_fabs(x); }
INLINE double copysign_f64(double x, double y) { return __builtin_copysign(x, y); }
INLINE double floor_f64(double x) { return __builtin_floor(x); }
INLINE double ceil_f64(double x) { return __builtin_ceil(x); }
INLINE double round_f64(double x) { return __builtin_rint(x); }
INLINE double trunc_f64(double x) { return __builtin_trunc(x); }
INLINE double fmod_f64(double x, double y) { return __builtin_fmod(x, y); }
INLINE double sqrt_f64(double x) { return __builtin_sqrt(x); }
INLINE double rsqrt_f64(double x) { return 1 / sqrt_f64(x); }

INLINE float hypot_f32(float x, float y) {
    float length = sqrt_f64((double)x * x + (double)y * y), inf = __builtin_inff();
    return select_f32(abs_f32(x) == inf, inf, select_f32(abs_f32(y) == inf, inf, length));
}

// A power of two keeps the squares in range. The larger one is not rounded, which holds the error to one ulp.
INLINE double hypot_f64(double x, double y) {
#if HAS_FMA
    double a = abs_f64(x), b = abs_f64(y), inf = __builtin_inf();
    double large = select_f64(a > b, a, b), small = select_f64(a > b, b, a);
    double scale = select_f64(large > 0x1p500, 0x1p-600, select_f64(large < 0x1p-400, 0x1p600, 1));
    double back = select_f64(large > 0x1p500, 0x1p600, select_f64(large < 0x1p-400, 0x1p-600, 1));
    large *= scale, small *= scale;
    double length = sqrt_f64(__builtin_fma(large, large, small * small)) * back;
    return select_f64(a == inf, inf, select_f64(b == inf, inf, length));
#else
    return __builtin_hypot(x, y);
#endif
}

INLINE float fma_f32(float a, float b, float c) {
#if HAS_FMA
    return __builtin_fmaf(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE double fma_f64(double a, double b, double c) {
#if HAS_FMA
    return __builtin_fma(a, b, c);
#else
    return a * b + c;
#endif
}

// Whether near_fmod is right for x and y.
INLINE bool is_near_fmod_f32(float x, float y) {
#if HAS_FMA
    return (abs_f32(y) > 1e-37f) & (abs_f32(y) < 1e37f) & (abs_f32(x) < abs_f32(y) * 0x1p21f);
#else
    return false;
#endif
}

INLINE bool is_near_fmod_f64(double x, double y) {
#if HAS_FMA
    return (abs_f64(y) > 1e-307) & (abs_f64(y) < 1e307) & (abs_f64(x) < abs_f64(y) * 0x1p50);
#else
    return false;
#endif
}

// The large constant rounds the quotient to an integer, and what that leaves of x is exact.
INLINE float near_fmod_f32(float x, float y) {
    float size = abs_f32(y), quotient = fma_f32(abs_f32(x), 1 / size, 0x1.8p23f) - 0x1.8p23f;
    float rest = fma_f32(-quotient, size, abs_f32(x));
    return copysign_f32(select_f32(rest < 0, rest + size, rest), x);
}

INLINE double near_fmod_f64(double x, double y) {
    double size = abs_f64(y), quotient = fma_f64(abs_f64(x), 1 / size, 0x1.8p52) - 0x1.8p52;
    double rest = fma_f64(-quotient, size, abs_f64(x));
    return copysign_f64(select_f64(rest < 0, rest + size, rest), x);
}

// Three steps of Horner's rule: p x^3 + a x^2 + b x + c.
INLINE float horner_f32(float x, float p, float a, float b, float c) {
    return fma_f32(fma_f32(fma_f32(p, x, a), x, b), x, c);
}

INLINE double horner_f64(double x, double p, double a, double b, double c) {
    return fma_f64(fma_f64(fma_f64(p, x, a), x, b), x, c);
}

// This ?: is one instruction, and keeps a NaN in a.
INLINE float maximum_f32(float a, float b) { return nan_where_f32(b != b, b > a ? b : a); }
INLINE float minimum_f32(float a, float b) { return nan_where_f32(b != b, b < a ? b : a); }
INLINE double maximum_f64(double a, double b) { return nan_where_f64(b != b, b > a ? b : a); }
INLINE double minimum_f64(double a, double b) { return nan_where_f64(b != b, b < a ? b : a); }

INLINE float fmin_f32(float a, float b) { return select_f32((b < a) | (a != a), b, a); }
INLINE double fmin_f64(double a, double b) { return select_f64((b < a) | (a != a), b, a); }

// Weak and without an initialiser, so that it is not folded. Given bounds that it knows, gcc evaluates what
// follows a clamp at each bound and blends the three results, where a max and a min would do.
__attribute__((weak, visibility("hidden"))) const float opaque_zero;

// NaN passes through.
INLINE float clamp_f32(float x, float low, float high) {
    low += opaque_zero;
    high += opaque_zero;
    x = x < low ? low : x;
    return x > high ? high : x;
}

INLINE double clamp_f64(double x, double low, double high) {
    low += opaque_zero;
    high += opaque_zero;
    x = x < low ? low : x;
    return x > high ? high : x;
}

INLINE float float16_to_f32(uint32_t x) {
    int32_t a = x & 0x7fff;
    uint32_t normal = (a << 13) + select_u32(a < 0x7c00, 112 << 23, 224 << 23);
    uint32_t subnormal = f32_to_bits(a * 0x1p-24f);
    return bits_to_f32(select_u32(a < 0x400, subnormal, normal) | (x & 0x8000) << 16);
}

// Floats just above 0.5 are spaced as subnormal halves are, so adding 0.5 rounds to one of those.
INLINE uint32_t f32_to_float16(float x) {
    int32_t a = f32_to_bits(x) & 0x7fffffff;
    int32_t normal = (a - (112 << 23) + 0xfff + (a >> 13 & 1)) >> 13;
    int32_t subnormal = f32_to_bits(bits_to_f32(a) + 0.5f) - f32_to_bits(0.5f);
    int32_t number = select_u32(a < 113 << 23, subnormal, normal < 0x7c00 ? normal : 0x7c00);
    return select_u32(x != x, 0x7e00, number) | (f32_to_bits(x) >> 16 & 0x8000);
}

INLINE float bfloat16_to_f32(uint32_t x) { return bits_to_f32(x << 16); }

INLINE uint32_t f32_to_bfloat16(float x) {
    uint32_t bits = f32_to_bits(x);
    return select_u32(x != x, 0x7fc00000, bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
