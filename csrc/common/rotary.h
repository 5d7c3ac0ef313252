// The parameters of rotary embedding, on a logical [B, M, H, K] tensor: batch, token, head and
// channel. The first `planes * width` channels of a head are rotated in pairs, and the rest are
// copied. A plane is a group of `width` channels that has its own position for each token.
//
// Both directions compute y[c] = x[c] cos[c] + x[partner of c] cross[c]. In the forward pass, cross
// is the channel's sine, negated for the first channel of a pair. The backward pass is the
// transpose, which swaps the two crosses of each pair.
#pragma once
#include "common/types.h"

struct RotaryOperand {
  void* data;
  i64 dtype;
  i64 strides[4];
};

struct RotaryParams {
  RotaryOperand x;
  RotaryOperand y;
  RotaryOperand cos;        // [table_rows, width]
  RotaryOperand sin;        // likewise
  RotaryOperand positions;  // [B, planes, M], or null
  Scalar base;              // gives the angles where there are no tables
  i64 sizes[4];
  i64 planes;
  i64 width;
  i64 has_tables;
  i64 table_rows;
  i64 is_interval;  // true pairs neighbouring channels; false pairs the two halves of a plane
  i64 is_transposed;
  Fault fault;
};

// Angles are counted in turns and in double, so that whole turns can be dropped with no error.
constexpr double kRadiansPerTurn = 6.283185307179586;

// Finds a token's position in one plane. Reports a fault and returns false if the position lies
// outside the tables.
MF_INLINE bool find_position(const RotaryParams& p, i64 b, i64 plane, i64 m, i64& position) {
  const RotaryOperand& ids = p.positions;
  position = m;
  if (!ids.data) return true;
  const i64 at = b * ids.strides[0] + plane * ids.strides[1] + m * ids.strides[2];
  position = ids.dtype == kInt32 ? ((const int*)ids.data)[at] : ((const i64*)ids.data)[at];
  if (!p.has_tables || u64(position) < u64(p.table_rows)) return true;
  report(p.fault, position);
  return false;
}
