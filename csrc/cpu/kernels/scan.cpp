// Running totals along the middle axis of [outer, length, inner], into a contiguous result.
#include "common/reduce.h"
#include "cpu/kernel.h"

namespace {

constexpr i64 kTile = 512;

template <class Reducer, class T>
void scan_rows(const ReduceParams& p) {
  parallel_for(p.outer, p.length, [&](i64 first, i64 last) {
    T tile[kTile];
    for (i64 row = first; row < last; ++row) {
      T total = Reducer::template identity<T>();
      for (i64 i = 0; i < p.length; i += kTile) {
        const i64 count = std::min(kTile, p.length - i);
        gather_row(tile, p.x, p.x_dtype, row * p.strides[0] + i * p.strides[1], count,
                   p.strides[1]);
        for (i64 k = 0; k < count; ++k) tile[k] = total = Reducer::combine(total, tile[k]);
        scatter_row(tile, p.y, p.y_dtype, row * p.length + i, count);
      }
    }
  });
}

template <class Reducer, class T>
void scan_columns(const ReduceParams& p) {
  const i64 tiles = ceil_div(p.inner, kTile);
  parallel_for(p.outer * tiles, p.length * std::min(kTile, p.inner), [&](i64 first, i64 last) {
    T tile[kTile], total[kTile];
    for (i64 task = first; task < last; ++task) {
      const i64 outer = task / tiles, column = task % tiles * kTile;
      const i64 width = std::min(kTile, p.inner - column);
      const i64 corner = outer * p.strides[0] + column * p.strides[2];
      std::fill_n(total, width, Reducer::template identity<T>());
      for (i64 i = 0; i < p.length; ++i) {
        gather_row(tile, p.x, p.x_dtype, corner + i * p.strides[1], width, p.strides[2]);
        for (i64 k = 0; k < width; ++k) total[k] = Reducer::combine(total[k], tile[k]);
        scatter_row(total, p.y, p.y_dtype, (outer * p.length + i) * p.inner + column, width);
      }
    }
  });
}

template <class Reducer>
void scan(const ReduceParams& p) {
  if (p.y_dtype < kF16) {
    p.inner == 1 ? scan_rows<Reducer, i64>(p) : scan_columns<Reducer, i64>(p);
  } else {
    p.inner == 1 ? scan_rows<Reducer, double>(p) : scan_columns<Reducer, double>(p);
  }
}

}  // namespace

MF_EXPORT(scan_sum)(const ReduceParams& p) { scan<ReduceSum>(p); }
MF_EXPORT(scan_prod)(const ReduceParams& p) { scan<ReduceProd>(p); }
MF_EXPORT(scan_max)(const ReduceParams& p) { scan<ReduceMax>(p); }
MF_EXPORT(scan_min)(const ReduceParams& p) { scan<ReduceMin>(p); }
