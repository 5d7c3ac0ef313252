// The parameters of max pooling over dense planes, and its rule for ties.
#pragma once
#include "common/types.h"

// How the window moves along one axis. Output i sees the inputs
// i stride - padding + tap dilation, for each tap in [0, size).
struct PoolAxis {
  i64 size;
  i64 stride;
  i64 dilation;
  i64 padding;
  i64 inputs;
  i64 outputs;
};

// Forward reads the input from `large`, and writes `small` and `places`. Backward reads the
// output's gradient from `small`, and writes the input's gradient to `large`.
struct MaxPoolParams {
  void* large;
  void* small;
  int* places;  // each maximum's position in its plane; -1 if the window sees only padding
  i64 dtype;
  i64 planes;
  i64 interleaved;  // the number of channels, if a GPU takes them channels-last
  PoolAxis rows;
  PoolAxis columns;
};

// Whether `value` replaces the best so far. The first of equal values wins, as does the first NaN.
template <class T>
MF_INLINE bool takes_lead(T value, T best, int best_place) {
  return (best_place < 0) | ((best == best) & !(value <= best));
}
