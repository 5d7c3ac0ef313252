// Softmax and log-softmax over rows, and their gradients.
#pragma once
#include "common/rowwise.h"

struct SoftmaxParams {
  StridedRows x;
  StridedRows y;
  i64 rows;
  i64 width;
  i64 is_log;
};

struct SoftmaxGradParams {
  StridedRows dy;
  StridedRows y;
  StridedRows dx;
  i64 rows;
  i64 width;
  i64 is_log;
};
