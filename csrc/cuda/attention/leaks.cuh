// Keeps hidden keys and values out of the results, even if they are NaN or infinite.
//
// A tensor core multiplies a hidden row by zero, and 0 * NaN is NaN. Testing every tile for that
// would slow every call. So a warp looks at its finished sums, and if a NaN may have come from a
// hidden row it works them out again: straight from global memory, 16 keys at a time, by plain
// multiply-adds that skip what is hidden.
#pragma once
#include "cuda/attention/score_gradients.cuh"

constexpr int kSquare = 8;  // a thread's elements of a 16 x 16 fragment

// Whether some row's sums are not finite, although its statistic is. Where that is NaN too, as in a
// run that has diverged, the row has earned its NaN.
template <class C, int N>
MF_INLINE bool may_have_leaked(const C (&sums)[N], const C (&statistic)[2]) {
  C of_row[2] = {};
  MF_FOR_EACH(i, N) of_row[half_of(i)] += sums[i];
  const auto is_suspect = [&](int half) {
    return isfinite(statistic[half]) && !isfinite(of_row[half]);
  };
  return __builtin_expect(__any_sync(kAllLanes, is_suspect(0) || is_suspect(1)), false);
}

// c = (16 rows of a) @ (16 rows of b).T, with the last row standing in for any beyond it.
template <class T>
MF_INLINE void multiply_plainly(Compute<T> (&c)[kSquare], Matrix<T> a, Matrix<T> b) {
  MF_FOR_EACH(i, kSquare) c[i] = 0;
  MF_NO_UNROLL
  for (int column = 0; column < a.columns; ++column) {
    MF_FOR_EACH(i, kSquare) {
      const T left = *a.at(min(lane_row() + 8 * half_of(i), a.rows - 1), column);
      const T right = *b.at(min(lane_column() + column_of(i), b.rows - 1), column);
      c[i] += convert<Compute<T>>(left) * convert<Compute<T>>(right);
    }
  }
}

// One of a fragment's columns, for a thread's two rows.
template <class C>
MF_INLINE Pack<C, 2> column_at(const C (&x)[kSquare], int column) {
  Pack<C, 2> own = {};
  MF_FOR_EACH(i, kSquare) if (column_of(i) == (column & 9)) own.at[half_of(i)] = x[i];
  MF_FOR_EACH(half, 2) own.at[half] = __shfl_sync(kAllLanes, own.at[half], column % 8 / 2, 4);
  return own;
}

// sums += weights @ (16 rows of b), over the keys that each query sees.
template <class Bias, class T, class C, int N>
MF_INLINE void accumulate_visible(C (&sums)[N], const C (&weights)[kSquare], Matrix<T> b,
                                  const AttentionParams& p, const Sequence& s, Corner at) {
  C mask[kSquare] = {};
  if constexpr (!is_same<Bias, void>) add_bias<Bias, false>(mask, p.bias, s, at);
  hide<false>(mask, s, at, -math::infinity<C>());
  MF_NO_UNROLL
  for (int key = 0; key < min(16, b.rows); ++key) {
    const Pack<C, 2> weight = column_at(weights, key), added = column_at(mask, key);
    const T* element = b.at(key, lane_column());
    MF_FOR_EACH(i, N) {
      if (half_of(i)) continue;  // sums[i] and sums[i + 2] lie in one column
      const C value = lane_column() + column_of(i) < b.columns ? convert<C>(*element) : 0;
      element += (i % 2 ? 7 : 1) * b.column_stride;
      MF_FOR_EACH(half, 2) {
        if (added.at[half] != -math::infinity<C>()) sums[i + 2 * half] += weight.at[half] * value;
      }
    }
  }
}

// The forward pass again, for a warp's queries, the keys [at.key, end) and the columns from
// `column`.
template <class T, class Bias, class C, int N, bool DROPOUT>
MF_INLINE void redo_output(C (&out)[N], C (&factor)[2], const AttentionParams& p,
                           const Numbers<C, DROPOUT>& numbers, const Sequence& s, Corner at,
                           int end, int column) {
  const int key_head = at.head / group_size(p);
  OnlineSoftmax<T, Bias> softmax;
  MF_FOR_EACH(i, N) out[i] = 0;
  MF_NO_UNROLL
  for (; at.key < min(end, s.keys_seen(at.query, 16)); at.key += 16) {
    C scores[kSquare];
    multiply_plainly(scores, s.by_query<T>(p.q, at.head, p.head_size).from(at.query),
                     s.by_key<T>(p.k, key_head, p.head_size).from(at.key));
    softmax.absorb(scores, p, numbers.scale, s, at);
    DropoutMask<DROPOUT, false, kSquare>(p, numbers, s.batch, at).apply(scores);
    softmax.correct(out);
    const Matrix<T> v = s.by_key<T>(p.v, key_head, p.value_size).from(at.key, column);
    accumulate_visible<Bias>(out, scores, v, p, s, at);
  }
  softmax.finish(factor, numbers.gain);
}

template <class T, class Bias, class C, int N, bool DROPOUT>
MF_INLINE void redo_query_gradient(C (&dq)[N], const RowStatistics<T, Bias>& statistics,
                                   const AttentionGradParams& g, const Numbers<C, DROPOUT>& numbers,
                                   const Sequence& s, Corner at, int column) {
  const AttentionParams& p = g.forward;
  const int key_head = at.head / group_size(p);
  MF_FOR_EACH(i, N) dq[i] = 0;
  MF_NO_UNROLL
  for (; at.key < s.keys_seen(at.query, 16); at.key += 16) {
    const Matrix<T> k = s.by_key<T>(p.k, key_head, p.head_size).from(at.key);
    C probabilities[kSquare], ds[kSquare];
    multiply_plainly(probabilities, s.by_query<T>(p.q, at.head, p.head_size).from(at.query), k);
    recompute_probabilities<T, Bias>(probabilities, statistics, p, numbers.scale, s, at);
    multiply_plainly(ds, s.by_query<T>(g.dout, at.head, p.value_size).from(at.query),
                     s.by_key<T>(p.v, key_head, p.value_size).from(at.key));
    const DropoutMask<DROPOUT, false, kSquare> kept(p, numbers, s.batch, at);
    score_gradients<Bias>(ds, probabilities, statistics, kept);
    accumulate_visible<Bias>(dq, ds, k.from(0, column), p, s, at);
  }
}

// Keys that the causal mask hides from every query have no gradient, whatever they hold.
template <class C, int N>
MF_INLINE void clear_unseen(C (&dk)[N], C (&dv)[N], const Sequence& s, int key) {
  const int seen = s.keys_seen(0, s.queries);
  if (key + 16 <= seen) return;
  MF_FOR_EACH(i, N) if (key + lane_row() + 8 * half_of(i) >= seen) dk[i] = dv[i] = 0;
}
