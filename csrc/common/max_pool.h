// Max pooling over dense planes.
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

// Forward reads `large` and writes the other two. Backward has the gradients, and writes `large`.
struct MaxPoolParams {
  void* large;
  void* small;
  int* places;  // of each winner in its plane; -1 for a window that sees only padding
  i64 dtype;
  i64 planes;
  i64 interleaved;  // on a GPU, with the channels last: how many there are
  PoolAxis rows;
  PoolAxis columns;
};

// The first of equals wins, and so does the first NaN.
template <class T>
MF_INLINE bool takes_lead(T value, T best, int best_place) {
  return (best_place < 0) | ((best == best) & !(value <= best));
}
