// The parameters of batch norm in training, which may also add a residual and apply a ReLU:
//   y = relu((x - mean) inv_std weight + bias + residual)
// With g = dy where y > 0, and normal = (x - mean) inv_std, the gradients are:
//   d_residual = g,  d_bias = sum(g),  d_weight = sum(g normal)
//   dx = inv_std weight (g - E[g] - normal E[g normal])
#pragma once
#include "common/rowwise.h"

// The rows of `statistics`. The variance is unbiased, and serves only to update the running one.
enum BatchStatistic { kBatchMean, kBatchVariance, kBatchInvStd };

// A GPU does a whole channel in one launch, or else cuts the channel into pieces and takes two
// launches: the first measures each piece, and the second writes the results.
enum BatchNormPhase { kWholeChannel, kMeasurePieces, kFinishPieces };

// The operands that forward and backward share. The large tensors are contiguous [batch, channels,
// length], except in cuda/batch_norm_columns.cu, where they are [batch, length, channels].
struct BatchNormOperands {
  const void* x;
  void* y;             // backward gets y only if x alone cannot tell where y > 0
  StridedRows weight;  // a column, as are the other StridedRows: one row for each channel
  StridedRows bias;
  void* statistics;  // [3, channels], in the compute type
  i64 dtype;
  i64 batch;
  i64 channels;
  i64 length;
  i64 relu;
  i64 pieces;      // on a GPU, how many teams of threads share a channel
  void* partials;  // two numbers of the compute type for each piece of each channel
};

struct BatchNormParams {
  BatchNormOperands of;
  const void* residual;
  Scalar epsilon;
};

struct BatchNormGradParams {
  BatchNormOperands of;
  const void* dy;
  void* dx;
  StridedRows d_weight;
  StridedRows d_bias;
  void* d_residual;
};

template <class T>
MF_INLINE T& statistic(const BatchNormOperands& of, BatchStatistic which, i64 channel) {
  return static_cast<T*>(of.statistics)[which * of.channels + channel];
}

struct TrackedLayer {
  StridedRows running[2];  // the mean and the variance
  StridedRows statistics;  // flattened into a column
  i64* counter;
  i64 channels;
  Scalar momentum;
};

constexpr int kMaxTrackedLayers = 32;

struct TrackParams {
  i64 count;
  TrackedLayer layers[kMaxTrackedLayers];
};
