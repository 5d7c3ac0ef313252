// Attention's backward pass on Hopper: the two kernels of general_backward.cu, on the pipeline of
// hopper.cuh. score_gradients.cuh has the maths.
#include "cuda/attention/hopper.cuh"
#include "cuda/attention/leaks.cuh"

struct QueryGradientMaps {
  TensorMap q_and_dout[2], k, v, out, dq;
};

struct KeyGradientMaps {
  TensorMap k_and_v[2], q, dout, dk_and_dv[2];
};

// Prefetches `out` and the log-sum-exp into the L2 cache, for RowStatistics.
template <class Pipe>
MF_INLINE void prefetch_statistics(const AttentionParams& p, const TensorMap& out,
                                   const Task& task) {
  MF_UNROLL
  for (int row = 0; row < Pipe::kRows; row += 32) {
    const int query = min(task.row + row, task.s.queries - 1);
    const float* lse = task.s.by_query<float>(p.lse, task.head, 1).at(query, 0);
    asm volatile("prefetch.global.L2 [%0];" ::"l"(lse));
  }
  MF_UNROLL
  for (int box = 0; box < Pipe::kRows / 64 * Pipe::Resident::kPanels; ++box) {
    const int row = box / Pipe::Resident::kPanels * 64, column = box % Pipe::Resident::kPanels * 64;
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&out),
                 "r"(column), "r"(task.row + row), "r"(task.head), "r"(task.s.batch));
  }
}

template <class Pipe, class Scoring, bool BIAS_GRADIENT>
__global__ void __launch_bounds__(Pipe::kThreads, 1)
    hopper_attention_query_gradient(MF_PARAMS(FlashGradParams) params,
                                    MF_PARAMS(QueryGradientMaps) maps, u32* counter) {
  enter_kernel();
  using T = typename Pipe::T;
  constexpr int kStep = Pipe::kStep;
  const AttentionGradParams& g = params.gradients;
  const AttentionParams& p = g.forward;
  Pipe pipe;
  const Scoring scoring(p);

  const auto produce = [&](const Task& task) {
    if (is_elected()) prefetch_statistics<Pipe>(p, maps.out, task);
    pipe.template fetch_keys<Scoring::kMasked>(p, maps.k, maps.v, task);
  };

  const auto consume = [&](const Task& task) {
    const Sequence& s = task.s;
    const int query = task.row + task.part + pipe.warp_row();
    RowStatistics<Scoring> statistics;
    statistics.template compute<Pipe::kColumns>(params, scoring, s, task.head, query);
    const auto q = Pipe::resident(task.slot, 0), dout = Pipe::resident(task.slot, 1);
    auto walk = Pipe::template walk_of<Scoring::kMasked, false>(p, task, task.head);
    float dq[Pipe::kColumns / 2] = {};

    MF_NO_UNROLL
    while (pipe.skip_to_own(walk)) {
      int previous = -1;  // the slot of the keys that the product into dq may still be reading
      MF_NO_UNROLL
      do {
        const Corner at = {task.head, query, walk.column()};
        float probabilities[kStep / 2], ds[kStep / 2];
        const int k = pipe.stream.acquire(), v = pipe.stream.acquire();
        start_multiply_rows(probabilities, q, task.part, Pipe::streamed(k));
        start_multiply_rows(ds, dout, task.part, Pipe::streamed(v));
        FragmentGradient<Scoring, false, kStep / 2> gradient(scoring, s, at, walk.kind);
        walk.advance();
        finish_product<1>(probabilities);
        pipe.release_sent();
        if (previous >= 0) pipe.stream.release(previous);
        gradient.recompute_probabilities(probabilities, statistics);
        pin(probabilities);
        finish_product<0>(ds);
        pipe.stream.release(v);
        gradient.score_gradients(ds, probabilities, statistics, BIAS_GRADIENT ? &g.dbias : nullptr);
        u32 rounded[kStep / 4];
        round_fragment<T>(rounded, ds);
        start_accumulate(dq, rounded, Pipe::streamed(k));
        previous = k;
      } while (walk.is_own());
      finish_product<0>(dq);
      pipe.stream.release(previous);
    }

    if (may_have_leaked(dq, statistics.deltas)) {
      redo_query_gradient(dq, statistics, g, scoring, s, task.head, query, 0);
    }
    pipe.meet_warpgroup();
    const float factor = scoring.scale * scoring.gain;
    pipe.stage(q, task, dq, {factor, factor});
    pipe.send(task, &maps.dq, 1);
  };

  pipe.template run<false>(p, maps.q_and_dout, counter, produce, consume);
}

