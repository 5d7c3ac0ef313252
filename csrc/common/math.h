// Scalar maths for both devices. On the CPU, the float functions that training uses most are
// branch-free polynomials, so that loops over them vectorise. The rest come from the C library.
#pragma once
#include "common/types.h"

#ifndef __CUDACC_RTC__
#include <math.h>
#endif

namespace math {

template <class T>
MF_INLINE T infinity() {
  return T(bit_cast<float>(0x7f800000u));
}

// Unlike fmax and fmin, these never hide a NaN.
template <class T>
MF_INLINE T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}
template <class T>
MF_INLINE T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}

MF_INLINE double exp(double x) { return ::exp(x); }
MF_INLINE double fast_exp(double x) { return ::exp(x); }
MF_INLINE double log(double x) { return ::log(x); }
MF_INLINE double expm1(double x) { return ::expm1(x); }
MF_INLINE double log1p(double x) { return ::log1p(x); }
MF_INLINE double tanh(double x) { return ::tanh(x); }
MF_INLINE double erf(double x) { return ::erf(x); }
MF_INLINE double rsqrt(double x) { return 1 / ::sqrt(x); }
MF_INLINE double sigmoid(double x) { return 1 / (1 + ::exp(-x)); }

#ifdef __CUDACC_RTC__

MF_INLINE float exp(float x) { return expf(x); }
MF_INLINE float log(float x) { return logf(x); }
MF_INLINE float expm1(float x) { return expm1f(x); }
MF_INLINE float log1p(float x) { return log1pf(x); }
MF_INLINE float tanh(float x) { return tanhf(x); }
MF_INLINE float erf(float x) { return erff(x); }
MF_INLINE float rsqrt(float x) { return rsqrtf(x); }
MF_INLINE float erfinv(float x) { return erfinvf(x); }
MF_INLINE double erfinv(double x) { return ::erfinv(x); }

// The special function unit's exponential: two instructions, and within 1e-5 where it matters.
MF_INLINE float fast_exp(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
  return x;
}

MF_INLINE float inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

MF_INLINE float sigmoid(float x) { return inverse(1 + fast_exp(-x)); }

#else

// Results below 2e-38 become zero, because subnormals would slow down every later op. The speed of
// a loop over exp is set by its longest chain of dependent instructions, so the polynomial is
// evaluated in pairs of terms, and the range check stays off that chain.
MF_INLINE float exp(float x) {
  constexpr float kRounder = 0x1.8p23f + 126;
  const float shifted = x * 1.44269504f + kRounder;  // its low bits: the exponent of 2^(n - 1)
  const float n = shifted - kRounder;
  const float r = x - n * 0.693359375f + n * 2.12194440e-4f, z = r * r;  // x = n ln 2 + r
  // y approximates 2 e^r for |r| <= ln(2) / 2. It is scaled by 2^(n - 1), since n can reach 128.
  const float high = (0.0833367885f + 0.0167375613f * r) + 0.00276289339f * z;
  const float y = (2 + 2 * r) + z * ((0.999999868f + 0.333330402f * r) + high * z);
  const float scaled = y * bit_cast<float>(bit_cast<u32>(shifted) << 23);
  return x < -87.0f ? 0.0f : x > 89.0f ? INFINITY : scaled;
}

MF_INLINE float fast_exp(float x) { return exp(x); }

MF_INLINE float log(float x) {
  const bool tiny = x < 0x1p-126f;
  const int bits = bit_cast<int>(tiny ? x * 0x1p23f : x);
  const int power = (bits - 0x3f3504f3) >> 23;  // x = m 2^power, with m within sqrt(2) of 1
  const float m = bit_cast<float>(u32(bits) - (u32(power) << 23));
  const float s = (m - 1) / (m + 1), z = s * s;  // log m = 2 atanh s
  const float series = z * (2.0f / 3 + z * (2.0f / 5 + z * (2.0f / 7 + z * (2.0f / 9))));
  const float y = float(power - (tiny ? 23 : 0)) * 0.693147181f + (2 * s + s * series);
  const float special = x == 0 ? -INFINITY : x < 0 ? NAN : x;
  return x > 0 && x < INFINITY ? y : special;
}

MF_INLINE float expm1(float x) {
  const float high = 1.0f / 24 + x * (1.0f / 120 + x * (1.0f / 720 + x * (1.0f / 5040)));
  return fabsf(x) < 0.35f ? x * (1 + x * (0.5f + x * (1.0f / 6 + x * high))) : exp(x) - 1;
}

