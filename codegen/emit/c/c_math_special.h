// Trigonometric, error and gamma functions. Errors of polynomials are given as in c_math_exp.h.

// sin(x + pi phase) for any float. Two doubles, near 2^86 and 2^42, happen to lie within 2e-16 of multiples
// of 2 pi. A fused multiply-add takes the remainder by each exactly, and `drift` collects what they miss.
// Without that instruction, libm does the work.
INLINE float shifted_sin_f32(float x, double phase) {
#if HAS_FMA
    const double huge = 0x1.e0664dbedfec5p85, large = 0x1.065c829d6873p41, rounder = 0x1.8p52;
    double n = fma_f64(x, 1 / huge, rounder) - rounder;
    double r = fma_f64(n, -huge, x), drift = n * -1.9466590442353616e-16;
    n = fma_f64(r, 1 / large, rounder) - rounder;
    r = fma_f64(n, -large, r);
    drift = fma_f64(n, -6.004489456758327e-17, drift);
    double rounded = fma_f64(r, 0.3183098861837907, phase) + rounder;
    n = rounded - rounder - phase;
    r = fma_f64(n, -3.141592653589793, r) + fma_f64(n, -1.2246467991473532e-16, drift);
    double z = r * r;
    // sin(r) / r on [-1.575, 1.575], to 6.2e-9.
    double p = fma_f64(2.604977485001787e-06, z, -0.000198092586777801);
    p = horner_f64(z, p, 0.008333061841620013, -0.16666659392186423, 1);
    return bits_to_f64(f64_to_bits(r * p) ^ f64_to_bits(rounded) << 63);
#else
    return phase == 0 ? __builtin_sinf(x) : __builtin_cosf(x);
#endif
}

INLINE float sin_f32(float x) { return shifted_sin_f32(x, 0); }
INLINE float cos_f32(float x) { return shifted_sin_f32(x, 0.5); }
INLINE float tan_f32(float x) { return sin_f32(x) / cos_f32(x); }

// Whether near_sin_f64 is right for x.
INLINE bool is_near_sin_f64(double x) {
#if HAS_FMA
    return abs_f64(x) < 0x1p32;
#else
    return false;
#endif
}

// sin(x + quarters pi / 2). The remainder by pi / 2 is r + rest, and the polynomials are Taylor's.
INLINE double shifted_sin_f64(double x, uint64_t quarters) {
    double rounded = fma_f64(x, 0.6366197723675814, 0x1.8p52), n = rounded - 0x1.8p52;
    double exact = fma_f64(n, -1.5707963267948966, x), second = n * 6.123233995736766e-17;
    double r = exact - second, taken = exact - r;
    double rest = (exact - (r + taken)) + (taken - second) - fma_f64(n, 6.123233995736766e-17, -second);
    rest = fma_f64(n, 1.4973849048591698e-33, rest);
    double z = r * r, half = z / 2, most = 1 - half;
    double s = fma_f64(1 / 355687428096000.0, z, -1 / 1307674368000.0);
    s = horner_f64(z, s, 1 / 6227020800.0, -1 / 39916800.0, 1 / 362880.0);
    s = horner_f64(z, s, -1 / 5040.0, 1 / 120.0, -1 / 6.0);
    double c = horner_f64(z, 1 / 20922789888000.0, -1 / 87178291200.0, 1 / 479001600.0, -1 / 3628800.0);
    c = horner_f64(z, c, 1 / 40320.0, -1 / 720.0, 1 / 24.0);
    double sine = r + fma_f64(r * z, s, rest * most);
    double cosine = most + (fma_f64(r, r / -2, 1 - most) + fma_f64(z * z, c, -r * rest));
    uint64_t quarter = f64_to_bits(rounded) + quarters;
    return bits_to_f64(f64_to_bits(where_f64(-(quarter & 1), cosine, sine)) ^ quarter >> 1 << 63);
}

