// What the ops that work row by row have in common. See miniflow/primitives/rowwise.py.
#pragma once
#include "common/types.h"

// A matrix whose rows are each contiguous. `data` is null for an operand that is absent.
struct StridedRows {
  void* data;
  i64 dtype;
  i64 stride;
};
