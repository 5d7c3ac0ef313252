// Attention's forward pass on Hopper, for 16-bit floats and for sequences that are neither packed
// nor cut short by key lengths. The algorithm is that of general_forward.cu, on the pipeline of
// hopper.cuh. Products run in the background here, so each step's softmax overlaps a product.
#include "cuda/attention/hopper.cuh"
#include "cuda/attention/leaks.cuh"

struct ForwardMaps {
  TensorMap q, k, v, out;
};

template <class Pipe, class Scoring>
__global__ void __launch_bounds__(Pipe::kThreads, 1)
    hopper_attention_forward(MF_PARAMS(AttentionParams) p, MF_PARAMS(ForwardMaps) maps,
                             u32* counter) {
  enter_kernel();
  using T = typename Pipe::T;
  constexpr int kStep = Pipe::kStep;
  using Mask = typename Scoring::template Mask<false, kStep / 2>;
  using Kept = typename Scoring::template Kept<false, kStep / 2>;
  Pipe pipe;
  const Scoring scoring(p);

  const auto produce = [&](const Task& task) {
    pipe.template fetch_keys<Scoring::kMasked>(p, maps.k, maps.v, task);
  };

  const auto consume = [&](const Task& task) {
    const Sequence& s = task.s;
    const int query = task.row + task.part + pipe.warp_row();
    const auto q = Pipe::resident(task.slot, 0);
    auto walk = Pipe::template walk_of<Scoring::kMasked, false>(p, task, task.head);
    OnlineSoftmax<Scoring> softmax = {scoring};
    softmax.begin_with_sinks(s, task.head, query);
    float out[Pipe::kColumns / 2] = {};
    u32 probabilities[kStep / 4];

    // Each turn takes a run of consecutive steps. Only a mask can leave a gap between two runs.
    MF_NO_UNROLL
    while (pipe.skip_to_own(walk)) {
      float scores[kStep / 2];
      const Corner at = {task.head, query, walk.column()};
      const Mask mask(p, s, at, walk.kind);
      const int k = pipe.stream.acquire();
      start_multiply_rows(scores, q, task.part, Pipe::streamed(k));
      const Kept kept(p, scoring.dropout, s.batch, at);
      walk.advance();
      finish_product<0>(scores);
      pipe.stream.release(k);
      pipe.release_sent();
      softmax.absorb(scores, mask);
      if (Scoring::kMasked) softmax.correct(out);
      round_fragment<T>(probabilities, scores);
      kept.apply_to_pairs(probabilities);
      int v = pipe.stream.acquire();

      // Each step's softmax runs while the tensor cores multiply the previous step by its values.
      MF_NO_UNROLL
      while (walk.is_own()) {
        float scores[kStep / 2];
        const Corner at = {task.head, query, walk.column()};
        const Mask mask(p, s, at, walk.kind);
        const int k = pipe.stream.acquire();
        start_multiply_rows(scores, q, task.part, Pipe::streamed(k));
        start_accumulate(out, probabilities, Pipe::streamed(v));
        const Kept kept(p, scoring.dropout, s.batch, at);
        walk.advance();
        finish_product<1>(scores);
        pipe.stream.release(k);
        softmax.absorb(scores, mask);
        pin(scores);
        // This is acquired early because its branch stops the assembler from moving the wait for
        // `out` above the softmax.
        const int next_v = pipe.stream.acquire();
        finish_product<0>(out);
        pipe.stream.release(v);
        v = next_v;
        softmax.correct(out);
        round_fragment<T>(probabilities, scores);
        kept.apply_to_pairs(probabilities);
      }

      start_accumulate(out, probabilities, Pipe::streamed(v));
      finish_product<0>(out);
      pipe.stream.release(v);
    }

    float factor[2];
    softmax.finish(factor);
    softmax.write_lse(s.by_query<float>(p.lse, task.head, 1).from(query));
    if (may_have_leaked(out, softmax.total)) {
      redo_output(out, factor, scoring, s, task.head, query, {0, s.keys}, true, 0);
    }
    pipe.meet_warpgroup();
    pipe.stage(q, task, out, factor);
    pipe.send(task, &maps.out, 1);
    __syncwarp();  // without this, the compiler treats the whole loop over tasks as divergent
  };

  pipe.template run<false>(p, &maps.q, counter, produce, consume);
}
