// The parameters and address arithmetic of gathers and scatters, which move elements between
// `values` and the places in a `table` that index tensors pick. A kernel walks the elements of
// `values`. The table and each index have strides along the same axes, listed innermost first.
#pragma once
#include "common/reduce.h"

constexpr int kMaxIndexedAxes = 8;
constexpr int kMaxIndices = 6;

struct IndexOperand {
  const void* data;
  i64 is_int32;
  i64 strides[kMaxIndexedAxes];
  i64 size;  // the size of the table's axis that this index picks along
  i64 step;  // the stride of that axis
  Fault fault;
};

struct IndexingParams {
  void* table;
  void* values;
  i64 element_bytes;
  i64 count;
  i64 axes;
  i64 sizes[kMaxIndexedAxes];
  i64 table_strides[kMaxIndexedAxes];
  i64 value_strides[kMaxIndexedAxes];
  i64 wraps;    // whether a negative index counts from the end
  i64 skipped;  // an index that picks nothing, such as an embedding's padding, or -1
  i64 index_count;
  IndexOperand indices[kMaxIndices];
};

// One element's offset in each operand. The table's offset does not yet include the K indices.
template <int K>
struct IndexCursor {
  i64 table, values, index[K + 1];
};

template <int K, class Position>
MF_INLINE IndexCursor<K> cursor_at(const IndexingParams& p, Position flat) {
  IndexCursor<K> at{};
  for (int axis = 0; axis < p.axes; ++axis) {
    const Position rest = axis + 1 < p.axes ? flat / Position(p.sizes[axis]) : 0;
    const i64 along = flat - rest * Position(p.sizes[axis]);
    at.table += along * p.table_strides[axis];
    at.values += along * p.value_strides[axis];
    for (int k = 0; k < K; ++k) at.index[k] += along * p.indices[k].strides[axis];
    flat = rest;
  }
  return at;
}

// The offset in the table of the element that lies `ahead` further along the innermost axis.
// Returns -1 if an index is the skipped one, or is out of range, which is also reported.
template <int K>
MF_INLINE i64 picked_offset(const IndexingParams& p, const IndexCursor<K>& at, i64 ahead = 0) {
  i64 offset = at.table + ahead * p.table_strides[0];
  for (int k = 0; k < K && k < p.index_count; ++k) {
    const IndexOperand& index = p.indices[k];
    const i64 from = at.index[k] + ahead * index.strides[0];
    const i64 given = index.is_int32 ? static_cast<const int*>(index.data)[from]
                                     : static_cast<const i64*>(index.data)[from];
    const i64 wrapped = given < 0 && p.wraps ? given + index.size : given;
    if (u64(wrapped) >= u64(index.size)) {
      report(index.fault, given);
      return -1;
    }
    if (wrapped == p.skipped) return -1;
    offset += wrapped * index.step;
  }
  return offset;
}

// The parameters of a scatter that combines rows of `values` into the table, as an embedding's
// gradient does. The rows' target offsets have been sorted, so rows with the same target form a
// run. One thread owns each run and combines it in a fixed order, so no atomics are needed.
struct RunsParams {
  void* table;
  const void* values;  // [batch, length, columns]
  const i64* offsets;  // [batch, length]
  const i64* origins;  // each offset's position along `length` before the sort
  void* partials;      // on a GPU: [chunks, columns]
  i64 dtype;
  i64 count;  // of offsets
  i64 length;
  i64 columns;
  i64 chunk;
  i64 column_stride;  // in the table
  i64 value_strides[3];
};

MF_REDUCER(ReduceLast, 0, b)

MF_INLINE bool starts_run(const RunsParams& p, i64 i) {
  return i == 0 || p.offsets[i - 1] != p.offsets[i];
}

// The end of the run that holds i, at most `limit`. The search starts with small steps and doubles
// them, since most runs are short.
MF_INLINE i64 end_of_run(const RunsParams& p, i64 i, i64 limit) {
  const i64 offset = p.offsets[i];
  i64 stride = 1;
  for (; i + stride < limit && p.offsets[i + stride] == offset; stride *= 2) i += stride;
  while (stride /= 2) {
    if (i + stride < limit && p.offsets[i + stride] == offset) i += stride;
  }
  return i + 1;
}
