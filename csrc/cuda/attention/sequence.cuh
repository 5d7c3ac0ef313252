// Finds a sequence's rows in memory, and which keys each query may see before any mask is applied.
//
// A fragment's rows are queries and its columns are keys. Where a template says TRANSPOSED, as in
// the kernel for dk and dv, the rows are keys and the columns are queries.
#pragma once
#include "common/attention.h"
#include "cuda/tiles.cuh"

MF_INLINE int steps_over(int rows, u32 step) { return (rows + step - 1) / step; }
MF_INLINE int group_size(const AttentionParams& p) { return u32(p.heads) / u32(p.key_heads); }

struct Span {
  int first, end;

  MF_INLINE bool has(int i) const { return first <= i && i < end; }
  MF_INLINE Span in_steps(u32 step) const { return {int(first / step), steps_over(end, step)}; }
};

// The diagonal band that causality and a window leave: row r sees columns r + low to r + high.
struct Band {
  int rows, columns, low, high;

  // The columns that at least one of the rows [first, first + count) sees.
  MF_INLINE Span met_by(int first, int count) const {
    const Span met = {max(0, first + low), min(columns, min(first + count, rows) + high)};
    return first < rows && met.first < met.end ? met : Span{0, 0};
  }
};

// An AttentionSequence in 32 bits.
struct Sequence {
  int batch, first_query, queries, first_key, keys, earliest, diagonal;

  MF_INLINE Sequence(const AttentionSequence& s, int batch)
      : batch(batch),
        first_query(s.first_query),
        queries(s.queries),
        first_key(s.first_key),
        keys(s.keys),
        earliest(s.earliest),
        diagonal(s.diagonal) {}

  template <class T>
  MF_INLINE Matrix<T> by_query(const AttentionTensor& x, int head, int columns) const {
    T* data = static_cast<T*>(x.data) + offset_of(x, batch, first_query, head);
    return {data, x.row_stride, x.column_stride, queries, columns};
  }
  template <class T>
  MF_INLINE Matrix<T> by_key(const AttentionTensor& x, int head, int columns) const {
    T* data = static_cast<T*>(x.data) + offset_of(x, batch, first_key, head);
    return {data, x.row_stride, x.column_stride, keys, columns};
  }
  template <bool TRANSPOSED>
  MF_INLINE Band band() const {
    if (TRANSPOSED) return {keys, queries, -diagonal, -earliest};
    return {queries, keys, earliest, diagonal};
  }
};

// Where a warp's fragment begins.
struct Corner {
  int head, query, key;
};

template <bool TRANSPOSED>
MF_INLINE Corner corner_of(int head, int row, int column) {
  return TRANSPOSED ? Corner{head, column, row} : Corner{head, row, column};
}

template <bool TRANSPOSED>
MF_INLINE int query_of(Corner at, int i) {
  return at.query + (TRANSPOSED ? lane_column() + column_of(i) : lane_row() + 8 * half_of(i));
}

template <bool TRANSPOSED>
MF_INLINE int key_of(Corner at, int i) {
  return at.key + (TRANSPOSED ? lane_row() + 8 * half_of(i) : lane_column() + column_of(i));
}
