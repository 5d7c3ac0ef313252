// Attention's backward pass on a fragment of scores. With P the probabilities and dP = dout @ v.T,
//   dS = P * (dP - delta), where delta is each query's dout . out,
//   dq = scale * dS @ k,   dk = scale * dS.T @ q,   dv = P.T @ dout.
//
// P is recomputed as exp(score - shift), where the shift is the saved log-sum-exp. A query's shift
// and delta are called its statistics.
//
// A first kernel owns queries and sums dq, and a second owns keys and sums dk and dv. Both compute
// dS. That costs two more products than sharing it would, but needs no atomics and no float32 copy
// of dq.
#pragma once
#include "cuda/attention/scores.cuh"

struct FlashGradParams {
  AttentionGradParams gradients;
  // The statistics that the first kernel leaves for the second. Each is [batch, head,
  // padded_queries], in the compute type.
  void* shifts;
  void* deltas;
  void* factors;  // null without a bias
  i64 padded_queries;
  i64 spread;  // on Hopper, each key head's dk and dv are written as so many partial sums
};

MF_INLINE i64 statistics_offset(const FlashGradParams& p, int batch, int head, int query) {
  return (batch * p.gradients.forward.heads + head) * p.padded_queries + query;
}

// The statistics of a thread's two queries, where a fragment's rows are queries.
template <class Scoring>
struct RowStatistics {
  using T = typename Scoring::T;
  using C = Compute<T>;
  C shifts[2];  // the log-sum-exp as an exponent; infinite if the query sees no key
  C deltas[2] = {};
  C factors[2] = {1, 1};  // corrects the rounding error of a shift that a bias has made huge

