#include "common/cross_entropy.h"

#include "cpu/rowwise.h"

namespace {

template <class T>
void rows(const CrossEntropyParams& p, i64 first, i64 last) {
  const i64 width = p.width;
  const SpareRows<T> spare(2, width);
  const T smoothing = real_of(p.smoothing);
  for (i64 row = first; row < last; ++row) {
    const i64 target = class_of(p, row);
    T *d = destination(spare[1], p.d_logits, row), *stats = static_cast<T*>(p.stats) + 2 * row;
    T loss = 0, to_probability = 1;
    if (target < 0) {
      if (p.d_logits.data) std::fill_n(d, width, T(0));
    } else if (const T* x = read(spare[0], p.logits, row, width); p.losses.data) {
      const T largest = largest_of(x, width);
      T gap = largest - x[target];
      if (smoothing) {
        const T gaps = sum_over<T>(width, [&](auto at) { return largest - at(x); });
        gap = (1 - smoothing) * gap + smoothing * gaps / width;
      }
      const T sum = exponentiate(d, x, largest, width);  // x is gone now, if d is in its place
      stats[0] = largest, stats[1] = log(sum);
      loss = gap + stats[1], to_probability = 1 / sum;
    } else {
      const T largest = stats[0], log_sum = stats[1];
#pragma omp simd
      for (i64 i = 0; i < width; ++i) d[i] = math::exp(x[i] - largest - log_sum);
    }
    if (target >= 0 && p.d_logits.data) {
      T scale = *read(spare[0], p.d_losses, row, 1);
      if (p.count) scale /= *static_cast<const T*>(p.count);
      const T floor = smoothing / width, at_target = d[target] * to_probability - (1 - smoothing);
#pragma omp simd
      for (i64 i = 0; i < width; ++i) d[i] = scale * (d[i] * to_probability - floor);
      d[target] = scale * (at_target - floor);
    }
    commit(&loss, p.losses, row, 1);
    commit(d, p.d_logits, row, width);
  }
}

template <class T>
void total(const CrossEntropyTotalParams& p) {
  i64 count = 0;
  for (i64 row = 0; row < p.targets.rows; ++row) count += !is_ignored(p.targets, row);
  if (p.count) *static_cast<T*>(p.count) = count;
  if (!p.total.data) return;
  const T* losses = static_cast<const T*>(p.losses);
  const T sum = sum_over<T>(p.targets.rows, [&](auto at) { return at(losses); });
  const T result = p.is_mean ? sum / count : sum;
  commit(&result, p.total, 0, 1);
}

}  // namespace

MF_EXPORT(cross_entropy)(const CrossEntropyParams& p) {
  with_real_type(p.logits.dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(p.targets.rows, p.width, [&](i64 first, i64 last) { rows<T>(p, first, last); });
  });
}

MF_EXPORT(cross_entropy_total)(const CrossEntropyTotalParams& p) {
  with_real_type(p.compute_dtype, [&](auto zero) { total<decltype(zero)>(p); });
}
