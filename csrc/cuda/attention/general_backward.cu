// The backward pass for any GPU: see score_gradients.cuh for the maths.
#include "cuda/attention/general.cuh"
#include "cuda/attention/leaks.cuh"

// The additions meet only where dbias is broadcast; a deterministic plan gives it every axis.
template <class C, int N>
MF_INLINE void add_bias_gradient(const AttentionTensor& dbias, const C (&ds)[N], C gain,
                                 const Sequence& s, Corner at) {
  C* data = static_cast<C*>(dbias.data) + offset_of(dbias, s.batch, 0, at.head);
  MF_UNROLL
  for (int i = 0; i < N; ++i) {
    const int query = query_of<false>(at, i), key = key_of<false>(at, i);
    C* element = data + query * dbias.row_stride + key * dbias.column_stride;
    if (query < s.queries && key < s.keys) atomicAdd(element, ds[i] * gain);
  }
}

template <class Config, class Bias, bool DROPOUT, bool BIAS_GRADIENT>
__global__ void __launch_bounds__(Config::kThreads)
    attention_query_gradient(MF_PARAMS(FlashGradParams) params) {
  using T = typename Config::T;
  using C = Compute<T>;
  constexpr int kStep = Config::kStep;
  const AttentionGradParams& g = params.gradients;
  const AttentionParams& p = g.forward;
  const Assignment<Config> my(max(p.queries, 1ll), p.heads, true);
  const Sequence s = Sequence::of(p, my.batch);
  if (my.row >= s.queries) return;
  const Numbers<C, DROPOUT> numbers(p);
  const int key_head = my.head / group_size(p), query = my.row + my.warp_row;
  const auto q = Config::resident(0), dout = Config::resident(1);
  load_tile<Config::kThreads>(q, s.by_query<T>(p.q, my.head, p.head_size).from(my.row));
  load_tile<Config::kThreads>(dout, s.by_query<T>(g.dout, my.head, p.value_size).from(my.row));
  RowStatistics<T, Bias> statistics;
  statistics.template compute<Config::kColumns>(params, s, my.head, query);

  C dq[Config::kPart / 2] = {};
  const int steps = steps_over(s.keys_seen(my.row, Config::kRows), kStep);
  const auto load = [&](int step, int stage) { load_keys<Config>(p, s, key_head, step, stage); };
  Config::stream(0, steps, load, [&](int step, int stage) {
    const Corner at = {my.head, query, step * kStep};
    if (at.key >= s.keys_seen(query, 16)) return;
    const auto k = Config::streamed(stage, 0), v = Config::streamed(stage, 1);
    C probabilities[kStep / 2], ds[kStep / 2];
    multiply_rows(probabilities, q, my.warp_row, k);
    recompute_probabilities<T, Bias>(probabilities, statistics, p, numbers.scale, s, at);
    multiply_rows(ds, dout, my.warp_row, v);
    const DropoutMask<DROPOUT, false, kStep / 2> kept(p, numbers, s.batch, at);
    score_gradients<Bias>(ds, probabilities, statistics, kept);
    if (BIAS_GRADIENT && my.column == 0) add_bias_gradient(g.dbias, ds, numbers.gain, s, at);
    accumulate(dq, ds, k, my.column);
  });

  if (may_have_leaked(dq, statistics.deltas)) {
    redo_query_gradient(dq, statistics, g, numbers, s, {my.head, query, 0}, my.column);
  }
  const C factor = numbers.scale * numbers.gain;
  const Matrix<T> to = s.by_query<T>(g.dq, my.head, p.head_size).from(query, my.column);
  store_fragment(to, dq, {factor, factor}, q, my.warp_row);
}

template <class Config, class Bias, bool DROPOUT>
__global__ void __launch_bounds__(Config::kThreads)
    attention_key_gradients(MF_PARAMS(FlashGradParams) params) {
  using T = typename Config::T;
  using C = Compute<T>;
  constexpr int kStep = Config::kStep, kThreads = Config::kThreads;
  const AttentionGradParams& g = params.gradients;
  const AttentionParams& p = g.forward;
  const Assignment<Config> my(max(p.keys, 1ll), p.key_heads, false);
  const Sequence s = Sequence::of(p, my.batch);
  if (my.row >= s.keys) return;
  const Numbers<C, DROPOUT> numbers(p);
  const int key = my.row + my.warp_row, group = group_size(p);
  const auto k = Config::resident(0), v = Config::resident(1);
  load_tile<kThreads>(k, s.by_key<T>(p.k, my.head, p.head_size).from(my.row));
  load_tile<kThreads>(v, s.by_key<T>(p.v, my.head, p.value_size).from(my.row));

  C dk[Config::kPart / 2] = {}, dv[Config::kPart / 2] = {};
  const int first = s.first_to_see(my.row) / kStep, end = steps_over(s.queries, kStep);
  MF_NO_UNROLL
  for (int head = my.head * group; head < (my.head + 1) * group; ++head) {
    const auto load = [&](int step, int stage) {
      const Matrix<T> q = s.by_query<T>(p.q, head, p.head_size);
      const Matrix<T> dout = s.by_query<T>(g.dout, head, p.value_size);
      load_tile<kThreads>(Config::streamed(stage, 0), q.from(step * kStep));
      load_tile<kThreads>(Config::streamed(stage, 1), dout.from(step * kStep));
      if (const int i = threadIdx.x * kChunk<C>; i < kStep) {
        const i64 at = statistics_offset(params, s.batch, head, step * kStep + i);
        copy_chunk(Config::statistics(stage, 0) + i, static_cast<C*>(params.shifts) + at);
        copy_chunk(Config::statistics(stage, 1) + i, static_cast<C*>(params.deltas) + at);
        if constexpr (!is_same<Bias, void>) {
          copy_chunk(Config::statistics(stage, 2) + i, static_cast<C*>(params.factors) + at);
        }
      }
    };
    Config::stream(first, end, load, [&](int step, int stage) {
      const Corner at = {head, step * kStep, key};
      if (at.query + kStep <= s.first_to_see(key)) return;
      const auto q = Config::streamed(stage, 0), dout = Config::streamed(stage, 1);
      const ColumnStatistics<C> statistics = {
          Config::statistics(stage, 0), Config::statistics(stage, 1), Config::statistics(stage, 2)};
      C probabilities[kStep / 2], ds[kStep / 2];
      multiply_rows(probabilities, k, my.warp_row, q);
      recompute_probabilities<T, Bias>(probabilities, statistics, p, numbers.scale, s, at);
      multiply_rows(ds, v, my.warp_row, dout);
      const DropoutMask<DROPOUT, true, kStep / 2> kept(p, numbers, s.batch, at);
      score_gradients<Bias>(ds, probabilities, statistics, kept);
      kept.apply(probabilities);
      accumulate(dv, probabilities, dout, my.column);
      accumulate(dk, ds, q, my.column);
    });
  }

  clear_unseen(dk, dv, s, key);
  const C gain = numbers.gain, factor = numbers.scale * gain;
  const Matrix<T> dk_rows = s.by_key<T>(g.dk, my.head, p.head_size).from(key, my.column);
  const Matrix<T> dv_rows = s.by_key<T>(g.dv, my.head, p.value_size).from(key, my.column);
  store_fragment(dk_rows, dk, {factor, factor}, k, my.warp_row);
  store_fragment(dv_rows, dv, {gain, gain}, v, my.warp_row);
}
