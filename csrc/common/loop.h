// The iteration space of a kernel of formulas: `rows` rows of `width` elements. The axes are listed
// innermost first, and the first `row_axes` of them make up a row. These structs are filled by
// miniflow/primitives/formula/space.py.
#pragma once
#include "common/types.h"

constexpr int kMaxAxes = 6;
constexpr int kMaxOperands = 20;

struct StridedOperand {
  void* data;  // an address, a Python number's bits, or the first position that `index` counts from
  i64 strides[kMaxAxes];
  i64 piece_stride;  // between the partial results of a sum, or between the places of a scatter
  double divisor;    // what a sum is divided by
  i64 places;        // how many places a scatter may pick from
};

// The rows fall into groups, and a sum adds up the rows of each group. Without sums, all rows are
// one group. To share out the work, a group's rows are cut into pieces and the columns into
// segments. One task takes one segment of one piece.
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
