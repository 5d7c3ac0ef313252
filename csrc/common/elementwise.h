// What an elementwise kernel iterates over. Axes are listed innermost first.
#pragma once
#include "common/types.h"

constexpr int kMaxAxes = 6;
constexpr int kMaxOperands = 12;

struct StridedOperand {
  void* data;  // for a Python number, its bits
  i64 strides[kMaxAxes];
};

struct ElementwiseParams {
  i64 count;
  i64 first_index;  // of this launch within the whole tensor, for `index` and `uniform`
  i64 axes;
  i64 sizes[kMaxAxes];
  Fault fault;
  StridedOperand operands[kMaxOperands];
};
