// The parameters and operators of reductions. A kernel reduces the middle axis of [outer, length,
// inner]. A long axis is cut into pieces of `chunk` elements. The contiguous result is then [outer,
// pieces, inner], which a second launch reduces again.
#pragma once
#include "common/math.h"

struct ReduceParams {
  const void* x;
  void* y;
  i64 x_dtype;
  i64 y_dtype;
  i64 outer;
  i64 length;
  i64 inner;
  i64 strides[3];
  i64 chunk;
  i64 pieces;
  double divisor;
  const i64* candidates;  // the only positions that a GPU's argmax looks at, unless null
};

template <class T>
MF_INLINE T lowest() {
  if constexpr (is_same<T, i64>) {
    return i64(1ull << 63);
  } else {
    return -math::infinity<T>();
  }
}

template <class T>
MF_INLINE T highest() {
  if constexpr (is_same<T, i64>) {
    return i64(~0ull >> 1);
  } else {
    return math::infinity<T>();
  }
}

// The start value of a running maximum. It is finite, so that a softmax never computes -inf - -inf.
template <class T>
MF_INLINE T lowest_finite() {
  return is_same<T, double> ? T(-1.7976931348623157e308) : T(-3.40282347e38f);
}

#ifdef __CUDACC_RTC__
#define MF_MEMBER static __device__ __forceinline__
#else
#define MF_MEMBER static inline __attribute__((always_inline))
#endif

#define MF_REDUCER(Name, start, combined) \
  struct Name {                           \
    template <class T>                    \
    MF_MEMBER T identity() {              \
      return start;                       \
    }                                     \
    template <class T>                    \
    MF_MEMBER T combine(T a, T b) {       \
      return combined;                    \
    }                                     \
  };

MF_REDUCER(ReduceSum, 0, a + b)
MF_REDUCER(ReduceProd, 1, a* b)
MF_REDUCER(ReduceMax, lowest<T>(), math::maximum(a, b))
// The maximum that a softmax subtracts. It may ignore NaNs, since they reach the result via exp.
MF_REDUCER(ReducePeak, lowest_finite<T>(), fmax(a, b))
MF_REDUCER(ReduceMin, highest<T>(), math::minimum(a, b))

// Whether `a` is the maximum or minimum that was found. If any element is NaN, so is the extreme.
template <class T>
MF_INLINE bool is_extreme(T a, T extreme) {
  return a == extreme || a != a;
}
