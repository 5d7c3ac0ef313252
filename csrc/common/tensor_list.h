// Lets one launch process many dense tensors of one dtype, as optimizers and gradient clipping do.
// The tensors are cut into chunks, which are numbered through the whole list, and a CUDA block or a
// CPU task takes one chunk. See miniflow/primitives/tensor_list.py.
#pragma once
#include "common/math.h"

constexpr int kMaxTensors = 128;

struct TensorSpan {
  void* data;
  i64 count;
  i64 first_chunk;
  i64 aligned;  // whether this tensor, and all that are processed with it, are 16-byte aligned
};

struct TensorList {
  i64 tensors;
  i64 chunks;
  i64 chunk_size;
  i64 dtype;
  TensorSpan spans[kMaxTensors];
};

// The elements [begin, end) of one tensor.
struct ListChunk {
  int tensor;
  i64 begin, end;
};

MF_INLINE ListChunk find_chunk(const TensorList& list, i64 number) {
  int low = 0;  // becomes the last tensor that starts at or before this chunk
  for (int high = list.tensors; high - low > 1;) {
    const int middle = (low + high) / 2;
    (list.spans[middle].first_chunk <= number ? low : high) = middle;
  }
  const i64 begin = (number - list.spans[low].first_chunk) * list.chunk_size;
  return {low, begin, math::minimum(begin + list.chunk_size, list.spans[low].count)};
}

struct ListScaleParams {
  const void* factor;  // in the compute type
  TensorList list;
};

struct ListNormParams {
  const void* factor;  // in the compute type; null for 1
  double* partials;    // one for each chunk
  double order;
  TensorList list;
};

struct NormFinishParams {
  const double* partials;
  i64 count;
  double order;
  void* norm;
  i64 dtype;
};

enum NormKind { kEuclideanNorm, kMaxNorm, kPowerNorm };

template <NormKind KIND, class T>
MF_INLINE T norm_term(T x, T order) {
  if constexpr (KIND == kEuclideanNorm) return x * x;
  const T size = x < 0 ? -x : x;
  return KIND == kMaxNorm || order == 1 ? size : math::power(size, order);
}

template <NormKind KIND, class T>
MF_INLINE T norm_combine(T a, T b) {
  return KIND == kMaxNorm ? math::maximum(a, b) : a + b;
}

template <NormKind KIND>
MF_INLINE void store_norm(const NormFinishParams& p, double total) {
  if constexpr (KIND == kEuclideanNorm) total = sqrt(total);
  if constexpr (KIND == kPowerNorm) total = math::power(total, 1 / p.order);
  if (p.dtype == kF64) {
    *static_cast<double*>(p.norm) = total;
  } else {
    *static_cast<float*>(p.norm) = float(total);
  }
}
