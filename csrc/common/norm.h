// Layer norm and RMS norm over rows, after an optional prologue:
//   total = alpha skip + dropout(x + bias)
//   y = (total - mean) inv_std gamma + beta
#pragma once
#include "common/philox.h"
#include "common/rowwise.h"

struct NormDropout {
  i64 enabled;
  Scalar key;
  Scalar probability;
  Scalar scale;
};

struct NormParams {
  StridedRows x;
  StridedRows gamma;
  StridedRows beta;
  StridedRows bias;
  StridedRows skip;
  StridedRows y;
  StridedRows total;
  void* mean;  // null for RMS norm; like inv_std, one for each row, in the compute type
  void* inv_std;
  i64 rows;
  i64 width;
  i64 compute_dtype;
  Scalar epsilon;
  Scalar alpha;
  NormDropout dropout;
};

// The gradients of gamma, beta and bias are sums down the columns. Each of `pieces` workers adds up
// its own rows, and their results are then added in a fixed order.
constexpr int kNormSums = 3;

struct NormSumsParams {
  StridedRows results[kNormSums];
  void* partials;  // [kNormSums, pieces, width], in the compute type
  i64 pieces;
  i64 width;
};

struct NormGradParams {
  StridedRows dy;
  StridedRows d_total;
  StridedRows total;
  StridedRows gamma;
  StridedRows dx;
  StridedRows d_skip;
  const void* mean;
  const void* inv_std;
  i64 rows;
  i64 width;
  i64 compute_dtype;
  Scalar alpha;
  NormDropout dropout;
  NormSumsParams sums;
};
