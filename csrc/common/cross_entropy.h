// Cross-entropy between the softmax of each row of logits and a class.
#pragma once
#include "common/rowwise.h"

struct CrossEntropyTargets {
  const i64* classes;
  i64 stride;
  i64 rows;
  Scalar ignore_index;
};

// One kernel gives the losses, the gradient or both.
struct CrossEntropyParams {
  StridedRows logits;
  CrossEntropyTargets targets;
  i64 width;
  Scalar smoothing;
  Fault fault;
  // [rows, 2], in the compute type: the largest logit, and log sum exp(logit - largest). Their sum
  // would lose the second where the first is large. Written with the losses, and read without.
  void* stats;
  StridedRows losses;
  StridedRows d_losses;
  const void* count;  // null, or what to divide d_losses by, in the compute type
  StridedRows d_logits;
};

// Counts the targets that are not ignored, and adds up the rows' losses if there are any.
struct CrossEntropyTotalParams {
  CrossEntropyTargets targets;
  const void* losses;  // in the compute type
  void* count;
  StridedRows total;
  i64 compute_dtype;
  i64 is_mean;
};

MF_INLINE bool is_ignored(const CrossEntropyTargets& targets, i64 row) {
  return targets.classes[row * targets.stride] == integer_of(targets.ignore_index);
}

// The row's class, or -1 if the row must be left out.
MF_INLINE i64 class_of(const CrossEntropyParams& p, i64 row) {
  if (is_ignored(p.targets, row)) return -1;
  const i64 target = p.targets.classes[row * p.targets.stride];
  if (target >= 0 && target < p.width) return target;
  report(p.fault, target);
  return -1;
}
