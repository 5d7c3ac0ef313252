// The parameters of layer norm and RMS norm over rows: y = (x - mean) inv_std gamma + beta.
#pragma once
#include "common/rowwise.h"

struct NormParams {
  StridedRows x;
  StridedRows gamma;
  StridedRows beta;
  StridedRows y;
  void* mean;  // null for RMS norm; like inv_std, one for each row, in the compute type
  void* inv_std;
  i64 rows;
  i64 width;
  i64 compute_dtype;
  Scalar epsilon;
};

// The gradients of gamma and beta are sums down the columns. Each of `pieces` workers adds up
// its own rows, and their results are then added in a fixed order.
constexpr int kNormSums = 2;

struct NormSumsParams {
  StridedRows results[kNormSums];
  void* partials;  // [kNormSums, pieces, width], in the compute type
  i64 pieces;
  i64 width;
};

struct NormGradParams {
  StridedRows dy;
  StridedRows x;
  StridedRows gamma;
  StridedRows dx;
  const void* mean;
  const void* inv_std;
  i64 rows;
  i64 width;
  i64 compute_dtype;
  NormSumsParams sums;
};
