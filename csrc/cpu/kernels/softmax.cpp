#include "common/softmax.h"

#include "cpu/rowwise.h"

namespace {

template <class T>
void forward(const SoftmaxParams& p, i64 first, i64 last) {
  const i64 width = p.width;
  const SpareRows<T> spare(2, width);
  for (i64 row = first; row < last; ++row) {
    const T* x = read(spare[0], p.x, row, width);
    T* y = destination(spare[1], p.y, row);
    const T largest = largest_of(x, width), sum = exponentiate(y, x, largest, width);
    if (p.is_log) {
      const T log_sum = log(sum);
#pragma omp simd
      for (i64 i = 0; i < width; ++i) y[i] = x[i] - largest - log_sum;
    } else {
      const T scale = 1 / sum;
#pragma omp simd
      for (i64 i = 0; i < width; ++i) y[i] *= scale;
    }
    commit(y, p.y, row, width);
  }
}

template <class T>
void backward(const SoftmaxGradParams& p, i64 first, i64 last) {
  const i64 width = p.width;
  const SpareRows<T> spare(3, width);
  for (i64 row = first; row < last; ++row) {
    const T *dy = read(spare[0], p.dy, row, width), *y = read(spare[1], p.y, row, width);
    T* dx = destination(spare[2], p.dx, row);
    if (p.is_log) {
      const T sum = sum_over<T>(width, [&](auto at) { return at(dy); });
#pragma omp simd
      for (i64 i = 0; i < width; ++i) dx[i] = dy[i] - math::exp(y[i]) * sum;
    } else {
      const T sum = sum_over<T>(width, [&](auto at) { return at(dy) * at(y); });
#pragma omp simd
      for (i64 i = 0; i < width; ++i) dx[i] = y[i] * (dy[i] - sum);
    }
    commit(dx, p.dx, row, width);
  }
}

}  // namespace

MF_EXPORT(softmax)(const SoftmaxParams& p) {
  with_real_type(p.y.dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(p.rows, p.width, [&](i64 first, i64 last) { forward<T>(p, first, last); });
  });
}

MF_EXPORT(softmax_grad)(const SoftmaxGradParams& p) {
  with_real_type(p.y.dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(p.rows, p.width, [&](i64 first, i64 last) { backward<T>(p, first, last); });
  });
}
