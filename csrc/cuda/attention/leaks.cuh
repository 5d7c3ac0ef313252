// Keeps hidden keys and values out of the results, even if they are NaN or infinite.
//
// A tensor core multiplies a hidden row by zero, and 0 * NaN is NaN. Testing every tile for that
// would slow every call. So a warp checks only its finished sums. If a NaN may have leaked from a
// hidden row, the warp computes the sums again on a slow path: straight from global memory, 16 keys
// at a time, by plain multiply-adds that skip the hidden keys.
#pragma once
#include "cuda/attention/score_gradients.cuh"

constexpr int kSquare = 8;  // a thread's elements of a 16 x 16 fragment

// Whether some row's sums are not finite although its statistic (the softmax's total, or delta) is.
// If the statistic is NaN too, as in a run that has diverged, the row's NaN is a true result.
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

// Fetches one column of a fragment, in this thread's two rows, from the lane that holds it.
template <class C>
MF_INLINE Pack<C, 2> column_at(const C (&x)[kSquare], int column) {
  Pack<C, 2> own = {};
  MF_FOR_EACH(i, kSquare) if (column_of(i) == (column & 9)) own.at[half_of(i)] = x[i];
  MF_FOR_EACH(half, 2) own.at[half] = __shfl_sync(kAllLanes, own.at[half], column % 8 / 2, 4);
  return own;
}

// sums += weights @ (16 rows of b), over the keys that each query sees.
template <class T, class C, int N, class Mask>
MF_INLINE void accumulate_visible(C (&sums)[N], const C (&weights)[kSquare], Matrix<T> b,
                                  const Mask& mask) {
  C hidden[kSquare] = {};
  mask.hide(hidden, C(1));
  MF_NO_UNROLL
  for (int key = 0; key < min(16, b.rows); ++key) {
    const Pack<C, 2> weight = column_at(weights, key), is_hidden = column_at(hidden, key);
    const T* element = b.at(key, lane_column());
    MF_FOR_EACH(i, N) {
      if (half_of(i)) continue;  // sums[i] and sums[i + 2] lie in one column
      const C value = lane_column() + column_of(i) < b.columns ? convert<C>(*element) : 0;
      element += (i % 2 ? 7 : 1) * b.column_stride;
      MF_FOR_EACH(half, 2) {
        if (!is_hidden.at[half]) sums[i + 2 * half] += weight.at[half] * value;
      }
    }
  }
}

// Calls body(corner, kind) for each 16 keys in `keys` of which a warp's queries may see some.
template <class Scoring, class Body>
MF_INLINE void for_each_square(const AttentionParams& p, const Sequence& s, int head, int query,
                               Span keys, Body body) {
  const Span seen = s.band<false>().met_by(query, 16);
  MF_NO_UNROLL
  for (int key = max(keys.first, seen.first / 16 * 16); key < min(keys.end, seen.end); key += 16) {
    const u32 kind = Scoring::kMasked ? kind_at<false, 16>(p.mask, s.batch, head, query, key) : 0;
    if (!Scoring::kMasked || kind & kSomeSeen) body(Corner{head, query, key}, kind);
  }
}

// Repeats the forward pass on the slow path, for a warp's queries, the given keys, and the output's
// columns from `column` on.
template <class Scoring, class C, int N>
MF_INLINE void redo_output(C (&out)[N], C (&factor)[2], const Scoring& scoring, const Sequence& s,
                           int head, int query, Span keys, bool with_sinks, int column) {
  using T = typename Scoring::T;
  const AttentionParams& p = scoring.p;
  const int key_head = head / group_size(p);
  OnlineSoftmax<Scoring> softmax = {scoring};
  if (with_sinks) softmax.begin_with_sinks(s, head, query);
  MF_FOR_EACH(i, N) out[i] = 0;
  for_each_square<Scoring>(p, s, head, query, keys, [&](Corner at, u32 kind) {
    const typename Scoring::template Mask<false, kSquare> mask(p, s, at, kind);
    C scores[kSquare];
    multiply_plainly(scores, s.by_query<T>(p.q, head, p.head_size).from(query),
                     s.by_key<T>(p.k, key_head, p.head_size).from(at.key));
    softmax.absorb(scores, mask);
    typename Scoring::template Kept<false, kSquare>(p, scoring.dropout, s.batch, at).apply(scores);
    softmax.correct(out);
    const Matrix<T> v = s.by_key<T>(p.v, key_head, p.value_size).from(at.key, column);
    accumulate_visible(out, scores, v, mask);
  });
  softmax.finish(factor);
}

template <class Scoring, class C, int N>
MF_INLINE void redo_query_gradient(C (&dq)[N], const RowStatistics<Scoring>& statistics,
                                   const AttentionGradParams& g, const Scoring& scoring,
                                   const Sequence& s, int head, int query, int column) {
  using T = typename Scoring::T;
  const AttentionParams& p = g.forward;
  const int key_head = head / group_size(p);
  MF_FOR_EACH(i, N) dq[i] = 0;
  for_each_square<Scoring>(p, s, head, query, {0, s.keys}, [&](Corner at, u32 kind) {
    FragmentGradient<Scoring, false, kSquare> gradient(scoring, s, at, kind);
    const Matrix<T> k = s.by_key<T>(p.k, key_head, p.head_size).from(at.key);
    C probabilities[kSquare], ds[kSquare];
    multiply_plainly(probabilities, s.by_query<T>(p.q, head, p.head_size).from(query), k);
    gradient.recompute_probabilities(probabilities, statistics);
    multiply_plainly(ds, s.by_query<T>(g.dout, head, p.value_size).from(query),
                     s.by_key<T>(p.v, key_head, p.value_size).from(at.key));
    gradient.score_gradients(ds, probabilities, statistics);
    accumulate_visible(dq, ds, k.from(0, column), gradient.mask);
  });
}

// Zeroes the gradients of the keys that lie outside every query's band, even if they hold NaN.
template <class C, int N>
MF_INLINE void clear_unseen(C (&dk)[N], C (&dv)[N], const Sequence& s, int key) {
  const Span seen = s.band<false>().met_by(0, s.queries);
  if (seen.has(key) && seen.has(key + 15)) return;
  MF_FOR_EACH(i, N) if (!seen.has(key + lane_row() + 8 * half_of(i))) dk[i] = dv[i] = 0;
}