INLINE double near_sin_f64(double x) { return select_f64(x == 0, x, shifted_sin_f64(x, 0)); }
INLINE bool is_near_cos_f64(double x) { return is_near_sin_f64(x); }
INLINE double near_cos_f64(double x) { return shifted_sin_f64(x, 1); }

INLINE double sin_f64(double x) { return is_near_sin_f64(x) ? near_sin_f64(x) : __builtin_sin(x); }
INLINE double cos_f64(double x) { return is_near_cos_f64(x) ? near_cos_f64(x) : __builtin_cos(x); }
INLINE double tan_f64(double x) { return __builtin_tan(x); }

// asin(a) up to a = 1/2, and acos(a) / 2 above that.
INLINE float folded_asin_f32(float a) {
    float z = select_f32(a > 0.5f, (1 - a) / 2, a * a), s = select_f32(a > 0.5f, sqrt_f32(z), a);
    // (asin(s) - s) / s^3 on [0, 1/2], to 4.9e-9.
    float p = fma_f32(0.042158406f, z, 0.02418474f);
    p = horner_f32(z, p, 0.045469154f, 0.074953094f, 0.16666752f);
    return fma_f32(s * z, p, s);
}

INLINE double folded_asin_f64(double a) {
    double z = select_f64(a > 0.5, (1 - a) / 2, a * a), s = select_f64(a > 0.5, sqrt_f64(z), a);
    // (asin(s) - s) / s^3 on [0, 1/2], to 1.5e-17.
    double p = fma_f64(fma_f64(0.03191269579902901, z, -0.016224889788276277), z, 0.01952868390831312);
    p = horner_f64(z, p, 0.006527816245725645, 0.01216925020380623, 0.013885229243721731);
    p = horner_f64(z, p, 0.017359705438329064, 0.022371758001774194, 0.030381959139218918);
    p = horner_f64(z, p, 0.04464285682826588, 0.07500000000337105, 0.16666666666665408);
    return fma_f64(s * z, p, s);
}

INLINE float asin_f32(float x) {
    float a = abs_f32(x), angle = folded_asin_f32(a);
    return copysign_f32(select_f32(a > 0.5f, 1.5707964f - 2 * angle, angle), x);
}

INLINE double asin_f64(double x) {
    double a = abs_f64(x), angle = folded_asin_f64(a);
    return copysign_f64(select_f64(a > 0.5, 1.5707963267948966 - 2 * angle, angle), x);
}

INLINE float acos_f32(float x) {
    float a = abs_f32(x), angle = copysign_f32(folded_asin_f32(a), x);
    float outer = select_f32(x < 0, 3.1415927f, 0) + 2 * angle;
    return select_f32(a > 0.5f, outer, 1.5707964f - angle);
}

INLINE double acos_f64(double x) {
    double a = abs_f64(x), angle = copysign_f64(folded_asin_f64(a), x);
    double outer = select_f64(x < 0, 3.141592653589793, 0) + 2 * angle;
    return select_f64(a > 0.5, outer, 1.5707963267948966 - angle);
}

INLINE float atan2_f32(float y, float x) {
    float a = abs_f32(y), b = abs_f32(x), t = select_f32(a > b, b, a) / select_f32(a > b, a, b);
    t = select_f32(a != b, t, select_f32(a == 0, 0, 1));  // two zeros or two infinities have no quotient
    float z = t * t;
    // (atan(t) - t) / t^3 on [0, 1], to 1.7e-8.
    float p = fma_f32(0.0029203282f, z, -0.01636643f);
    p = horner_f32(z, p, 0.04320933f, -0.07551989f, 0.10665892f);
    p = horner_f32(z, p, -0.14211024f, 0.19993769f, -0.33333153f);
    float angle = fma_f32(t * z, p, t);
    angle = select_f32(a > b, 1.5707964f - angle, angle);
    return copysign_f32(select_f32(copysign_f32(1, x) < 0, 3.1415927f - angle, angle), y);
}

