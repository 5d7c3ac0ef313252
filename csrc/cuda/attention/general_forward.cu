// The forward pass for any GPU. With few queries, as in decoding, several blocks may split the keys
// between them; each then writes a result of its own, and merge_splits weighs them together.
#include "cuda/attention/general.cuh"
#include "cuda/attention/leaks.cuh"

struct FlashParams {
  AttentionParams attention;
  // With splits: contiguous [split, batch, row, head, column] and [split, batch, row, head, part].
  AttentionTensor split_out;
  AttentionTensor split_lse;
  i64 splits;
  i64 results;  // batch * row * head
};

template <class Config, class Scoring, bool SPLIT>
__global__ void __launch_bounds__(Config::kThreads)
    attention_forward(MF_PARAMS(FlashParams) params) {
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

// A block for each query of each head, and a thread for each column.
template <class Scoring>
__global__ void merge_splits(MF_PARAMS(FlashParams) params) {
  using T = typename Scoring::T;
  using C = Compute<T>;
  const AttentionParams& p = params.attention;
  constexpr bool in_parts = Scoring::kBiased;
  const C* lse = static_cast<const C*>(params.split_lse.data) + (blockIdx.x << in_parts);
  const i64 lse_stride = params.results << in_parts;
  const C* parts = static_cast<const C*>(params.split_out.data) + blockIdx.x * p.value_size;
  const int splits = params.splits, column = min(threadIdx.x, u32(p.value_size) - 1);

  C top = -math::infinity<C>(), total = 0, sum = 0;
  for (int i = lane(); i < splits; i += kWarp) top = math::maximum(top, lse[i * lse_stride]);
  top = warp_reduce(top, Max());
  _Pragma("unroll 8") for (int i = 0; i < splits; ++i) {
    const C own = lse[i * lse_stride], part = parts[i * params.results * p.value_size + column];
    const bool blind = own == -math::infinity<C>();  // then its part may not have been written
    const C own_total = in_parts ? lse[i * lse_stride + 1] : 1;
    const C weight = blind ? 0 : Scoring::exp(own - top) * own_total;
    total += weight;
    sum += blind ? 0 : weight * part;
  }

  const u32 heads = p.heads, rows = p.query_rows;
  const u32 head = blockIdx.x % heads, row = blockIdx.x / heads % rows;
  const u32 batch = blockIdx.x / heads / rows;
  T* out = static_cast<T*>(p.out.data) + offset_of(p.out, batch, row, head);
  if (threadIdx.x < p.value_size) out[column] = convert<T>(total == 0 ? 0 : sum / total);
  C* merged = static_cast<C*>(p.lse.data) + offset_of(p.lse, batch, row, head);
  if (threadIdx.x == 0) OnlineSoftmax<Scoring>::write_lse(merged, top, total);
}
