// The forward pass on Hopper, for 16-bit floats with no bias and whole sequences.
#include "cuda/attention/hopper.cuh"
#include "cuda/attention/leaks.cuh"

struct ForwardMaps {
  TensorMap q, k, v, out;
};

template <class Pipe, bool DROPOUT>
__global__ void __launch_bounds__(Pipe::kThreads, 1)
    hopper_attention_forward(MF_PARAMS(AttentionParams) p, MF_PARAMS(ForwardMaps) maps) {
  using T = typename Pipe::T;
  constexpr int kStep = Pipe::kStep;
  using Mask = DropoutMask<DROPOUT, false, kStep / 2>;
  Pipe pipe;
  const Numbers<float, DROPOUT> numbers(p);

  const auto produce = [&](const Task& task) {
    pipe.fetch_residents(task, maps.q, maps.q);
    pipe.fetch_keys(p, maps.k, maps.v, task);
  };

  const auto consume = [&](const Task& task) {
    const Sequence& s = task.s;
    const int query = task.row + task.part + pipe.warp_row();
    const int steps = steps_over(s.keys_seen(task.row + task.part, 64), kStep);
    const int slot = pipe.residents.acquire();
    const auto q = Pipe::resident(slot, 0);
    OnlineSoftmax<T, void> softmax;
    float out[Pipe::kColumns / 2] = {};
    u32 probabilities[kStep / 4];

    if (steps > 0) {
      float scores[kStep / 2];
      const Corner at = {task.head, query, 0};
      const int k = pipe.stream.acquire();
      start_multiply_rows(scores, q, task.part, Pipe::streamed(k));
      const Mask kept(p, numbers, s.batch, at);
      finish_product<0>(scores);
      pipe.stream.release(k);
      pipe.release_sent();
      softmax.absorb(scores, p, numbers.scale, s, at);
      round_fragment<T>(probabilities, scores);
      kept.apply_to_pairs(probabilities);
      int v = pipe.stream.acquire();

      // Each step's softmax runs while the step before is multiplied by its values.
      MF_NO_UNROLL
      for (int step = 1; step < steps; ++step) {
        float scores[kStep / 2];
        const Corner at = {task.head, query, step * kStep};
        const int k = pipe.stream.acquire();
        start_multiply_rows(scores, q, task.part, Pipe::streamed(k));
        start_accumulate(out, probabilities, Pipe::streamed(v));
        const Mask kept(p, numbers, s.batch, at);
        finish_product<1>(scores);
        pipe.stream.release(k);
        softmax.absorb(scores, p, numbers.scale, s, at);
        pin(scores);
        // Acquired early: its branch stops the assembler from hoisting the wait above the softmax.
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
    pipe.stream.skip(2 * (steps_over(s.keys_seen(task.row, Pipe::kRows), kStep) - steps));

    float factor[2];
    softmax.finish(factor, numbers.gain);
    softmax.write_lse(s.by_query<float>(p.lse, task.head, 1).from(query));
    if (may_have_leaked(out, softmax.total)) {
      redo_output<T, void>(out, factor, p, numbers, s, {task.head, query, 0}, s.keys, 0);
    }
    pipe.meet_warpgroup();
    pipe.stage(q, task, out, factor);
    pipe.send(slot, task, &maps.out, 1);
    __syncwarp();  // or the compiler takes the whole loop over tasks to be divergent
  };

  pipe.run(p, p.queries, p.heads, true, produce, consume);
}