INLINE double atan2_f64(double y, double x) {
    double a = abs_f64(y), b = abs_f64(x), t = select_f64(a > b, b, a) / select_f64(a > b, a, b);
    t = select_f64(a != b, t, select_f64(a == 0, 0, 1));  // two zeros or two infinities have no quotient
    double z = t * t;
    // (atan(t) - t) / t^3 on [0, 1], to 4.6e-18.
    double p = fma_f64(1.3230053255759349e-05, z, -0.00015221173904498604);
    p = horner_f64(z, p, 0.000831562722594675, -0.0028856195556470916, 0.007197906882838579);
    p = horner_f64(z, p, -0.013902609637835676, 0.0219871109967616, -0.02990577295900655);
    p = horner_f64(z, p, 0.03664317502366122, -0.042192442717095185, 0.04722348616636278);
    p = horner_f64(z, p, -0.05253526855691927, 0.058805298252654375, -0.06666404426348688);
    p = horner_f64(z, p, 0.07692279889291535, -0.09090907007830236, 0.1111111100734366);
    p = horner_f64(z, p, -0.14285714282588144, 0.1999999999995175, -0.3333333333333307);
    double angle = fma_f64(t * z, p, t);
    angle = select_f64(a > b, 1.5707963267948966 - angle, angle);
    return copysign_f64(select_f64(copysign_f64(1, x) < 0, 3.141592653589793 - angle, angle), y);
}

INLINE float atan_f32(float x) { return atan2_f32(x, 1); }
INLINE double atan_f64(double x) { return atan2_f64(x, 1); }

INLINE float erf_near_zero_f32(float x) {
    float z = x * x;
    // erf(x) / x - 1 on [-1, 1], to 1.4e-9.
    float p = horner_f32(z, 7.806903e-05f, -0.0007997853f, 0.005187162f, -0.026853347f);
    p = horner_f32(z, p, 0.11283579f, -0.37612626f, 0.12837917f);
    return fma_f32(x, p, x);
}

INLINE double erf_near_zero_f64(double x) {
    double z = x * x;
    // erf(x) / x - 1 on [-1, 1], to 1.1e-17.
    double p = 1.4830742183267566e-10;
    p = horner_f64(z, p, -1.673216939717732e-09, 1.607681343210464e-08, -1.6565706746099878e-07);
    p = horner_f64(z, p, 1.648178094493272e-06, -1.4926920771269734e-05, 0.00012055387579368704);
    p = horner_f64(z, p, -0.0008548328566604526, 0.0052239776530974055, -0.026866170648058733);
    p = horner_f64(z, p, 0.11283791670971169, -0.376126389031841, 0.1283791670955126);
    return fma_f64(x, p, x);
}

INLINE float erf_f32(float x) {
    float a = abs_f32(x), t = clamp_f32(a - 1, 0, 3);
    // log2(erfc(1 + t)) on [0, 3], to 4.5e-9 in erf.
    float p = horner_f32(t, 0.00019546544f, -0.0023766845f, 0.013946013f, -0.059698768f);
    p = horner_f32(t, p, -1.2164017f, -3.8072214f, -2.6684167f);
    return copysign_f32(select_f32(a < 1, erf_near_zero_f32(a), 1 - flushing_exp2_f32(p)), x);
}

INLINE float erfc_f32(float x) {
    double a = clamp_f32(abs_f32(x), 0, 10.5f);
    // p / q is erfc(a) exp(a^2) for a in [0, 10.5], to 6.6e-9.
    double p = fma_f64(0.03288965580726464, a, 0.2297505582803663);
    double q = fma_f64(fma_f64(0.05829473710113059, a, 0.4072476244472239), a, 1.3276020853773947);
    p = horner_f64(a, p, 0.7328111712702081, 1.239663662383202, 1);
    q = horner_f64(a, q, 2.4048536851796487, 2.368043248650634, 1);
    float tail = coarse_exp2_f64(a * a * -1.4426950408889634) * (p / q);
    return select_f32(x < 0, 2 - tail, tail);
}