  // Computes the statistics of a warp's 16 queries, and stores a copy for the second kernel.
  template <int COLUMNS>
  MF_INLINE void compute(const FlashGradParams& params, const Scoring& scoring, const Sequence& s,
                         int head, int query) {
    const AttentionGradParams& g = params.gradients;
    const AttentionParams& p = g.forward;
    const Matrix<C> lse = s.by_query<C>(p.lse, head, 1).from(query);
    MF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row() + 8 * half;
      shifts[half] = row < lse.rows ? *lse.at(row, 0) : -math::infinity<C>();
      if (Scoring::kBiased && shifts[half] != -math::infinity<C>()) {
        factors[half] = Scoring::divide(1, *lse.at(row, 1));
      }
    }
    add_products<COLUMNS>(s.by_query<T>(p.out, head, p.value_size).from(query),
                          s.by_query<T>(g.dout, head, p.value_size).from(query));
    MF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = query + lane_row() + 8 * half;
      const C product = warp_reduce<4>(deltas[half], Sum());
      const bool blind = shifts[half] == -math::infinity<C>();
      if (blind) shifts[half] = math::infinity<C>();
      // `out` includes dropout's gain of 1 / (1 - p) but dP does not, so delta must lose it too.
      deltas[half] = blind ? 0 : product * C(1 - real_of(p.dropout_p));
      if (lane_column() != 0) continue;
      const i64 at = statistics_offset(params, s.batch, head, row);
      static_cast<C*>(params.shifts)[at] = shifts[half];
      static_cast<C*>(params.deltas)[at] = deltas[half];
      if (Scoring::kBiased) static_cast<C*>(params.factors)[at] = factors[half];
      if (g.dsinks.data && row < s.queries) {
        const C weight = Scoring::exp(scoring.sink(s, head, row) - shifts[half]) * factors[half];
        *s.by_query<C>(g.dsinks, head, 1).at(row, 0) = -weight * product;
      }
    }
  }

  template <int COLUMNS>
  MF_INLINE void add_products(Matrix<T> out, Matrix<T> dout) {
    if (sizeof(T) == 2 && out.moves_in_chunks() && dout.moves_in_chunks()) {
      // Start every load before using the first, so that their latencies overlap.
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

  MF_INLINE C shift(int i) const { return shifts[half_of(i)]; }
  MF_INLINE C delta(int i) const { return deltas[half_of(i)]; }
  MF_INLINE C factor(int i) const { return factors[half_of(i)]; }
};

// The same statistics read from memory, in the second kernel, whose fragments' columns are queries.
template <class C>
struct ColumnStatistics {
  const C* shifts;
  const C* deltas;
  const C* factors;

  MF_INLINE C shift(int i) const { return of_column(shifts, i); }
  MF_INLINE C delta(int i) const { return of_column(deltas, i); }
  MF_INLINE C factor(int i) const { return of_column(factors, i); }

  static MF_INLINE C of_column(const C* values, int i) {
    return load_pack<C, 2>(values, lane_column() + column_of(i & ~1)).at[i % 2];
  }
};

// Turns one fragment of the products q @ k.T and dout @ v.T into dS. The kernels apply the scale
// and dropout's gain later, to their finished sums.
template <class Scoring, bool TRANSPOSED, int N>
struct FragmentGradient {
  using C = typename Scoring::C;
  const Scoring& scoring;
  const typename Scoring::template Mask<TRANSPOSED, N> mask;
  const typename Scoring::template Kept<TRANSPOSED, N> kept;
  C slopes[N];  // the derivatives of the cap

  MF_INLINE FragmentGradient(const Scoring& scoring, const Sequence& s, Corner at, u32 kind)
      : scoring(scoring),
        mask(scoring.p, s, at, kind),
        kept(scoring.p, scoring.dropout, s.batch, at) {}

  // Turns q @ k.T into P.
  template <class Statistics>
  MF_INLINE void recompute_probabilities(C (&x)[N], const Statistics& statistics) {
    C factor = scoring.apply_cap(x);
    if constexpr (Scoring::kCapped) MF_FOR_EACH(i, N) slopes[i] = 1 - x[i] * x[i];
    factor = scoring.apply_bias(x, factor, mask);
    MF_FOR_EACH(i, N) x[i] = Scoring::exp(x[i] * factor - statistics.shift(i));
    if (Scoring::kBiased && mask.has(kSomeAdded)) MF_FOR_EACH(i, N) x[i] *= statistics.factor(i);
    mask.hide(x, C(0));
  }

  // Turns dP into dS. Before the cap's derivative is applied, the value is the bias's gradient,
  // which is added to `dbias` if that is given.
  template <class Statistics>
  MF_INLINE void score_gradients(C (&dp)[N], const C (&probabilities)[N],
                                 const Statistics& statistics,
                                 const AttentionTensor* dbias = nullptr) const {
    MF_FOR_EACH(i, N) dp[i] = probabilities[i] * (kept.apply(dp[i], i) - statistics.delta(i));
    if (dbias) mask.hide(dp, C(0)), add_bias_gradient(*dbias, dp);
    if constexpr (Scoring::kCapped) MF_FOR_EACH(i, N) dp[i] *= slopes[i];
    if constexpr (Scoring::kMasked) mask.hide(dp, C(0));  // a hidden key or value may be NaN
  }

  // Two atomic additions hit the same element only if dbias is broadcast. A deterministic plan
  // therefore passes a dbias of full size, and sums it afterwards.
  MF_INLINE void add_bias_gradient(const AttentionTensor& dbias, const C (&ds)[N]) const {
    const Sequence& s = mask.s;
    C* data = static_cast<C*>(dbias.data) + offset_of(dbias, s.batch, 0, mask.at.head);
    MF_FOR_EACH(i, N) {
      const int query = query_of<TRANSPOSED>(mask.at, i), key = key_of<TRANSPOSED>(mask.at, i);
      C* element = data + query * dbias.row_stride + key * dbias.column_stride;
      if (query < s.queries && key < s.keys) atomicAdd(element, ds[i] * scoring.gain);
    }
  }
};
