// The backward pass on Hopper: see score_gradients.cuh for the maths.
#include "cuda/attention/hopper.cuh"
#include "cuda/attention/leaks.cuh"

struct QueryGradientMaps {
  TensorMap q, k, v, dout, out, dq;
};

struct KeyGradientMaps {
  TensorMap q, k, v, dout, dk_and_dv[2];
};

// Asks the L2 cache for what RowStatistics will read besides dout.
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

template <class Pipe, bool DROPOUT>
__global__ void __launch_bounds__(Pipe::kThreads, 1)
    hopper_attention_query_gradient(MF_PARAMS(FlashGradParams) params,
                                    MF_PARAMS(QueryGradientMaps) maps) {
  using T = typename Pipe::T;
  constexpr int kStep = Pipe::kStep;
  const AttentionParams& p = params.gradients.forward;
  Pipe pipe;
  const Numbers<float, DROPOUT> numbers(p);

  const auto produce = [&](const Task& task) {
    pipe.fetch_residents(task, maps.q, maps.dout);
    prefetch_statistics<Pipe>(p, maps.out, task);
    pipe.fetch_keys(p, maps.k, maps.v, task);
  };

  const auto consume = [&](const Task& task) {
    const Sequence& s = task.s;
    const int query = task.row + task.part + pipe.warp_row();
    const int steps = steps_over(s.keys_seen(task.row + task.part, 64), kStep);
    RowStatistics<T, void> statistics;
    statistics.template compute<Pipe::kColumns>(params, s, task.head, query);
    const int slot = pipe.residents.acquire();
    const auto q = Pipe::resident(slot, 0), dout = Pipe::resident(slot, 1);
    float dq[Pipe::kColumns / 2] = {};
    int previous = -1;  // the slot of the keys that the product into dq may still be reading

    MF_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      const Corner at = {task.head, query, step * kStep};
      float probabilities[kStep / 2], ds[kStep / 2];
      const int k = pipe.stream.acquire(), v = pipe.stream.acquire();
      start_multiply_rows(probabilities, q, task.part, Pipe::streamed(k));
      start_multiply_rows(ds, dout, task.part, Pipe::streamed(v));
      const DropoutMask<DROPOUT, false, kStep / 2> kept(p, numbers, s.batch, at);
      finish_product<1>(probabilities);
      pipe.release_sent();
      if (previous >= 0) pipe.stream.release(previous);
      recompute_probabilities<T, void>(probabilities, statistics, p, numbers.scale, s, at);
      pin(probabilities);
      finish_product<0>(ds);
      pipe.stream.release(v);
      score_gradients<void>(ds, probabilities, statistics, kept);
      u32 rounded[kStep / 4];
      round_fragment<T>(rounded, ds);
      start_accumulate(dq, rounded, Pipe::streamed(k));
      previous = k;
    }
    finish_product<0>(dq);
    if (previous >= 0) pipe.stream.release(previous);
    pipe.stream.skip(2 * (steps_over(s.keys_seen(task.row, Pipe::kRows), kStep) - steps));

    if (may_have_leaked(dq, statistics.deltas)) {
      redo_query_gradient(dq, statistics, params.gradients, numbers, s, {task.head, query, 0}, 0);
    }
    pipe.meet_warpgroup();
    const float factor = numbers.scale * numbers.gain;
    pipe.stage(q, task, dq, {factor, factor});
    pipe.send(slot, task, &maps.dq, 1);
  };

  pipe.run(p, p.queries, p.heads, true, produce, consume);
}

template <class Pipe, bool DROPOUT>
__global__ void __launch_bounds__(Pipe::kThreads, 1)
    hopper_attention_key_gradients(MF_PARAMS(FlashGradParams) params,
                                   MF_PARAMS(KeyGradientMaps) maps) {
  using T = typename Pipe::T;
  constexpr int kStep = Pipe::kStep;
  const AttentionParams& p = params.gradients.forward;
  Pipe pipe;
  const Numbers<float, DROPOUT> numbers(p);
  const int group = group_size(p), end = steps_over(p.queries, kStep);

  const auto produce = [&](const Task& task) {
    pipe.fetch_residents(task, maps.k, maps.v);
    const int batch = task.s.batch;
    MF_NO_UNROLL
    for (int head = task.head * group; head < (task.head + 1) * group; ++head) {
      MF_NO_UNROLL
      for (int step = task.s.first_to_see(task.row) / kStep; step < end; ++step) {
        const i64 at = statistics_offset(params, batch, head, step * kStep);
        pipe.template fetch_streamed<true>(maps.q, batch, head, step * kStep,
                                           (float*)params.shifts + at);
        pipe.template fetch_streamed<true>(maps.dout, batch, head, step * kStep,
                                           (float*)params.deltas + at);
      }
    }
  };

  const auto consume = [&](const Task& task) {
    const Sequence& s = task.s;
    const int key = task.row + task.part + pipe.warp_row();
    const int first = min(s.first_to_see(task.row + task.part) / kStep, end);
    const int slot = pipe.residents.acquire();
    const auto k = Pipe::resident(slot, 0), v = Pipe::resident(slot, 1);
    float dk[Pipe::kColumns / 2] = {}, dv[Pipe::kColumns / 2] = {};

    MF_NO_UNROLL
    for (int head = task.head * group; head < (task.head + 1) * group; ++head) {
      pipe.stream.skip(2 * (first - s.first_to_see(task.row) / kStep));
      MF_NO_UNROLL
      for (int step = first; step < end; ++step) {
        const Corner at = {head, step * kStep, key};
        float probabilities[kStep / 2], ds[kStep / 2];
        const int q = pipe.stream.acquire(), dout = pipe.stream.acquire();
        const ColumnStatistics<float> statistics = {Pipe::statistics(q), Pipe::statistics(dout)};
        start_multiply_rows(probabilities, k, task.part, Pipe::streamed(q));
        start_multiply_rows(ds, v, task.part, Pipe::streamed(dout));
        const DropoutMask<DROPOUT, true, kStep / 2> kept(p, numbers, s.batch, at);
        finish_product<1>(probabilities);
        pipe.release_sent();
        recompute_probabilities<T, void>(probabilities, statistics, p, numbers.scale, s, at);
        pin(probabilities);
        finish_product<0>(ds);
        score_gradients<void>(ds, probabilities, statistics, kept);
        u32 rounded[kStep / 4], rounded_ds[kStep / 4];
        round_fragment<T>(rounded, probabilities);
        kept.apply_to_pairs(rounded);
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
    const float gain = numbers.gain, factor = numbers.scale * gain;
    pipe.stage(k, task, dk, {factor, factor});
    pipe.stage(v, task, dv, {gain, gain});
    pipe.send(slot, task, maps.dk_and_dv, 2);
  };

  pipe.run(p, p.keys, p.key_heads, false, produce, consume);
}
