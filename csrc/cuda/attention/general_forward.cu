// Attention's forward pass for any GPU, in the manner of FlashAttention (Dao et al., 2022). This is
// the attention kernel to read first. cuda/tiles.cuh explains tiles and fragments.
//
// A block loads a tile of queries, and walks through the keys in steps. In each step a warp
// multiplies its 16 queries by the keys, folds the scores into a running softmax, rescales its
// output so far, and adds the probabilities times the values. With SPLIT, several blocks share the
// keys of the same queries (see splits.cuh).
#include "cuda/attention/general.cuh"
#include "cuda/attention/leaks.cuh"
#include "cuda/attention/splits.cuh"

template <class Config, class Scoring, bool SPLIT>
__global__ void __launch_bounds__(Config::kThreads)
    attention_forward(MF_PARAMS(FlashParams) params) {
  enter_kernel();
  using T = typename Config::T;
  using C = Compute<T>;
  using Walk = typename Config::template Walk<Scoring::kMasked, false>;
  constexpr int kStep = Config::kStep;
  const AttentionParams& p = params.attention;
  const Assignment<Config> my(max(p.queries, 1ll), p.heads, true);
  const Sequence s(sequence_of(p, my.batch), my.batch);
  if (my.row >= s.queries) return;
  const Scoring scoring(p);
  const int key_head = my.head / group_size(p), query = my.row + my.warp_row;
  const auto q = Config::resident(0);
  load_tile<Config::kThreads>(q, s.by_query<T>(p.q, my.head, p.head_size).from(my.row));

  Span steps = Walk::steps_of(s, my.row);
  if constexpr (SPLIT) {
    const int share = steps_over(steps.end - steps.first, gridDim.y);
    steps.first += blockIdx.y * share, steps.end = min(steps.end, steps.first + share);
  }
  const bool with_sinks = blockIdx.y == 0;
  OnlineSoftmax<Scoring> softmax = {scoring};
  if (with_sinks) softmax.begin_with_sinks(s, my.head, query);
  C out[Config::kPart / 2] = {};
  const auto load = [&](int key, int stage) { load_keys<Config>(p, s, key_head, key, stage); };
  const auto use = [&](int key, u32 kind, int stage) {
    const Corner at = {my.head, query, key};
    const typename Scoring::template Mask<false, kStep / 2> mask(p, s, at, kind);
    C scores[kStep / 2];
    multiply_rows(scores, q, my.warp_row, Config::streamed(stage, 0));
    softmax.absorb(scores, mask);
    typename Scoring::template Kept<false, kStep / 2>(p, scoring.dropout, s.batch, at)
        .apply(scores);
    softmax.correct(out);
    accumulate(out, scores, Config::streamed(stage, 1), my.column);
  };
  Config::stream(Walk(p, s, my.head, my.row, query, steps), load, use);

  C factor[2];
  softmax.finish(factor);
  Matrix<C> lse = s.by_query<C>(SPLIT ? params.split_lse : p.lse, my.head, 1).from(query);
  if constexpr (SPLIT) lse.data += blockIdx.y * params.results << Scoring::kBiased;
  if (my.column == 0) softmax.write_lse(lse);
  if (may_have_leaked(out, softmax.total)) {
    const Span keys = {steps.first * kStep, steps.end * kStep};
    redo_output(out, factor, scoring, s, my.head, query, keys, with_sinks, my.column);
  }
  if constexpr (SPLIT) {
    Matrix<C> to = s.by_query<C>(params.split_out, my.head, p.value_size).from(query, my.column);
    to.data += blockIdx.y * params.results * p.value_size;
    store_fragment(to, out, factor, q, my.warp_row);
  } else {
    const Matrix<T> to = s.by_query<T>(p.out, my.head, p.value_size).from(query, my.column);
    store_fragment(to, out, factor, q, my.warp_row);
  }
}
