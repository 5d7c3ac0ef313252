// What the ops that work row by row have in common. See miniflow/primitives/rowwise.py.
#pragma once
#include "common/types.h"

// A matrix whose rows are each contiguous. `data` is null for an operand that is absent.
struct StridedRows {
  void* data;
  i64 dtype;
  i64 stride;
};

// Where a running maximum starts. Being finite, it never leads to -inf minus -inf.
template <class T>
MF_INLINE T lowest_finite() {
  return is_same<T, double> ? T(-1.7976931348623157e308) : T(-3.40282347e38f);
}