template <class Pipe, class Scoring>
__global__ void __launch_bounds__(Pipe::kThreads, 1)
    hopper_attention_key_gradients(MF_PARAMS(FlashGradParams) params,
                                   MF_PARAMS(KeyGradientMaps) maps, u32* counter) {
  enter_kernel();
  using T = typename Pipe::T;
  constexpr int kStep = Pipe::kStep;
  const AttentionParams& p = params.gradients.forward;
  Pipe pipe;
  const Scoring scoring(p);
  pipe.spread = params.spread;
  const int group = u32(group_size(p)) / pipe.spread;

  const auto produce = [&](const Task& task) {
    const int batch = task.s.batch;
    MF_NO_UNROLL
    for (int head = task.head * group; head < (task.head + 1) * group; ++head) {
      auto walk = Pipe::template walk_of<Scoring::kMasked, true>(p, task, head);
      MF_NO_UNROLL
      for (; !walk.is_done(); walk.advance()) {
        const int query = walk.column();
        const i64 at = statistics_offset(params, batch, head, query);
        pipe.template fetch_streamed<true>(maps.q, batch, head, query, (float*)params.shifts + at);
        pipe.template fetch_streamed<true>(maps.dout, batch, head, query,
                                           (float*)params.deltas + at);
      }
    }
  };

  const auto consume = [&](const Task& task) {
    const Sequence& s = task.s;
    const int key = task.row + task.part + pipe.warp_row();
    const auto k = Pipe::resident(task.slot, 0), v = Pipe::resident(task.slot, 1);
    float dk[Pipe::kColumns / 2] = {}, dv[Pipe::kColumns / 2] = {};

    MF_NO_UNROLL
    for (int head = task.head * group; head < (task.head + 1) * group; ++head) {
      auto walk = Pipe::template walk_of<Scoring::kMasked, true>(p, task, head);
      MF_NO_UNROLL
      while (pipe.skip_to_own(walk)) {
        const Corner at = {head, walk.column(), key};
        float probabilities[kStep / 2], ds[kStep / 2];
        const int q = pipe.stream.acquire(), dout = pipe.stream.acquire();
        const ColumnStatistics<float> statistics = {
            Pipe::statistics(q), Pipe::statistics(dout),
            (float*)params.factors + statistics_offset(params, s.batch, head, at.query)};
        start_multiply_rows(probabilities, k, task.part, Pipe::streamed(q));
        start_multiply_rows(ds, v, task.part, Pipe::streamed(dout));
        FragmentGradient<Scoring, true, kStep / 2> gradient(scoring, s, at, walk.kind);
        walk.advance();
        finish_product<1>(probabilities);
        pipe.release_sent();
        gradient.recompute_probabilities(probabilities, statistics);
        pin(probabilities);
        finish_product<0>(ds);
        gradient.score_gradients(ds, probabilities, statistics);
        u32 rounded[kStep / 4], rounded_ds[kStep / 4];
        round_fragment<T>(rounded, probabilities);
        gradient.kept.apply_to_pairs(rounded);
        round_fragment<T>(rounded_ds, ds);
        pin(rounded_ds);
        start_accumulate(dv, rounded, Pipe::streamed(dout));
        start_accumulate(dk, rounded_ds, Pipe::streamed(q));
        finish_product<0>(dk);
        pin(dv);
        pipe.stream.release_after_reading(q);
        pipe.stream.release_after_reading(dout);
      }
    }

    clear_unseen(dk, dv, s, key);
    pipe.meet_warpgroup();
    const float gain = scoring.gain, factor = scoring.scale * gain;
    pipe.stage(k, task, dk, {factor, factor});
    pipe.stage(v, task, dv, {gain, gain});
    pipe.send(task, maps.dk_and_dv, 2);
  };

  pipe.template run<true>(p, maps.k_and_v, counter, produce, consume);
}
