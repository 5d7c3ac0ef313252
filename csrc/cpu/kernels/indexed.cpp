#include "common/indexed.h"

#include "cpu/kernel.h"

namespace {

// Calls visit(offset in the values, offset in the table, length) for stretches of the elements
// [begin, end). Where the indices are the same along the innermost axis, a stretch is a whole row.
template <int K, class Visit>
void for_each_stretch(const IndexedParams& p, i64 begin, i64 end, const Visit& visit) {
  const bool whole_rows = std::all_of(p.indices, p.indices + p.index_count,
                                      [](const IndexOperand& index) { return !index.strides[0]; });
  while (begin < end) {
    const IndexCursor<K> at = cursor_at<K>(p, begin);
    const i64 length = std::min(end - begin, p.sizes[0] - begin % p.sizes[0]);
    if (whole_rows) {
      visit(at.values, picked_offset(p, at), length);
    } else {
      for (i64 i = 0; i < length; ++i) {
        visit(at.values + i * p.value_strides[0], picked_offset(p, at, i), 1);
      }
    }
    begin += length;
  }
}

template <class Visit>
void for_each_pick(const IndexedParams& p, bool in_order, const Visit& visit) {
  parallel_for(p.count, !in_order, [&](i64 begin, i64 end) {
    p.index_count <= 1 ? for_each_stretch<1>(p, begin, end, visit)
                       : for_each_stretch<kMaxIndices>(p, begin, end, visit);
  });
}

// Calls body with an unsigned integer as wide as an element.
template <class Body>
void with_unit(i64 bytes, const Body& body) {
  bytes == 1 ? body(u8()) : bytes == 2 ? body(u16()) : bytes == 4 ? body(u32()) : body(u64());
}

template <class Unit>
void copy_stretch(Unit* to, i64 to_stride, const Unit* from, i64 from_stride, i64 length) {
  if (length > 1 && to_stride == 1 && from_stride == 1) {
    memcpy(to, from, length * sizeof(Unit));
  } else {
    for (i64 i = 0; i < length; ++i) to[i * to_stride] = from[i * from_stride];
  }
}

template <class Reducer, class T>
void combine_run(const RunsParams& p, i64 first) {
  constexpr i64 kTile = 1024;
  using Wide = std::conditional_t<is_same<T, float>, double, T>;  // a run may be very long
  T spare[kTile];
  Wide total[kTile];
  const i64 end = end_of_run(p, first, p.count), *strides = p.value_strides;
  for (i64 column = 0; column < p.columns; column += kTile) {
    const i64 width = std::min(kTile, p.columns - column);
    const i64 target = p.offsets[first] + column * p.column_stride;
    const i64 corner = first / p.length * strides[0] + column * strides[2];
    gather_row(total, p.table, p.dtype, target, width, p.column_stride);
    for (i64 i = first; i < end; ++i) {
      const i64 row = corner + p.origins[i] * strides[1];
      if (p.dtype == dtype_of<T> && strides[2] == 1 && i + 1 < end) {  // the rows lie far apart
        const T* next = static_cast<const T*>(p.values) + corner + p.origins[i + 1] * strides[1];
        for (i64 k = 0; k < width; k += 64 / sizeof(T)) __builtin_prefetch(next + k);
      }
      const T* x = read_row(spare, p.values, p.dtype, row, width, strides[2]);
#pragma omp simd
      for (i64 k = 0; k < width; ++k) total[k] = Reducer::combine(total[k], Wide(x[k]));
    }
    scatter_row(total, p.table, p.dtype, target, width, p.column_stride);
  }
}

template <class Reducer>
void combine_runs(const RunsParams& p) {
  const auto combine = p.dtype < kF16    ? combine_run<Reducer, i64>
                       : p.dtype == kF64 ? combine_run<Reducer, double>
                                         : combine_run<Reducer, float>;
  parallel_for(p.count, p.columns, [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; ++i) {
      if (p.offsets[i] >= 0 && starts_run(p, i)) combine(p, i);
    }
  });
}

}  // namespace

MF_EXPORT(take)(const IndexedParams& p) {
  if (p.table == p.values) return;  // a copy onto itself
  with_unit(p.element_bytes, [&](auto zero) {
    using Unit = decltype(zero);
    for_each_pick(p, false, [&](i64 value, i64 offset, i64 length) {
      const Unit* from = offset < 0 ? &zero : static_cast<const Unit*>(p.table) + offset;
      copy_stretch(static_cast<Unit*>(p.values) + value, p.value_strides[0], from,
                   offset < 0 ? 0 : p.table_strides[0], length);
    });
  });
}

MF_EXPORT(put)(const IndexedParams& p) {
  // Where elements may meet, one thread writes them all, so that the last one always wins.
  const bool may_meet = std::count(p.table_strides, p.table_strides + p.axes, 0);
  with_unit(p.element_bytes, [&](auto zero) {
    using Unit = decltype(zero);
    for_each_pick(p, may_meet, [&](i64 value, i64 offset, i64 length) {
      if (offset < 0) return;
      copy_stretch(static_cast<Unit*>(p.table) + offset, p.table_strides[0],
                   static_cast<const Unit*>(p.values) + value, p.value_strides[0], length);
    });
  });
}

MF_EXPORT(list_offsets)(const IndexedParams& p) {
  for_each_pick(p, false, [&](i64 value, i64 offset, i64 length) {
    i64* offsets = static_cast<i64*>(p.values) + value;
    for (i64 i = 0; i < length; ++i) offsets[i] = offset < 0 ? -1 : offset + i * p.table_strides[0];
  });
}

MF_EXPORT(combine_runs_sum)(const RunsParams& p) { combine_runs<ReduceSum>(p); }
MF_EXPORT(combine_runs_prod)(const RunsParams& p) { combine_runs<ReduceProd>(p); }
MF_EXPORT(combine_runs_max)(const RunsParams& p) { combine_runs<ReduceMax>(p); }
MF_EXPORT(combine_runs_min)(const RunsParams& p) { combine_runs<ReduceMin>(p); }
