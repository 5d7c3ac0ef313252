// SIMD vectors and their basic operations. They use the compiler's vector types, so that one source
// serves every instruction set.
#pragma once
#include <array>
#include <utility>

#include "cpu/kernel.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define MF_UNROLLED _Pragma("GCC unroll 16")

namespace MF_ISA::simd {

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
};
template <class T>
using Vector = typename VectorOf<T>::type;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

// `count`, rounded up to whole vectors.
template <class T>
constexpr i64 padded(i64 count) {
  return (count + kLanes<T> - 1) / kLanes<T> * kLanes<T>;
}

template <class T>
MF_INLINE Vector<T> splat(T x) {
  return x - Vector<T>{};
}

// Unlike memcpy, this tells the compiler that only values of type T change.
template <class T>
MF_INLINE void store(T* to, Vector<T> x) {
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(to) = x;
}

template <class Half>
MF_INLINE Vector<float> load_widened(const Half* from) {
#if defined(__AVX512F__)
  const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  constexpr __mmask16 kAll = 0xffff;  // GCC 12 warns about its own unmasked forms
  if constexpr (is_same<Half, f16>) return _mm512_maskz_cvtph_ps(kAll, bits);
  return Vector<float>(_mm512_maskz_slli_epi32(kAll, _mm512_maskz_cvtepu16_epi32(kAll, bits), 16));
#elif defined(__AVX2__)
  const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  if constexpr (is_same<Half, f16>) return _mm256_cvtph_ps(bits);
  return Vector<float>(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
#elif defined(__aarch64__)
  const uint16x4_t bits = vld1_u16(&from->bits);
  if constexpr (is_same<Half, f16>) return vcvt_f32_f16(vreinterpret_f16_u16(bits));
  return vreinterpretq_f32_u32(vshll_n_u16(bits, 16));
#else
  std::array<float, kLanes<float>> wide;
#pragma omp simd
  for (int i = 0; i < kLanes<float>; ++i) wide[i] = widen(from[i]);
  return bit_cast<Vector<float>>(wide);
#endif
}

template <class Element>
MF_INLINE Vector<Compute<Element>> load(const Element* from) {
  if constexpr (sizeof(Element) == 2) {
    return load_widened(from);
  } else {
    Vector<Element> x;
    memcpy(&x, from, sizeof(x));
    return x;
  }
}

MF_INLINE Vector<float> load(const i8* from) {
#if defined(__AVX512F__)
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return _mm512_maskz_cvtepi32_ps(0xffff, _mm512_maskz_cvtepi8_epi32(0xffff, bytes));
#elif defined(__AVX2__)
  const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
#elif defined(__aarch64__)
  u32 four;
  memcpy(&four, from, sizeof(four));
  const int8x8_t bytes = vreinterpret_s8_u32(vdup_n_u32(four));
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
#else
  return Vector<float>{float(from[0]), float(from[1]), float(from[2]), float(from[3])};
#endif
}

// Returns x y + sum, as one fused instruction where there is one. Left to itself, a compiler would
// fuse the two steps in some loops and not in others, and they would round differently.
template <class T>
MF_INLINE Vector<T> multiply_add(Vector<T> x, Vector<T> y, Vector<T> sum) {
#if defined(__AVX512F__)
  if constexpr (is_same<T, float>) return _mm512_fmadd_ps(x, y, sum);
  if constexpr (is_same<T, double>) return _mm512_fmadd_pd(x, y, sum);
#elif defined(__AVX2__)
  if constexpr (is_same<T, float>) return _mm256_fmadd_ps(x, y, sum);
  if constexpr (is_same<T, double>) return _mm256_fmadd_pd(x, y, sum);
#elif defined(__aarch64__)
  if constexpr (is_same<T, float>) return vfmaq_f32(sum, x, y);
  if constexpr (is_same<T, double>) return vfmaq_f64(sum, x, y);
#endif
  return x * y + sum;
}

// Cuts x and y into pairs of runs, kRun lanes each, and takes run kSide of x's pair, then of y's.
template <class T, int kRun, int kSide, int... kLane>
MF_INLINE Vector<T> interleave(Vector<T> x, Vector<T> y, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(x, y,
                                 (kLane + kSide * kRun + (kLane & kRun ? kLanes<T> - kRun : 0))...);
#else
  using Indices = decltype(x < y);
  return __builtin_shuffle(
      x, y, Indices{(kLane + kSide * kRun + (kLane & kRun ? kLanes<T> - kRun : 0))...});
#endif
}

// Transposes a square by swapping its off-diagonal quarters, then those of each quarter, and so on.
template <class T, int kRun = kLanes<T> / 2>
MF_INLINE void transpose(Vector<T> (&rows)[kLanes<T>]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes<T>>();
  MF_UNROLLED
  for (int i = 0; i < kLanes<T>; ++i) {
    if (i & kRun) continue;
    const Vector<T> upper = rows[i], lower = rows[i + kRun];
    rows[i] = interleave<T, kRun, 0>(upper, lower, lanes);
    rows[i + kRun] = interleave<T, kRun, 1>(upper, lower, lanes);
  }
  if constexpr (kRun > 1) transpose<T, kRun / 2>(rows);
}

template <class T, int kRun = kLanes<T> / 2>
MF_INLINE T sum_of_lanes(Vector<T> x) {
  x += interleave<T, kRun, 1>(x, x, std::make_integer_sequence<int, kLanes<T>>());
  if constexpr (kRun > 1) return sum_of_lanes<T, kRun / 2>(x);
  return x[0];
}

}  // namespace MF_ISA::simd
