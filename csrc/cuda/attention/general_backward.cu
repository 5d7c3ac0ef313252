// Attention's backward pass for any GPU, in two kernels. score_gradients.cuh has the maths.
#include "cuda/attention/general.cuh"
#include "cuda/attention/leaks.cuh"

// Keeps queries resident and streams the keys past them, to sum dq. This kernel runs first.
template <class Config, class Scoring, bool BIAS_GRADIENT>
__global__ void __launch_bounds__(Config::kThreads)
    attention_query_gradient(MF_PARAMS(FlashGradParams) params) {
  enter_kernel();
  using T = typename Config::T;
  using C = Compute<T>;
  constexpr int kStep = Config::kStep;
  const AttentionGradParams& g = params.gradients;
  const AttentionParams& p = g.forward;
  const Assignment<Config> my(max(p.queries, 1ll), p.heads, true);
  const Sequence s(sequence_of(p, my.batch), my.batch);
  if (my.row >= s.queries) return;
  const Scoring scoring(p);
  const int key_head = my.head / group_size(p), query = my.row + my.warp_row;
  const auto q = Config::resident(0), dout = Config::resident(1);
  load_tile<Config::kThreads>(q, s.by_query<T>(p.q, my.head, p.head_size).from(my.row));
  load_tile<Config::kThreads>(dout, s.by_query<T>(g.dout, my.head, p.value_size).from(my.row));
  RowStatistics<Scoring> statistics;
  statistics.template compute<Config::kColumns>(params, scoring, s, my.head, query);

  C dq[Config::kPart / 2] = {};
  const auto load = [&](int key, int stage) { load_keys<Config>(p, s, key_head, key, stage); };
  const auto use = [&](int key, u32 kind, int stage) {
    FragmentGradient<Scoring, false, kStep / 2> gradient(scoring, s, {my.head, query, key}, kind);
    const auto k = Config::streamed(stage, 0), v = Config::streamed(stage, 1);
    C probabilities[kStep / 2], ds[kStep / 2];
    multiply_rows(probabilities, q, my.warp_row, k);
    gradient.recompute_probabilities(probabilities, statistics);
    multiply_rows(ds, dout, my.warp_row, v);
    const bool adds_to_bias = BIAS_GRADIENT && my.column == 0;
    gradient.score_gradients(ds, probabilities, statistics, adds_to_bias ? &g.dbias : nullptr);
    accumulate(dq, ds, k, my.column);
  };
  using Walk = typename Config::template Walk<Scoring::kMasked, false>;
  Config::stream(Walk(p, s, my.head, my.row, query), load, use);

  if (may_have_leaked(dq, statistics.deltas)) {
    redo_query_gradient(dq, statistics, g, scoring, s, my.head, query, my.column);
  }
  const C factor = scoring.scale * scoring.gain;
  const Matrix<T> to = s.by_query<T>(g.dq, my.head, p.head_size).from(query, my.column);
  store_fragment(to, dq, {factor, factor}, q, my.warp_row);
}

// Keeps keys resident and streams the queries of all their query heads past them, to sum dk and dv.
template <class Config, class Scoring>
__global__ void __launch_bounds__(Config::kThreads)
    attention_key_gradients(MF_PARAMS(FlashGradParams) params) {
  enter_kernel();
  using T = typename Config::T;
  using C = Compute<T>;
  constexpr int kStep = Config::kStep, kThreads = Config::kThreads;
  const AttentionGradParams& g = params.gradients;
  const AttentionParams& p = g.forward;
  const Assignment<Config> my(max(p.keys, 1ll), p.key_heads, false);
  const Sequence s(sequence_of(p, my.batch), my.batch);
  if (my.row >= s.keys) return;
  const Scoring scoring(p);
  const int key = my.row + my.warp_row, group = group_size(p);
  const auto k = Config::resident(0), v = Config::resident(1);
  load_tile<kThreads>(k, s.by_key<T>(p.k, my.head, p.head_size).from(my.row));
  load_tile<kThreads>(v, s.by_key<T>(p.v, my.head, p.value_size).from(my.row));

  C dk[Config::kPart / 2] = {}, dv[Config::kPart / 2] = {};
  MF_NO_UNROLL
  for (int head = my.head * group; head < (my.head + 1) * group; ++head) {
    const auto load = [&](int query, int stage) {
      const Matrix<T> q = s.by_query<T>(p.q, head, p.head_size);
      const Matrix<T> dout = s.by_query<T>(g.dout, head, p.value_size);
      load_tile<kThreads>(Config::streamed(stage, 0), q.from(query));
      load_tile<kThreads>(Config::streamed(stage, 1), dout.from(query));
      if (const int i = threadIdx.x * kChunk<C>; i < kStep) {
        const i64 at = statistics_offset(params, s.batch, head, query + i);
        copy_chunk(Config::statistics(stage, 0) + i, static_cast<C*>(params.shifts) + at);
        copy_chunk(Config::statistics(stage, 1) + i, static_cast<C*>(params.deltas) + at);
      }
    };
    const auto use = [&](int query, u32 kind, int stage) {
      FragmentGradient<Scoring, true, kStep / 2> gradient(scoring, s, {head, query, key}, kind);
      const auto q = Config::streamed(stage, 0), dout = Config::streamed(stage, 1);
      const ColumnStatistics<C> statistics = {
          Config::statistics(stage, 0), Config::statistics(stage, 1),
          static_cast<C*>(params.factors) + statistics_offset(params, s.batch, head, query)};
      C probabilities[kStep / 2], ds[kStep / 2];
      multiply_rows(probabilities, k, my.warp_row, q);
      gradient.recompute_probabilities(probabilities, statistics);
      multiply_rows(ds, v, my.warp_row, dout);
      gradient.score_gradients(ds, probabilities, statistics);
      gradient.kept.apply(probabilities);
      accumulate(dv, probabilities, dout, my.column);
      accumulate(dk, ds, q, my.column);
    };
    using Walk = typename Config::template Walk<Scoring::kMasked, true>;
    Config::stream(Walk(p, s, head, my.row, key), load, use);
  }

  clear_unseen(dk, dv, s, key);
  const C gain = scoring.gain, factor = scoring.scale * gain;
  const Matrix<T> dk_rows = s.by_key<T>(g.dk, my.head, p.head_size).from(key, my.column);
  const Matrix<T> dv_rows = s.by_key<T>(g.dv, my.head, p.value_size).from(key, my.column);
  store_fragment(dk_rows, dk, {factor, factor}, k, my.warp_row);
  store_fragment(dv_rows, dv, {gain, gain}, v, my.warp_row);
}
