// What a kernel of formulas iterates over: `rows` rows of `width` elements. The axes are listed
// innermost first, and the first `row_axes` of them make up a row. See primitives/formula/space.py.
#pragma once
#include "common/types.h"

constexpr int kMaxAxes = 6;
constexpr int kMaxOperands = 20;

struct StridedOperand {
  void* data;  // for a Python number, its bits; for positions, the first of them
  i64 strides[kMaxAxes];
  i64 piece_stride;  // from one partial result of a sum, or one place of a scatter, to the next
  double divisor;    // of a sum
  i64 places;        // of a scatter
};

// A sum adds up the rows of a group. One task takes a piece of a group's rows, and a segment of
// their columns. Without sums, all the rows are one group.
struct Space {
  i64 rows;
  i64 width;
  i64 group_rows;
  i64 pieces;
  i64 segments;
  i64 row_axes;
  i64 axes;
  i64 sizes[kMaxAxes];
  Fault fault;
};

struct LoopParams {
  Space space;
  StridedOperand operands[kMaxOperands];
};
