// Gathers (`take`) and scatters (`put`, `add_*`, `combine_runs_*`) on the CPU. See
// common/indexing.h.
#include "common/indexing.h"

#include "cpu/kernel.h"

namespace {

// The inner loop of gather and scatter: one index, which changes with each element.
template <class Index, class Visit>
void for_each_element(const IndexingParams& p, const IndexCursor<1>& at, i64 length, Visit visit) {
  const IndexOperand& index = p.indices[0];
  const Index* given = static_cast<const Index*>(index.data) + at.index[0];
  const i64 stride = index.strides[0], size = index.size, step = index.step, skipped = p.skipped;
  const i64 table_stride = p.table_strides[0], value_stride = p.value_strides[0];
  for (i64 i = 0, table = at.table, value = at.values; i < length; ++i) {
    const i64 picked = given[i * stride];
    if (__builtin_expect(u64(picked) < u64(size) && picked != skipped, 1)) {
      visit(value, table + picked * step, 1);
    } else {
      visit(value, picked_offset(p, at, i), 1);
    }
    table += table_stride, value += value_stride;
  }
}

// Calls visit(offset in the values, offset in the table, length) for stretches of the elements
// [begin, end). Where the indices are the same along the innermost axis, a stretch is a whole row.
template <int K, class Visit>
void for_each_stretch(const IndexingParams& p, i64 begin, i64 end, const Visit& visit) {
  const bool whole_rows = std::all_of(p.indices, p.indices + p.index_count,
                                      [](const IndexOperand& index) { return !index.strides[0]; });
  while (begin < end) {
    const IndexCursor<K> at = cursor_at<K>(p, begin);
    const i64 length = std::min(end - begin, p.sizes[0] - begin % p.sizes[0]);
    if (whole_rows) {
      visit(at.values, picked_offset(p, at), length);
    } else if constexpr (K == 1) {
      p.indices[0].is_int32 ? for_each_element<int>(p, at, length, visit)
                            : for_each_element<i64>(p, at, length, visit);
    } else {
      for (i64 i = 0; i < length; ++i) {
        visit(at.values + i * p.value_strides[0], picked_offset(p, at, i), 1);
      }
    }
    begin += length;
  }
}

// The size of the blocks of elements within which two writes may go to the same place. Such writes
// keep their order if one thread takes the whole block.
i64 meeting_block(const IndexingParams& p) {
  i64 block = 1;
  for (i64 axis = 0, inner = 1; axis < p.axes; ++axis) {
    inner *= p.sizes[axis];
    if (!p.table_strides[axis]) block = inner;
  }
  return block;
}

template <class Visit>
void for_each_pick(const IndexingParams& p, i64 block, const Visit& visit) {
  parallel_for(p.count / block, block, [&](i64 first, i64 last) {
    p.index_count <= 1 ? for_each_stretch<1>(p, first * block, last * block, visit)
                       : for_each_stretch<kMaxIndices>(p, first * block, last * block, visit);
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
      // The rows lie far apart, where the hardware would not prefetch them.
      if (p.dtype == dtype_of<T> && strides[2] == 1 && i + 1 < end) {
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

template <class Wide, class T>
void add_in_order(const IndexingParams& p) {
  Wide* table = static_cast<Wide*>(p.table);
  const T* values = static_cast<const T*>(p.values);
  const i64 to_stride = p.table_strides[0], from_stride = p.value_strides[0];
  for_each_pick(p, meeting_block(p), [=](i64 value, i64 offset, i64 length) {
    if (offset < 0) return;
    for (i64 i = 0; i < length; ++i) {
      table[offset + i * to_stride] += values[value + i * from_stride];
    }
  });
}

}  // namespace

MF_EXPORT(take)(const IndexingParams& p) {
  if (p.table == p.values) return;  // a copy onto itself
  with_unit(p.element_bytes, [&](auto unit) {
    using Unit = decltype(unit);
    static constexpr Unit kZero = 0;
    const Unit* table = static_cast<const Unit*>(p.table);
    Unit* values = static_cast<Unit*>(p.values);
    const i64 to_stride = p.value_strides[0], from_stride = p.table_strides[0];
    for_each_pick(p, 1, [=](i64 value, i64 offset, i64 length) {
      const Unit* from = offset < 0 ? &kZero : table + offset;
      copy_stretch(values + value, to_stride, from, offset < 0 ? 0 : from_stride, length);
    });
  });
}

MF_EXPORT(put)(const IndexingParams& p) {
  with_unit(p.element_bytes, [&](auto unit) {
    auto* table = static_cast<decltype(unit)*>(p.table);
    const auto* values = static_cast<const decltype(unit)*>(p.values);
    const i64 to_stride = p.table_strides[0], from_stride = p.value_strides[0];
    for_each_pick(p, meeting_block(p), [=](i64 value, i64 offset, i64 length) {
      if (offset >= 0) copy_stretch(table + offset, to_stride, values + value, from_stride, length);
    });
  });
}

// The table is float64, and the values are float32 or float64.
MF_EXPORT(add_reals)(const IndexingParams& p) {
  p.element_bytes == 4 ? add_in_order<double, float>(p) : add_in_order<double, double>(p);
}

MF_EXPORT(add_integers)(const IndexingParams& p) { add_in_order<i64, i64>(p); }

MF_EXPORT(list_offsets)(const IndexingParams& p) {
  for_each_pick(p, 1, [&](i64 value, i64 offset, i64 length) {
    i64* offsets = static_cast<i64*>(p.values) + value;
    for (i64 i = 0; i < length; ++i) offsets[i] = offset < 0 ? -1 : offset + i * p.table_strides[0];
  });
}

MF_EXPORT(combine_runs_sum)(const RunsParams& p) { combine_runs<ReduceSum>(p); }
MF_EXPORT(combine_runs_prod)(const RunsParams& p) { combine_runs<ReduceProd>(p); }
MF_EXPORT(combine_runs_max)(const RunsParams& p) { combine_runs<ReduceMax>(p); }
MF_EXPORT(combine_runs_min)(const RunsParams& p) { combine_runs<ReduceMin>(p); }