// erfc(|x|). The exponential would magnify the rounding of a square, so it gets the exact square of a
// shortened argument, and a series supplies the factor exp(d) that is then missing.
INLINE double erfc_tail_f64(double x) {
    double a = clamp_f64(abs_f64(x), 0, 28), t = (a - 4) / (a + 4);
    // erfc(a) exp(a^2) (a + 1/2) for a in [0, 28], to 4.1e-17.
    double p = -4.226797960678846e-09;
    p = horner_f64(t, p, -4.123001396144055e-09, 5.077326139104286e-08, 2.7849026522865532e-08);
    p = horner_f64(t, p, -4.0999377594544146e-07, 1.5666371201561015e-07, 2.854488457470594e-06);
    p = horner_f64(t, p, -5.617027403545443e-06, -1.2200100253683165e-05, 7.531316881387385e-05);
    p = horner_f64(t, p, -9.962802233373282e-05, -0.00037888721885370237, 0.0025159848978007398);
    p = horner_f64(t, p, -0.00809886694083252, 0.018583757782110626, -0.033165182914007406);
    p = horner_f64(t, p, 0.04686641749818198, -0.05051953301778611, 0.03404852712737777);
    p = horner_f64(t, p, 0.007689826051303156, -0.06981055842028151, 0.6164975593127763);
    double shortened = a + 0x1p32 - 0x1p32, d = (shortened - a) * (shortened + a);
    p = fma_f64(p, horner_f64(d, 1.0 / 6, 0.5, 1, 0), p);
    return exp_f64(-shortened * shortened) * (p / (a + 0.5));
}

INLINE double erf_f64(double x) {
    return select_f64(abs_f64(x) < 1, erf_near_zero_f64(x), copysign_f64(1 - erfc_tail_f64(x), x));
}

INLINE double erfc_f64(double x) {
    double tail = erfc_tail_f64(x);
    return select_f64(abs_f64(x) < 0.5, 1 - erf_near_zero_f64(x), select_f64(x < 0, 2 - tail, tail));
}

INLINE float erfinv_f32(float x) {
    float w = -log_f32((1 - x) * (1 + x)), t = sqrt_f32(w) - 3;
    // erfinv(x) / x for w in [0, 4], to 3.7e-8.
    float p = fma_f32(fma_f32(4.840398e-08f, w, -5.7368857e-07f), w, -2.121556e-06f);
    p = horner_f32(w, p, 5.993648e-05f, -0.00015003096f, -0.002315895f);
    p = horner_f32(w, p, 0.011541224f, 0.23201495f, 0.8862269f);
    // The same for w in [4, 16], to 1.4e-8.
    float q = fma_f32(1.3680282e-05f, t, 0.00013006992f);
    q = horner_f32(t, q, -0.00035430992f, -7.4820666e-05f, 0.0015235944f);
    q = horner_f32(t, q, -0.0035887414f, 0.0056755133f, -0.0076392535f);
    q = horner_f32(t, q, 0.009446173f, 1.0016751f, 2.8329768f);
    return x * select_f32(w < 4, p, select_f32(abs_f32(x) == 1, w, q));
}

// Three steps of Halley's method, from Winitzki's approximation or, where that cancels, the tangent at 0.
INLINE double erfinv_f64(double x) {
    const double slope = 0.886226925452758;
    double a = abs_f64(x), w = __builtin_log1p(-a * a), t = 4.33 + w / 2;
    double y = a < 1e-3 ? a * slope : sqrt_f64(sqrt_f64(t * t - w / 0.147) - t);
    for (int i = 0; i < 3; i++) {
        double miss = a < 0.5 ? __builtin_erf(y) - a : 1 - a - __builtin_erfc(y);
        double step = miss * slope * __builtin_exp(y * y);
        y -= step / (1 + y * step);
    }
    return copysign_f64(a == 1 ? __builtin_inf() : y, x);
}

// Plain lgamma writes the sign to a global, which threads would race for.
INLINE double lgamma_f64(double x) {
    extern double lgamma_r(double, int *);
    int sign;
    return lgamma_r(x, &sign);
}

INLINE float lgamma_f32(float x) { return lgamma_f64(x); }
