// The backward pass on a fragment of scores. With P the probabilities and dP = dout @ v.T,
//   dS = P * (dP - delta), where delta is each query's dout . out,
//   dq = scale * dS @ k,   dk = scale * dS.T @ q,   dv = P.T @ dout.
// One kernel owns queries and sums dq; a second owns keys and sums dk and dv. Both work out dS,
// which costs two more products than sharing it would, but needs no atomics and no float32 copy of
// dq.
#pragma once
#include "cuda/attention/scores.cuh"

struct FlashGradParams {
  AttentionGradParams gradients;
  // What the first kernel leaves for the second: [batch, head, padded_queries], in the compute
  // type.
  void* shifts;
  void* deltas;
  void* factors;  // null without a bias
  i64 padded_queries;
};

MF_INLINE i64 statistics_offset(const FlashGradParams& p, int batch, int head, int query) {
  return (batch * p.gradients.forward.heads + head) * p.padded_queries + query;
}

// The statistics of a thread's two queries, where a fragment's rows are queries.
template <class T, class Bias>
struct RowStatistics {
  using C = Compute<T>;
  C shifts[2];  // the log-sum-exp as an exponent; infinite where all probabilities must be zero
  C deltas[2] = {};
  C factors[2];  // with a bias, a shift is the largest score alone, and this is 1 / total
  static constexpr bool kBiased = !is_same<Bias, void>;

  // Works them out for a warp's 16 queries, and leaves a copy for the second kernel.
  template <int COLUMNS>
  MF_INLINE void compute(const FlashGradParams& params, const Sequence& s, int head, int query) {
    const AttentionParams& p = params.gradients.forward;
    const Matrix<C> lse = s.by_query<C>(p.lse, head, 1 + kBiased).from(query);
    MF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row() + 8 * half;
      shifts[half] = row < lse.rows ? *lse.at(row, 0) : -math::infinity<C>();
      if (kBiased) factors[half] = shifts[half] == -math::infinity<C>() ? 0 : 1 / *lse.at(row, 1);
    }
    add_products<COLUMNS>(s.by_query<T>(p.out, head, p.value_size).from(query),
                          s.by_query<T>(params.gradients.dout, head, p.value_size).from(query));
    MF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const bool blind = shifts[half] == -math::infinity<C>();
      shifts[half] = blind ? math::infinity<C>() : shifts[half] * Exponential<T, Bias>::kUnit;
      // Dropout's gain is in `out`, but dP goes without it.
      deltas[half] = warp_reduce<4>(deltas[half], Sum()) * C(1 - real_of(p.dropout_p));
      if (blind) deltas[half] = 0;
      const i64 at = statistics_offset(params, s.batch, head, query + lane_row() + 8 * half);
      if (lane_column() == 0) {
        static_cast<C*>(params.shifts)[at] = shifts[half];
        static_cast<C*>(params.deltas)[at] = deltas[half];
        if (kBiased) static_cast<C*>(params.factors)[at] = factors[half];
      }
    }
  }

  template <int COLUMNS>
  MF_INLINE void add_products(Matrix<T> out, Matrix<T> dout) {
    if (sizeof(T) == 2 && out.moves_in_chunks() && dout.moves_in_chunks()) {
      // Every load is under way before the first is used.
      constexpr int kLoads = sizeof(T) == 2 ? COLUMNS / 16 : 1;
      uint4 a[kLoads] = {}, b[kLoads] = {};
      MF_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const int row = lane_row() + i % 2 * 8, column = i / 2 * 32 + 4 * lane_column();
        if (row < out.rows && column < out.columns) {
          a[i] = *(const uint4*)(out.data + row * out.row_stride + column);
          b[i] = *(const uint4*)(dout.data + row * dout.row_stride + column);
        }
      }
      MF_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const auto x = bit_cast<Pack<T, kChunk<T>>>(a[i]), y = bit_cast<Pack<T, kChunk<T>>>(b[i]);
        MF_UNROLL
        for (int j = 0; j < kChunk<T>; ++j)
          deltas[i % 2] += convert<C>(x.at[j]) * convert<C>(y.at[j]);
      }
      return;
    }
    MF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row() + 8 * half;
      MF_NO_UNROLL
      for (int column = lane() % 4; row < out.rows && column < out.columns; column += 4) {
        deltas[half] += convert<C>(*out.at(row, column)) * convert<C>(*dout.at(row, column));
      }
    }
  }

  static constexpr bool kTransposed = false;
  MF_INLINE C shift(int i) const { return shifts[half_of(i)]; }
  MF_INLINE C delta(int i) const { return deltas[half_of(i)]; }
  MF_INLINE C factor(int i) const { return factors[half_of(i)]; }
};

// The same from shared memory, where a fragment's columns are queries.
template <class C>
struct ColumnStatistics {
  const C* shifts;
  const C* deltas;
  const C* factors;

  static constexpr bool kTransposed = true;
  MF_INLINE C shift(int i) const { return of_column(shifts, i); }
  MF_INLINE C delta(int i) const { return of_column(deltas, i); }
  MF_INLINE C factor(int i) const { return of_column(factors, i); }

  static MF_INLINE C of_column(const C* values, int i) {
    return load_pack<C, 2>(values, lane_column() + column_of(i & ~1)).at[i % 2];
  }
};

// Turns q @ k.T into P.
template <class T, class Bias, class C, int N, class Statistics>
MF_INLINE void recompute_probabilities(C (&x)[N], const Statistics& statistics,
                                       const AttentionParams& p, C scale, const Sequence& s,
                                       Corner at) {
  using Exp = Exponential<T, Bias>;
  if constexpr (!Exp::kFolded) multiply(x, scale);
  if constexpr (!is_same<Bias, void>) add_bias<Bias, Statistics::kTransposed>(x, p.bias, s, at);
  const C factor = Exp::kFolded ? scale * Exp::kUnit : 1;
  MF_UNROLL
  for (int i = 0; i < N; ++i) x[i] = Exp::of(x[i] * factor - statistics.shift(i));
  if constexpr (!is_same<Bias, void>) MF_FOR_EACH(i, N) x[i] *= statistics.factor(i);
  hide<Statistics::kTransposed>(x, s, at, C(0));
}

// Turns dP into dS, short of dropout's gain.
template <class Bias, class C, int N, class Statistics, class Mask>
MF_INLINE void score_gradients(C (&dp)[N], const C (&probabilities)[N],
                               const Statistics& statistics, const Mask& kept) {
  MF_UNROLL
  for (int i = 0; i < N; ++i) {
    dp[i] = probabilities[i] * (kept.apply(dp[i], i) - statistics.delta(i));
    if (!is_same<Bias, void> && probabilities[i] == 0) dp[i] = 0;  // a hidden value may be NaN
  }
}
