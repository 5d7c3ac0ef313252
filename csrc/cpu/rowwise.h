// Helpers for CPU kernels that work row by row: scratch rows, reading and writing rows of any
// dtype, and vectorised sums along a row.
#pragma once
#include "common/reduce.h"
#include "common/rowwise.h"
#include "cpu/kernel.h"

namespace MF_ISA::rowwise {

// `count` rows of the calling thread's scratch memory.
template <class T>
struct SpareRows {
  i64 stride;
  T* data;
  SpareRows(int count, i64 width)
      : stride(ceil_div(width, 16) * 16),
        data(static_cast<T*>(pool::scratch(count * stride * sizeof(T)))) {}
  T* operator[](int index) const { return data + index * stride; }
};

template <class T>
const T* read(T* spare, const StridedRows& from, i64 row, i64 width) {
  return read_row(spare, from.data, from.dtype, row * from.stride, width);
}

// Reads a vector. If the operand is absent, returns a row filled with `neutral`.
template <class T>
const T* read_or(T neutral, T* spare, const StridedRows& from, i64 width) {
  if (from.data) return read(spare, from, 0, width);
  std::fill_n(spare, width, neutral);
  return spare;
}

// Where to compute a row of `to`: in place if possible, else in `spare`. Call `commit` afterwards.
template <class T>
T* destination(T* spare, const StridedRows& to, i64 row) {
  return to.data && to.dtype == dtype_of<T> ? static_cast<T*>(to.data) + row * to.stride : spare;
}

template <class T>
void commit(const T* values, const StridedRows& to, i64 row, i64 width) {
  if (!to.data || values == static_cast<T*>(to.data) + row * to.stride) return;
  scatter_row(values, to.data, to.dtype, row * to.stride, width);
}

template <class T, int BYTES = kVectorBytes>
struct Lanes {
  typedef T Vector __attribute__((vector_size(BYTES), aligned(sizeof(T)), may_alias));

  template <class Combine>
  MF_INLINE T fold(Vector all, const Combine& combine) {
    if constexpr (BYTES == 2 * sizeof(T)) {
      return combine(all[0], all[1]);
    } else {
      typename Lanes<T, BYTES / 2>::Vector low, high;
      memcpy(&low, &all, BYTES / 2);
      memcpy(&high, reinterpret_cast<char*>(&all) + BYTES / 2, BYTES / 2);
      return Lanes<T, BYTES / 2>::fold(combine(low, high), combine);
    }
  }
};

// Combines term(at) over [begin, end), where at(row) loads a vector or an element of `row`.
template <class T, class Combine, class Term>
MF_INLINE T combine_over(i64 begin, i64 end, T start, const Combine& combine, const Term& term) {
  using Vector = typename Lanes<T>::Vector;
  constexpr i64 kLanes = kVectorBytes / sizeof(T);
  const auto vector_at = [&](i64 i) {
    return term([i](const T* row) { return *reinterpret_cast<const Vector*>(row + i); });
  };
  Vector even = Vector() + start, odd = even;  // two chains, to hide the latency of each
  i64 i = begin;
  for (; i + 2 * kLanes <= end; i += 2 * kLanes) {
    even = combine(even, vector_at(i));
    odd = combine(odd, vector_at(i + kLanes));
  }
  if (i + kLanes <= end) even = combine(even, vector_at(i)), i += kLanes;
  T result = Lanes<T>::fold(combine(even, odd), combine);
  for (; i < end; ++i) result = combine(result, term([i](const T* row) { return row[i]; }));
  return result;
}

// For example, sum_over<T>(width, [&](auto at) { return at(a) * at(b); }) is a dot product.
template <class T, class Term>
MF_INLINE T sum_over(i64 width, const Term& term) {
  constexpr i64 kRun = 2048;  // runs are added in double, so that long rows stay accurate
  const auto add = [](auto a, auto b) { return a + b; };
  if (width <= kRun) return combine_over(0, width, T(0), add, term);
  double total = 0;
  for (i64 i = 0; i < width; i += kRun) {
    total += combine_over(i, std::min(i + kRun, width), T(0), add, term);
  }
  return T(total);
}

template <class Reducer, class T>
T reduce_run(const T* x, i64 count) {
  constexpr int kLanes = 2 * kVectorBytes / sizeof(T);
  T lanes[kLanes], total = Reducer::template identity<T>();
  i64 i = 0;
  if (count >= kLanes) {
    std::copy_n(x, kLanes, lanes);
    for (i = kLanes; i + kLanes <= count; i += kLanes) {
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        lanes[lane] = Reducer::combine(lanes[lane], x[i + lane]);
      }
    }
    for (int half = kLanes / 2; half > 0; half /= 2) {
      for (int k = 0; k < half; ++k) lanes[k] = Reducer::combine(lanes[k], lanes[k + half]);
    }
    total = lanes[0];
  }
  for (; i < count; ++i) total = Reducer::combine(total, x[i]);
  return total;
}

// The row's maximum, for a softmax. It may ignore NaNs, since they reach the result through exp.
template <class T>
MF_INLINE T largest_of(const T* x, i64 width) {
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  return combine_over(0, width, lowest_finite<T>(), larger, [&](auto at) { return at(x); });
}

}  // namespace MF_ISA::rowwise

using namespace MF_ISA::rowwise;