// The ratio puts back what rounding 1 + x has lost.
MF_INLINE float log1p(float x) {
  const float sum = 1 + x, y = log(sum);
  return sum == 1 ? x : sum > 0x1p24f ? y : y * (x / (sum - 1));
}

MF_INLINE float inverse(float x) { return 1 / x; }
MF_INLINE float rsqrt(float x) { return 1 / sqrtf(x); }
MF_INLINE float sigmoid(float x) { return 1 / (1 + exp(-x)); }

MF_INLINE float tanh(float x) {
  const float z = x * x;
  const float series = -1.0f / 3 + z * (2.0f / 15 + z * (-17.0f / 315 + z * (62.0f / 2835)));
  const float far = 1 - 2 / (exp(2 * fabsf(x)) + 1);
  return copysignf(z < 0.09f ? x + x * z * series : far, x);
}

// Away from zero, formula 7.1.26 of Abramowitz and Stegun.
MF_INLINE float erf(float x) {
  const float z = x * x, t = 1 / (1 + 0.3275911f * fabsf(x));
  const float series = 1 + z * (-1.0f / 3 + z * (0.1f + z * (-1.0f / 42 + z * (1.0f / 216))));
  const float tail =
      0.254829592f +
      t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
  return z < 0.16f ? 1.12837917f * x * series : copysignf(1 - t * tail * exp(-z), x);
}

// The C library has no erfinv. This starts from Winitzki's approximation, which is good to three
// digits, and each round of Halley's method triples the correct digits.
template <class T>
MF_INLINE T erfinv(T x) {
  const double size = fabs(double(x));
  if (!(size < 1)) return size == 1 ? x * INFINITY : NAN;
  const double w = log1p(-size * size) / 0.147, middle = 4.3307 + 0.0735 * w;
  double y = sqrt(-w / (sqrt(middle * middle - w) + middle));
  for (int round = 0; round < (is_same<T, float> ? 2 : 3); ++round) {
    const double error = size < 0.5 ? ::erf(y) - size : (1 - size) - erfc(y);
    y -= error / (1.1283791670955126 * ::exp(-y * y) + y * error);
  }
  return T(copysign(y, double(x)));
}

#endif

template <class T>
MF_INLINE T silu_slope(T x) {
  const T gate = sigmoid(x);
  return gate + x * gate * (1 - gate);
}

// The tanh form of GELU, through 0.5 (1 + tanh u) = sigmoid(2u), which saturates cleanly.
constexpr double kGeluScale = 2 * 0.7978845608028654, kGeluCubic = 0.044715;

template <class T>
MF_INLINE T fast_gelu_gate(T x) {
  return sigmoid(x * (T(kGeluScale) + T(kGeluScale * kGeluCubic) * x * x));
}

template <class T>
MF_INLINE T fast_gelu_slope(T x) {
  const T gate = fast_gelu_gate(x), bend = gate * (1 - gate);
  const T inner_slope = T(kGeluScale) + T(3 * kGeluScale * kGeluCubic) * x * x;
  return bend == 0 ? gate : gate + x * bend * inner_slope;  // x^3 may overflow where bend is 0
}

// The exact GELU is x times the normal distribution function, and its slope also needs the density.
MF_INLINE double normal_density(double x) { return 0.3989422804014327 * exp(-0.5 * x * x); }
MF_INLINE double normal_cdf(double x) { return 0.5 * ::erfc(-0.7071067811865476 * x); }

MF_INLINE float normal_density(float x) { return 0.39894228f * fast_exp(-0.5f * x * x); }

// Formula 26.2.17 of Abramowitz and Stegun, good to 1e-7. It shares the density's exponential.
MF_INLINE float normal_cdf(float x) {
  const float t = inverse(1 + 0.2316419f * fabsf(x));
  const float series =
      0.319381530f +
      t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
  const float tail = normal_density(x) * (t * series);
  return x > 0 ? 1 - tail : tail;
}

// Integer division never traps: the formulas that use it report a zero divisor themselves.
MF_INLINE i64 quotient(i64 a, i64 b) { return b == 0 ? 0 : b == -1 ? -a : a / b; }

MF_INLINE i64 power(i64 base, i64 exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  u64 result = 1;
  for (u64 square = base; exponent; exponent >>= 1, square *= square) {
    if (exponent & 1) result *= square;
  }
  return i64(result);
}
template <class T>
MF_INLINE T power(T base, T exponent) {
  return ::pow(base, exponent);
}

}  // namespace math
