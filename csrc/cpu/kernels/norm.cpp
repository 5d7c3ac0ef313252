#include "common/norm.h"

#include "cpu/rowwise.h"

namespace {

// Applies dropout to the elements that start at position `first` of their tensor.
template <class T>
void drop(T* values, const NormDropout& dropout, i64 first, i64 count) {
  constexpr int kBlocks = 64;
  const u64 key = integer_of(dropout.key);
  const float probability = real_of(dropout.probability);
  const T scale = real_of(dropout.scale);
  u32 words[4 * kBlocks];
  for (i64 done = 0; done < count;) {
    const i64 block = (first + done) / 4, skipped = (first + done) % 4;
    const int length = std::min(4 * kBlocks - skipped, count - done);
    for (int i = 0; i < ceil_div(skipped + length, 4); ++i) {
      const RandomBlock bits = philox(key, block + i);
      for (int k = 0; k < 4; ++k) words[4 * i + k] = bits.word[k];
    }
#pragma omp simd
    for (int i = 0; i < length; ++i) {
      values[done + i] *= uniform_of(words[skipped + i]) >= probability ? scale : 0;
    }
    done += length;
  }
}

// The row of `total`, as it is stored.
template <class T>
const T* prologue(const NormParams& p, i64 row, const T* x, const T* bias, T* spare, T* another) {
  const i64 width = p.width;
  T* total = destination(spare, p.total, row);
  if (bias || p.dropout.enabled) {
#pragma omp simd
    for (i64 i = 0; i < width; ++i) total[i] = bias ? x[i] + bias[i] : x[i];
    if (p.dropout.enabled) drop(total, p.dropout, row * width, width);
    x = total;
  }
  if (p.skip.data) {
    const T *skip = read(another, p.skip, row, width), alpha = real_of(p.alpha);
#pragma omp simd
    for (i64 i = 0; i < width; ++i) total[i] = x[i] + alpha * skip[i];
  }
  commit(total, p.total, row, width);
  return p.total.data ? read(spare, p.total, row, width) : total;
}

template <class T>
void forward(const NormParams& p, i64 first, i64 last) {
  const i64 width = p.width;
  const SpareRows<T> spare(6, width);
  const T* gamma = read_or(T(1), spare[0], p.gamma, width);
  const T* beta = read_or(T(0), spare[1], p.beta, width);
  const T* bias = p.bias.data ? read(spare[2], p.bias, 0, width) : nullptr;
  const T epsilon = real_of(p.epsilon), share = T(1) / width;
  for (i64 row = first; row < last; ++row) {
    const T* x = read(spare[3], p.x, row, width);
    if (bias || p.skip.data || p.dropout.enabled) x = prologue(p, row, x, bias, spare[4], spare[5]);
    T mean = 0;
    if (p.mean) {
      // Measured from the first element, so that an offset costs the sum no accuracy.
      const T origin = x[0];
      mean = origin + share * sum_over<T>(width, [&](auto at) { return at(x) - origin; });
      static_cast<T*>(p.mean)[row] = mean;
    }
    const T squares = sum_over<T>(width, [&](auto at) { return (at(x) - mean) * (at(x) - mean); });
    const T inv_std = static_cast<T*>(p.inv_std)[row] = 1 / sqrt(squares * share + epsilon);
    T* y = destination(spare[5], p.y, row);
#pragma omp simd
    for (i64 i = 0; i < width; ++i) y[i] = (x[i] - mean) * inv_std * gamma[i] + beta[i];
    commit(y, p.y, row, width);
  }
}

template <class T>
T* partial_sums(const NormSumsParams& sums, int which, i64 piece) {
  return static_cast<T*>(sums.partials) + (which * sums.pieces + piece) * sums.width;
}

// Takes the gradient of a row of `total` back to skip, x and bias.
template <class T>
void prologue_backward(const NormGradParams& p, i64 row, T* d, T* d_bias, T* spare) {
  const i64 width = p.width;
  if (p.d_total.data) {
    const T* d_total = read(spare, p.d_total, row, width);
#pragma omp simd
    for (i64 i = 0; i < width; ++i) d[i] += d_total[i];
  }
  if (p.d_skip.data) {
    T *d_skip = destination(spare, p.d_skip, row), alpha = real_of(p.alpha);
#pragma omp simd
    for (i64 i = 0; i < width; ++i) d_skip[i] = alpha * d[i];
    commit(d_skip, p.d_skip, row, width);
  }
  if (p.dropout.enabled) drop(d, p.dropout, row * width, width);
  if (p.sums.results[2].data) {
#pragma omp simd
    for (i64 i = 0; i < width; ++i) d_bias[i] += d[i];
  }
}

template <class T>
void backward(const NormGradParams& p, i64 piece) {
  const i64 width = p.width, pieces = p.sums.pieces;
  const SpareRows<T> spare(4, width);
  const T *gamma = read_or(T(1), spare[0], p.gamma, width), share = T(1) / width;
  T* d_gamma = partial_sums<T>(p.sums, 0, piece);
  T* d_beta = partial_sums<T>(p.sums, 1, piece);
  T* d_bias = partial_sums<T>(p.sums, 2, piece);
  for (T* sums : {d_gamma, d_beta, d_bias}) std::fill_n(sums, width, T(0));
  for (i64 row = p.rows * piece / pieces; row < p.rows * (piece + 1) / pieces; ++row) {
    const T *dy = read(spare[1], p.dy, row, width), *x = read(spare[2], p.total, row, width);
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
    prologue_backward(p, row, dx, d_bias, spare[1]);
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
