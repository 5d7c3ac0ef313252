// Layer norm and RMS norm on the CPU, a row at a time. The backward pass also sums the gradients of
// gamma and beta over each piece of the rows, and then adds up the pieces in a fixed order.
#include "common/norm.h"

#include "cpu/rowwise.h"

namespace {

template <class T>
void forward(const NormParams& p, i64 first, i64 last) {
  const i64 width = p.width;
  const SpareRows<T> spare(4, width);
  const T* gamma = read_or(T(1), spare[0], p.gamma, width);
  const T* beta = read_or(T(0), spare[1], p.beta, width);
  const T epsilon = real_of(p.epsilon), share = T(1) / width;
  for (i64 row = first; row < last; ++row) {
    const T* x = read(spare[2], p.x, row, width);
    T mean = 0;
    if (p.mean) {
      // Summing distances from the first element keeps the sum accurate when the mean is large.
      const T origin = x[0];
      mean = origin + share * sum_over<T>(width, [&](auto at) { return at(x) - origin; });
      static_cast<T*>(p.mean)[row] = mean;
    }
    const T squares = sum_over<T>(width, [&](auto at) { return (at(x) - mean) * (at(x) - mean); });
    const T inv_std = static_cast<T*>(p.inv_std)[row] = 1 / sqrt(squares * share + epsilon);
    T* y = destination(spare[3], p.y, row);
#pragma omp simd
    for (i64 i = 0; i < width; ++i) y[i] = (x[i] - mean) * inv_std * gamma[i] + beta[i];
    commit(y, p.y, row, width);
  }
}

template <class T>
T* partial_sums(const NormSumsParams& sums, int which, i64 piece) {
  return static_cast<T*>(sums.partials) + (which * sums.pieces + piece) * sums.width;
}

template <class T>
void backward(const NormGradParams& p, i64 piece) {
  const i64 width = p.width, pieces = p.sums.pieces;
  const SpareRows<T> spare(4, width);
  const T *gamma = read_or(T(1), spare[0], p.gamma, width), share = T(1) / width;
  T* d_gamma = partial_sums<T>(p.sums, 0, piece);
  T* d_beta = partial_sums<T>(p.sums, 1, piece);
  for (T* sums : {d_gamma, d_beta}) std::fill_n(sums, width, T(0));
  for (i64 row = p.rows * piece / pieces; row < p.rows * (piece + 1) / pieces; ++row) {
    const T *dy = read(spare[1], p.dy, row, width), *x = read(spare[2], p.x, row, width);
    const T mean = p.mean ? static_cast<const T*>(p.mean)[row] : 0;
    const T inv_std = static_cast<const T*>(p.inv_std)[row];
    // With u = dy gamma, dx = inv_std (u - E[u] - normal E[u normal]).
    const auto u = [&](auto at) { return at(dy) * at(gamma); };
    const T level = p.mean ? share * sum_over<T>(width, u) : 0;
    const T slope =
        share * inv_std * sum_over<T>(width, [&](auto at) { return u(at) * (at(x) - mean); });
    T* dx = destination(spare[3], p.dx, row);
#pragma omp simd
    for (i64 i = 0; i < width; ++i) {
      const T normal = (x[i] - mean) * inv_std, gradient = dy[i];
      dx[i] = inv_std * (gradient * gamma[i] - level - normal * slope);
      d_gamma[i] += gradient * normal;
      d_beta[i] += gradient;
    }
    commit(dx, p.dx, row, width);
  }
}

template <class T>
void finish_sums(const NormSumsParams& p, i64 begin, i64 end) {
  const SpareRows<double> spare(1, end - begin);
  double* total = spare[0];
  for (int which = 0; which < kNormSums; ++which) {
    const StridedRows& result = p.results[which];
    if (!result.data) continue;
    std::fill_n(total, end - begin, 0.0);
    for (i64 piece = 0; piece < p.pieces; ++piece) {
      const T* partial = partial_sums<T>(p, which, piece) + begin;
      for (i64 i = 0; i < end - begin; ++i) total[i] += partial[i];
    }
    scatter_row(total, result.data, result.dtype, begin, end - begin);
  }
}

}  // namespace

MF_EXPORT(norm)(const NormParams& p) {
  with_real_type(p.compute_dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(p.rows, p.width, [&](i64 first, i64 last) { forward<T>(p, first, last); });
  });
}

MF_EXPORT(norm_grad)(const NormGradParams& p) {
  with_real_type(p.compute_dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(p.sums.pieces, p.rows / p.sums.pieces * p.width, [&](i64 first, i64 last) {
      for (i64 piece = first; piece < last; ++piece) backward<T>(p, piece);
    });
    parallel_for(p.width, p.sums.pieces,
                 [&](i64 begin, i64 end) { finish_sums<T>(p.sums, begin, end); });
  });
}
