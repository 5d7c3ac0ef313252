// The parameters of a stable sort of each row, which keeps only the first `keep` entries. Elements
// of every dtype are turned into integer keys, so only the code that reads them needs their type.
#pragma once
#include "common/reduce.h"

struct SortParams {
  const void* x;
  i64 dtype;
  i64 rows;
  i64 length;
  i64 strides[2];
  i64 descending;
  i64 keep;
  i64* keys;
  i64* origins;  // the position in its row that each key came from
  // On a GPU, a launch makes sorted runs of `span` elements, by sorting or by merging earlier runs.
  i64 span;
  const i64* run_keys;
  const i64* run_origins;
};

// Keys are ordered as their values are. As in PyTorch, NaN is the largest, and -0 equals 0.
template <class T>
MF_INLINE i64 sort_key(T value, bool descending) {
  i64 key;
  if constexpr (is_same<T, i64>) {
    key = value;
  } else if constexpr (is_same<T, float>) {
    const int magnitude = bit_cast<int>(value) & 0x7fffffff;
    key = value != value ? 0x7fffffff : value < 0 ? -magnitude : magnitude;
  } else {
    const i64 magnitude = bit_cast<i64>(value) & highest<i64>();
    key = value != value ? highest<i64>() : value < 0 ? -magnitude : magnitude;
  }
  return descending ? ~key : key;
}
