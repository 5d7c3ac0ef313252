// Reductions, argmax and argmin on the CPU, over the middle axis of [outer, length, inner]. With an
// inner size of 1, `reduce_rows` vectorises along the reduced axis. Otherwise `reduce_columns`
// vectorises across the inner axis.
#include "common/reduce.h"

#include "cpu/rowwise.h"

namespace {

constexpr i64 kTile = 512;

// A short run is reduced in T, which vectorises. The runs' results are combined in the Wide type,
// so that long sums stay accurate.
template <class T>
using Wide = std::conditional_t<is_same<T, float>, double, T>;

template <class T>
T finished(Wide<T> total, const ReduceParams& p) {
  return p.divisor == 1 ? T(total) : T(total / p.divisor);
}

template <class Reducer, class T>
void reduce_rows(const ReduceParams& p) {
  parallel_for(p.outer * p.pieces, p.chunk, [&](i64 first, i64 last) {
    T spare[kTile];
    for (i64 task = first; task < last; ++task) {
      const i64 row = task / p.pieces * p.strides[0], begin = task % p.pieces * p.chunk;
      const i64 end = std::min(begin + p.chunk, p.length);
      Wide<T> total = Reducer::template identity<Wide<T>>();
      for (i64 i = begin; i < end; i += kTile) {
        const i64 count = std::min(kTile, end - i);
        const T* x = read_row(spare, p.x, p.x_dtype, row + i * p.strides[1], count, p.strides[1]);
        total = Reducer::combine(total, Wide<T>(reduce_run<Reducer>(x, count)));
      }
      const T result = finished<T>(total, p);
      scatter_row(&result, p.y, p.y_dtype, task, 1);
    }
  });
}

template <class Reducer, class T>
void reduce_columns(const ReduceParams& p) {
  constexpr i64 kRun = 32;
  const i64 tiles = ceil_div(p.inner, kTile);
  const i64 cost = p.chunk * std::min(kTile, p.inner);
  parallel_for(p.outer * p.pieces * tiles, cost, [&](i64 first, i64 last) {
    T spare[kTile], run[kTile];
    Wide<T> total[kTile];
    for (i64 task = first; task < last; ++task) {
      const i64 piece = task / tiles, column = task % tiles * kTile;
      const i64 width = std::min(kTile, p.inner - column), begin = piece % p.pieces * p.chunk;
      const i64 end = std::min(begin + p.chunk, p.length);
      const i64 corner = piece / p.pieces * p.strides[0] + column * p.strides[2];
      std::fill_n(total, width, Reducer::template identity<Wide<T>>());
      for (i64 start = begin; start < end; start += kRun) {
        std::fill_n(run, width, Reducer::template identity<T>());
        for (i64 i = start; i < std::min(start + kRun, end); ++i) {
          const i64 offset = corner + i * p.strides[1];
          const T* x = read_row(spare, p.x, p.x_dtype, offset, width, p.strides[2]);
#pragma omp simd
          for (i64 k = 0; k < width; ++k) run[k] = Reducer::combine(run[k], x[k]);
        }
        for (i64 k = 0; k < width; ++k) total[k] = Reducer::combine(total[k], Wide<T>(run[k]));
      }
      for (i64 k = 0; k < width; ++k) run[k] = finished<T>(total[k], p);
      scatter_row(run, p.y, p.y_dtype, piece * p.inner + column, width);
    }
  });
}

// Finds the first position of the maximum or minimum.
template <class Reducer, class T>
void locate(const ReduceParams& p) {
  parallel_for(p.outer * p.inner, p.length, [&](i64 first, i64 last) {
    T* spare = static_cast<T*>(pool::scratch(p.length * sizeof(T)));
    for (i64 task = first; task < last; ++task) {
      const i64 offset = task / p.inner * p.strides[0] + task % p.inner * p.strides[2];
      const T* x = read_row(spare, p.x, p.x_dtype, offset, p.length, p.strides[1]);
      const T extreme = reduce_run<Reducer>(x, p.length);
      i64 position = 0;
      while (position < p.length - 1 && !is_extreme(x[position], extreme)) ++position;
      static_cast<i64*>(p.y)[task] = position;
    }
  });
}

template <class Body>
void with_compute_type(i64 dtype, const Body& body) {
  dtype < kF16 ? body(i64()) : with_real_type(dtype, body);
}

template <class Reducer>
void reduce(const ReduceParams& p) {
  with_compute_type(p.y_dtype, [&](auto zero) {
    using T = decltype(zero);
    p.inner == 1 ? reduce_rows<Reducer, T>(p) : reduce_columns<Reducer, T>(p);
  });
}

template <class Reducer>
void locate(const ReduceParams& p) {
  with_compute_type(p.x_dtype, [&](auto zero) { locate<Reducer, decltype(zero)>(p); });
}

}  // namespace

MF_EXPORT(reduce_sum)(const ReduceParams& p) { reduce<ReduceSum>(p); }
MF_EXPORT(reduce_prod)(const ReduceParams& p) { reduce<ReduceProd>(p); }
MF_EXPORT(reduce_max)(const ReduceParams& p) { reduce<ReduceMax>(p); }
MF_EXPORT(reduce_min)(const ReduceParams& p) { reduce<ReduceMin>(p); }
MF_EXPORT(locate_max)(const ReduceParams& p) { locate<ReduceMax>(p); }
MF_EXPORT(locate_min)(const ReduceParams& p) { locate<ReduceMin>(p); }
